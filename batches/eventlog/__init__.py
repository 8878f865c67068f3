"""Turns a shop's log into the batches of a next-item model. The files, in the order that data passes them:

times.py        finds the columns that order the rows, and reads them
reading.py      turns the rows into `Events`
events.py       `Events`, which stores each user's items in order
sides.py        tells the columns of users from those of items
attributes.py   encodes those columns, once for each user and each item
merging.py      adds a file's events to those that a run already knows
periods.py      cuts the events into those that train, validate and test
targets.py      chooses the items that the model should predict at each position
repeats.py      describes the items that a user may come back to
batch.py        `SequenceBatch`, the batch that a model takes
sequences.py    cuts the training events into batches
evaluation.py   makes the batches of histories to rank items for
"""
