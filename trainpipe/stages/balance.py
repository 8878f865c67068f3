"""Where to cut a list of layers. A balance is the number of layers in each stage."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any

import torch
from torch import nn

from batches import tree
from trainpipe.stages.layers import LayerList, Layers
from trainpipe.stages.pytrees import cut, unique_tensors
from trainpipe.stages.skips import Skips, holding
from trainpipe.stages.topology import require_count
from trainpipe.streams import resolve


def balance_by_layers(layers: Layers | int, stages: int) -> list[int]:
    """As many layers in each stage; the first stages take what is left over."""
    count = layers if isinstance(layers, int) else len(LayerList(layers))
    _require_enough(count, stages)
    return [count // stages + (stage < count % stages) for stage in range(stages)]


def balance_by_cost(costs: Sequence[float], stages: int) -> list[int]:
    """The cut whose dearest stage is cheapest, given each layer's cost; among those, the most even."""
    _require_enough(len(costs), stages)
    if not all(0 <= cost < math.inf for cost in costs):
        raise ValueError(f"costs must be finite and not negative, but they are {list(costs)}")
    totals = torch.tensor([0.0, *accumulate(map(float, costs))], dtype=torch.float64, device="cpu")
    places = torch.arange(len(totals), device="cpu")
    # spans[i, j] is the cost of a stage of layers i to j - 1.
    spans = (totals - totals[:, None]).where(places > places[:, None], math.inf)
    dearest = spans[0]
    for _ in range(stages - 1):
        dearest = torch.maximum(dearest[:, None], spans).amin(0)
    # Squares favour equal costs, and then, where layers cost nothing, equal counts.
    unevenness = (spans / (totals[-1] or 1)) ** 2 + 1e-9 * ((places - places[:, None]) / len(costs)) ** 2
    return _cheapest_path(unevenness.where(spans <= dearest[-1], math.inf), stages)


def _cheapest_path(prices: torch.Tensor, stages: int) -> list[int]:
    best, starts = prices[0], []
    for _ in range(stages - 1):
        best, start = (best[:, None] + prices).min(0)
        starts.append(start)
    cuts = [len(prices) - 1]
    for start in reversed(starts):
        cuts.append(int(start[cuts[-1]]))
    return [end - start for start, end in pairwise([0, *reversed(cuts)])]


def balance_by_parameters(layers: Layers, stages: int) -> list[int]:
    """Even out the parameters, frozen ones too. Specs are counted on the meta device, without memory."""
    listed = LayerList(layers)
    with torch.device("meta"):
        modules = [listed.build(index) for index in range(len(listed))]
    return balance_by_cost([sum(p.numel() for p in module.parameters()) for module in modules], stages)


def balance_by_time(
    layers: Layers, stages: int, sample: Any, *, device: torch.device | str = "cpu", repeats: int = 3
) -> list[int]:
    """Even out the time of a forward and backward on `sample`, an input of the first layer.

    ReplicaGroup of the layers run, one at a time: the model and the random state are left as they were.
    """
    listed, device = LayerList(layers), resolve(device)
    _require_enough(len(listed), stages)
    require_count("repeats", repeats)
    state, seconds = (tree.to_device(sample, device), Skips()), []
    with torch.random.fork_rng(devices=[] if device.index is None else [device]), torch.enable_grad():
        for index in range(len(listed)):
            layer = _copy(listed.build(index)).to(device).train()
            runs = [_time(layer, state, device) for _ in range(repeats + 1)]
            seconds.append(min(elapsed for elapsed, _ in runs[1:]))  # the first run warms up
            state = runs[-1][1]
    return balance_by_cost(seconds, stages)


def _copy(layer: nn.Module) -> nn.Module:
    # A copied namespace would be another namespace.
    spaces = [space for module in layer.modules() for space in vars(module).get("_namespaces", {}).values()]
    return copy.deepcopy(layer, {id(space): space for space in spaces})


def _time(layer: nn.Module, state: tuple[Any, Skips], device: torch.device) -> tuple[float, Any]:
    (value, skips), _ = cut(state)
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = perf_counter()
    with holding(skips):
        state = layer(value), skips
    if outputs := [tensor for tensor in unique_tensors(state) if tensor.requires_grad]:
        torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])
    synchronize(device)
    return perf_counter() - start, state


def _require_enough(layers: int, stages: int) -> None:
    require_count("stages", stages)
    if layers < stages:
        raise ValueError(f"{layers} layers cannot fill {stages} stages; use fewer stages or split a layer")


def resolve_balance(
    balance: Sequence[int] | str, layers: Layers, stages: int, sample: Any = None
) -> list[int]:
    """The balance that a name stands for, or the given one, checked against the layers."""
    if balance == "layers":
        return balance_by_layers(layers, stages)
    if balance == "parameters":
        return balance_by_parameters(layers, stages)
    if balance == "time":
        if sample is None:
            raise ValueError(
                'balance="time" needs sample=, an input of the first layer to time the layers on'
            )
        device = next((tensor.device for tensor in tree.tensors(sample)), "cpu")
        return balance_by_time(layers, stages, sample, device=device)
    if isinstance(balance, str) or not isinstance(balance, Sequence):
        raise ValueError(f'balance must be layer counts, "layers", "parameters" or "time", not {balance!r}')
    for count in balance:
        require_count(f"each entry of the balance {list(balance)}", count)
    counts = [int(count) for count in balance]
    if sum(counts) != (count := len(LayerList(layers))):
        raise ValueError(f"the balance {counts} adds up to {sum(counts)}, but there are {count} layers")
    return counts


def stage_ranges(balance: Sequence[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise(accumulate(balance, initial=0))]
