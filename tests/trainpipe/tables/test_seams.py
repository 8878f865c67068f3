"""Another row optimizer, store or id map needs only its own class. Each must match a plain loop."""

import copy
from unittest import mock

import pytest
import torch

from tests.oracle import (
    Model,
    Plain,
    assert_same_weights,
    build,
    dense_optimizer,
    make_data,
    rank,
    table_parameters,
    world,
)
from tests.trainpipe.engine.test_contract import Fragile
from trainpipe import checkpoint
from trainpipe.tables.fused import table as fused_table
from trainpipe.tables.optim import kinds
from trainpipe.tables.optim.base import RowOptimizer, State
from trainpipe.tables.optim.rules import SGDRule
from trainpipe.tables.store.row_store import ResidentStore, RowStore, Slots


class LazyMomentum(torch.optim.Optimizer):
    """Momentum for the rows of a sparse gradient. It moves them even if their gradient is zero."""

    def __init__(self, params, lr=0.01, eps=0.0):
        super().__init__(params, {"lr": lr, "eps": eps})
        for weight in self.param_groups[0]["params"]:
            self.state[weight].update(
                velocity=torch.zeros_like(weight), visits=weight.new_zeros(len(weight), 1)
            )

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                gradient, state = weight.grad.coalesce(), self.state[weight]
                rows = gradient.indices()[0]
                state["visits"][rows] += 1
                state["velocity"][rows] = 0.9 * state["velocity"][rows] + gradient.values()
                weight[rows] -= self.param_groups[0]["lr"] * state["velocity"][rows] / state["visits"][rows]


class SparseLazyMomentum(RowOptimizer):
    kind, plain, fused_name = "momentum", LazyMomentum, "NONE"
    state = (State("velocity", "momentum1"), State("visits", "momentum2", row_wise=True))

    def step(self, weight, gradient, state, factors):
        weight -= factors.rate * state["velocity"].mul_(0.9).add_(gradient) / state["visits"].add_(1)


class Fickle(Model):
    """By the batch's size, it leaves out a module, or one output of a module, or uses none."""

    def embed(self, batch):
        whole, rows = super().embed(batch), batch.batch_size
        if rows in (3, 4):
            return torch.nn.functional.pad(self.bags(batch.ids).values(), (0, 72))
        if rows == 5:
            return whole.detach() + self.sequences(batch.ids)["next"].values().sum()
        return whole.detach() if rows == 6 else whole


def with_sparse_gradients(model):
    for module in model.modules():
        if isinstance(module, (torch.nn.Embedding, torch.nn.EmbeddingBag)):
            module.sparse = True
    return model


@pytest.mark.parametrize("k", [1, 2])
def test_a_new_row_optimizer_trains_resumes_and_skips_what_was_not_used(tmp_path, k):
    def optimizers(model):
        return [dense_optimizer(model), LazyMomentum(table_parameters(model), 0.1)]

    data, plain = make_data([10]), Plain(with_sparse_gradients(Fickle()), optimizers=optimizers)
    with mock.patch.dict(kinds.KINDS, momentum=SparseLazyMomentum):
        first, second = (build(Fickle(), "momentum", grad_accum=k) for _ in range(2))
        list(first.run(data[0]))
        checkpoint.load(second, checkpoint.save(first, tmp_path))
        list(second.run(data[0]))
    assert second.explain().count("sparse momentum") == 6
    assert_same_weights(second.model, plain.train(data, k).train(data, k))


class DecayOfTouchedRows(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                weight[weight.grad.coalesce().indices()[0]] *= 0.9
        super().step()


def decays_touched_rows(plan):
    def step(self, weight, gradient, state, factors):
        weight.mul_(0.9).sub_(factors.rate * gradient)

    def optimizers(model):
        return [dense_optimizer(model), DecayOfTouchedRows(table_parameters(model), 0.1)]

    data, model = make_data([7, 5][: world()]), Fickle()
    model.bags.embedding_bags["item"].requires_grad_(False)  # and it shares a fused table with "user"
    plain = Plain(with_sparse_gradients(copy.deepcopy(model)), optimizers=optimizers)
    with (
        mock.patch.object(SGDRule, "step", step),
        mock.patch.object(fused_table.NativeKernel, "can_train", lambda *_: False),
    ):
        pipeline = build(model, "sgd", plan, grad_accum=2)
        list(pipeline.run(data[rank()]))
    assert_same_weights(pipeline.model, plain.train(data, 2))


@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise"])
def test_an_owning_rank_skips_the_rows_that_no_rank_used(on_ranks, plan):
    on_ranks(2, decays_touched_rows, plan)


class MirroredStore(RowStore):
    """Keeps a copy of each shard's rows, in reverse order, and writes them back only when asked."""

    def __init__(self, shards):
        self._home = ResidentStore(shards).slots
        ends = self._home.ends
        self._slot = torch.cat([torch.arange(a, b).flip(0) for a, b in zip([0, *ends], ends, strict=False)])
        state = {name: tensor[self._slot] for name, tensor in self._home.state.items()}
        self.slots = Slots(self._home.weight[self._slot], state, ends)

    def fetch(self, rows, training):
        return self._slot[rows]

    def flush(self):
        self._home.weight.copy_(self.slots.weight[self._slot])
        for name, tensor in self._home.state.items():
            tensor.copy_(self.slots.state[name][self._slot])


def test_a_store_whose_slots_are_not_its_rows():
    data, plain = make_data([5]), Plain(Model(), clip_norm=0.3)
    with mock.patch.object(fused_table, "ResidentStore", MirroredStore):
        pipeline = build(Model(), grad_accum=2, clip_norm=0.3)
    list(pipeline.run(data[0]))
    assert torch.equal(table_parameters(pipeline.model)[0], table_parameters(Model())[0])
    torch.testing.assert_close(pipeline.state_dict()["model"], dict(plain.train(data, 2).model.state_dict()))


def test_an_id_map_hears_of_every_lookup_and_how_its_window_ended():
    events = []

    class Recording(fused_table.IdMap):
        def rows_of(self, ids, training):
            events.append("train" if training else "evaluate")
            return ids

        def commit(self):
            events.append("commit")

        def undo(self):
            events.append("undo")

    data = make_data([2])[0]
    data[1].dense[0, 0] = torch.nan
    with mock.patch.object(fused_table, "IdMap", Recording):
        pipeline = build(Fragile(), skip_nonfinite=True)
    list(pipeline.run(data))
    pipeline.model.eval()
    list(pipeline.run(data[:1]))
    assert events == [event for event in ("train", "commit", "train", "undo", "evaluate") for _ in range(4)]


def test_the_rows_that_an_id_map_gives_are_those_that_train():
    class FirstRow(fused_table.IdMap):
        def rows_of(self, ids, training):
            return torch.zeros_like(ids)

    with mock.patch.object(fused_table, "IdMap", FirstRow), build(Model()) as pipeline:
        list(pipeline.run(make_data([2])[0]))
    moved = (
        pipeline.model.sequences.state_dict()["embeddings.history.weight"] != table_parameters(Model())[-1]
    ).any(1)
    assert moved.nonzero().flatten().tolist() == [0]
