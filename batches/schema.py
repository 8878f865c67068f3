"""What each column is, and how its values become a model's input."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batches import names
from batches.errors import DataError

VERSION = 2
FEATURE_KINDS = ("numeric", "categorical", "list", "timestamp", "vector")
_ARRAYS = {"vocabulary": "column_{}", "sample": "sample_{}"}  # their names in vocabulary.npz


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass
class Column:
    """`kind` is label, weight, numeric, categorical, list, timestamp, vector or ignored; `reason` says why.

    The defaults of the fields that version 1 lacks make a column read as it did then.
    """

    name: str
    kind: str
    reason: str = ""
    missing: int = 0
    distinct: int = 0
    # Ids: through `vocabulary` (sorted hashes, and row 0 for all others), or hashed into `hashed_rows`.
    form: str = ""
    separator: str = "|"
    mean_length: float = 1.0
    hashed_rows: int = 0
    vocabulary: np.ndarray = field(default_factory=_no_hashes, repr=False, compare=False)
    # Numbers and times: a bucket between `edges`, and a value of (log or not, less `center`) / `scale`.
    edges: list[float] = field(default_factory=list, repr=False)
    log: bool = False
    center: float = 0.0
    scale: float = 1.0
    infinite: int = 0  # how many were clipped
    amount: bool = False  # ids that are also given to the model as numbers
    # Vectors: `width` numbers, each with its own centre and scale.
    width: int = 0
    centers: list[float] = field(default_factory=list, repr=False)
    scales: list[float] = field(default_factory=list, repr=False)
    # How ids are spelled: the text for a missing one; whether 0 pads a list; whether items are `id:weight`.
    null: str = ""
    padded: bool = False
    weighted: bool = False
    # To notice changed data: the share of unknown ids to expect, and a hashed column's smallest hashes.
    unknown_share: float = 0.0
    sample: np.ndarray = field(default_factory=_no_hashes, repr=False, compare=False)

    @property
    def holds_ids(self) -> bool:
        return self.kind in ("categorical", "list")

    def table_rows(self) -> dict[str, int]:
        """The sizes of the tables that this column feeds, by the ending of their names."""
        if self.kind == "vector":
            return {"": 2}  # missing or not
        tables = {"": self.hashed_rows or len(self.vocabulary) + 1} if self.holds_ids else {}
        if self.edges:
            tables["_amount" if self.holds_ids else ""] = len(self.edges) + 2  # row 0 is for a missing value
        return {**tables, "_hour": 25, "_weekday": 8} if self.kind == "timestamp" else tables

    def dense_names(self) -> list[str]:
        """One for each number that this column adds to a batch's `dense` field."""
        if self.kind == "vector":
            return [f"{self.name}[{index}]" for index in range(self.width)]
        return [self.name] if self.amount or self.kind in ("numeric", "timestamp") else []


class Feature(NamedTuple):
    """One key of a batch's `sparse` field, and the table that it reads."""

    key: str
    column: str
    rows: int
    multi: bool


@dataclass
class Schema:
    """Made by `infer_schema`. `rows` counts all rows read, `fitted_rows` those the statistics come from.

    `warnings` name the columns that are likely leaks of the label.
    """

    columns: list[Column]
    rows: int = 0
    fitted_rows: int = 0
    positive_rate: float | None = None
    group: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __getitem__(self, name: str) -> Column:
        known = [column.name for column in self.columns]
        return self.columns[known.index(names.match([name], known, "the schema")[0])]

    @property
    def label(self) -> str | None:
        return next((column.name for column in self.columns if column.kind == "label"), None)

    @property
    def weight(self) -> str | None:
        return next((column.name for column in self.columns if column.kind == "weight"), None)

    @property
    def inputs(self) -> list[Column]:
        """The columns that a model reads, sorted by name so that a file's column order changes nothing."""
        used = [column for column in self.columns if column.kind in FEATURE_KINDS]
        return sorted(used, key=lambda column: (names.key(column.name), column.name))

    @property
    def dense(self) -> list[str]:
        """The columns of a batch's `dense` field."""
        return [name for column in self.inputs for name in column.dense_names()]

    @property
    def weighted_ids(self) -> bool:
        """Whether a batch's `sparse` field has weights. Then every table must pool by a weighted sum."""
        return any(column.weighted for column in self.inputs)

    @property
    def features(self) -> list[Feature]:
        # Keys name modules and saved tensors, so they are plain whatever the column is called.
        found: list[Feature] = []
        for column in self.inputs:
            stem = re.sub(r"[^a-z0-9]+", "_", column.name.lower()).strip("_")[:32]
            for ending, rows in column.table_rows().items():
                found.append(
                    Feature(f"t{len(found)}_{stem}{ending}", column.name, rows, column.kind == "list")
                )
        return found

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes schema.json, and vocabulary.npz beside it."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        content = {"version": VERSION, **dataclasses.asdict(self)}
        arrays = {
            stored.format(index): column.pop(name)
            for index, column in enumerate(content["columns"])
            for name, stored in _ARRAYS.items()
        }
        np.savez(Path(folder) / "vocabulary.npz", version=VERSION, **arrays)
        (Path(folder) / "schema.json").write_text(json.dumps(content, indent=1) + "\n")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Schema:
        path = Path(folder) / "schema.json"
        try:
            content = json.loads(path.read_text())
            if (version := content.pop("version")) not in (1, VERSION):
                raise DataError(f"{path}: format version {version}, but this release reads up to {VERSION}")
            columns = [Column(**described) for described in content.pop("columns")]
            with np.load(path.with_name("vocabulary.npz")) as arrays:
                for index, column in enumerate(columns):
                    for name in _ARRAYS if version > 1 else ["vocabulary"]:
                        setattr(column, name, arrays[_ARRAYS[name].format(index)])
            schema = cls(columns, **content)
            if version == 1:
                _estimate_unknown_shares(schema)
            return schema
        except DataError:
            raise
        except (
            OSError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            EOFError,
            zipfile.BadZipFile,
        ) as error:
            raise DataError(f"{path} or its vocabulary.npz is missing or damaged: {error}") from None


def _estimate_unknown_shares(schema: Schema) -> None:
    """Version 1 did not store them. An id outside the vocabulary was seen about once; we allow twice."""
    for column in schema.columns:
        if column.holds_ids and not column.hashed_rows:
            left_out = max(column.distinct - len(column.vocabulary), 0)
            single = column.kind == "categorical"
            ids = schema.fitted_rows - column.missing if single else schema.fitted_rows * column.mean_length
            column.unknown_share = min(2 * left_out / max(ids, 1), 1.0)
