"""The keywords of a pipeline's constructor."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from functools import cached_property
from typing import Any, Literal, Self

import torch
import torch.distributed as dist

_HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords, checked. TrainPipelineSparseDist's docstring says what each one does."""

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
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """From all the arguments of a pipeline's constructor, which must name every one of these."""
        chosen = {field.name: arguments[field.name] for field in fields(cls)}
        if isinstance(chosen["timeout"], timedelta):
            chosen["timeout"] = chosen["timeout"].total_seconds()
        return cls(**chosen)

    def __post_init__(self) -> None:
        self._require("grad_accum", self.grad_accum is None or _counts(self.grad_accum, 1), "1 or more")
        self._require("prefetch", _counts(self.prefetch, 0), "a number of windows, 0 or more")
        self._require("max_skips", _counts(self.max_skips, 1), "1 or more")
        self._require("uneven", self.uneven in ("join", "stop"), '"join" or "stop"')
        self._require("timeout", _positive(self.timeout), "a positive number of seconds")
        self._require("clip_norm", self.clip_norm is None or _positive(self.clip_norm), "positive")
        self._require("staleness", self.staleness in (0, 1), "0 or 1")
        for name in ("amp_dtype", "wire_dtype"):
            self._require(name, getattr(self, name) in (None, *_HALF), "torch.bfloat16 or torch.float16")
        for name in ("transform", "loss_weight"):
            self._require(name, getattr(self, name) is None or callable(getattr(self, name)), "a function")
        for scheduler in self.schedulers:
            plateau = isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
            self._require("scheduler", hasattr(scheduler, "step") and not plateau, "one with a plain step()")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    @cached_property
    def window(self) -> int:
        """Batches a window."""
        return self.grad_accum or 1

    @cached_property
    def autocast(self) -> torch.dtype | None:
        return self.amp_dtype or (torch.bfloat16 if self.enable_amp else None)

    @cached_property
    def scales_loss(self) -> bool:
        return self.autocast is torch.float16 and self.enable_grad_scaling

    @cached_property
    def may_skip(self) -> bool:
        return self.skip_nonfinite or self.scales_loss

    @cached_property
    def schedulers(self) -> list[Any]:
        if isinstance(self.scheduler, (list, tuple)):
            return list(self.scheduler)
        return [] if self.scheduler is None else [self.scheduler]


def _counts(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _positive(value: object) -> bool:
    return isinstance(value, (int, float)) and not math.isnan(value) and value > 0
