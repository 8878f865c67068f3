"""Runs one rank's part of a --follow run: it waits for the next file, and has the learner train on it.

Rank 0 looks at the watched folder and tells the others what it has found. It does so at least every few
seconds, also when there is nothing, so that a long wait for data is not mistaken for a rank that hangs.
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
    FollowPlan,
    ProgressDisplay,
    broadcast_from_rank_0,
    pause_between_looks,
    waiting_for,
)
from trainpipe.job.training.rank import build_pipeline
from trainpipe.trainer.preemption import EXIT_CODE, on_sigterm

_LONGEST_PAUSE_SECONDS = 10.0
# An object store charges for each listing, and that of a large folder takes a while. So the pause after a
# listing is this many times as long as the listing took.
_PAUSE_TO_LISTING = 10


class _News(NamedTuple):
    """What rank 0 has found in one look.

    Attributes:
        arrival: The file to train on next, if there is one.
        joins_changed: Whether the files of --join have been written anew.
        remark: What the run is waiting for, unless a file is about to be complete.
        gives_up: Whether --max-wait has passed.
        pause: The seconds until the next look.
    """

    arrival: Arrival | None
    joins_changed: bool
    remark: str | None
    gives_up: bool
    pause: float


def follow(plan: FollowPlan, display: ProgressDisplay) -> History:
    """Follow the folder until the process is stopped, or --max-wait has passed. Every rank must call it."""
    device = trainpipe.init_distributed(plan.settings.device)
    with build_pipeline(plan, device) as pipeline:
        learner = Learner(plan, pipeline, display)
        with on_sigterm(learner.request_stop):
            try:
                _Loop(plan, learner, display).run()
            except Stopped:
                display.say("Stopping, as asked. The same command goes on from the last checkpoint.")
                raise SystemExit(EXIT_CODE) from None
        return learner.history


class _Loop:
    """Hands the learner one file after another, and sets aside those that it cannot use."""

    def __init__(self, plan: FollowPlan, learner: Learner, display: ProgressDisplay) -> None:
        self._plan = plan
        self._arrivals = plan.arrivals
        self._learner = learner
        self._display = display
        self._idle_since = time.monotonic()

    def run(self) -> None:
        self._report()
        last_remark = None
        while True:
            self._learner.stop_if_asked()
            news = broadcast_from_rank_0(self._look)
            if news.joins_changed:
                self._learner.renew_side_tables()
            if news.arrival is not None:
                self._take(news.arrival)
                self._idle_since = time.monotonic()
                continue
            if news.remark is not None and news.remark != last_remark:
                last_remark = news.remark
                self._display.say(last_remark)
            if news.gives_up:
                return
            time.sleep(news.pause)

    def _look(self) -> _News:
        settings = self._plan.settings
        start = time.monotonic()
        joins_changed = self._plan.joined_files.have_changed()
        arrival = self._arrivals.next(self._learner.ledger.is_done)
        now = time.monotonic()
        pause = max(pause_between_looks(settings), _PAUSE_TO_LISTING * (now - start))
        pause = min(pause, _LONGEST_PAUSE_SECONDS)
        if self._arrivals.expects_more:
            self._idle_since = now
            return _News(arrival, joins_changed, remark=None, gives_up=False, pause=pause)
        gives_up = settings.max_wait is not None and now - self._idle_since >= settings.max_wait
        return _News(arrival, joins_changed, waiting_for(self._arrivals.problem), gives_up, pause)

    def _take(self, arrival: Arrival) -> None:
        """Train on the file, or set it aside."""
        reason = self._learner.learn(arrival)
        if reason is None:
            self._arrivals.set_aside.pop(arrival.version, None)
        elif not broadcast_from_rank_0(arrival.location.is_unchanged):
            self._display.say(f"{arrival.name} has changed while it was read, and is taken up once it rests.")
        elif broadcast_from_rank_0(lambda: self._arrivals.put_aside(arrival, reason)):
            self._display.warn([f"set aside {arrival.name}: {reason}"])
        self._report()

    def _report(self) -> None:
        """Write the report on rank 0. If that fails, warn and go on training."""
        if ranks.rank() != 0:
            return
        try:
            write_report(self._plan, self._learner.history, list(self._arrivals.set_aside.values()))
        except OSError as error:
            self._display.warn([f"the report was not written: {error}"])
