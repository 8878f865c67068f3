"""`NextItemModel`, the base class of the models that rank the items which a user may take next.

Such a model has a table of item vectors. From a user's events so far it computes a query vector, whose dot
product with an item's vector is that item's score. This module has the table, the loss and the output, and a
subclass supplies the queries.

A *repeat* is an item that the user has had before. The *negatives* are the items that a batch's softmax sets
against the targets: a sample of the catalogue, or all of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.models.repeats import RepeatScorer
from trainpipe.models.softmax import Seen, softmax_loss
from trainpipe.models.tables import table, table_device
from trainpipe.tables.modules import Embeddings

if TYPE_CHECKING:
    from batches.eventlog.batch import SequenceBatch

ITEMS = "item"  # This names both the table of items and the feature that reads it.


class NextItemOutput(NamedTuple):
    """What a next-item model returns in evaluation. `vectors` has each query's vector.

    `held_out`, `seen` and `repeats` have the shape `[2, pairs]`, and pair a query's number with an item's
    row. `held_out` has the items to find, and `seen` each query's history, oldest first. A model that
    recommends repeats scores those itself, in `repeat_scores`. `next_visit` marks each user's first held-out
    query.
    """

    vectors: Tensor
    held_out: Tensor | None = None
    seen: Tensor | None = None
    repeats: Tensor | None = None
    repeat_scores: Tensor | None = None
    next_visit: Tensor | None = None


class NextItemModel(nn.Module):
    """A model whose `forward` takes a SequenceBatch, and returns `(loss, None)` or `(None, NextItemOutput)`.

    A subclass defines `queries`, and may add to the vectors of items and users. With `repeats`, the model
    also scores the items in a user's history, and needs loaders that were made with `repeats` too.
    """

    scores_by_table = True  # An item's vector is its row of the table, so the table itself can be searched.

    def __init__(self, items: int, dim: int, repeats: bool = False) -> None:
        super().__init__()
        self.dim = dim
        self.items = Embeddings([table(ITEMS, items, dim)], table_device())
        self.repeats = None
        if repeats:
            self.repeats = RepeatScorer(dim)

    def item_vectors(self, batch: SequenceBatch) -> Tensor:
        """Return a vector for each of the batch's items."""
        return self.items(batch.items)[ITEMS].values()

    def user_vectors(self, batch: SequenceBatch) -> Tensor | None:
        """Return a vector for each of the batch's users, or None if the model reads no user columns."""
        return None

    def queries(self, history: Tensor, users: Tensor, profiles: Tensor | None) -> Tensor:
        """Return a query after each event, `[rows, length, dim]`, from the events up to it.

        `history` has each event's item vector. A row may hold several users, so `users` has each event's
        user, or -1 for padding. `profiles` has each event's entry of `user_vectors`, if there are any.
        """
        raise NotImplementedError

    def forward(self, batch: SequenceBatch) -> tuple[Tensor | None, NextItemOutput | None]:
        vectors = self.item_vectors(batch)
        profiles = self.user_vectors(batch)
        if not len(batch.history):
            # The batch only asks for item vectors, or this rank has no rows in this training step.
            loss = None
            if batch.targets is not None:
                loss = vectors.sum() * 0  # The backward must still reach the table on every rank.
            return loss, NextItemOutput(vectors.detach())
        history = nn.functional.embedding(batch.history, vectors)
        if profiles is not None:
            profiles = nn.functional.embedding(batch.users.clamp(min=0), profiles)
        queries = self.queries(history, batch.users, profiles)
        with torch.autocast(queries.device.type, enabled=False):
            if batch.targets is None:
                return None, self._output(queries[:, -1].float().clone(), vectors.float(), batch)
            return self._loss(queries.flatten(0, 1).float(), vectors.float(), batch), None

    def _output(self, queries: Tensor, vectors: Tensor, batch: SequenceBatch) -> NextItemOutput:
        if batch.seen is None:
            seen = None
        else:
            seen = batch.seen[:2]  # These are the queries and the items, without the positions.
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
        distinct_queries, query = batch.repeats[0].unique(return_inverse=True)
        distinct_items, item = batch.repeats[1].unique(return_inverse=True)
        products = self.repeats.query(queries[distinct_queries]) @ vectors[distinct_items].T
        eagerness = self.repeats.eagerness(queries[distinct_queries])
        scores = products[query, item] + eagerness[query] + self.repeats.habit(batch.repeat_features)
        return batch.repeats, scores

    def _loss(self, queries: Tensor, vectors: Tensor, batch: SequenceBatch) -> Tensor:
        """Return the cross-entropy of the targets, as a mean over the batch's events.

        A query's softmax has its targets and its repeats with their exact scores, and the negatives that are
        neither of those nor seen. So a model without repeats is never taught about the items a user has seen.
        """
        assert batch.targets is not None and batch.target_weights is not None
        assert batch.positions is not None and batch.log_q is not None and batch.seen is not None
        query, item, repeat_index = batch.targets
        (repeat_query, _), repeat_scores = self._repeat_scores(queries, vectors, batch)
        products = (queries.index_select(0, query) * vectors.index_select(0, item)).sum(1)
        # A target that is a repeat takes its score from there. The others have the index -1, which reads the
        # padding.
        is_new = repeat_index < 0
        target_scores = torch.where(is_new, products, nn.functional.pad(repeat_scores, (0, 1))[repeat_index])

        # For each query, `exact` is the logsumexp of the scores of its targets and its repeats.
        distinct_queries, query_of_target = query.unique(return_inverse=True)
        query_of_score = torch.cat(
            [query_of_target[is_new], torch.searchsorted(distinct_queries, repeat_query)]
        )
        exact = _logsumexp_by(
            query_of_score, torch.cat([products[is_new], repeat_scores]), len(distinct_queries)
        )
        weights = exact.new_zeros(len(distinct_queries)).index_add_(0, query_of_target, batch.target_weights)

        negative_count = len(batch.log_q)
        user, negative, position = batch.seen
        first_seen_at = vectors.new_full((int(batch.users.max()) + 1, negative_count), torch.inf)
        first_seen_at.view(-1).scatter_reduce_(0, user * negative_count + negative, position.float(), "amin")
        seen = Seen(
            first=first_seen_at,
            users=batch.users.flatten()[distinct_queries],
            positions=batch.positions.flatten()[distinct_queries].float(),
        )

        # -log p(target) has two terms: -log p(any of the exactly scored items), and -log p(the target, given
        # one of those).
        total = softmax_loss(
            queries[distinct_queries], exact, weights, vectors[:negative_count], batch.log_q, seen
        )
        total = total + ((exact[query_of_target] - target_scores) * batch.target_weights).sum()
        return total / max(batch.batch_size, 1)


def _logsumexp_by(groups: Tensor, values: Tensor, count: int) -> Tensor:
    """Return the logsumexp of each of `count` groups of values. No group is empty."""
    largest = values.new_full((count,), -torch.inf).scatter_reduce_(0, groups, values.detach(), "amax")
    sums = values.new_zeros(count).index_add(0, groups, (values - largest[groups]).exp())
    return sums.log() + largest


def recency_bias(users: Tensor, slopes: Tensor) -> Tensor:
    """Return the attention bias of each slope, with the shape `[rows, slopes, length, length]`.

    It is minus the slope times the distance for the same user's events so far, and -inf for all others.
    """
    places = torch.arange(users.shape[1], device=users.device)
    distance = places[:, None] - places
    by_distance = torch.where(distance >= 0, -slopes[:, None, None] * distance, -torch.inf)
    by_user = torch.where(users[:, :, None] == users[:, None, :], 0.0, -torch.inf)
    return by_user[:, None] + by_distance
