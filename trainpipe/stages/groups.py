"""Makes the process groups of a staged pipeline: for messages between stages, and for summing gradients.

Making a group is a collective, so all ranks call these functions in the same order. A *replica* is one copy
of the whole model. The topology's dimension "pipe" runs along its stages, and "data" across the replicas.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from trainpipe.comm.groups import connect_watched
from trainpipe.comm.peers import Peers
from trainpipe.comm.watchdog import Watchdog
from trainpipe.dense.replicas import ReplicaGroup
from trainpipe.stages.model import StagedModel
from trainpipe.stages.wire import PipeGroups

# When a rank fails, the watchdog (comm/watchdog.py) closes these groups, so that no rank goes on waiting.
# That is why they are not the Topology's own, which the user may still need. They cost threads and sockets,
# so pipelines share them.
_made: weakref.WeakKeyDictionary[Watchdog, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _mesh_group(model: StagedModel, peers: Peers, backend: str, dimension: str) -> dist.ProcessGroup:
    """Return this rank's group along one dimension of the topology, which is "pipe" or "data"."""
    made = _made.setdefault(peers.watchdog, {})
    shape = (model.topology.pipe, model.topology.data)
    key = (shape, backend, peers.timeout)
    if key not in made:
        device_type = "cpu" if backend == "gloo" else "cuda"
        names = ("pipe", "data")
        backends: Any = dict.fromkeys(names, backend)
        if backend == "gloo":
            # A wait for a neighbouring stage has the timeout that its group was made with.
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout = timedelta(seconds=peers.timeout)
            backends["pipe"] = (backend, options)
        make = partial(init_device_mesh, device_type, shape, mesh_dim_names=names, backend_override=backends)
        made[key] = connect_watched(make, peers.timeout)
        for group in made[key].get_all_groups():
            peers.watchdog.guard(group)
    return made[key].get_group(dimension)


def _group_of(ranks: tuple[int, ...], peers: Peers, backend: str) -> dist.ProcessGroup:
    """Return the group of these ranks. Every rank must ask for it, also those outside the group."""
    made = _made.setdefault(peers.watchdog, {})
    if (ranks, backend) not in made:
        make = partial(dist.new_group, list(ranks), backend=backend)
        made[ranks, backend] = connect_watched(make, peers.timeout)
        if peers.rank in ranks:
            peers.watchdog.guard(made[ranks, backend])
    return made[ranks, backend]


def pipe_groups(model: StagedModel, peers: Peers, backend: str) -> PipeGroups:
    """Return the groups over which the stages of this rank's replica send each other messages."""
    payload = _mesh_group(model, peers, backend, "pipe")
    metadata = _mesh_group(model, peers, "gloo", "pipe")
    return PipeGroups(payload, metadata)


def replica_groups(
    model: StagedModel, parameters: Sequence[nn.Parameter], peers: Peers, backend: str
) -> list[ReplicaGroup]:
    """Group this rank's dense parameters by the ranks over which their gradients are summed.

    All ranks have a copy of `model.front`, the module that runs before the first layer. The replicas of a
    stage have copies of its layers. A tied weight has copies on the replicas of every stage that uses it.
    """
    topology = model.topology
    everyone = tuple(range(peers.size))
    replicas = tuple(topology.rank_of(topology.pipe_rank, replica) for replica in range(topology.data))
    # A single rank needs no process group, and all ranks together use the pipeline's own.
    groups: dict[tuple[int, ...], dist.ProcessGroup | None] = {replicas: None, everyone: None}
    if 1 < len(replicas) < peers.size:
        groups[replicas] = _mesh_group(model, peers, backend, "data")

    ranks_of: dict[nn.Parameter, tuple[int, ...]] = {}
    if model.front is not None:
        ranks_of.update(dict.fromkeys(model.front.parameters(), everyone))
    for ranks, tied in model.rank_partition.tied.items():
        groups[ranks] = None if ranks == everyone else _group_of(ranks, peers, backend)
        for parameter in tied:
            ranks_of.setdefault(parameter, ranks)
    # An optimizer that was given the unsplit model also has other ranks' layers, which are not summed here.
    of_other_ranks = set(model.rank_partition.other_ranks_parameters())
    for parameter in parameters:
        if parameter not in of_other_ranks:
            ranks_of.setdefault(parameter, replicas)

    dense = set(parameters)
    result = []
    # The order is the same on every rank, or two ranks could each wait for the other in different groups.
    for ranks in sorted(groups):
        if peers.rank in ranks:
            members = [each for each in ranks_of if ranks_of[each] == ranks and each in dense]
            result.append(ReplicaGroup(members, ranks, groups[ranks]))
    return result
