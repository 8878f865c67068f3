"""Writes report.html and metrics.json of a --follow run. Both are written anew after each file."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterable, Sequence

from trainpipe.job.following.arrivals import SetAside
from trainpipe.job.following.history import History
from trainpipe.job.planning.plan import Setup
from trainpipe.job.reporting import describe
from trainpipe.job.reporting.charts import line_chart
from trainpipe.job.reporting.page import write_page
from trainpipe.job.runs.folder import write_json

_MOST_SET_ASIDE = 100  # The report lists at most this many of the files that could not be used.


def headline_metrics(metrics: Iterable[str]) -> list[str]:
    """Return the metrics to show first: the AUC or the RMSE, and then any log loss."""
    kinds = {metric: metric.rpartition(": ")[2] for metric in metrics}
    main = [metric for metric, kind in kinds.items() if kind in ("auc", "rmse")]
    return main + [metric for metric in kinds if metric == "logloss"]


def metric_name(metric: str) -> str:
    """Return a metric's name for people, such as "liked: AUC" for "liked: auc"."""
    label, colon, key = metric.rpartition(": ")
    return label + colon + describe.METRICS[key]


def write_report(setup: Setup, history: History, set_aside: Sequence[SetAside]) -> None:
    assert setup.folder is not None
    aside = [{"name": entry.name, "reason": entry.reason} for entry in set_aside[-_MOST_SET_ASIDE:]]
    metrics = {
        "warnings": setup.warnings,
        "files": history.files,
        "train_rows": history.rows,
        "steps": history.steps,
        "ids": history.ids,
        "set_aside": aside,
        "recent": [dataclasses.asdict(entry) for entry in history.recent],
    }
    write_json(setup.folder.metrics, metrics)

    headlines = headline_metrics(history.curves)
    means = []
    for metric in headlines:
        if values := history.lately(metric):
            means.append((metric_name(metric), statistics.fmean(values), len(values)))
    charts = []
    for metric, curve in history.curves.items():
        points = [[file_number, mean] for file_number, mean, _ in curve]
        charts.append((metric_name(metric), line_chart({"before it trained": points})))
    write_page(
        setup,
        "following.html",
        history=history,
        warnings=setup.warnings,
        set_aside=aside,
        means=means,
        charts=charts,
        headlines={metric: metric_name(metric) for metric in headlines},
    )
