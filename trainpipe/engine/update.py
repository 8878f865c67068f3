"""Closing a window: gather the whole gradient, judge it, and step every weight once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers
from trainpipe.dense.parameters import Dense
from trainpipe.engine.result import Outcome
from trainpipe.engine.window import Window
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.engine import Tables

_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000  # as in torch.amp.GradScaler


class Updater:
    def __init__(
        self, dense: Dense, tables: Tables, peers: Peers, streams: Streams, options: Options
    ) -> None:
        self._dense, self._tables, self._peers, self._options = dense, tables, peers, options
        self._device = streams.device
        self.skips = options.skip_nonfinite or options.scales_loss
        self._judges = self.skips or options.clip_norm is not None
        self.steps = self.skipped = self.skipped_in_a_row = self.steps_at_scale = 0
        self.loss_scale = _FIRST_SCALE if options.scales_loss else 1.0

    @property
    def bits(self) -> int:
        return 1 + self._dense.bits

    def mask(self) -> int:
        """Bits: the tables' learning rates have changed; then, each dense parameter may get a gradient."""
        return self._tables.following.changed() | (self._dense.mask() << 1 if self._peers.others else 0)

    def apply(self, window: Window, masks: Sequence[int]) -> Outcome:
        if not window.weight:
            return Outcome()
        if any(mask & 1 for mask in masks):
            self._tables.following.catch_up()
        self._dense.stash.give_back()
        if not (self._tables.all or self._peers.others or self._judges or window.expected != window.weight):
            return self._step(None)  # nothing to gather, and nothing to judge
        with self._peers.merging("closing a window"):
            summed = self._tables.send_gradients(window.lookups, self._boost(window))
            reduced = self._dense.reduce([mask >> 1 for mask in masks])
        sparse = summed()
        exact = math.isclose(window.expected, window.weight, rel_tol=1e-12)
        factor, norm = (1.0 if exact else window.expected / window.weight) / self.loss_scale, None
        if self._judges or factor != 1:
            reduced()
            reduced = _nothing
            sparse = [(bank, bank.kernel.sum_rows(each)) for bank, each in sparse]
            rows = [each.pieces[0] for _, each in sparse]
            if self._judges:
                norm = self._norm(self._dense.counted_gradients() + rows, window) * factor
                if self.skips and not self._accept(norm):
                    return Outcome(skipped=True, norm=norm)
            self._scale(self._dense.gradients() + rows, factor, norm)
        for bank, each in sparse:
            bank.update(each)  # beside the sum of the dense gradients, unless that was needed above
        reduced()
        return self._step(norm)

    def _step(self, norm: Tensor | None) -> Outcome:
        self._dense.step()
        for scheduler in self._options.schedulers:
            # Or it warns that its optimizer has not stepped, which that of the tables never does.
            vars(getattr(scheduler, "optimizer", scheduler))["_opt_called"] = True
            scheduler.step()
        self.steps += 1
        return Outcome(stepped=True, norm=norm)

    def _boost(self, window: Window) -> float:
        """A mean loss leaves gradients about 1 / rows small, which float16 would flush to zero."""
        if self._options.wire_dtype is not torch.float16 or self._options.scales_loss:
            return 1.0
        return 2.0 ** min(12, max(0, round(math.log2(window.expected))))

    def _norm(self, gradients: list[Tensor], window: Window) -> Tensor:
        """Of the whole model's gradient; the same on every rank. NaN too if a loss that counts is."""
        terms = [torch.zeros((), device=self._device)]
        terms += [
            torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)) for g in gradients
        ]
        terms += [loss * 0 for loss in window.losses]
        squares = torch.stack([term.double() for term in terms]).square().sum().view(1)
        return self._peers.sum("summing the gradient's norm", squares)()[0].sqrt().float()

    def _scale(self, gradients: list[Tensor], factor: float, norm: Tensor | None) -> None:
        scale: Tensor | float = factor
        if norm is not None and self._options.clip_norm is not None:
            scale = (self._options.clip_norm / (norm + 1e-6)).clamp(max=1.0) * factor  # as clip_grad_norm_
        elif factor == 1:
            return
        for gradient in gradients:
            gradient.mul_(scale)

    def _accept(self, norm: Tensor) -> bool:
        finite = bool(norm.isfinite())  # the one place where the host waits for a GPU
        self.skipped += not finite
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        if self._options.scales_loss:
            self.steps_at_scale = self.steps_at_scale + 1 if finite else 0
            if not finite or self.steps_at_scale == _GROWTH_INTERVAL:
                self.loss_scale *= 2.0 if finite else 0.5
                self.steps_at_scale = 0
        return finite


def _nothing() -> None:
    pass
