"""Every schedule against one process, on the models that trip torch.distributed.pipelining up."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.trainpipe.stages.nets import Add, PopNone, Stash, StashNone
from tests.trainpipe.stages.oracle import Case, check_named, mlp
from trainpipe.stages import LayerSpec, Namespace, TiedLayerSpec, groups

SCHEDULES = [
    ("gpipe", 1),
    ("gpipe", 2),
    ("1f1b", 1),
    ("interleaved_1f1b", 2),
    ("zero_bubble", 1),
    ("zero_bubble", 2),
]


def every_schedule(micro_batches=(1, 3, 4, 7)):
    cases, layers = {}, mlp()  # a test trains only one of the cases
    for (schedule, stages_per_rank), count in itertools.product(SCHEDULES, micro_batches):
        options = {"schedule": schedule, "micro_batches": count, "grad_accum": 1 + count % 2}
        case = Case(layers, model={"stages_per_rank": stages_per_rank}, pipeline=options)
        cases[f"{schedule}, {stages_per_rank} a rank, {count} micro-batches"] = case
    return cases


@pytest.mark.parametrize("name", every_schedule())
@pytest.mark.parametrize(("pipe", "data"), [(1, 1), (1, 2), (2, 1), (3, 1), (2, 2), (4, 1)])
def test_every_schedule_on_ragged_batches(on_ranks, pipe, data, name):
    on_ranks(pipe * data, check_named, every_schedule, name, pipe)


class Ignoring(nn.Linear):
    """Its result does not depend on the earlier stages."""

    def forward(self, x):
        return super().forward(torch.ones_like(x))


def tokens(rows):
    ids = torch.randint(9, (rows, int(torch.randint(1, 6, ()))))  # the length changes from batch to batch
    return ids, ids.flip(1)


def frozen(layers, start, end):
    nn.ModuleList(layers[start:end]).requires_grad_(False)
    return layers


def unembed(embedding, x):
    return (x @ embedding.weight.T).transpose(1, 2)


def awkward_models():
    outer, inner = Namespace(), Namespace()
    shared, head, embedding = nn.Linear(4, 4), nn.Linear(4, 9), nn.Embedding(9, 4)
    head.weight = embedding.weight
    words = {"loss": nn.CrossEntropyLoss(), "batch": tokens}
    return {
        "frozen first stage": Case(frozen(mlp(), 0, 4)),
        "frozen last stage": Case(frozen(mlp(), 4, 8)),
        "no parameters at the end": Case([*mlp(4), *[nn.Tanh()] * 4], optimizer=torch.optim.Adam),
        "no parameters at the start": Case([*[nn.Tanh()] * 4, *mlp(4)], optimizer=torch.optim.Adam),
        "in place": Case([layer for _ in range(4) for layer in (nn.ELU(inplace=True), nn.Linear(4, 4))]),
        "no gradient for early stages": Case([*mlp(6), Ignoring(4, 4), nn.Linear(4, 4)]),
        "one module in many stages": Case([shared, nn.Tanh(), *mlp(3), shared, nn.Tanh(), shared]),
        "tied parameter": Case([embedding, *mlp(5), head, lambda x: x.transpose(1, 2)], **words),
        "tied specs": Case(
            [
                TiedLayerSpec("words", nn.Embedding, 9, 4),
                *[LayerSpec(nn.Linear, 4, 4)] * 6,
                TiedLayerSpec("words", nn.Embedding, 9, 4, forward_fn=unembed),
            ],
            **words,
        ),
        "integers cross": Case(
            [*[lambda ids: ids] * 6, nn.Embedding(9, 9), lambda x: x.transpose(1, 2)], **words
        ),
        "pytrees cross": Case(
            [
                nn.Linear(4, 4),
                lambda x: {
                    "t": x.t(),
                    "none": None,
                    "mask": x > 0,
                    "unused": x * 2,
                    "tag": "x",
                    "found": x[x > 0],
                },
                *[lambda nest: nest] * 4,
                lambda nest: nest["t"].t() * nest["mask"],
                nn.Linear(4, 4),
            ]
        ),
        "skips": Case(
            [
                LayerSpec(Stash, nn.Linear(4, 4)).isolate(outer),
                Stash().isolate(inner),
                nn.Sequential(nn.ELU(inplace=True), StashNone()),
                *mlp(2),
                Add(nn.Linear(4, 4)).isolate(inner),
                PopNone(),
                LayerSpec(Add).isolate(outer),
            ]
        ),
    }


def awkward_cases(schedule, stages_per_rank, checkpoint):
    cases = awkward_models()
    for case in cases.values():
        case.model["stages_per_rank"] = stages_per_rank
        case.pipeline.update(schedule=schedule, micro_batches=3, checkpoint=checkpoint)
    return cases


@pytest.mark.parametrize("name", awkward_models())
@pytest.mark.parametrize(
    ("pipe", "data", "schedule", "stages_per_rank", "checkpoint"),
    [
        (2, 1, "gpipe", 1, "except_last"),
        (2, 1, "interleaved_1f1b", 2, 1),
        (2, 1, "zero_bubble", 1, "never"),
        (2, 2, "1f1b", 1, "always"),
        (2, 2, "zero_bubble", 2, "except_last"),
        (4, 1, "1f1b", 1, "never"),
        (4, 1, "zero_bubble", 2, "never"),
    ],
)
def test_awkward_models(on_ranks, pipe, data, schedule, stages_per_rank, checkpoint, name):
    on_ranks(
        pipe * data, check_named, partial(awkward_cases, schedule, stages_per_rank, checkpoint), name, pipe
    )


def some_of_each():
    return every_schedule([3]) | awkward_cases("zero_bubble", 2, "never")


def with_metadata_apart(name):
    """As on NCCL, where the payload has another group than the metadata."""
    together, metadata = groups.pipe_groups, dist.new_group()
    with mock.patch.object(
        groups, "pipe_groups", lambda *given: together(*given)._replace(metadata=metadata)
    ):
        check_named(some_of_each, name, 2)


@pytest.mark.parametrize("name", some_of_each())
def test_metadata_that_travels_apart_from_the_payload(on_ranks, name):
    on_ranks(2, with_metadata_apart, name)


def labelled(rows):
    labels = torch.randint(-1, 4, (rows,))
    labels[-1:] = 0  # a batch with no label at all has no mean
    return torch.randn(rows, 4), labels


def masked_mean(output, target):
    return (output - target)[target > 0].square().mean()


def losses_and_options():
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4]), ignore_index=-1)
    gentle = partial(torch.optim.SGD, lr=0.01)
    cases = {
        "class weights": Case(mlp(2), weighted, labelled),
        "a sum": Case(mlp(2), nn.MSELoss(reduction="sum"), optimizer=gentle),
        "a loss a row": Case(mlp(2), nn.L1Loss(reduction="none"), optimizer=gentle),
        "a declared sum": Case(
            mlp(2), lambda x, y: (x * y).sum(), optimizer=gentle, model={"loss_reduction": "sum"}
        ),
        "a vector of means": Case(mlp(2), lambda x, y: (x - y).square().mean(0)),
        "ignored labels": Case(mlp(2), nn.CrossEntropyLoss(ignore_index=-1), labelled),
        "a masked mean": Case(mlp(2), masked_mean, pipeline={"loss_weight": lambda b: (b[1] > 0).sum()}),
        "one vote a batch": Case(mlp(2), pipeline={"loss_weight": lambda b: min(len(b[0]), 1)}),
        "clipping": Case(
            [(layer := nn.Linear(4, 4)), *mlp(2), layer], pipeline={"clip_norm": 0.1, "grad_accum": 4}
        ),
        "no read-ahead": Case(mlp(2), pipeline={"prefetch": 0}),
        "by parameters": Case([*mlp(2), torch.tanh, torch.tanh], model={"balance": "parameters"}),
        "by time": Case([Stash(), *mlp(2), Add()], model={"balance": "time", "sample": torch.ones(2, 4)}),
    }
    for case in cases.values():
        case.pipeline.setdefault("micro_batches", 4)
    return cases


@pytest.mark.parametrize("name", losses_and_options())
def test_losses_and_options(on_ranks, name):
    on_ranks(4, check_named, losses_and_options, name, 2)


def test_no_case_has_gone_missing():
    counts = [len(cases()) for cases in (every_schedule, awkward_models, some_of_each, losses_and_options)]
    assert counts == [24, 12, 18, 12]
