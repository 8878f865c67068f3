"""report.html: one file with no script and no outside resource."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from batches.files.location import without_secrets
from trainpipe.job import describe
from trainpipe.job.charts import line_chart, timeline_chart
from trainpipe.job.folder import VERSION, replacing
from trainpipe.job.network import CLASSES
from trainpipe.job.outcome import Outcome
from trainpipe.job.plan import Plan
from trainpipe.stats import Span
from trainpipe.trainer import State


def write_report(plan: Plan, outcome: Outcome, state: State, spans: Sequence[Span]) -> None:
    assert plan.folder is not None
    settings, test = plan.settings, outcome.metrics["test"]
    # Column names come from the user's file: autoescape keeps them text.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(
        resources.files(__package__).joinpath("report.html").read_text("utf-8")
    )
    chosen = {name: value for name, value in dataclasses.asdict(settings).items() if value not in (None, ())}
    # Reports get passed around, and a full path tells more than it should.
    for name in ("data", "test"):
        chosen.pop(name, None)
    if settings.validation_file is not None:
        chosen["validation"] = Path(without_secrets(settings.validation_file)).name
    page = template.render(
        version=VERSION,
        model=CLASSES[settings.model].__name__,
        data=", ".join(Path(without_secrets(name)).name for name in settings.data) or "synthetic clicks",
        tested_on=plan.data.tested_on,
        totals=describe.totals(plan.schema, settings),
        outcome=outcome,
        test=test,
        best=outcome.metrics["validation"],
        loss=line_chart({"training, with penalty": state.losses, "validation": _curve(state, "logloss")}),
        auc=line_chart({"validation": _curve(state, "auc")}),
        calibration=line_chart({"test, by decile": test.get("calibration_curve", [])}, square=True),
        timeline=timeline_chart(spans),
        headings=describe.HEADINGS,
        columns=describe.schema_rows(plan.schema, settings),
        remarks=describe.remarks(plan.schema),
        features=plan.schema.features,
        settings=chosen,
    )
    with replacing(plan.folder.report) as partial:
        partial.write_text(page, "utf-8", errors="replace")


def _curve(state: State, metric: str) -> list[list[Any]]:
    return [[found["step"], found[metric]] for found in state.evaluations if found.get(metric) is not None]
