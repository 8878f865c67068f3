"""The keyword arguments of a pipeline's constructor, checked once and kept in one record.

TrainPipelineSparseDist and TrainPipelineStaged each build an `Options`. They pass it to the training loop
(engine/), the loader thread (feed/) and the code that runs the forward and the backward (dense/, stages/).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

_HALF_PRECISION = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A pipeline's options. The docstring of TrainPipelineSparseDist says what each one does."""

    enable_amp: bool = False
    amp_dtype: torch.dtype | None = None
    enable_grad_scaling: bool = True
    grad_accum: int | None = None
    scheduler: Any = None
    transform: Callable[[Any], Any] | None = None
    loss_weight: Callable[[Any], Any] | None = None
    prefetch: int = 4
    check_batches: bool = True
    uneven: Literal["join", "stop"] = "join"
    timeout: float = 1800.0
    clip_norm: float | None = None
    skip_nonfinite: bool = False
    max_skips: int = 50
    staleness: int = 0
    wire_dtype: torch.dtype | None = None
    compile: bool = False
    process_group: dist.ProcessGroup | None = None
    table_norms: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Build the options from the `locals()` of a pipeline's constructor, which must have every field."""
        chosen = {field.name: arguments[field.name] for field in fields(cls)}
        if isinstance(chosen["timeout"], timedelta):
            chosen["timeout"] = chosen["timeout"].total_seconds()
        return cls(**chosen)

    def __post_init__(self) -> None:
        self._require("grad_accum", self.grad_accum is None or _is_count(self.grad_accum, 1), "1 or more")
        self._require("prefetch", _is_count(self.prefetch, 0), "a number of windows, 0 or more")
        self._require("max_skips", _is_count(self.max_skips, 1), "1 or more")
        self._require("uneven", self.uneven in ("join", "stop"), '"join" or "stop"')
        self._require("timeout", _is_positive(self.timeout), "a positive number of seconds")
        self._require("clip_norm", self.clip_norm is None or _is_positive(self.clip_norm), "positive")
        self._require("staleness", self.staleness in (0, 1), "0 or 1")
        for name in ("amp_dtype", "wire_dtype"):
            dtype = getattr(self, name)
            self._require(name, dtype in (None, *_HALF_PRECISION), "torch.bfloat16 or torch.float16")
        for name in ("transform", "loss_weight"):
            function = getattr(self, name)
            self._require(name, function is None or callable(function), "a function")
        for scheduler in self.schedulers:
            # ReduceLROnPlateau's step() needs a metric, which the pipeline does not have.
            needs_metric = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            has_plain_step = hasattr(scheduler, "step") and not needs_metric
            self._require("scheduler", has_plain_step, "one with a plain step()")

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    @cached_property
    def window(self) -> int:
        """The number of batches in a window, which is the batches of one optimizer step."""
        return self.grad_accum or 1

    @cached_property
    def autocast(self) -> torch.dtype | None:
        """The dtype that the forward runs in under autocast, or None if autocast is off."""
        if self.amp_dtype is not None:
            return self.amp_dtype
        return torch.bfloat16 if self.enable_amp else None

    @cached_property
    def scales_loss(self) -> bool:
        """Whether the loss is scaled dynamically, as GradScaler does for float16."""
        return self.autocast is torch.float16 and self.enable_grad_scaling

    @cached_property
    def may_skip(self) -> bool:
        """Whether an optimizer step can be skipped for a NaN or infinite loss or gradient."""
        return self.skip_nonfinite or self.scales_loss

    @cached_property
    def schedulers(self) -> list[Any]:
        """The schedulers as a list, however many were given."""
        if isinstance(self.scheduler, (list, tuple)):
            return list(self.scheduler)
        return [] if self.scheduler is None else [self.scheduler]


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _is_positive(value: object) -> bool:
    return isinstance(value, (int, float)) and not math.isnan(value) and value > 0
