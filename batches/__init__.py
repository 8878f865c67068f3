"""What a batch is, and where batches come from. This package needs nothing of `trainpipe`.

`containers` has the types of a batch. The other folders follow the way from a file to a batch:

    files/      reads files of any format as chunks of raw columns
    values/     parses a column's values as numbers, times, ids or lists
    columns/    works out what each column is, which gives the `Schema`
    splits/     decides which rows train, validate and test
    fit/        collects the vocabularies and scales of the training rows
    loading/    encodes, shuffles and batches the rows, for models of clicks and ratings
    eventlog/   does the same with each user's sequence of events, for next-item models
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batches.containers.clicks import ClickBatch
from batches.containers.dataclass import DataclassBatch
from batches.containers.jagged import Jagged
from batches.errors import DataError

if TYPE_CHECKING:
    from batches.columns.infer import infer_schema
    from batches.columns.schema import Schema
    from batches.eventlog.batch import SequenceBatch
    from batches.eventlog.evaluation import HeldOutLoader
    from batches.eventlog.events import Events
    from batches.eventlog.reading import read_events
    from batches.eventlog.sequences import SequenceLoader
    from batches.files.joins import join
    from batches.files.source import Source
    from batches.fit.base import Encoding
    from batches.loading.loader import ClickLoader
    from batches.loading.synthetic import synthetic_clicks
    from batches.splits.by_row import RandomSplit, Split

from_fields = DataclassBatch.from_fields

__all__ = [
    "ClickBatch",
    "ClickLoader",
    "DataError",
    "DataclassBatch",
    "Encoding",
    "Events",
    "HeldOutLoader",
    "Jagged",
    "RandomSplit",
    "Schema",
    "SequenceBatch",
    "SequenceLoader",
    "Source",
    "Split",
    "from_fields",
    "infer_schema",
    "join",
    "read_events",
    "synthetic_clicks",
]

# The readers need NumPy and pyarrow, and the batch types must not, so the readers load on first use.
_MODULE_OF = {
    "ClickLoader": "loading.loader",
    "Encoding": "fit.base",
    "Events": "eventlog.events",
    "HeldOutLoader": "eventlog.evaluation",
    "RandomSplit": "splits.by_row",
    "Schema": "columns.schema",
    "SequenceBatch": "eventlog.batch",
    "SequenceLoader": "eventlog.sequences",
    "Source": "files.source",
    "Split": "splits.by_row",
    "infer_schema": "columns.infer",
    "join": "files.joins",
    "read_events": "eventlog.reading",
    "synthetic_clicks": "loading.synthetic",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'batches' has no attribute {name!r}")
    return getattr(import_module(f"batches.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
