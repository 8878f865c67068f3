"""Saves and loads a sharded, mapped, cached or lazy table through its module's `state_dict`.

A *mapped* table (`ids="map"`) gives each raw id a row of its own. A *lazy* table stores only the rows that
have been used.

Its "weight" is a live view of the full table. Only a mapped table differs, as its rows have no numbers. It
gives a copy of this rank's part:

    weight          the rows that there are
    state.<name>    their optimizer state, which can be nowhere else, since rows come and go
    ids, header, and the other metadata that store/lazy.py and store/mapped.py describe
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainpipe.comm import ranks
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.placement import within
from trainpipe.tables.store.row_store import Column
from trainpipe.tables.store.rows import IN_A_WINDOW, WEIGHT, Header, RowBlock, Rows, SavedRows
from trainpipe.tables.table import ShardedTable
from trainpipe.tables.weight import Weight, rows_of, saved_rows

_STATE = "state."


def _values(rows: Rows) -> Mapping[str, Tensor]:
    """Return all that a mapped table stores here. A rank that has no shard has no rows."""
    for block in rows.read(list(rows.columns)):
        return block.values
    return {
        name: torch.empty(0, each.width, dtype=each.dtype, device="cpu")
        for name, each in rows.columns.items()
    }


def save(rows: Any) -> dict[str, Tensor]:
    """Return the entries of a mapped table, on the CPU."""
    entries = {name if name == WEIGHT else _STATE + name: tensor for name, tensor in _values(rows).items()}
    return {name: tensor.to("cpu", copy=True) for name, tensor in (entries | rows.metadata()).items()}


def saved_part(rows: Rows, entries: Mapping[str, Any]) -> SavedRows:
    """Return the weights in a module's entries, as they are to be loaded into these rows."""
    if "header" not in entries:
        return saved_rows(entries[WEIGHT])
    # An earlier release gave a lazy table such entries too. They leave its distribution to the model.
    header = Header.of(entries)
    metadata = {name: value for name, value in entries.items() if name != WEIGHT and len(value.shape) == 1}
    initializer = getattr(rows, "initializer", Initializer.constant(0.0))._replace(seed=header.seed)
    shape = (rows.shape[0], entries[WEIGHT].shape[1])
    if header.part < 0:  # The rank that saved these had no shard.
        return SavedRows(shape, [], initializer, metadata=[], is_mapped="time" in entries)
    block = RowBlock(entries["ids"].cpu(), {WEIGHT: entries[WEIGHT]})
    return SavedRows(shape, [block], initializer, metadata=[metadata], is_mapped="time" in entries)


def load(table: ShardedTable, entries: Mapping[str, Any]) -> str | None:
    """Load a module's entries, which may also be the plain model's. Return the reason if that cannot be."""
    rows = table.rows
    if rows.in_window:
        return IN_A_WINDOW
    if "header" in entries and not rows.is_lazy:
        return "holds only the rows that were used; trainpipe.checkpoint.gather gives the whole table"
    saved = saved_part(rows, entries)
    if (reason := rows.mismatch(WEIGHT, saved)) is not None:
        return reason
    state = {name.removeprefix(_STATE): value for name, value in entries.items() if name.startswith(_STATE)}
    if table.rule is None:  # The optimizer that is to train the table has not met it yet.
        rows.set_state(rows.state_columns | {name: Column(value.shape[1]) for name, value in state.items()})
    else:
        rows.set_state(table.state_columns)
    rows.reserve(saved)
    rows.load(WEIGHT, saved)
    fitting = {
        n: value
        for n, value in state.items()
        if n in rows.columns and value.shape[1] == rows.columns[n].width
    }
    if fitting:
        table.write_rows(RowBlock(entries["ids"].cpu(), fitting))
    return None


def _mapped(live: Mapping[str, Any]) -> dict[str, Any]:
    """Return the rows of the mapped tables among a model's live tensors, by their modules' prefixes."""
    tables = {name: each.rows for name, each in live.items() if isinstance(each, Weight)}
    return {name.removesuffix(WEIGHT): rows for name, rows in tables.items() if rows.is_mapped}


def join_entries(saved: dict[str, Any], live: Mapping[str, Any]) -> list[str]:
    """Replace the several entries of a table in a state dict by one, and return what forbids loading them."""
    problems = []
    for name, weight in live.items():
        if isinstance(weight, Weight):
            problems += [f"{name} {IN_A_WINDOW}"] * weight.rows.in_window
            prefix = name.removesuffix(WEIGHT)
            if weight.rows.is_lazy and prefix + "header" in saved:
                its_keys = [key for key in saved if key.startswith(prefix)]
                saved[name] = saved_part(
                    weight.rows, {key.removeprefix(prefix): saved.pop(key) for key in its_keys}
                )
    return problems


class Spread(NamedTuple):
    """A tensor of the plain model's state dict, seen as a matrix, of which this rank has some `regions`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    regions: list[tuple[range, range]]
    read: Callable[[range, range], Tensor]  # This function reads rows and columns that lie in one region.

    @staticmethod
    def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
        return (shape[0] if shape else 1), math.prod(shape[1:])

    @classmethod
    def of(cls, tensor: Tensor, first_row: int = 0, total_rows: int | None = None) -> Spread:
        """Describe a tensor. With `total_rows`, an ordinary one is this rank's rows of a longer tensor."""
        if is_dtensor(tensor):
            tensor = Weight(rows_of(tensor)[0]) if tensor.dim() == 2 else tensor.detach().full_tensor()  # type: ignore[attr-defined]
        if isinstance(tensor, Weight):
            view = tensor.view_of_rows
            return cls(view.shape, tensor.dtype, list(view.own_regions()), view.read)
        height, width = cls.as_matrix(tensor.shape)
        if total_rows is None:
            shape = tuple(tensor.shape)
        else:
            shape = (total_rows, *tensor.shape[1:])

        def read(rows: range, _: range) -> Tensor:
            return torch.atleast_1d(tensor.detach())[within(rows, first_row)].reshape(len(rows), width)

        if height:
            regions = [(range(first_row, first_row + height), range(width))]
        else:
            regions = []
        return cls(shape, tensor.dtype, regions, read)


def plain_entries(live: Mapping[str, Tensor], gather: Callable[[Any], list[Any]]) -> dict[str, Spread]:
    """Return the entries that the unsharded model has for these tensors. Every rank calls it."""
    mapped = _mapped(live)
    entries = {}
    for name, tensor in live.items():
        if (prefix := name.removesuffix(WEIGHT)) in mapped:
            entries.update({prefix + key: each for key, each in _as_one_part(mapped[prefix], gather).items()})
        else:
            entries[name] = Spread.of(tensor)
    return entries


def _as_one_part(rows: Any, gather: Callable[[Any], list[Any]]) -> dict[str, Spread]:
    """Return a mapped table as its unsharded module has it. The ranks' rows follow one another."""
    part = {WEIGHT: _values(rows)[WEIGHT], **rows.metadata()}
    header = Header(*part.pop("header").tolist())
    counts = part.pop("counts")
    own_report = {key: len(tensor) for key, tensor in part.items()}, counts, header
    if rows.placement.is_sharded:
        reports = gather(own_report)
        rank = ranks.rank()
    else:
        reports = [own_report]
        rank = 0
    # A rank without a shard takes no part in a load, so only the others know the seed and the windows.
    _, its_counts, its_header = next(report for report in reports if report[2].part == 0)
    total = torch.stack([report[1] for report in reports]).sum(0)
    total[0] = its_counts[0]  # This entry counts the windows, which are the same on every rank.
    entries = {
        "header": Spread.of(torch.tensor(its_header._replace(parts=1), device="cpu")),
        "counts": Spread.of(total),
    }
    for key, tensor in part.items():
        sizes = [report[0][key] for report in reports]
        entries[key] = Spread.of(tensor, sum(sizes[:rank]), sum(sizes))
    return entries


def put_in_order(gathered: dict[str, Any], live: Mapping[str, Any]) -> None:
    """Sort the entries of each mapped table by id, so that they are the same whatever the ranks were."""
    for prefix in _mapped(live):
        for names in (("ids", WEIGHT, "time"), ("waiting_ids", "waiting_time", "waiting_count")):
            order = gathered[prefix + names[0]].argsort()
            gathered.update({prefix + name: gathered[prefix + name][order] for name in names})
