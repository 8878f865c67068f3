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

from batches.columns import names
from batches.errors import DataError

VERSION = 3
FEATURE_KINDS = ("numeric", "categorical", "list", "timestamp", "vector")
_ARRAYS = {
    "vocabulary": "column_{}",
    "sample": "sample_{}",
    "vocabulary_rows": "rows_{}",
}  # their names in vocabulary.npz


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass
class Column:
    """`kind` is label, weight, numeric, categorical, list, timestamp, vector or ignored; `reason` says why.
    A log of events also has a user and an item.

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
    mapped: bool = False  # the table gets the hashes, and gives up to `hashed_rows` of them a row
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
    # Once a vocabulary has grown, the row of each of its ids. Until then they follow its order, from 1.
    vocabulary_rows: np.ndarray = field(default_factory=_no_hashes, repr=False, compare=False)
    # A list in order, of which the last `history_length` count: the column whose table it shares.
    history_of: str = ""
    history_length: int = 0
    side: str = ""  # in a log of events, whom the column describes: the "user" or the "item"

    @property
    def holds_ids(self) -> bool:
        return self.kind in ("categorical", "list")

    def rows_of_vocabulary(self) -> np.ndarray:
        grown = len(self.vocabulary_rows) > 0
        return self.vocabulary_rows if grown else np.arange(1, len(self.vocabulary) + 1, dtype=np.int32)

    def table_rows_of(self, hashes: np.ndarray) -> np.ndarray:
        if self.mapped:
            return hashes.view(np.int64)
        if self.hashed_rows:
            return (hashes % np.uint64(self.hashed_rows)).astype(np.int32)
        if not len(self.vocabulary):
            return np.zeros(len(hashes), np.int32)
        places = np.searchsorted(self.vocabulary, hashes).clip(max=len(self.vocabulary) - 1)
        rows = self.vocabulary_rows[places] if len(self.vocabulary_rows) else places + 1
        return np.where(self.vocabulary[places] == hashes, rows, 0).astype(np.int32)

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


@dataclass
class Target:
    """One thing to predict. `kind` is binary, soft (from 0 to 1), count or regression.

    With a `comparison` such as ">=", the label is whether the column compares so to `value`. `rows` counts
    the training rows that have the label, and `mean` and `scale` are theirs. If none of them is negative, the
    label is `never_negative`, and so is its prediction.
    """

    name: str
    column: str
    kind: str = "binary"
    comparison: str = ""
    value: str = ""
    rows: int = 0
    mean: float = 0.0
    scale: float = 1.0
    never_negative: bool = False


class Feature(NamedTuple):
    """One key of a batch's `sparse` field, and the table that it reads."""

    key: str
    column: str
    rows: int
    multi: bool


@dataclass
class Schema:
    """Made by `infer_schema`. `rows` counts all rows read, `fitted_rows` those the statistics come from.

    `warnings` name the columns that are likely leaks of the label. `time_order` names those that order a log
    of events, the most significant first.
    """

    columns: list[Column]
    rows: int = 0
    fitted_rows: int = 0
    positive_rate: float | None = None
    group: str | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    time_order: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.targets and self.label is not None:  # a label column alone is a yes or no
            self.targets = [
                Target(self.label, self.label, rows=self.fitted_rows, mean=self.positive_rate or 0.0)
            ]

    def __getitem__(self, name: str) -> Column:
        known = [column.name for column in self.columns]
        return self.columns[known.index(names.match([name], known, "the schema")[0])]

    def column_of_kind(self, kind: str) -> str | None:
        return next((column.name for column in self.columns if column.kind == kind), None)

    @property
    def label(self) -> str | None:
        return self.column_of_kind("label")

    @property
    def weight(self) -> str | None:
        return self.column_of_kind("weight")

    @property
    def one_binary_label(self) -> bool:
        return [target.kind for target in self.targets] == ["binary"]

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

    @property
    def histories(self) -> dict[str, str]:
        """The key of each history among the features, and that of the item whose table it reads."""
        keys = {feature.column: feature.key for feature in reversed(self.features)}
        return {keys[column.name]: keys[column.history_of] for column in self.inputs if column.history_of}

    def share_vocabularies(self) -> None:
        """Gives each history the rows of its item."""
        for column in self.inputs:
            for name in ("hashed_rows", "mapped", *_ARRAYS) if column.history_of else ():
                setattr(column, name, getattr(self[column.history_of], name))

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
            if (version := content.pop("version")) not in range(1, VERSION + 1):
                raise DataError(f"{path}: format version {version}, but this release reads up to {VERSION}")
            columns = [Column(**described) for described in content.pop("columns")]
            with np.load(path.with_name("vocabulary.npz")) as arrays:
                for index, column in enumerate(columns):
                    for name, stored in _ARRAYS.items():
                        if name == "vocabulary" or stored.format(index) in arrays:  # the others came later
                            setattr(column, name, arrays[stored.format(index)])
            targets = [Target(**described) for described in content.pop("targets", [])]
            schema = cls(columns, **content, targets=targets)
            if version == 1:
                _estimate_unknown_shares(schema)
            if version < 3:  # A log had one such column at most.
                schema.time_order = [column.name for column in columns if column.kind == "time"]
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
