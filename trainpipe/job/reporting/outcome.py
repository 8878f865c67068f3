"""`Outcome`, the results that a finished training job hands to the terminal and the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """The quality and the speed of a finished run, and how its tables were placed on the ranks."""

    metrics: dict[
        str, Any
    ]  # This is metrics.json. It has no timings, so that one seed always gives one file.
    samples_per_second: float
    timings: str
    bottleneck: str
    placement: dict[str, str]
