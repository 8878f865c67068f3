"""Builds a job's model from the schema and the settings, and saves and loads its weights.

The weights are stored unsharded in one safetensors file, so a model that trained on any number of ranks can
be loaded in one process.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from batches import Schema
from batches.eventlog.attributes import side_of
from trainpipe.checkpoint import streaming
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.job.planning import tables
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.runs.folder import check_version
from trainpipe.job.runs.transfer import downloaded
from trainpipe.models import DLRM, ClickModel, DCNv2, DeepFM, MMoE, SASRec, TwoTower
from trainpipe.models.next_item import NextItemModel
from trainpipe.models.tables import declaring
from trainpipe.tables.adapters.wrappers import process_group

# Version 2 added *mapped* tables, which gain a row for each new id. A file without any is still version 1.
_VERSION = 2
# These are the defaults for data that is mostly ids, and for data that is mostly numbers.
_FOR_IDS = {"lr": 0.001, "l2": 0.01}
_FOR_AMOUNTS = {"lr": 0.003, "l2": 0.05}
_FEW_IDS = 100  # A column with more distinct ids than this makes the data count as mostly ids.

CLASSES: dict[str, type[ClickModel]] = {"deepfm": DeepFM, "dlrm": DLRM, "dcnv2": DCNv2, "mmoe": MMoE}
TITLES = {name: kind.__name__ for name, kind in CLASSES.items()} | {
    "sasrec": "SASRec",
    "two-tower": "Two towers",
}

Model = ClickModel | NextItemModel


def with_defaults_for(schema: Schema, settings: Settings) -> Settings:
    """Return the settings with the learning rate and the L2 penalty filled in to suit the columns.

    If the data is mostly ids, the embedding tables do most of the learning. If it is mostly numbers, the
    dense layers do, and the embeddings of the numbers' quantile buckets only fit noise unless regularised.
    """
    amounts = sum(column.kind in ("numeric", "vector") for column in schema.inputs)
    many_ids = any(column.holds_ids and column.distinct > _FEW_IDS for column in schema.inputs)
    of_amounts = amounts > len(schema.inputs) / 2 and not many_ids
    defaults = _FOR_IDS
    if of_amounts:
        defaults = _FOR_AMOUNTS
    unset: dict[str, Any] = {
        name: value for name, value in defaults.items() if getattr(settings, name) is None
    }
    return dataclasses.replace(settings, **unset)


def build_model(schema: Schema, settings: Settings) -> Model:
    """Build the untrained model. Its weights depend on the seed alone, so every rank builds the same ones."""
    with torch.random.fork_rng(devices=[]), declaring(tables.declared(schema, settings)):
        torch.default_generator.manual_seed(settings.seed)
        if settings.next_item:
            return _next_item_model(schema, settings)
        options: dict[str, Any] = {"hidden": settings.hidden, "dropout": settings.dropout, "l2": settings.l2}
        if settings.model == "mmoe":
            options["experts"] = settings.experts
        return CLASSES[settings.model].from_schema(schema, settings.dim, **options)


def _next_item_model(schema: Schema, settings: Settings) -> NextItemModel:
    items = schema[str(schema.column_of_kind("item"))].distinct
    assert settings.dropout is not None and settings.repeats is not None  # The plan has filled them in.
    if settings.model == "sasrec":
        return SASRec(
            items, settings.dim, settings.blocks, settings.heads, settings.dropout, settings.repeats
        )
    of_user = side_of(schema, "user")
    of_item = side_of(schema, "item")
    return TwoTower(
        items, settings.dim, _if_used(of_user), _if_used(of_item), settings.dropout, settings.repeats
    )


def _if_used(side: Schema) -> Schema | None:
    """Return the schema of the users or the items, or None if it has no column."""
    if not side.columns:
        return None
    return side


def plain_name(name: str) -> str:
    """Return a weight's name as it is without --stages, under which layers are named by number alone."""
    if name[0].isdigit():
        return f"layers.{name}"
    return name


def save_weights(model: nn.Module, path: AnyPath) -> None:
    """Write the model's weights, unsharded, to one file. Every rank must call it.

    A mapped table gets a row of zeros before its own rows, for the ids that have no row.
    """
    tensors = {plain_name(name): value for name, value in streaming.streamed(model).items()}
    # Only a mapped table has a tensor named "header" beside its weight.
    mapped = [name.removesuffix("header") + "weight" for name in tensors if name.endswith(".header")]
    for name in mapped:
        (rows, width), dtype, blocks = tensors[name]
        zeros = torch.zeros(1, width, dtype=dtype)
        tensors[name] = Streamed((rows + 1, width), dtype, itertools.chain([zeros], blocks))
    version = 1
    if mapped:
        version = _VERSION
    streaming.write_together(tensors, path, {"version": str(version)}, process_group(model))


def memory_mapped_weights(path: AnyPath) -> dict[str, Tensor]:
    """Return the file's tensors, memory-mapped so that only the parts in use are read.

    Writing to one of them does not change the file.
    """
    if not path.exists():
        raise JobError(
            f"{path.parent}: the run has not finished; continue it with `trainpipe train --resume`"
        )
    # The copy of a file behind a URL is removed at once, and its pages last as long as they are in use.
    with (
        downloaded(path.parent, [path.name]) as local,
        _blaming(path),
        safe_open(local / path.name, "pt") as file,
    ):
        check_version(path, (file.metadata() or {}).get("version"), _VERSION)
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def load_model(schema: Schema, settings: Settings, weights: Mapping[str, Tensor], path: AnyPath) -> Model:
    """Return the trained model, which uses the weights from `path` as its own and allocates no table.

    This also changes the schema: each column with a mapped table gets that table's ids as its vocabulary.
    """
    weights = dict(weights)
    tables.as_vocabularies(schema, weights)
    with torch.device("meta"):
        model = build_model(schema, settings)
    with _blaming(path):
        model.load_state_dict(weights, assign=True)
    return model


@contextmanager
def _blaming(path: AnyPath) -> Iterator[None]:
    """Turn an error from reading the weights into a JobError that names the file."""
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        raise JobError(
            f"{path}: damaged, or from another run: {' '.join(str(error).split())[:200]}"
        ) from None
