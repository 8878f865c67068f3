"""What a training job leaves for the terminal and the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """The quality and the speed of a finished run, and where its tables lived."""

    metrics: dict[str, Any]  # metrics.json: no timings, so that one seed gives one file
    samples_per_second: float
    timings: str
    bottleneck: str
    placement: dict[str, str]
