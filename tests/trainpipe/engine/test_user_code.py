"""Scripts that touch the model, its gradients or its optimizer get the plain loop's weights or an error."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.nn.utils import parametrize, prune

import trainpipe
from tests.oracle import (
    EPS,
    LR,
    Model,
    Plain,
    assert_same_weights,
    build,
    check,
    dense_optimizer,
    make_data,
    plain_table_optimizer,
    rank,
    table_parameters,
    world,
)
from tests.trainpipe.engine.user_code import USER_CODE, evaluate_on_swapped_weights
from trainpipe import RankError, TableOptimizer, TrainPipelineSparseDist, checkpoint
from trainpipe.tables.adapters.wrappers import unwrap

PLANS = ["table_wise", "row_wise", "data_parallel"]


def each(count, seed=0):
    return make_data([count] * world(), seed)


def item(model):
    return unwrap(model).bags.embedding_bags["item"]


def with_a_change_midway(change, plan=None, kind="adagrad", **options):
    """One iterator throughout, so that batches have been read and announced ahead of the change."""
    data, plain = each(8), Plain(Model(), kind, clip_norm=options.get("clip_norm"))
    pipeline = build(Model(), kind, plan, grad_accum=2, **options)
    batches = iter(data[rank()])
    for _ in range(4):
        pipeline.progress(batches)
    plain.train([own[:4] for own in data], 2)
    change(pipeline, plain, each(2, seed=1)[0])
    list(pipeline.run(batches))
    assert_same_weights(pipeline.model, plain.train([own[4:] for own in data], 2))
    return pipeline


def exact_and_overlapped(change, plan):
    explained = with_a_change_midway(change, plan).explain()
    assert ("not overlapped" in explained) == (change.__name__ == "watch_the_tables" and plan is None)


@pytest.mark.parametrize("change", USER_CODE)
def test_between_windows(change):
    exact_and_overlapped(change, None)


@pytest.mark.parametrize("change", USER_CODE)
def test_between_windows_on_two_ranks(on_ranks, change):
    on_ranks(2, exact_and_overlapped, change, "row_wise")


def add_a_layer(pipeline, plain, batches):
    for model, optimizer in ((pipeline.model, pipeline.optimizer), (plain.model, plain.optimizers[0])):
        torch.manual_seed(5)
        unwrap(model).head = nn.Sequential(added := nn.Linear(8, 8), unwrap(model).head)
        optimizer.add_param_group({"params": list(added.parameters()), "lr": 0.2})


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_group_added_later(on_ranks, ranks):
    on_ranks(ranks, lambda: with_a_change_midway(add_a_layer, "table_wise", clip_norm=0.3) and None)


def test_weights_loaded_by_assignment_keep_their_tables_optimizers():
    def assign(pipeline, plain, batches):
        weights = Model(seed=3).state_dict()
        pipeline.model.load_state_dict(copy.deepcopy(weights), assign=True)
        plain.model.load_state_dict(weights)
        pipeline._optimizer, plain.optimizers[0] = (
            dense_optimizer(pipeline.model),
            dense_optimizer(plain.model),
        )

    assert with_a_change_midway(assign).explain().count("sparse adagrad") == 6


def test_new_parameters_that_nothing_trains_are_reported():
    pipeline = build(Model())
    pipeline.model.head = nn.Linear(8, 1)
    with pytest.warns(UserWarning, match=r"no optimizer trains head\.weight"):
        pipeline.progress(each(1)[0])


def test_swapping_weights_to_evaluate_inside_a_window():
    data, pipeline, plain = each(3), build(Model(), grad_accum=3), Plain(Model())
    pipeline.progress(data[0])
    evaluate_on_swapped_weights(pipeline, plain, each(2, seed=1)[0])
    list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, plain.train(data, 3))


def test_the_memory_that_the_user_puts_in_is_what_trains():
    pipeline = build(Model())
    item(pipeline.model).weight.data = mine = torch.zeros(31, 24)
    list(pipeline.run(each(2)[0]))
    assert mine.any() and item(pipeline.model).weight.data_ptr() == mine.data_ptr()


def test_tables_mapped_from_files_stay_on_them(tmp_path):
    model = Model()
    for n, weight in enumerate(table_parameters(model)):
        mapped = torch.from_file(str(tmp_path / str(n)), shared=True, size=weight.numel())
        weight.data = mapped.view_as(weight).copy_(weight.data)
    check(model, each(3))
    assert torch.equal(torch.from_file(str(tmp_path / "1"), size=31 * 24).view(31, 24), item(model).weight)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


TOUCHES = {
    "gradient hook": lambda table: table.weight.register_hook(lambda g: g * (torch.arange(31) > 9)[:, None]),
    "accumulation hook": lambda table: table.weight.register_post_accumulate_grad_hook(
        lambda weight: weight.grad[:9].zero_() is None or None
    ),
    "forward hook": lambda table: table.register_forward_hook(lambda module, inputs, output: output.tanh()),
    "backward hook": lambda table: table.register_full_backward_pre_hook(lambda module, g: (3 * g[0],)),
    "pruning": lambda table: prune.l1_unstructured(table, "weight", 0.3),
    "parametrization": lambda table: parametrize.register_parametrization(table, "weight", Doubled()),
    "padding": lambda table: setattr(table, "padding_idx", 3),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("touch", TOUCHES)
def test_touching_an_unsharded_table_later(touch):
    def change(pipeline, plain, batches):
        TOUCHES[touch](item(pipeline.model))
        TOUCHES[touch](item(plain.model))

    assert "trained like a dense layer" in with_a_change_midway(change, clip_norm=0.3).explain()


def test_a_hooked_table_keeps_its_schedule_also_through_a_checkpoint(tmp_path):
    def start():
        model = trainpipe.shard(Model(), "cpu", TableOptimizer("adagrad", LR, EPS))
        TOUCHES["gradient hook"](item(model))
        decay = torch.optim.lr_scheduler.ExponentialLR(trainpipe.table_optimizer(model), 0.5)
        return TrainPipelineSparseDist(model, dense_optimizer(model), "cpu", scheduler=decay)

    data, first, second, plain = each(2), start(), start(), Plain(Model())
    TOUCHES["gradient hook"](item(plain.model))
    plain.schedulers = [torch.optim.lr_scheduler.ExponentialLR(plain.optimizers[1], 0.5)]
    list(first.run(data[0]))
    checkpoint.load(second, checkpoint.save(first, tmp_path))
    list(second.run(data[0]))
    assert_same_weights(second.model, plain.train(data).train(data))


def test_step_hooks_of_a_tables_optimizer_run():
    def change(pipeline, plain, batches):
        def halve(model, *_):
            item(model).weight.grad.mul_(0.5)

        apply_optimizer_in_backward(torch.optim.SGD, [item(pipeline.model).weight], {"lr": LR})
        own = item(pipeline.model).weight._in_backward_optimizers[0]
        own.register_step_pre_hook(functools.partial(halve, pipeline.model))
        plain.optimizers[1].register_step_pre_hook(functools.partial(halve, plain.model))

    with_a_change_midway(change, kind="sgd")


def refused(text):
    """On a rank that has no shard of the table, the error is the other rank's."""
    return pytest.raises((NotImplementedError, RankError), match=text)


def touching_a_sharded_table(touch, plan):
    pipeline = build(Model(), plan=plan)
    with refused(r'table "item".*(was replaced|has hooks|has a gradient hook|is sharded)'):
        if touch == "parameter":
            item(pipeline.model).weight = nn.Parameter(item(pipeline.model).weight.detach().clone())
        else:
            TOUCHES[touch](item(pipeline.model))
        list(pipeline.run(each(2)[rank()]))


@pytest.mark.parametrize(
    ("touch", "plan"),
    [
        *((touch, "row_wise") for touch in ("parameter", "forward hook", "parametrization")),
        ("gradient hook", "table_wise"),
    ],
)
def test_touching_a_sharded_table_is_refused(on_ranks, touch, plan):
    on_ranks(2, touching_a_sharded_table, touch, plan)


def shrink_everything(pipeline, plain, batches):
    for parameter in (*pipeline.model.parameters(), *plain.model.parameters()):
        parameter.data = parameter.data * 0.9


@pytest.mark.parametrize("plan", ["data_parallel", "table_wise"])
def test_new_memory_for_a_table_on_two_ranks(on_ranks, plan):
    on_ranks(2, lambda: with_a_change_midway(shrink_everything, plan) and None)


def hooks_on_a_collection(plan):
    def hook(model):
        model.sequences.register_forward_pre_hook(lambda module, inputs: (inputs[0].to("cpu"),))
        return model.bags.register_forward_hook(
            lambda module, inputs, output: output.values().mul_(3) is None or None
        )

    model, data, plain = Model(), each(3), Plain(Model())
    handles = hook(model), hook(plain.model)
    pipeline = build(model, plan=plan)
    for _ in range(2):
        list(pipeline.run(data[rank()]))
        assert_same_weights(pipeline.model, plain.train(data))
        for handle in handles:
            handle.remove()


@pytest.mark.parametrize("plan", PLANS)
def test_shard_keeps_the_hooks_of_a_collection(on_ranks, plan):
    on_ranks(2, hooks_on_a_collection, plan)


def test_a_change_inside_a_window_is_refused_and_drops_it():
    data, pipeline = each(4), build(Model(), grad_accum=2)
    pipeline.progress(data[0])
    pipeline.optimizer = dense_optimizer(pipeline.model)
    with pytest.raises(NotImplementedError, match=r"inside an open window.*call flush"):
        pipeline.progress(data[0])
    list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, Plain(Model()).train([data[0][1:]], 2))


def one_rank_changes_its_model():
    pipeline = build(Model(), plan="table_wise")
    if rank() == 1:
        pipeline.optimizer = dense_optimizer(pipeline.model)
    with pytest.raises(RankError, match="rank 1 is adopting a changed model"):
        pipeline.progress(each(1)[rank()])


def test_a_change_on_one_rank_alone_is_named(on_ranks):
    on_ranks(2, one_rank_changes_its_model)


@pytest.mark.parametrize("ending", ["progress", "flush"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_inside_a_window_is_refused(set_to_none, ending):
    data, pipeline = each(2)[0], build(Model(), grad_accum=2)
    pipeline.progress(data)
    pipeline.optimizer.zero_grad(set_to_none)
    with pytest.raises(NotImplementedError, match=r"as by zero_grad\(\)"):
        pipeline.flush() if ending == "flush" else pipeline.progress(data)
    pipeline.flush()
    assert_same_weights(pipeline.model, Model())


class Probes(Model):
    """Takes a gradient inside its forward, in the way that `probe` says."""

    probe = "backward"

    def forward(self, batch):
        embedded = self.embed(batch)
        loss = self.head(self.hidden(torch.cat([batch.dense, embedded], 1))).square().mean()
        if self.probe == "output":
            loss = loss + torch.autograd.grad(loss, embedded, create_graph=True)[0].square().sum()
        elif self.probe == "table":
            torch.autograd.grad(loss, list(self.parameters()), retain_graph=True, allow_unused=True)
        else:
            loss.backward(retain_graph=True)
            if self.probe == "zero_grad":
                self.zero_grad()
        return loss, None


def probing(probe):
    model = Probes()
    model.probe = probe
    return model


@pytest.mark.parametrize("probe", ["output", "backward"])
def test_gradients_taken_inside_forward(probe):
    check(probing(probe), each(4), 2)


def refused_inside_forward(probe, text):
    pipeline = build(probing(probe), plan="row_wise" if world() > 1 else None, grad_accum=2)
    with refused(text):
        pipeline.progress(each(2)[rank()])
    pipeline.flush()
    assert_same_weights(pipeline.model, Model())


@pytest.mark.parametrize(
    ("probe", "text"), [("zero_grad", "as by zero_grad"), ("table", 'gradient of table "user"')]
)
def test_what_would_miss_the_tables_is_refused(on_ranks, probe, text):
    refused_inside_forward(probe, text)
    on_ranks(2, refused_inside_forward, probe, text)


class Functional(Model):
    def embed(self, batch):
        scaled = {name: 2 * weight for name, weight in self.bags.named_parameters()}
        pooled = torch.func.functional_call(self.bags, scaled, (batch.ids,)).values()
        return super().embed(batch) + pooled.sum(1, keepdim=True)


def test_a_functional_call_of_unsharded_tables():
    assert "with other weights" in check(Functional(), each(4), 2, clip_norm=0.3).explain()


class ScoresTheCatalogue(Model):
    def forward(self, batch):
        weight = item(self).weight
        assert weight.device.type == "cpu" and weight.dtype == torch.float32  # which reads no value
        return None, self.bags(batch.ids)["item"] @ weight.T


def reading_without_a_gradient(plan):
    batch, pipeline = each(1)[0][0], build(ScoresTheCatalogue(), plan=plan)
    pipeline.model.eval()
    torch.testing.assert_close(pipeline.progress([batch]), ScoresTheCatalogue()(batch)[1].detach())


@pytest.mark.parametrize("plan", [*PLANS, "column_wise"])
def test_scoring_the_catalogue_never_uses_one_shard(on_ranks, plan):
    on_ranks(2, reading_without_a_gradient, plan)


def test_two_pipelines_take_turns_between_windows_but_not_inside_one():
    data, first = each(2)[0], build(Model(), grad_accum=2)
    second = TrainPipelineSparseDist(first.model, first.optimizer, "cpu")
    list(first.run(data)), list(second.run(data))
    assert_same_weights(first.model, Plain(Model()).train([data], 2).train([data]))
    first.progress(data), second.progress(data)
    with pytest.raises(NotImplementedError, match="another pipeline"):
        first.progress(data)


def test_two_pipelines_on_a_model_of_tables_alone():
    class Dots(nn.Sequential):
        def forward(self, batch):
            return self[0](batch.ids).values().square().mean(), None

    model = trainpipe.shard(Dots(Model().bags), "cpu", "sgd")
    data, (first, second) = (
        each(2)[0],
        (TrainPipelineSparseDist(model, None, "cpu", grad_accum=2) for _ in "ab"),
    )
    first.progress(data), second.progress(data)
    with pytest.raises(NotImplementedError, match="another pipeline"):
        first.progress(data)


def test_a_pre_hook_may_look_at_gradients_but_not_clip_all_but_the_tables():
    model, seen = trainpipe.shard(Model(), "cpu", "sgd"), []
    pipeline = TrainPipelineSparseDist(model, torch.optim.SGD(model.parameters(), 0.1), "cpu")
    pipeline.optimizer.register_step_pre_hook(lambda *_: seen.append(model.head.weight.grad.norm()))
    list(pipeline.run(each(2)[0]))
    assert len(seen) == 2
    pipeline.optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(model.parameters(), 1) and None
    )
    with pytest.raises(NotImplementedError, match=r"step pre-hook.*use clip_norm"):
        pipeline.progress(each(1)[0])


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(NotImplementedError, match="LBFGS needs a closure"):
        TrainPipelineSparseDist(model := Model(), torch.optim.LBFGS(model.parameters()), "cpu")


class PlainTable(nn.Module):
    """The first id of each batch is looked up, and gets a gradient of zero every other time."""

    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4, **options)

    def forward(self, ids):
        return (self.table(ids).sin().sum(1) * (torch.arange(len(ids)) + ids[1] % 2)).mean(), None


def plain_tables_on_ranks():
    with pytest.raises(NotImplementedError, match="table has max_norm"):
        TrainPipelineSparseDist(PlainTable(max_norm=1.0), None, "cpu")
    data = [[torch.tensor([r, 2 + n % 7]) for n in range(6)] for r in range(world())]
    model = PlainTable(sparse=True)
    plain = Plain(model, optimizers=lambda m: [torch.optim.SparseAdam(m.parameters(), 0.1)], loss_weight=len)
    list(
        TrainPipelineSparseDist(model, torch.optim.SparseAdam(model.parameters(), 0.1), "cpu").run(
            data[rank()]
        )
    )
    assert_same_weights(model, plain.train(data))


def test_max_norm_and_sparse_gradients_on_two_ranks(on_ranks):
    on_ranks(2, plain_tables_on_ranks)


def its_own_checkpoint(kind, dense, load_first):
    def start():
        model = trainpipe.shard(
            Model(), "cpu", TableOptimizer(kind, LR, EPS), "data_parallel" if world() > 1 else None
        )
        return model, dense(model.parameters(), lr=0.01, eps=EPS)

    data, (model, optimizer), (resumed, its_optimizer) = each(3)[rank()], start(), start()
    unbroken = TrainPipelineSparseDist(model, optimizer, "cpu")
    list(unbroken.run(data))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    list(unbroken.run(data))
    pipeline = None if load_first else TrainPipelineSparseDist(resumed, its_optimizer, "cpu")
    resumed.load_state_dict(saved[0]), its_optimizer.load_state_dict(saved[1])
    list((pipeline or TrainPipelineSparseDist(resumed, its_optimizer, "cpu")).run(data))
    torch.testing.assert_close(checkpoint.gather(resumed), checkpoint.gather(model), rtol=0, atol=0)


@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("kind", ["adagrad", "rowwise_adagrad"])
def test_a_scripts_own_checkpoint_has_the_tables_optimizer_state(on_ranks, kind, dense, load_first):
    its_own_checkpoint(kind, dense, load_first)
    on_ranks(2, its_own_checkpoint, kind, dense, load_first)


def test_a_fresh_optimizer_over_all_parameters_leaves_the_tables_state_alone():
    data, pipeline, plain = each(2), build(Model()), Plain(Model())
    list(pipeline.run(data[0])), plain.train(data)
    pipeline.optimizer = plain_table_optimizer(pipeline.model.parameters(), "adagrad")
    plain.optimizers[0] = plain_table_optimizer(plain.optimizers[0].param_groups[0]["params"], "adagrad")
    list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, plain.train(data))


def norms_by_table(plan):
    data, model = each(2), Model()
    model.sequences.requires_grad_(False)
    plain = Plain(model).train(data, 2)
    with build(model, plan=plan, grad_accum=2, table_norms=True) as pipeline:
        steps = [pipeline.last_step for _ in pipeline.run(data[rank()])]
    gradients = {
        name.split(".")[-2]: p.grad for name, p in plain.model.named_parameters() if "embedding" in name
    }
    expected = {
        name: 0 if gradient is None else float(gradient.norm()) for name, gradient in gradients.items()
    }
    assert steps[0].table_grad_norms is None
    assert steps[1].table_grad_norms == pytest.approx(expected, rel=1e-5)
    assert_same_weights(pipeline.model, plain)


@pytest.mark.parametrize("plan", [None, *PLANS, "column_wise"])
def test_each_tables_gradient_norm(on_ranks, plan):
    norms_by_table(None) if plan is None else on_ranks(2, norms_by_table, plan)


def a_collective_in_the_iterator():
    def agreeing(batches):
        for batch in batches:
            dist.all_reduce(torch.ones(1))
            yield batch

    data, sums = each(12), []
    with build(Model(), plan="table_wise", grad_accum=2) as pipeline:
        for _ in pipeline.run(agreeing(data[rank()])):
            dist.all_reduce(value := torch.tensor([100.0]))
            sums.append(value.item())
    assert sums == [200] * 12
    assert_same_weights(pipeline.model, Plain(Model()).train(data, 2))


def compiled():
    check(Model(), each(2), plan="row_wise", compile=True)


def test_the_guards_leave_a_compiled_model_alone(on_ranks):
    on_ranks(2, compiled)


def test_a_collective_in_the_iterator_does_not_pair_up_with_the_users(on_ranks):
    on_ranks(2, a_collective_in_the_iterator)


def test_an_optimizer_has_no_state_before_its_first_step():
    """Or torch's get_state_dict would not make the rest of it, and a load would skip that in silence."""
    model = trainpipe.shard(Model(), "cpu", "adagrad")
    assert not TrainPipelineSparseDist(model, torch.optim.Adam(model.parameters()), "cpu").optimizer.state


def test_a_backward_inside_an_evaluation_does_not_trouble_the_next_window():
    class Explains(Model):
        def forward(self, batch):
            if not self.training:
                with torch.enable_grad():
                    self.head(torch.ones(8)).backward()
            return super().forward(batch)

    data, pipeline = each(2), build(Explains())
    pipeline.model.eval(), pipeline.progress(data[0]), pipeline.model.train()
    list(pipeline.run(data[0]))
    assert_same_weights(pipeline.model, Plain(Model()).train(data))
