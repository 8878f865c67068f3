"""DataclassBatch, Jagged, and the operations on pytrees."""

import collections
import dataclasses
import pickle
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.datasets.utils import Batch

from batches import DataclassBatch, Jagged, from_fields
from batches.containers import tree

Point = collections.namedtuple("Point", "x y")


@dataclass(frozen=True, slots=True)
class Inner(DataclassBatch):
    x: torch.Tensor
    doubled: torch.Tensor = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "doubled", 2 * self.x)


@dataclass
class Outer(DataclassBatch):
    dense: torch.Tensor
    keyed: KeyedJaggedTensor
    jagged: JaggedTensor
    inner: Inner
    pytrees: dict
    nothing: None = None
    name: str = "plain"


def outer():
    keyed = Jagged.from_lists({"a": [[1], [], [2, 3]], "b": [[], [4], []]}).to_torchrec()
    keyed.to_dict()  # fills caches, which must not keep tensors on the old device
    jagged = JaggedTensor(torch.arange(3), offsets=torch.tensor([0, 1, 3]))
    pytrees = {
        "list": [torch.ones(1), 5],
        "point": Point(torch.ones(2), None),
        "ordered": collections.OrderedDict(t=torch.ones(1)),
    }
    return Outer(torch.zeros(7, 2), keyed, jagged, Inner(torch.ones(4)), pytrees)


def test_to_reaches_every_tensor_and_keeps_every_type():
    batch = outer()
    moved = batch.to("meta", non_blocking=True)
    assert [t.is_meta for t in tree.tensors(moved)] == [True] * len(list(tree.tensors(batch)))
    assert all(tensor.is_cpu for tensor in tree.tensors(batch))
    assert moved.inner.doubled.is_meta
    assert (moved.name, moved.nothing, moved.pytrees["list"][1], moved.keyed.keys()) == (
        "plain",
        None,
        5,
        ["a", "b"],
    )
    assert [type(moved.pytrees[name]) for name in moved.pytrees] == [list, Point, collections.OrderedDict]
    assert list(moved.as_dict()) == [each.name for each in dataclasses.fields(Outer)]


def test_pin_and_record_reach_every_tensor():
    batch, count = outer(), len(list(tree.tensors(outer())))
    with mock.patch.object(torch.Tensor, "pin_memory", return_value=torch.ones(1).long()) as pin:
        assert type(batch.pin_memory()) is Outer
    with mock.patch.object(torch.Tensor, "record_stream", create=True) as record:
        batch.record_stream("unused on a CPU")
        batch.to("meta").record_stream("stream")
    assert (pin.call_count, record.call_args_list) == (count, [mock.call("stream")] * count)


@pytest.mark.parametrize("options", [{}, {"slots": True}, {"frozen": True}])
def test_a_field_may_be_named_batch_size(options):
    @dataclass(**options)
    class Sized(DataclassBatch):
        batch_size: int
        x: torch.Tensor

    assert Sized(9, torch.ones(2)).to("cpu").batch_size == 9


def test_rows():
    assert (outer().batch_size, Inner(torch.ones(4)).batch_size) == (3, 4)
    assert tree.count_rows(Batch(torch.ones(9, 1), outer().keyed, torch.ones(9))) == 3
    assert tree.count_rows((torch.tensor(1.0), {"x": torch.ones(5)})) == 5
    assert tree.count_rows(["no tensor"]) is None


def test_repr_gives_shapes_not_values():
    assert repr(Inner(torch.ones(4))) == "Inner(x=float32[4], doubled=float32[4])"
    assert "keyed=KeyedJaggedTensor(keys=['a', 'b'], rows=3, values=int64[4])" in repr(outer())


def test_batches_cross_dataloader_workers():
    made = from_fields("Made", {"x": torch.Tensor, "ids": Jagged})
    batches = [outer(), made(torch.ones(2), Jagged.from_lists({"a": [[1], [2]]})), made(x=torch.ones(3))]
    arrived = list(DataLoader(batches, None, num_workers=1))
    assert list(map(type, arrived)) == [Outer, made, made]
    assert list(map(repr, arrived)) == list(map(repr, batches))


def test_a_made_class_unpickles_where_it_was_never_made():
    data = pickle.dumps(from_fields("Made", {"x": torch.Tensor})(torch.ones(2)))
    with mock.patch("batches.containers.dataclass._classes_by_token", {}):
        assert repr(pickle.loads(data)) == "Made(x=float32[2])"


@given(
    st.integers(0, 4).flatmap(
        lambda rows: st.lists(
            st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=rows, max_size=rows),
            min_size=1,
            max_size=3,
        )
    )
)
@settings(max_examples=60)
def test_jagged_agrees_with_torchrec(columns):
    ours = Jagged.from_lists({f"k{n}": column for n, column in enumerate(columns)})
    theirs = ours.to_torchrec()
    assert (ours.stride(), ours.offsets().tolist()) == (theirs.stride(), theirs.offsets().tolist())
    for key, column in zip(ours.keys(), columns, strict=True):
        assert ours[key].values().tolist() == theirs[key].values().tolist()
        assert ours[key].to_padded_dense(2, -1).tolist() == [[*bag, -1, -1][:2] for bag in column]


def test_jagged_refuses_ragged_columns():
    with pytest.raises(ValueError, match="same number of rows"):
        Jagged.from_lists({"a": [[1]], "b": []})


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("make", "parts"),
    [
        (torch.Tensor.to_sparse, 2),
        (torch.Tensor.to_sparse_csr, 3),
        (torch.Tensor.to_sparse_csc, 3),
        (lambda dense: torch.nested.nested_tensor(list(dense), layout=torch.jagged), 2),
        (lambda dense: torch.nested.nested_tensor(list(dense)), 1),
    ],
)
def test_a_sparse_or_nested_tensor_is_recorded_by_its_dense_parts(make, parts):
    recorded, tensor = [], make(torch.eye(3))
    with mock.patch.multiple(torch.Tensor, is_cpu=False, record_stream=lambda part, _: recorded.append(part)):
        tree.record_stream({"features": tensor}, None)
    assert [(part.layout, part.is_nested) for part in recorded] == [(torch.strided, False)] * parts
