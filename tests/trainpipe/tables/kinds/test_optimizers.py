"""Adam and weight decay for the rows that were looked up."""

import copy
import inspect
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward

import trainpipe
from tests.oracle import EPS, LR, Model, Plain, dense_optimizer, make_data, table_parameters, world
from tests.trainpipe.tables.adapters.test_sharded import generators, own_dmp
from tests.trainpipe.tables.kinds.nets import ADAM, OPTIMIZERS, Net, SparsePlain, assert_same, start, train
from tests.trainpipe.tables.test_seams import with_sparse_gradients
from trainpipe import checkpoint
from trainpipe.tables.kernels import native
from trainpipe.testing import mock_pg


@pytest.mark.parametrize(
    ("ours", "torchs", "settings", "sparse"),
    [
        (trainpipe.SparseAdam, torch.optim.SparseAdam, {"betas": (0.8, 0.9), "eps": 0.01}, True),
        (trainpipe.SparseAdamW, torch.optim.AdamW, {"weight_decay": 0.1, "eps": 0.01}, False),
        (trainpipe.SparseSGD, torch.optim.SGD, {"weight_decay": 0.1}, False),
        (trainpipe.SparseAdagrad, torch.optim.Adagrad, {"weight_decay": 0.1, "lr_decay": 0.3}, False),
        (trainpipe.SparseAdagrad, torch.optim.Adagrad, {"initial_accumulator_value": 0.3}, True),
        (
            trainpipe.RowWiseAdagrad,
            torchrec.optim.RowWiseAdagrad,
            {"weight_decay": 0.1, "lr_decay": 0.3},
            False,
        ),
    ],
)
def test_the_plain_classes_agree_with_torchs(ours, torchs, settings, sparse):
    weights = []
    for kind in (ours, torchs):
        torch.manual_seed(0)
        table = torch.nn.Embedding(9, 4, sparse=sparse)
        optimizer = kind(table.parameters(), lr=0.1, **settings)
        for _ in range(5):
            optimizer.zero_grad()
            table(torch.randint(9, (4,))).sin().sum().backward()
            optimizer.step()
        weights.append(table.weight)
    torch.testing.assert_close(*weights)


def test_partial_row_wise_adam_by_its_formula():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = trainpipe.PartialRowWiseAdam([weight], 0.1, (0.5, 0.5), 0.0, weight_decay=1.0)
    weight.grad = torch.sparse_coo_tensor([[1]], [[1.0, 7.0]], (2, 2))
    optimizer.step()  # corrected, the moments are the gradient and its mean square of 25
    torch.testing.assert_close(weight.data, torch.tensor([[1, 1], [0.9 - 0.1 / 5, 0.9 - 0.7 / 5]]))


def exact(name, plan=None, **options):
    data = make_data([7, 5][: world()])
    plain = SparsePlain(Net(), OPTIMIZERS[name], options.get("clip_norm")).train(data, 2)
    pipeline = train(start(Net(), OPTIMIZERS[name], plan, grad_accum=2, **options), data)
    assert_same(pipeline.model, plain)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("kernel", ["C", "torch"])
def test_one_process(name, kernel):
    with mock.patch.object(native, "extension", native.extension if kernel == "C" else None):
        exact(name, clip_norm=0.3)


@pytest.mark.parametrize("plan", [None, "table_wise", "row_wise", "column_wise", "data_parallel"])
def test_two_ranks(on_ranks, plan):
    for name in OPTIMIZERS:
        if plan != "column_wise" or "row-wise" not in name:
            on_ranks(2, exact, name, plan, clip_norm=0.3)


def declared_sparse_adam():
    def optimizers(model):
        return [dense_optimizer(model), torch.optim.SparseAdam(table_parameters(model), LR, eps=EPS)]

    data = make_data([7, 5][: world()])
    plain = Plain(with_sparse_gradients(Net()), optimizers=optimizers).train(data, 2)
    for shards in (True, False):
        model = with_sparse_gradients(Net())
        apply_optimizer_in_backward(torch.optim.SparseAdam, table_parameters(model), {"lr": LR, "eps": EPS})
        model = trainpipe.shard(model, "cpu") if shards else model
        pipeline = trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), "cpu", grad_accum=2)
        assert_same(train(pipeline, data).model, plain)
        assert pipeline.explain().count("sparse adam") == 6


def test_a_declared_sparse_adam_gives_its_weights(on_ranks):
    declared_sparse_adam()
    on_ranks(2, declared_sparse_adam)


def declared_adam():
    data, settings = make_data([4, 3]), {"lr": LR, "eps": EPS, "weight_decay": 0.1}
    for kind in (torch.optim.Adam, torchrec.optim.Adam):
        model = Model(torchrec=True)
        plain = SparsePlain(model, ADAM).train(data)
        apply_optimizer_in_backward(kind, table_parameters(model), settings)
        with pytest.warns(UserWarning, match="only the rows that were looked up"):
            pipeline = start(model, None, torchrec.distributed.sharding_plan.row_wise())
        assert_same(train(pipeline, make_data([4, 3], torchrec=True)).model, plain)
        assert "sparse adamw (only the rows looked up move, as in fbgemm)" in pipeline.explain()


def test_adam_on_a_sharded_table_is_fbgemms(on_ranks):
    on_ranks(2, declared_adam)


@contextmanager
def without_asserts(method):
    """Inside the block, the method runs as `python -O` would compile it."""
    code = compile(
        Path(method.__code__.co_filename).read_text(), method.__code__.co_filename, "exec", optimize=1
    )
    for name in method.__qualname__.split("."):
        code = next(each for each in code.co_consts if getattr(each, "co_name", None) == name)
    before, method.__code__ = method.__code__, code
    try:
        yield
    finally:
        method.__code__ = before


@pytest.mark.parametrize(
    ("kind", "name"),
    [(torch.optim.Adam, "adamw"), (torchrec.optim.PartialRowWiseAdam, "partial row-wise adam")],
)
def test_adam_in_the_memory_of_torchrecs_fused_kernel(kind, name):
    """fbgemm builds these for a GPU alone.

    Its kernels never run here, so the CPU will do without that check.
    """
    models, data = [Model(torchrec=True), Model(torchrec=True)], make_data([5], torchrec=True)
    plain = SparsePlain(models[0], OPTIMIZERS[name]).train(data)
    for model in models:
        apply_optimizer_in_backward(
            kind, table_parameters(model), {"lr": LR, "eps": EPS, "weight_decay": 0.1}
        )
    with mock_pg(), without_asserts(inspect.unwrap(SplitTableBatchedEmbeddingBagsCodegen.__init__)):
        first, second = (own_dmp(each, generators()[:2]) for each in models)
        pipeline, resumed = (
            trainpipe.TrainPipelineSparseDist(each, dense_optimizer(each), "cpu") for each in (first, second)
        )
        assert_same(train(pipeline, data).model, plain)
        # torchrec's own state has no step count, which the bias correction needs.
        second.load_state_dict(first.state_dict())
        second.fused_optimizer.load_state_dict(first.fused_optimizer.state_dict())
        resumed.optimizer.load_state_dict(copy.deepcopy(pipeline.optimizer.state_dict()))
        assert_same(train(resumed, data).model, plain.train(data))


def resumes(folder, changes):
    data = make_data([5, 4][: world()])
    whole = train(train(start(Net(**changes)), data), data)
    for first, second in [("row_wise", "data_parallel"), ("data_parallel", "column_wise")]:
        checkpoint.save(train(start(Net(**changes), plan=first), data), folder)
        checkpoint.load(pipeline := start(Net(**changes), plan=second), folder)
        assert_same(train(pipeline, data).model, checkpoint.gather(whole.model), 1e-3 if changes else 1e-5)


@pytest.mark.parametrize("changes", [{}, {"dtype": torch.float16}])
def test_moments_and_steps_resume_by_another_plan(on_ranks, tmp_path, changes):
    on_ranks(2, resumes, tmp_path, changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("cache", [None, trainpipe.Cache(26_000)])
def test_a_scripts_own_checkpoint_has_them(dtype, cache):
    def build():
        model = trainpipe.shard(Net(dtype=dtype), "cpu", ADAM, cache=cache)
        return trainpipe.TrainPipelineSparseDist(model, torch.optim.Adam(model.parameters()), "cpu")

    data, first, second = make_data([5]), build(), build()
    saved = copy.deepcopy([train(first, data).model.state_dict(), first.optimizer.state_dict()])
    second.model.load_state_dict(saved[0])
    second.optimizer.load_state_dict(saved[1])
    assert_same(train(second, data).model, checkpoint.gather(train(first, data).model), 0)
