"""A simulated GPU: the real engine runs on the CPU, and its use of streams is checked."""

from __future__ import annotations

import gc
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from batches import tree
from trainpipe.streams import SideStreams, Streams
from trainpipe.testing.races import Checker

T = TypeVar("T")
# The host must wait for these: it needs a value, or a shape that depends on one.
_SYNCHRONIZING = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "unique_consecutive",
    "bincount",
}


class StreamRace(AssertionError):
    """On a real GPU, this run could have read or overwritten the wrong data."""


class SimulatedDevice(SideStreams):
    """Pass it to a pipeline as its device, inside `with`. Leaving the block raises StreamRace for a fault.

    A tensor is on the device if the pipeline copied it there, or if it was computed from one that is.
    `host_waits` lists the operations at which the host would have waited for the device.
    """

    def __init__(self) -> None:
        self.checker = Checker()
        super().__init__(torch.device("cpu"), self.checker)
        self.on_host = False
        self.host_waits: list[str] = []
        self._mode = _Observer(self)

    def __enter__(self) -> Self:
        self._mode.__enter__()
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self._mode.__exit__(kind, *error)
        gc.collect()
        if kind is None and self.checker.faults:
            raise StreamRace("\n".join(list(dict.fromkeys(self.checker.faults))[:10]))

    def place(self, nest: T) -> T:
        """The nest on the device, copied by the current stream."""
        return self._copy(nest)

    def enter_thread(self) -> AbstractContextManager[Any]:
        return _Observer(self)

    def retain(self, nest: Any) -> None:
        for tensor in tree.tensors(nest):
            self.checker.record(tensor)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return self._copy(super().empty(size, dtype))

    def random_state(self) -> list[Tensor]:
        return Streams(self.device).random_state()

    def _holds(self, tensor: Tensor) -> bool:
        return self.checker.holds(tensor)

    def _pin(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def _copy(self, nest: T) -> T:
        def copy(tensor: Tensor) -> Tensor:
            if self._holds(tensor):
                return tensor
            with _disable_current_modes():
                copied = tensor.clone()
            self.checker.run("the copy to the device", [], [copied])
            return copied

        return tree.map_tensors(copy, nest)


class _Observer(TorchDispatchMode):
    """Reports each operator's reads and writes. Modes are per thread."""

    def __init__(self, device: SimulatedDevice) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, checker, name = kwargs or {}, self._device.checker, operator.overloadpacket.__name__
        result = operator(*args, **kwargs)
        inputs = _strided([args, kwargs])
        if operator.is_view or not any(map(checker.holds, inputs)):
            return result
        if name in _SYNCHRONIZING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
            self._device.host_waits.append(name)
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        mutated = [
            given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        if operator.namespace == "c10d":  # their schemas do not say that they fill the first argument
            mutated.append(args[0])
        reads = [] if name.startswith("new_") or name.endswith("_like") else inputs  # these read no values
        checker.run(name, reads, _strided([mutated, None if operator.namespace == "c10d" else result]))
        return result


def _strided(nest: Any) -> list[Tensor]:
    leaves = torch.utils._pytree.tree_leaves(nest)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
