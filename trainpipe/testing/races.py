"""Finds races between GPU streams: two uses of the same memory, of which neither is sure to come first.

Each stream has a vector clock, which says for every stream the last of its operations that is known to have
finished. Waiting for an event merges clocks. The checker knows memory only by a key, so both the simulated
device of `device.py` and the emulated CUDA device of the project's own tests can drive it.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The host must wait for these operators, because it needs a value or a shape that depends on one.
_SYNCHRONIZING = {
    *("_local_scalar_dense", "equal"),
    *("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
}


class Stream:
    """A stream with its vector clock. An event is a copy of that clock."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.clock: dict[Stream, int] = {self: 0}

    def record_event(self) -> dict[Stream, int]:
        return dict(self.clock)

    def wait_event(self, event: dict[Stream, int]) -> None:
        for stream, time in event.items():
            self.clock[stream] = max(self.clock.get(stream, 0), time)

    def is_after(self, access: Access) -> bool:
        """Return whether all that this stream does from now on is sure to come after the access."""
        return self.clock.get(access.stream, 0) >= access.time


class Access(NamedTuple):
    """One operation's use of some memory. `time` is the operation's number on its stream."""

    stream: Stream
    time: int
    operation: str

    def __str__(self) -> str:
        return f"{self.operation} on {self.stream.name}"


@dataclass
class Allocation:
    """A block of device memory, with its last write and each stream's last read.

    Once it is freed, torch's caching allocator may give it to the next request on the stream that allocated
    it. The allocator first waits for the streams in `recorded`, and for no others.
    """

    stream: Stream
    write: Access | None = None
    reads: dict[Stream, Access] = field(default_factory=dict)
    recorded: set[Stream] = field(default_factory=set)


class RaceChecker:
    """Is told of each allocation and operation, and collects a description of each race in `faults`.

    The host counts as a stream. What it has waited for comes before everything that is issued later.
    """

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.host = Stream("the host")
        self._allocations: dict[Hashable, Allocation] = {}
        self._lock = threading.RLock()

    def knows(self, key: Hashable) -> bool:
        """Return whether this memory is allocated on the device."""
        return key in self._allocations

    def allocate(self, key: Hashable, stream: Stream) -> None:
        """Note that the stream has allocated this memory."""
        self._allocations[key] = Allocation(stream)

    def record(self, key: Hashable, stream: Stream) -> None:
        """Note a call of `Tensor.record_stream` for this memory."""
        if (allocation := self._allocations.get(key)) is not None:
            allocation.recorded.add(stream)

    def run(
        self, operation: str, stream: Stream, reads: Iterable[Hashable], writes: Iterable[Hashable]
    ) -> None:
        """Note an operation. A read must come after the last write, and a write after all earlier uses."""
        with self._lock:
            stream.wait_event(self.host.clock)
            stream.clock[stream] += 1
            access = Access(stream, stream.clock[stream], operation)
            for allocation in filter(None, map(self._allocations.get, reads)):
                self._require_order(access, [allocation.write])
                allocation.reads[stream] = access
            for allocation in filter(None, map(self._allocations.get, writes)):
                self._require_order(access, [allocation.write, *allocation.reads.values()])
                allocation.write = access

    def _require_order(self, access: Access, earlier: list[Access | None]) -> None:
        for other in earlier:
            if other is not None and not access.stream.is_after(other):
                self.faults.append(f"race: {access} does not wait for {other}")

    def free(self, key: Hashable) -> None:
        """Note that this memory was freed. It is a fault if it can be reused while a stream still uses it."""
        with self._lock:
            allocation = self._allocations.pop(key)
            allocating_stream = allocation.stream
            for access in filter(None, [allocation.write, *allocation.reads.values()]):
                has_finished = allocating_stream.is_after(access) or self.host.is_after(access)
                if not has_finished and access.stream not in allocation.recorded:
                    fault = f"freed in use: {allocating_stream.name} may reuse memory during {access}"
                    self.faults.append(fault)


def makes_the_host_wait(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Return whether the operator of this name, on a GPU, makes the host wait for the device."""
    return name in _SYNCHRONIZING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return the arguments that the operator writes to, according to its schema."""
    declared = operator._schema.arguments
    names = [argument.name for argument in declared]
    given = dict(zip(names, args, strict=False)) | dict(kwargs)
    written = [argument for argument in declared if argument.alias_info and argument.alias_info.is_write]
    return [given.get(argument.name) for argument in written]
