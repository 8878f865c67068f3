"""What next-item models share: a table of items, a query for each event, and a softmax over the items."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.models.repeats import RepeatScorer
from trainpipe.models.softmax import Seen, softmax_loss
from trainpipe.models.tables import table, table_device
from trainpipe.tables.modules import Embeddings

if TYPE_CHECKING:
    from batches.eventlog.sequences import SequenceBatch

ITEMS = "item"  # the table, and the feature that reads it


class NextItemOutput(NamedTuple):
    """In evaluation, each query's vector, whose dot product with an item's vector is that item's score.

    `held_out`, `seen` and `repeats` are `[2, pairs]` of a query's number and an item's row. `seen` has each
    query's history, oldest first. A model that recommends repeats scores them itself, in `repeat_scores`.
    """

    vectors: Tensor
    held_out: Tensor | None = None
    seen: Tensor | None = None
    repeats: Tensor | None = None
    repeat_scores: Tensor | None = None
    next_visit: Tensor | None = None


class NextItemModel(nn.Module):
    """`forward(batch)` takes a SequenceBatch, and gives `(loss, None)` or `(None, NextItemOutput)`.

    Subclasses give `queries`, and may add to the vectors of items and users. With `repeats`, the model also
    scores the items in a user's history, and needs loaders that were made with `repeats` too.
    """

    scores_by_table = True  # an item's vector is its row of the table, as it is

    def __init__(self, items: int, dim: int, repeats: bool = False) -> None:
        super().__init__()
        self.dim = dim
        self.items = Embeddings([table(ITEMS, items, dim)], table_device())
        self.repeats = RepeatScorer(dim) if repeats else None

    def item_vectors(self, batch: SequenceBatch) -> Tensor:
        return self.items(batch.items)[ITEMS].values()

    def user_vectors(self, batch: SequenceBatch) -> Tensor | None:
        return None

    def queries(self, history: Tensor, users: Tensor, profiles: Tensor | None) -> Tensor:
        """A query for each event, `[rows, length, dim]`, from its user's events so far and profile."""
        raise NotImplementedError

    def forward(self, batch: SequenceBatch) -> tuple[Tensor | None, NextItemOutput | None]:
        vectors, profiles = self.item_vectors(batch), self.user_vectors(batch)
        if not len(batch.history):
            return (None if batch.targets is None else vectors.sum() * 0), NextItemOutput(vectors.detach())
        history = nn.functional.embedding(batch.history, vectors)
        if profiles is not None:
            profiles = nn.functional.embedding(batch.users.clamp(min=0), profiles)
        queries = self.queries(history, batch.users, profiles)
        with torch.autocast(queries.device.type, enabled=False):
            if batch.targets is None:
                return None, self._output(queries[:, -1].float().clone(), vectors.float(), batch)
            return self._loss(queries.flatten(0, 1).float(), vectors.float(), batch), None

    def _output(self, queries: Tensor, vectors: Tensor, batch: SequenceBatch) -> NextItemOutput:
        seen = None if batch.seen is None else batch.seen[:2]
        output = NextItemOutput(queries, batch.held_out, seen, next_visit=batch.next_visit)
        if self.repeats is None:
            return output
        (query, _), scores = self._repeat_scores(queries, vectors, batch)
        assert batch.repeat_items is not None
        return output._replace(repeats=torch.stack([query, batch.repeat_items]), repeat_scores=scores)

    def _repeat_scores(self, queries: Tensor, vectors: Tensor, batch: SequenceBatch) -> tuple[Tensor, Tensor]:
        """Return the batch's pairs of a query and an item of its history, and their scores."""
        if self.repeats is None:
            return batch.history.new_zeros(2, 0), queries.new_zeros(0)
        if batch.repeats is None or batch.repeat_features is None:
            raise ValueError("this model recommends repeats, so its loader must be made with repeats=True")
        # One product of the distinct queries and items is much cheaper than a pair of vectors for each pair.
        asking, query = batch.repeats[0].unique(return_inverse=True)
        places, item = batch.repeats[1].unique(return_inverse=True)
        products = self.repeats.query(queries[asking]) @ vectors[places].T
        eagerness = self.repeats.eagerness(queries[asking])
        scores = products[query, item] + eagerness[query] + self.repeats.habit(batch.repeat_features)
        return batch.repeats, scores

    def _loss(self, queries: Tensor, vectors: Tensor, batch: SequenceBatch) -> Tensor:
        """Return the cross-entropy of the targets, as a mean over the batch's events.

        A query's softmax has its targets and its repeats with their exact scores, and the negatives that are
        neither of those nor seen. So a model without repeats is never taught about the items a user has seen.
        """
        assert batch.targets is not None and batch.target_weights is not None
        assert batch.positions is not None and batch.log_q is not None and batch.seen is not None
        query, place, as_repeat = batch.targets
        (repeat_query, _), repeat_scores = self._repeat_scores(queries, vectors, batch)
        products = (queries.index_select(0, query) * vectors.index_select(0, place)).sum(1)
        is_new = as_repeat < 0
        target_scores = torch.where(is_new, products, nn.functional.pad(repeat_scores, (0, 1))[as_repeat])

        asking, own = query.unique(return_inverse=True)
        owners = torch.cat([own[is_new], torch.searchsorted(asking, repeat_query)])
        exact = _logsumexp_by(owners, torch.cat([products[is_new], repeat_scores]), len(asking))
        weights = exact.new_zeros(len(asking)).index_add_(0, own, batch.target_weights)

        count = len(batch.log_q)
        user, negative, position = batch.seen
        first = vectors.new_full((int(batch.users.max()) + 1, count), torch.inf)
        first.view(-1).scatter_reduce_(0, user * count + negative, position.float(), "amin")
        seen = Seen(first, batch.users.flatten()[asking], batch.positions.flatten()[asking].float())

        # A target's loss is that of all the exact scores against the negatives, plus its own among those.
        total = softmax_loss(queries[asking], exact, weights, vectors[:count], batch.log_q, seen)
        total = total + ((exact[own] - target_scores) * batch.target_weights).sum()
        return total / max(batch.batch_size, 1)


def _logsumexp_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """Return the logsumexp of each of `count` groups of values. No group is empty."""
    largest = values.new_full((count,), -torch.inf).scatter_reduce_(0, groups, values.detach(), "amax")
    sums = values.new_zeros(count).index_add(0, groups, (values - largest[groups]).exp())
    return sums.log() + largest


def recency_bias(users: Tensor, slopes: Tensor) -> Tensor:
    """`[rows, slopes, length, length]`: minus slope times distance to an event's own past; else -inf."""
    places = torch.arange(users.shape[1], device=users.device)
    distance = places[:, None] - places
    by_distance = torch.where(distance >= 0, -slopes[:, None, None] * distance, -torch.inf)
    by_user = torch.where(users[:, :, None] == users[:, None, :], 0.0, -torch.inf)
    return by_user[:, None] + by_distance
