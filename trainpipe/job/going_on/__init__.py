"""Training that goes on from weights which exist already.

refit.py        goes on within a run, over the rows that it had held out
known_rows.py   lets `--init` go on from an earlier run without testing on what that one has learned
"""
