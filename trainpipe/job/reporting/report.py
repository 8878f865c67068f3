"""Writes a run's report.html, by filling the template of that name with the run's results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batches import Schema
from batches.eventlog.attributes import side_of
from trainpipe.checkpoint.storage import AnyPath
from trainpipe.job.planning.plan import Plan
from trainpipe.job.reporting import describe
from trainpipe.job.reporting.charts import line_chart, timeline_chart
from trainpipe.job.reporting.outcome import Outcome
from trainpipe.job.reporting.page import write_page
from trainpipe.job.runs.served import load
from trainpipe.models.next_item import ITEMS
from trainpipe.stats import Span
from trainpipe.trainer import State

# A next-item report shows the users at these quantiles of history length, each with this many latest events.
_EXAMPLE_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_EXAMPLE_EVENTS = 15


def write_report(plan: Plan, outcome: Outcome, state: State, spans: Sequence[Span]) -> None:
    """Write the report into the run's folder, which must already hold the saved model."""
    assert plan.folder is not None
    settings = plan.settings
    test = outcome.metrics["test"]
    figures = []
    if "auc" not in test:  # The template has a section of its own for the metrics of clicks.
        figures = describe.named_metrics(test)[::-1]  # The report puts the most important one first.
    examples = []
    if settings.next_item:
        examples = _examples(plan.folder.path)
    write_page(
        plan,
        "report.html",
        tested_on=plan.data.tested_on,
        totals=describe.totals(plan.schema, settings),
        outcome=outcome,
        test=test,
        best=outcome.metrics["validation"],
        figures=figures,
        ranking=_ranking(test),
        ranking_headings=[describe.METRICS[key] for key in describe.RANKING_METRICS],
        examples=examples,
        charts=_charts(state, test),
        timeline=timeline_chart(spans),
        tables=_tables(plan.schema, outcome.placement),
    )


def _ranking(test: dict[str, Any]) -> list[tuple[str, int, list[float]]]:
    """Return the rows of a next-item report's table: a name, the number of test cases, and the metrics.

    There is a row for the model, for each baseline such as popularity, and for each subset of the test.
    """
    if test.get("mrr") is None:
        return []
    rows = {"The model": test}
    rows |= {f"Rule: {text}": test[rule] for rule, text in describe.RULES.items()}
    rows |= {
        f"The model, on {text}": test[part]
        for part, text in describe.PARTS.items()
        if 0 < test[part]["rows"] < test["rows"]
    }
    return [
        (name, results["rows"], [results[key] for key in describe.RANKING_METRICS])
        for name, results in rows.items()
    ]


def _examples(run: AnyPath) -> list[tuple[int, list[str], list[tuple[str, bool]]]]:
    """Return, for a few users with short to long histories, their event count, latest items and top 10.

    Each of the ten comes with whether the user has had it. The users' ids are left out, because reports get
    passed on.
    """
    model = load(run)
    events = model.events
    by_length = np.argsort(events.lengths, kind="stable")
    places = np.unique((np.array(_EXAMPLE_QUANTILES) * len(by_length)).astype(int))
    examples = []
    for user in by_length[places]:
        history = events.items.take(
            events.sequence[events.starts[user] : events.starts[user + 1]]
        ).to_pylist()
        recommended = model.recommend([events.users[user].as_py()])
        top = recommended.column(2).to_pylist()  # The columns begin with the user, the rank and the item.
        examples.append((len(history), history[-_EXAMPLE_EVENTS:], [(item, item in history) for item in top]))
    return examples


def _charts(state: State, test: dict[str, Any]) -> list[tuple[str, Any, str]]:
    """Return the title, the layout and the name of the x axis of each chart."""
    training = "training, with penalty"  # The training loss includes the L2 penalty, except for next items.
    if "mrr" in test:
        training = "training"
    charts = [("Loss", line_chart({training: state.losses, "validation": _curve(state, "loss")}), "step")]
    for key in ("auc", "rmse", "hr@10", "ndcg@10"):
        if key in test:
            charts.append((describe.METRICS[key], line_chart({"validation": _curve(state, key)}), "step"))
    for task, results in test.get("tasks", {}).items():
        key = "rmse"
        if "auc" in results:
            key = "auc"
        points = [[evaluation["step"], evaluation["tasks"][task][key]] for evaluation in state.evaluations]
        line = line_chart({"validation": [point for point in points if point[1] is not None]})
        charts.append((f"{task}: {describe.METRICS[key]}", line, "step"))
    if "auc" in test:
        line = line_chart({"test, by decile": test["calibration_curve"]}, square=True)
        charts.append(("Calibration: share positive", line, "mean score"))
    return charts


def _tables(schema: Schema, placement: dict[str, str]) -> list[tuple[str, str, int, str]]:
    """Return each table's name, column, number of rows and placement."""
    tables = [(feature.key, feature.column, feature.rows) for feature in schema.features]
    if (item := schema.column_of_kind("item")) is not None:
        tables = [(ITEMS, item, schema[item].distinct)]
        for side in ("user", "item"):
            tables += [
                (f"{side}_{each.key}", each.column, each.rows) for each in side_of(schema, side).features
            ]
    return [(*table, placement[table[0]]) for table in tables if table[0] in placement]


def _curve(state: State, metric: str) -> list[list[Any]]:
    """Return the step and the value of a metric at each validation."""
    return [
        [evaluation["step"], evaluation[metric]]
        for evaluation in state.evaluations
        if evaluation.get(metric) is not None
    ]
