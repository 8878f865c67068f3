"""Gets, sets and compares the states of the three global random generators: torch's, Python's and NumPy's.

States travel as a dict with the keys "torch", "python" and "numpy", which is also how checkpoints store them.
"""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from trainpipe.streams import Streams

States = dict[str, Any]

# NumPy's Mersenne Twister keeps 624 words of 32 bits, followed by its position among them.
_MT19937_BYTES = 625 * 4
_last_numpy_state: tuple[bytes, Any] = (b"", None)


def get_states(streams: Streams) -> States:
    """Return the states of all global generators."""
    states = {"torch": streams.random_state(), "python": random.getstate()}
    # The project runs without NumPy, and a program that has not imported it cannot have drawn from it.
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = numpy.random.get_state()
    return states


def get_python_and_numpy_states() -> States:
    """Return the states of these two generators alone. This is quick enough to call for every batch."""
    states = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = _cached_numpy_state(numpy)
    return states


def _cached_numpy_state(numpy: Any) -> Any:
    """Return NumPy's state. `get_state` takes 30 microseconds, so it is called only after a change."""
    global _last_numpy_state
    generator = numpy.random.get_bit_generator()
    if not isinstance(generator, numpy.random.MT19937):
        return numpy.random.get_state()
    memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    last_memory, state = _last_numpy_state
    if memory != last_memory:
        state = numpy.random.get_state()
        _last_numpy_state = (memory, state)
    return state


def set_states(streams: Streams, states: Mapping[str, Any]) -> None:
    """Set the generators that `states` names. A state that went through JSON has lists for its tuples."""
    if "torch" in states:
        streams.set_random_state(states["torch"])
    if "python" in states:
        version, words, spare_gaussian = states["python"]
        random.setstate((version, tuple(words), spare_gaussian))
    if "numpy" in states and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(states["numpy"]))


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> set[str]:
    """Return the names of the generators that have a state in both, and not the same one."""
    return {name for name in before.keys() & after.keys() if not _same(name, before[name], after[name])}


def _same(name: str, before: Any, after: Any) -> bool:
    if before is after:
        return True
    if name == "torch":
        return all(map(torch.equal, before, after))
    if name == "python":
        # The state is a version, the generator's words, and a spare Gaussian. Any draw changes the words.
        return tuple(before[1]) == tuple(after[1])
    if isinstance(before, dict):  # The user has given NumPy another bit generator.
        return repr(before) == repr(after)
    _, words_before, position_before, *_ = before
    _, words_after, position_after, *_ = after
    return position_before == position_after and bool((words_before == words_after).all())
