"""A simulated GPU, on which a real pipeline runs with CPU tensors while its use of streams is checked.

Streams are only bookkeeping here: every operator runs at once. A dispatch mode reports what each one reads
and writes to the checker of `races.py`, which finds the accesses that a real GPU could have run in another
order.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from batches.containers import tree
from trainpipe.streams import SideStreams, Streams
from trainpipe.testing.races import RaceChecker, Stream, makes_the_host_wait, written_arguments

T = TypeVar("T")

_MOST_FAULTS = 10  # An error lists this many.


class StreamRace(AssertionError):
    """On a real GPU, this run could have read or overwritten the wrong data."""


class SimulatedStreams(RaceChecker):
    """Stands in for torch.cuda's `Stream`, `current_stream` and `stream`, and checks what runs on them."""

    def __init__(self) -> None:
        super().__init__()
        self._default = Stream("the default stream")
        self._current = threading.local()
        self._streams_made = 0

    def Stream(self, device: object = None, priority: int = 0) -> Any:
        self._streams_made += 1
        return Stream(f"stream {self._streams_made}")

    def current_stream(self, device: object = None) -> Any:
        return getattr(self._current, "stream", self._default)

    @contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        before = self.current_stream()
        self._current.stream = stream
        try:
            yield
        finally:
            self._current.stream = before

    def holds(self, tensor: Tensor) -> bool:
        """Return whether the tensor counts as being on the device."""
        return self.knows(_key(tensor))

    def observe(self, operation: str, reads: list[Tensor], writes: list[Tensor]) -> None:
        """Note an operation on the current stream. What it writes is on the device from then on."""
        for tensor in writes:
            if not self.holds(tensor):
                self.allocate(_key(tensor), self.current_stream())
                on_free = weakref.finalize(tensor.untyped_storage(), self.free, _key(tensor))
                on_free.atexit = False
        self.run(operation, self.current_stream(), map(_key, reads), map(_key, writes))


def _key(tensor: Tensor) -> int:
    """Identify the tensor's memory, which its views share."""
    return tensor.untyped_storage()._cdata


class SimulatedDevice(SideStreams):
    """A device to give to a pipeline inside a `with` block. If streams raced, leaving it raises StreamRace.

    A tensor is on the device if the pipeline copied it there, or if it was computed from one that is.
    `host_waits` lists the operations at which the host would have waited for the device. The other methods
    are those of `Streams` in trainpipe/streams.py, through which the pipeline does all work on a device.
    """

    def __init__(self) -> None:
        self.checker = SimulatedStreams()
        super().__init__(torch.device("cpu"), self.checker)
        self.on_host = False
        self.host_waits: list[str] = []
        self._mode = _Observer(self)

    def __enter__(self) -> Self:
        self._mode.__enter__()
        return self

    def __exit__(self, kind: Any, *error: Any) -> None:
        self._mode.__exit__(kind, *error)
        gc.collect()  # Some faults show only when their memory is freed.
        if kind is None and self.checker.faults:
            distinct_faults = list(dict.fromkeys(self.checker.faults))
            raise StreamRace("\n".join(distinct_faults[:_MOST_FAULTS]))

    def place(self, nest: T) -> T:
        """Return a copy of the pytree on the device, made by the current stream."""
        return self._copy(nest)

    def enter_thread(self) -> AbstractContextManager[Any]:
        return _Observer(self)

    def retain(self, value: Any) -> None:
        for tensor in tree.tensors(value):
            self.checker.record(_key(tensor), self.checker.current_stream())

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return self._copy(super().empty(size, dtype))

    def read(self, tensor: Tensor) -> Any:
        self.checker.observe("the copy to the host", reads=[tensor], writes=[])
        # The copy stream is the loader thread's, whose waits do not delay the training thread.
        if self.checker.current_stream() is not self._side.get("copy"):
            self.host_waits.append("read")
        return tensor.tolist()

    def download(self, value: T) -> Callable[[], T]:
        self.checker.observe("the copy to the host", reads=list(tree.tensors(value)), writes=[])
        self.host_waits.append("download")
        with _disable_current_modes():
            on_host = tree.snapshot(value)
        return lambda: on_host

    def random_state(self) -> list[Tensor]:
        return Streams(self.device).random_state()

    def _holds(self, tensor: Tensor) -> bool:
        return self.checker.holds(tensor)

    def _pin(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def _copy(self, value: T) -> T:
        def copy(tensor: Tensor) -> Tensor:
            if self._holds(tensor):
                return tensor
            with _disable_current_modes():
                copied = tensor.clone()
            self.checker.observe("the copy to the device", reads=[], writes=[copied])
            return copied

        return tree.map_tensors(copy, value)


class _Observer(TorchDispatchMode):
    """Reports each operator's reads and writes to the checker. Each thread needs an observer of its own."""

    def __init__(self, device: SimulatedDevice) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        checker = self._device.checker
        name = operator.overloadpacket.__name__
        result = operator(*args, **kwargs)
        inputs = _strided([args, kwargs])
        if operator.is_view or not any(map(checker.holds, inputs)):
            return result
        if makes_the_host_wait(name, kwargs):
            self._device.host_waits.append(name)
        written = written_arguments(operator, args, kwargs)
        # A collective fills its first argument, although its schema does not say so.
        written.append(args[0] if operator.namespace == "c10d" else result)
        reads_only_shapes = name.startswith("new_") or name.endswith("_like")
        checker.observe(name, [] if reads_only_shapes else inputs, _strided(written))
        return result


def _strided(value: Any) -> list[Tensor]:
    """Return the dense tensors in a pytree."""
    leaves = torch.utils._pytree.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
