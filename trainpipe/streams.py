"""Hides the difference between a CPU and a GPU. No other module knows whether there are streams.

On a GPU, these are the CUDA streams and their work:

    copy       batches go to the GPU; ids are bucketized        (loader thread)
    exchange   ids go to the ranks that own their rows          (training thread)
    sort       the owning rank sorts them for its update        (training thread)
    download   rows that leave a cache go to the host           (training thread)
    compute    everything else, on the caller's current stream  (training thread)

Whatever one stream made and another uses passes through a Handoff.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from batches.containers import tree

T = TypeVar("T")


class Handoff(Generic[T]):
    """A pytree of tensors, with the point in its producer's stream at which it is complete."""

    __slots__ = ("_event", "_streams", "value")

    def __init__(self, value: T, streams: Streams, event: Any = None) -> None:
        self.value = value
        self._streams = streams
        self._event = event

    def take(self) -> T:
        """Make the value safe to use on the current stream."""
        if self._event is not None:
            self._streams.wait(self._event)  # Waiting for the whole stream would wait for later batches too.
            self._streams.retain(self.value)
        return self.value


class Streams:
    """A device on which work runs in the order it is issued: a CPU, or a GPU without side streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.on_host = device.type == "cpu"
        self.backend = "nccl"
        if self.on_host:
            self.backend = "gloo"

    def on(self, name: str) -> AbstractContextManager[Any]:
        """Return the context that issues work on the stream of that name."""
        return nullcontext()

    def enter_thread(self) -> AbstractContextManager[Any]:
        """Return the context that selects this device in a new thread, as each thread has its own."""
        if self.on_host:
            return nullcontext()
        return torch.cuda.device(self.device)

    def hand_off(self, value: T) -> Handoff[T]:
        """Wrap the value, as of now on the current stream, for another stream to take."""
        return Handoff(value, self)

    def wait(self, event: Any) -> None:
        """Make the current stream wait for the event."""
        raise NotImplementedError

    def retain(self, value: Any) -> None:
        """Keep the allocator from reusing this memory while the current stream may still use it."""
        raise NotImplementedError

    def snapshot(self, batch: T) -> T:
        """Return a private copy of a batch, because its loader is free to overwrite the original."""
        return tree.snapshot(batch)

    def upload(self, value: T, is_snapshot: bool = False) -> Handoff[T]:
        """Copy a pytree to the device. `is_snapshot` says that it came from `snapshot`."""
        if self.on_host and not is_snapshot:
            return Handoff(value, self)
        # This is needed on a CPU too, because a batch may have its own `to`.
        return Handoff(tree.to_device(value, self.device), self)

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        """Allocate a buffer on the current stream."""
        return torch.empty(size, dtype=dtype, device=self.device)

    def constant(self, values: list[Any], dtype: torch.dtype) -> Tensor:
        """Return a small tensor of these values on the device, without making the host wait."""
        return self.put(torch.tensor(values, dtype=dtype))

    def put(self, value: T) -> T:
        """Copy a pytree of host tensors to the device, for use on the current stream."""
        if self.on_host:
            return value
        return tree.to_device(value, self.device)

    def read(self, tensor: Tensor) -> Any:
        """Return a small tensor's `tolist()`. This thread waits for the current stream and no other."""
        return tensor.tolist()

    def download(self, value: T) -> Callable[[], T]:
        """Start copying a pytree to the host, on the current stream. The result waits for that alone."""
        if self.on_host:
            on_host = value
        else:
            on_host = tree.map_tensors(Tensor.cpu, value)
        return lambda: on_host

    def beside(self, name: str, function: Callable[[Any], T], argument: Any) -> Handoff[T]:
        """Run `function(argument)` on the stream of that name, after what has been issued so far."""
        given = self.hand_off(argument)
        with self.on(name):
            return self.hand_off(function(given.take()))

    def clock(self) -> Callable[[], Any] | None:
        """Return a function that records a timing event on the current stream, or None without a GPU."""
        if self.device.type != "cuda":
            return None
        return lambda: torch.cuda.current_stream(self.device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def random_state(self) -> list[Tensor]:
        if self.on_host:
            return [torch.get_rng_state()]
        return [torch.get_rng_state(), torch.cuda.get_rng_state(self.device)]

    def set_random_state(self, state: list[Tensor]) -> None:
        torch.set_rng_state(state[0])
        if not self.on_host and len(state) > 1:
            torch.cuda.set_rng_state(state[1], self.device)


class SideStreams(Streams):
    """A GPU with a side stream for each name. `api` is torch.cuda, or a simulation of it."""

    def __init__(self, device: torch.device, api: Any = torch.cuda) -> None:
        super().__init__(device)
        self._api = api
        self._side: dict[str, Any] = {}

    def on(self, name: str) -> AbstractContextManager[Any]:
        if name not in self._side:
            # The side streams' kernels are small, and must not queue behind the dense network's.
            self._side.setdefault(name, self._api.Stream(self.device, priority=-1))
        return self._api.stream(self._side[name])

    def hand_off(self, value: T) -> Handoff[T]:
        return Handoff(value, self, self._api.current_stream(self.device).record_event())

    def wait(self, event: Any) -> None:
        self._api.current_stream(self.device).wait_event(event)

    def retain(self, value: Any) -> None:
        stream = self._api.current_stream(self.device)
        tree.record_stream(value, stream)
        for each in tree.pipelineables(value):
            each.record_stream(stream)

    def snapshot(self, batch: T) -> T:
        return tree.snapshot(
            batch, lambda tensor: tensor.clone() if self._holds(tensor) else self._pin(tensor)
        )

    def upload(self, value: T, is_snapshot: bool = False) -> Handoff[T]:
        if not is_snapshot:
            value = self.snapshot(value)
        resident = [tensor for tensor in tree.tensors(value) if self._holds(tensor)]
        # What is on the device already was made by the current stream, which the copy stream must wait for.
        from_this_stream = None
        if resident:
            from_this_stream = self.hand_off(resident)
        with self.on("copy"):
            if from_this_stream is not None:
                from_this_stream.take()
            return self.hand_off(self._copy(value))

    def put(self, value: T) -> T:
        return self._copy(self.snapshot(value))

    def read(self, tensor: Tensor) -> Any:
        pinned = _to_pinned(tensor)
        self._api.current_stream(self.device).record_event().synchronize()
        return pinned.tolist()

    def download(self, value: T) -> Callable[[], T]:
        pinned = tree.map_tensors(_to_pinned, value)
        done = self._api.current_stream(self.device).record_event()

        def result() -> T:
            done.synchronize()
            return pinned

        return result

    def _holds(self, tensor: Tensor) -> bool:
        """Return whether the tensor is on the device already."""
        return not tensor.is_cpu

    def _pin(self, tensor: Tensor) -> Tensor:
        # A new buffer is safe, because torch's pinned allocator reuses it only after the copy has finished.
        if tensor.layout != torch.strided:
            return tensor.clone()
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def _copy(self, value: T) -> T:
        return tree.to_device(value, self.device, non_blocking=True)


def _to_pinned(tensor: Tensor) -> Tensor:
    """Start copying a tensor to pinned memory. The copy is complete once the current stream gets here."""
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)


def resolve(device: torch.device | str | int) -> torch.device:
    """Return the device with its index, or raise if this machine lacks it."""
    if isinstance(device, int):
        device = torch.device("cuda", device)
    else:
        device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device {device} is not supported; use a CPU or a CUDA device")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device {device} is absent: torch sees {count} CUDA devices; `trainpipe doctor` says more"
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def streams_for(device: torch.device | str | int | Streams, overlap: bool = True) -> Streams:
    """Return the Streams for a device. A GPU gets side streams only with `overlap`."""
    if isinstance(device, Streams):
        return device
    device = resolve(device)
    if overlap and device.type == "cuda":
        return SideStreams(device)
    return Streams(device)
