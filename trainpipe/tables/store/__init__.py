"""The storage of one rank's rows of a table: which row an id has, where that row is, and what has changed.

rows.py is the interface outside a training step. dense_rows.py stores every row, lazy.py only those that were
used, and mapped.py gives rows to 64-bit ids. Within a step, id_map.py turns ids into rows and row_store.py
turns rows into the slots that kernels work on. cache.py keeps the rows in use on the device when a table does
not fit there. changes.py and tracking.py serve incremental checkpoints.

A *window* is the batches of one optimizer step. docs/design.md defines the other terms.
"""
