"""Computes the AUC from a histogram of logits, over all rows and within groups of rows, such as a user's.

`ClickMetrics` uses it, so that no rank has to keep or sort all its rows.
"""

from __future__ import annotations

import torch
from torch import Tensor

# Logits less than 2 * _RANGE / BINS = 0.00012 apart can tie; that moves an AUC by about 1e-6.
BINS = 2**18
_RANGE = 16.0  # Logits are compressed into the range from -_RANGE to _RANGE, which the bins divide evenly.
_MAX_SHIFT = 8  # To save memory, up to 2**8 neighbouring bins are merged, which leaves 1,024 for a group.


def bin_of(logits: Tensor) -> Tensor:
    """Return each logit's bin. The bins are even from -15 to 15, and logarithmic beyond."""
    size = logits.abs()
    # The last unit of the range holds the sizes from 15 up to 15 * e**8.
    squeezed = torch.where(size <= _RANGE - 1, size, _RANGE - 1 + (size / (_RANGE - 1)).log().clamp(0, 8) / 8)
    return ((squeezed.copysign(logits) + _RANGE) * (BINS / (2 * _RANGE))).long().clamp(0, BINS - 1)


def auc(class_weights: Tensor) -> float | None:
    """Return the AUC, or None if a class is absent.

    `class_weights` is `[bins, 2]`, and has the total weight of each bin's negatives and of its positives.
    """
    negative, positive = class_weights.unbind(1)
    pairs = negative.sum() * positive.sum()
    if pairs > 0:
        return float((positive * (negative.cumsum(0) - negative / 2)).sum() / pairs)
    return None


class GroupedScores:
    """Sums the weights of negatives and positives for each group and bin, in about `limit` entries.

    Past the limit, the bins get wider. If that is not enough, half of the groups are dropped. A hash chooses
    them, so all ranks keep or drop the same groups.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._entries = 0
        self.shift = 0  # Each 2**shift neighbouring bins have been merged into one.
        self.halvings = 0  # The groups have been halved this many times.

    def add(self, groups: Tensor, bins: Tensor, class_weights: Tensor) -> None:
        """Add rows, each with its group, its bin, and its weight as a negative and as a positive."""
        self._parts.append((groups, bins, class_weights))
        self._entries += len(groups)
        while self._entries > self._limit:
            self._compact()
            # A quarter must be free, or the next few rows would need compacting again.
            if self._entries <= self._limit * 3 // 4:
                break
            if self.shift < _MAX_SHIFT:
                self.shift += 4
            else:
                self.halvings += 1
            self._compact()

    def merge(self, other: GroupedScores) -> None:
        """Add the rows of another rank."""
        self.shift = max(self.shift, other.shift)
        self.halvings = max(self.halvings, other.halvings)
        for part in other._parts:
            self.add(*part)

    def _compact(self) -> tuple[Tensor, Tensor, Tensor]:
        """Merge the entries so that each pair of a group and a bin has one, and return them in order."""
        groups, bins, class_weights = (torch.cat(column) for column in zip(*self._parts, strict=True))
        keep = (_scrambled(groups) & (2**self.halvings - 1)) == 0
        group_ids, index = groups[keep].unique(return_inverse=True)
        keys, entry = (index * BINS + (bins[keep] >> self.shift << self.shift)).unique(return_inverse=True)
        total = class_weights.new_zeros(len(keys), 2).index_add_(0, entry, class_weights[keep])
        self._parts = [(group_ids[keys // BINS], keys % BINS, total)]
        self._entries = len(keys)
        return self._parts[0]

    def auc(self) -> float | None:
        """Return the mean of the groups' AUCs, each weighted by the total weight of its rows.

        A group with only one class does not count.
        """
        if not self._parts:
            return None
        groups, _, class_weights = self._compact()
        group_ids, index = groups.unique_consecutive(return_inverse=True)
        totals = class_weights.new_zeros(len(group_ids), 2).index_add_(0, index, class_weights)
        negative, positive = class_weights.unbind(1)
        before_group = totals[:, 0].cumsum(0) - totals[:, 0]
        # A positive beats its group's negatives in lower bins, and half of those in its own.
        beaten = negative.cumsum(0) - before_group[index] - negative / 2
        wins = class_weights.new_zeros(len(group_ids)).index_add_(0, index, positive * beaten)
        if not (has_both_classes := totals.prod(1) > 0).any():
            return None
        weights = totals[has_both_classes].sum(1)
        return float(
            (wins[has_both_classes] / totals[has_both_classes].prod(1) * weights).sum() / weights.sum()
        )


def _scrambled(groups: Tensor) -> Tensor:
    """Hash the groups' numbers, so that their low bits choose an even sample."""
    # These are SplitMix64's multipliers, without their top bits so that they fit in an int64.
    for multiplier in (0x3F58476D1CE4E5B9, 0x14D049BB133111EB):
        groups = (groups ^ (groups >> 31)) * multiplier
    return groups >> 24
