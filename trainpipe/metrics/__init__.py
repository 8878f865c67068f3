"""Metrics that measure a model's quality over the rows of all ranks.

`ClickMetrics` is for one yes-or-no label, `TaskMetrics` for any other labels, and `NextItemMetrics` for
rankings. The Trainer calls `update` with each batch's output, and then `compute` on every rank.
"""

from trainpipe.metrics.clicks import ClickMetrics
from trainpipe.metrics.next_item import NextItemMetrics
from trainpipe.metrics.tasks import TaskMetrics

__all__ = ["ClickMetrics", "NextItemMetrics", "TaskMetrics"]
