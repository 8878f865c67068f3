"""`Pipe`, which runs stages on the devices of one process, and is an ordinary module to its caller.

It needs no process group and no pipeline. The forward issues the micro-batches in GPipe's order, and the GPUs
overlap because kernels are launched without waiting. Autograd then runs the backward by itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from batches.containers import tree
from trainpipe.stages import skips
from trainpipe.stages.balance import resolve_balance, stage_ranges
from trainpipe.stages.layers import Layers, build_sequential
from trainpipe.stages.pytrees import join, map_unique, row_counts, split
from trainpipe.stages.recompute import Checkpoint, Stage
from trainpipe.stages.topology import require_count
from trainpipe.streams import Handoff, Streams, streams_for


class Pipe(nn.Module):
    """Runs `layers` in stages of `balance` layers, one stage a device, on `chunks` micro-batches.

    `devices` defaults to the GPUs in order, or to the CPU where there are none. The output lies on the last
    stage's device. The state_dict is that of the unsplit nn.Sequential.
    """

    def __init__(
        self,
        layers: Layers,
        balance: Sequence[int] | str = "layers",
        chunks: int = 1,
        checkpoint: Checkpoint = "except_last",
        devices: Sequence[torch.device | str | int] | None = None,
        *,
        sample: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_count("chunks", chunks)
        model = build_sequential(layers, seed)
        skips.verify(use for index, layer in enumerate(model) for use in skips.uses_of(layer, index))
        offered = list(range(torch.cuda.device_count()) if devices is None else devices)
        self.chunks = chunks
        default_stages = min(len(offered), len(model)) or 1
        self.balance = resolve_balance(balance, model, default_stages, sample)
        if devices is None and not offered:
            offered = ["cpu"] * len(self.balance)
        if len(offered) < len(self.balance):
            raise ValueError(f"the balance {self.balance} needs {len(self.balance)} devices, not {offered}")
        self._streams = [streams_for(device) for device in offered[: len(self.balance)]]
        self.devices = [streams.device for streams in self._streams]
        groups = [[model[index] for index in indices] for indices in stage_ranges(self.balance)]
        self._stages = [Stage(group, checkpoint) for group in groups]
        _place(groups, self.devices)
        self._modules.update(model._modules)

    def forward(self, inputs: Any) -> Any:
        rows = tree.infer_rows(inputs)
        if rows is None:
            raise TypeError(
                f"Pipe needs a tensor with rows to split, but the input is {type(inputs).__name__}"
            )
        counts = row_counts(rows, min(self.chunks, rows) or 1)
        parts = split(tree.to_device(inputs, self.devices[0]), counts)
        # Slices of one tensor share its version counter, so an in-place layer needs copies.
        flights = [_Flight(map_unique(torch.Tensor.clone, part), self._streams[0]) for part in parts]
        for tick in clock(len(flights), len(self._stages)):
            # All of a tick's copies start before any of its kernels, so that neither waits for the other.
            arriving = [flights[part].send(self._stages[stage], self._streams[stage]) for part, stage in tick]
            for (part, stage), handoffs in zip(tick, arriving, strict=True):
                is_last = part == len(flights) - 1
                flights[part].run(self._stages[stage], self._streams[stage], handoffs, is_last)
        row_fractions = [count / (rows or 1) for count in counts]
        return join([flight.value for flight in flights], row_fractions)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_streams": None}  # Streams can be neither copied nor pickled.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._streams = [streams_for(device) for device in self.devices]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Refuse `to`, `cuda` and the like if they would move a stage to another device."""
        if any(fn(torch.empty(0, device=device)).device != device for device in self.devices):
            raise TypeError(f"a Pipe stays on its devices, {self.devices}; pass devices= to choose others")
        return super()._apply(fn, recurse)


def clock(parts: int, stages: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the (micro-batch, stage) pairs that can run at once, tick by tick.

    For three micro-batches and two stages they are:

        tick     0   1   2   3
        stage 0  m0  m1  m2
        stage 1      m0  m1  m2
    """
    for tick in range(parts + stages - 1):
        yield [(tick - stage, stage) for stage in range(stages) if 0 <= tick - stage < parts]


class _Flight:
    """One micro-batch on its way through the stages, with the tensors of its open skip connections."""

    def __init__(self, value: Any, streams: Streams) -> None:
        self.value = value
        self._skips: skips.Skips = {}
        # For each skip, and for the value under the key None, this has the device that made it, and a
        # Handoff, which marks the point in that device's stream at which it is complete.
        self._made: dict[skips.Key | None, tuple[Streams, Handoff[Any]]] = {
            None: (streams, streams.hand_off(value))
        }

    def send(self, stage: Stage, streams: Streams) -> list[Handoff[Any]]:
        """Start copying what `stage` needs. A skip goes straight to the device that pops it."""
        wanted = [(None, self.value), *stage.needs(self.value, self._skips).items()]
        by_source: dict[tuple[Streams, Handoff[Any]], dict[Any, Any]] = {}
        for key, value in wanted:
            by_source.setdefault(self._made[key], {})[key] = value
        return [_copy(pytree, source, made, streams) for (source, made), pytree in by_source.items()]

    def run(self, stage: Stage, streams: Streams, arriving: list[Handoff[Any]], is_last: bool) -> None:
        """Run a stage on the copies that `send` has started."""
        arrived = {key: value for handoff in arriving for key, value in handoff.take().items()}
        passing = {key: skip for key, skip in self._skips.items() if key not in arrived}
        with streams.enter_thread():
            value = arrived.pop(None)
            self.value, unpopped = stage(value, arrived, is_last)
        self._skips = passing | unpopped
        made_here = (streams, streams.hand_off((self.value, unpopped)))
        self._made = {key: self._made[key] for key in passing}
        self._made.update(dict.fromkeys([None, *unpopped], made_here))


def _copy(pytree: Any, source: Streams, made: Handoff[Any], target: Streams) -> Handoff[Any]:
    """Start copying a pytree to the target's device, once the work behind `made` is complete."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu and target.device.type == "cuda":
            tensor = tensor.pin_memory()  # A copy from unpinned memory would block the host.
        return tensor.to(target.device, non_blocking=not target.on_host)

    # A copy between GPUs holds up the current stream of both, so both switch to their copy streams.
    with source.on("copy"), target.on("copy"):
        made.take()
        return target.hand_off(map_unique(move, pytree))


def _place(stages: list[list[nn.Module]], devices: list[torch.device]) -> None:
    """Move each stage's layers to its device. Nothing is moved if a weight would need two devices."""
    device_of: dict[int, torch.device] = {}
    for layers, device in zip(stages, devices, strict=True):
        for parameter in nn.ModuleList(layers).parameters():
            if device_of.setdefault(id(parameter), device) != device:
                raise ValueError(
                    "layers that share weights must be on one device in a Pipe; StagedModel can tie them"
                )
    for layers, device in zip(stages, devices, strict=True):
        nn.ModuleList(layers).to(device)
