"""Trains on the files of a folder as they arrive, for `trainpipe train --follow`.

To *follow* a folder is to watch it and train on each new file. A *side table* is a file of `--join`, such as
one of users. A *slice* is the rows of a file that train between two checkpoints.

start.py      plans the run: it waits for the first files, and makes a schema whose tables grow with new ids
arrivals.py   watches the folder, and says which file is complete and comes next
joins.py      takes up a side table that has been written anew
ledger.py     remembers which rows have trained, so that none trains twice
changes.py    compares each file with those before it
history.py    keeps the scores over time
slices.py     selects the rows of one slice of a file
learner.py    scores a file, trains on it and publishes a checkpoint
loop.py       waits for each file, and hands it to the learner
report.py     writes report.html and metrics.json

The ledger and the history are stored inside each checkpoint. So whenever the run is killed, the weights that
it goes on from agree with its record of what they have learned.
"""
