"""`Outcome`, the results that a finished training job hands to the terminal and the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outcome:
    """The quality and the speed of a finished run, and how its tables were placed on the ranks.

    Attributes:
        metrics: The content of metrics.json. It has no timings, so that one seed always gives one file.
        timings: A table, as text, of the time that each phase of a training step took.
        bottleneck: A sentence on what limits the speed.
        placement: How each embedding table was sharded, by the table's name.
    """

    metrics: dict[str, Any]
    samples_per_second: float
    timings: str
    bottleneck: str
    placement: dict[str, str]
