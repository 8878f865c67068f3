"""What the ranks tell each other about the layers that they have built: skip connections and tied weights.

Each rank builds only its own layers, yet a weight or a skip connection may be shared with another rank's. A
Python object means nothing there, so each gets an *identity* from where it first appears in the list of
layers. StagedModel gathers every rank's `Report`, to check the skips and to find the weights that must stay
equal.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from trainpipe.stages.layers import Function, LayerList, LayerSpec, TiedLayerSpec
from trainpipe.stages.skips import Key, Namespace, Use, uses_of


class WeightUse(NamedTuple):
    """One layer's use of a parameter. Uses with the same `identity` are tied to each other."""

    layer: int
    name: str
    identity: Hashable
    shape: tuple[int, ...]


@dataclass
class Report:
    """The skip connections that one rank's layers begin and end, and the parameters that they use."""

    skip_uses: list[Use] = field(default_factory=list)
    weights: list[WeightUse] = field(default_factory=list)


class Inventory:
    """Lists the skip connections and the weights of this rank's layers as they are built.

    Attributes:
        report: What the other ranks are told.
        keys: For each skip's key on this rank, the key by which all ranks know it.
        parameters: This rank's parameters, by identity.
    """

    def __init__(self, listed: LayerList, tied: Mapping[str, nn.Parameter]) -> None:
        self._listed = listed
        self._identities: dict[nn.Parameter, Hashable] = {
            weight: ("tied", key) for key, weight in tied.items()
        }
        # A namespace keeps apart the skip connections of a repeated block, and its label is its identity.
        self._labels: dict[Namespace | None, Hashable] = {None: None}
        self.report = Report()
        self.keys: dict[Key, Key] = {}
        self.parameters: dict[Hashable, nn.Parameter] = {}
        # Every rank has the same list, so going through all of it gives the same identities everywhere.
        for index, layer in enumerate(listed.layers):
            for part in _parts(layer):
                self._identify(part, index)

    def _identify(self, part: Any, index: int) -> None:
        """Give an identity to each namespace and parameter in `part` that has none yet."""
        if isinstance(part, Namespace):
            self._label(part, index)
        elif isinstance(part, nn.Parameter):
            self._identities.setdefault(part, (index, len(self._identities)))
        elif isinstance(part, nn.Module):
            namespaces = [use.key.namespace for use in uses_of(part, index)]
            for inner in (*part.parameters(), *namespaces):
                self._identify(inner, index)

    def _label(self, namespace: Namespace | None, index: int) -> Hashable:
        """Return a namespace's identity, which is its name if it has one."""
        name = None if namespace is None else namespace.name
        label = (index, len(self._labels)) if name is None else name
        return self._labels.setdefault(namespace, label)

    def add(self, layer: nn.Module, index: int) -> None:
        """Add a layer that this rank has built. `index` is its place in the whole list."""
        for use in uses_of(layer, index):
            shared_key = Key(self._label(use.key.namespace, index), use.key.name)
            self.keys[use.key] = shared_key
            self.report.skip_uses.append(use._replace(key=shared_key))
        # A TiedLayerSpec with a forward_fn wraps its module, but has the parameters of the bare module.
        wrapped = isinstance(layer, Function) and isinstance(self._listed.layers[index], TiedLayerSpec)
        for name, parameter in layer.named_parameters():
            bare_name = name.removeprefix("module.") if wrapped else name
            identity = self._identities.setdefault(parameter, (self._listed.origin(index), bare_name))
            self.parameters[identity] = parameter
            full_name = f"{self._listed.names[index]}.{name}"
            self.report.weights.append(WeightUse(index, full_name, identity, tuple(parameter.shape)))

    def of_other_ranks(self) -> list[nn.Parameter]:
        """Return the parameters that exist in this process, but belong to other ranks' layers."""
        return [weight for weight, identity in self._identities.items() if identity not in self.parameters]


def _parts(layer: Any) -> Iterator[Any]:
    """Yield what a layer may share with others: a LayerSpec's arguments and namespaces, or else itself."""
    if isinstance(layer, LayerSpec):
        yield from layer.args
        yield from layer.kwargs.values()
        yield from (namespace for namespace, _ in layer.isolations)
    else:
        yield layer


def first_uses(reports: list[Report]) -> dict[Hashable, tuple[WeightUse, list[int]]]:
    """For each parameter, in the model's order, return its first use and the ranks that have a copy."""
    found: dict[Hashable, tuple[WeightUse, list[int]]] = {}
    uses = [(weight, rank) for rank, report in enumerate(reports) for weight in report.weights]
    for weight, rank in sorted(uses, key=lambda use: use[0].layer):
        first, ranks = found.setdefault(weight.identity, (weight, []))
        if weight.shape != first.shape:
            raise ValueError(
                f"{first.name} has the shape {list(first.shape)}, but its copy {weight.name} on rank {rank} "
                f"has {list(weight.shape)}"
            )
        ranks[:] = sorted({*ranks, rank})
    return found
