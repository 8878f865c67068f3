"""`Rows`, the NumPy arrays in which encoded rows are shuffled and stored until they become batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# This is one item of a list of weighted ids. The id has 64 bits, because some tables take an id's whole hash
# in place of a row number.
WEIGHTED_ID = np.dtype([("id", np.int64), ("weight", np.float32)])


@dataclass
class Rows:
    """Some encoded rows.

    Each array of `fields` has one entry for each row, and "rows" has their numbers in the source. `bags` has
    the features that are lists: for each one's position among the features, it has all rows' items and the
    length of each row's list.
    """

    fields: dict[str, np.ndarray]
    bags: dict[int, tuple[np.ndarray, np.ndarray]]

    @cached_property
    def starts(self) -> dict[int, np.ndarray]:
        """For each list feature, the place among its items at which each row's list begins."""
        return {position: np.cumsum(lengths) - lengths for position, (_, lengths) in self.bags.items()}

    def __len__(self) -> int:
        return len(self.fields["rows"])

    def take(self, index: np.ndarray) -> Rows:
        """Return a copy of the rows at these places, in this order."""
        bags = {}
        for position, (items, all_lengths) in self.bags.items():
            lengths = all_lengths[index]
            bags[position] = items[spans(self.starts[position][index], lengths)], lengths
        return Rows({name: field[index] for name, field in self.fields.items()}, bags)

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        """Return the rows of all the parts, one part after another."""
        fields = {name: np.concatenate([part.fields[name] for part in parts]) for name in parts[0].fields}
        bags = {}
        for position in parts[0].bags:
            items, lengths = zip(*(part.bags[position] for part in parts), strict=True)
            bags[position] = np.concatenate(items), np.concatenate(lengths)
        return Rows(fields, bags)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the ranges with these starts and lengths, concatenated.

    Starts 5, 0 and lengths 2, 1 give 5, 6, 0.
    """
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
