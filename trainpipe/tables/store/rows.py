"""Defines `Rows`, the part of a table that one rank owns, and the blocks in which it is read and written.

`read` and `write` are the one pair of methods that touches the memory. Saving, loading, and everything that
users do to a table's `weight` are built on them.

A named *column* is one matrix of the table: its weights, or one tensor of its optimizer's state. A *mapped*
table (`ids="map"`) gives each raw id a row of its own. A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.tables.store.changes import ChangeLog, Mark
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.memory import blocks as blocks_of_rows
from trainpipe.tables.store.placement import Placement, overlap, within
from trainpipe.tables.store.row_store import Column, Shard

if TYPE_CHECKING:  # It imports NumPy, which tables without a cache do without.
    from trainpipe.tables.store.cache import TableCache

WEIGHT = "weight"
Ids = range | Tensor
IN_A_WINDOW = "has rows that an open window is about to step; call flush() before changing its ids"
ANOTHER_RANKS = (
    "lacks rows that this rank holds; it is another rank's, or was sharded another way "
    "(trainpipe.checkpoint moves a table between ranks and plans)"
)


class RowBlock(NamedTuple):
    """Some rows of a table: their distinct ids, and by name their "weight" or their optimizer state.

    The values begin at the table's column `first_column`. Those given to `write` may be on disk: anything
    will do that has a shape, and gives a tensor for a slice of rows.
    """

    ids: Ids
    values: Mapping[str, Any]
    first_column: int = 0

    def columns(self, name: str) -> range:
        return range(self.first_column, self.first_column + self.values[name].shape[1])

    def pieces(self) -> Iterator[RowBlock]:
        """Split the block into tensors of a few megabytes."""
        width = sum(values.shape[1] for values in self.values.values())
        for rows in blocks_of_rows(len(self.ids), 4 * width):
            values = {name: each[rows] for name, each in self.values.items()}
            yield RowBlock(self.ids[rows], values, self.first_column)

    def among(self, rows: range) -> RowBlock:
        """Keep the rows whose ids are in this range. Values that are on disk stay there, if `ids` is one."""
        if isinstance(self.ids, range):
            kept = overlap(self.ids, rows)
            if kept:
                index = within(kept, self.ids.start)
            else:
                index = slice(0)
            values = {name: _rows_of(each, index) for name, each in self.values.items()}
            return RowBlock(kept, values, self.first_column)
        return self.where((self.ids >= rows.start) & (self.ids < rows.stop))

    def where(self, kept: Tensor) -> RowBlock:
        """Keep the rows for which this mask is true."""
        values = {name: each[kept.to(each.device)] for name, each in self.values.items()}
        return RowBlock(as_tensor(self.ids)[kept.cpu()], values, self.first_column)


def _rows_of(values: Any, index: slice) -> Any:
    if isinstance(values, Tensor):
        return values[index]
    return values.without_reading(index)


def as_tensor(ids: Ids) -> Tensor:
    if isinstance(ids, range):
        return torch.arange(len(ids), device="cpu") + ids.start
    return ids.to("cpu", torch.int64)


class ShardChanges(NamedTuple):
    """What has changed in one column of one shard, from one checkpoint to the next.

    A mapped table has `metadata` too, such as the ids that were removed. store/mapped.py describes it.
    """

    shard: str  # The copies of a replicated table have the same name here, and any other shards differ.
    block: RowBlock  # It has one entry in its values, named "weight".
    metadata: Mapping[str, Tensor]


class SavedRows(NamedTuple):
    """The weights of a table, or one tensor of its optimizer's state, as far as they are at hand.

    A table that stores only the rows that were used has an `initializer` for the others. It also has a dict
    of `metadata` for each block, which store/lazy.py describes. The `changes` of later checkpoints apply on
    top of the blocks, in order. With `only_changes` there are no blocks, and they apply to the live rows.
    """

    shape: tuple[int, ...]
    blocks: list[RowBlock]  # Each has one entry in its values, named "weight".
    initializer: Initializer | None = None
    metadata: Sequence[Mapping[str, Tensor]] = ()
    is_mapped: bool = False
    changes: Sequence[Sequence[ShardChanges]] = ()
    only_changes: bool = False

    @classmethod
    def whole(cls, matrix: Any) -> SavedRows:
        return cls(tuple(matrix.shape), [RowBlock(range(matrix.shape[0]), {WEIGHT: matrix})])


class Rows:
    """The base of the classes that store a rank's rows. `name` is the table's, for messages.

    `columns` describes the weights and each tensor of the optimizer's state. The kernels run on `device`.
    """

    is_mapped = False  # Its ids are any 64-bit numbers, and only some of them have a row.
    in_window = False  # An open window forbids changing which ids have a row.
    is_lazy = False  # It stores only the rows that have been used.
    is_lent = False  # `lend` was called: users hold views of its memory, and may write to it unnoticed.
    windows = 0  # A mapped table has trained for this many windows.
    cache: TableCache | None = None
    log: ChangeLog | None = None  # A log exists once somebody has asked what has changed.

    def __init__(
        self, name: str, shape: Sequence[int], placement: Placement, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.name = name
        self.shape = tuple(shape)
        self.placement = placement
        self.device = device
        self.columns = {WEIGHT: Column(shape[1], dtype)}

    def read(self, names: Sequence[str], ids: Ids | None = None) -> list[RowBlock]:
        """Return what this rank owns of the rows with these ids, by default of all rows that it stores.

        There is at most one block for each shard. Its values are views where they can be.
        """
        raise NotImplementedError

    def write(self, block: RowBlock) -> None:
        """Store what this rank owns of the block, and ignore the rest."""
        raise NotImplementedError

    def reset(self, name: str, initializer: Initializer) -> None:
        """Give every row the initializer's values."""
        for block in self.read([name]):
            columns = block.columns(name)
            for rows in blocks_of_rows(len(block.ids), 8 * len(columns)):
                ids = block.ids[rows]
                values = initializer.values(as_tensor(ids).to(block.values[name].device), columns)
                self.write(RowBlock(ids, {name: values}, columns.start))

    def own_ids(self) -> list[Ids]:
        """Return, for each of this rank's shards, the ids of all its rows in ascending order."""
        return [own.rows for own in self.placement.own]

    def are_ids(self, ids: Tensor) -> Tensor:
        """Say which of these numbers could have a row."""
        return (ids >= 0) & (ids < self.shape[0]) | self.is_mapped

    def shards(self) -> list[Shard]:
        """Return the memory that a fused table is built on."""
        raise NotImplementedError

    def copy(self, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Rows:
        """Return rows without a cache or optimizer state, whose weights are a copy of this column."""
        raise NotImplementedError

    def move_to(self, device: torch.device) -> None:
        raise NotImplementedError

    def set_state(self, state: Mapping[str, Column]) -> None:
        """Have these columns of optimizer state and no others. A column that is new starts afresh."""
        raise NotImplementedError

    @property
    def state_columns(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if name != WEIGHT}

    @property
    def storage_device(self) -> torch.device:
        """The device on which the rows are stored. Behind a cache, that is the host."""
        if self.cache is None:
            return self.device
        return torch.device("cpu")

    @property
    def memory(self) -> object:
        """An object that stays the same for as long as the weights stay in the same memory."""
        return self

    def shape_of(self, name: str) -> tuple[int, int]:
        return self.shape[0], self.columns[name].width

    def flush(self) -> None:
        """Write the rows that have trained in a cache back to where they are stored."""
        if self.cache is not None:
            self.cache.flush()

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, which has the latest rows but neither a cache nor a log."""
        self.flush()
        return vars(self) | {"cache": None, "log": None, "device": self.storage_device}

    def own_part(self, name: str, ids: Tensor) -> Tensor:
        """Return the rows of these distinct, ascending ids on the host, with zeros for other ranks' parts."""
        column = self.columns[name]
        result = torch.zeros(len(ids), column.width, dtype=column.dtype, device="cpu")
        for block in self.read([name], ids):
            places = torch.searchsorted(ids, as_tensor(block.ids))
            result[places, within(block.columns(name), 0)] = block.values[name].cpu()
        return result

    def save(self, name: str) -> SavedRows:
        """Return this rank's part of one column. The values are views."""
        blocks = [block._replace(values={WEIGHT: block.values[name]}) for block in self.read([name])]
        return SavedRows(self.shape_of(name), blocks)

    def mismatch(self, name: str, saved: SavedRows) -> str | None:
        """Say why `load` could not take these rows, as the end of a sentence about them."""
        if saved.shape != self.shape_of(name):
            return f"has shape {list(saved.shape)}, but {list(self.shape_of(name))} is needed"
        if saved.only_changes:  # The earlier checkpoints of their chain have been found to fit.
            return None
        if name == WEIGHT and saved.is_mapped and not self.is_mapped:
            return 'is of a table with ids="map"'
        if name == WEIGHT and self.is_mapped and not saved.is_mapped:
            return "has no ids, which a mapped table needs"
        if saved.initializer is not None:
            return Header.mismatch(saved, self.own_header())
        for own in self.placement.own:
            columns = overlap(own.columns, range(saved.shape[1]))
            covered = sum(
                len(overlap(own.rows, block.ids)) * len(overlap(columns, block.columns(WEIGHT)))  # type: ignore[arg-type, misc]
                for block in saved.blocks
            )
            if covered != len(own.rows) * len(columns):
                return ANOTHER_RANKS
        return None

    def own_header(self) -> Header:
        """Say which of the table's shards this rank has."""
        blocks = self.placement.blocks or self.placement.own
        part = -1
        if self.placement.own:
            part = blocks.index(self.placement.own[0])
        return Header(version=1, seed=0, part=part, parts=len(blocks))

    def reserve(self, saved: SavedRows) -> None:
        """Take the memory or disk that `load` will need, so that a lack of it changes nothing."""

    def load(self, name: str, saved: SavedRows) -> None:
        """Replace one column with rows that have no `mismatch`. The weights come before their state."""
        self.forget_changes()
        if not saved.only_changes:
            self._load_blocks(name, saved)
        for changes in saved.changes:
            self._load_changes(name, changes)

    def _load_blocks(self, name: str, saved: SavedRows) -> None:
        if saved.initializer is not None:
            self.reset(name, saved.initializer)
        for block in saved.blocks:
            self.write(block._replace(values={name: block.values[WEIGHT]}))

    def _load_changes(self, name: str, changes: Sequence[ShardChanges]) -> None:
        for _, block, _ in changes:
            self.write(RowBlock(as_tensor(block.ids), {name: block.values[WEIGHT]}, block.first_column))

    # These methods serve tracking.py, which says what has changed.

    def layout(self) -> str:
        """Return a description of the table's shape and columns, to compare between checkpoints.

        It covers what a list of changed rows could not express, so a save is incremental only if it is the
        same.
        """
        return f"{self.shape} {list(self.columns.items())}"

    def columns_by_shard(self) -> list[list[Tensor]]:
        """Return the memory of the weights and of their state, for each of this rank's shards."""
        return [list(block.values.values()) for block in self.read(list(self.columns))]

    def lend(self) -> None:
        """Record that user code is being given views of this memory, as in a state dict.

        Writes through those bypass `write`. So from now on, an incremental checkpoint finds the changed rows
        by their checksums.
        """
        self.is_lent = True
        if self.log is not None and not self.log.compares:
            self.log.compare(self.columns_by_shard())

    def forget_changes(self) -> None:
        """Drop the log, because every row is about to be replaced."""
        self.log = None
        if self.cache is not None:
            self.cache.log = None

    def changed_since(self, since: Mark, shard: int, rows: int) -> Tensor:
        """Return a flag for each of a shard's stored `rows`, which says if it has changed since the mark."""
        return since.log.changed_since(since, shard, rows)

    def changed_metadata(self, name: str, since: Mark, places: Tensor) -> dict[str, Tensor]:
        """Return what else an increment needs for one column, beside the changed rows at these places."""
        return {}


class Header(NamedTuple):
    """The header of one rank's part of a saved table, if that stores only the rows that were used.

    Version 2 is written only for a table whose initializer has steps, which version 1 could not express.
    """

    version: int
    seed: int
    part: int  # This is -1 on a rank that has no shard of the table.
    parts: int

    @classmethod
    def of(cls, metadata: Mapping[str, Tensor]) -> Header:
        return cls(*metadata["header"].tolist())

    @classmethod
    def mismatch(cls, saved: SavedRows, own: Header) -> str | None:
        """Say why these parts cannot fill the shard that has the header `own`.

        Other ranks' parts may be missing only if this rank has the same shard as it had when it saved.
        """
        headers = [cls.of(each) for each in saved.metadata if "header" in each]
        if saved.blocks and not headers:  # A checkpoint has them for the weights, but not for their state.
            return None
        if (version := max((each.version for each in headers), default=1)) > 2:
            return f"has format version {version}, but this trainpipe reads up to 2; upgrade it"
        is_complete = bool(headers) and len(headers) == headers[0].parts
        has_own_part = (own.part, own.parts) in [(each.part, each.parts) for each in headers]
        if is_complete or has_own_part or own.part < 0:
            return None
        return ANOTHER_RANKS
