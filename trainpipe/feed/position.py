"""Where a run stands in its data and its random numbers, and how to get back there."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from batches import tree
from trainpipe.streams import Streams


class Position(NamedTuple):
    """After `batches` batches of an epoch. It travels with the batch, so reading ahead cannot skew it."""

    batches: int
    loader: Any  # its state_dict() then, if it has one
    start: dict[str, Any]  # the random state with which the epoch began, and so its shuffle
    first: list[float] | None  # a fingerprint of the epoch's first batch


def from_state(state: Mapping[str, Any]) -> Position | None:
    """The position in a feed's state dict."""
    return None if state["position"] is None else Position(**state["position"])


def random_state(streams: Streams, loader: Any = None) -> dict[str, Any]:
    state: dict[str, Any] = {"torch": streams.random_state(), "python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if generators := _generators(loader):
        state["loader"] = [generator.get_state() for generator in generators]
    return state | _workers(loader)


def _workers(loader: Any) -> dict[str, bool]:
    """A DataLoader draws a seed for its workers as they start. Persistent ones start once, so whether they
    have decides which of the random numbers goes to the epoch's shuffle."""
    if not getattr(loader, "persistent_workers", False) or hasattr(loader, "load_state_dict"):
        return {}
    return {"workers_started": vars(loader).get("_iterator") is not None}


def _match_workers(loader: Any, start: dict[str, Any], streams: Streams) -> None:
    """Start or stop the workers, to be as they were. The random state stays as it is."""
    now = _workers(loader).get("workers_started")
    if now is None or start.get("workers_started", now) == now:
        return
    if now:
        vars(loader)["_iterator"] = None
    else:
        before = random_state(streams, loader)
        iter(loader)
        set_random_state(streams, before, loader)


def set_random_state(streams: Streams, state: dict[str, Any], loader: Any = None) -> None:
    streams.set_random_state(state["torch"])
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(state["numpy"]))
    _set_generators(loader, state)


def _set_generators(loader: Any, state: dict[str, Any]) -> None:
    for generator, saved in zip(_generators(loader), state.get("loader", ()), strict=False):
        generator.set_state(saved)


def _generators(loader: Any) -> list[Any]:
    """Those that a DataLoader shuffles by."""
    owners = (
        loader,
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    )
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(generator for generator in found if hasattr(generator, "get_state")))


def between_epochs(loader: Any) -> Position | None:
    """All that outlasts an epoch is the state of a loader's own generators, and its workers."""
    generators, workers = _generators(loader), _workers(loader)
    if not (generators or workers):
        return None
    start = {"loader": [each.get_state() for each in generators], "seed": _seed(loader)}
    return Position(0, None, start | workers, None)


def is_between_epochs(position: Position | None) -> bool:
    return position is None or "seed" in position.start


def _seed(loader: Any) -> int | None:
    generator = getattr(loader, "generator", None)
    return None if generator is None else generator.initial_seed()


def next_epoch(loader: Any, position: Position, streams: Streams) -> None:
    """After a load. A loader with another seed is another loader, and keeps its own state."""
    if _seed(loader) == position.start["seed"]:
        _match_workers(loader, position.start, streams)
        _set_generators(loader, position.start)


def fingerprint(batch: Any) -> list[float]:
    """A number for each tensor. The running sum makes it depend on the order of the values."""
    samples = (
        t.detach().flatten()[:4096] for t in tree.tensors(batch) if not (t.is_sparse or t.is_complex())
    )
    return [float(sample.double().nan_to_num(0, 0, 0).cumsum(0).sum()) for sample in samples]


def resume(data: Any, position: Position, streams: Streams) -> Iterator[Any]:
    """An iterator over what `data` has left after `position`. The random state stays as it is."""
    _match_workers(data, position.start, streams)
    if not position.batches:  # the shuffle is still to be drawn
        set_random_state(streams, position.start, data)
        return iter(data)
    now = random_state(streams)
    try:
        if position.loader is not None and (loader := _stateful_loader(data)) is not None:
            loader.load_state_dict(position.loader)
            return iter(loader)
        set_random_state(streams, position.start, data)
        return _skip(iter(data), position)
    finally:
        set_random_state(streams, now)


def _stateful_loader(data: Any) -> Any:
    if hasattr(data, "load_state_dict"):
        return data
    # The iterator of torchdata's StatefulDataLoader gives a state that only its loader can load. The loader
    # refers to the iterator and nothing refers back, so only the garbage collector's list can lead to it.
    for each in gc.get_objects():
        is_its_loader = issubclass(type(each), DataLoader) and vars(each).get("_iterator") is data
        if is_its_loader and hasattr(each, "load_state_dict"):
            return each
    return None


def _skip(iterator: Iterator[Any], position: Position) -> Iterator[Any]:
    advice = "pass the same loader itself to progress(), or load with position=False"
    for index in range(position.batches):
        if (batch := next(iterator, _skip)) is _skip:
            raise ValueError(
                f"the checkpoint is at batch {position.batches}, but the data has {index}; {advice}"
            )
        if index == 0 and not _alike(fingerprint(batch), position.first):
            raise ValueError(f"the data does not begin as it did in the run that was saved; {advice}")
    return iterator


def _alike(found: list[float], saved: list[float] | None) -> bool:
    if saved is None:
        return True
    if len(found) != len(saved):
        return False
    return all(abs(new - old) <= 1e-9 * abs(old) for new, old in zip(found, saved, strict=True))
