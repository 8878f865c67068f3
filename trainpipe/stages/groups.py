"""The process groups of a staged pipeline, and which ranks hold replicas of which parameters."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from trainpipe.comm.peers import Peers
from trainpipe.comm.watchdog import Watchdog
from trainpipe.dense.replicas import ReplicaGroup
from trainpipe.stages.model import StagedModel
from trainpipe.stages.wire import PipeGroups

# A failure cuts the watchdog's groups, so that no rank goes on waiting. That is why these are not the
# Topology's, which the user may still need. They cost threads and sockets, so pipelines share them.
_made: weakref.WeakKeyDictionary[Watchdog, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _mesh_group(model: StagedModel, peers: Peers, backend: str, dimension: str) -> dist.ProcessGroup:
    made, shape = _made.setdefault(peers.watchdog, {}), (model.topology.pipe, model.topology.data)
    if (key := (shape, backend, peers.timeout)) not in made:
        kind, names = "cpu" if backend == "gloo" else "cuda", ("pipe", "data")
        backends: Any = dict.fromkeys(names, backend)
        if backend == "gloo":  # a wait for a neighbour keeps the timeout that its group was made with
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout = timedelta(seconds=peers.timeout)
            backends["pipe"] = backend, options
        made[key] = init_device_mesh(kind, shape, mesh_dim_names=names, backend_override=backends)
        for group in made[key].get_all_groups():
            peers.watchdog.guard(group)
    return made[key].get_group(dimension)


def _group_of(ranks: tuple[int, ...], peers: Peers, backend: str) -> dist.ProcessGroup:
    """Every rank must ask, also those outside the group."""
    made = _made.setdefault(peers.watchdog, {})
    if (ranks, backend) not in made:
        made[ranks, backend] = dist.new_group(list(ranks), backend=backend)
        if peers.rank in ranks:
            peers.watchdog.guard(made[ranks, backend])
    return made[ranks, backend]


def pipe_groups(model: StagedModel, peers: Peers, backend: str) -> PipeGroups:
    return PipeGroups(*(_mesh_group(model, peers, name, "pipe") for name in (backend, "gloo")))


def replica_groups(
    model: StagedModel, parameters: Sequence[nn.Parameter], peers: Peers, backend: str
) -> list[ReplicaGroup]:
    """All ranks hold the front; a stage's replicas hold its layers; those of several stages, tied weights."""
    topology, everyone = model.topology, tuple(range(peers.size))
    replicas = tuple(topology.rank_of(topology.pipe_rank, replica) for replica in range(topology.data))
    groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {replicas: None, everyone: None}
    if 1 < len(replicas) < peers.size:
        groups[replicas] = _mesh_group(model, peers, backend, "data")
    holders = dict.fromkeys([] if model.front is None else model.front.parameters(), everyone)
    for ranks, tied in model.rank_partition.tied.items():
        groups[ranks] = None if ranks == everyone else _group_of(ranks, peers, backend)
        holders |= {parameter: ranks for parameter in tied if parameter not in holders}
    # An optimizer may hold more: other ranks' layers, if it was given the unsplit model.
    absent, dense = set(model.rank_partition.foreign_parameters()), set(parameters)
    holders |= {p: replicas for p in parameters if p not in holders and p not in absent}
    # One order on every rank, or two ranks could each wait for the other in different groups.
    return [
        ReplicaGroup(
            [p for p, held_by in holders.items() if held_by == ranks and p in dense], ranks, groups[ranks]
        )
        for ranks in sorted(groups)
        if peers.rank in ranks
    ]
