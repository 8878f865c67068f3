"""Models that users have sharded with torchrec themselves, and torchrec's other features."""

import copy
import inspect
import itertools
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv2D, ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import trainpipe
from batches import DataclassBatch
from tests.oracle import (
    EPS,
    LR,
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
from trainpipe import TrainPipelineSparseDist, checkpoint
from trainpipe.testing import mock_pg

MODULES = ("bags", "weighted", "sequences")
CASES = []


def case(function):
    """It runs on one rank and on two, and gets a folder if it takes one."""
    CASES.append(function)
    return function


def generators(kernel="fused"):
    return [
        plans.table_wise(world() - 1, compute_kernel=kernel),
        plans.row_wise(compute_kernel=kernel),
        plans.column_wise([0, world() - 1], compute_kernel=kernel),
        plans.data_parallel(),
    ]


def own_dmp(model, choices, modules=MODULES, **more):
    """Sharded by hand, by these generators in turn, with the weights that it had."""
    choices, weights = itertools.cycle(choices), copy.deepcopy(model.state_dict())
    plan = {}
    for path in modules:
        module = model.get_submodule(path)
        names = getattr(module, "embedding_bags", None) or module.embeddings
        plan[path] = plans.construct_module_sharding_plan(
            module, {name: next(choices) for name in names}, device_type="cpu"
        )
    sharded = DistributedModelParallel(model, plan=ShardingPlan(plan), **more)
    checkpoint.scatter(sharded, weights)
    return sharded


def combined(model):
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    return CombinedOptimizer(
        [model.fused_optimizer, KeyedOptimizerWrapper(dense, lambda p: torch.optim.SGD(p, 0.05, 0.9))]
    )


def train(model, optimizer, data, k=2, **options):
    with TrainPipelineSparseDist(
        model, optimizer, torch.device("cpu"), execute_all_batches=True, grad_accum=k, **options
    ) as pipeline:
        list(pipeline.run(data[rank()]))
    return pipeline


def clicks(count=5):
    return make_data([count] * world(), torchrec=True)


@case
def declared_optimizers_with_a_schedule_over_the_combined_one():
    def schedule(optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    for choices in (generators(), generators("dense")[:2] + generators()[2:], generators()[3:]):
        model, plain = Model(True), Plain(Model(True))
        plain.schedulers = list(map(schedule, plain.optimizers))
        apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
        model = own_dmp(model, choices)
        train(model, optimizer := combined(model), clicks(), scheduler=schedule(optimizer))
        assert_same_weights(model, plain.train(clicks(), 2))


@case
def tables_without_a_group_follow_any_schedule_or_raise():
    """Only rank 0 has a fused table, and the replicated ones start from other rates."""
    rates, schedulers = [0.1, 0.1, 0.2, 0.1, 0.3, 0.05], torch.optim.lr_scheduler

    def groups(model):
        return [{"params": [p], "lr": lr} for p, lr in zip(table_parameters(model), rates, strict=True)]

    def start():
        model = Model(True)
        plain = Plain(model, optimizers=lambda m: [dense_optimizer(m), torch.optim.SGD(groups(m))])
        for group in groups(model):
            apply_optimizer_in_backward(torchrec.optim.SGD, group["params"], {"lr": group["lr"]})
        return own_dmp(model, [plans.table_wise(0), *[plans.data_parallel()] * 5]), plain

    for schedule in (
        lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 4, eta_min=0.02),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.5, total_steps=9, cycle_momentum=False),
    ):
        model, plain = start()
        plain.schedulers = [schedule(plain.optimizers[1])]
        train(model, dense_optimizer(model), clicks(), scheduler=schedule(model.fused_optimizer))
        assert_same_weights(model, plain.train(clicks(), 2))

    model, _ = start()
    for group in model.fused_optimizer.param_groups:
        group["lr"] = 0.01
    with pytest.raises((NotImplementedError, trainpipe.RankError), match='no group for "tags"'):
        train(model, dense_optimizer(model), clicks())


@case
def torchs_default_eps_and_torchrecs_row_wise_adagrad():
    model = Model(True)
    plain = Plain(
        model, optimizers=lambda m: [dense_optimizer(m), RowWiseAdagrad(table_parameters(m), lr=LR)]
    )
    apply_optimizer_in_backward(RowWiseAdagrad, table_parameters(model), {"lr": LR})
    model = own_dmp(model, [*generators()[:2], generators()[3]])
    train(model, dense_optimizer(model), clicks())
    assert_same_weights(model, plain.train(clicks(), 2))


@case
def dense_kernels_under_the_dense_optimizer(folder):
    def start():
        model = own_dmp(Model(True), generators("dense"))
        return model, torch.optim.Adam(model.parameters(), 0.01, eps=EPS)

    plain = Plain(
        Model(True), optimizers=lambda m: [torch.optim.Adam(m.parameters(), 0.01, eps=EPS)], clip_norm=0.2
    )
    checkpoint.save(train(*start(), clicks(), clip_norm=0.2), folder)
    checkpoint.load(pipeline := TrainPipelineSparseDist(*start(), "cpu", grad_accum=2, clip_norm=0.2), folder)
    list(pipeline.run(clicks()[rank()]))
    assert_same_weights(pipeline.model, plain.train(clicks(), 2).train(clicks(), 2))


@case
def momentum_moves_a_shard_that_got_no_ids():
    def momentum(model):
        return torch.optim.SGD(model.parameters(), LR, 0.9)

    data, plain = clicks(), Plain(Model(True), optimizers=lambda m: [momentum(m)])
    for batch in (batch for own in data for batch in own[2:]):
        batch.ids.values().zero_()
    model = own_dmp(Model(True), generators("dense")[1:2])
    train(model, momentum(model), data)
    assert_same_weights(model, plain.train(data, 2))


@case
def settings_on_the_sharder_and_none_at_all():
    sharder = EmbeddingBagCollectionSharder(
        {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": LR, "eps": EPS}
    )
    model = own_dmp(Model(True), generators()[:3], sharders=[sharder, plans.EmbeddingCollectionSharder()])

    def optimizers(m):
        bags = torch.optim.Adagrad([*m.bags.parameters(), *m.weighted.parameters()], LR, eps=EPS)
        return [dense_optimizer(m), bags, torch.optim.SGD(m.sequences.parameters(), 0.01)]

    with pytest.warns(UserWarning, match=r"the tables \['history'\] train by the default"):
        train(model, torch.optim.SGD(model.parameters(), 0.05, 0.9), clicks())
    assert_same_weights(model, Plain(Model(True), optimizers=optimizers).train(clicks(), 2))


@case
def a_warmup_wrapper_resumes(folder):
    def start():
        model = Model(True)
        apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
        model = own_dmp(model, generators()[:1])
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=20, value=0.1)]
        return TrainPipelineSparseDist(model, WarmupOptimizer(combined(model), stages, lr=0.1), "cpu")

    plain, unbroken, resumed = Plain(Model(True)), start(), start()
    for optimizer in plain.optimizers:
        optimizer.param_groups[0]["lr"] = 0.1
    plain.schedulers = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda n: 0.1 + 0.9 * n / 20) for o in plain.optimizers
    ]
    list(unbroken.run(clicks()[rank()]))
    checkpoint.save(unbroken, folder)
    checkpoint.load(resumed, folder)
    list(resumed.run(clicks()[rank()]))
    assert_same_weights(resumed.model, plain.train(clicks()).train(clicks()))


@case
def unsharded_under_ddp_or_nothing():
    for wrap in (DistributedDataParallel, lambda model: model):
        model, plain = Model(True, seed=rank()), Plain(Model(True))
        apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
        train(wrap(model), dense_optimizer(model), clicks())
        assert_same_weights(model, plain.train(clicks(), 2))


@case
def usable_outside_the_pipeline():
    """torchrec's own forward sees the trained rows, and its own backward still sums over the ranks."""
    data = [[own[0]] * 3 for own in make_data([1] * world(), torchrec=True)]
    for choices in (generators()[:1], generators()[2:3]):
        model = own_dmp(Model(True), choices)
        train(model, dense_optimizer(model), data, 1)
        unsharded = Model(True)
        unsharded.load_state_dict(checkpoint.gather(model))
        with torch.no_grad():
            torch.testing.assert_close(model(data[rank()][0])[1], unsharded(data[rank()][0])[1])
        for _ in range(3):
            model.zero_grad()
            model(data[rank()][0])[0].backward()
            gradients = [None] * world()
            dist.all_gather_object(gradients, model.module.head.weight.grad)
            assert torch.equal(gradients[0], gradients[-1])


@case
def tables_that_were_frozen_before_sharding():
    model = Model(True)
    model.sequences.requires_grad_(False)
    model.bags.embedding_bags["item"].requires_grad_(False)
    plain = Plain(model)
    apply = [table for table in table_parameters(model) if table.requires_grad]
    apply_optimizer_in_backward(torch.optim.Adagrad, apply, {"lr": LR, "eps": EPS})
    model = own_dmp(model, generators()[:2])
    train(model, dense_optimizer(model), clicks())
    assert_same_weights(model, plain.train(clicks(), 2))


@case
def torchrecs_own_state_dicts_resume_an_adam_that_it_dropped():
    def start():
        model = Model(True)
        apply_optimizer_in_backward(torch.optim.Adam, table_parameters(model), {"lr": 0.01, "eps": EPS})
        model = own_dmp(model, [generators("dense")[1], generators()[3]])
        optimizer = torch.optim.SGD(model.module.head.parameters(), 0.05)
        model.module.hidden.requires_grad_(False)
        return model, TrainPipelineSparseDist(model, optimizer, "cpu")

    (first, unbroken), (second, resumed) = start(), start()
    list(unbroken.run(clicks()[rank()]))
    second.load_state_dict(first.state_dict())
    second.fused_optimizer.load_state_dict(first.fused_optimizer.state_dict())
    for pipeline in (unbroken, resumed):
        list(pipeline.run(clicks()[rank()]))
    torch.testing.assert_close(checkpoint.gather(second), checkpoint.gather(first), atol=0, rtol=0)


def collection(names="ab", dim=8, weighted=False, **more):
    configs = [torchrec.EmbeddingBagConfig(20, dim, name, feature_names=[name], **more) for name in names]
    return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)


class Sums(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(16, 1)

    def forward(self, features):
        return self.head(self.tables(features).values()).square().mean(), None


def jagged(seed, **more):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, (6,), generator=generator)
    return torchrec.KeyedJaggedTensor(
        ["a", "b"], torch.randint(20, (int(lengths.sum()),), generator=generator), lengths=lengths, **more
    )


def four_batches(**more):
    return [[jagged(10 * r + n, **more) for n in range(4)] for r in range(world())]


def exact(model, data, plan="row_wise"):
    plain = Plain(model, loss_weight=lambda features: features.stride()).train(data, 2)
    pipeline = build(model, plan=plan, grad_accum=2)
    list(pipeline.run(data[rank()]))
    assert_same_weights(pipeline.model, plain)


def refused(model, message):
    with pytest.raises(NotImplementedError, match=message):
        TrainPipelineSparseDist(model, None, "cpu")


def processed():
    torch.manual_seed(0)
    return Sums(
        FeatureProcessedEmbeddingBagCollection(
            collection(weighted=True), PositionWeightedModuleCollection({"a": 3, "b": 3})
        )
    )


@case
def feature_processors():
    exact(processed(), four_batches())


@case
def feature_processors_that_torchrec_sharded():
    for generator in generators():
        model, data = processed(), four_batches()
        apply_optimizer_in_backward(torch.optim.Adagrad, table_parameters(model), {"lr": LR, "eps": EPS})
        plain = Plain(processed(), loss_weight=lambda features: features.stride()).train(data, 2)
        weights = copy.deepcopy(model.state_dict())
        plan = plans.construct_module_sharding_plan(
            model.tables, dict.fromkeys("ab", generator), device_type="cpu"
        )
        model = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}))
        checkpoint.scatter(model, weights)
        train(model, dense_optimizer(model), data)
        torch.testing.assert_close(checkpoint.gather(model), plain.model.state_dict())
        torch.testing.assert_close(model(data[0][0])[1], plain.predict(data[0][0]))


@case
def variable_batches():
    varying = {
        "stride_per_key_per_rank": [[2], [4]],
        "inverse_indices": (["b", "a"], torch.tensor([[3, 0, 0, 1, 2], [0, 1, 1, 0, 1]])),
    }
    torch.manual_seed(0)
    exact(Sums(collection()), four_batches(**varying))


@case
def managed_collision():
    tables = collection()
    remappers = {
        name: MCHManagedCollisionModule(20, torch.device("cpu"), DistanceLFU_EvictionPolicy(), 2)
        for name in "ab"
    }
    colliding = Sums(
        ManagedCollisionEmbeddingBagCollection(
            tables, ManagedCollisionCollection(remappers, tables.embedding_bag_configs())
        )
    )
    rows = {name: plans.row_wise(compute_kernel="fused") for name in "ab"}
    plan = plans.construct_module_sharding_plan(colliding.tables, rows, device_type="cpu")
    if world() > 1:
        refused(colliding, "managed collision")
    refused(DistributedModelParallel(colliding, plan=ShardingPlan({"tables": plan})), "managed collision")


@case
def a_fused_collection():
    tables = collection()
    refused(
        Sums(FusedEmbeddingBagCollection(tables.embedding_bag_configs(), torch.optim.SGD, {"lr": LR})),
        "inside backward",
    )


@case
def widths_that_fit_no_fused_kernel():
    odd = Sums(trainpipe.EmbeddingBags([trainpipe.Table("a", 20, 15), trainpipe.Table("b", 20, 1)]))
    odd.load_state_dict(checkpoint.gather(odd))
    exact(odd, four_batches(), {})


@case
def a_table_tied_to_a_layer():
    tied = Sums(collection())
    tied.decoder = nn.Linear(8, 20)
    tied.decoder.weight = tied.tables.embedding_bags["a"].weight
    refusal = pytest.raises(NotImplementedError, match='table "a" shares its weights')
    with refusal if world() > 1 else nullcontext():
        build(tied, plan="row_wise")


@case
def a_first_accumulator_value():
    def optimizers(model):
        return [dense_optimizer(model), torch.optim.Adagrad(model.tables.parameters(), **settings)]

    torch.manual_seed(0)
    model, data, settings = Sums(collection()), four_batches(), {"initial_accumulator_value": 0.1}
    plain = Plain(model, optimizers=optimizers, loss_weight=lambda features: features.stride()).train(data, 2)
    apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), settings)
    train(trainpipe.shard(model, "cpu", plan="row_wise"), dense_optimizer(model), data)
    assert_same_weights(model, plain)


@case
def weight_decay_on_a_replica():
    model = Sums(collection())
    apply_optimizer_in_backward(RowWiseAdagrad, model.tables.parameters(), {"weight_decay": 0.1})
    refused(own_dmp(model, generators()[3:], ["tables"]), "weight_decay")


@case
def float16_tables():
    """Sharded by torchrec, they train as through `shard`, which other tests hold to the plain loop."""

    def half():
        torch.manual_seed(0)
        model = Sums(collection(data_type=torchrec.DataType.FP16))
        apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": LR, "eps": EPS})
        return model

    ours, theirs = (
        trainpipe.shard(half(), "cpu", plan="row_wise"),
        own_dmp(half(), generators()[1:2], ["tables"]),
    )
    for model in (ours, theirs):
        train(model, dense_optimizer(model), four_batches())
    torch.testing.assert_close(checkpoint.gather(theirs), checkpoint.gather(ours), atol=0, rtol=0)
    assert not torch.equal(
        checkpoint.gather(ours)["tables.embedding_bags.a.weight"], table_parameters(half())[0]
    )


@case
def momentum_and_decay_on_a_fused_kernel():
    for settings in ({"momentum": 0.9}, {"weight_decay": 0.1}):
        model = Sums(collection())
        apply_optimizer_in_backward(torch.optim.SGD, model.tables.parameters(), {"lr": LR, **settings})
        refused(own_dmp(model, generators()[:1], ["tables"]), next(iter(settings)))


@case
def uvm_caching_and_2d_sharding():
    model = own_dmp(Sums(collection()), generators()[:1], ["tables"])
    model.module.tables.module_sharding_plan[
        "a"
    ].compute_kernel = "fused_uvm_caching"  # building one takes a GPU
    refused(model, "UVM caching")
    model.module.tables._env = copy.copy(model.module.tables._env)
    model.module.tables._env.__class__ = ShardingEnv2D
    refused(model, "2D sharding")


@case
def row_wise_adagrad_on_split_rows():
    if world() > 1:
        model = own_dmp(Sums(collection()), generators("dense")[2:3], ["tables"])
        with pytest.raises(NotImplementedError, match="needs whole rows"):
            TrainPipelineSparseDist(model, RowWiseAdagrad(model.module.tables.parameters()), "cpu")


@case
def clipping_each_shard_by_its_own_norm():
    model = own_dmp(Sums(collection()), generators("dense")[1:2], ["tables"])
    inner = KeyedOptimizerWrapper(dict(model.named_parameters()), torch.optim.SGD)
    optimizer = GradientClippingOptimizer(inner, GradientClipping.NORM, 0.1)
    with pytest.raises(NotImplementedError, match="use clip_norm") if world() > 1 else nullcontext():
        TrainPipelineSparseDist(model, optimizer, "cpu")


@case
def torchrecs_dlrm_and_batch():
    torch.manual_seed(0)
    model = DLRMTrain(DLRM(collection(), 3, [8], [4, 1]))
    data = [
        [Batch(torch.randn(3, 3), jagged(10 * r + n), torch.tensor([0, 1, 1])) for n in range(4)]
        for r in range(world())
    ]
    plain = Plain(model, loss_weight=lambda batch: 3).train(data, 2)
    pipeline = build(model, grad_accum=2)
    _, logits, _ = list(pipeline.run(data[rank()]))[-1]
    assert (logits.shape, pipeline.last_step.rows) == ((3,), 3)
    assert "overlapped (4 calls)" in pipeline.explain()
    assert_same_weights(pipeline.model, plain)


def run(function, folder):
    function(*[folder][: len(inspect.signature(function).parameters)])


@pytest.mark.parametrize("function", CASES)
def test_one_rank(tmp_path, function):
    with mock_pg():
        run(function, tmp_path)


@pytest.mark.parametrize("function", CASES)
def test_two_ranks(on_ranks, tmp_path, function):
    on_ranks(2, run, function, tmp_path)


def test_the_private_names_that_we_read_are_still_there():
    with mock_pg():
        model = own_dmp(Model(True), generators()[:1]).module
    for module in (model.bags, model.sequences):
        assert module._env.process_group is not None
        assert all(config.name == name for name, config in module._table_name_to_config.items())
    assert (model.bags._is_weighted, model.weighted._is_weighted, model.sequences._need_indices) == (
        False,
        True,
        False,
    )
    for sharding in (*model.bags._embedding_shardings, *model.sequences._sharding_type_to_sharding.values()):
        assert hasattr(sharding._grouped_embedding_configs_per_rank[0][0].embedding_tables[0], "fused_params")
    assert (model.weighted._embedding_names, jagged(0)._weights, jagged(0)._jt_dict) == (
        ["query"],
        None,
        None,
    )
    inner = dense_optimizer(model)
    assert KeyedOptimizerWrapper({}, lambda _: inner)._optimizer is inner
    assert model.bags.sharding_type_to_sharding_infos["table_wise"][0].param.shape == (23, 24)


@dataclass
class Example(DataclassBatch):
    features: torch.Tensor
    labels: torch.Tensor


def test_outputs_change_once_a_window():
    class Logistic(nn.Linear):
        def forward(self, batch):
            logits = super().forward(batch.features)
            return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels), logits

    model, example = Logistic(10, 1), Example(torch.rand(1, 10), torch.ones(1, 1))
    with mock_pg():
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
        pipeline = TrainPipelineSparseDist(
            DistributedModelParallel(model), optimizer, torch.device("cpu"), grad_accum=2
        )
        outputs = list(pipeline.run([example] * 8))
    assert [torch.equal(*pair) for pair in itertools.pairwise(outputs)] == [True, False] * 3 + [True]
