"""A list of dense optimizers, and torch's own optimizers on the shards of a table."""

import functools

import pytest
import torch

import trainpipe
from tests.oracle import Plain, world
from tests.trainpipe.tables.kinds.nets import assert_same, train
from tests.trainpipe.tables.test_direct_use import SUMS, Net, make_data, rows_of
from trainpipe import checkpoint
from trainpipe.tables.shard import placement


def start(optimizers, plan=None, table_optimizer=None, **options):
    model = trainpipe.shard(Net(SUMS["L2"]), "cpu", table_optimizer, plan, embeddings=True)
    return trainpipe.TrainPipelineSparseDist(model, optimizers(model), "cpu", loss_weight=rows_of, **options)


def muon_and_adamw(model):
    others = [parameter for parameter in model.parameters() if parameter is not model.head.weight]
    return [torch.optim.Muon([model.head.weight], 0.01), torch.optim.AdamW(others, 0.01, eps=1e-3)]


def a_list_resumes(folder):
    data = make_data([8, 6][: world()])
    plain = Plain(Net(SUMS["L2"]), optimizers=muon_and_adamw, clip_norm=0.5, loss_weight=rows_of).train(
        data, 2
    )
    first, second = (start(muon_and_adamw, grad_accum=2, clip_norm=0.5) for _ in range(2))
    assert [type(each).__name__ for each in first.optimizer] == ["Muon", "AdamW"]
    checkpoint.save(train(first, [own[:4] for own in data]), folder)
    checkpoint.load(second, folder, position=False)
    for pipeline in (first, second):
        train(pipeline, [own[4:] for own in data])
    assert_same(second.model, checkpoint.gather(first.model), 0)
    assert_same(second.model, plain, 5e-4)  # Muon orthogonalises in bfloat16.


def test_a_list_of_optimizers_steps_and_resumes(on_ranks, tmp_path):
    a_list_resumes(tmp_path / "one")
    on_ranks(2, a_list_resumes, tmp_path / "two")


def test_the_first_of_a_list_carries_the_state_of_the_tables():
    def one_each(model):
        return [torch.optim.SGD([parameter], 0.1, momentum=0.9) for parameter in model.head.parameters()]

    data = make_data([3])
    first, second = (start(one_each, table_optimizer="adam") for _ in range(2))
    train(first, data)
    second.model.load_state_dict(first.model.state_dict())
    for saved, loaded in zip(first.optimizer, second.optimizer, strict=True):
        loaded.load_state_dict(
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, saved.state_dict())
        )
    assert_same(train(second, data).model, train(first, data).model.state_dict(), 0)


def test_two_optimizers_may_not_share_a_parameter():
    with pytest.raises(ValueError, match="optimizers 0 and 1 of the list both hold"):
        start(lambda model: [torch.optim.SGD(model.parameters()), torch.optim.Adam(model.head.parameters())])


KINDS = [
    functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3, amsgrad=True, foreach=True),
    functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    functools.partial(torch.optim.Adagrad, eps=1e-3, weight_decay=0.1, lr_decay=0.1),
    functools.partial(torch.optim.RMSprop, eps=1e-3, centered=True, momentum=0.5),
    functools.partial(torch.optim.RAdam, lr=0.01),
    functools.partial(torch.optim.Adamax, eps=1e-3),
    torch.optim.Adadelta,
    # These two go through the table's `weight`, and the second needs whole rows and columns.
    functools.partial(torch.optim.NAdam, eps=1e-3),
    torch.optim.Adafactor,
]


def every_kind():
    data = make_data([4, 3])
    for number, kind in enumerate(KINDS):

        def optimizers(model, kind=kind):
            return [kind(model.parameters())]

        plain = Plain(Net(SUMS["L2"]), optimizers=optimizers, loss_weight=rows_of).train(data)
        pipeline = train(start(optimizers, ["table_wise", "row_wise", "column_wise"][number % 3]), data)
        assert_same(pipeline.model, plain)
        (optimizer,) = pipeline.optimizer
        assert optimizer.state.keys() <= set(pipeline.model.parameters())
        trained = [each for each in pipeline.model.parameters() if each.requires_grad]
        assert {int(optimizer.state[each].get("step", 4)) for each in trained} == {4}


def test_torchs_optimizers_step_sharded_tables(on_ranks):
    on_ranks(2, every_kind)


def small_tables():
    def adam(model):
        return [torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)]

    data = make_data([4, 3])
    pipeline = train(start(adam), data)
    assert_same(pipeline.model, Plain(Net(SUMS["L2"]), optimizers=adam, loss_weight=rows_of).train(data))
    assert pipeline.explain().count("trained like a dense layer") == 3
    larger = torch.nn.Sequential(torch.nn.Embedding(8192, 16), torch.nn.Embedding(8193, 16))
    places = placement(trainpipe.shard(larger, "cpu", embeddings=True))
    assert places == {"0": "replicated on every rank", "1": "row-wise on ranks 0, 1"}


def test_a_small_embedding_with_no_table_optimizer_is_replicated(on_ranks):
    on_ranks(2, small_tables)
