"""The public face of a pipeline: its keywords, and what it reports."""

import dataclasses
import inspect
import itertools
import re
from datetime import timedelta

import pytest
import torch

from tests.oracle import Model, build, make_data
from tests.trainpipe.simple import simple
from trainpipe import TrainPipelineSparseDist
from trainpipe.options import Options
from trainpipe.stages import TrainPipelineStaged


def test_last_step():
    data, pipeline = make_data([1])[0], build(Model(), grad_accum=2)
    expected = Model()(data[0])[0].item()
    output = pipeline.progress(itertools.repeat(data[0]))
    step = pipeline.last_step
    assert (step.loss, step.rows, step.step, step.stepped) == (pytest.approx(expected), 3, 0, False)
    assert "rows=3" in repr(step)
    assert not output.requires_grad
    assert (pipeline._model, pipeline._optimizer, pipeline._device) == (
        pipeline.model,
        pipeline.optimizer,
        torch.device("cpu"),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"grad_accum": 0},
        {"grad_accum": 1.5},
        {"prefetch": -1},
        {"uneven": "pad"},
        {"clip_norm": 0},
        {"timeout": 0},
        {"staleness": 2},
        {"amp_dtype": torch.int8},
        {"transform": 3},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        simple(**options)


def test_stats_and_profiler_ranges():
    pipeline = build(Model(), grad_accum=2)
    pipeline.stats.record_spans()
    with torch.profiler.profile() as profile:
        list(pipeline.run(make_data([4])[0]))
    assert {"trainpipe dense 3", "trainpipe lookup 2", "trainpipe update 1"} <= {
        e.name for e in profile.events()
    }
    assert [span.batch for span in pipeline.stats.spans if span.phase == "dense"] == [0, 1, 2, 3]
    assert all(span.hidden for span in pipeline.stats.spans if span.phase == "copy")
    assert pipeline.stats.batches == 4
    assert pipeline.stats.bottleneck().startswith("The bottleneck")


@pytest.mark.parametrize("kind", [TrainPipelineSparseDist, TrainPipelineStaged])
def test_every_keyword_is_in_the_signature_and_the_docstring(kind):
    parameters = inspect.signature(kind).parameters
    assert not [each for each in parameters.values() if each.kind is each.VAR_KEYWORD]
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    assert {name: parameters[name].default for name in defaults} == defaults
    assert [name for name in parameters if not re.search(rf"\b{name}[:,]", kind.__doc__)] == []


def test_the_timeout_may_be_a_timedelta():
    assert simple(timeout=timedelta(minutes=1)).engine.peers.timeout == 60
