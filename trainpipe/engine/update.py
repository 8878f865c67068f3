"""Takes the optimizer step: it gathers the accumulated gradient, clips or skips it, and steps each weight.

That *closes* a window, which is the batches of one step. A *header* is the short status message that each
rank sends to all others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers
from trainpipe.dense.early import EarlySums
from trainpipe.dense.parameters import DenseParameters
from trainpipe.engine.counters import Counters
from trainpipe.engine.result import Norms, Update
from trainpipe.engine.window import Window
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.fused import SparseGradient
from trainpipe.tables.model_tables import ModelTables

_RATES_CHANGED = 1
_STOP_REQUESTED = 2
_FLAGS = 2


def any_requests_a_stop(masks: Sequence[int]) -> bool:
    return any([mask & _STOP_REQUESTED for mask in masks])


class Updater:
    """Applies a window's gradient to the tables and the dense parameters, and steps the schedulers."""

    def __init__(
        self,
        dense: DenseParameters,
        tables: ModelTables,
        counters: Counters,
        peers: Peers,
        streams: Streams,
        options: Options,
    ) -> None:
        self._dense = dense
        self._tables = tables
        self._counters = counters
        self._peers = peers
        self._device = streams.device
        self._options = options
        self._needs_norm = options.may_skip or options.clip_norm is not None or options.table_norms
        self.mask_bits = _FLAGS + len(dense.replicas.parameters)
        self.sums_early = dense.replicas.sums_early
        self._early: EarlySums | None = None

    def mask(self, stop_requested: bool) -> int:
        """Return this rank's mask for the header: the flags in the low bits, then the replicas' mask."""
        due = {table.parameter for table in self._tables.all if table.trained_earlier}
        if self._peers.others:
            replicas = self._dense.replicas.mask(due)
        else:
            replicas = 0
        flags = _RATES_CHANGED * self._tables.follower.changed() | _STOP_REQUESTED * stop_requested
        return replicas << _FLAGS | flags

    def summing_early(self, masks: Sequence[int]) -> AbstractContextManager[None]:
        """Return the context that sums dense gradients during a window's last backward.

        All ranks must first have agreed that their forward is done.
        """
        self._early = self._dense.replicas.early_sums([mask >> _FLAGS for mask in masks])
        return self._early.during_backward()

    def apply(self, window: Window, masks: Sequence[int]) -> Update:
        """Step the weights by the window's gradient, or skip the window. `masks` has every rank's mask."""
        early = self._early
        self._early = None
        if not window.weight:
            return Update()
        if any([mask & _RATES_CHANGED for mask in masks]):
            self._tables.follower.catch_up()
        self._dense.deferred.give_back()
        self._dense.undo_averaging()
        scale: Tensor | float = window.correction() / self._counters.loss_scale
        if not (self._tables.all or self._peers.others or self._needs_norm or scale != 1):
            return self._step(None)  # The gradient is already complete.

        with self._peers.merging("closing a window"):
            wait_for_tables = self._tables.send_gradients(window.lookups, self._boost(window))
            wait_for_dense = functools.cache(
                self._dense.replicas.sum_gradients([mask >> _FLAGS for mask in masks], early)
            )
        sparse = wait_for_tables()

        norms = None
        if self._needs_norm:
            wait_for_dense()
            norms = self._norms(sparse, window, scale)
            if self._options.may_skip and not self._accept(norms.whole):
                self._counters.count_skip()
                return Update(skipped=True, norms=norms)
            if self._options.clip_norm is not None:  # This is the formula of clip_grad_norm_.
                scale = (self._options.clip_norm / (norms.whole + 1e-6)).clamp(max=1.0) * scale

        for table in sparse:
            table.step(scale)
        wait_for_dense()
        if isinstance(scale, Tensor) or scale != 1:
            _multiply(self._dense.gradients(), scale)
        return self._step(norms)

    def _step(self, norms: Norms | None) -> Update:
        self._dense.step()
        for scheduler in self._options.schedulers:
            # torch warns if a scheduler's optimizer has not stepped, and the tables' never does. Stepping it
            # for show would run the user's hooks, so this sets the mark that torch looks for.
            vars(getattr(scheduler, "optimizer", scheduler))["_opt_called"] = True
            scheduler.step()
        self._counters.count_step()
        return Update(stepped=True, norms=norms)

    def _boost(self, window: Window) -> float:
        """Return the factor by which table gradients are multiplied for sending.

        A mean loss leaves gradients of about 1 / rows, which float16 would flush to zero.
        """
        if self._options.wire_dtype is not torch.float16 or self._options.scales_loss:
            return 1.0
        return 2.0 ** min(12, max(0, round(math.log2(window.expected))))

    def _norms(self, sparse: list[SparseGradient], window: Window, scale: Tensor | float) -> Norms:
        """Return the gradient's norms, which are the same on every rank.

        The overall norm is also NaN if one of the window's watched losses is not finite.
        """
        # These are keyed by parameter. Over all ranks, they count each gradient once.
        squares: dict[Tensor, Tensor] = {}
        dense = self._dense.counted_gradients()
        sums = []
        for dtype in dict.fromkeys(gradient.dtype for gradient in dense.values()):
            alike = {parameter: gradient for parameter, gradient in dense.items() if gradient.dtype == dtype}
            lengths = torch._foreach_norm(list(alike.values()), 2, torch.promote_types(dtype, torch.float32))
            sums.append(torch.stack(lengths).double().square())
            squares |= zip(alike, sums[-1].unbind(), strict=True)
        if self._peers.rank:  # Only rank 0 counts the replicas.
            sparse = [table for table in sparse if not table.replicated]
        by_shard = [table.squared_norms() for table in sparse]
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        terms = [zero[None], *sums, *by_shard, *(loss.double().view(1) * 0 for loss in window.losses)]
        totals = [torch.cat(terms).sum()]
        if self._options.table_norms:
            named = self._tables.by_name
        else:
            named = {}
        if named:
            for gradient, each in zip(sparse, by_shard, strict=True):
                for table, square in zip(gradient.tables, each, strict=True):
                    squares[table.parameter] = squares.get(table.parameter, zero) + square
            totals += [squares.get(parameter, zero) for parameter in named.values()]
        norms = self._peers.sum("summing the gradient's norm", torch.stack(totals))().sqrt().float() * scale
        return Norms(
            norms[0], dict(zip(named, norms[1:], strict=True)) if self._options.table_norms else None
        )

    def _accept(self, norm: Tensor) -> bool:
        """Return whether the window may step. On a GPU the host waits for the answer."""
        return bool(norm.isfinite())


def _multiply(gradients: list[Tensor], scale: Tensor | float) -> None:
    """Scale the gradients in place. The dense ones share one kernel launch."""
    for gradient in gradients:
        if gradient.is_sparse:
            gradient.mul_(scale)
    if dense := [gradient for gradient in gradients if not gradient.is_sparse]:
        torch._foreach_mul_(dense, scale)
