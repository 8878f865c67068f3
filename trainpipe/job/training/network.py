"""A job's model: built from the schema and the settings, and stored unsharded as safetensors."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from batches import Schema
from batches.eventlog.attributes import side_of
from trainpipe.checkpoint import streaming
from trainpipe.checkpoint.tensor_file import Streamed
from trainpipe.job.planning import tables
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.runs.folder import check_version
from trainpipe.models import DLRM, ClickModel, DCNv2, DeepFM, MMoE, SASRec, TwoTower
from trainpipe.models.next_item import NextItemModel
from trainpipe.models.tables import declaring
from trainpipe.tables.adapters.wrappers import process_group

_VERSION = 2  # a file with no mapped table is written as version 1, which it still is
_FOR_IDS = {"lr": 0.001, "l2": 0.01}
_FOR_AMOUNTS = {"lr": 0.003, "l2": 0.05}
_FEW_IDS = 100

CLASSES: dict[str, type[ClickModel]] = {"deepfm": DeepFM, "dlrm": DLRM, "dcnv2": DCNv2, "mmoe": MMoE}
TITLES = {name: kind.__name__ for name, kind in CLASSES.items()} | {
    "sasrec": "SASRec",
    "two-tower": "Two towers",
}

Model = ClickModel | NextItemModel


def with_defaults_for(schema: Schema, settings: Settings) -> Settings:
    """Fills in the settings whose defaults depend on the data.

    On a log of ids the tables learn, and the dense layers follow. On a table of amounts it is the other way
    round, and the buckets' vectors only fit noise unless they are held back.
    """
    amounts = sum(column.kind in ("numeric", "vector") for column in schema.inputs)
    many_ids = any(column.holds_ids and column.distinct > _FEW_IDS for column in schema.inputs)
    of_amounts = amounts > len(schema.inputs) / 2 and not many_ids
    defaults = _FOR_AMOUNTS if of_amounts else _FOR_IDS
    unset: dict[str, Any] = {
        name: value for name, value in defaults.items() if getattr(settings, name) is None
    }
    return dataclasses.replace(settings, **unset)


def build_model(schema: Schema, settings: Settings) -> Model:
    """The seed alone sets the weights, so every rank builds the same ones."""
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
    of_user, of_item = (own if (own := side_of(schema, side)).columns else None for side in ("user", "item"))
    return TwoTower(items, settings.dim, of_user, of_item, settings.dropout, settings.repeats)


def plain_name(name: str) -> str:
    """A staged model names its layers by their numbers alone."""
    return f"layers.{name}" if name[0].isdigit() else name


def save_weights(model: nn.Module, path: Path) -> None:
    """Every rank calls it. A mapped table gets a row of zeros before its own, for the ids that have none."""
    tensors = {plain_name(name): value for name, value in streaming.streamed(model).items()}
    mapped = [name.removesuffix("header") + "weight" for name in tensors if name.endswith(".header")]
    for name in mapped:
        (rows, width), dtype, blocks = tensors[name]
        zeros = torch.zeros(1, width, dtype=dtype)
        tensors[name] = Streamed((rows + 1, width), dtype, itertools.chain([zeros], blocks))
    streaming.write_together(tensors, path, {"version": str(_VERSION if mapped else 1)}, process_group(model))


def mapped_weights(path: Path) -> dict[str, Tensor]:
    """Views of the file, which is read only where they are used. Writing to one leaves the file as it is."""
    if not path.exists():
        raise JobError(
            f"{path.parent}: the run has not finished; continue it with `trainpipe train --resume`"
        )
    with _blaming(path), safe_open(path, "pt") as file:
        check_version(path, (file.metadata() or {}).get("version"), _VERSION)
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def load_model(schema: Schema, settings: Settings, path: Path) -> Model:
    """No table is allocated: the model is built without memory, and takes the mapped weights as its own.

    The schema's mapped columns get the ids that were admitted as their vocabularies.
    """
    weights = mapped_weights(path)
    tables.as_vocabularies(schema, weights)
    with torch.device("meta"):
        model = build_model(schema, settings)
    with _blaming(path):
        model.load_state_dict(weights, assign=True)
    return model


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        raise JobError(
            f"{path}: damaged, or from another run: {' '.join(str(error).split())[:200]}"
        ) from None
