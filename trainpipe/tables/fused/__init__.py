"""Fused tables: groups of a rank's shards that share one lookup and one update.

grouping.py chooses the groups, table.py looks their rows up, and gradient.py updates them.
"""

from trainpipe.tables.fused.gradient import SparseGradient
from trainpipe.tables.fused.table import kernel_for_copies

__all__ = ["SparseGradient", "kernel_for_copies"]
