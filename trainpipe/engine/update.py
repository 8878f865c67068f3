"""Closing a window: gather the whole gradient, clip it or skip it, and step every weight once."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers
from trainpipe.dense.parameters import DenseParameters
from trainpipe.engine.result import Update
from trainpipe.engine.window import Window
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.fused import SparseGradient
from trainpipe.tables.model_tables import ModelTables

_FIRST_SCALE, _GROWTH_INTERVAL = 65536.0, 2000  # as in torch.amp.GradScaler


class Updater:
    """Steps the weights, and counts the steps and the skips."""

    def __init__(
        self, dense: DenseParameters, tables: ModelTables, peers: Peers, streams: Streams, options: Options
    ) -> None:
        self._dense, self._tables, self._peers, self._options = dense, tables, peers, options
        self._device = streams.device
        self.may_skip = options.skip_nonfinite or options.scales_loss
        self._needs_norm = self.may_skip or options.clip_norm is not None
        self.mask_bits = 1 + len(dense.replicas.parameters)
        self.steps = self.skipped = self.skipped_in_a_row = self._steps_at_scale = 0
        self.loss_scale = _FIRST_SCALE if options.scales_loss else 1.0

    def mask(self) -> int:
        """For the header. Bit 0: the tables' learning rates have changed. The rest is the replicas' mask."""
        replicas = self._dense.replicas.mask() if self._peers.others else 0
        return replicas << 1 | self._tables.follower.changed()

    def apply(self, window: Window, masks: Sequence[int]) -> Update:
        """`masks` are every rank's."""
        if not window.weight:
            return Update()
        if any(mask & 1 for mask in masks):
            self._tables.follower.catch_up()
        self._dense.held_back.give_back()
        scale: Tensor | float = window.correction() / self.loss_scale
        if not (self._tables.all or self._peers.others or self._needs_norm or scale != 1):
            return self._step(None)  # the gradient is whole as it is

        with self._peers.merging("closing a window"):
            wait_for_tables = self._tables.send_gradients(window.lookups, self._boost(window))
            wait_for_dense = functools.cache(
                self._dense.replicas.sum_gradients([mask >> 1 for mask in masks])
            )
        sparse = wait_for_tables()

        norm = None
        if self._needs_norm:
            wait_for_dense()
            norm = self._norm(sparse, window) * scale
            if self.may_skip and not self._accept(norm):
                return Update(skipped=True, norm=norm)
            if self._options.clip_norm is not None:  # as clip_grad_norm_
                scale = (self._options.clip_norm / (norm + 1e-6)).clamp(max=1.0) * scale

        for table in sparse:
            table.step(scale)
        wait_for_dense()
        if isinstance(scale, Tensor) or scale != 1:
            for gradient in self._dense.gradients():
                gradient.mul_(scale)
        return self._step(norm)

    def _step(self, norm: Tensor | None) -> Update:
        self._dense.step()
        for scheduler in self._options.schedulers:
            # torch warns if a scheduler's optimizer has not stepped, and the tables' never does. Stepping it
            # for show would run the user's hooks, so this sets the mark that torch looks for.
            vars(getattr(scheduler, "optimizer", scheduler))["_opt_called"] = True
            scheduler.step()
        self.steps += 1
        return Update(stepped=True, norm=norm)

    def _boost(self, window: Window) -> float:
        """A mean loss leaves gradients about 1 / rows small, which a float16 wire would flush to zero."""
        if self._options.wire_dtype is not torch.float16 or self._options.scales_loss:
            return 1.0
        return 2.0 ** min(12, max(0, round(math.log2(window.expected))))

    def _norm(self, sparse: list[SparseGradient], window: Window) -> Tensor:
        """Of the whole model's gradient; the same on every rank. NaN too if a loss that counts is."""
        norms = [torch.zeros((), device=self._device)]
        for gradient in self._dense.counted_gradients():
            norms.append(
                torch.linalg.vector_norm(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32))
            )
        norms += [loss * 0 for loss in window.losses]
        squares = torch.stack([norm.double() for norm in norms]).square().sum()
        for table in sparse:
            squares += table.squared_norm()
        return self._peers.sum("summing the gradient's norm", squares.view(1))()[0].sqrt().float()

    def _accept(self, norm: Tensor) -> bool:
        """Whether the window may step. On a GPU the host waits for the answer."""
        finite = bool(norm.isfinite())
        if finite:
            self.skipped_in_a_row = 0
        else:
            self.skipped += 1
            self.skipped_in_a_row += 1
        if self._options.scales_loss:
            self._rescale(finite)
        return finite

    def _rescale(self, finite: bool) -> None:
        self._steps_at_scale += 1
        if not finite:
            self.loss_scale, self._steps_at_scale = self.loss_scale / 2, 0
        elif self._steps_at_scale == _GROWTH_INTERVAL:
            self.loss_scale, self._steps_at_scale = self.loss_scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "steps_at_scale": self._steps_at_scale,
            "loss_scale": self.loss_scale if self._options.scales_loss else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self.skipped = state["steps"], state["skipped"]
        self.skipped_in_a_row, self._steps_at_scale = state["skipped_in_a_row"], state["steps_at_scale"]
        if state["loss_scale"] is not None:
            self.loss_scale = state["loss_scale"]
