"""The plain, unsharded, single-process loop that every test is compared with, and a model to run in it."""

import copy
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

import trainpipe
from batches import DataclassBatch, Jagged
from trainpipe import Table

# "item" is read by two features, and the feature "user" by two tables.
BAGS = [
    Table("user", 23, 24, ["user"]),
    Table("item", 31, 24, ["item", "seen"]),
    Table("tags", 2, 8, ["tags"], pooling="mean"),
    Table("bias", 23, 8, ["user"]),
]
WEIGHTED = [Table("query", 19, 24, ["query"])]
SEQUENCES = [Table("history", 29, 24, ["history", "next"])]
ROWS = {feature: table.rows for table in BAGS + WEIGHTED + SEQUENCES for feature in table.features}
KINDS = ["sgd", "adagrad", "rowwise_adagrad"]
LR = 0.1
# With the default of 1e-10, Adagrad turns a gradient that cancels to rounding error into a full step.
EPS = 1e-3


@dataclass
class Clicks(DataclassBatch):
    dense: torch.Tensor
    ids: object
    label: torch.Tensor


def make_batch(seed, rows=6, torchrec=False, longest=3):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (len(ROWS), rows), generator=generator)
    counts = lengths.sum(1).tolist()
    values = torch.cat(
        [torch.randint(n, (c,), generator=generator) for n, c in zip(ROWS.values(), counts, strict=True)]
    )
    ids = Jagged(list(ROWS), values, lengths.view(-1), torch.rand(len(values), generator=generator))
    dense = torch.randn(rows, 3, generator=generator)
    label = torch.randint(2, (rows,), generator=generator).float()
    return Clicks(dense, ids.to_torchrec() if torchrec else ids, label)


def make_data(counts, seed=0, torchrec=False):
    """For each rank, `counts[rank]` batches of unequal sizes."""
    return [
        [make_batch(1000 * seed + 100 * rank + n, 3 + (rank + 2 * n) % 5, torchrec) for n in range(count)]
        for rank, count in enumerate(counts)
    ]


def torchrec_modules(rows=None):
    import torchrec

    def config(kind, table, **more):
        return kind(rows or table.rows, table.dim, table.name, feature_names=list(table.features), **more)

    def bags(tables, weighted):
        configs = [
            config(torchrec.EmbeddingBagConfig, t, pooling=torchrec.PoolingType[t.pooling.upper()])
            for t in tables
        ]
        return torchrec.EmbeddingBagCollection(configs, is_weighted=weighted)

    sequences = torchrec.EmbeddingCollection([config(torchrec.EmbeddingConfig, t) for t in SEQUENCES])
    return bags(BAGS, False), bags(WEIGHTED, True), sequences


class Model(nn.Module):
    """Sum and mean pooling, weighted ids, sequences, shared tables and shared features."""

    def __init__(self, torchrec=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        if torchrec:
            self.bags, self.weighted, self.sequences = torchrec_modules()
        else:
            self.bags = trainpipe.EmbeddingBags(BAGS)
            self.weighted = trainpipe.EmbeddingBags(WEIGHTED, weighted=True)
            self.sequences = trainpipe.Embeddings(SEQUENCES)
        self.hidden = nn.Linear(3 + 88 + 24 + 48, 8)
        self.head = nn.Linear(8, 1)

    def embed(self, batch):
        sequences = self.sequences(batch.ids)
        summed = [sum_bags(sequences[name]) for name in ("history", "next")]
        return torch.cat([self.bags(batch.ids).values(), self.weighted(batch.ids).values(), *summed], 1)

    def logits(self, batch):
        return self.head(self.hidden(torch.cat([batch.dense, self.embed(batch)], 1)).tanh())[:, 0]

    def forward(self, batch):
        logits = self.logits(batch)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.label), logits


def sum_bags(jagged):
    values, lengths = jagged.values().sin(), jagged.lengths()
    bag = torch.repeat_interleave(lengths, output_size=len(values))
    return values.new_zeros(len(lengths), values.shape[1]).index_add(0, bag, values)


def is_table(name):
    return "embedding_bags." in name or "embeddings." in name


def table_parameters(model):
    return [parameter for name, parameter in model.named_parameters() if is_table(name)]


def dense_optimizer(model):
    dense = [parameter for name, parameter in model.named_parameters() if not is_table(name)]
    return torch.optim.SGD(dense, lr=0.05, momentum=0.9)


def plain_table_optimizer(parameters, kind):
    if kind == "sgd":
        return torch.optim.SGD(parameters, lr=LR)
    return (torch.optim.Adagrad if kind == "adagrad" else trainpipe.RowWiseAdagrad)(
        parameters, lr=LR, eps=EPS
    )


def windows(data, k):
    """The global batches: for each window, the batches of all ranks."""
    return [[b for own in data for b in own[start : start + k]] for start in range(0, max(map(len, data)), k)]


class Plain:
    def __init__(self, model, kind="adagrad", optimizers=None, clip_norm=None, loss_weight=None):
        self.model = copy.deepcopy(model)
        self.optimizers = (
            optimizers(self.model)
            if optimizers
            else [dense_optimizer(self.model), plain_table_optimizer(table_parameters(self.model), kind)]
        )
        self.clip_norm, self.weigh = clip_norm, loss_weight or (lambda batch: batch.batch_size)
        self.schedulers, self.norms = [], []

    def step(self, batches):
        weights = [float(self.weigh(batch)) for batch in batches]
        if not sum(weights):
            return
        self.model.zero_grad()
        for batch, weight in zip(batches, weights, strict=True):
            if weight:
                (self.model(copy.deepcopy(batch))[0].sum() * (weight / sum(weights))).backward()
        if self.clip_norm:
            self.norms.append(float(nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)))
        for stepper in self.optimizers + self.schedulers:
            stepper.step()

    def train(self, data, k=1):
        for window in windows(data, k):
            self.step(window)
        return self

    def predict(self, batch):
        with torch.no_grad():
            return self.model(copy.deepcopy(batch))[1]


def build(model, kind="adagrad", plan=None, device="cpu", **options):
    """A pipeline that should train `model` as `Plain(model, kind)` does."""
    model = trainpipe.shard(
        model, getattr(device, "device", device), trainpipe.TableOptimizer(kind, LR, EPS), plan
    )
    return trainpipe.TrainPipelineSparseDist(model, dense_optimizer(model), device, **options)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def assert_same_weights(model, plain, tolerance=1e-5, label=""):
    """Each rank checks what it holds, straight from the state dict."""
    expected = {
        name.removeprefix("module."): t for name, t in getattr(plain, "model", plain).state_dict().items()
    }
    found = {
        name.replace("_dmp_wrapped_module.", "").replace("module.", ""): t
        for name, t in model.state_dict().items()
    }
    assert found.keys() == expected.keys()
    for name, value in found.items():
        shards = value.local_shards() if hasattr(value, "local_shards") else None
        for tensor, offsets in (
            [(value, ())] if shards is None else [(s.tensor, s.metadata.shard_offsets) for s in shards]
        ):
            block = expected[name][
                tuple(slice(at, at + n) for at, n in zip(offsets, tensor.shape, strict=False))
            ]
            torch.testing.assert_close(
                tensor.cpu(),
                block.cpu(),
                rtol=0,
                atol=tolerance,
                msg=lambda text, name=name: f"{label} {name}: {text}",
            )


def check(model, data, k=1, kind="adagrad", plan=None, **options):
    """Train through the pipeline and through the plain loop, and compare."""
    plain = Plain(
        model, kind, clip_norm=options.get("clip_norm"), loss_weight=options.get("loss_weight")
    ).train(data, k)
    with build(model, kind, plan, grad_accum=k, **options) as pipeline:
        outputs = list(pipeline.run(data[rank()]))
    assert len(outputs) == max(map(len, data))
    assert_same_weights(pipeline.model, plain, label=f"K={k} {kind} {plan}")
    return pipeline
