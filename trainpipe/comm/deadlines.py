"""Deadlines for the calls of torch.distributed that have none: those that talk to the rendezvous store.

A call to the store blocks for as long as the store's host is frozen or cut off, whatever its timeout is. It
cannot be interrupted either. So it runs on a thread of its own, which is abandoned at the deadline.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_STORE_SECONDS = 2.0  # A store that takes longer than this to answer counts as silent.


def _start(function: Callable[[], T]) -> Future[T]:
    """Run the function on a thread that does not keep the process from ending."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="trainpipe rendezvous", daemon=True).start()
    return outcome


def within(seconds: float, function: Callable[[], T]) -> T:
    """Return what the function returns, or raise TimeoutError after so many seconds."""
    return _start(function).result(seconds)


class BoundedStore:
    """A store whose calls never raise, and never wait for long. One that is not answered returns None."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._unanswered: Future[Any] | None = None

    @property
    def is_silent(self) -> bool:
        """Whether a call is overdue. The store may only be slow, in which case this becomes false again."""
        return self._unanswered is not None and not self._unanswered.done()

    def _call(self, function: Callable[[], T]) -> T | None:
        if self.is_silent:
            return None
        outcome = _start(function)
        try:
            return outcome.result(_STORE_SECONDS)
        except TimeoutError:
            self._unanswered = outcome
        except RuntimeError:  # The store's process has ended.
            pass
        return None

    def read(self, key: str) -> str | None:
        (value,) = self.read_all([key])
        return value

    def read_all(self, keys: list[str]) -> list[str | None]:
        """Return the value of each key, or None for one that has not been set."""
        values: list[str | None] = [None] * len(keys)

        def read_each() -> None:
            for index, key in enumerate(keys):
                if self._store.check([key]):
                    values[index] = self._store.get(key).decode()

        self._call(read_each)
        return list(values)

    def write(self, key: str, value: str) -> None:
        self._call(lambda: self._store.set(key, value))

    def write_first(self, key: str, value: str) -> str:
        """Set the key unless it has been set. Return its value, or `value` if the store does not answer."""
        return self._call(lambda: self._store.compare_set(key, "", value).decode()) or value

    def add(self, key: str) -> int | None:
        """Add one to a counter, and return its new value."""
        return self._call(lambda: self._store.add(key, 1))

    def delete(self, keys: list[str]) -> None:
        self._call(lambda: [self._store.delete_key(key) for key in keys])
