"""Scores a few requests in a fraction of a millisecond, for `predict` on dicts.

With so few rows, nearly all the time goes into calling operators, and a call to NumPy costs a tenth of one to
torch. So NumPy does the lookups, the MLP and DeepFM's interaction, and torch runs any other layer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import nn

from batches.columns.schema import Target
from trainpipe.models.base import Hidden, Logit
from trainpipe.models.deepfm import Factorisation
from trainpipe.models.heads import MOST_LOG_COUNT
from trainpipe.serving.graphs import ScoringGraph

_NO_IDS = np.zeros((0, 0), np.int64)


class Scorer:
    """Computes the same scores as `graph` from the arrays of `Inputs`, and shares that graph's weights.

    If a table is not in float32 on the CPU, it simply calls the graph.
    """

    def __init__(self, graph: ScoringGraph, device: torch.device) -> None:
        self._graph = graph
        self._device = device
        self._lookups = graph.features.lookups
        self._histories = graph.features.histories
        weights = [rows.get_buffer("weight") for rows in graph.features.tables]
        in_numpy = all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        self._tables = None
        self._layers = []
        if in_numpy:
            self._tables = [weight.numpy() for weight in weights]
            self._layers = [_in_numpy(layer) for layer in graph.layers]
        self._targets = graph.head.targets

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        if self._tables is None:
            with torch.inference_mode():
                tensors = (torch.from_numpy(array).to(self._device) for array in inputs.values())
                return self._graph(*tensors).cpu().numpy()
        values = self._features(self._tables, inputs)
        for layer in self._layers:
            values = layer(*values)
        logits = values[0]
        if logits.ndim == 1:
            return _scores(self._targets[0], logits)
        return np.stack([_scores(*each) for each in zip(self._targets, logits.T, strict=True)], axis=1)

    def _features(self, tables: list[np.ndarray], inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Look up and pool the inputs' vectors, as `graphs.Features` does in torch."""
        ids = inputs.get("ids", _NO_IDS).T
        vectors = []
        for table, (key, column) in zip(tables, self._lookups, strict=True):
            if column is not None:
                vectors.append(table.take(ids[column], axis=0))
                continue
            # Padding is -1, so it reads the last row, which then counts for nothing.
            filled = (inputs[key] >= 0).astype(np.float32)
            if (coefficients := inputs.get(f"{key}_weights")) is None:
                coefficients = filled / np.maximum(filled.sum(1, keepdims=True), 1)
            vectors.append((coefficients[:, None] @ table.take(inputs[key], axis=0))[:, 0])
        joined = np.concatenate(vectors, axis=1)
        outputs = [inputs.get("dense", joined[:, :0]), joined]
        for key, table_index in self._histories:
            outputs += [tables[table_index].take(inputs[key], axis=0), inputs[key] >= 0]
        return outputs


def _scores(target: Target, logits: np.ndarray) -> np.ndarray:
    """Turn logits into scores, as `heads.scores_of` does in torch."""
    if target.kind == "count":
        return np.exp(np.minimum(logits, MOST_LOG_COUNT)) * target.mean
    if target.kind == "regression":
        numbers = logits * target.scale + target.mean
        if target.never_negative:
            return np.maximum(numbers, 0)
        return numbers
    return np.exp(-np.logaddexp(0, -logits))  # This is the sigmoid, in a form that cannot overflow.


def _in_numpy(layer: nn.Module) -> Callable[..., list[np.ndarray]]:
    """Return a function on arrays that does what the layer does in evaluation, on views of its weights.

    Layers pass on a pair: the hidden units, and a `bypass` whose column 0 is added straight to the logit.
    """
    if type(layer) is Factorisation:
        return partial(_factorisation, layer.shape, layer.damping)
    if type(layer) is Hidden or type(layer) is Logit:
        weight, bias = (each.detach().numpy() for each in (layer.linear.weight, layer.linear.bias))
        if type(layer) is Hidden:
            return lambda hidden, bypass: [np.maximum(hidden @ weight.T + bias, 0), bypass]
        return lambda hidden, bypass: [hidden @ weight[0] + bias + bypass[:, 0]]
    return partial(_in_torch, layer)


def _factorisation(
    shape: tuple[int, int], damping: float, numbers: np.ndarray, vectors: np.ndarray
) -> list[np.ndarray]:
    """Compute DeepFM's interaction, as `deepfm.Factorisation` does in torch."""
    fields = vectors.reshape(-1, *shape)
    total = fields.sum(1)
    pairs = 0.5 * (total * total - (fields * fields).sum(1))
    bypass = np.zeros((len(vectors), 2), np.float32)
    bypass[:, 0] = total[:, 0] * damping**0.5 + pairs[:, 1:].sum(1) * damping**2
    return [np.concatenate([numbers, vectors * damping**0.5], axis=1), bypass]


def _in_torch(layer: nn.Module, *arrays: np.ndarray) -> list[np.ndarray]:
    with torch.inference_mode():
        return [tensor.numpy() for tensor in layer(tuple(map(torch.from_numpy, arrays)))]
