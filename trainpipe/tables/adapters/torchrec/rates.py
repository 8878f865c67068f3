"""Makes a learning-rate schedule reach every table, whatever torchrec's sharding plan is.

torchrec's `fused_optimizer` has no group for a replicated or dense-kernel table, so whatever changes that
optimizer's rates misses such a table. Such a table is a *follower*: its rate is worked out from those of the
*leaders*, which are the parameter groups that do exist, on any rank.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from trainpipe.comm.peers import Peers
from trainpipe.tables.adapters.collection import Collection, leaves_attribute
from trainpipe.tables.optim.declarations import parts
from trainpipe.tables.optim.rates import ParamGroup, Rate, same_rate
from trainpipe.tables.table import ShardedTable

# These multiply every group's distance from `eta_min`, or from zero, by one factor.
_PROPORTIONAL = {
    *("LambdaLR", "MultiplicativeLR", "StepLR", "MultiStepLR", "ConstantLR", "LinearLR", "ExponentialLR"),
    *("PolynomialLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts"),
}
_ONE_RATE_FOR_ALL = {"WarmupOptimizer", "OneCycleLR", "CyclicLR"}


class _Sample(NamedTuple):
    """The initial and the current learning rate of one parameter group."""

    first: float
    now: float


class _Follower(NamedTuple):
    """A table that has no group in torchrec's optimizer."""

    name: str
    rate: Rate


def fused_optimizer_of(module: Any, table: ShardedTable) -> Any:
    """Return torchrec's optimizer of the table's kernel, on a rank that has a shard on a fused kernel."""
    key = f"{leaves_attribute(module)}.{table.name}.weight"
    return next((each for _, each in module.fused_optimizer.optimizers if key in each.params), None)


class RateFollower:
    """Notices when the leaders change their rates, and changes the followers' rates to match."""

    def __init__(
        self, collections: Sequence[Collection], optimizer: Any, schedulers: list[Any], peers: Peers
    ) -> None:
        self._peers = peers
        self._optimizer = optimizer
        self._schedulers = schedulers
        sharded = [collection for collection in collections if collection.sharded]
        self._fused = [collection.module.fused_optimizer for collection in sharded]
        self._followers: list[_Follower] = []
        # Each entry is an initial rate and the group that began with it.
        self._leaders: list[tuple[float, ParamGroup]] = []
        for collection in sharded:
            for table in collection.tables:
                if table.rate is None:
                    continue
                if table.rule is None or table.is_whole:
                    self._followers.append(_Follower(table.name, table.rate))
                elif (fused := fused_optimizer_of(collection.module, table)) is not None:
                    self._leaders.append((table.rate.first, fused.param_groups[0]))
        any_fused = any(
            table.rule is not None and not (each.sharded and table.is_whole)
            for each in collections
            for table in each.tables
        )
        # With no fused table, the rates follow the dense optimizer.
        if self._followers and not any_fused and self._covers(optimizer):
            dense = [part for part in parts(optimizer) if "lr" in getattr(part, "defaults", {})]
            self._leaders = [(float(part.defaults["lr"]), part.param_groups[0]) for part in dense[:1]]
        self._seen: list[_Sample] = []

    def _covers(self, optimizer: Any) -> bool:
        """Say whether the optimizer is or contains one of torchrec's fused optimizers."""
        return any(part is fused for part in parts(optimizer) for fused in self._fused)

    def _samples(self) -> list[_Sample]:
        return [_Sample(first, float(group["lr"])) for first, group in self._leaders]

    def changed(self) -> bool:
        """Return whether a rate has changed here. If it has on any rank, all must call `catch_up`."""
        return bool(self._followers) and self._samples() != self._seen

    def accept(self) -> None:
        """Take the present rates as known, as after a load."""
        self._seen = self._samples()

    def catch_up(self) -> None:
        """Give each follower the rate that matches the leaders' present rates. Every rank calls this."""
        self.accept()
        samples = [sample for theirs in self._peers.gather(self._seen) for sample in theirs]
        for follower in self._followers:
            if "initial_lr" not in follower.rate.group:  # A group with this key has a scheduler of its own.
                follower.rate.suggest(self._rate(follower, samples))

    def _rate(self, follower: _Follower, samples: list[_Sample]) -> float:
        """Work out a follower's rate from how the leaders' rates have changed, or raise if unclear."""
        if all(same_rate(first, now) for first, now in samples):
            return follower.rate.first
        for first, now in samples:
            if same_rate(first, follower.rate.first):
                return now
        schedulers = [part for scheduler in self._schedulers for part in _flatten(scheduler)]
        known = [each for each in schedulers if self._covers(getattr(each, "optimizer", None))]
        floors = {getattr(scheduler, "eta_min", 0) for scheduler in known}
        first, now = max(samples)
        if len(floors) == 1 and all(type(scheduler).__name__ in _PROPORTIONAL for scheduler in known):
            floor = floors.pop()
            return floor + (follower.rate.first - floor) * (now - floor) / (first - floor)
        setters = {type(each).__name__ for each in (*known, *parts(self._optimizer))}
        if setters & _ONE_RATE_FOR_ALL and all(same_rate(now, sample.now) for sample in samples):
            return now
        raise NotImplementedError(
            f'learning rates have changed, but torchrec\'s optimizer has no group for "{follower.name}", '
            "which is not on a fused kernel, so its new rate is unknown; pass the scheduler to the pipeline, "
            "or schedule trainpipe.table_optimizer(model), which has a group for every table"
        )


def _flatten(scheduler: Any) -> Iterator[Any]:
    """Yield the parts of a SequentialLR or a ChainedScheduler, or else the scheduler itself."""
    if not hasattr(scheduler, "_schedulers"):
        yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _flatten(part)
