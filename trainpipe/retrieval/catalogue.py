"""Scoring every row of a table where it lies. Queries travel to the rows, and only the results come back.

each round    every rank's next queries go to all ranks
              a rank scores its own rows, a slab at a time, and keeps the best or counts the better
              the partial results go to all ranks, and each merges those of its own queries
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainpipe.checkpoint import weights
from trainpipe.comm import ranks
from trainpipe.tables.adapters import wrappers
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.placement import Block, Placement, within
from trainpipe.tables.store.rows import WEIGHT, Rows, as_tensor
from trainpipe.tables.table import table_of
from trainpipe.tables.weight import rows_of

_ROUND_QUERIES = 512  # over all ranks
_SLAB_ROWS = 16_384  # with the above, 32 MiB of scores at a time


class TopK(NamedTuple):
    """`[queries, k]` each, best first and on the CPU. Where fewer rows are left: -inf, and the id -1."""

    scores: Tensor
    ids: Tensor


class _Queries(NamedTuple):
    """Vectors, pairs of a query's number and a row that it excludes, and each query's target."""

    vectors: Tensor
    excluded: Tensor
    targets: Tensor

    def part(self, start: int, stop: int) -> _Queries:
        """Copies, as a view would be pickled with all that it is a view of."""
        pairs = self.excluded[:, (self.excluded[0] >= start) & (self.excluded[0] < stop)]
        pairs[0] -= start
        return _Queries(self.vectors[start:stop].clone(), pairs, self.targets[start:stop].clone())


class Catalogue:
    """Vectors to search, of which this rank holds some `blocks`: `((first row, first column), tensor)`.

    Every rank of `group` makes the same calls, each with any number of queries of its own. With no group, or
    if every rank holds every row, nothing travels. Scores are float32, whatever the rows' dtype.
    """

    def __init__(
        self,
        shape: Sequence[int],
        held: Sequence[tuple[Sequence[int], Tensor]],
        group: dist.ProcessGroup | None = None,
    ) -> None:
        own = [Block(0, range(row, row + len(t)), range(at, at + t.shape[1])) for (row, at), t in held]
        rows = DenseRows("vectors", shape, Placement((), tuple(own)), torch.float32, torch.device("cpu"))
        rows.tensors[WEIGHT] = [tensor for _, tensor in held]
        self._start(lambda: rows, group)
        sizes = self._gather(sum(tensor.numel() for _, tensor in held))
        if sum(sizes) != self.rows * self.dim:
            raise ValueError(
                f"the blocks hold {sum(sizes)} numbers, which is not {self.rows} rows of {self.dim}"
            )

    def _start(self, rows_now: Callable[[], Rows], group: dist.ProcessGroup | None) -> None:
        self._rows_now = rows_now
        self.rows, self.dim = rows_now().shape
        self._group = group
        placement = rows_now().placement
        everyones = self._gather([(len(own.rows), len(own.columns)) for own in placement.own])
        if not placement.is_sharded and all(own == [(self.rows, self.dim)] for own in everyones):
            self._group = None
        self._whole_rows = all(width == self.dim for own in everyones for _, width in own)

    @classmethod
    def of_table(cls, model: nn.Module, table: str) -> Catalogue:
        """Return a live view of the table of this name, or of this key in the state dict."""
        state = weights.live_state(model)
        endings = (f".embeddings.{table}.weight", f".embedding_bags.{table}.weight")
        keys = [key for key in (table, f"{table}.weight") if key in state]  # the latter, of a plain embedding
        found = keys or [name for name in state if f".{name}".endswith(endings)]
        if len(found) != 1:
            known = found or [name for name in state if "embedding" in name]
            raise ValueError(f'{len(found)} tables are named "{table}"; give one of the keys {known}')
        matrix = state[found[0]]
        for own in filter(None, map(table_of, model.modules())):
            if own.parameter is matrix:
                own.require_ids_of_rows()
        catalogue = cls.__new__(cls)
        catalogue._start(lambda: rows_of(matrix)[0], wrappers.process_group(model))
        return catalogue

    def top_k(self, queries: Tensor, k: int, exclude: Any = None) -> TopK:
        """The `k` rows with the largest dot products; of equal ones, the lower row first.

        `exclude` has rows to leave out for each query: a list of lists, a jagged tensor, or a `[2, pairs]`
        tensor of queries' numbers and rows.
        """
        found = [_nothing(0, max(k, 0))]
        for everyones, own in self._rounds(lambda: self._checked(queries, exclude, None, k), k):
            best = _nothing(len(everyones.vectors), k)
            for ids, scores in self._scores(everyones):
                best = _merged([best, _best_of(scores, ids, k)], k)
            found.append(_merged([TopK(part.scores[own], part.ids[own]) for part in self._gather(best)], k))
        return TopK(*map(torch.cat, zip(*found, strict=True)))

    def ranks(self, queries: Tensor, targets: Tensor, exclude: Any = None) -> Tensor:
        """The place of each query's target, from 1, behind all that it ties with. inf if it is excluded."""
        found = [torch.zeros(0, dtype=torch.float64)]
        for everyones, own in self._rounds(lambda: self._checked(queries, exclude, targets, 1), None):
            # From the very product that scores the other rows: another would round otherwise, and undo ties.
            to_beat = torch.full((len(everyones.vectors),), -torch.inf)
            for ids, scores in self._scores(everyones):
                here, columns = _find(everyones.targets, ids)
                to_beat[here] = scores[here.nonzero()[:, 0], columns].cpu()
            to_beat = torch.stack(self._gather(to_beat)).amax(0)
            places = torch.zeros(len(to_beat), dtype=torch.float64)
            for _, scores in self._scores(everyones):
                places += (scores >= to_beat.to(scores.device)[:, None]).sum(1).cpu()
            places = torch.stack(self._gather(places)).sum(0)
            found.append(places.where(to_beat > -torch.inf, torch.inf)[own])
        return torch.cat(found)

    def _checked(self, queries: Tensor, exclude: Any, targets: Tensor | None, k: int) -> _Queries:
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        if queries.dim() != 2 or queries.shape[1] != self.dim:
            raise ValueError(f"queries must have the shape [count, {self.dim}], not {list(queries.shape)}")
        targets = torch.zeros(len(queries)) if targets is None else targets
        own = _Queries(queries.detach().float().cpu(), _as_pairs(exclude, len(queries)), targets.long().cpu())
        if own.targets.shape != (len(queries),) or not self._rows_now().are_ids(own.targets).all():
            raise ValueError(
                f"each of the {len(queries)} queries needs one target, from 0 to {self.rows - 1}"
            )
        if not own.vectors.isfinite().all():
            raise ValueError("the queries are not finite; if training has diverged, lower the learning rates")
        return own

    def _rounds(self, check: Callable[[], _Queries], k: int | None) -> Iterator[tuple[_Queries, slice]]:
        """All ranks' next queries, and where this rank's stand among them. A refusal reaches every rank."""
        try:
            own, problem = check(), None
        except (ValueError, TypeError) as error:
            own, problem = None, str(error)
        reports = self._gather((problem, 0 if own is None else len(own.vectors), k))
        if problem := next(filter(None, (report[0] for report in reports)), None):
            raise ValueError(problem)
        if len({report[2] for report in reports}) > 1:
            raise ValueError(
                f"every rank needs the same k, but they have {[report[2] for report in reports]}"
            )
        assert own is not None
        rank, size = 0 if self._group is None else self._group.rank(), max(_ROUND_QUERIES // len(reports), 1)
        for start in range(0, max(report[1] for report in reports), size):
            parts, firsts = self._gather(own.part(start, start + size)), [0]
            for part in parts:
                part.excluded[0] += firsts[-1]
                firsts.append(firsts[-1] + len(part.vectors))
            vectors, excluded, targets = zip(*parts, strict=True)
            everyones = _Queries(torch.cat(vectors), torch.cat(excluded, dim=1), torch.cat(targets))
            yield everyones, slice(firsts[rank], firsts[rank + 1])

    def _scores(self, queries: _Queries) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the ids of each slab of this rank's, and its scores, with -inf for NaN and the excluded."""
        for ids, slab in self._slabs():
            with torch.autocast(slab.device.type, enabled=False):
                scores = queries.vectors.to(slab.device) @ slab.float().T
            scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
            numbers, excluded = queries.excluded
            here, columns = _find(excluded, ids)
            scores[numbers[here].to(slab.device), columns.to(slab.device)] = -torch.inf
            yield ids, scores

    def _slabs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield some ids in ascending order, and their rows."""
        rows = self._rows_now()
        if self._whole_rows:
            for ids in rows.own_ids():
                for start in range(0, len(ids), _SLAB_ROWS):
                    (block,) = rows.read([WEIGHT], ids[start : start + _SLAB_ROWS])
                    yield as_tensor(block.ids), block.values[WEIGHT]
            return
        # Column-wise shards: the ranks put one slab together at a time, and take turns to score it.
        for turn, first in enumerate(range(0, self.rows, _SLAB_ROWS)):
            ids = range(first, min(first + _SLAB_ROWS, self.rows))
            pieces = []
            for block in rows.read([WEIGHT], ids):
                index = as_tensor(block.ids) - first, within(block.columns(WEIGHT), 0)
                pieces.append((index, block.values[WEIGHT].to("cpu", torch.float32, copy=True)))
            everyones = self._gather(pieces)
            if self._group is None or turn % len(everyones) == self._group.rank():
                slab = torch.empty(len(ids), self.dim)
                for index, piece in (each for own in everyones for each in own):
                    slab[index] = piece
                yield as_tensor(ids), slab

    def _gather(self, value: Any) -> list[Any]:
        return [value] if self._group is None else ranks.gather(value, self._group)


def top_k(model: nn.Module, table: str, queries: Tensor, k: int, exclude: Any = None) -> TopK:
    """`Catalogue.top_k` over a model's table. Every rank calls it, outside the model's forward."""
    return Catalogue.of_table(model, table).top_k(queries, k, exclude)


def _as_pairs(exclude: Any, queries: int) -> Tensor:
    if exclude is None:
        return torch.zeros(2, 0, dtype=torch.int64)
    if isinstance(exclude, Tensor):
        if exclude.dim() != 2 or len(exclude) != 2 or not ((exclude[0] >= 0) & (exclude[0] < queries)).all():
            raise ValueError("as a tensor, exclude must be [2, pairs]: numbers of queries, and rows")
        return exclude.long().cpu()
    if hasattr(exclude, "lengths"):
        rows, lengths = exclude.values().long().cpu(), exclude.lengths().long().cpu()
    else:
        rows = torch.tensor([int(row) for own in exclude for row in own], dtype=torch.int64)
        lengths = torch.tensor([len(own) for own in exclude], dtype=torch.int64)
    if len(lengths) != queries:
        raise ValueError(f"exclude has {len(lengths)} lists, but there are {queries} queries")
    return torch.stack([torch.repeat_interleave(lengths), rows])


def _find(wanted: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Say which of `wanted` are among these ascending ids, and return the places of those that are."""
    places = torch.searchsorted(ids, wanted.contiguous()).clamp_(max=len(ids) - 1)
    found = ids[places] == wanted
    return found, places[found]


def _nothing(queries: int, k: int) -> TopK:
    return TopK(torch.full((queries, k), -torch.inf), torch.full((queries, k), -1))


def _best_of(scores: Tensor, ids: Tensor, k: int) -> TopK:
    values, places = scores.topk(min(k + 1, scores.shape[1]))
    if values.shape[1] > k and (tied := values[:, k] == values[:, k - 1]).any():
        # topk picks any of equal scores. Only where they straddle the cut does that take a whole sort.
        places[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    return TopK(values[:, :k].cpu(), ids[places[:, :k].cpu()])


def _merged(parts: list[TopK], k: int) -> TopK:
    scores, ids = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
    ids, by_id = ids.sort(dim=1)
    scores, by_score = scores.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    scores, ids = scores[:, :k], ids.gather(1, by_score[:, :k])
    return TopK(scores.clone(), ids.where(scores > -torch.inf, -1))
