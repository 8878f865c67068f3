"""Runs one rank's part of a --follow run: it waits for the next file, and has the learner train on it.

Rank 0 looks at the folder and tells the others what it has found. It does so at least every few seconds, also
when there is nothing, so that no rank takes the wait for data for a rank that hangs.
"""

from __future__ import annotations

import time
from typing import NamedTuple

import trainpipe
from trainpipe.comm import ranks
from trainpipe.job.following.arrivals import Arrival
from trainpipe.job.following.history import History
from trainpipe.job.following.learner import Learner, Stopped
from trainpipe.job.following.report import write_report
from trainpipe.job.following.start import (
    Audience,
    FollowPlan,
    as_rank_0_finds,
    pause_between_looks,
    waiting_for,
)
from trainpipe.job.training.rank import build_pipeline
from trainpipe.trainer.preemption import EXIT_CODE, on_sigterm

_LONGEST_PAUSE = 10.0


class _News(NamedTuple):
    """What rank 0 has found in one look.

    Attributes:
        arrival: The file to train on next, if there is one.
        tables_changed: Whether the files of --join have been written anew.
        remark: What the run is waiting for, unless a file is about to be complete.
        gives_up: Whether --max-wait has passed.
        pause: The seconds until the next look.
    """

    arrival: Arrival | None
    tables_changed: bool
    remark: str | None
    gives_up: bool
    pause: float


def follow(plan: FollowPlan, audience: Audience) -> History:
    """Follow the folder until the process is stopped, or --max-wait has passed. Every rank must call it."""
    device = trainpipe.init_distributed(plan.settings.device)
    with build_pipeline(plan, device) as pipeline:
        learner = Learner(plan, pipeline, audience)
        with on_sigterm(learner.request_stop):
            try:
                _Loop(plan, learner, audience).run()
            except Stopped:
                audience.say("Stopping, as asked. The same command goes on from the last checkpoint.")
                raise SystemExit(EXIT_CODE) from None
        return learner.history


class _Loop:
    """Hands the learner one file after another, and sets aside those that it cannot use."""

    def __init__(self, plan: FollowPlan, learner: Learner, audience: Audience) -> None:
        self._plan = plan
        self._arrivals = plan.arrivals
        self._learner = learner
        self._audience = audience
        self._idle_since = time.monotonic()

    def run(self) -> None:
        self._report()
        said = None
        while True:
            self._learner.stop_if_asked()
            news = as_rank_0_finds(self._look)
            if news.tables_changed:
                self._learner.renew_side_tables()
            if news.arrival is not None:
                self._take(news.arrival)
                self._idle_since = time.monotonic()
                continue
            if news.remark is not None and news.remark != said:
                said = news.remark
                self._audience.say(said)
            if news.gives_up:
                return
            time.sleep(news.pause)

    def _look(self) -> _News:
        settings = self._plan.settings
        start = time.monotonic()
        tables_changed = self._plan.joined_files.have_changed()
        arrival = self._arrivals.next(self._learner.ledger.is_done)
        now = time.monotonic()
        # A store charges for each listing, and that of a large folder takes a while.
        pause = min(max(pause_between_looks(settings), 10 * (now - start)), _LONGEST_PAUSE)
        if self._arrivals.expects_more:
            self._idle_since = now
            return _News(arrival, tables_changed, None, False, pause)
        gives_up = settings.max_wait is not None and now - self._idle_since >= settings.max_wait
        return _News(arrival, tables_changed, waiting_for(self._arrivals.problem), gives_up, pause)

    def _take(self, arrival: Arrival) -> None:
        """Train on the file, or set it aside."""
        reason = self._learner.learn(arrival)
        if reason is None:
            self._arrivals.set_aside.pop(arrival.version, None)
        elif not as_rank_0_finds(arrival.location.is_unchanged):
            self._audience.say(
                f"{arrival.name} has changed while it was read, and is taken up once it rests."
            )
        elif as_rank_0_finds(lambda: self._arrivals.put_aside(arrival, reason)):
            self._audience.warn([f"set aside {arrival.name}: {reason}"])
        self._report()

    def _report(self) -> None:
        """Write the report on rank 0. If that fails, warn and go on training."""
        if ranks.rank() != 0:
            return
        try:
            write_report(self._plan, self._learner.history, list(self._arrivals.set_aside.values()))
        except OSError as error:
            self._audience.warn([f"the report was not written: {error}"])
