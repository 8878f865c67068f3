"""Subclasses of nn.Embedding and nn.EmbeddingBag, for tables that torch's own forward cannot look up.

Such a table is sharded, mapped, cached or half precision, or is a plain embedding that `shard` has adopted.

The pipeline serves their calls itself. `forward` is for the calls made outside it.

To *serve* a call is to do its lookup in place of the module's forward. A table `is_whole` if it is an
ordinary parameter on this device, and `is_plain` if its module is in no collection.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm import ranks
from trainpipe.errors import BatchError
from trainpipe.tables import state_dicts
from trainpipe.tables.other_loops import only_in_a_pipeline
from trainpipe.tables.random import hashed
from trainpipe.tables.store.rows import WEIGHT, Rows
from trainpipe.tables.table import ShardedTable, table_of
from trainpipe.tables.whole_reads import require_own_ranks


class TableLeaf(nn.Module):
    """The behaviour that TableEmbedding and TableEmbeddingBag add to torch's classes."""

    sharded_table: ShardedTable
    weight: Any
    embedding_dim: int
    padding_idx: int | None
    sparse: bool
    result_dtype: torch.dtype | None = None  # The model expects this dtype, if `shard` changed it.

    def _table(self) -> ShardedTable:
        return table_of(self) or self.sharded_table

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        table = self.sharded_table
        has_raw_ids = table.is_plain and table.config.ids != "index"
        if table.is_whole and not has_raw_ids:
            # Half-precision rows are read as float32, unless the model itself has built them in that dtype.
            is_as_the_model_built_it = table.is_plain and self.result_dtype is None
            if is_as_the_model_built_it or self.weight.dtype.itemsize != 2:
                return super().forward(input, *args, **kwargs)
        ids = input.reshape(-1).long()
        if has_raw_ids and table.config.ids == "hash":
            rows = hashed(ids, table.config.rows)
        else:
            rows = ids
        if table.is_whole:
            vectors = _FloatRows.apply(self.weight, rows, self.sparse)
        else:
            require_own_parameter(table)
            vectors = _look_up(self._table().rows, rows.cpu()).to(input.device)
            if self.weight.requires_grad and torch.is_grad_enabled():
                vectors = _OnlyInAPipeline.apply(vectors.requires_grad_(), table.name)
        if table.is_plain and self.padding_idx is not None:
            # The padding id never trains. Among raw ids it has no row of its own, and gives zeros.
            if has_raw_ids:
                untrained = torch.zeros_like(vectors)
            else:
                untrained = vectors.detach()
            vectors = untrained.where(ids[:, None] == self.padding_idx, vectors)
        return self.finish(vectors, input, *args, **kwargs)

    def finish(self, vectors: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return the result of a call, given the float32 row of each id in `input`."""
        raise NotImplementedError

    def _in_own_dtype(self, result: Tensor) -> Tensor:
        """Cast a plain embedding's result to its dtype. A collection gives float32, whatever its rows are."""
        table = self.sharded_table
        dtype = self.result_dtype or table.config.dtype
        if table.is_plain and result.dtype is not dtype:
            return result.to(dtype)
        return result

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Move this rank's rows for `model.to`. A cached table's rows stay behind its cache."""
        table = self._table()
        if table.is_whole:
            return super()._apply(fn, recurse)
        rows = table.rows
        moved = fn(torch.empty(0, dtype=table.parameter.dtype, device=rows.device))
        if moved.dtype != table.parameter.dtype:
            raise NotImplementedError(
                f'table "{table.name}" is sharded, mapped or cached, and cannot become {moved.dtype}; '
                "give it that dtype when it is built"
            )
        if rows.cache is None and moved.device != rows.device and not moved.is_meta:
            rows.move_to(moved.device)
            table.replace_rows(rows, is_whole=False)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        table = self._table()
        if table.rows.is_mapped:
            destination.update({prefix + name: value for name, value in state_dicts.save(table.rows).items()})
        else:
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:  # type: ignore[override]
        table = self._table()
        saved = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        if table.is_whole:
            super()._load_from_state_dict(state_dict, prefix, *more)
            return
        *_, missing, _, errors = more
        if WEIGHT not in saved:
            missing.append(prefix + WEIGHT)
        elif (reason := state_dicts.load(table, saved)) is not None:
            errors.append(f"{prefix}{WEIGHT} {reason}")


def require_own_parameter(table: ShardedTable) -> None:
    """Raise if the user has replaced the parameter of a sharded, mapped or cached table."""
    if not table.is_whole and next(table.module.parameters(), None) is not table.parameter:
        raise NotImplementedError(
            f'table "{table.name}" is sharded, mapped or cached, and its parameter was replaced; copy values '
            "in with `copy_` or load_state_dict, and list it in the `ignored_params` of fully_shard"
        )


def _look_up(rows: Rows, ids: Tensor) -> Tensor:
    """Return the float32 row of each id, on the host. If the table is sharded, every rank calls this."""
    require_own_ranks(rows)
    distinct, places = ids.unique(return_inverse=True)
    if rows.placement.is_sharded:
        everyones = ranks.gather(distinct)
    else:
        everyones = [distinct]
    for asked in everyones:
        if len(bad := asked[~rows.are_ids(asked)]):
            raise BatchError(f'table "{rows.name}" has {rows.shape[0]} rows, and no id {bad[0]}')
    answers = [rows.own_part(WEIGHT, asked).float() for asked in everyones]
    if rows.placement.is_sharded:
        answers = [theirs[ranks.rank()] for theirs in ranks.gather(answers)]
    return torch.stack(answers).sum(0)[places]


class TableEmbedding(TableLeaf, nn.Embedding):
    """An nn.Embedding whose weight is a trainpipe table. It gives one vector for each id."""

    def finish(self, vectors: Tensor, input: Tensor) -> Tensor:  # type: ignore[override]
        if vectors.dim() != input.dim() + 1:  # A view costs a node of the graph, even if it changes nothing.
            vectors = vectors.view(*input.shape, self.embedding_dim)
        return self._in_own_dtype(vectors)


class TableEmbeddingBag(TableLeaf, nn.EmbeddingBag):
    """An nn.EmbeddingBag whose weight is a trainpipe table. It gives one vector for each bag."""

    def finish(  # type: ignore[override]
        self,
        vectors: Tensor,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Pool the vectors with torch, as if they were a table, so that every mode and offset form works."""
        places = torch.arange(len(vectors), device=vectors.device).view(input.shape)
        padding = None
        if self.padding_idx is not None or not len(vectors):
            padding = len(vectors)
            vectors = nn.functional.pad(vectors, (0, 0, 0, 1))
        if self.padding_idx is not None:
            places = places.masked_fill(input == self.padding_idx, len(vectors) - 1)
        pooled = nn.functional.embedding_bag(
            places,
            vectors,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=None if per_sample_weights is None else per_sample_weights.float(),
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
        return self._in_own_dtype(pooled)


def as_table_leaf(module: nn.Module) -> None:
    """Turn the module into a TableEmbedding or a TableEmbeddingBag, by changing its class.

    It stays the same object, as under a parametrization, because users' code and hooks refer to it.
    """
    if isinstance(module, nn.EmbeddingBag):
        module.__class__ = TableEmbeddingBag
    else:
        module.__class__ = TableEmbedding


class _FloatRows(torch.autograd.Function):
    """Reads rows of any dtype as float32. A sparse gradient stays float32, where its sums lose nothing."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = weight.shape
        ctx.sparse = sparse
        if sparse and weight.is_leaf and weight.requires_grad:
            weight.grad_dtype = None  # type: ignore[attr-defined]  # This allows any dtype.
        return weight.index_select(0, ids).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        of_weight = torch.sparse_coo_tensor(
            ctx.saved_tensors[0][None], gradient, ctx.shape, check_invariants=False
        )
        return of_weight if ctx.sparse else of_weight.to_dense(), None, None


class _OnlyInAPipeline(torch.autograd.Function):
    """Raises in a backward outside a pipeline, which would otherwise leave the table silently untrained."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, table: str) -> Tensor:
        ctx.table = table
        return vectors.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise only_in_a_pipeline(ctx.table)
