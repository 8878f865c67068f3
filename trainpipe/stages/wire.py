"""Any pytree of tensors, of any shape, through the fixed buffers of torch.distributed.pipelining.

The library must know a message's size before it arrives. So each message is two byte strings:

    metadata   the sizes, and the pytree without its tensors   on the host, so reading it waits for no GPU
    payload    the tensors, end to end                         on the device; the schedule carries it

Both ends of a link remember the largest of each so far, and post buffers of that size. One that does not fit
follows the metadata through the host, and next time the room is there. No stage runs on padding.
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

_SIZES = struct.Struct("qq")
_ALIGNMENT = 16


class PipeGroups(NamedTuple):
    """One replica's ranks."""

    payload: dist.ProcessGroup
    metadata: dist.ProcessGroup  # gloo


class _Layout(NamedTuple):
    """Where one tensor lies in a payload, and what it was."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    on_device: bool

    def within(self, payload: Tensor) -> Tensor:
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return payload[self.offset : end].view(self.dtype).view(self.shape)


class Link:
    """One end of a one-way link between two stages. Slot n has the tag `tag + n` on the metadata group."""

    def __init__(self, groups: PipeGroups, peer: int, tag: int, device: torch.device) -> None:
        self._groups, self._peer, self._tag, self._device = groups, peer, tag, device
        # On the host, the metadata rides in front of the payload.
        self._together = groups.payload is groups.metadata
        # By (mode, slot): evaluation often has larger batches, and training should not pay for them.
        self._room: dict[tuple[bool, int], tuple[int, int]] = defaultdict(lambda: (_SIZES.size, _ALIGNMENT))
        self._expected: dict[int, tuple[Tensor, Tensor, Any]] = {}
        self._sending: list[Any] = []

    def send(self, slot: int, training: bool, message: Any) -> tuple[dist.P2POp, list[Tensor]]:
        """Returns the operation for the schedule to start, and the message's tensors that need gradients."""
        packer = _Packer(self._device)
        body = packer.pack(message)
        sizes = _aligned(_SIZES.size + len(body)), packer.size
        metadata_room, payload_room = self._grow(slot, training, sizes)
        metadata = _as_tensor((_SIZES.pack(*sizes) + body).ljust(max(sizes[0], metadata_room)))
        carried, head, payload = self._buffers(metadata_room, max(packer.size, payload_room))
        packer.load(payload)
        head.copy_(metadata[:metadata_room])
        if not self._together:
            self._post(slot, head)
        if len(metadata) > metadata_room:
            self._post(slot, metadata)
        if packer.size > payload_room:
            self._post(slot, payload.cpu())
            carried = carried[: payload_room - packer.size]
        operation = dist.P2POp(dist.isend, carried, group=self._groups.payload, group_peer=self._peer)
        return operation, [tensor for tensor, layout in packer.found.values() if layout.requires_grad]

    def expect(self, slot: int, training: bool) -> dist.P2POp:
        """Returns the operation for the schedule to start, and to wait for before `receive`."""
        carried, metadata, payload = self._buffers(*self._room[training, slot])
        self._expected[slot] = metadata, payload, None if self._together else self._listen(slot, metadata)
        return dist.P2POp(dist.irecv, carried, group=self._groups.payload, group_peer=self._peer)

    def receive(self, slot: int, training: bool) -> tuple[Any, list[Tensor]]:
        """The message, and the leaves that will get the gradients of the tensors that `send` returned."""
        metadata, payload, arrival = self._expected.pop(slot)
        if arrival is not None:
            arrival.wait()
        metadata_size, payload_size = sizes = _SIZES.unpack_from(metadata.numpy().data)
        metadata_room, payload_room = self._grow(slot, training, sizes)
        if metadata_size > metadata_room:
            self._listen(slot, metadata := _empty(metadata_size, "cpu")).wait()
        if payload_size > payload_room:
            self._listen(slot, payload := _empty(payload_size, "cpu")).wait()
        unpacker = _Unpacker(metadata.numpy().tobytes()[_SIZES.size :], payload.to(self._device))
        return unpacker.load(), unpacker.leaves

    def _buffers(self, metadata_size: int, payload_size: int) -> tuple[Tensor, Tensor, Tensor]:
        """What the schedule carries, the metadata's place and the payload's."""
        if not self._together:
            payload = _empty(payload_size, self._device)
            return payload, _empty(metadata_size, "cpu"), payload
        both = _empty(metadata_size + payload_size, self._device)
        return both, both[:metadata_size], both[metadata_size:]

    def drain(self) -> None:
        while self._sending:
            self._sending.pop().wait()

    def _grow(self, slot: int, training: bool, sizes: Sequence[int]) -> tuple[int, int]:
        """Make room for next time. Returns the room that there was."""
        metadata_room, payload_room = self._room[training, slot]
        self._room[training, slot] = max(metadata_room, sizes[0]), max(payload_room, sizes[1])
        return metadata_room, payload_room

    def _post(self, slot: int, data: Tensor) -> None:
        self._sending.append(self._groups.metadata.send([data], self._peer, self._tag + slot))

    def _listen(self, slot: int, data: Tensor) -> Any:
        return self._groups.metadata.recv([data], self._peer, self._tag + slot)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _empty(size: int, device: torch.device | str) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Packer(pickle.Pickler):
    """Pickles a message, and sets its tensors aside for the payload."""

    def __init__(self, device: torch.device) -> None:
        self._file, self._device = io.BytesIO(), device
        super().__init__(self._file)
        self.found: dict[int, tuple[Tensor, _Layout]] = {}
        self.size = 0

    def pack(self, message: Any) -> bytes:
        """The tensors' layouts, and then the message with a key in each tensor's place."""
        try:
            self.dump(message)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"only dense tensors and picklable values can pass between stages: {error}"
            ) from error
        return (
            pickle.dumps({key: tuple(layout) for key, (_, layout) in self.found.items()})
            + self._file.getvalue()
        )

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        if value.layout != torch.strided or value.is_nested:
            raise TypeError("this tensor is sparse or nested")
        if id(value) not in self.found:
            needs_grad = value.requires_grad and torch.is_grad_enabled()
            on_device = value.device == self._device
            self.found[id(value)] = (
                value,
                _Layout(self.size, tuple(value.shape), value.dtype, needs_grad, on_device),
            )
            self.size += _aligned(value.nbytes)
        return id(value)

    def load(self, payload: Tensor) -> None:
        for tensor, layout in self.found.values():
            layout.within(payload).copy_(tensor.detach())


class _Unpacker(pickle.Unpickler):
    """The reverse of _Packer. `leaves` are the new tensors that will get gradients."""

    def __init__(self, body: bytes, payload: Tensor) -> None:
        file = io.BytesIO(body)
        self.leaves: list[Tensor] = []
        self._tensors = {
            key: self._unload(_Layout(*fields), payload) for key, fields in pickle.load(file).items()
        }
        super().__init__(file)

    def _unload(self, layout: _Layout, payload: Tensor) -> Tensor:
        tensor = layout.within(payload)
        if layout.requires_grad:
            self.leaves.append(tensor := tensor.detach().requires_grad_())
        # A copy, because a stage may begin with an in-place layer.
        return tensor.to(tensor.device if layout.on_device else "cpu", copy=True)

    def persistent_load(self, key: int) -> Tensor:
        return self._tensors[key]
