"""Encoded rows, before they are cut into batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# The items of a bag of weighted ids. Those of other bags are int32.
WEIGHTED_ID = np.dtype([("id", np.int32), ("weight", np.float32)])


@dataclass
class Rows:
    """`fields` hold one entry a row; `bags` hold (items, lengths) by the feature's position."""

    fields: dict[str, np.ndarray]
    bags: dict[int, tuple[np.ndarray, np.ndarray]]

    @cached_property
    def starts(self) -> dict[int, np.ndarray]:
        """Where in each bag's items each row begins."""
        return {position: np.cumsum(lengths) - lengths for position, (_, lengths) in self.bags.items()}

    def __len__(self) -> int:
        return len(self.fields["rows"])

    def take(self, index: np.ndarray) -> Rows:
        bags = {}
        for position, (items, all_lengths) in self.bags.items():
            lengths = all_lengths[index]
            bags[position] = items[spans(self.starts[position][index], lengths)], lengths
        return Rows({name: field[index] for name, field in self.fields.items()}, bags)

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        fields = {name: np.concatenate([part.fields[name] for part in parts]) for name in parts[0].fields}
        bags = {}
        for position in parts[0].bags:
            items, lengths = zip(*(part.bags[position] for part in parts), strict=True)
            bags[position] = np.concatenate(items), np.concatenate(lengths)
        return Rows(fields, bags)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges of these lengths from these starts, one after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
