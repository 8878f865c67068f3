"""The part of a next-item model that scores the items which a user has had before.

In a shop, how often and how lately a user has bought an item says more than its vector does.
`batches.eventlog.repeats` computes those features, and `RepeatScorer` learns what they are worth.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

_UNITS = 16  # This is the width of the hidden layer of `habit`.
# `habit` is multiplied by this. It should reach several logits, which Adam's small steps would not within the
# epochs of a small log.
_GAIN = 10.0
# `query` mixes the model's query and a learned projection of it by these weights. They are below 1, because
# among a user's own items the counts tell more than the vectors do.
_QUERY_WEIGHT = 0.5
_PROJECTION_WEIGHT = 0.3


class RepeatScorer(nn.Module):
    """Scores a repeat as `query(q)` times the item's vector, plus `eagerness(q)`, plus `habit(features)`.

    A repeat is an item that the user has had before, and `q` is the model's vector for the user's history.
    The first term says which items people come back to, the second how much this user does so now, and the
    third how often and how lately the user has had the item. Before training, it ranks the user's most
    frequent items first, and the popular ones first among equals.
    """

    def __init__(self, dim: int) -> None:
        # That module needs NumPy, and importing the models must not.
        from batches.eventlog.repeats import FADING, FEATURES

        super().__init__()
        self.turn = nn.Linear(dim, dim)
        self.of_query = nn.Linear(dim, 1, bias=False)
        self.direct = nn.Linear(FEATURES, 1)
        self.hidden = nn.Sequential(nn.Linear(FEATURES, _UNITS), nn.ReLU(), nn.Linear(_UNITS, 1, bias=False))
        with torch.no_grad():
            for parameter in (*self.turn.parameters(), self.of_query.weight, *self.direct.parameters()):
                parameter.zero_()
            self.hidden.get_parameter("2.weight").zero_()
            count_feature = len(FADING) - 1  # The last of the counts forgets nothing.
            popularity_feature = len(FADING)
            self.direct.weight[0, count_feature] = 2 / _GAIN
            self.direct.weight[0, popularity_feature] = 0.5 / _GAIN

    def query(self, queries: Tensor) -> Tensor:
        """Return the vectors whose dot products with the repeated items' vectors are part of their scores."""
        return _QUERY_WEIGHT * queries + _PROJECTION_WEIGHT * self.turn(queries)

    def eagerness(self, queries: Tensor) -> Tensor:
        """Return, for each query, the amount that is added to the scores of all its repeats."""
        return self.of_query(queries).squeeze(-1)

    def habit(self, features: Tensor) -> Tensor:
        """Return the part of each repeat's score that follows from its counts and its popularity."""
        return (self.direct(features) + self.hidden(features)).squeeze(-1) * _GAIN
