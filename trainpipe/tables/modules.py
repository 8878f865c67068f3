"""Embedding tables in plain torch, with the inputs, outputs and parameter names of torchrec's."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batches import Jagged


@dataclass(frozen=True)
class Table:
    """A table of `rows` vectors of `dim` numbers, read by `features` (by default, the one of its name).

    `pooling` is "sum" or "mean". Weights start uniform within `init_range` of zero, by default
    `rows ** -0.5` as in torchrec.
    """

    name: str
    rows: int
    dim: int
    features: Sequence[str] = ()
    pooling: str = "sum"
    init_range: float | None = None

    def __post_init__(self) -> None:
        if self.rows < 1 or self.dim < 1:
            raise ValueError(f'table "{self.name}" has {self.rows} rows of {self.dim}; both must be positive')
        if self.pooling not in ("sum", "mean"):
            raise ValueError(f'table "{self.name}" has pooling {self.pooling!r}; use "sum" or "mean"')
        features = [self.features] if isinstance(self.features, str) else self.features
        object.__setattr__(self, "features", tuple(features) or (self.name,))

    @property
    def bound(self) -> float:
        return self.rows**-0.5 if self.init_range is None else self.init_range


class Output(NamedTuple):
    """One feature, read through one table."""

    name: str
    feature: str
    table: Table


def outputs_of(tables: Sequence[Table]) -> list[Output]:
    """A feature that several tables read comes out as "feature@table", as in torchrec."""
    readers = Counter(feature for table in tables for feature in table.features)
    return [
        Output(feature if readers[feature] == 1 else f"{feature}@{table.name}", feature, table)
        for table in tables
        for feature in table.features
    ]


class Pooled:
    """Pooled embeddings side by side in one `[rows, total dim]` tensor, like torchrec's KeyedTensor."""

    def __init__(self, keys: list[str], length_per_key: list[int], values: Tensor) -> None:
        self._keys, self._dims, self._values = keys, length_per_key, values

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
    """What both kinds of table module share: their tables, checked, and the names of their outputs."""

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__()
        self.tables = tuple(tables)
        if not self.tables:
            raise ValueError(f"{type(self).__name__} needs at least one table")
        if doubled := [name for name, n in Counter(table.name for table in self.tables).items() if n > 1]:
            raise ValueError(f"two tables are named {doubled[0]!r}")
        self._outputs = outputs_of(self.tables)


def _initial_weight(table: Table, device: torch.device | str | None) -> Tensor:
    return torch.empty(table.rows, table.dim, device=device).uniform_(-table.bound, table.bound)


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
            self.embedding_bags[table.name] = nn.EmbeddingBag.from_pretrained(
                _initial_weight(table, device), freeze=False, mode=table.pooling, include_last_offset=True
            )

    def forward(self, features: Any) -> Pooled:
        by_name = features.to_dict()
        pooled = []
        for _, feature, table in self._outputs:
            bags = by_name[feature]
            weights = bags.weights() if self.weighted else None
            pooled.append(self.embedding_bags[table.name](bags.values(), bags.offsets(), weights))
        names, dims = [out.name for out in self._outputs], [out.table.dim for out in self._outputs]
        return Pooled(names, dims, torch.cat(pooled, dim=1))


class Embeddings(_Collection):
    """Gives one vector an id, as `{feature: Jagged}`. Takes a Jagged or a KeyedJaggedTensor."""

    def __init__(self, tables: Sequence[Table], device: torch.device | str | None = None) -> None:
        super().__init__(tables)
        self.embeddings = nn.ModuleDict()
        for table in self.tables:
            weight = _initial_weight(table, device)
            self.embeddings[table.name] = nn.Embedding.from_pretrained(weight, freeze=False)

    def forward(self, features: Any) -> dict[str, Jagged]:
        by_name = features.to_dict()
        return {
            name: Jagged([name], self.embeddings[table.name](by_name[key].values()), by_name[key].lengths())
            for name, key, table in self._outputs
        }
