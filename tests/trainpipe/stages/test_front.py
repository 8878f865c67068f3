"""Tables, sharded over all ranks, in front of stages."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import trainpipe
from batches import ClickBatch, Jagged
from tests import oracle
from tests.trainpipe.stages.oracle import close, topology_of
from trainpipe import checkpoint
from trainpipe.models import DLRM
from trainpipe.stages import StagedModel, Topology, TrainPipelineStaged
from trainpipe.testing import run_ranks

KEYS = ["a", "b", "c"]


def clicks(rows):
    lengths = torch.randint(3, (len(KEYS) * rows,))
    ids = Jagged(KEYS, torch.randint(20, (int(lengths.sum()),)), lengths)
    return ClickBatch(torch.randn(rows, 5), ids, torch.randint(2, (rows,)).float(), torch.rand(rows))


class Rebuilding(nn.Module):
    """A front with a dense layer of its own, whose ids no lookup can be prepared for."""

    def __init__(self, front):
        super().__init__()
        self.tables, self.numbers = front.tables, nn.Linear(5, 5)

    def forward(self, batch):
        ids = Jagged(KEYS, 19 - batch.sparse.values(), batch.sparse.lengths())
        return self.numbers(batch.dense), self.tables(ids).values()


def staged(model, topology, plan, device="cpu", **options):
    front = trainpipe.shard(
        model.front, device, trainpipe.TableOptimizer("adagrad", oracle.LR, oracle.EPS), plan
    )
    stages = StagedModel(
        model.layers,
        topology,
        model.loss,
        front=front,
        unpack=lambda batch: (batch, replace(batch, sparse=None)),
    )
    return TrainPipelineStaged(
        stages,
        oracle.dense_optimizer(stages),
        device,
        micro_batches=3,
        loss_weight=model.loss_weight,
        **options,
    )


def check_dlrm(topology, plan, rebuild=False, **options):
    model = DLRM([trainpipe.Table(key, 20, 16) for key in KEYS], 5, bottom=[8], hidden=[8, 8])
    model.front = Rebuilding(model.front) if rebuild else model.front
    data = [[clicks(rows) for rows in sizes] for sizes in [(7, 2, 0, 6, 5), (4, 5, 3)][: topology.data]]
    plain = oracle.Plain(model, clip_norm=options.get("clip_norm"), loss_weight=model.loss_weight)
    plain.train(data, options.get("grad_accum", 1))
    pipeline = staged(copy.deepcopy(model), topology, plan, **options)
    list(pipeline.run(data[topology.data_rank]))
    gathered = checkpoint.gather(pipeline.model)
    if topology.rank == 0:
        close(gathered, {name.removeprefix("layers."): t for name, t in plain.model.state_dict().items()})
    pipeline.model.eval()
    output = pipeline.progress([data[0][0]])
    close(
        output and output.logits.cpu(), plain.predict(data[0][0]).logits if topology.is_last_stage else None
    )
    return pipeline.explain()


def on_stages(pipe, plan, options):
    torch.manual_seed(0)
    return check_dlrm(topology_of(pipe), plan, **options)


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ("row_wise", {"schedule": "zero_bubble", "grad_accum": 2, "clip_norm": 0.05}),
        ({"a": "column_wise", "b": "data_parallel", "c": "table_wise"}, {"checkpoint": "always"}),
        ("table_wise", {"rebuild": True, "grad_accum": 3}),
        ("table_wise", {}),
    ],
)
@pytest.mark.parametrize(("pipe", "data"), [(2, 1), (2, 2), (1, 2)])
def test_a_dlrm_behind_sharded_tables_equals_one_process(on_ranks, pipe, data, plan, options):
    pytest.importorskip("torchrec")
    explained = on_ranks(pipe * data, on_stages, pipe, plan, options)[0]
    assert ("not overlapped" if "rebuild" in options else ": overlapped (") in explained


def test_one_process_uses_local_tables():
    assert "sparse adagrad" in check_dlrm(Topology(), None, grad_accum=2)


def sharded_layer():
    tables = trainpipe.shard(nn.Sequential(trainpipe.EmbeddingBags([trainpipe.Table("a", 20, 16)])), "cpu")
    with pytest.raises(ValueError, match="pass them as front="):
        StagedModel([tables], Topology(pipe=1))


def test_sharded_tables_cannot_be_a_layer():
    assert run_ranks(sharded_layer, 2) == [None, None]
