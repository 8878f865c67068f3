"""Translates a torchrec sharding plan into the blocks of a table that each rank owns."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from trainpipe.tables.config import Table
from trainpipe.tables.store.placement import Block


def blocks_of(sharding: Any) -> list[Block]:
    """Return the blocks of a ParameterSharding. A data-parallel table has none."""
    blocks = []
    for shard in [] if sharding.sharding_spec is None else sharding.sharding_spec.shards:
        row, column = shard.shard_offsets
        height, width = shard.shard_sizes
        if height:
            blocks.append(
                Block(shard.placement.rank(), range(row, row + height), range(column, column + width))
            )
    return blocks


def planned_blocks(plan: Any, path: str, table: Table, ranks: int) -> list[Block]:
    """Return the blocks that the plan gives the table.

    `plan` is a ShardingPlan, or one of torchrec's generators, such as `table_wise(rank=0)`.
    """
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

    if callable(plan):
        weight = nn.Parameter(torch.empty(table.rows, table.dim, device="meta"))
        # A generator takes the ranks of one host, and then the world size. All are taken to be on one host.
        return blocks_of(plan(weight, ranks, ranks, "cpu", EmbeddingBagCollectionSharder()))
    # A collection with feature processors has the plan of the collection inside it.
    of_module = plan.get_plan_for_module(path) or plan.get_plan_for_module(path.rpartition(".")[0]) or {}
    if table.name not in of_module:
        raise ValueError(
            f'the plan has nothing for table "{table.name}" of {path}; it covers {list(plan.plan)}'
        )
    return blocks_of(of_module[table.name])
