"""Trains a job's model.

launch.py       starts the ranks, or joins those that torchrun or Slurm has started
rank.py         runs one rank's part of the job, from building the model to saving it
tasks.py        holds what differs between the kinds of job: their batches, metrics and stopping rules
network.py      builds the model from the schema, and stores it
warm_start.py   loads an earlier run's weights for `--init`
refit.py        trains on the held-out rows, once they have been measured
"""
