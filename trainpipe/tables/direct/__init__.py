"""Handles a forward that uses a table's `weight` directly, as an L2 penalty does, and not by a lookup.

use.py        `DirectUse`, which the table's `weight` calls while a batch runs
formulas.py   element-wise work on a sharded table, kept as a formula that its owners can evaluate
reads.py      brings full copies of tables and the sums of formulas to a rank, and their gradients back
writes.py     notices writes, which outdate the lookups that were prepared
"""
