"""Where a run stands in its data, as a checkpoint stores it, and how a resumed run gets back there.

A loader with `state_dict` and `load_state_dict` is put back by those. Any other is started with the random
state that its epoch began with, so that it shuffles as it did, and the batches that have run are skipped.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from batches.containers import tree
from trainpipe.feed import generators
from trainpipe.streams import Streams

_FINGERPRINT_VALUES = 4096  # A fingerprint covers this many values of each tensor, so that it stays cheap.
_END = object()


class Position(NamedTuple):
    """The place after the last batch that has run, however many more were read ahead.

    Attributes:
        batches: How many batches of the epoch have run.
        loader: The loader's `state_dict()` after the last of them, if it has one.
        start: The random state with which the epoch began, which decides its shuffle.
        first: The fingerprint, a kind of checksum, of the epoch's first batch.
        draws: What the loader drew from the global random generators for its latest batches (see draws.py).
            Checkpoints of earlier releases lack it.
    """

    batches: int
    loader: Any
    start: dict[str, Any]
    first: list[float] | None
    draws: dict[str, Any] | None = None


def from_state(state: Mapping[str, Any]) -> Position | None:
    """Return the position in a state dict that feed.py has made."""
    return None if state["position"] is None else Position(**state["position"])


def random_state(streams: Streams, loader: Any = None) -> dict[str, Any]:
    """Return the states of the global generators, and of those that `loader` shuffles by."""
    state = generators.get_states(streams)
    if own_generators := _shuffle_generators(loader):
        state["loader"] = [generator.get_state() for generator in own_generators]
    return state | _worker_state(loader)


def set_random_state(streams: Streams, state: dict[str, Any], loader: Any = None) -> None:
    """Set the generators to a result of `random_state`."""
    generators.set_states(streams, state)
    _set_shuffle_generators(loader, state)


def _shuffle_generators(loader: Any) -> list[Any]:
    """Return the generators that a DataLoader or its sampler was given, each once."""
    sampler = getattr(loader, "sampler", None)
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, sampler, getattr(batch_sampler, "sampler", None))
    candidates = [getattr(owner, "generator", None) for owner in owners]
    return list(dict.fromkeys(each for each in candidates if hasattr(each, "get_state")))


def _set_shuffle_generators(loader: Any, state: dict[str, Any]) -> None:
    for generator, saved in zip(_shuffle_generators(loader), state.get("loader", ()), strict=False):
        generator.set_state(saved)


def _worker_state(loader: Any) -> dict[str, bool]:
    """Return whether a DataLoader's persistent workers have started. For other loaders the dict is empty.

    A DataLoader draws a seed for its workers as they start. Persistent workers start only once, so whether
    they have started decides which random number goes to the epoch's shuffle.
    """
    if not getattr(loader, "persistent_workers", False) or hasattr(loader, "load_state_dict"):
        return {}
    return {"workers_started": vars(loader).get("_iterator") is not None}


def _match_workers(loader: Any, start: dict[str, Any], streams: Streams) -> None:
    """Start or stop persistent workers, to be as they were at `start`. The random state stays as it is."""
    are_started = _worker_state(loader).get("workers_started")
    were_started = start.get("workers_started", are_started)
    if are_started is None or are_started == were_started:
        return
    if are_started:
        vars(loader)["_iterator"] = None
    else:
        before = random_state(streams, loader)
        iter(loader)
        set_random_state(streams, before, loader)


def between_epochs(loader: Any) -> Position | None:
    """Return the position after a whole epoch. Only a loader's own generators and workers outlast one."""
    own_generators = _shuffle_generators(loader)
    workers = _worker_state(loader)
    if not (own_generators or workers):
        return None
    start = {"loader": [generator.get_state() for generator in own_generators], "seed": _seed(loader)}
    return Position(batches=0, loader=None, start=start | workers, first=None)


def is_between_epochs(position: Position | None) -> bool:
    """Return whether the position was made by `between_epochs`, and so lies in no epoch."""
    return position is None or "seed" in position.start


def _seed(loader: Any) -> int | None:
    generator = getattr(loader, "generator", None)
    return None if generator is None else generator.initial_seed()


def next_epoch(loader: Any, position: Position, streams: Streams) -> None:
    """Put a loader back to a position between epochs. One with another seed is another loader, and stays."""
    if _seed(loader) == position.start["seed"]:
        _match_workers(loader, position.start, streams)
        _set_shuffle_generators(loader, position.start)


def fingerprint(batch: Any) -> list[float]:
    """Return a number for each of the batch's tensors, by which a resumed run recognises the same batch."""
    checksums = []
    for tensor in tree.tensors(batch):
        if tensor.is_sparse or tensor.is_complex():
            continue
        values = tensor.detach().flatten()[:_FINGERPRINT_VALUES]
        finite = values.double().nan_to_num(nan=0, posinf=0, neginf=0)
        # The running sum makes the result depend on the order of the values.
        checksums.append(float(finite.cumsum(0).sum()))
    return checksums


def resume(data: Any, position: Position, streams: Streams) -> Iterator[Any]:
    """Return an iterator over what `data` has left after `position`."""
    _match_workers(data, position.start, streams)
    if not position.batches:
        # The shuffle is still to be drawn, so the generators go back to the epoch's start and stay there.
        set_random_state(streams, position.start, data)
        return iter(data)
    present = random_state(streams)
    try:
        loader = None if position.loader is None else _stateful_loader(data)
        if loader is not None:
            loader.load_state_dict(position.loader)
            return iter(loader)
        set_random_state(streams, position.start, data)
        iterator = iter(data)
        _skip(iterator, position, streams)
        return iterator
    finally:
        set_random_state(streams, present)


def _stateful_loader(data: Any) -> Any:
    """Return the object that can load the state that `data` gave, or None if there is none."""
    if hasattr(data, "load_state_dict"):
        return data
    # The iterator of torchdata's StatefulDataLoader gives a state that only its loader can load. The loader
    # refers to the iterator and nothing refers back, so only the garbage collector's list can lead to it.
    for each in gc.get_objects():
        is_its_loader = issubclass(type(each), DataLoader) and vars(each).get("_iterator") is data
        if is_its_loader and hasattr(each, "load_state_dict"):
            return each
    return None


def _skip(iterator: Iterator[Any], position: Position, streams: Streams) -> None:
    """Read and discard the batches that have run, and check that they are those of the run that was saved."""
    advice = "pass the same loader itself to progress(), or load with position=False"
    records = position.draws["records"] if position.draws else []
    record_of = {record["index"]: record for record in records}
    for index in range(position.batches):
        record = record_of.get(index)
        if record is not None:
            generators.set_states(streams, record["states"])
        batch = next(iterator, _END)
        if batch is _END:
            raise ValueError(
                f"the checkpoint is at batch {position.batches}, but the data has {index}; {advice}"
            )
        if index == 0 and not _matches(batch, position.first):
            raise ValueError(f"the data does not begin as it did in the run that was saved; {advice}")
        if record is not None and not _matches(batch, record["fingerprint"]):
            raise ValueError(
                f"batch {index} is not the one of the run that was saved, as when a loader orders its rows "
                "by draws from a global generator that the model uses too; give the loader a generator of "
                "its own, or load with position=False"
            )


def _matches(batch: Any, saved: list[float] | None) -> bool:
    """Return whether the batch has the saved fingerprint, up to rounding. None matches any batch."""
    if saved is None:
        return True
    found = fingerprint(batch)
    if len(found) != len(saved):
        return False
    return all(abs(new - old) <= 1e-9 * abs(old) for new, old in zip(found, saved, strict=True))
