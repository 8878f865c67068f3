"""A forward that reads a table's `weight`, sums over it or writes to it gives the plain loop's weights."""

import copy
import time
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint as recomputed

import trainpipe
from tests.oracle import Plain, rank, world
from tests.trainpipe.tables.kinds.nets import ADAM, SparsePlain, assert_same, train
from trainpipe import RankError, TableOptimizer, checkpoint
from trainpipe.comm import meeting
from trainpipe.comm.peers import Peers
from trainpipe.tables.direct.reads import WholeReads

ITEMS = 13
PLANS = ["row_wise", "table_wise", "column_wise"]


class Net(nn.Module):
    """`extra` is a function of the model, the users' vectors and the batch, which is added to the loss."""

    def __init__(self, extra, before=None, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.users = nn.Embedding(11, 4, sparse=sparse)
        self.items = nn.Embedding(ITEMS, 4, sparse=sparse)
        self.target = nn.Embedding(ITEMS, 4).requires_grad_(False)
        self.head = nn.Linear(4, 4)
        self.register_buffer("strength", torch.tensor(0.01))
        self.extra = extra
        self.before = before

    def forward(self, batch):
        query = self.head(self.users(batch["user"])).tanh()
        if self.before is not None:
            self.before(self, batch)
        scores = (query * (self.items(batch["item"]) + self.target(batch["item"]))).sum(1)
        return (scores - batch["y"]).square().mean() + self.extra(self, query, batch), scores


def make_data(counts, same_size=False):
    generator = torch.Generator().manual_seed(0)

    def batch(rows):
        user, item = (torch.randint(top, (rows,), generator=generator) for top in (11, ITEMS))
        return {"user": user, "item": item, "y": torch.rand(rows, generator=generator)}

    return [
        [batch(3 if same_size else 2 + (n + r) % 3) for n in range(each)] for r, each in enumerate(counts)
    ]


def rows_of(batch):
    return len(batch["y"])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, weight):
        ctx.save_for_backward(query, weight)
        return query @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        query, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ query


def softmax(scores, batch):
    return F.cross_entropy(scores, batch["item"])


def edited(model, query, batch):
    doubled = model.items.weight * 2
    doubled[0] = 0
    doubled += query[0]
    return doubled.sin().mean()


def kept(model, query, batch):
    model.kept = model.items.weight.tanh()
    return 0


READS = {
    "a full softmax": lambda m, q, b: softmax(q @ m.items.weight.T, b),
    "linear": lambda m, q, b: softmax(F.linear(q, m.items.weight), b),
    "normalised": lambda m, q, b: softmax(q @ F.normalize(m.items.weight).t(), b),
    "a formula": lambda m, q, b: softmax(q @ (m.items.weight.tanh() * 2).T, b),
    "indexed": lambda m, q, b: (m.items.weight[b["item"]] * q).mean(),
    "rectangles": lambda m, q, b: (m.items.weight[2:9, 1:3].sum(0) * m.users.weight[10, :2]).sum() * q.mean(),
    "split": lambda m, q, b: sum((part @ q.T).sin().mean() for part in m.items.weight.chunk(2)),
    "joined": lambda m, q, b: (torch.cat([m.users.weight, m.items.weight]) @ q.T).sin().mean(),
    "with the batch": lambda m, q, b: (m.items.weight * q[0]).square().mean(),
    "rows' norms": lambda m, q, b: m.items.weight.norm(dim=1).mean(),
    "a custom function": lambda m, q, b: softmax(Scores.apply(q, m.items.weight), b),
    "its own gradient": lambda m, q, b: Reversed.apply(m.items.weight).square().mean(),
    "recomputed": lambda m, q, b: softmax(recomputed(F.linear, q, m.items.weight, use_reentrant=False), b),
    "detached": lambda m, q, b: softmax(q @ m.items.weight.detach().T, b),
    "frozen": lambda m, q, b: softmax(q @ m.target.weight.T, b),
    "on some ranks": lambda m, q, b: softmax(q @ m.items.weight.T, b) if len(q) == 3 else 0,
    "edited": edited,
    "kept": kept,
}
SUMS = {
    "L2": lambda m, q, b: sum(torch.sum(0.01 * torch.square(p)) for p in m.parameters()),
    "L1 and norms": lambda m, q, b: 0.01 * m.items.weight.abs().sum() + m.users.weight.norm(2) / 9,
    "more norms": lambda m, q, b: (torch.norm(m.items.weight, p=1) + torch.linalg.norm(m.users.weight)) / 50,
    "a mean": lambda m, q, b: (m.items.weight**2).mean().sqrt() * q.mean(),
    "by a buffer": lambda m, q, b: (m.strength * m.items.weight * m.items.weight).sum(),
    "by the batch": lambda m, q, b: (m.items.weight - float(b["y"][0])).square().mean(),
    "half detached": lambda m, q, b: (m.items.weight * m.items.weight.detach()).mean(),
    "of zeros": lambda m, q, b: (m.items.weight * 0).norm(),
    "on some ranks": lambda m, q, b: m.items.weight.square().mean() if len(q) == 3 else 0,
}
# Each has the table optimizer, and the optimizers of the plain loop.
OPTIMIZERS = {
    "dense Adam": (None, lambda model: [torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)]),
    "borrowed SGD": (None, lambda model: [torch.optim.SGD(model.parameters(), 0.1)]),
    "table Adagrad": (
        TableOptimizer("adagrad", 0.1, 1e-3),
        lambda model: [
            torch.optim.SGD(model.head.parameters(), 0.1),
            torch.optim.Adagrad([model.users.weight, model.items.weight], 0.1, eps=1e-3),
        ],
    ),
}


def start(model, plan, optimizer="borrowed SGD", **options):
    table_optimizer, optimizers = OPTIMIZERS[optimizer]
    model = trainpipe.shard(model, "cpu", table_optimizer, plan, embeddings=True)
    dense = torch.optim.SGD(model.head.parameters(), 0.1) if table_optimizer else optimizers(model)
    return trainpipe.TrainPipelineSparseDist(model, dense, "cpu", loss_weight=rows_of, timeout=60, **options)


def exact(extra, plan, optimizer="borrowed SGD", k=2, counts=(7, 4, 5), clip_norm=0.5):
    data = make_data(counts[: world()])
    plain = Plain(Net(extra), optimizers=OPTIMIZERS[optimizer][1], clip_norm=clip_norm, loss_weight=rows_of)
    plain.train(data, k)
    with start(Net(extra), plan, optimizer, grad_accum=k, clip_norm=clip_norm) as pipeline:
        train(pipeline, data)
        assert_same(pipeline.model, plain)
        pipeline.model.eval()
        own = data[rank()][0]
        pipeline.progress(iter([own]))
        assert pipeline.last_step.loss == pytest.approx(plain.model(own)[0].item(), rel=1e-4)
        return pipeline


def every_read():
    for number, (name, extra) in enumerate(READS.items()):
        pipeline = exact(extra, PLANS[number % 3], list(OPTIMIZERS)[number // 3 % 3])
        assert "read whole" in pipeline.explain() or world() == 1, name


def every_sum():
    with mock.patch.object(WholeReads, "_send_table", side_effect=AssertionError("a table travels")):
        for number, (name, extra) in enumerate(SUMS.items()):
            explained = exact(extra, PLANS[number % 3], list(OPTIMIZERS)[number // 3 % 3]).explain()
            assert "summed over by its owners" in explained or world() == 1, name


@pytest.mark.parametrize("cases", [every_read, every_sum])
def test_reads_and_sums_equal_the_plain_loop(on_ranks, cases):
    cases()
    on_ranks(2, cases)


@given(
    reads=st.lists(st.sampled_from([*READS.values(), *SUMS.values()]), min_size=1, max_size=3),
    plan=st.lists(st.sampled_from([*PLANS, "data_parallel"]), min_size=3, max_size=3),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    k=st.integers(1, 3),
    counts=st.lists(st.integers(1, 5), min_size=3, max_size=3),
)
@settings(max_examples=10, deadline=None)
def test_random_mixtures_on_three_ranks(on_ranks, reads, plan, optimizer, k, counts):
    def run():
        by_table = dict(zip(["users", "items", "target"], plan, strict=True))
        exact(lambda *given: sum(each(*given) for each in reads), by_table, optimizer, k, counts)

    on_ranks(3, run)


def travels_once():
    def extra(model, query, batch):
        return READS["a full softmax"](model, query, batch) + READS["linear"](model, query, batch)

    sent = mock.patch.object(WholeReads, "_send_table", autospec=True, side_effect=WholeReads._send_table)
    with sent as calls:
        pipeline = train(start(Net(extra), "row_wise", grad_accum=3), make_data([6, 6]))
    assert calls.call_count == 2
    assert "read whole (2 times)" in pipeline.explain() and "0.000208 MB" in pipeline.explain()

    # From the second window on, the sums of all tables take one exchange.
    with mock.patch.object(Peers, "gather", autospec=True, side_effect=Peers.gather) as calls:
        pipeline = start(Net(SUMS["L2"]), "row_wise")
        batches = iter(make_data([6, 6])[rank()])
        pipeline.progress(batches)
        calls.reset_mock()
        pipeline.progress(batches)
    assert calls.call_count == 1


def test_a_table_travels_once_in_a_window_and_sums_travel_together(on_ranks):
    on_ranks(2, travels_once)


def sparse_gradient():
    def extra(model, query, batch):
        return (F.embedding(batch["user"], model.items.weight, sparse=True) * query).mean()

    def dense(model):
        return torch.optim.SGD(model.head.parameters(), 0.1)

    data = make_data([3, 2])
    plain = SparsePlain(Net(extra), ADAM, None, lambda model: [model.users.weight, model.items.weight], dense)
    plain.weigh = rows_of
    model = trainpipe.shard(Net(extra), "cpu", ADAM, "row_wise", embeddings=True)
    train(trainpipe.TrainPipelineSparseDist(model, dense(model), "cpu", loss_weight=rows_of), data)
    assert_same(model, plain.train(data))


def test_a_sparse_gradient_steps_only_its_rows(on_ranks):
    on_ranks(2, sparse_gradient)


def lerp(model, batch):
    with torch.no_grad():
        model.target.weight.lerp_(model.items.weight, 0.1)


def through_data(model, batch):
    model.target.weight.data.mul_(0.9).add_(model.items.weight.data, alpha=0.1)


def assigned(model, batch):
    model.target.weight.data = model.target.weight.data * 0.9 + model.items.weight.data * 0.1


def foreach(model, batch):
    torch._foreach_lerp_([model.target.weight.data], [model.items.weight.data], 0.1)


def to_a_trained_table(model, batch):
    model.items.weight.data = model.items.weight.data.clamp(-0.8, 0.8)
    model.items.weight.data[0] = 0


def exchanged(model, batch):
    backup = model.target.weight.data
    model.target.weight.data = model.items.weight.data * 1
    model.items.weight.data = backup


def transposed(model, batch):
    model.target.weight.data.T[1].mul_(0.9)


WRITES = [lerp, through_data, assigned, foreach, to_a_trained_table, exchanged, transposed]


def every_write():
    """With the same batches on every rank, the plain loop makes each write as often as a rank does."""
    (own,) = make_data([8])
    for number, write in enumerate(WRITES):
        for k, plan in [(1, PLANS[number % 3]), (2, "row_wise"), (2, "data_parallel")]:
            optimizer = list(OPTIMIZERS)[(number + k) % 3]
            plain = Plain(Net(SUMS["L2"], write), optimizers=OPTIMIZERS[optimizer][1], loss_weight=rows_of)
            pipeline = start(Net(SUMS["L2"], write), plan, optimizer, grad_accum=k, prefetch=1)
            assert_same(train(pipeline, [own] * world()).model, plain.train([own], k))
            assert "not overlapped" in pipeline.explain()


def test_a_lookup_after_a_write_gets_the_new_values(on_ranks):
    every_write()
    on_ranks(2, every_write)


def test_a_write_outdates_the_lookups_of_a_collection():
    class Bags(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.bags = trainpipe.EmbeddingBags([trainpipe.Table("item", ITEMS, 4)])

        def forward(self, batch):
            first = self.bags(batch).values()
            self.bags.embedding_bags["item"].weight.data.mul_(0.9)
            return (first * self.bags(batch).values()).sin().mean(), None

    from batches import Jagged

    data = [[Jagged(["item"], each["item"], torch.ones_like(each["item"])) for each in make_data([6])[0]]]
    sgd = OPTIMIZERS["borrowed SGD"][1]
    model = Bags()
    train(
        trainpipe.TrainPipelineSparseDist(model, sgd(model), "cpu", grad_accum=2, loss_weight=lambda _: 1),
        data,
    )
    assert_same(model, Plain(Bags(), optimizers=sgd, loss_weight=lambda _: 1).train(data, 2))


def writes_that_differ():
    def of_the_batch(model, batch):
        model.target.weight.data[batch["item"]] = 0

    for write, counts in [(of_the_batch, [2, 2]), (lerp, [1, 0])]:
        pipeline = start(Net(lambda *_: 0, write), "row_wise")
        with pytest.raises(RankError, match=r'writes to table "target".*not on every rank, or not the same'):
            train(pipeline, make_data(counts))
        assert_same(pipeline.model, Net(None).state_dict(), 0)


def test_a_write_that_differs_between_the_ranks_is_refused_before_it_is_made(on_ranks):
    on_ranks(2, writes_that_differ)


def outside():
    plain = Net(None)
    query = torch.arange(8.0).view(2, 4) + rank()
    for plan in PLANS:
        model = trainpipe.shard(Net(None), "cpu", plan=plan, embeddings=True)
        for read in [
            lambda weight: query @ weight.T,
            lambda weight: (weight * query[0]).sum(1),
            lambda weight: weight[rank() + 6].clone(),
            lambda weight: weight.square().sum(),
            lambda weight: (weight * 2).flatten()[5:].topk(3).values,
            lambda weight: torch.tensor(weight.numpy().copy()),
            lambda weight: torch.tensor(weight.tolist()),
        ]:
            torch.testing.assert_close(read(model.items.weight.detach()), read(plain.items.weight.detach()))
        with pytest.raises(ValueError, match="read-only"):
            model.items.weight.detach().numpy()[0] = 0
        with pytest.raises(NotImplementedError, match="computed something else"):
            query @ (model.items.weight.detach() * rank()).T
        with torch.no_grad(), pytest.raises(NotImplementedError, match="cannot write"):
            torch.aminmax(torch.zeros(2, 4), dim=0, out=(torch.empty(4), model.items.weight[0]))
        with torch.no_grad(), pytest.raises(NotImplementedError, match="cannot write"):
            torch._foreach_zero_([model.items.weight.T])
        written = copy.deepcopy(plain)
        for each in (model, written):
            each.items.weight.data.view(-1)[::3] = 7
        assert_same(model, written.state_dict(), 0)


def alone():
    model = trainpipe.shard(Net(None), "cpu", plan="row_wise", embeddings=True)
    expected = Net(None).items.weight.max()
    if rank() == 0:
        begun = time.monotonic()
        with (
            mock.patch.object(meeting, "PATIENCE_SECONDS", 0.3),
            pytest.raises(NotImplementedError, match=r'table "items".*checkpoint\.gather'),
        ):
            model.items.weight.max()
        assert time.monotonic() - begun < meeting.PATIENCE_SECONDS
    assert checkpoint.gather(model)["items.weight"].max() == expected
    assert model.items.weight.max() == expected


def test_outside_a_pipeline_every_rank_must_take_part(on_ranks):
    on_ranks(2, outside)
    on_ranks(2, alone)


def cached():
    model = trainpipe.shard(Net(READS["detached"]), "cpu", plan="row_wise", embeddings=True, cache=CACHE)
    sgd = OPTIMIZERS["borrowed SGD"][1]
    data = make_data([4, 3][: world()])
    pipeline = train(trainpipe.TrainPipelineSparseDist(model, sgd(model), "cpu", loss_weight=rows_of), data)
    assert "behind a cache" in pipeline.explain() or rank()  # The other rank's shards fit.
    assert_same(model, Plain(Net(READS["detached"]), optimizers=sgd, loss_weight=rows_of).train(data))
    model.extra = READS["a full softmax"]
    with pytest.raises(NotImplementedError, match=r'table "items".*only the rows in use are on the device'):
        train(pipeline, data)


CACHE = trainpipe.Cache(3 * 6 * 16)


def test_a_cached_table_is_read_whole_only_without_a_gradient(on_ranks):
    cached()
    on_ranks(2, cached)


def compiled():
    data = make_data([4, 3])

    def extra(model, query, batch):
        computed = model.items(batch["user"] + 1).sum() * query.mean()
        return READS["a full softmax"](model, query, batch) + model.users.weight.square().mean() + computed

    sgd = OPTIMIZERS["borrowed SGD"][1]
    plain = Plain(Net(extra), optimizers=sgd, loss_weight=rows_of).train(data)
    model = torch.compile(
        trainpipe.shard(Net(extra), "cpu", plan="row_wise", embeddings=True), backend="aot_eager"
    )
    train(trainpipe.TrainPipelineSparseDist(model, sgd(model), "cpu", loss_weight=rows_of), data)
    assert_same(model, plain)

    # The pipeline cannot see that this model is compiled, and so records one of its forwards.
    model = trainpipe.shard(Net(extra), "cpu", plan="row_wise", embeddings=True)
    options = {"loss_weight": rows_of, "custom_model_fwd": torch.compile(model, backend="eager")}
    train(trainpipe.TrainPipelineSparseDist(model, sgd(model), "cpu", **options), data)
    assert_same(model, plain)


def test_a_compiled_model_on_two_ranks(on_ranks):
    on_ranks(2, compiled)
