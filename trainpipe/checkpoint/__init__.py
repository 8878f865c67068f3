"""Saves and resumes a pipeline, and moves weights between sharded and plain models.

It also *refreshes* a model that is serving requests, which is to load the newest checkpoint's weights into
it. Every rank calls each of these functions, except `latest` and those that refresh. A folder may be any
fsspec URL, and must be one that all ranks see.
"""

from trainpipe.checkpoint.folder import latest
from trainpipe.checkpoint.loading import load
from trainpipe.checkpoint.plain import export, gather, scatter
from trainpipe.checkpoint.refreshing import Refresh, prepare_refresh, refresh
from trainpipe.checkpoint.saving import save, wait
from trainpipe.errors import CheckpointError

__all__ = [
    "CheckpointError",
    "Refresh",
    "export",
    "gather",
    "latest",
    "load",
    "prepare_refresh",
    "refresh",
    "save",
    "scatter",
    "wait",
]
