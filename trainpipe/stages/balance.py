"""Chooses where to cut a list of layers into stages. A *balance* is the number of layers in each stage.

The slowest stage sets the pace of all, so each function here evens out some measure of the layers' cost.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any

import torch
from torch import nn

from batches.containers import tree
from trainpipe.stages.layers import LayerList, Layers
from trainpipe.stages.pytrees import cut, unique_tensors
from trainpipe.stages.skips import Skips, using_skips
from trainpipe.stages.topology import require_count
from trainpipe.streams import resolve


def balance_by_layers(layers: Layers | int, stages: int) -> list[int]:
    """Give each stage the same number of layers. The first stages take what is left over."""
    count = layers if isinstance(layers, int) else len(LayerList(layers))
    _require_enough(count, stages)
    return [count // stages + (stage < count % stages) for stage in range(stages)]


def balance_by_cost(costs: Sequence[float], stages: int) -> list[int]:
    """Given each layer's cost, make the costliest stage as cheap as it can be, and then the others even."""
    _require_enough(len(costs), stages)
    if not all(0 <= cost < math.inf for cost in costs):
        raise ValueError(f"costs must be finite and not negative, but they are {list(costs)}")
    totals = torch.tensor([0.0, *accumulate(map(float, costs))], dtype=torch.float64, device="cpu")
    places = torch.arange(len(totals), device="cpu")
    # Entry [i, j] of these matrices is for a stage of the layers i to j - 1.
    layer_counts = places - places[:, None]
    stage_costs = (totals - totals[:, None]).where(layer_counts > 0, math.inf)

    # Entry j is the least cost of the costliest stage, when the stages so far have the first j layers.
    bottlenecks = stage_costs[0]
    for _ in range(stages - 1):
        bottlenecks = torch.maximum(bottlenecks[:, None], stage_costs).amin(0)

    # A sum of squares favours equal costs, and then, where layers cost nothing, equal counts. The tiny factor
    # makes the counts decide only between balances that are otherwise as good.
    cost_shares = stage_costs / (totals[-1] or 1)
    unevenness = cost_shares**2 + 1e-9 * (layer_counts / len(costs)) ** 2
    return _evenest_balance(unevenness.where(stage_costs <= bottlenecks[-1], math.inf), stages)


def _evenest_balance(unevenness: torch.Tensor, stages: int) -> list[int]:
    """Return the balance with the least total unevenness, by dynamic programming.

    Entry [i, j] is the unevenness of a stage of the layers i to j - 1.
    """
    least_sums = unevenness[0]
    starts_by_stage = []
    for _ in range(stages - 1):
        least_sums, starts = (least_sums[:, None] + unevenness).min(0)
        starts_by_stage.append(starts)
    # Go back from the last layer: each stage ends where the one after it starts.
    ends = [len(unevenness) - 1]
    for starts in reversed(starts_by_stage):
        ends.append(int(starts[ends[-1]]))
    return [end - start for start, end in pairwise([0, *reversed(ends)])]


def balance_by_parameters(layers: Layers, stages: int) -> list[int]:
    """Even out the parameters, frozen ones too. A LayerSpec is built on the meta device for that."""
    listed = LayerList(layers)
    with torch.device("meta"):
        modules = [listed.build(index) for index in range(len(listed))]
    sizes = [sum(parameter.numel() for parameter in module.parameters()) for module in modules]
    return balance_by_cost(sizes, stages)


def balance_by_time(
    layers: Layers, stages: int, sample: Any, *, device: torch.device | str = "cpu", repeats: int = 3
) -> list[int]:
    """Even out the time of a forward and backward on `sample`, an input of the first layer.

    It times copies of the layers, one at a time, so the model and the random state stay as they were.
    """
    listed = LayerList(layers)
    device = resolve(device)
    _require_enough(len(listed), stages)
    require_count("repeats", repeats)
    inputs = (tree.to_device(sample, device), Skips())
    seconds = []
    gpus = [] if device.index is None else [device]
    with torch.random.fork_rng(devices=gpus), torch.enable_grad():
        for index in range(len(listed)):
            layer = _copy(listed.build(index)).to(device).train()
            runs = [_time(layer, inputs, device) for _ in range(repeats + 1)]
            seconds.append(min(elapsed for elapsed, _ in runs[1:]))  # The first run only warms up.
            _, inputs = runs[-1]
    return balance_by_cost(seconds, stages)


def _copy(layer: nn.Module) -> nn.Module:
    """Return a deep copy of a layer that still pairs up with the skip connections of the others."""
    # A copied namespace would be another namespace, so deepcopy is told that these are copied already.
    shared = {}
    for module in layer.modules():
        for namespace in vars(module).get("_namespaces", {}).values():
            shared[id(namespace)] = namespace
    return copy.deepcopy(layer, shared)


def _time(layer: nn.Module, inputs: tuple[Any, Skips], device: torch.device) -> tuple[float, Any]:
    """Run a layer forward and backward on a value and its skips. Return the seconds and its result."""
    (value, skips), _ = cut(inputs)  # The backward must stop at this layer's inputs.
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = perf_counter()
    with using_skips(skips):
        result = (layer(value), skips)
    outputs = [tensor for tensor in unique_tensors(result) if tensor.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(tensor) for tensor in outputs])
    synchronize(device)
    return perf_counter() - start, result


def _require_enough(layers: int, stages: int) -> None:
    require_count("stages", stages)
    if layers < stages:
        raise ValueError(f"{layers} layers cannot fill {stages} stages; use fewer stages or split a layer")


def resolve_balance(
    balance: Sequence[int] | str, layers: Layers, stages: int, sample: Any = None
) -> list[int]:
    """Return the balance that a name stands for, or check the given one against the layers."""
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
    total = len(LayerList(layers))
    if sum(counts) != total:
        raise ValueError(f"the balance {counts} adds up to {sum(counts)}, but there are {total} layers")
    return counts


def stage_ranges(balance: Sequence[int]) -> list[range]:
    """Return the indices of each stage's layers."""
    return [range(start, end) for start, end in pairwise(accumulate(balance, initial=0))]
