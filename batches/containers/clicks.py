"""`ClickBatch`, the batch that `ClickLoader` yields and the models of clicks and ratings take."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from batches.containers.dataclass import DataclassBatch
from batches.containers.jagged import Jagged


@dataclass
class ClickBatch(DataclassBatch):
    """Some rows of a log, encoded by a schema."""

    dense: Tensor  # float32 [rows, numeric columns]
    sparse: Jagged  # table rows, under the keys of the schema's features
    # float32 [rows]. Several labels have the shape [rows, labels], with NaN for an empty one.
    labels: Tensor | None = None
    weights: Tensor | None = None
    groups: Tensor | None = None  # int64, equal within a group
    rows: Tensor | None = None  # each row's number in its source, from 0
