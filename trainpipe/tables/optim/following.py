"""Keeping a learning-rate schedule independent of the plan.

torchrec's `fused_optimizer` has no group for a replicated or dense-kernel table, so whatever changes that
optimizer's rates misses such a table. Its rate is worked out from the groups that there are, on any rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from trainpipe.comm.peers import Peers
from trainpipe.tables.discover.survey import Survey
from trainpipe.tables.optimizers import parts, schedule_group
from trainpipe.tables.spec import Placed

Sample = tuple[float, float]  # a group's first rate, and its rate now

# These multiply every group's distance from `eta_min`, or from zero, by one factor.
_PROPORTIONAL = {
    *("LambdaLR", "MultiplicativeLR", "StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR"),
    *("PolynomialLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts"),
}
_ONE_RATE_FOR_ALL = {"WarmupOptimizer", "OneCycleLR", "CyclicLR"}


class Following:
    def __init__(self, found: Survey, optimizer: Any, given: list[Any], peers: Peers) -> None:
        self._peers, self._optimizer, self._schedulers = peers, optimizer, given
        self._followers: list[tuple[Placed, dict[str, Any], dict[str, Any]]] = []
        self._leaders: list[tuple[float, dict[str, Any]]] = []
        self._fused = [c.module.fused_optimizer for c in found.collections if c.sharded]
        for collection in (c for c in found.collections if c.sharded):
            for placed in collection.tables:
                if placed.rate is not None and placed.sparse is None:
                    own = schedule_group(collection.module, placed.table.name, placed.rate.declared)
                    self._followers.append((placed, own, group := {"lr": placed.rate.declared}))
                    placed.rate.follow(lambda group=group: group)  # type: ignore[misc]
                elif placed.rate is not None and placed.fused_group is not None:
                    self._leaders.append((placed.rate.declared, placed.fused_group))
        if self._followers and not any(p.sparse for p in found.tables) and self._covers(optimizer):
            inner = [part for part in parts(optimizer) if "lr" in getattr(part, "defaults", {})]
            self._leaders = [(float(part.defaults["lr"]), part.param_groups[0]) for part in inner[:1]]
        self._seen: list[Sample] = []

    def _covers(self, optimizer: Any) -> bool:
        return any(part is fused for part in parts(optimizer) for fused in self._fused)

    def _samples(self) -> list[Sample]:
        return [(first, float(group["lr"])) for first, group in self._leaders]

    def changed(self) -> bool:
        """If so on any rank, all call `catch_up`."""
        return bool(self._followers) and self._samples() != self._seen

    def accept(self) -> None:
        self._seen = self._samples()

    def catch_up(self) -> None:
        self.accept()
        samples = [sample for theirs in self._peers.gather(self._seen) for sample in theirs]
        for placed, own, group in self._followers:
            assert placed.rate is not None
            if "initial_lr" not in own:  # else it has a scheduler of its own
                group["lr"] = self._rate(placed.rate.declared, samples, placed.table.name)

    def _rate(self, declared: float, samples: list[Sample], table: str) -> float:
        if all(_close(first, now) for first, now in samples):
            return declared
        if twin := [now for first, now in samples if _close(first, declared)]:
            return twin[0]
        known = [
            s
            for each in self._schedulers
            for s in _flatten(each)
            if self._covers(getattr(s, "optimizer", None))
        ]
        floors = {getattr(scheduler, "eta_min", 0) for scheduler in known}
        first, now = max(samples)
        if len(floors) == 1 and all(type(scheduler).__name__ in _PROPORTIONAL for scheduler in known):
            floor = floors.pop()
            return floor + (declared - floor) * (now - floor) / (first - floor)
        setters = {type(each).__name__ for each in (*known, *parts(self._optimizer))}
        if setters & _ONE_RATE_FOR_ALL and all(_close(now, other) for _, other in samples):
            return now
        raise NotImplementedError(
            f'learning rates have changed, but torchrec\'s optimizer has no group for "{table}", '
            "which is not on a fused kernel, so its new rate is unknown; pass the scheduler to the pipeline, "
            "or schedule trainpipe.table_optimizer(model), which has a group for every table"
        )


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-7)  # torchrec rounds to float32


def _flatten(scheduler: Any) -> Iterator[Any]:
    """A SequentialLR's or ChainedScheduler's parts."""
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _flatten(part)
    if not hasattr(scheduler, "_schedulers"):
        yield scheduler
