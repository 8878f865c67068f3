"""A finished run, ready to score rows in one process and without torchrec."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from batches import Schema, names
from batches.drift import Drift
from batches.encode import Encoder
from batches.files.chunk import Chunk
from batches.files.source import as_source
from batches.rows import Rows
from trainpipe.job.checks import score_warnings
from trainpipe.job.folder import RunFolder
from trainpipe.job.network import build_model, load_weights
from trainpipe.job.settings import JobError
from trainpipe.metrics import ClickMetrics
from trainpipe.models import ClickModel, ClickOutput

_BATCH_ROWS = 4096


class Predictor:
    """`data` is whatever `batches.Source` takes: a path, a folder, a glob, an Arrow table or a frame."""

    def __init__(self, model: ClickModel, schema: Schema, device: torch.device | str = "cpu") -> None:
        self.model, self.schema, self.device = model.to(device).eval(), schema, torch.device(device)

    def predict(self, data: Any) -> np.ndarray:
        """Each row's probability of a positive label, in order. The data needs no label.

        A column that has changed since training gives a UserWarning.
        """
        drift = Drift()
        scores = [scores for _, scores in scored_chunks(self, data, drift)]
        for text in drift.warnings(self.schema):
            warnings.warn(text, stacklevel=2)
        return np.concatenate([np.zeros(0, np.float32), *scores])

    def evaluate(self, data: Any, group: str | None = None) -> dict[str, Any]:
        """The results of `ClickMetrics` on all rows, and `warnings`. `group` replaces the run's."""
        source, schema = as_source(data), self.schema
        if group is not None:
            schema = dataclasses.replace(schema, group=names.match([group], source.names, source.name)[0])
        encoder, metrics, drift = Encoder(schema, labelled=True), ClickMetrics(), Drift()
        for chunk in source.chunks(encoder.columns):
            for output in _outputs(self, encoder, encoder.encode(chunk, drift)):
                assert output.labels is not None
                metrics.update(output.logits, output.labels, output.weights, output.groups)
        results = metrics.compute(across_ranks=False)
        return {**results, "warnings": schema.warnings + drift.warnings(schema) + score_warnings(results)}


def scored_chunks(
    predictor: Predictor, data: Any, drift: Drift, keep: Sequence[str] = ()
) -> Iterator[tuple[Chunk, np.ndarray]]:
    encoder = Encoder(predictor.schema, labelled=False)
    for chunk in as_source(data).chunks([*encoder.columns, *keep]):
        outputs = _outputs(predictor, encoder, encoder.encode(chunk, drift))
        yield chunk, torch.cat([output.scores for output in outputs]).cpu().numpy()


@torch.no_grad()
def _outputs(predictor: Predictor, encoder: Encoder, rows: Rows) -> Iterator[ClickOutput]:
    for first in range(0, len(rows), _BATCH_ROWS):
        batch = encoder.batch(rows.take(np.arange(first, min(first + _BATCH_ROWS, len(rows)))))
        yield predictor.model(batch.to(predictor.device))[1]


def load(run: str | os.PathLike[str], device: torch.device | str = "cpu") -> Predictor:
    """The model that `trainpipe train --out RUN` left in that folder, on however many ranks it trained."""
    folder = RunFolder(run)
    settings, _ = folder.read_settings()
    schema = Schema.load(folder.path)
    model = build_model(schema, settings)
    load_weights(model, folder.model)
    try:
        return Predictor(model, schema, device)
    except (RuntimeError, AssertionError) as error:
        raise JobError(f"cannot use the device {device}: {error}") from None
