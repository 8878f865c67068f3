"""Everything that ranks say to each other. It knows nothing of tables or loaders.

launch.py        joins the ranks that torchrun or Slurm has started
groups.py        makes the pipeline's own process groups
connection.py    keeps those groups and their transport, which a process's pipelines share
peers.py         `Peers`, through which the pipeline issues all its collectives
watched.py       starts one collective, and waits for it in a way that cannot hang
merging.py       lets several all-to-alls leave as one
header.py        the short message in which each rank says what it is doing
loss_weights.py  the weights by which the ranks' losses are averaged
ranks.py         simple collectives for code that runs between steps
meeting.py       finds out within seconds whether every rank has come to such a collective
flat.py          joins and splits the flat buffers of collectives
shared_memory/   carries messages between the ranks of one host
mailbox.py       carries headers over gloo, where there is no shared memory
watchdog.py      ends every wait when a rank fails, and finds out which rank it was
nccl.py          watches collectives on NCCL for the watchdog
deadlines.py     gives calls to the rendezvous store a deadline
shutdown.py      lets gloo's threads finish before Python exits
"""
