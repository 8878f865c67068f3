"""Works out what each column of a data set is, and records that in a `Schema`.

infer.py        `infer_schema`, the entry: it combines the user's choices with what a sample of rows shows
names.py        matches the column names that the user typed with those of the file
kinds.py        guesses whether a column holds ids, numbers or times
list_kinds.py   does the same for columns whose cells are lists
labels.py       finds the label, which is the column that a model predicts
histories.py    pairs a column of past items with the column of the candidate item
schema.py       `Schema`, the result
cells.py        reads a column's cells in the way that the schema describes
"""
