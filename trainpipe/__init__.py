"""An exact, overlapped training pipeline for recommender models."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainpipe.comm.launch import init_distributed
    from trainpipe.errors import BatchError, RankError
    from trainpipe.job.runs.served import load
    from trainpipe.pipeline import TrainPipelineSparseDist
    from trainpipe.retrieval import top_k
    from trainpipe.tables.mapped_ids import id_counts, id_vectors
    from trainpipe.tables.modules import EmbeddingBags, Embeddings, Table
    from trainpipe.tables.optim.kinds import TableOptimizer
    from trainpipe.tables.optim.plain import (
        PartialRowWiseAdam,
        RowWiseAdagrad,
        SparseAdagrad,
        SparseAdam,
        SparseAdamW,
        SparseSGD,
    )
    from trainpipe.tables.shard import shard, table_optimizer
    from trainpipe.tables.store.budget import Cache
    from trainpipe.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "BatchError",
    "Cache",
    "EmbeddingBags",
    "Embeddings",
    "PartialRowWiseAdam",
    "RankError",
    "RowWiseAdagrad",
    "SparseAdagrad",
    "SparseAdam",
    "SparseAdamW",
    "SparseSGD",
    "Table",
    "TableOptimizer",
    "TrainPipelineSparseDist",
    "Trainer",
    "id_counts",
    "id_vectors",
    "init_distributed",
    "load",
    "shard",
    "table_optimizer",
    "top_k",
]

# Names load on first use, so that the command line can answer --help without importing torch.
_MODULES = {
    "errors": ["BatchError", "RankError"],
    "job.runs.served": ["load"],
    "comm.launch": ["init_distributed"],
    "pipeline": ["TrainPipelineSparseDist"],
    "tables.mapped_ids": ["id_counts", "id_vectors"],
    "retrieval": ["top_k"],
    "tables.modules": ["EmbeddingBags", "Embeddings", "Table"],
    "tables.optim.kinds": ["TableOptimizer"],
    "tables.optim.plain": [
        "PartialRowWiseAdam",
        "RowWiseAdagrad",
        "SparseAdagrad",
        "SparseAdam",
        "SparseAdamW",
        "SparseSGD",
    ],
    "tables.store.budget": ["Cache"],
    "tables.shard": ["shard", "table_optimizer"],
    "trainer": ["Trainer"],
}
_SUBMODULES = {"checkpoint", "metrics", "models", "retrieval", "stages", "testing", "timeline", "trainer"}


def _watch_torchrec() -> None:
    """Start noting which tables are frozen as torchrec shards them, since its sharded tables forget that.

    Importing the module does it. That needs torch, so it waits until something else has imported torch.
    """
    if sys.modules.get("torch") is not None:
        import_module("trainpipe.tables.adapters.torchrec.frozen")


_watch_torchrec()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"trainpipe.{name}")
    for module, names in _MODULES.items():
        if name in names:
            value = getattr(import_module(f"trainpipe.{module}"), name)
            _watch_torchrec()
            return value
    raise AttributeError(f"module 'trainpipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
