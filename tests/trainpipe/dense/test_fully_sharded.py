"""Dense blocks under FSDP2 train beside sharded tables, to the plain loop's weights."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint as recomputed

import trainpipe
from tests.oracle import Plain, rank, world
from tests.trainpipe.tables.kinds.nets import assert_same, train
from tests.trainpipe.tables.test_direct_use import make_data
from trainpipe import RankError, checkpoint


class Net(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(11, 4)
        self.items = nn.Embedding(13, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in "ab")
        self.head = nn.Linear(4, 1)
        self.recompute = recompute

    def forward(self, batch):
        hidden = self.blocks[0](self.users(batch["user"]))
        # Only some ranks make this lookup, between the two blocks.
        if len(hidden) == 3:
            hidden = hidden + self.items(batch["user"].sort().values)
        if (batch["y"] < 0).any():
            raise KeyError("boom")
        if self.recompute:
            hidden = recomputed(self.blocks[1], hidden, use_reentrant=False)
        else:
            hidden = self.blocks[1](hidden)
        scores = self.head(hidden * self.items(batch["item"]))[:, 0]
        counted = batch["y"] > 0
        penalty = 0.01 * self.users.weight.square().sum()
        return ((scores - batch["y"]).square() * counted).sum() / counted.sum() + penalty, scores


def weigh(batch):
    return (batch["y"] > 0).sum()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def plain_loop(clip_norm=None):
    return Plain(Net(), optimizers=lambda model: [adam(model)], clip_norm=clip_norm, loss_weight=weigh)


def start(layout="blocks", mesh=None, **options):
    model = Net(recompute=layout == "root")
    mesh = mesh or init_device_mesh("cpu", (world(),))
    if layout == "root":
        trainpipe.shard(model, "cpu", plan="row_wise", embeddings=True)
    for block in model.blocks if layout != "none" else ():
        fully_shard(block, mesh=mesh)
    if layout == "root":
        fully_shard(model, mesh=mesh, ignored_params={model.users.weight, model.items.weight})
    else:
        trainpipe.shard(model, "cpu", plan="table_wise", embeddings=True)
    return trainpipe.TrainPipelineSparseDist(
        model, adam(model), "cpu", loss_weight=weigh, timeout=60, **options
    )


def exact(layouts, mesh_shape=None):
    data = make_data([7, 4, 0, 6][: world()])
    data[1][1]["y"].zero_()  # Its loss is NaN, and has no weight.
    data[0][2] = {name: values[:0] for name, values in data[0][2].items()}
    mesh = mesh_shape and init_device_mesh("cpu", mesh_shape, mesh_dim_names=("replicate", "shard"))
    for layout, k in layouts:
        plain = plain_loop(0.3).train(data, k)
        with start(layout, mesh, grad_accum=k, clip_norm=0.3) as pipeline:
            assert_same(train(pipeline, data).model, plain)
            pipeline.model.eval()
            outputs = list(pipeline.run(data[rank()]))
            expected = [plain.predict(batch) if len(batch["y"]) else None for batch in data[rank()]]
            torch.testing.assert_close(outputs, expected + [None] * (7 - len(expected)))


def test_with_accumulation_clipping_evaluation_and_uneven_ranks(on_ranks):
    on_ranks(2, exact, [("blocks", 1), ("blocks", 3), ("root", 2)])
    on_ranks(4, exact, [("root", 2)], (2, 2))


def resumed(folder):
    data = make_data([6, 6])
    first, rest = [own[:3] for own in data], [own[3:] for own in data]
    plain = plain_loop().train(data)
    for number, (saver, loader) in enumerate([("blocks", "root"), ("root", "none"), ("none", "blocks")]):
        pipeline = train(start(saver), [own[:2] for own in first])
        checkpoint.save(pipeline, f"{folder}/{number}")
        train(pipeline, [own[2:] for own in first])
        checkpoint.save(pipeline, f"{folder}/{number}", incremental=True, background=True)
        checkpoint.wait(pipeline)
        pipeline = start(loader)
        checkpoint.load(pipeline, f"{folder}/{number}", position=False)
        assert_same(train(pipeline, rest).model, plain)
    checkpoint.scatter(pipeline.model, Net().state_dict())
    assert_same(pipeline.model, Net().state_dict(), 0)


def test_checkpoints_move_between_sharded_and_plain_blocks(on_ranks, tmp_path):
    on_ranks(2, resumed, tmp_path)


def goes_on():
    data = make_data([4, 4])
    data[1][1]["y"][0] = -1
    pipeline = start("root")
    batches = iter(data[rank()])
    pipeline.progress(batches)
    with pytest.raises(KeyError if rank() else RankError, match="boom"):
        pipeline.progress(batches)
    list(pipeline.run(batches))
    del data[1][1]
    assert_same(pipeline.model, plain_loop().train(data))


def test_a_forward_that_raises_between_two_blocks_loses_only_its_batch(on_ranks):
    on_ranks(2, goes_on)


def refused():
    mesh = init_device_mesh("cpu", (2,))
    model = trainpipe.shard(Net(), "cpu", embeddings=True)
    parallelize_module(model, mesh, {"blocks.0.2": ColwiseParallel()})
    with pytest.raises(NotImplementedError, match=r"blocks.0.2.weight is a DTensor, as in a tensor-parallel"):
        trainpipe.TrainPipelineSparseDist(model, adam(model), "cpu")

    with pytest.warns(UserWarning, match="stays a dense layer.*ignored_params"):
        trainpipe.shard(fully_shard(Net(), mesh=mesh), "cpu", embeddings=True)

    pipeline = start()
    pipeline.model.forward = lambda batch: (pipeline.model.blocks[rank()](torch.ones(4)).sum(), None)
    with pytest.raises(RankError, match=r"blocks.0, which is under fully_shard, on some ranks only"):
        train(pipeline, make_data([1, 1]))


def test_what_cannot_work_is_refused_by_name(on_ranks):
    on_ranks(2, refused)
