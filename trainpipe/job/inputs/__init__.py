"""Opens a job's data, and decides which rows train, validate and test.

data.py         does so for a model of clicks or ratings
event_data.py   does so for a next-item model
known_rows.py   remembers the rows that a run has trained on, so that a later run never tests on them
"""
