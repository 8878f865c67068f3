"""Exact top-k search by dot product over the rows of a table, which may be sharded.

The table is never gathered. The queries travel to the ranks that own the rows, in rounds of three steps:

    1. Every rank sends its next queries to all ranks.
    2. Each rank scores its own rows, one *slab* of many rows at a time, and keeps the best for each query.
    3. The ranks exchange these partial results, and each merges those of its own queries.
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

# A round has this many queries over all ranks, and a slab this many rows. Their scores take 32 MiB.
_ROUND_QUERIES = 512
_SLAB_ROWS = 16_384


class TopK(NamedTuple):
    """The scores and ids of each query's best rows, best first. Both are `[queries, k]` and on the CPU.

    Where fewer than k rows are left, the score is -inf and the id is -1.
    """

    scores: Tensor
    ids: Tensor


class _Queries(NamedTuple):
    """Some queries' vectors, the rows that they exclude as pairs of a query and a row, and their targets.

    A target is the row whose place `Catalogue.ranks` is to find. `top_k` does not use them.
    """

    vectors: Tensor
    excluded: Tensor
    targets: Tensor

    def part(self, start: int, stop: int) -> _Queries:
        """Return a copy of these queries. A view would be pickled with the whole tensor behind it."""
        pairs = self.excluded[:, (self.excluded[0] >= start) & (self.excluded[0] < stop)]
        pairs[0] -= start
        return _Queries(self.vectors[start:stop].clone(), pairs, self.targets[start:stop].clone())


class Catalogue:
    """Vectors to search, which may be divided among the ranks of `group`.

    `held` lists this rank's blocks of the matrix, each as `((first row, first column), tensor)`. Every rank
    of the group makes the same calls, each with any number of queries of its own. With no group, or if every
    rank has every row, the ranks do not communicate. Scores are float32, whatever the rows' dtype.
    """

    def __init__(
        self,
        shape: Sequence[int],
        held: Sequence[tuple[Sequence[int], Tensor]],
        group: dist.ProcessGroup | None = None,
    ) -> None:
        blocks = [
            Block(0, range(row, row + len(tensor)), range(column, column + tensor.shape[1]))
            for (row, column), tensor in held
        ]
        rows = DenseRows("vectors", shape, Placement((), tuple(blocks)), torch.float32, torch.device("cpu"))
        rows.tensors[WEIGHT] = [tensor for _, tensor in held]
        self._start(lambda: rows, group)
        sizes = self._gather(sum(tensor.numel() for _, tensor in held))
        if sum(sizes) != self.rows * self.dim:
            raise ValueError(
                f"the blocks hold {sum(sizes)} numbers, which is not {self.rows} rows of {self.dim}"
            )

    def _start(self, rows_now: Callable[[], Rows], group: dist.ProcessGroup | None) -> None:
        """Set the catalogue up over `rows_now`, a function that returns this rank's current rows."""
        self._rows_now = rows_now
        self.rows, self.dim = rows_now().shape
        self._group = group
        placement = rows_now().placement
        shapes_by_rank = self._gather([(len(block.rows), len(block.columns)) for block in placement.own])
        if not placement.is_sharded and all(shapes == [(self.rows, self.dim)] for shapes in shapes_by_rank):
            self._group = None  # Every rank has the whole table, and searches it alone.
        self._whole_rows = all(width == self.dim for shapes in shapes_by_rank for _, width in shapes)

    @classmethod
    def of_table(cls, model: nn.Module, table: str) -> Catalogue:
        """Return a live view of the table of this name, or of this key in the state dict."""
        state = weights.live_state(model)
        endings = (f".embeddings.{table}.weight", f".embedding_bags.{table}.weight")
        keys = [key for key in (table, f"{table}.weight") if key in state]  # An nn.Embedding has the latter.
        matching = keys or [name for name in state if f".{name}".endswith(endings)]
        if len(matching) != 1:
            known = matching or [name for name in state if "embedding" in name]
            raise ValueError(f'{len(matching)} tables are named "{table}"; give one of the keys {known}')
        matrix = state[matching[0]]
        for module_table in filter(None, map(table_of, model.modules())):
            if module_table.parameter is matrix:
                # This refuses a table that hashes its ids, whose best rows would name no id.
                module_table.require_ids_of_rows()
        catalogue = cls.__new__(cls)
        catalogue._start(lambda: rows_of(matrix)[0], wrappers.process_group(model))
        return catalogue

    def top_k(self, queries: Tensor, k: int, exclude: Any = None) -> TopK:
        """Return each query's `k` rows with the largest dot products.

        Of equal ones, the lower row comes first.

        `exclude` has rows to leave out for each query: a list of lists, a jagged tensor, or a `[2, pairs]`
        tensor of queries' numbers and rows.
        """
        results = [_nothing(0, max(k, 0))]
        for all_queries, own_slice in self._rounds(
            lambda: self._checked(queries, exclude, targets=None, k=k), k
        ):
            best = _nothing(len(all_queries.vectors), k)
            for ids, scores in self._scores(all_queries):
                best = _merged([best, _best_of(scores, ids, k)], k)
            results.append(
                _merged([TopK(part.scores[own_slice], part.ids[own_slice]) for part in self._gather(best)], k)
            )
        return TopK(*map(torch.cat, zip(*results, strict=True)))

    def ranks(self, queries: Tensor, targets: Tensor, exclude: Any = None) -> Tensor:
        """Return the place of each query's target among all rows, counted from 1.

        A target stands behind all the rows that it ties with. An excluded one has the place inf.
        """
        results = [torch.zeros(0, dtype=torch.float64)]
        for all_queries, own_slice in self._rounds(
            lambda: self._checked(queries, exclude, targets, k=1), k=None
        ):
            # The target's score is taken from the same matrix product as the others. A separate product would
            # round differently, and break ties.
            to_beat = torch.full((len(all_queries.vectors),), -torch.inf)
            for ids, scores in self._scores(all_queries):
                in_slab, columns = _find(all_queries.targets, ids)
                to_beat[in_slab] = scores[in_slab.nonzero()[:, 0], columns].cpu()
            to_beat = torch.stack(self._gather(to_beat)).amax(0)
            places = torch.zeros(len(to_beat), dtype=torch.float64)
            for _, scores in self._scores(all_queries):
                places += (scores >= to_beat.to(scores.device)[:, None]).sum(1).cpu()
            places = torch.stack(self._gather(places)).sum(0)
            results.append(places.where(to_beat > -torch.inf, torch.inf)[own_slice])
        return torch.cat(results)

    def _checked(self, queries: Tensor, exclude: Any, targets: Tensor | None, k: int) -> _Queries:
        """Return this rank's queries on the CPU, or raise a ValueError that says what is wrong with them."""
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        if queries.dim() != 2 or queries.shape[1] != self.dim:
            raise ValueError(f"queries must have the shape [count, {self.dim}], not {list(queries.shape)}")
        if targets is None:
            targets = torch.zeros(len(queries))
        checked = _Queries(
            queries.detach().float().cpu(), _as_pairs(exclude, len(queries)), targets.long().cpu()
        )
        if checked.targets.shape != (len(queries),) or not self._rows_now().are_ids(checked.targets).all():
            raise ValueError(
                f"each of the {len(queries)} queries needs one target, from 0 to {self.rows - 1}"
            )
        if not checked.vectors.isfinite().all():
            raise ValueError("the queries are not finite; if training has diverged, lower the learning rates")
        return checked

    def _rounds(self, check: Callable[[], _Queries], k: int | None) -> Iterator[tuple[_Queries, slice]]:
        """Yield each round's queries of all ranks, and the slice of them that is this rank's.

        If `check` raises on any rank, every rank raises that error, so that none is left waiting.
        """
        try:
            own_queries = check()
            problem = None
        except (ValueError, TypeError) as error:
            own_queries = None
            problem = str(error)
        count = 0
        if own_queries is not None:
            count = len(own_queries.vectors)
        reports = self._gather((problem, count, k))
        problems, counts, ks = zip(*reports, strict=True)
        if problem := next(filter(None, problems), None):
            raise ValueError(problem)
        if len(set(ks)) > 1:
            raise ValueError(f"every rank needs the same k, but they have {list(ks)}")
        assert own_queries is not None
        rank = 0
        if self._group is not None:
            rank = self._group.rank()
        size = max(_ROUND_QUERIES // len(reports), 1)
        for start in range(0, max(counts), size):
            parts = self._gather(own_queries.part(start, start + size))
            firsts = [0]
            for part in parts:
                part.excluded[0] += firsts[-1]
                firsts.append(firsts[-1] + len(part.vectors))
            vectors, excluded, targets = zip(*parts, strict=True)
            all_queries = _Queries(torch.cat(vectors), torch.cat(excluded, dim=1), torch.cat(targets))
            yield all_queries, slice(firsts[rank], firsts[rank + 1])

    def _scores(self, queries: _Queries) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the ids and the scores of each of this rank's slabs. NaN and excluded rows score -inf."""
        for ids, slab in self._slabs():
            with torch.autocast(slab.device.type, enabled=False):
                scores = queries.vectors.to(slab.device) @ slab.float().T
            scores.nan_to_num_(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
            query_numbers, excluded = queries.excluded
            in_slab, columns = _find(excluded, ids)
            scores[query_numbers[in_slab].to(slab.device), columns.to(slab.device)] = -torch.inf
            yield ids, scores

    def _slabs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows that this rank scores, a slab at a time, as ascending ids and their vectors."""
        rows = self._rows_now()
        if self._whole_rows:
            for ids in rows.own_ids():
                for start in range(0, len(ids), _SLAB_ROWS):
                    (block,) = rows.read([WEIGHT], ids[start : start + _SLAB_ROWS])
                    yield as_tensor(block.ids), block.values[WEIGHT]
            return
        # The table is sharded by columns, so the ranks put each slab together and take turns to score it.
        for turn, first in enumerate(range(0, self.rows, _SLAB_ROWS)):
            ids = range(first, min(first + _SLAB_ROWS, self.rows))
            pieces = []
            for block in rows.read([WEIGHT], ids):
                index = as_tensor(block.ids) - first, within(block.columns(WEIGHT), 0)
                pieces.append((index, block.values[WEIGHT].to("cpu", torch.float32, copy=True)))
            pieces_by_rank = self._gather(pieces)
            if self._group is None or turn % len(pieces_by_rank) == self._group.rank():
                slab = torch.empty(len(ids), self.dim)
                for index, piece in (each for of_rank in pieces_by_rank for each in of_rank):
                    slab[index] = piece
                yield as_tensor(ids), slab

    def _gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return [value]
        return ranks.gather(value, self._group)


def top_k(model: nn.Module, table: str, queries: Tensor, k: int, exclude: Any = None) -> TopK:
    """Search a model's table as `Catalogue.top_k` does.

    Every rank must call it, outside the model's forward.
    """
    return Catalogue.of_table(model, table).top_k(queries, k, exclude)


def _as_pairs(exclude: Any, queries: int) -> Tensor:
    """Convert any form of `exclude` to a `[2, pairs]` tensor of queries' numbers and rows."""
    if exclude is None:
        return torch.zeros(2, 0, dtype=torch.int64)
    if isinstance(exclude, Tensor):
        if exclude.dim() != 2 or len(exclude) != 2 or not ((exclude[0] >= 0) & (exclude[0] < queries)).all():
            raise ValueError("as a tensor, exclude must be [2, pairs]: numbers of queries, and rows")
        return exclude.long().cpu()
    if hasattr(exclude, "lengths"):
        rows = exclude.values().long().cpu()
        lengths = exclude.lengths().long().cpu()
    else:
        rows = torch.tensor([int(row) for of_query in exclude for row in of_query], dtype=torch.int64)
        lengths = torch.tensor([len(of_query) for of_query in exclude], dtype=torch.int64)
    if len(lengths) != queries:
        raise ValueError(f"exclude has {len(lengths)} lists, but there are {queries} queries")
    return torch.stack([torch.repeat_interleave(lengths), rows])


def _find(wanted: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Say which of `wanted` are among these ascending ids, and return the places of those that are."""
    places = torch.searchsorted(ids, wanted.contiguous()).clamp_(max=len(ids) - 1)
    found = ids[places] == wanted
    return found, places[found]


def _nothing(queries: int, k: int) -> TopK:
    """Return a result in which no query has found any row."""
    return TopK(torch.full((queries, k), -torch.inf), torch.full((queries, k), -1))


def _best_of(scores: Tensor, ids: Tensor, k: int) -> TopK:
    """Return each query's `k` best rows of one slab."""
    values, places = scores.topk(min(k + 1, scores.shape[1]))
    if values.shape[1] > k and (tied := values[:, k] == values[:, k - 1]).any():
        # topk picks any of equal scores. Only where they straddle the cut does that take a whole sort.
        places[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    return TopK(values[:, :k].cpu(), ids[places[:, :k].cpu()])


def _merged(parts: list[TopK], k: int) -> TopK:
    """Return each query's `k` best rows of several partial results. Of equal scores, the lower id wins."""
    scores, ids = (torch.cat(column, dim=1) for column in zip(*parts, strict=True))
    ids, by_id = ids.sort(dim=1)
    scores, by_score = scores.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    scores = scores[:, :k]
    ids = ids.gather(1, by_score[:, :k])
    return TopK(scores.clone(), ids.where(scores > -torch.inf, -1))
