"""The way from a shop's log to a next-item model's batches.

times.py      finds the columns that order the rows, and reads them
reading.py    turns the rows into Events, which batches/events.py defines
sides.py      tells the columns of users from those of items
merging.py    adds a file's events to those that a run already knows
periods.py    cuts the events into those that train, validate and test
targets.py    says what each query is taught in training
repeats.py    describes the items that a user may come back to

batches/sequences.py then cuts a period into batches.
"""
