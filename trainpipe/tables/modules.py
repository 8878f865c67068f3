"""The table modules that users build models from, with the inputs, outputs and parameter names of torchrec's.

They are plain torch, and work without a pipeline too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from batches import Jagged
from trainpipe.tables import random
from trainpipe.tables.config import Table, outputs_of
from trainpipe.tables.leaves import as_table_leaf
from trainpipe.tables.store.initializer import Initializer
from trainpipe.tables.store.placement import Placement
from trainpipe.tables.table import table_for
from trainpipe.tables.weight import Weight


class Pooled:
    """Pooled embeddings side by side in one `[rows, total dim]` tensor, like torchrec's KeyedTensor."""

    def __init__(self, keys: list[str], length_per_key: list[int], values: Tensor) -> None:
        self._keys = keys
        self._dims = length_per_key
        self._values = values

    def keys(self) -> list[str]:
        return self._keys

    def length_per_key(self) -> list[int]:
        return self._dims

    def values(self) -> Tensor:
        return self._values

    def to_dict(self) -> dict[str, Tensor]:
        return dict(zip(self._keys, self._values.split(self._dims, dim=1), strict=True))

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        index = self._keys.index(key)
        return self._values.narrow(1, sum(self._dims[:index]), self._dims[index])


class _Collection(nn.Module):
    """The base of both table modules. It checks their tables and names their outputs."""

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__()
        self.tables = tuple(tables)
        if not self.tables:
            raise ValueError(f"{type(self).__name__} needs at least one table")
        if doubled := [name for name, n in Counter(table.name for table in self.tables).items() if n > 1]:
            raise ValueError(f"two tables are named {doubled[0]!r}")
        self._outputs = outputs_of(self.tables)


def _module_for(table: Table, kind: Any, device: torch.device | str | None, **options: Any) -> nn.Module:
    """Build the nn.Embedding or nn.EmbeddingBag that has the table's `weight`."""
    is_mapped = table.ids == "map"
    weight = torch.empty(0 if is_mapped else table.rows, table.dim, dtype=table.dtype, device=device)
    module = kind.from_pretrained(weight.uniform_(-table.bound, table.bound), freeze=False, **options)
    if is_mapped:
        module.num_embeddings = table.rows
        module.weight = nn.Parameter(mapped_weight(table, weight.device))
    if is_mapped or table.dtype != torch.float32:
        as_table_leaf(module)
    table_for(module, table)
    return module


def mapped_weight(table: Table, device: torch.device) -> Weight:
    """Return the empty weight of a mapped table. It has no rows yet, so it is never on the meta device."""
    from trainpipe.tables.store.mapped import MappedRows  # It imports NumPy, which other tables do without.

    shape = (table.rows, table.dim)
    initializer = Initializer(random.new_seed(), (-table.bound, table.bound))
    if device.type == "meta":
        device = torch.device("cpu")
    rows = MappedRows(table.name, shape, Placement.unsharded(shape), table.dtype, device, initializer)
    rows.min_count = table.min_count
    rows.ttl = table.ttl
    return Weight(rows)


def _ids(table: Table, bags: Any) -> Tensor:
    if table.ids == "index":
        return bags.values()
    if table.ids == "hash":
        return random.hashed(bags.values().long(), table.rows)
    return bags.values().long()


class EmbeddingBags(_Collection):
    """Pools each feature's bag of ids into one vector. Takes a Jagged or a KeyedJaggedTensor."""

    def __init__(
        self, tables: Sequence[Table], weighted: bool = False, device: torch.device | str | None = None
    ) -> None:
        super().__init__(tables)
        self.weighted = weighted
        self.embedding_bags = nn.ModuleDict()
        for table in self.tables:
            if weighted and table.pooling == "mean":
                raise ValueError(f'table "{table.name}": weighted ids need sum pooling')
            self.embedding_bags[table.name] = _module_for(
                table, nn.EmbeddingBag, device, mode=table.pooling, include_last_offset=True
            )

    def forward(self, features: Any) -> Pooled:
        by_name = features.to_dict()
        pooled = []
        for _, feature, table in self._outputs:
            bags = by_name[feature]
            if self.weighted:
                weights = bags.weights()
            else:
                weights = None
            pooled.append(self.embedding_bags[table.name](_ids(table, bags), bags.offsets(), weights))
        names = [out.name for out in self._outputs]
        dims = [out.table.dim for out in self._outputs]
        return Pooled(names, dims, torch.cat(pooled, dim=1))


class Embeddings(_Collection):
    """Looks up one vector for each id, as `{feature: Jagged}`. Takes a Jagged or a KeyedJaggedTensor."""

    def __init__(self, tables: Sequence[Table], device: torch.device | str | None = None) -> None:
        super().__init__(tables)
        self.embeddings = nn.ModuleDict()
        for table in self.tables:
            self.embeddings[table.name] = _module_for(table, nn.Embedding, device)

    def forward(self, features: Any) -> dict[str, Jagged]:
        by_name = features.to_dict()
        return {
            name: Jagged(
                [name], self.embeddings[table.name](_ids(table, by_name[key])), by_name[key].lengths()
            )
            for name, key, table in self._outputs
        }
