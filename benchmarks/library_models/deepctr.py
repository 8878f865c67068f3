"""Every model of DeepCTR-Torch, with its default settings and its default L2 penalty."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.library_models.common import DIM, HISTORY, ROWS, VOCABULARY, Batch, Trainable, fit_labels
from benchmarks.pipeline.deepfm import import_deepctr

_COLUMN_OF = {"hist_item": "seq", "neg_hist_item": "neg"}  # The library expects the names on the left.


def builders() -> dict[str, Callable[[], Trainable]]:
    library = import_deepctr()
    classes = inspect.getmembers(library.models, inspect.isclass)
    return {name: functools.partial(_build, library, kind) for name, kind in classes}


def _build(library: Any, kind: Any) -> Trainable:
    inputs = library.inputs
    arguments = inspect.signature(kind).parameters

    def history(name: str) -> Any:
        # Some models count their fields by their tables, so only those made for histories share one.
        table = "item" if "history_feature_list" in arguments else name
        feature = inputs.SparseFeat(name, VOCABULARY, DIM, embedding_name=table)
        return inputs.VarLenSparseFeat(feature, HISTORY, length_name="length")

    columns = [inputs.SparseFeat(name, VOCABULARY, DIM) for name in ("user", "item", "shop", "other")]
    if kind.__name__ not in ("AFM", "CCPM"):  # These two take no numbers.
        columns.append(inputs.DenseFeat("price"))
    if kind.__name__ != "ONN":
        columns.append(history("hist_item"))
    model: nn.Module
    if kind.__name__ == "DIEN":
        model = kind([*columns, history("neg_hist_item")], ["item"], use_negsampling=True)
    elif "history_feature_list" in arguments:
        model = kind(columns, ["item"])
    elif "linear_feature_columns" in arguments:
        model = kind(columns, columns)
    else:
        model = kind(columns)
    return Trainable(model, _loss)


def _loss(model: Any, batch: Batch) -> Tensor:
    """The library's models take all columns, ids too, as one matrix of floats."""
    columns = [batch[_COLUMN_OF.get(name, name)].view(ROWS, -1).float() for name in model.feature_index]
    predictions = model(torch.cat(columns, 1))
    return fit_labels(predictions, batch) + model.get_regularization_loss() + model.aux_loss
