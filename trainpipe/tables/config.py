"""Defines `Table`, the user's description of an embedding table, and names a table module's outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import NamedTuple

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Table:
    """A table of `rows` vectors of `dim` numbers, read by `features` (by default, the one of its name).

    `pooling` is "sum" or "mean". Weights start uniform within `init_range` of zero, by default
    `rows ** -0.5` as in torchrec. Rows of a `dtype` of float16 or bfloat16 are still summed and stepped in
    float32.

    `ids` says what an id is. "index": the number of its row. "hash": any 64-bit number, which is hashed to a
    row. "map": any 64-bit number, which gets a row of its own once it has been seen `min_count` times; when
    there are more than `rows`, those that trained longest ago are evicted. With a `ttl`, so is any id
    that has not trained for that many optimizer steps.
    """

    name: str
    rows: int
    dim: int
    features: Sequence[str] = ()
    pooling: str = "sum"
    init_range: float | None = None
    _: KW_ONLY
    dtype: torch.dtype = torch.float32
    ids: str = "index"
    min_count: int = 1
    ttl: int | None = None

    def __post_init__(self) -> None:
        if self.rows < 1 or self.dim < 1:
            raise ValueError(f'table "{self.name}" has {self.rows} rows of {self.dim}; both must be positive')
        if self.pooling not in ("sum", "mean"):
            raise ValueError(f'table "{self.name}" has pooling {self.pooling!r}; use "sum" or "mean"')
        if self.dtype not in DTYPES:
            raise ValueError(f'table "{self.name}" is {self.dtype}; use torch.float32, float16 or bfloat16')
        if self.ids not in ("index", "hash", "map"):
            raise ValueError(f'table "{self.name}" has ids {self.ids!r}; use "index", "hash" or "map"')
        if self.min_count < 1 or (self.min_count > 1 and self.ids != "map"):
            raise ValueError(f'table "{self.name}": min_count is 1 or more, and needs ids="map"')
        if self.ttl is not None:
            is_steps = isinstance(self.ttl, Integral) and not isinstance(self.ttl, bool) and self.ttl >= 1
            if not is_steps or self.ids != "map":
                raise ValueError(
                    f'table "{self.name}" has ttl={self.ttl!r} and ids="{self.ids}"; ttl is a whole number '
                    'of optimizer steps, 1 or more, and needs ids="map"'
                )
        features = self.features
        if isinstance(features, str):
            features = [features]
        object.__setattr__(self, "features", tuple(features) or (self.name,))

    @property
    def bound(self) -> float:
        """The weights start uniform between minus and plus this number."""
        if self.init_range is None:
            return self.rows**-0.5
        return self.init_range


class Output(NamedTuple):
    """One output of a table module: a feature, read through one table."""

    name: str
    feature: str
    table: Table


def outputs_of(tables: Sequence[Table]) -> list[Output]:
    """Return the tables' outputs. A feature that several read is named "feature@table", as in torchrec."""
    readers = Counter(feature for table in tables for feature in table.features)
    return [
        Output(feature if readers[feature] == 1 else f"{feature}@{table.name}", feature, table)
        for table in tables
        for feature in table.features
    ]
