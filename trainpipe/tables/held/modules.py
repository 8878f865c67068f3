"""nn.Embedding and nn.EmbeddingBag for a table that is sharded, keyed, cached or in half precision.

The pipeline serves their calls itself. `forward` is for the calls made outside it.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainpipe.comm import ranks
from trainpipe.errors import BatchError
from trainpipe.tables.held import state_dicts
from trainpipe.tables.held.holding import Holding


class Held(nn.Module):
    """What the two classes below add to torch's."""

    holding: Holding
    weight: Any
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None
    sparse: bool

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.holding.is_whole:
            vectors = self._read(input.reshape(-1).to("cpu", torch.int64)).to(input.device)
            if self.weight.requires_grad and torch.is_grad_enabled():
                vectors = _OnlyInAPipeline.apply(vectors.requires_grad_(), self.holding.name)
        elif self.weight.dtype.itemsize == 2 and not self.holding.on_its_own:
            vectors = _HalfRows.apply(self.weight, input.reshape(-1).long(), self.sparse)
        else:
            return super().forward(input, *args, **kwargs)
        return self.finish(vectors, input, *args, **kwargs)

    def finish(self, vectors: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The result of a call, from the float32 row of each id in `input`."""
        raise NotImplementedError

    def _in_own_dtype(self, result: Tensor) -> Tensor:
        """A collection gives float32, whatever its rows are."""
        return result.to(self.weight.dtype) if self.holding.on_its_own else result

    def _read(self, ids: Tensor) -> Tensor:
        """Every rank calls it, if the table is sharded."""
        everyones = ranks.gather(ids) if self.holding.blocks else [ids]
        for asked in () if self.holding.mapped else everyones:
            if len(bad := asked[(asked < 0) | (asked >= self.num_embeddings)]):
                raise BatchError(
                    f'table "{self.holding.name}" has {self.num_embeddings} rows, and no id {bad[0]}'
                )
        if not self.holding.blocks:
            return self._own_part_of(ids)
        answers = ranks.gather([self._own_part_of(asked) for asked in everyones])
        return torch.stack([theirs[dist.get_rank()] for theirs in answers]).sum(0)

    def _own_part_of(self, ids: Tensor) -> Tensor:
        """Their rows, with zeros for what other ranks hold."""
        own, mine = self.holding.own, self.holding.owns(ids)
        result = torch.zeros(len(ids), self.embedding_dim, device="cpu")
        if self.holding.keyed is not None:
            result[mine] = self.holding.keyed.read(ids[mine])
        elif mine.any():
            row, column = (0, 0) if own is None else (own.rows.start, own.columns.start)
            rows = self.weight.detach()[(ids[mine] - row).to(self.weight.device)]
            result[mine, column : column + rows.shape[1]] = rows.cpu().float()
        return result

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """`model.to` leaves a cached table behind its cache, and takes keyed rows along."""
        if self.holding.any_cache is not None:
            return self
        super()._apply(fn, recurse)
        if (keyed := self.holding.keyed) is not None and self.weight.device not in (keyed.home.device, _META):
            keyed.house(self.weight.device, keyed.state_columns)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.holding.keyed is None and not self.holding.blocks:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        else:
            destination.update({prefix + name: value for name, value in state_dicts.save(self).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:  # type: ignore[override]
        if self.holding.is_whole:
            super()._load_from_state_dict(state_dict, prefix, *more)
            return
        *_, missing, _, errors = more
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if "weight" not in own:
            missing.append(f"{prefix}weight")
        elif (reason := state_dicts.load(self, own)) is not None:
            errors.append(f"{prefix}weight {reason}")


_META = torch.device("meta")


class HeldEmbedding(Held, nn.Embedding):
    """One vector an id."""

    def finish(self, vectors: Tensor, input: Tensor) -> Tensor:  # type: ignore[override]
        if input.dim() != 1:  # a view costs a node of the graph, even if it changes nothing
            vectors = vectors.view(*input.shape, self.embedding_dim)
        return self._in_own_dtype(vectors)


class HeldEmbeddingBag(Held, nn.EmbeddingBag):
    """One vector a bag."""

    def finish(  # type: ignore[override]
        self,
        vectors: Tensor,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """torch pools the vectors as if they were a table, so every mode and form of offsets is its own."""
        places, padding = torch.arange(len(vectors), device=vectors.device).view(input.shape), None
        if self.padding_idx is not None or not len(vectors):
            vectors, padding = nn.functional.pad(vectors, (0, 0, 0, 1)), len(vectors)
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


def hold(module: nn.Module, holding: Holding) -> Held:
    """The same object, since users' code and hooks refer to it. torch's parametrizations do this too."""
    module.__class__ = HeldEmbeddingBag if isinstance(module, nn.EmbeddingBag) else HeldEmbedding
    assert isinstance(module, Held)
    module.holding = holding
    return module


def holding_of(module: nn.Module) -> Holding | None:
    return module.holding if isinstance(module, Held) else None


def is_whole(module: nn.Module) -> bool:
    """Whether torch alone can train it."""
    return not isinstance(module, Held) or module.holding.is_whole


class _HalfRows(torch.autograd.Function):
    """Half-precision rows as float32. A sparse gradient stays float32, where its sums lose nothing."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, sparse: bool) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.sparse = weight.shape, sparse
        if sparse and weight.is_leaf and weight.requires_grad:
            weight.grad_dtype = None  # type: ignore[attr-defined]  # any
        return weight.index_select(0, ids).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        whole = torch.sparse_coo_tensor(
            ctx.saved_tensors[0][None], gradient, ctx.shape, check_invariants=False
        )
        return whole if ctx.sparse else whole.to_dense(), None, None


class _OnlyInAPipeline(torch.autograd.Function):
    """Another loop would silently leave the table as it is."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, table: str) -> Tensor:
        ctx.table = table
        return vectors.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError(
            f'table "{ctx.table}" is sharded, mapped or cached, and trains only in a pipeline; to train the '
            "rest of the model in another loop, freeze it"
        )
