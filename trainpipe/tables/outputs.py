"""The values that table modules return, built from looked-up tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from batches import Jagged
from trainpipe.tables.modules import Pooled, Table, outputs_of


class _Ready:
    """A sharded module returns an awaitable, which some models wait for."""

    def wait(self) -> Any:
        return self


class _ReadyDict(_Ready, dict):
    """The output of torchrec's sequence collection."""


@functools.cache
def _ready_keyed_tensor() -> type:
    from torchrec import KeyedTensor

    return type(KeyedTensor)("KeyedTensor", (_Ready, KeyedTensor), {"__reduce__": _as_plain_keyed_tensor})


def _as_plain_keyed_tensor(keyed: Any) -> Any:
    return type(keyed).__bases__[1], (keyed.keys(), keyed.length_per_key(), keyed.values())


def pooled(tables: Sequence[Table], torchrec: bool) -> Callable[[Tensor], Any]:
    outputs = outputs_of(tables)
    names, dims = [output.name for output in outputs], [output.table.dim for output in outputs]
    # type.__call__ passes over KeyedTensor's metaclass, which only looks for an FX trace, and warns about it.
    return functools.partial(type.__call__, _ready_keyed_tensor() if torchrec else Pooled, names, dims)


def sequences(tables: Sequence[Table], torchrec: bool, with_ids: bool = False) -> Callable[..., Any]:
    """The result takes each output's vectors, each one's bag lengths, and a function that gives the ids."""
    names = [output.name for output in outputs_of(tables)]

    def ours(vectors: Sequence[Tensor], lengths: Sequence[Tensor], _: object) -> Any:
        return {name: Jagged([name], vectors[n], lengths[n]) for n, name in enumerate(names)}

    def theirs(vectors: Sequence[Tensor], lengths: Sequence[Tensor], ids: Callable[[], list[Tensor]]) -> Any:
        from torchrec import JaggedTensor

        weights = ids() if with_ids else [None] * len(names)
        return _ReadyDict(
            {name: JaggedTensor(vectors[n], weights[n], lengths[n]) for n, name in enumerate(names)}
        )

    return theirs if torchrec else ours
