"""Renders one of this folder's Jinja templates as report.html, in the output folder of `trainpipe train`.

The report is one file with no script and no outside resource, so it can be mailed and opened offline.
"""

from __future__ import annotations

import dataclasses
from pathlib import PurePath
from typing import Any

import jinja2

from batches.files.location import without_secrets
from trainpipe.job.planning.plan import Setup
from trainpipe.job.reporting import describe
from trainpipe.job.runs.folder import VERSION
from trainpipe.job.runs.transfer import replacing
from trainpipe.job.training.network import TITLES

# Column names come from the user's file, so they are escaped, lest they be read as HTML.
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def write_page(setup: Setup, template: str, **values: Any) -> None:
    """Write the report. The template gets the `values`, and the run's schema and settings."""
    assert setup.folder is not None
    # Reports get shared, so they show only file names: a full path or a URL may be private.
    settings = setup.settings.with_files(lambda name: PurePath(without_secrets(name)).name)
    chosen = {name: value for name, value in dataclasses.asdict(settings).items() if value not in (None, ())}
    for name in ("data", "test", "join", "init"):
        chosen.pop(name, None)
    page = _TEMPLATES.get_template(template).render(
        version=VERSION,
        model=TITLES[settings.model],
        data=", ".join(settings.data) or "synthetic clicks",
        headings=describe.HEADINGS,
        columns=describe.schema_rows(setup.schema, settings),
        remarks=describe.remarks(setup.schema),
        settings=chosen,
        **values,
    )
    with replacing(setup.folder.report) as partial:
        partial.write_text(page, "utf-8", errors="replace")
