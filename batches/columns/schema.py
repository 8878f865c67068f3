"""`Schema`, which records what each column is and how its values become a model's input.

`infer_schema` makes one. A model takes the sizes of its tables from it, and the loader encodes rows by it. A
run stores it, so that later data is encoded exactly as the training rows were.
"""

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
# These fields of a column are stored in vocabulary.npz, under these names with the column's index.
_ARRAYS = {"vocabulary": "column_{}", "sample": "sample_{}", "vocabulary_rows": "rows_{}"}


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.uint64)


@dataclass
class Column:
    """One column's kind, and all that is needed to encode its values.

    `kind` is label, weight, numeric, categorical, list, timestamp, vector or ignored, and in a log of events
    also user, item or time. `reason` says why it has that kind.

    A field that an earlier version of the format lacks has a default under which the column is read as it was
    then.
    """

    name: str
    kind: str
    reason: str = ""
    missing: int = 0  # This many training rows have no value.
    distinct: int = 0  # The training rows have this many different values. A large number is an estimate.
    # For ids, `form` says which spellings are one id: "integer" (7.0 is 7), "boolean" (yes is true) or
    # "text". For times, it is "yymmddhh" or "yyyymmddhh" if they are written so.
    form: str = ""
    separator: str = "|"  # This stands between a list's items.
    mean_length: float = 1.0
    # An id is looked up in `vocabulary`, which has sorted hashes, and gets row 0 if it is not there. If
    # `hashed_rows` is set, the id is hashed into that many rows instead.
    hashed_rows: int = 0
    # A mapped table takes the hashes themselves, and gives up to `hashed_rows` of them a row each.
    mapped: bool = False
    vocabulary: np.ndarray = field(default_factory=_no_hashes, repr=False, compare=False)
    # A number or a time falls into a bucket between `edges`. Its value goes through a signed log if `log` is
    # set, and is then standardised by `center` and `scale`.
    edges: list[float] = field(default_factory=list, repr=False)
    log: bool = False
    center: float = 0.0
    scale: float = 1.0
    infinite: int = 0  # This many infinite values were clipped.
    amount: bool = False  # The ids are also given to the model as numbers.
    # A vector has `width` numbers, each with its own centre and scale.
    width: int = 0
    centers: list[float] = field(default_factory=list, repr=False)
    scales: list[float] = field(default_factory=list, repr=False)
    # These give the text of a missing id, whether 0 pads a list, and whether items are written `id:weight`.
    null: str = ""
    padded: bool = False
    weighted: bool = False
    # These two serve to notice changed data: the share of unknown ids to expect in new rows, and for a hashed
    # column, which has no vocabulary, the smallest hashes of its training ids.
    unknown_share: float = 0.0
    sample: np.ndarray = field(default_factory=_no_hashes, repr=False, compare=False)
    # Once a vocabulary has grown, this has the row of each of its ids. Until then, they are rows 1, 2, 3, ...
    vocabulary_rows: np.ndarray = field(default_factory=_no_hashes, repr=False, compare=False)
    # A history is a list of a user's past items. It shares the table of the item's column, `history_of`, and
    # only its last `history_length` ids count.
    history_of: str = ""
    history_length: int = 0
    side: str = ""  # In a log of events, this says whether the column describes the "user" or the "item".

    @property
    def holds_ids(self) -> bool:
        return self.kind in ("categorical", "list")

    def rows_of_vocabulary(self) -> np.ndarray:
        """Return the table row of each id in `vocabulary`."""
        grown = len(self.vocabulary_rows) > 0
        if grown:
            return self.vocabulary_rows
        return np.arange(1, len(self.vocabulary) + 1, dtype=np.int32)

    def table_rows_of(self, hashes: np.ndarray) -> np.ndarray:
        """Return the table row of each hashed id. A mapped table gets the hashes themselves."""
        if self.mapped:
            return hashes.view(np.int64)
        if self.hashed_rows:
            return (hashes % np.uint64(self.hashed_rows)).astype(np.int32)
        if not len(self.vocabulary):
            return np.zeros(len(hashes), np.int32)
        places = np.searchsorted(self.vocabulary, hashes).clip(max=len(self.vocabulary) - 1)
        if len(self.vocabulary_rows):
            rows = self.vocabulary_rows[places]
        else:
            rows = places + 1
        return np.where(self.vocabulary[places] == hashes, rows, 0).astype(np.int32)

    def table_rows(self) -> dict[str, int]:
        """Return the size of each table that this column feeds, by the ending of the table's name."""
        if self.kind == "vector":
            return {"": 2}  # One row is for a missing vector, and one for any other.
        tables = {}
        bucket_ending = ""
        if self.holds_ids:
            tables[""] = self.hashed_rows or len(self.vocabulary) + 1
            bucket_ending = "_amount"
        if self.edges:
            tables[bucket_ending] = len(self.edges) + 2  # Row 0 is for a missing value.
        if self.kind == "timestamp":
            return {**tables, "_hour": 24 + 1, "_weekday": 7 + 1}
        return tables

    def dense_names(self) -> list[str]:
        """Return a name for each number that this column adds to a batch's `dense` field."""
        if self.kind == "vector":
            return [f"{self.name}[{index}]" for index in range(self.width)]
        if self.amount or self.kind in ("numeric", "timestamp"):
            return [self.name]
        return []


@dataclass
class Target:
    """A label that a model predicts. `kind` is binary, soft (from 0 to 1), count or regression.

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
    """One key of a batch's `sparse` field, with its column, its table's size, and whether it is a list."""

    key: str
    column: str
    rows: int
    multi: bool


@dataclass
class Schema:
    """The columns of a data set and its labels, as `infer_schema` found them.

    `rows` counts all the rows that were read, and `fitted_rows` those that the statistics come from.
    `group` names the column for grouped AUC. `notes` are remarks for the user on how the data was read.
    `warnings` name the columns that are likely leaks of a label. `time_order` names the columns that order a
    log of events, the most significant first.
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
        if not self.targets and self.label is not None:  # A label column with no target is a yes or no.
            self.targets = [
                Target(self.label, self.label, rows=self.fitted_rows, mean=self.positive_rate or 0.0)
            ]

    def __getitem__(self, name: str) -> Column:
        known = [column.name for column in self.columns]
        return self.columns[known.index(names.match([name], known, "the schema")[0])]

    def column_of_kind(self, kind: str) -> str | None:
        """Return the name of the first column of this kind, or None."""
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
        """The keys of a batch's `sparse` field, in order."""
        # Keys name modules and saved tensors, so they are plain whatever the column is called.
        features: list[Feature] = []
        for column in self.inputs:
            stem = re.sub(r"[^a-z0-9]+", "_", column.name.lower()).strip("_")[:32]
            for ending, rows in column.table_rows().items():
                features.append(
                    Feature(f"t{len(features)}_{stem}{ending}", column.name, rows, column.kind == "list")
                )
        return features

    @property
    def histories(self) -> dict[str, str]:
        """A map from each history's feature key to the key of the item whose table it reads."""
        # In reverse, a column's first feature, that of its ids, overwrites its later ones.
        keys = {feature.column: feature.key for feature in reversed(self.features)}
        return {keys[column.name]: keys[column.history_of] for column in self.inputs if column.history_of}

    def share_vocabularies(self) -> None:
        """Give each history the vocabulary of its item's column, as the two read one table."""
        for column in self.inputs:
            if column.history_of:
                for name in ("hashed_rows", "mapped", *_ARRAYS):
                    setattr(column, name, getattr(self[column.history_of], name))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write schema.json and vocabulary.npz into the folder."""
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
        """Read a schema that this release or an earlier one saved into the folder."""
        path = Path(folder) / "schema.json"
        try:
            content = json.loads(path.read_text())
            if (version := content.pop("version")) not in range(1, VERSION + 1):
                raise DataError(f"{path}: format version {version}, but this release reads up to {VERSION}")
            columns = [Column(**described) for described in content.pop("columns")]
            with np.load(path.with_name("vocabulary.npz")) as arrays:
                for index, column in enumerate(columns):
                    for name, stored in _ARRAYS.items():
                        # Version 1 stored only the vocabulary.
                        if name == "vocabulary" or stored.format(index) in arrays:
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
    """Fill in each column's `unknown_share`, which version 1 did not store.

    An id outside the vocabulary was seen about once. The estimate allows for twice, so that it errs towards
    no warning.
    """
    for column in schema.columns:
        if column.holds_ids and not column.hashed_rows:
            left_out = max(column.distinct - len(column.vocabulary), 0)
            ids = schema.fitted_rows * column.mean_length
            if column.kind == "categorical":
                ids = schema.fitted_rows - column.missing
            column.unknown_share = min(2 * left_out / max(ids, 1), 1.0)
