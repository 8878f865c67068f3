"""Stores the encoded columns of users and of items, for the two-tower model.

They are encoded once for each user or item, and not for each event. A batch takes the rows that it needs by
their numbers.
"""

from __future__ import annotations

import os
import zipfile
from dataclasses import dataclass, replace

import numpy as np

from batches.columns.schema import Schema
from batches.containers.clicks import ClickBatch
from batches.containers.jagged import Jagged
from batches.errors import DataError
from batches.files.source import Source
from batches.loading.encode import Encoder
from batches.loading.rows import Rows

_VERSION = 1


def side_of(schema: Schema, side: str) -> Schema:
    """Return the part of a schema whose columns describe the "user" or the "item"."""
    return replace(schema, columns=[column for column in schema.inputs if column.side == side])


@dataclass
class Attributes:
    """The encoded columns of one `side` of a log of events, which is "user" or "item".

    `schema` describes them, and `rows` has a row for each user or item.
    """

    side: str
    schema: Schema
    rows: Rows

    def __post_init__(self) -> None:
        self._encoder = Encoder(self.schema, labelled=False)

    @classmethod
    def read(cls, source: Source, schema: Schema, side: str, source_rows: np.ndarray) -> Attributes | None:
        """Encode these rows of the source, in this order. Return None if the side has no column."""
        if not (side_schema := side_of(schema, side)).columns:
            return None
        encoder = Encoder(side_schema, labelled=False)
        wanted = np.unique(source_rows)
        parts = [
            encoder.encode(chunk.take(keep))
            for chunk in source.chunks(encoder.columns)
            if (keep := np.isin(chunk.rows, wanted)).any()
        ]
        return cls(side, side_schema, Rows.join(parts).take(np.searchsorted(wanted, source_rows)))

    def batch(self, index: np.ndarray) -> ClickBatch:
        """Return these rows as a batch.

        Its keys begin with the side's name, so one model can read both sides.
        """
        batch = self._encoder.batch(self.rows.take(index))
        sparse = batch.sparse
        keys = [f"{self.side}_{key}" for key in sparse.keys()]  # noqa: SIM118
        return ClickBatch(
            batch.dense, Jagged(keys, sparse.values(), sparse.lengths(), sparse.weights_or_none())
        )

    def updated(self, later: Attributes, places: np.ndarray, count: int) -> Attributes:
        """Return `count` rows, which are those of `later` at `places` and the present ones elsewhere."""
        index = np.arange(count)
        index[places] = len(self.rows) + np.arange(len(places))
        return replace(later, rows=Rows.join([self.rows, later.rows]).take(index))

    def taken(self, index: np.ndarray) -> Attributes:
        """Return these rows, in this order. The index -1 gives a row of unknown ids and mean numbers."""
        # A row of zeros and empty lists is appended, which the index -1 then takes.
        fields = {name: np.zeros_like(field[:1]) for name, field in self.rows.fields.items()}
        bags = {
            position: (items[:0], np.zeros(1, lengths.dtype))
            for position, (items, lengths) in self.rows.bags.items()
        }
        return replace(self, rows=Rows.join([self.rows, Rows(fields, bags)]).take(index))

    def save(self, path: str | os.PathLike[str]) -> None:
        arrays = {"version": np.array(_VERSION), **self.rows.fields}
        for position, (items, lengths) in self.rows.bags.items():
            arrays |= {f"items {position}": items, f"lengths {position}": lengths}
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str], schema: Schema, side: str) -> Attributes | None:
        """Read what `save` wrote. Return None if the side has no column."""
        if not (side_schema := side_of(schema, side)).columns:
            return None
        try:
            with np.load(path) as stored:
                arrays = dict(stored)
            version = arrays["version"]
            fields = {name: arrays[name] for name in ("rows", "ids", "dense")}
            positions = [int(name.split()[1]) for name in arrays if name.startswith("items ")]
            bags = {
                position: (arrays[f"items {position}"], arrays[f"lengths {position}"])
                for position in positions
            }
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"{path} is missing or damaged: {error}") from None
        if version != _VERSION:
            raise DataError(f"{path}: format version {version}, but this release reads {_VERSION}")
        return cls(side, side_schema, Rows(fields, bags))
