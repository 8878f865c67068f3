"""The entries of a staged model's list of layers: modules, functions, and specs.

A spec is a recipe for a module. It lets each rank build only its own layers, so that a model which is too
large for one process never exists in one.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import nn

from trainpipe.stages.skips import Namespace


class LayerSpec:
    """A layer that is built as `cls(*args, **kwargs)`, on the rank that runs it."""

    def __init__(self, cls: Callable[..., nn.Module], /, *args: Any, **kwargs: Any) -> None:
        if isinstance(cls, nn.Module) or not callable(cls):
            raise TypeError(
                f"LayerSpec takes a class and its arguments, not an instance of {type(cls).__name__}"
            )
        self.cls = cls
        self.args = args
        self.kwargs = kwargs
        self.isolations: list[tuple[Namespace, Iterable[str] | None]] = []

    def isolate(self, namespace: Namespace, only: Iterable[str] | None = None) -> Self:
        """Have `isolate` called, with these arguments, on the skippable module that this spec builds."""
        self.isolations.append((namespace, only))
        return self

    def build(self) -> nn.Module:
        """Construct the layer."""
        module: Any = self.cls(*self.args, **self.kwargs)
        for namespace, only in self.isolations:
            module.isolate(namespace, only)
        return as_module(module)

    def __repr__(self) -> str:
        class_name = getattr(self.cls, "__name__", repr(self.cls))
        keywords = [f"{name}={value!r}" for name, value in self.kwargs.items()]
        arguments = ", ".join([class_name, *map(repr, self.args), *keywords])
        return f"{type(self).__name__}({arguments})"


class TiedLayerSpec(LayerSpec):
    """A spec whose module is shared by all specs with the same `key`, in whichever stages they stand.

    `forward_fn(module, x)` replaces the module's forward at this place in the list.
    """

    def __init__(
        self,
        key: str,
        cls: Callable[..., nn.Module],
        /,
        *args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(cls, *args, **kwargs)
        self.key = key
        self.forward_fn = forward_fn


Layer = nn.Module | LayerSpec | Callable[[Any], Any]
Layers = nn.Sequential | Iterable[Layer]


class Function(nn.Module):
    """A module that calls a function: as `fn(x)`, or as `fn(module, x)` if it was given a `module`."""

    def __init__(self, fn: Callable[..., Any], module: nn.Module | None = None) -> None:
        super().__init__()
        self.fn = fn
        self.module = module

    def forward(self, value: Any) -> Any:
        return self.fn(value) if self.module is None else self.fn(self.module, value)

    def extra_repr(self) -> str:
        return getattr(self.fn, "__name__", repr(self.fn))


def as_module(layer: Any) -> nn.Module:
    """Return a module or a function as a module. DDP is taken off, as the pipeline sums gradients itself."""
    if isinstance(layer, nn.parallel.DistributedDataParallel):
        return layer.module
    return layer if isinstance(layer, nn.Module) else Function(layer)


class LayerList:
    """A checked list of layers, which builds them one by one. `names` are those of an nn.Sequential."""

    def __init__(self, layers: Layers, seed: int = 0) -> None:
        if not isinstance(layers, Iterable):
            raise TypeError(
                f"layers must be an nn.Sequential or a list, not {type(layers).__name__}; "
                "StagedModel.from_stage takes a module that is one rank's stage"
            )
        self.layers: list[Any] = list(layers)
        if isinstance(layers, nn.Sequential):
            # named_children() would leave out the second place of a module that stands twice.
            self.names = list(vars(layers)["_modules"])
        else:
            self.names = [str(index) for index in range(len(self.layers))]
        self._seed = seed
        self._tied: dict[int, nn.Module] = {}
        if not self.layers:
            raise ValueError("a model needs at least one layer")
        for index, layer in enumerate(self.layers):
            if isinstance(layer, type) or not (callable(layer) or isinstance(layer, LayerSpec)):
                raise TypeError(f"layer {index} is {layer!r}; it must be a module, a function or a LayerSpec")

    def __len__(self) -> int:
        return len(self.layers)

    def origin(self, index: int) -> int:
        """Return the place of the first spec that the layer at `index` is tied to, or else `index` itself."""
        layer = self.layers[index]
        if isinstance(layer, TiedLayerSpec):
            for earlier_index, earlier in enumerate(self.layers[:index]):
                if isinstance(earlier, TiedLayerSpec) and earlier.key == layer.key:
                    return earlier_index
        return index

    def build(self, index: int) -> nn.Module:
        """Return the layer at `index` as a module, constructing it if it is a spec."""
        layer = self.layers[index]
        if not isinstance(layer, LayerSpec):
            return as_module(layer)
        if not isinstance(layer, TiedLayerSpec):
            return self._build_seeded(index)
        origin = self.origin(index)
        if origin not in self._tied:
            self._tied[origin] = self._build_seeded(origin)
        module = self._tied[origin]
        return Function(layer.forward_fn, module) if layer.forward_fn else module

    def _build_seeded(self, index: int) -> nn.Module:
        """Build a spec with weights that depend only on the seed and its place. The random state is kept."""
        digest = hashlib.blake2b(f"{self._seed}/{index}".encode(), digest_size=4).digest()
        # A GPU's generator would give other numbers than the CPU's.
        device = "meta" if torch.get_default_device().type == "meta" else "cpu"
        with torch.random.fork_rng(devices=[]), torch.device(device):
            torch.default_generator.manual_seed(int.from_bytes(digest))
            return self.layers[index].build()


def build_sequential(layers: Layers, seed: int = 0) -> nn.Sequential:
    """Return the unsplit model, with the initial weights and state_dict keys of these layers' StagedModel."""
    listed = LayerList(layers, seed)
    model = nn.Sequential()
    for index, name in enumerate(listed.names):
        model.add_module(name, listed.build(index))
    return model
