"""Fits a schema: one pass checks every value, and takes vocabularies and scales from the training rows.

    table.py      runs that pass, with a fitter for each column
    base.py       has the base class of the fitters, and the `Encoding` options
    ids.py        fits ids and lists of ids, and tells ids from amounts among whole numbers
    numbers.py    fits amounts, times and vectors
    labels.py     fits the labels
    sketches.py   has the counts and samples of bounded size that the fitters keep
    leaks.py      checks whether a column gives a label away
    evidence.py   does so for a yes-or-no label

Two more files compare later data with a fitted schema:

    drift.py      warns where the data has changed
    growth.py     adds the new ids to the vocabularies, for `--init`
"""
