"""Detects that a forward has written to a table, which outdates the lookups that were made ahead.

Every write to a sharded table passes through its `weight`, which reports it. A *whole* table, one that is an
ordinary parameter on this device, reports nothing. Writes to it show only in the version counters of the
tensors through which the model has used it.
"""

from __future__ import annotations

from torch import Tensor

from trainpipe.tables.table import ShardedTable


class Writes:
    """The writes since the running batch's lookup was made."""

    def __init__(self) -> None:
        # Each table that may have been written has the tensors through which it was used, with their versions
        # at that time. Most models leave this empty.
        self.suspects: dict[ShardedTable, list[tuple[Tensor, int]]] = {}
        self._written: set[ShardedTable] = set()
        self._memory: dict[ShardedTable, Tensor] = {}  # The kernels read and update a whole table here.

    def note_use(self, table: ShardedTable, tensor: Tensor) -> None:
        """Watch a whole table's parameter, or its `.data`, which has a version counter of its own."""
        self.suspects.setdefault(table, []).append((tensor, tensor._version))
        if table not in self._memory:
            self._memory[table] = table.parameter.data

    def note_write(self, table: ShardedTable) -> None:
        self.suspects.setdefault(table, [])
        self._written.add(table)

    def was_written(self, table: ShardedTable) -> bool:
        watched = self.suspects.get(table, ())
        return table in self._written or any(tensor._version != version for tensor, version in watched)

    def was_moved(self, table: ShardedTable) -> bool:
        """Say whether the forward has given a whole table other memory, by assigning its `.data`."""
        return table in self._memory and self._memory[table].data_ptr() != table.parameter.data_ptr()

    def end_batch(self) -> None:
        """Bring each table that was moved back to its memory, with its new values."""
        self._written.update(filter(self.was_written, self._memory))
        # They are copied first, because one table may have been given the memory of another.
        moved = {table: table.parameter.detach().clone() for table in self._memory if self.was_moved(table)}
        for table, values in moved.items():
            memory = self._memory[table]
            if (values.shape, values.dtype) == (memory.shape, memory.dtype):
                table.parameter.data = memory.copy_(values)
                self._written.add(table)
        self._memory = {}
        self.suspects = {table: [] for table in self._written}

    def forget(self) -> None:
        """Start afresh, as a new lookup has been made."""
        self.suspects = {}
        self._written = set()
