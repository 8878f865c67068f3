"""`Topology`, which lays the ranks out as a grid and so says which rank runs which stage of which replica.

A *replica* is one copy of the whole model, which takes a rank for each stage and trains on its own rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sized
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DistributedSampler

from trainpipe.comm.groups import connect
from trainpipe.comm.ranks import gather, uses_nccl
from trainpipe.errors import RankError, describe
from trainpipe.streams import resolve

T = TypeVar("T")

_SECONDS_TO_CONNECT = 1800.0  # This is as long as a pipeline waits for a rank by default.


def require_count(name: str, value: object) -> None:
    """Raise unless the argument of this name is a whole number, 1 or more."""
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}")


class Topology:
    """The ranks as a grid of `pipe` stages by `data` replicas. A size that is left out is the one that fits.

    The replicas of a stage have neighbouring ranks, so that the heaviest traffic, their all-reduce, stays on
    one machine. Every rank must construct it. `mesh` and the groups are None where there is no process group.
    `pipe_rank` says which stage this rank runs, and `data_rank` of which replica.
    """

    def __init__(self, pipe: int | None = None, data: int | None = None) -> None:
        joined = dist.is_initialized()
        self.rank = dist.get_rank() if joined else 0
        self.world_size = dist.get_world_size() if joined else 1
        self.pipe, self.data = _fit(pipe, data, self.world_size)
        self.pipe_rank, self.data_rank = divmod(self.rank, self.data)
        self.mesh: DeviceMesh | None = None
        if joined:
            kind = "cuda" if uses_nccl() else "cpu"
            make = partial(init_device_mesh, kind, (self.pipe, self.data), mesh_dim_names=("pipe", "data"))
            self.mesh = connect(make, _SECONDS_TO_CONNECT)

    @property
    def is_first_stage(self) -> bool:
        return self.pipe_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipe_rank == self.pipe - 1

    @property
    def pipe_group(self) -> dist.ProcessGroup | None:
        """The process group of all stages of this rank's replica."""
        return None if self.mesh is None else self.mesh.get_group("pipe")

    @property
    def data_group(self) -> dist.ProcessGroup | None:
        """The process group of all replicas of this rank's stage."""
        return None if self.mesh is None else self.mesh.get_group("data")

    def rank_of(self, pipe_rank: int, data_rank: int) -> int:
        """Return the global rank that runs this stage of this replica."""
        if not (0 <= pipe_rank < self.pipe and 0 <= data_rank < self.data):
            raise ValueError(f"({pipe_rank}, {data_rank}) is outside pipe={self.pipe}, data={self.data}")
        return pipe_rank * self.data + data_rank

    def sampler(self, dataset: Sized, **options: Any) -> DistributedSampler[int]:
        """Return a DistributedSampler over the replicas, so that all stages of one get the same rows."""
        rows: Any = dataset
        return DistributedSampler(rows, num_replicas=self.data, rank=self.data_rank, **options)

    def check(self, timeout: float = 60.0) -> None:
        """Send a message over every link that training uses. Raise a RankError that names one that fails."""
        if self.pipe > 1:
            # The last stage talks to the first as well, because interleaved schedules wrap around.
            before = (self.pipe_rank - 1) % self.pipe
            after = (self.pipe_rank + 1) % self.pipe
            self._check_link(before, after, timeout)
            self._check_link(after, before, timeout)
        if self.data > 1:
            count = self._tensor(1)
            what = f"the all-reduce among the replicas of stage {self.pipe_rank}"
            self._await(what, lambda: [dist.all_reduce(count, group=self.data_group, async_op=True)], timeout)
            self._expect(what, count, self.data)

    def _check_link(self, source_stage: int, destination_stage: int, timeout: float) -> None:
        """Receive from one stage of this replica while sending to another."""
        source = self.rank_of(source_stage, self.data_rank)
        destination = self.rank_of(destination_stage, self.data_rank)
        heard = self._tensor(-1)
        operations = [
            dist.P2POp(dist.irecv, heard, source, self.pipe_group),
            dist.P2POp(dist.isend, self._tensor(self.rank), destination, self.pipe_group),
        ]
        what = f"the link from rank {source}, or to rank {destination},"
        self._await(what, lambda: dist.batch_isend_irecv(operations), timeout)
        self._expect(what, heard, source)

    def _tensor(self, value: int) -> torch.Tensor:
        assert self.mesh is not None
        return torch.tensor([value], device=resolve(self.mesh.device_type))

    def _await(self, what: str, start: Any, timeout: float) -> None:
        try:
            for work in start():
                work.wait(timedelta(seconds=timeout))
        except RuntimeError as error:
            raise RankError(f"rank {self.rank}: {what} does not work: {error}") from error

    def _expect(self, what: str, tensor: torch.Tensor, expected: int) -> None:
        if tensor.item() != expected:
            raise RankError(f"rank {self.rank}: {what} delivered {tensor.item()} instead of {expected}")

    def __repr__(self) -> str:
        return f"Topology(pipe={self.pipe}, data={self.data}) at ({self.pipe_rank}, {self.data_rank})"


def on_every_rank(doing: str, work: Callable[[], T]) -> list[T]:
    """Return every rank's result of `work`. If it fails on one, all raise, and none is left waiting."""
    try:
        result = work()
    except Exception as error:
        gather((describe(error), None))
        raise
    outcomes: list[tuple[str | None, Any]] = gather((None, result))
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise RankError(f"rank {rank} failed while {doing}: {failure}")
    return [result for _, result in outcomes]


def _fit(pipe: int | None, data: int | None, world_size: int) -> tuple[int, int]:
    """Return the numbers of stages and of replicas, with any that was left out filled in."""
    given = {name: size for name, size in (("pipe", pipe), ("data", data)) if size is not None}
    for name, size in given.items():
        require_count(name, size)
    pipe = pipe or world_size // (data or 1)
    data = data or world_size // pipe
    if pipe * data != world_size:
        shape = ", ".join(f"{name}={size}" for name, size in given.items())
        advice = ""
        if not dist.is_initialized():
            advice = "; start ranks with torchrun and call init_distributed() first"
        raise ValueError(
            f"Topology({shape}) does not fit the world size of {world_size}: "
            f"pipe x data must equal it{advice}"
        )
    return pipe, data
