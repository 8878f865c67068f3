"""A happens-before checker for the memory that streams share.

Each stream has a vector clock: for every stream, the last of its operations known to have finished first.
The checker knows memory only by a key, so that any stand-in for a GPU can drive it.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The host must wait for these: it needs a value, or a shape that depends on one.
_SYNCHRONIZING = {
    *("_local_scalar_dense", "equal"),
    *("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
}


class Stream:
    """An event is a copy of a stream's clock."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.clock: dict[Stream, int] = {self: 0}

    def record_event(self) -> dict[Stream, int]:
        return dict(self.clock)

    def wait_event(self, event: dict[Stream, int]) -> None:
        for stream, time in event.items():
            self.clock[stream] = max(self.clock.get(stream, 0), time)

    def is_after(self, access: Access) -> bool:
        return self.clock.get(access.stream, 0) >= access.time


class Access(NamedTuple):
    """One operation's use of some memory."""

    stream: Stream
    time: int
    operation: str

    def __str__(self) -> str:
        return f"{self.operation} on {self.stream.name}"


@dataclass
class Allocation:
    """Once it is freed, the caching allocator gives it to the next request on its home stream, except that
    it first waits for the streams that were recorded."""

    home: Stream
    write: Access | None = None
    reads: dict[Stream, Access] = field(default_factory=dict)
    recorded: set[Stream] = field(default_factory=set)


class RaceChecker:
    """Collects `faults`. What `host` has waited for comes before everything that is issued later."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.host = Stream("the host")
        self._allocations: dict[Hashable, Allocation] = {}
        self._lock = threading.RLock()

    def knows(self, key: Hashable) -> bool:
        return key in self._allocations

    def allocate(self, key: Hashable, stream: Stream) -> None:
        self._allocations[key] = Allocation(stream)

    def record(self, key: Hashable, stream: Stream) -> None:
        """As Tensor.record_stream."""
        if (allocation := self._allocations.get(key)) is not None:
            allocation.recorded.add(stream)

    def run(
        self, operation: str, stream: Stream, reads: Iterable[Hashable], writes: Iterable[Hashable]
    ) -> None:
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
        with self._lock:
            allocation = self._allocations.pop(key)
            home = allocation.home
            for access in filter(None, [allocation.write, *allocation.reads.values()]):
                if not (
                    access.stream in allocation.recorded
                    or home.is_after(access)
                    or self.host.is_after(access)
                ):
                    self.faults.append(f"freed in use: {home.name} may reuse memory during {access}")


def makes_the_host_wait(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Of an operator on a GPU."""
    return name in _SYNCHRONIZING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Those that the operator's schema says it writes to."""
    declared = operator._schema.arguments
    given = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
