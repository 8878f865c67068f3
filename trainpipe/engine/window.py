"""The state of a window, which is the batches of one optimizer step, from its first forward to its update."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from trainpipe.comm.loss_weights import in_proportion, share
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.position import Position
from trainpipe.tables.exchange.lookup import Lookup


@dataclass(eq=False)
class Window:
    """An open window, with its lookups and the loss weight of its batches so far.

    Each loss is scaled by its batch's weight over `expected`, the weight that the ranks announced.

    A window that ends early, as by flush(), corrects its gradient by `expected / weight`.
    """

    epoch: Epoch
    expected: float = 0.0
    weight: float = 0.0  # This is the total of all ranks' batches so far.
    calls: int = 0  # This counts the progress() calls so far.
    lookups: list[Lookup] = field(default_factory=list)
    losses: list[Tensor] = field(default_factory=list)  # They are kept only if a NaN is to skip the window.

    def add_segment(self, lookup: Lookup, weight: float) -> None:
        """Add a segment's lookup.

        A later segment replaces one whose lookup was discarded. `expected` stays, as losses were scaled by
        it.
        """
        self.lookups.append(lookup)
        self.expected = self.expected or weight

    def add_call(self, weight: float, unprepared: list[Lookup], loss: Tensor | None) -> None:
        self.weight += weight
        self.calls += 1
        self.lookups += unprepared
        if loss is not None:
            self.losses.append(loss)

    def share_of(self, weight: float) -> float:
        return share(weight, self.expected)

    def correctable(self) -> bool:
        """Return whether one factor can correct all the named losses for a window that ended early.

        They share one gradient, so their actual weights must be in proportion to the expected ones.
        """
        return in_proportion(self.expected, self.weight)

    def correction(self) -> float:
        """Return the factor that corrects the gradient of a window that ended early.

        The two sums were made in different orders, so rounding alone does not count as a difference.
        """
        if math.isclose(self.expected, self.weight, rel_tol=1e-12):
            return 1.0
        return self.expected / self.weight


class WindowStart(NamedTuple):
    """The state that a window's batches change before its update. A checkpoint or a skip goes back to it."""

    position: Position
    # This is None for a window of one batch that is never skipped, since nothing can go back.
    random: dict[str, Any] | None
    buffers: dict[Tensor, Tensor]  # This maps each of the model's buffers to its value at the start.
