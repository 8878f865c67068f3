"""What the ranks tell each other about the layers they have built: skip connections and tied weights.

A Python object means nothing on another rank, so each is named by where it first appears in the list.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from trainpipe.stages.layers import Function, LayerList, LayerSpec, TiedLayerSpec
from trainpipe.stages.skips import Key, Namespace, Use, uses_of


class Weight(NamedTuple):
    """One use of a parameter. Those with one `identity` are tied."""

    layer: int
    name: str
    identity: Hashable
    shape: tuple[int, ...]


@dataclass
class Report:
    """What one rank's layers stash, pop and hold."""

    uses: list[Use] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)


class Inventory:
    """Lists the skips and the weights of this rank's layers as they are built."""

    def __init__(self, listed: LayerList, tied: Mapping[str, nn.Parameter]) -> None:
        self._listed = listed
        self._identities: dict[nn.Parameter, Hashable] = {
            weight: ("tied", key) for key, weight in tied.items()
        }
        self._labels: dict[Namespace | None, Hashable] = {None: None}
        self.report = Report()
        self.keys: dict[Key, Key] = {}  # this rank's keys, and what other ranks call them
        self.parameters: dict[Hashable, nn.Parameter] = {}
        for index, layer in enumerate(listed.layers):
            for part in _parts(layer):
                self._meet(part, index)

    def _meet(self, part: Any, index: int) -> None:
        if isinstance(part, Namespace):
            self._label(part, index)
        elif isinstance(part, nn.Parameter):
            self._identities.setdefault(part, (index, len(self._identities)))
        elif isinstance(part, nn.Module):
            for inner in (*part.parameters(), *(use.key.namespace for use in uses_of(part, index))):
                self._meet(inner, index)

    def _label(self, namespace: Namespace | None, index: int) -> Hashable:
        name = None if namespace is None else namespace.name
        return self._labels.setdefault(namespace, (index, len(self._labels)) if name is None else name)

    def add(self, layer: nn.Module, index: int) -> None:
        for use in uses_of(layer, index):
            self.keys[use.key] = Key(self._label(use.key.namespace, index), use.key.name)
            self.report.uses.append(use._replace(key=self.keys[use.key]))
        wrapped = isinstance(layer, Function) and isinstance(self._listed.layers[index], TiedLayerSpec)
        for name, parameter in layer.named_parameters():
            own = self._listed.origin(index), name.removeprefix("module.") if wrapped else name
            identity = self._identities.setdefault(parameter, own)
            self.parameters[identity] = parameter
            full_name = f"{self._listed.names[index]}.{name}"
            self.report.weights.append(Weight(index, full_name, identity, tuple(parameter.shape)))

    def foreign(self) -> list[nn.Parameter]:
        """The parameters that exist in this process, but belong to other ranks' layers."""
        return [weight for weight, identity in self._identities.items() if identity not in self.parameters]


def _parts(layer: Any) -> Iterator[Any]:
    if isinstance(layer, LayerSpec):
        yield from (*layer.args, *layer.kwargs.values(), *(namespace for namespace, _ in layer.isolations))
    else:
        yield layer


def first_uses(reports: list[Report]) -> dict[Hashable, tuple[Weight, list[int]]]:
    """For each parameter, in the model's order: its first use, and the ranks that hold it."""
    found: dict[Hashable, tuple[Weight, list[int]]] = {}
    uses = [(weight, rank) for rank, report in enumerate(reports) for weight in report.weights]
    for weight, rank in sorted(uses, key=lambda use: use[0].layer):
        first, holders = found.setdefault(weight.identity, (weight, []))
        if weight.shape != first.shape:
            raise ValueError(
                f"{first.name} has the shape {list(first.shape)}, but its copy {weight.name} on rank {rank} "
                f"has {list(weight.shape)}"
            )
        holders[:] = sorted({*holders, rank})
    return found
