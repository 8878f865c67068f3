"""Skip connections: a tensor that one layer stashes and a later layer pops, in whatever stage that is.

A list of layers passes on only one value, which would rule out a U-Net. So a `@skippable` module's forward is
a generator that yields `stash` and `pop` commands. The stashed tensors wait in a dict, which travels from
stage to stage beside the value.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import nn

M = TypeVar("M", bound=type[nn.Module])


class Namespace:
    """Keeps apart the skip names of a repeated block. Two are equal only if they were given the same name."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def __eq__(self, other: object) -> bool:
        named = isinstance(other, Namespace) and self.name is not None and self.name == other.name
        return named or self is other

    def __hash__(self) -> int:
        return id(self) if self.name is None else hash(self.name)

    def __repr__(self) -> str:
        return "Namespace()" if self.name is None else f"Namespace({self.name!r})"


class Key(NamedTuple):
    """Identifies one skip connection, by its namespace and its name."""

    namespace: Any
    name: str

    def __str__(self) -> str:
        return repr(self.name) + ("" if self.namespace is None else " (in a namespace)")


Skips = dict[Key, Any]


class Use(NamedTuple):
    """One end of a skip connection: the layer's index, whether it stashes or pops, and the key."""

    layer: int
    stashes: bool
    key: Key


@dataclass(frozen=True)
class stash:
    """`yield stash(name, tensor)` hands a tensor, or None, to the layer that pops that name."""

    name: str
    tensor: Any


@dataclass(frozen=True)
class pop:
    """`value = yield pop(name)` takes what an earlier layer stashed."""

    name: str


class _ThreadSkips(threading.local):
    """The skips that layers on this thread have stashed and not yet popped."""

    def __init__(self) -> None:
        self.skips: Skips = {}  # An unsplit model uses this dict.


_this_thread = _ThreadSkips()


@contextmanager
def using_skips(skips: Skips) -> Iterator[None]:
    """Make the layers that run in this block stash into `skips`, and pop from it."""
    outer = _this_thread.skips
    _this_thread.skips = skips
    try:
        yield
    finally:
        _this_thread.skips = outer


def skippable(stash: Iterable[str] = (), pop: Iterable[str] = ()) -> Callable[[M], M]:
    """Declare the names that a module's forward stashes and pops, each once a call.

    The class gains `isolate(namespace, only=None)`, which moves an instance's names into a namespace.
    """
    stashed = _as_names(stash)
    popped = _as_names(pop)

    def decorate(cls: Any) -> Any:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"@skippable goes on a subclass of nn.Module, not on {cls!r}")
        original = cls.forward

        @functools.wraps(original)
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return _drive(self, original(self, *args, **kwargs))

        added = {"forward": forward, "isolate": _isolate, "_stashed": stashed, "_popped": popped}
        for name, value in added.items():
            setattr(cls, name, value)
        return cls

    return decorate


def _as_names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _isolate(self: Any, namespace: Namespace, only: Iterable[str] | None = None) -> Any:
    """Move this module's skip names into a namespace: all of them, or those in `only`."""
    declared = [*self._stashed, *self._popped]
    names = declared if only is None else _as_names(only)
    if unknown := [name for name in names if name not in declared]:
        raise ValueError(f"{type(self).__name__} cannot isolate {unknown}: it declares {declared}")
    self._namespaces = {**getattr(self, "_namespaces", {}), **dict.fromkeys(names, namespace)}
    return self


def _key(module: nn.Module, name: str) -> Key:
    return Key(vars(module).get("_namespaces", {}).get(name), name)


def _drive(module: Any, steps: Any) -> Any:
    """Run a skippable forward to its end, carry out the commands that it yields, and return its result."""
    not_yet_yielded = {(stash, name) for name in module._stashed} | {(pop, name) for name in module._popped}
    output = steps  # A forward with no `yield` in it has returned its result already.
    answer = None
    while isinstance(steps, Generator):
        try:
            command = steps.send(answer)
        except StopIteration as end:
            output = end.value
            break
        answer = _carry_out(module, command, not_yet_yielded)
    if not_yet_yielded:
        missed = ", ".join(sorted(f"{kind.__name__}({name!r})" for kind, name in not_yet_yielded))
        raise RuntimeError(f"{type(module).__name__} declares {missed}, but its forward did not yield that")
    return output


def _carry_out(module: nn.Module, command: Any, not_yet_yielded: set[Any]) -> Any:
    """Carry out one command and strike it from `not_yet_yielded`. Return what the `yield` evaluates to."""
    who = type(module).__name__
    if not isinstance(command, (stash, pop)):
        raise TypeError(f"{who} yielded {type(command).__name__}; it may only yield stash(...) and pop(...)")
    if (type(command), command.name) not in not_yet_yielded:
        what = f"{type(command).__name__}({command.name!r})"
        raise RuntimeError(f"{who} yielded {what} twice, or without declaring it in @skippable")
    not_yet_yielded.remove((type(command), command.name))
    key = _key(module, command.name)
    if isinstance(command, stash):
        _this_thread.skips[key] = command.tensor
        return None
    if key not in _this_thread.skips:
        raise RuntimeError(f"{who} pops {key}, which no earlier layer has stashed")
    return _this_thread.skips.pop(key)


def uses_of(layer: nn.Module, index: int) -> list[Use]:
    """Return what the layer at `index` and the modules inside it stash and pop."""
    uses = []
    for _, module in layer.named_modules(remove_duplicate=False):
        for stashes, attribute in ((True, "_stashed"), (False, "_popped")):
            for name in getattr(type(module), attribute, ()):
                uses.append(Use(index, stashes, _key(module, name)))
    return uses


def verify(uses: Iterable[Use]) -> None:
    """Raise unless each name is stashed once, and popped once by that layer or a later one."""
    ends: dict[Key, tuple[list[int], list[int]]] = {}
    for use in uses:
        stashers, poppers = ends.setdefault(use.key, ([], []))
        if use.stashes:
            stashers.append(use.layer)
        else:
            poppers.append(use.layer)
    faults = []
    for key, (stashers, poppers) in ends.items():
        if fault := _fault(stashers, poppers):
            faults.append(f"{key} is {fault}")
    if faults:
        raise ValueError(f"the skip connections do not pair up: {'; '.join(faults)}")


def _fault(stashers: list[int], poppers: list[int]) -> str | None:
    """Say what is wrong with a skip that these layers stash and pop, if anything is."""
    for verb, layers in (("stashed", stashers), ("popped", poppers)):
        if len(layers) > 1:
            return f"{verb} more than once, by layers {layers} (isolate each pair in a Namespace)"
    if not poppers:
        return f"stashed by layer {stashers[0]} but never popped"
    if not stashers:
        return f"popped by layer {poppers[0]} but never stashed"
    if poppers[0] < stashers[0]:
        return f"popped by layer {poppers[0]} before layer {stashers[0]} stashes it"
    return None
