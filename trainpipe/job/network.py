"""A job's model: built from the schema and the settings, and stored unsharded as safetensors."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from batches import Schema
from trainpipe.job.folder import check_version, replacing
from trainpipe.job.settings import JobError, Settings
from trainpipe.models import DLRM, ClickModel, DCNv2, DeepFM

_VERSION = 1
_FOR_IDS = {"lr": 0.001, "l2": 0.01}
_FOR_AMOUNTS = {"lr": 0.003, "l2": 0.05}
_FEW_IDS = 100

CLASSES: dict[str, type[ClickModel]] = {"deepfm": DeepFM, "dlrm": DLRM, "dcnv2": DCNv2}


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


def build_model(schema: Schema, settings: Settings) -> ClickModel:
    """The seed alone sets the weights, so every rank builds the same ones."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        options = {"hidden": settings.hidden, "dropout": settings.dropout, "l2": settings.l2}
        return CLASSES[settings.model].from_schema(schema, settings.dim, **options)


def save_weights(weights: dict[str, Tensor], path: Path) -> None:
    """Takes what `checkpoint.gather` gives. A staged model names its layers by their numbers alone."""
    plain = {f"layers.{name}" if name[0].isdigit() else name: value for name, value in weights.items()}
    with replacing(path) as partial:
        save_file(plain, partial, {"version": str(_VERSION)})
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private


def load_weights(model: ClickModel, path: Path) -> None:
    if not path.exists():
        raise JobError(
            f"{path.parent}: the run has not finished; continue it with `trainpipe train --resume`"
        )
    try:
        with safe_open(path, "pt") as file:
            check_version(path, (file.metadata() or {}).get("version"), _VERSION)
            model.load_state_dict({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise JobError(
            f"{path}: damaged, or from another run: {' '.join(str(error).split())[:200]}"
        ) from None
