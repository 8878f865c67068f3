"""Giving tables their memory without torchrec: in one process, or when they are of a kind that it lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.comm import ranks
from trainpipe.tables.discover import filling, local
from trainpipe.tables.discover.filling import Unplaced
from trainpipe.tables.held import state_dicts
from trainpipe.tables.held.holding import Block, Holding
from trainpipe.tables.held.modules import hold, holding_of
from trainpipe.tables.held.parameters import mark_cached, mark_partial
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.declarations import declarations, declare, declared
from trainpipe.tables.optim.kinds import NEEDS_WHOLE_ROWS, fused_form, row_optimizer
from trainpipe.tables.store.budget import Cache, Share, bytes_each
from trainpipe.tables.store.memory import ScratchFile, mapped_file, on_huge_pages
from trainpipe.tables.store.row_store import Column, ResidentStore, Shard

if TYPE_CHECKING:  # it imports NumPy, which other tables do without
    from trainpipe.tables.store.cache import Place


class _Home(NamedTuple):
    """What has been decided for one table."""

    blocks: list[Block]
    own: Block | None  # all of it, if there are no blocks
    rule: RowOptimizer
    share: Share | None = None  # if it is cached
    place: Place | None = None  # of that share, once it has been allocated


def house_whole(each: Unplaced, device: torch.device) -> None:
    """An ordinary table, which the model's own `to` can move."""
    if device.type != "cpu":
        refuse_to_copy_a_file(each)
    if (old := each.leaf.weight).is_meta:
        weight = torch.empty_like(old, dtype=each.table.dtype, device=device)
        filling.fill([Shard(0, 0, weight)], each, old, shared=False)
        _give_weight(each, weight)
    elif old.dtype.itemsize == 2 and each.table.dtype.itemsize == 2:  # torchrec builds bfloat16 as float16
        old.data = old.data.to(each.table.dtype)


def house(
    tables: Sequence[Unplaced], blocks: Sequence[list[Block]], device: torch.device, cache: Cache | None
) -> None:
    """Every table has a row optimizer by now. All is checked before any of them changes."""
    homes = [_decide(each, its_blocks) for each, its_blocks in zip(tables, blocks, strict=True)]
    if cache is not None:
        homes = _divide(cache, tables, homes)
    for each, home in zip(tables, homes, strict=True):
        if home.blocks or (home.share is None and device.type != "cpu"):
            refuse_to_copy_a_file(each)
    filling.set_aside([each for each, home in zip(tables, homes, strict=True) if home.blocks], device)
    if cache is not None:
        homes = _allocate_caches(tables, homes, device)
    for each, home in zip(tables, homes, strict=True):
        holding = holding_for(each)
        holding.blocks, holding.own = home.blocks, home.own if home.blocks else None
        folder = None if cache is None or home.share is None else cache.folder
        if holding.mapped or (cache is not None and _comes_into_being(each, home)):
            _house_keyed(each, holding, home, device, folder)
        else:
            _house_block(each, holding, home, device, folder)


def holding_for(each: Unplaced) -> Holding:
    return holding_of(each.leaf) or hold(each.leaf, Holding(each.table.name)).holding


def refuse_to_copy_a_file(each: Unplaced) -> None:
    if (path := mapped_file(each.leaf.weight)) is not None:
        raise NotImplementedError(
            f'table "{each.table.name}" is mapped from {path}, which a copy on a GPU or on other ranks would '
            "leave behind; in one process, a `cache` trains it where it is"
        )


def _decide(each: Unplaced, blocks: list[Block]) -> _Home:
    chosen = each.declaration or declarations(each.leaf.weight)[0]
    rule = row_optimizer(fused_form(chosen.optimizer_class, chosen.settings))
    if rule.needs_whole_rows() and any(block.columns.start for block in blocks):
        raise NotImplementedError(f'table "{each.table.name}": {NEEDS_WHOLE_ROWS}')
    whole = Block(ranks.rank(), range(each.table.rows), range(each.table.dim))
    return _Home(blocks, next((b for b in blocks or [whole] if b.rank == whole.rank), None), rule)


def _is_replica(home: _Home) -> bool:
    return not home.blocks and ranks.world_size() > 1


def _comes_into_being(each: Unplaced, home: _Home) -> bool:
    """Row by row, as it is used.

    Whether it fits has no say, so that its state dict does not depend on that.
    """
    whole_rows = not any(block.columns.start for block in home.blocks)
    return each.leaf.weight.is_meta and not callable(each.start) and whole_rows and not _is_replica(home)


def _divide(cache: Cache, tables: Sequence[Unplaced], homes: list[_Home]) -> list[_Home]:
    """A replica is always resident: every step touches all of it."""
    shapes = []
    for table, home in zip([each.table for each in tables], homes, strict=True):
        rows, width = (0, 0) if home.own is None else (len(home.own.rows), len(home.own.columns))
        rows *= -(-table.rows // max(1, len(home.blocks))) if table.ids == "map" and home.blocks else 1
        state = sum(4 * (1 if each.row_wise else width) for each in home.rule.state)
        shapes.append((rows, width * table.dtype.itemsize + state + 8 * (table.dtype.itemsize == 2)))
    sizes = [rows * row_bytes for rows, row_bytes in shapes]
    wanted = [size for size, home in zip(sizes, homes, strict=True) if not _is_replica(home)]
    fixed = sum(sizes) - sum(wanted)
    most, divided = bytes_each(cache.bytes - fixed, wanted), []
    for each, home, size, (_, row_bytes) in zip(tables, homes, sizes, shapes, strict=True):
        if size > most and not _is_replica(home):
            share = Share(each.table.name, most // row_bytes, row_bytes, cache.bytes, wanted, fixed)
            home = home._replace(share=share)
        divided.append(home)
    return divided


def _allocate_caches(tables: Sequence[Unplaced], homes: list[_Home], device: torch.device) -> list[_Home]:
    """The caches of tables that could be fused lie end to end."""
    from trainpipe.tables.store.cache import Place
    from trainpipe.tables.store.cache_memory import CacheMemory

    alike: dict[Any, dict[int, Share]] = defaultdict(dict)
    for index, (each, home) in enumerate(zip(tables, homes, strict=True)):
        if home.share is not None and home.own is not None:
            weight = Column(len(home.own.columns), each.table.dtype)
            alike[weight, home.rule, each.table.ids == "map", _comes_into_being(each, home)][index] = (
                home.share
            )
    placed = list(homes)
    for (weight, rule, *_), shares in alike.items():
        rows = [share.rows for share in shares.values()]
        memory = CacheMemory(weight, local.state_columns(rule, weight.width), rows, device)
        for (index, share), end in zip(shares.items(), memory.slots.ends, strict=True):
            placed[index] = homes[index]._replace(place=Place(share, memory, end - share.rows))
    return placed


def _house_keyed(each: Unplaced, holding: Holding, home: _Home, device: torch.device, folder: Any) -> None:
    from trainpipe.tables.store.keyed import KeyedRows  # which imports NumPy

    table = each.table
    if holding.keyed is None:
        assert not callable(each.start)
        holding.keyed = KeyedRows(table.rows, Column(table.dim, table.dtype), each.start, each.seed)
        if (padding := each.leaf.padding_idx) is not None:
            state_dicts.write(holding, "weight", range(padding, padding + 1), torch.zeros(1, table.dim))
    elif home.blocks:  # its seed is to be rank 0's, and so are any rows that it has
        part = {name: tensor.cpu().clone() for name, tensor in state_dicts.own_part(holding).items()}
        part["header"] = torch.tensor(state_dicts.header_of(part)._replace(part=0, parts=1))
        state_dicts.restore(holding, ranks.gather(None if ranks.rank() else part)[:1])  # type: ignore[arg-type]
    holding.keyed.house(device, local.state_columns(home.rule, table.dim), home.place, folder)
    _give_weight(each, torch.empty(0, table.dim, dtype=table.dtype, device=device))
    _declare(each)
    mark_partial(each.leaf.weight, table.name)


def _house_block(each: Unplaced, holding: Holding, home: _Home, device: torch.device, folder: Any) -> None:
    own, whole, files = home.own or Block(0, range(0), range(each.table.dim)), each.leaf.weight.detach(), []
    place = device if home.share is None else torch.device("cpu")

    def room(width: int, dtype: torch.dtype) -> Tensor:
        if folder is None:
            return on_huge_pages(torch.empty(len(own.rows), width, dtype=dtype, device=place))
        files.append(ScratchFile(folder))
        return files[-1].tensor((len(own.rows), width), dtype)

    stays = not home.blocks and (whole.device, whole.dtype) == (place, each.table.dtype)
    if not stays or (folder is not None and mapped_file(whole) is None):
        weight = room(len(own.columns), each.table.dtype)
    else:
        weight = whole
    shard = Shard(own.rows.start, own.columns.start, weight)
    if weight is not whole or _is_replica(home):
        filling.fill([shard], each, whole, shared=ranks.world_size() > 1)
    del whole

    # An optimizer that is built on no rows makes no state of its own, which would be in the wrong place.
    _give_weight(each, weight[:0])
    _declare(each)
    parameter = each.leaf.weight
    parameter.data, state = weight, declared(parameter)[0].state[parameter]
    for name, column in local.state_columns(home.rule, len(own.columns)).items():
        old, shard.state[name] = state.get(name), room(column.width, torch.float32)
        if old is not None and len(old) and not old.is_meta:
            first_column = own.columns.start if old.shape[1] > 1 else 0
            filling.copy([Shard(shard.row, first_column, shard.state[name])], old, shared=False)
        elif folder is None or column.first_value:
            shard.state[name].fill_(column.first_value)
        state[name] = shard.state[name]
    if home.place is not None:
        from trainpipe.tables.store.cache import TableCache

        cache = holding.cache = TableCache(ResidentStore([shard]), shard.row, home.place, files)
        declared(parameter)[0].register_state_dict_pre_hook(lambda _: cache.flush())
        mark_cached(parameter, each.table.name, cache)
    elif home.blocks:
        mark_partial(parameter, each.table.name)


def _give_weight(each: Unplaced, weight: Tensor) -> None:
    """In the same parameter if that can be, since the user's optimizers may hold it."""
    if not (old := each.leaf.weight).is_meta:
        old.data = weight
        return
    each.leaf.weight = nn.Parameter(weight, old.requires_grad)
    if each.declaration is None:  # its instance holds the old parameter
        each.declaration = declarations(old)[0]._replace(instance=None)


def _declare(each: Unplaced) -> None:
    if each.declaration is not None:
        declare(each.leaf.weight, [each.declaration.plain()])
    elif not declared(each.leaf.weight):
        declare(each.leaf.weight, local.effective_declarations(each.leaf.weight))
