"""The example scripts equal the plain loop, and run as written."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trainpipe
from examples import train_graph_embeddings as graph
from examples import train_sequences as sequences
from examples import train_two_towers as towers
from tests.oracle import Plain, assert_same_weights, is_table, rank, table_parameters
from trainpipe import checkpoint
from trainpipe.testing import mock_pg

ROOT = Path(__file__).parents[1]


def dense(model):
    return [parameter for name, parameter in model.named_parameters() if not is_table(name)]


def tower_optimizers(model):
    return [torch.optim.SGD(dense(model), 0.05), trainpipe.RowWiseAdagrad(table_parameters(model), 0.1, 1e-4)]


def graph_optimizers(model):
    tables = [
        torch.optim.SGD([table], lr) for table, lr in zip(table_parameters(model), (2.0, 1.0), strict=True)
    ]
    return [torch.optim.SGD(dense(model), 0.05), *tables]


def sequence_optimizers(model):
    return [
        torch.optim.SGD(dense(model), 0.5, 0.9),
        torch.optim.Adagrad(table_parameters(model), 0.2, eps=1e-4),
    ]


EXAMPLES = {
    "towers": (towers, towers.TwoTowers, tower_optimizers, None),
    "graph": (
        graph,
        lambda: graph.WithLoss(graph.Translations()),
        graph_optimizers,
        lambda e: len(e.relations),
    ),
    "sequences": (sequences, sequences.NextItem, sequence_optimizers, sequences.positions),
}


def against_the_plain_loop(name, k):
    script, make, optimizers, weight = EXAMPLES[name]
    data, reference = [script.make_batches(r, 10) for r in range(2)], make()
    pipeline = script.make_pipeline(make(), torch.device("cpu"), k)
    reference.load_state_dict(checkpoint.gather(pipeline.model))
    list(pipeline.run(data[rank()]))
    assert "not overlapped" not in pipeline.explain()
    assert_same_weights(
        pipeline.model, Plain(reference, optimizers=optimizers, loss_weight=weight).train(data, k)
    )


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("name", EXAMPLES)
def test_two_ranks_equal_the_plain_loop(on_ranks, name, k):
    on_ranks(2, against_the_plain_loop, name, k)


def losses_printed(*command):
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return [tuple(map(float, pair)) for pair in re.findall(r"loss ([\d.]+) -> ([\d.]+)", done.stdout)]


def test_the_short_script_trains_under_torchrun():
    script = ROOT / "examples/train_sharded.py"
    assert len(script.read_text().splitlines()) <= 25
    losses = losses_printed(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        script,
    )
    assert [last < first for first, last in losses] == [True, True]


@pytest.mark.parametrize("script", [towers, graph, sequences])
def test_each_learns(script, capsys):
    with mock_pg():
        runpy.run_path(script.__file__, run_name="__main__")
    first, last = map(float, re.findall(r"loss ([\d.]+) -> ([\d.]+)", capsys.readouterr().out)[0])
    assert last < 0.8 * first


def test_a_short_soak():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.soak", "500"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert (done.returncode, done.stdout.count("'step': 500")) == (0, 2), done.stderr
