"""What real jobs do. Each case runs on local tables and on two ranks by every plan."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import trainpipe
from batches import Jagged
from tests.oracle import (
    EPS,
    LR,
    ROWS,
    Model,
    Plain,
    assert_same_weights,
    build,
    check,
    dense_optimizer,
    make_batch,
    make_data,
    rank,
    table_parameters,
    windows,
    world,
)
from trainpipe import BatchError, RankError
from trainpipe.tables.adapters.wrappers import unwrap

CASES = []


def case(function):
    CASES.append(function)
    return function


def each(count, seed=0):
    return make_data([count] * world(), seed)


def edited(batch, edit, keys=None):
    """`edit` takes and returns the ids, lengths and weights of a batch."""
    ids = batch.ids
    return dataclasses.replace(
        batch, ids=Jagged(keys or ids.keys(), *edit(ids.values(), ids.lengths(), ids.weights()))
    )


@case
def evaluation_inside_a_window(plan):
    data, validation = each(7), each(3, seed=1)[rank()]
    pipeline, plain, train = build(Model(), plan=plan, grad_accum=3), Plain(Model()), iter(data[rank()])
    half_done = iter(validation * 7)
    for n in range(7):
        torch.testing.assert_close(pipeline.progress(train), plain.predict(data[rank()][n]))
        if pipeline.last_step.stepped:
            plain.step(windows(data, 3)[n // 3])
        pipeline.model.eval()
        torch.testing.assert_close(list(pipeline.run(validation)), [plain.predict(b) for b in validation])
        torch.testing.assert_close(pipeline.progress(half_done), plain.predict(validation[n % 3]))
        pipeline.progress(iter(validation))  # dropped at once
        assert not pipeline.last_step.stepped
        pipeline.model.train()
    assert_same_weights(pipeline.model, Plain(Model()).train(data, 3))


@case
def one_iterator_in_both_modes(plan):
    data, pipeline = each(6), build(Model(), plan=plan, grad_accum=3)
    batches = iter(data[rank()])
    for n in range(6):
        pipeline.model.train(n != 1)
        pipeline.progress(batches)
    pipeline.flush()
    assert_same_weights(pipeline.model, Plain(Model()).train([own[:1] + own[2:] for own in data], 3))


@case
def flush_and_switching_end_a_window(plan):
    first, second = each(8), each(3, seed=1)
    pipeline, plain = build(Model(), plan=plan, grad_accum=3), Plain(Model())
    pipeline.flush()
    for data, start, end in [(first, 0, 2), (first, 2, 5), (first, 5, 6), (second, 0, 2), (first, 6, 8)]:
        for _ in range(start, end):
            pipeline.progress(data[rank()])
        if start == 0 and data is first:
            pipeline.flush()
            assert pipeline.last_step.stepped
        plain.train([own[start:end] for own in data], 3)
    assert pipeline.last_step.step == 5
    assert_same_weights(pipeline.model, plain)


@case
def unequal_counts(plan):
    for counts, k in [([2, 7], 3), ([5, 0], 2), ([0, 0], 2), ([4, 3], 1)]:
        data = make_data(counts[: world()])
        pipeline = build(Model(), plan=plan, grad_accum=k)
        outputs = [output is not None for output in pipeline.run(data[rank()])]
        assert outputs == [n < counts[rank()] for n in range(max(counts[: world()]))]
        assert_same_weights(pipeline.model, Plain(Model()).train(data, k))


@case
def stop_at_the_shortest(plan):
    counts = [30, 5][: world()]
    data, shortest = make_data(counts), min(counts)
    pipeline = build(Model(), plan=plan, grad_accum=3, uneven="stop")
    assert len(list(pipeline.run(iter(data[rank()])))) == shortest
    assert pipeline.batches_left == counts[rank()] - shortest
    assert_same_weights(pipeline.model, Plain(Model()).train([own[:shortest] for own in data], 3))


@case
def no_rows_and_no_ids(plan):
    data = each(6)
    data[0][0], data[-1][1] = make_batch(1, rows=0), make_batch(2, longest=0)
    for own in data:
        own[2] = own[3] = make_batch(3, rows=0)
    assert check(Model(), data, 2, plan=plan).last_step.step == 2


@case
def one_id_a_bag(plan):
    def single(batch):
        rows = batch.batch_size
        ids = torch.stack([torch.randint(n, (rows,)) for n in ROWS.values()], 1)
        jagged = Jagged.from_columns(list(ROWS), ids)
        return edited(batch, lambda *_: (jagged.values(), jagged.lengths(), torch.rand(ids.numel())))

    torch.manual_seed(0)
    data = [list(map(single, own)) for own in each(4)]
    for kind in ("adagrad", "sgd"):
        model = TwiceAndInPlace()
        # One width, as in a DLRM.
        model.bags = trainpipe.EmbeddingBags(
            [trainpipe.Table(f"t{n}", 31, 8, [key]) for n, key in enumerate([*ROWS, *ROWS][:11])]
        )
        model.bags.embedding_bags["t3"].requires_grad_(kind == "sgd")
        check(model, data, 2, kind, plan=plan)
    check(Model(), data, 2, plan=plan)


class Branches(Model):
    """By the batch's size, and so differently on each rank and at each step."""

    def __init__(self):
        super().__init__()
        self.odd, self.never = nn.Linear(1, 1), nn.Linear(1, 1)

    def logits(self, batch):
        logits = super().logits(batch)
        if batch.batch_size == 3:
            logits = self.odd(logits[:, None])[:, 0]
        if batch.batch_size in (4, 7):
            flipped = edited(batch, lambda ids, lengths, weights: (ids // 2, lengths, weights)).ids
            logits = logits + self.bags(flipped)["item"].sum(1)
        if batch.batch_size in (5, 7):
            logits = logits + self.sequences(batch.ids.to("cpu"))["next"].values().sum()
        return logits


@case
def branches_and_extra_lookups(plan):
    for k, counts in [(1, [6, 6]), (3, [4, 7])]:
        pipeline = check(Branches(), make_data(counts[: world()]), k, plan=plan)
    assert pipeline.optimizer.state[unwrap(pipeline.model).never.weight] == {}
    assert "the model builds its input" in pipeline.explain()


@case
def the_users_own_collectives_between_batches(plan):
    data, pipeline = each(5), build(Branches(), plan=plan, grad_accum=4)
    for _ in pipeline.run(data[rank()]):
        if world() > 1:
            dist.barrier()
    assert_same_weights(pipeline.model, Plain(Branches()).train(data, 4))


class EditsInPlace(Model):
    def embed(self, batch):
        batch.ids.values().remainder_(2)
        self.bags(batch.ids).values().relu_()
        return super().embed(batch)


class TwiceAndInPlace(Model):
    def embed(self, batch):
        again = self.bags(batch.ids).values().mul_(2).relu_()
        return super().embed(batch) * again.mean(1, keepdim=True)


class LearnsWeights(Model):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor(0.3))

    def embed(self, batch):
        return super().embed(edited(batch, lambda ids, lengths, w: (ids, lengths, (w * self.gate).sigmoid())))


class Recomputes(Branches):
    def logits(self, batch):
        return checkpoint(super().logits, batch, use_reentrant=False)


class RecomputesReentrantly(Branches):
    def logits(self, batch):
        logits = super().logits
        return checkpoint(lambda _: logits(batch), torch.ones(1, requires_grad=True), use_reentrant=True)


class SkipsAModule(Model):
    def embed(self, batch):
        return nn.functional.pad(self.bags(batch.ids).values(), (0, 72))


@case
def any_python_in_forward(plan):
    out_of_range = [[edited(b, lambda ids, *rest: (ids + 500, *rest)) for b in own] for own in each(4)]
    assert "edits its input in place" in check(EditsInPlace(), out_of_range, 2, plan=plan).explain()
    assert "not overlapped" not in check(TwiceAndInPlace(), each(4), 2, plan=plan).explain()
    assert "weights of its ids are learned" in check(LearnsWeights(), each(4), 2, plan=plan).explain()
    check(Recomputes(), each(4), 2, plan=plan)
    check(RecomputesReentrantly(), each(4), 2, plan=plan)
    check(SkipsAModule(), each(4), 2, plan=plan)


class ReadsATable(Model):
    def logits(self, batch):
        return super().logits(batch) + self.bags.embedding_bags["item"].weight.square().mean()


@case
def reading_a_table_directly(plan):
    check(ReadsATable(), each(4), 2, plan=plan, clip_norm=0.1)


@case
def frozen_tables_and_layers(plan):
    model = Model()
    for part in (model.hidden, model.sequences, model.bags.embedding_bags["item"]):
        part.requires_grad_(False)
    assert "frozen" in check(model, each(4), 2, plan=plan, clip_norm=0.05).explain()


def reordered(batch):
    parts = list(batch.ids.to_dict().items())[::-1]
    parts.insert(2, ("unused", parts[0][1]))
    columns = [
        torch.cat([getattr(part, name)() for _, part in parts]) for name in ("values", "lengths", "weights")
    ]
    return edited(batch, lambda *_: columns, [key for key, _ in parts])


@case
def freezing_and_thawing_later(plan):
    model, data = Model(), each(2)
    model.sequences.requires_grad_(False)
    plain, pipeline = Plain(model), build(model, plan=plan)
    for frozen in ("sequences", "bags", "weighted"):
        for either in (model, plain.model):
            for name, parameter in either.named_parameters():
                parameter.requires_grad = not name.startswith(frozen)
        list(pipeline.run(data[rank()]))
        assert_same_weights(pipeline.model, plain.train(data))


@case
def harmless_differences(plan):
    data = each(6)
    data[-1][1] = reordered(data[-1][1])
    data[0][2] = edited(data[0][2], lambda ids, lengths, weights: (ids.int(), lengths.int(), weights))
    data[-1][3] = edited(data[-1][3], lambda *tensors: [t.repeat_interleave(2)[::2] for t in tensors])
    plain = Plain(Model()).train(each(6), 2)
    pipeline = build(Model(), plan=plan, grad_accum=2)
    list(pipeline.run(data[rank()]))
    assert_same_weights(pipeline.model, plain)
    assert "not overlapped" not in pipeline.explain()


FAULTS = [
    (
        lambda i, n, w: (i.index_fill(0, torch.tensor(0), 23), n, w),
        'feature "user" has id 23, but table "(user|bias)" has 23 rows',
    ),
    (
        lambda i, n, w: (i.index_fill(0, torch.tensor(len(i) - 1), -4), n, w),
        'feature "next" has id -4.*negative',
    ),
    (lambda i, n, w: (i + 0.5, n, w), "the ids of .* are torch.float32"),
    (lambda i, n, w: (i[1:], n, w[1:]), r"the lengths of .* add up to \d+, but there are \d+ ids"),
    (lambda i, n, w: (i, n - 9, w), "feature .* has a bag of length -"),
    (lambda i, n, w: (i, n[1:], w), r"\d+ lengths do not divide"),
    (lambda i, n, w: (i, n, None), "weighted tables need one weight"),
    (None, 'feature "tags" is missing'),
]


@case
def bad_batches(plan):
    data, culprit = each(2), world() - 1
    pipeline, plain = build(Model(), plan=plan), Plain(Model())
    for edit, message in FAULTS:
        keys = None if edit else [key.replace("tags", "tag") for key in ROWS]
        bad = (
            edited(data[rank()][1], edit or (lambda *same: same), keys)
            if rank() == culprit
            else data[rank()][1]
        )
        batches = iter([data[rank()][0], bad])
        pipeline.progress(batches)
        plain.step([own[0] for own in data])
        with pytest.raises(
            BatchError if rank() == culprit else RankError, match=f"batch 1 on rank {culprit}: {message}"
        ):
            pipeline.progress(batches)
        assert_same_weights(pipeline.model, plain)


@case
def checks_can_be_turned_off(plan):
    check(Model(), each(2), plan=plan, check_batches=False, prefetch=0)


@case
def clipping(plan):
    for kind, limit in [("sgd", 0.05), ("adagrad", 0.3), ("adagrad", 100.0)]:
        data = make_data([5, 3][: world()])
        plain = Plain(Branches(), kind, clip_norm=limit).train(data, 2)
        pipeline = build(Branches(), kind, plan, grad_accum=2, clip_norm=limit)
        norms = [
            pipeline.last_step.grad_norm for _ in pipeline.run(data[rank()]) if pipeline.last_step.stepped
        ]
        assert norms == pytest.approx(plain.norms, rel=1e-5)
        assert_same_weights(pipeline.model, plain)


class Fragile(Model):
    """A label of 2 makes the tables' gradient NaN, and one of 3 the loss alone."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def embed(self, batch):
        embedded = super().embed(batch)
        self.seen += batch.dense.sum() * 0
        if batch.label[0] == 2:
            embedded.register_hook(lambda gradient: gradient * torch.nan)
        return embedded

    def forward(self, batch):
        loss, output = super().forward(batch)
        return loss + (torch.inf if batch.label[0] == 3 else 0), output


@case
def skipping(plan):
    data = each(10)
    data[-1][2].dense[0, 0], data[0][5].label[0], data[-1][6].label[0] = torch.nan, 2, 3
    pipeline = build(Fragile(), plan=plan, grad_accum=2, skip_nonfinite=True)
    skipped = [pipeline.last_step.skipped for _ in pipeline.run(data[rank()])]
    assert skipped[1::2] == [False, True, True, True, False]
    assert (pipeline.skipped_windows, pipeline.last_step.step) == (3, 2)
    assert_same_weights(pipeline.model, Plain(Fragile()).train([own[:2] + own[8:] for own in data], 2))
    pipeline = build(Fragile(), plan=plan, skip_nonfinite=True, max_skips=3)
    with pytest.raises(FloatingPointError, match="3 windows in a row"):
        list(pipeline.run(itertools.repeat(data[rank()][2])))


@case
def float16_with_loss_scaling(plan):
    class Steep(Model):
        def forward(self, batch):
            loss, output = super().forward(batch)
            return loss * (300 if batch.label[0] == 2 else 1), output

    data = each(6)
    data[-1][2].label[0] = 2  # overflows at the first scale
    plain, scale = Plain(Steep(), "sgd"), 2.0**16
    plain.model.forward = torch.autocast("cpu", torch.float16)(plain.model.forward)
    scaler = torch.amp.GradScaler("cpu", scale)
    optimizer = torch.optim.SGD([*plain.optimizers[0].param_groups, *plain.optimizers[1].param_groups])
    for window in windows(data, 2):
        optimizer.zero_grad()
        for batch in window:
            scaler.scale(
                plain.model(batch)[0] * (batch.batch_size / sum(b.batch_size for b in window))
            ).backward()
        scaler.step(optimizer)
        scaler.update()
    pipeline = build(Steep(), "sgd", plan, grad_accum=2, enable_amp=True, amp_dtype=torch.float16)
    assert {output.dtype for output in pipeline.run(data[rank()])} == {torch.float16}
    assert pipeline.loss_scale == scaler.get_scale() == scale / 2
    assert_same_weights(pipeline.model, plain)


@case
def schedules_and_rates_by_table(plan):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.3 + step)

    rates = {"user": 0.02, "item": 0.2, "tags": 0.1, "bias": 0.05, "query": 0.1, "history": 0.3}

    def groups(model):
        return [
            {"params": [p], "lr": lr} for p, lr in zip(table_parameters(model), rates.values(), strict=True)
        ]

    plain = Plain(Model(), optimizers=lambda m: [dense_optimizer(m), torch.optim.Adagrad(groups(m), eps=EPS)])
    plain.schedulers = list(map(schedule, plain.optimizers))
    chosen = {name: (torch.optim.Adagrad, {"lr": lr, "eps": EPS}) for name, lr in rates.items()}
    model, data = trainpipe.shard(Model(), "cpu", chosen, plan), each(5)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)  # it holds the tables, and must not step them
    schedulers = [schedule(optimizer), schedule(trainpipe.table_optimizer(model))]
    list(
        trainpipe.TrainPipelineSparseDist(model, optimizer, "cpu", grad_accum=2, scheduler=schedulers).run(
            data[rank()]
        )
    )
    assert_same_weights(model, plain.train(data, 2))


@case
def stale_lookups(plan):
    """The plain loop with the same delay: a window sees the tables as they were a step earlier."""
    data, plain = each(7), Plain(Model())
    tables = table_parameters(plain.model)
    seen = [table.detach().clone() for table in tables]

    def swap(*_):
        for table, other in zip(tables, seen, strict=True):
            table.data = other.clone() if table.data_ptr() == real[table].data_ptr() else real[table]

    real = {table: table.data for table in tables}
    plain.optimizers[0].register_step_pre_hook(swap)
    for window in windows(data, 2):
        swap()
        seen = [real[table].clone() for table in tables]
        plain.step(window)
    pipeline = build(Model(), plan=plan, grad_accum=2, staleness=1)
    list(pipeline.run(data[rank()]))
    assert_same_weights(pipeline.model, plain)
    with pytest.raises(AssertionError):
        assert_same_weights(pipeline.model, Plain(Model()).train(data, 2))


@case
def half_precision_on_the_wire(plan):
    data = each(4)
    for dtype, tolerance in [(torch.bfloat16, 2e-3), (torch.float16, 2e-4)]:
        pipeline = build(Model(), "sgd", plan, grad_accum=2, wire_dtype=dtype)
        list(pipeline.run(data[rank()]))
        assert_same_weights(pipeline.model, Plain(Model(), "sgd").train(data, 2), tolerance)


@case
def loading_weights_outdates_a_prepared_lookup(plan):
    data, pipeline = each(3)[rank()], build(Model(), plan=plan, grad_accum=3)
    other = trainpipe.shard(Model(seed=4), "cpu", (torch.optim.Adagrad, {"lr": LR, "eps": EPS}), plan)
    pipeline.progress(data)
    pipeline.model.load_state_dict(copy.copy(other.state_dict()))
    torch.testing.assert_close(pipeline.progress(data), Plain(Model(seed=4)).predict(data[1]))


@pytest.mark.parametrize("function", CASES)
def test_local_tables(function):
    function(None)


@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise", "data_parallel"])
@pytest.mark.parametrize("function", CASES)
def test_two_ranks(on_ranks, function, plan):
    on_ranks(2, function, plan)
