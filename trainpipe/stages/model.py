"""Defines `StagedModel`, the module that builds and holds this rank's part of a list of layers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from trainpipe.comm.ranks import gather
from trainpipe.stages import skips
from trainpipe.stages.balance import resolve_balance, stage_ranges
from trainpipe.stages.inventory import Inventory, Report, first_uses
from trainpipe.stages.layers import LayerList, Layers
from trainpipe.stages.loss import Loss, unpack_pair
from trainpipe.stages.topology import Topology, on_every_rank, require_count
from trainpipe.streams import resolve
from trainpipe.tables.adapters.survey import spans_ranks


@dataclass(frozen=True)
class Partition:
    """What is needed to run this rank's part of a StagedModel.

    It is one attribute of the model, because the model's other names belong to the user's layers.
    """

    stages: dict[int, list[nn.Module]]  # The key is a stage's number among all ranks' stages.
    unpack: Callable[[Any], tuple[Any, Any]]  # It splits a batch into its inputs and its target.
    loss: Loss
    skip_keys: dict[skips.Key, skips.Key]  # This maps a skip connection's key here to the one all ranks know.
    # Tied parameters are keyed by the ranks that hold them. Every rank has every key, because all must create
    # each process group.
    tied: dict[tuple[int, ...], list[nn.Parameter]]
    of_other_ranks: list[weakref.ref[nn.Parameter]]
    placeholder: nn.Parameter  # An optimizer gets this on a rank that has nothing to train.

    def other_ranks_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of other ranks' layers that still exist in this process."""
        return [parameter for ref in self.of_other_ranks if (parameter := ref()) is not None]


class StagedModel(nn.Module):
    """Cuts `layers` into stages, and keeps this rank's. Every rank must construct it.

    Its state_dict has the keys that these layers have in the unsplit nn.Sequential. With several stages a
    rank, stage s runs on pipe rank s % pipe.

    Args:
        layers: Modules, functions or LayerSpecs, each of which takes the output of the one before.
        topology: Which rank runs which stage of which copy of the model.
        loss_fn: Called with the last layer's output, and with the target if it takes one.
        balance: The number of layers in each stage, or what to even out: "layers", "parameters" or "time".
        stages_per_rank: How many stages each rank runs. Interleaved schedules use several.
        sample: An input of the first layer, for balance="time".
        seed: It decides the initial weights of the LayerSpecs.
        front: A module that runs on the whole batch before the first layer. Sharded tables go here.
        unpack: It splits a batch into its inputs and its target.
        loss_reduction: Whether the loss is a "mean" or a "sum", if `loss_fn` does not show that itself.
        tied: Parameters that stay equal on all ranks that give them the same key.
    """

    def __init__(
        self,
        layers: Layers,
        topology: Topology,
        loss_fn: Callable[..., Any] | None = None,
        balance: Sequence[int] | str = "layers",
        *,
        stages_per_rank: int | None = None,
        sample: Any = None,
        seed: int = 0,
        front: nn.Module | None = None,
        unpack: Callable[[Any], tuple[Any, Any]] = unpack_pair,
        loss_reduction: Literal["mean", "sum"] | None = None,
        tied: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(topology, Topology):
            raise TypeError(f"the second argument must be a Topology, not {type(topology).__name__}")
        if not isinstance(front, nn.Module | None):
            raise TypeError(f"front must be a module, not {type(front).__name__}")
        self.topology = topology
        self.front = front
        loss = Loss(loss_fn, loss_reduction)
        listed = LayerList(layers, seed)
        self.balance = _agree_on_balance(balance, listed, topology, stages_per_rank, sample)
        inventory = Inventory(listed, tied or {})
        built: dict[int, nn.Module] = {}
        # These are this rank's stages, each as its number and the indices of its layers.
        ranges = list(enumerate(stage_ranges(self.balance)))[topology.pipe_rank :: topology.pipe]

        def build() -> Report:
            for index in (index for _, indices in ranges for index in indices):
                built[index] = listed.build(index)
                if spans_ranks(built[index]):
                    raise ValueError(f"layer {index} has tables that span all ranks; pass them as front=")
                inventory.add(built[index], index)
            return inventory.report

        reports = on_every_rank("building its layers", build)
        of_first_replica = reports[:: topology.data]  # `data` is the number of copies of the model.
        skips.verify(use for report in of_first_replica for use in report.skip_uses)
        in_front = set() if front is None else set(front.parameters())
        self.rank_partition = Partition(
            stages={stage: [built[index] for index in indices] for stage, indices in ranges},
            unpack=unpack,
            loss=loss,
            skip_keys=inventory.keys,
            tied={},
            of_other_ranks=[
                weakref.ref(parameter)
                for parameter in inventory.of_other_ranks()
                if parameter not in in_front
            ],
            placeholder=nn.Parameter(torch.empty(0)),
        )
        self._register(listed, built, inventory, reports)
        if topology.mesh is not None and topology.mesh.device_type != "cpu":
            # The layers move now, because some optimizers make their state when they are constructed.
            move_layers(self, resolve(topology.mesh.device_type))

    @classmethod
    def from_stage(
        cls,
        module: nn.Module | Sequence[nn.Module],
        topology: Topology,
        loss_fn: Callable[..., Any] | None = None,
        **options: Any,
    ) -> Self:
        """Build a model that the user has split. `module` is this rank's stage, or a list of its stages.

        Parameters that several ranks name with one key in `tied={key: parameter}` stay equal.
        """
        own_stages = list(module) if isinstance(module, (list, tuple)) else [module]
        # Other ranks' stages are never built here, so anything can stand in their places.
        layers: list[Any] = [nn.Identity()] * (len(own_stages) * topology.pipe)
        layers[topology.pipe_rank :: topology.pipe] = own_stages
        return cls(layers, topology, loss_fn, balance=[1] * len(layers), **options)

    def _register(
        self, listed: LayerList, built: dict[int, nn.Module], inventory: Inventory, reports: list[Report]
    ) -> None:
        """Make this rank's layers submodules, and find the parameters that it shares with other stages."""
        modules = dict(built)
        for identity, (first, holders) in first_uses(reports).items():
            if len(holders) % self.topology.data:
                raise ValueError(
                    f"{first.name} exists on ranks {holders} only; replicas must have the same layers"
                )
            parameter = inventory.parameters.get(identity)
            if len(holders) > self.topology.data:  # Several stages use it.
                tied = self.rank_partition.tied.setdefault(tuple(holders), [])
                if parameter is not None:
                    tied.append(parameter)
            if parameter is not None and first.layer not in built:
                # Checkpoints know a parameter by its first name, which must not depend on the topology.
                _register_at_path(
                    modules.setdefault(first.layer, nn.Module()), first.name.split(".")[1:], parameter
                )
        if taken := [name for name in listed.names if hasattr(self, name) or name == "loss_fn"]:
            raise ValueError(f"StagedModel uses the name {taken[0]!r} itself; give that layer another")
        for index, module in sorted(modules.items()):
            self.add_module(listed.names[index], module)
        loss_fn = self.rank_partition.loss.fn
        if isinstance(loss_fn, nn.Module) and self.topology.is_last_stage:
            self.add_module("loss_fn", loss_fn)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Return an iterator over this rank's parameters.

        If none of them trains, it adds an empty one, because optimizers refuse an empty list.
        """
        found = list(super().parameters(recurse))
        if recurse and not any(parameter.requires_grad for parameter in found):
            found.append(self.rank_partition.placeholder)
        return iter(found)

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return the state dict of the unsplit layers, on the CPU. Every rank must call this."""
        own = self.state_dict() if self.topology.data_rank == 0 else {}
        kept = {
            name: _on_host(value)
            for name, value in own.items()
            if not name.startswith(("front.", "loss_fn."))
        }
        return {name: value for part in gather(kept) for name, value in part.items()}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("a StagedModel runs through TrainPipelineStaged: call its progress() or predict()")


def move_layers(model: StagedModel, device: torch.device) -> None:
    """Move the layers to the device. A sharded `front` module stays where `trainpipe.shard` put it."""
    for name, module in model.named_children():
        if name != "front" or not spans_ranks(module):
            module.to(device)


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


def _register_at_path(module: nn.Module, path: list[str], parameter: nn.Parameter) -> None:
    """Register the parameter under this path of names, with empty modules for those on the way."""
    for name in path[:-1]:
        if name not in module._modules:
            module.add_module(name, nn.Module())
        module = module.get_submodule(name)
    module.register_parameter(path[-1], parameter)


def _agree_on_balance(
    balance: Sequence[int] | str,
    listed: LayerList,
    topology: Topology,
    stages_per_rank: int | None,
    sample: Any,
) -> list[int]:
    """Return the number of layers in each stage. Raise unless all ranks arrive at the same numbers."""
    if stages_per_rank is not None:
        require_count("stages_per_rank", stages_per_rank)
    stages = topology.pipe * (stages_per_rank or 1)

    def choose() -> list[int] | None:
        if balance == "time" and topology.rank:  # Timings differ between ranks, so one measures for all.
            return None
        return resolve_balance(balance, listed.layers, stages, sample)

    chosen = [counts for counts in on_every_rank("balancing the layers", choose) if counts is not None]
    if other := next((counts for counts in chosen if counts != chosen[0]), None):
        raise ValueError(f"the ranks disagree on the stages' layer counts: {chosen[0]} and {other}")
    if len(chosen[0]) % topology.pipe or (stages_per_rank and len(chosen[0]) != stages):
        wanted = stages if stages_per_rank else f"a multiple of pipe={topology.pipe}"
        raise ValueError(f"the balance {chosen[0]} has {len(chosen[0])} stages, but it needs {wanted}")
    return chosen[0]
