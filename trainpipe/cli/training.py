"""Runs `trainpipe train` once its flags are parsed: it plans the job, trains, and prints the results."""

from __future__ import annotations

from functools import partial
from typing import Any

from trainpipe.cli import display
from trainpipe.cli.following import Terminal
from trainpipe.comm import ranks
from trainpipe.job.following.loop import follow
from trainpipe.job.following.start import plan_following
from trainpipe.job.planning.plan import make_plan
from trainpipe.job.planning.resolve import continues_following, resolve_settings
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.runs.folder import RunFolder
from trainpipe.job.training import launch


def train(
    changes: list[dict[str, Any]], out: str | None, resume: bool, overwrite: bool, trace: str | None
) -> None:
    """Run a training job, either on a fixed set of files or, with `--follow`, on files as they arrive.

    `changes` has the settings that the user gave, as dicts of which each overrides those before it: first the
    config file's, and then the flags. `out` is the run's folder, and `trace` the file for a timeline.
    """
    folder = None
    if out is not None:
        folder = RunFolder(out)
    if not overwrite and continues_following(changes, folder):
        resume = True
    asked_for_ranks = any("ranks" in change for change in changes)
    with launch.joined(resolve_settings(changes, folder, resume), asked_for_ranks) as settings:
        if launch.was_restarted(folder):  # torchrun repeats the command after a failure, so the run goes on.
            resume = True
            overwrite = False
            settings = resolve_settings([*changes, {"ranks": settings.ranks}], folder, resume)
        if not settings.follow:
            _train_on_files(settings, folder, resume, overwrite, trace)
        elif trace is not None:
            raise JobError("--trace does not go with --follow, whose timeline would have no end")
        else:
            assert folder is not None  # `resolve_settings` refuses --follow without --out.
            _follow(settings, folder, resume, overwrite)


def _train_on_files(
    settings: Settings, folder: RunFolder | None, resume: bool, overwrite: bool, trace: str | None
) -> None:
    with display.busy("reading the data"):
        plan = make_plan(settings, folder, resume, overwrite, trace)
    if ranks.rank() == 0:
        display.show_plan(plan)
    outcome = launch.run(plan)
    if ranks.rank() == 0:
        display.show_outcome(plan, outcome)


def _follow(settings: Settings, folder: RunFolder, resume: bool, overwrite: bool) -> None:
    terminal = Terminal()
    plan = plan_following(settings, folder, resume, overwrite, terminal)
    if ranks.rank() == 0:
        display.show_plan(plan)
    history = launch.run_on_ranks(plan, partial(follow, display=terminal))
    terminal.ended(history, folder)
