"""Sends any pytree of tensors, of any shape, through the fixed buffers of torch.distributed.pipelining.

That library must know a message's size before it arrives. So each message is turned into two byte strings:

    metadata   both sizes, and the pytree without its tensors   on the host, so reading it waits for no GPU
    payload    the tensors, end to end                          on the device; the schedule carries it

Both ends of a link remember the largest of each so far, its *capacity*, and post buffers of that size. A
string that does not fit follows in an extra message through the host, and the capacity grows for the next
time. Only the buffers are padded, so no layer ever runs on padding. A *slot* is a micro-batch's number in
the library's schedule.
"""

from __future__ import annotations

import io
import math
import pickle
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_SIZES = struct.Struct("qq")  # The metadata begins with its own size and the payload's.
_ALIGNMENT = 16  # This is the size of the widest dtype, complex128.


class PipeGroups(NamedTuple):
    """Two groups of one replica's ranks: on the device's backend for payloads, and on gloo for metadata."""

    payload: dist.ProcessGroup
    metadata: dist.ProcessGroup


class _Layout(NamedTuple):
    """Where one tensor lies in a payload, and what is needed to rebuild it."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    on_device: bool

    def within(self, payload: Tensor) -> Tensor:
        """Return the tensor as a view of the payload's bytes."""
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return payload[self.offset : end].view(self.dtype).view(self.shape)


class Link:
    """One end of a one-way link between two stages. Slot n has the tag `tag + n` on the metadata group."""

    def __init__(self, groups: PipeGroups, peer: int, tag: int, device: torch.device) -> None:
        self._groups = groups
        self._peer = peer
        self._tag = tag
        self._device = device
        # On a CPU one group serves both, so the metadata goes in front of the payload, in the same buffer.
        self._in_one_buffer = groups.payload is groups.metadata
        # The key is whether the model trains, and the slot. Training should not pay for evaluation's larger
        # batches.
        self._capacity: dict[tuple[bool, int], tuple[int, int]] = defaultdict(
            lambda: (_SIZES.size, _ALIGNMENT)
        )
        self._expected: dict[int, tuple[Tensor, Tensor, Any]] = {}
        self._sending: list[Any] = []

    def send(self, slot: int, training: bool, message: Any) -> tuple[dist.P2POp, list[Tensor]]:
        """Pack a message. Return the send for the schedule to start, and the tensors that need gradients."""
        packer = _Packer(self._device)
        body = packer.pack(message)
        metadata_size = _aligned(_SIZES.size + len(body))
        sizes = (metadata_size, packer.size)
        metadata_capacity, payload_capacity = self._grow(slot, training, sizes)
        unpadded = _SIZES.pack(*sizes) + body
        metadata = _as_tensor(unpadded.ljust(max(metadata_size, metadata_capacity)))
        carried, fitting_metadata, payload = self._buffers(
            metadata_capacity, max(packer.size, payload_capacity)
        )
        packer.copy_into(payload)
        fitting_metadata.copy_(metadata[:metadata_capacity])
        if not self._in_one_buffer:
            self._send_through_host(slot, fitting_metadata)
        if len(metadata) > metadata_capacity:
            self._send_through_host(slot, metadata)
        if packer.size > payload_capacity:
            self._send_through_host(slot, payload.cpu())
            # The schedule must still carry a buffer of the size that the receiver has posted.
            excess = packer.size - payload_capacity
            carried = carried[:-excess]
        operation = dist.P2POp(dist.isend, carried, group=self._groups.payload, group_peer=self._peer)
        return operation, [tensor for tensor, layout in packer.tensors.values() if layout.requires_grad]

    def expect(self, slot: int, training: bool) -> dist.P2POp:
        """Return the receive for the schedule to start. It must have finished before `receive` is called."""
        carried, metadata, payload = self._buffers(*self._capacity[training, slot])
        metadata_arrival = None if self._in_one_buffer else self._receive_through_host(slot, metadata)
        self._expected[slot] = (metadata, payload, metadata_arrival)
        return dist.P2POp(dist.irecv, carried, group=self._groups.payload, group_peer=self._peer)

    def receive(self, slot: int, training: bool) -> tuple[Any, list[Tensor]]:
        """Return the message, and the leaves in which the gradients for the sender's tensors will arrive."""
        metadata, payload, arrival = self._expected.pop(slot)
        if arrival is not None:
            arrival.wait()
        sizes = _SIZES.unpack_from(metadata.numpy().data)
        metadata_size, payload_size = sizes
        metadata_capacity, payload_capacity = self._grow(slot, training, sizes)
        if metadata_size > metadata_capacity:
            metadata = _empty(metadata_size, "cpu")
            self._receive_through_host(slot, metadata).wait()
        if payload_size > payload_capacity:
            payload = _empty(payload_size, "cpu")
            self._receive_through_host(slot, payload).wait()
        body = metadata.numpy().tobytes()[_SIZES.size :]
        unpacker = _Unpacker(body, payload.to(self._device))
        return unpacker.load(), unpacker.leaves

    def _buffers(self, metadata_size: int, payload_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the buffer that the schedule carries, and the places for the metadata and the payload."""
        if not self._in_one_buffer:
            payload = _empty(payload_size, self._device)
            return payload, _empty(metadata_size, "cpu"), payload
        both = _empty(metadata_size + payload_size, self._device)
        return both, both[:metadata_size], both[metadata_size:]

    def drain(self) -> None:
        """Wait until all messages through the host have been sent."""
        while self._sending:
            self._sending.pop().wait()

    def _grow(self, slot: int, training: bool, sizes: Sequence[int]) -> tuple[int, int]:
        """Raise the slot's capacities to fit these sizes next time, and return the earlier ones."""
        metadata_capacity, payload_capacity = self._capacity[training, slot]
        metadata_size, payload_size = sizes
        grown = (max(metadata_capacity, metadata_size), max(payload_capacity, payload_size))
        self._capacity[training, slot] = grown
        return metadata_capacity, payload_capacity

    def _send_through_host(self, slot: int, data: Tensor) -> None:
        self._sending.append(self._groups.metadata.send([data], self._peer, self._tag + slot))

    def _receive_through_host(self, slot: int, data: Tensor) -> Any:
        return self._groups.metadata.recv([data], self._peer, self._tag + slot)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _empty(size: int, device: torch.device | str) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _aligned(size: int) -> int:
    """Round a size up, so that what follows can be viewed as any dtype."""
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


class _Packer(pickle.Pickler):
    """Pickles a message, and sets its tensors aside for the payload."""

    def __init__(self, device: torch.device) -> None:
        self._file = io.BytesIO()
        self._device = device
        super().__init__(self._file)
        self.tensors: dict[int, tuple[Tensor, _Layout]] = {}
        self.size = 0

    def pack(self, message: Any) -> bytes:
        """Return the tensors' layouts, followed by the message with a key in each tensor's place."""
        try:
            self.dump(message)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"only dense tensors and picklable values can pass between stages: {error}"
            ) from error
        layouts = {key: tuple(layout) for key, (_, layout) in self.tensors.items()}
        return pickle.dumps(layouts) + self._file.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        """Set a tensor aside and return its key. pickle calls this for every object in the message."""
        if not isinstance(value, Tensor):
            return None
        if value.layout != torch.strided or value.is_nested:
            raise TypeError("this tensor is sparse or nested")
        if id(value) not in self.tensors:
            needs_grad = value.requires_grad and torch.is_grad_enabled()
            on_device = value.device == self._device
            layout = _Layout(self.size, tuple(value.shape), value.dtype, needs_grad, on_device)
            self.tensors[id(value)] = (value, layout)
            self.size += _aligned(value.nbytes)
        return id(value)

    def copy_into(self, payload: Tensor) -> None:
        """Copy the tensors that were set aside into the payload."""
        for tensor, layout in self.tensors.values():
            layout.within(payload).copy_(tensor.detach())


class _Unpacker(pickle.Unpickler):
    """Rebuilds what a _Packer has packed. `leaves` are the new tensors that will get gradients."""

    def __init__(self, body: bytes, payload: Tensor) -> None:
        file = io.BytesIO(body)
        self.leaves: list[Tensor] = []
        layouts = pickle.load(file)
        self._tensors = {key: self._unload(_Layout(*fields), payload) for key, fields in layouts.items()}
        super().__init__(file)

    def _unload(self, layout: _Layout, payload: Tensor) -> Tensor:
        tensor = layout.within(payload)
        if layout.requires_grad:
            tensor = tensor.detach().requires_grad_()
            self.leaves.append(tensor)
        # The stage gets a copy, because it may begin with an in-place layer.
        return tensor.to(tensor.device if layout.on_device else "cpu", copy=True)

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]
