"""Takes the optimizer step: it gathers the accumulated gradient, clips or skips it, and steps each weight.

That *closes* a window, which is the batches of one step. Before it, each rank sends all others its *mask*, an
integer of flags. Bit 0 says that a learning rate has changed, and bit 1 that the user has asked for a stop.
Each further bit stands for one replicated parameter, and says that it may have a gradient on that rank.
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

_RATES_CHANGED = 0b01
_STOP_REQUESTED = 0b10
_FLAG_BITS = 2  # The parameters' bits begin above those two.
# A larger factor than 2 ** 12 would risk an overflow of float16, whose largest number is about 2 ** 16.
_LARGEST_BOOST_EXPONENT = 12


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
        self.mask_bits = _FLAG_BITS + len(dense.replicas.parameters)
        # Whether some dense gradients are large enough to be summed over the ranks during the backward.
        self.sums_early = dense.replicas.sums_early
        self._early: EarlySums | None = None

    def mask(self, stop_requested: bool) -> int:
        """Return this rank's mask for the open window."""
        # A table that was frozen in the middle of the window still steps by the gradient that it got before.
        trained_earlier = {table.parameter for table in self._tables.all if table.trained_earlier}
        if self._peers.others:
            parameter_bits = self._dense.replicas.mask(trained_earlier)
        else:
            parameter_bits = 0
        flags = _RATES_CHANGED * self._tables.follower.changed() | _STOP_REQUESTED * stop_requested
        return parameter_bits << _FLAG_BITS | flags

    def summing_early(self, masks: Sequence[int]) -> AbstractContextManager[None]:
        """Return the context that sums dense gradients during a window's last backward.

        All ranks must first have agreed that their forward is done.
        """
        self._early = self._dense.replicas.early_sums([mask >> _FLAG_BITS for mask in masks])
        return self._early.during_backward()

    def apply(self, window: Window, masks: Sequence[int]) -> Update:
        """Step the weights by the window's gradient, or skip the window. `masks` has every rank's mask."""
        early = self._early
        self._early = None
        if not window.actual_weight:  # No batch on any rank had rows, or all had a loss weight of 0.
            return Update()
        if any([mask & _RATES_CHANGED for mask in masks]):
            # Pass the new learning rates on to the tables that torchrec's fused optimizer has no group for.
            self._tables.follower.catch_up()
        # Gradients were hidden from the hooks of apply_optimizer_in_backward. They now go back into `.grad`.
        self._dense.deferred.give_back()
        self._dense.undo_fsdp_averaging()
        scale: Tensor | float = window.early_end_correction() / self._counters.loss_scale
        if not (self._tables.all or self._peers.others or self._needs_norm or scale != 1):
            return self._step(None)  # The gradient is already complete.

        with self._peers.merging("closing a window"):
            wait_for_tables = self._tables.send_gradients(window.lookups, self._boost(window))
            wait_for_dense = functools.cache(
                self._dense.replicas.sum_gradients([mask >> _FLAG_BITS for mask in masks], early)
            )
        table_gradients = wait_for_tables()

        norms = None
        if self._needs_norm:
            wait_for_dense()
            norms = self._norms(table_gradients, window, scale)
            if self._options.may_skip and not self._accept(norms.overall):
                self._counters.count_skip()
                return Update(skipped=True, norms=norms)
            if self._options.clip_norm is not None:  # This is the formula of clip_grad_norm_.
                scale = (self._options.clip_norm / (norms.overall + 1e-6)).clamp(max=1.0) * scale

        for gradient in table_gradients:
            gradient.step(scale)
        wait_for_dense()
        if isinstance(scale, Tensor) or scale != 1:
            _multiply(self._dense.gradients(), scale)
        return self._step(norms)

    def _step(self, norms: Norms | None) -> Update:
        """Step the dense parameters and the schedulers."""
        self._dense.step()
        for scheduler in self._options.schedulers:
            # torch warns if a scheduler's optimizer has not stepped, and the tables' never does. Stepping it
            # for show would run the user's hooks, so this sets the flag that torch looks for.
            vars(getattr(scheduler, "optimizer", scheduler))["_opt_called"] = True
            scheduler.step()
        self._counters.count_step()
        return Update(stepped=True, norms=norms)

    def _boost(self, window: Window) -> float:
        """Return the factor by which table gradients are multiplied for sending.

        A mean loss leaves gradients of about 1 / rows, which float16 would flush to zero. So the factor is
        the power of two that is nearest to the window's rows.
        """
        if self._options.wire_dtype is not torch.float16 or self._options.scales_loss:
            return 1.0
        return 2.0 ** min(_LARGEST_BOOST_EXPONENT, max(0, round(math.log2(window.expected_weight))))

    def _norms(self, table_gradients: list[SparseGradient], window: Window, scale: Tensor | float) -> Norms:
        """Return the gradient's norms, which are the same on every rank.

        The overall norm is also NaN if, under skip_nonfinite, one of the window's losses is not finite.
        """
        # This maps each parameter to its gradient's squared norm. Over all ranks, each is counted once.
        squares: dict[Tensor, Tensor] = {}
        dense = self._dense.gradients_for_norm()
        dense_squares = []
        for dtype in dict.fromkeys(gradient.dtype for gradient in dense.values()):
            alike = {parameter: gradient for parameter, gradient in dense.items() if gradient.dtype == dtype}
            at_least_float32 = torch.promote_types(dtype, torch.float32)
            lengths = torch._foreach_norm(list(alike.values()), 2, at_least_float32)
            dense_squares.append(torch.stack(lengths).double().square())
            squares |= zip(alike, dense_squares[-1].unbind(), strict=True)
        if self._peers.rank:  # A table that every rank has in full is counted by rank 0 alone.
            table_gradients = [each for each in table_gradients if not each.replicated]
        by_shard = [each.squared_norms() for each in table_gradients]
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        # A finite loss times 0 adds nothing to the sum, and any other makes it NaN.
        nan_checks = (loss.double().view(1) * 0 for loss in window.losses_to_check)
        terms = [zero[None], *dense_squares, *by_shard, *nan_checks]
        totals = [torch.cat(terms).sum()]
        if self._options.table_norms:
            tables_by_name = self._tables.by_name
        else:
            tables_by_name = {}
        if tables_by_name:
            for gradient, each in zip(table_gradients, by_shard, strict=True):
                for table, square in zip(gradient.tables, each, strict=True):
                    squares[table.parameter] = squares.get(table.parameter, zero) + square
            totals += [squares.get(parameter, zero) for parameter in tables_by_name.values()]
        over_all_ranks = self._peers.sum("summing the gradient's norm", torch.stack(totals))()
        norms = over_all_ranks.sqrt().float() * scale
        by_table = None
        if self._options.table_norms:
            by_table = dict(zip(tables_by_name, norms[1:], strict=True))
        return Norms(overall=norms[0], by_table=by_table)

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
