"""Recommends items from a finished next-item run, in one process and without torchrec."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from batches import Events, HeldOutLoader, Schema
from batches.containers import tree
from batches.eventlog.attributes import side_of
from batches.eventlog.evaluation import histories, of_items
from batches.eventlog.repeats import MEMORY
from batches.files.joins import SideTable, completed
from trainpipe.job.planning.settings import JobError
from trainpipe.job.recommending.audience import Audience, audience_of, source_of_users
from trainpipe.job.recommending.filters import ItemFilter, warn
from trainpipe.job.recommending.listing import USERS_A_TABLE, Listing
from trainpipe.job.reporting.checks import score_warnings
from trainpipe.metrics import NextItemMetrics
from trainpipe.metrics.lists.candidates import Candidates
from trainpipe.metrics.lists.co_occurrence import rules_for
from trainpipe.models.next_item import ITEMS, NextItemModel, NextItemOutput
from trainpipe.retrieval import Catalogue
from trainpipe.serving.description import describe
from trainpipe.serving.graphs import RankingGraph, tables_in
from trainpipe.serving.inputs import Inputs

_BATCH_USERS = 64
_BATCH_ITEMS = 4096


class Recommender:
    """A trained model that ranks the items which each user may take next.

    `events` says which user took which item when, for all that the run knew, the held-out events too. The
    model reads a user's last `length` events. `sides` are the tables that --join named. The attributes `user`
    and `item` are the names of those two columns.
    """

    def __init__(
        self,
        model: NextItemModel,
        schema: Schema,
        events: Events,
        length: int,
        device: torch.device | str = "cpu",
        sides: Sequence[SideTable] = (),
    ) -> None:
        self.model = model.to(device).eval()
        self.schema = schema
        self.events = events.learned_up_to()
        self.device = torch.device(device)
        self.user = str(schema.column_of_kind("user"))
        self.item = str(schema.column_of_kind("item"))
        self.sides = sides
        self._length = length
        self._repeats = model.repeats is not None

    @cached_property
    def item_vectors(self) -> Tensor:
        """The items' vectors, in the order of `events.items`."""
        if self.model.scores_by_table:
            return tables_in(self.model)[ITEMS]
        count = len(self.events.items)
        parts = np.array_split(np.arange(count), math.ceil(count / _BATCH_ITEMS))
        return torch.cat([self._output(of_items(self.events, part)).vectors for part in parts])

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        allow: Any = None,
        block: Any = None,
        where: str | Sequence[str] = (),
        repeats: bool | None = None,
    ) -> pa.Table:
        """Return each user's `k` best items, as rows of the user, `rank`, the item, `score` and `source`.

        `users` is None for all that the run knows, a list of ids, or a file, a frame or dicts with the user's
        column. With the item's column, or a list named `history`, those events join any that the run knows.
        A user with no known item gets the most popular ones, with the `source` "popularity" and no score.

        `allow` and `block` are lists of ids, files or frames, and `where` has conditions such as "price<20".
        `repeats` says whether a user's own items may be recommended; by default, as the run was trained.
        """
        item_filter = ItemFilter(allow, block, where)
        tables = list(self.recommendations(self.audience(users), k, item_filter, repeats))
        warn(item_filter.warnings)
        return pa.concat_tables(tables)

    def audience(self, users: Any) -> Audience:
        """Return the users to recommend for, with their events. `users` is as for `recommend`."""
        if users is None:
            return Audience(self.events, Counter())
        of_users = {column.name for column in side_of(self.schema, "user").columns}
        source = completed(source_of_users(users, self.user), self.sides, of_users)
        return audience_of(source, self.events, self.schema)

    def recommendations(
        self, audience: Audience, k: int, item_filter: ItemFilter | None = None, repeats: bool | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows of `recommend` in the order of the users, some thousands of users at a time."""
        if k < 1:
            raise JobError(f"k must be at least 1, not {k}")
        allowed_items = (item_filter or ItemFilter()).passed(self.events.items, self.item, self.sides)
        candidates = Candidates(self._catalogue(allowed_items), allowed_items, self.events.popularity)
        k = min(k, len(allowed_items))
        repeats = self._repeats if repeats is None else repeats
        events = audience.events.only(audience.events.rankable[audience.events.sequence])
        listing = Listing(self.user, self.item, events.users, events.items)

        for first in range(0, max(len(events.users), 1), USERS_A_TABLE):
            users = np.arange(first, min(first + USERS_A_TABLE, len(events.users)))
            items = np.empty((len(users), k), np.int64)
            scores = np.empty((len(users), k), np.float32)
            by_length = users[np.argsort(events.lengths[users], kind="stable")]
            for start in range(0, len(users), _BATCH_USERS):
                batch_users = by_length[start : start + _BATCH_USERS]
                best = candidates.best(self._queries(events, batch_users, repeats), k)
                items[batch_users - first] = best.ids.numpy()
                scores[batch_users - first] = best.scores.numpy()
            yield listing.table(users, items, scores)

    def _queries(self, events: Events, users: np.ndarray, repeats: bool) -> NextItemOutput:
        """Return the model's output for the users' whole histories, on the CPU.

        `repeats` says whether a user's own items may be recommended, whichever way the model was trained.
        """
        known = events.lengths[users]
        batch = histories(events, users, known, self._length, self._repeats)
        output = tree.to_device(self._output(batch), "cpu")
        if repeats == self._repeats:
            return output
        seen = histories(events, users, known, self._length).seen
        assert seen is not None
        users_and_items = seen[:2]  # The third row says when the user had the item.
        if not repeats:
            return output._replace(seen=users_and_items, repeats=None)
        # The model has not learned about repeats, so they score as any other item does.
        pairs = users_and_items.unique(dim=1)
        scores = (output.vectors[pairs[0]] * self.item_vectors[pairs[1]].float().cpu()).sum(1)
        return output._replace(repeats=pairs, repeat_scores=scores)

    def evaluate(self, data: Any, group: str | None = None) -> dict[str, Any]:
        """Return the metrics on the events in `data` that the run does not know, and `warnings`."""
        if group is not None:
            raise JobError("--group is for AUC, which a next-item run does not have")
        audience = self.audience(data)
        events = audience.events
        metrics = NextItemMetrics(
            lambda: self._catalogue(np.arange(len(self.events.items))),
            self.events.counts(),
            across_ranks=False,
            rules=rules_for(self.events),
        )
        everything = np.zeros_like(events.lengths), events.lengths
        options: dict[str, Any] = {"length": self._length, "repeats": self._repeats}
        for batch in HeldOutLoader(events, between=everything, rank=0, world_size=1, **options):
            metrics.update(self._output(batch))
        results = metrics.compute()
        return {**results, "warnings": audience.warnings() + score_warnings(results)}

    def predict(self, data: Any) -> Any:
        raise JobError("this run ranks items for users, and scores no rows; use `recommend`")

    @cached_property
    def inputs(self) -> Inputs:
        """The function from requests to the inputs of `graph()`."""
        described = describe(side_of(self.schema, "user"), self.sides)
        described["inputs"] = {"history": "int64"} | described["inputs"]
        # A model that recommends repeats looks for them among a user's last MEMORY events.
        length = max(self._length, MEMORY) if self._repeats else self._length
        return Inputs(described | {"items": self.events.items.to_pylist(), "length": length})

    def graph(self, int8: bool = False) -> RankingGraph:
        """Return the model as a module that takes plain tensors, as tracing and the exporters need."""
        popularity = torch.from_numpy(self.events.counts()).to(self.device)
        of_user = side_of(self.schema, "user")
        return RankingGraph(self.model, of_user, self.item_vectors, popularity, int8, self._length)

    def _catalogue(self, items: np.ndarray) -> Catalogue:
        """Return the vectors of these items, for a top-k search."""
        vectors = self.item_vectors if len(items) == len(self.item_vectors) else self.item_vectors[items]
        return Catalogue(vectors.shape, [((0, 0), vectors)])  # One block, from row 0 and column 0, has all.

    @torch.no_grad()
    def _output(self, batch: Any) -> Any:
        return self.model(batch.to(self.device))[1]
