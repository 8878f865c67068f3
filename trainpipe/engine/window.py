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

    A batch's loss weight is usually its number of rows. The ranks add up those of the whole window before it
    opens, as `expected_weight`, and each loss is scaled by its batch's part of that. A window that ends
    early, as by flush(), corrects its gradient by `expected_weight / actual_weight`.
    """

    epoch: Epoch
    expected_weight: float = 0.0
    actual_weight: float = 0.0  # This is the total of all ranks' batches so far.
    calls: int = 0  # This counts the progress() calls so far.
    # Each lookup has fetched embedding vectors for the window, and keeps their gradients until the update.
    lookups: list[Lookup] = field(default_factory=list)
    losses_to_check: list[Tensor] = field(default_factory=list)  # They are kept only under skip_nonfinite.

    def add_lookup(self, lookup: Lookup, weight: float) -> None:
        """Add the lookup for the window's remaining batches, whose total loss weight is `weight`.

        A second one comes only if the first was discarded. `expected_weight` then stays as it is, because
        losses have been scaled by it.
        """
        self.lookups.append(lookup)
        self.expected_weight = self.expected_weight or weight

    def add_call(self, weight: float, unprepared: list[Lookup], loss: Tensor | None) -> None:
        """Count one progress() call. `unprepared` are the extra lookups that its forward has asked for."""
        self.actual_weight += weight
        self.calls += 1
        self.lookups += unprepared
        if loss is not None:
            self.losses_to_check.append(loss)

    def share_of(self, weight: float) -> float:
        """Return the factor for the loss of a batch that has this weight."""
        return share(weight, self.expected_weight)

    def one_correction_fits_all_losses(self) -> bool:
        """Return whether one factor can correct all the named losses for a window that ended early.

        They share one gradient, so their actual weights must be in proportion to the expected ones.
        """
        return in_proportion(self.expected_weight, self.actual_weight)

    def early_end_correction(self) -> float:
        """Return the factor that corrects the gradient of a window that ended early.

        The two sums were made in different orders, so rounding alone does not count as a difference.
        """
        if math.isclose(self.expected_weight, self.actual_weight, rel_tol=1e-12):
            return 1.0
        return self.expected_weight / self.actual_weight


class WindowStart(NamedTuple):
    """The state that a window's batches change before its update. A checkpoint or a skip goes back to it."""

    position: Position  # This is the place in the data.
    # This is the random state. It is None for a window of one batch that is never skipped.
    random: dict[str, Any] | None
    buffers: dict[Tensor, Tensor]  # This maps each of the model's buffers to its value at the start.
