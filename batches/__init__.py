"""What a batch is, and where batches come from."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from batches.clicks import ClickBatch
from batches.dataclass import DataclassBatch
from batches.errors import DataError
from batches.jagged import Jagged

if TYPE_CHECKING:
    from batches.eventlog.reading import read_events
    from batches.events import Events
    from batches.files.source import Source
    from batches.fit.base import Encoding
    from batches.infer import infer_schema
    from batches.joins import join
    from batches.loader import ClickLoader
    from batches.schema import Schema
    from batches.sequences import HeldOutLoader, SequenceBatch, SequenceLoader
    from batches.split import RandomSplit, Split
    from batches.synthetic import synthetic_clicks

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
_HOMES = {
    "ClickLoader": "loader",
    "Encoding": "fit.base",
    "Events": "events",
    "HeldOutLoader": "sequences",
    "RandomSplit": "split",
    "Schema": "schema",
    "SequenceBatch": "sequences",
    "SequenceLoader": "sequences",
    "Source": "files.source",
    "Split": "split",
    "infer_schema": "infer",
    "join": "joins",
    "read_events": "eventlog.reading",
    "synthetic_clicks": "synthetic",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'batches' has no attribute {name!r}")
    return getattr(import_module(f"batches.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
