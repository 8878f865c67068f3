"""The loop behind `progress`: turns, windows, and what an error does to them."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from torch import Tensor

from trainpipe.comm.peers import Peers
from trainpipe.dense.parameters import Dense
from trainpipe.dense.step import DenseStep
from trainpipe.engine.lockstep import Header, Lockstep, Point, failure_text
from trainpipe.engine.lookahead import Schedule
from trainpipe.engine.result import Step
from trainpipe.engine.update import Updater
from trainpipe.engine.window import Window
from trainpipe.errors import BatchError
from trainpipe.feed import position
from trainpipe.feed.loader import Item
from trainpipe.feed.position import Mark
from trainpipe.feed.source import Group, Source
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Streams
from trainpipe.tables.discover import survey
from trainpipe.tables.engine import Tables


class Loop:
    def __init__(self, step: DenseStep, optimizer: Any, streams: Streams, options: Options) -> None:
        self.step, self.streams, self.options, self.stats = step, streams, options, Stats()
        self.peers = Peers(
            options.process_group or survey.process_group(step.model), streams, options.timeout
        )
        _same_options_everywhere(self.peers, options)
        found = survey.survey(step.model, self.peers.size, step.serves_unsharded)
        survey.refuse_split_rows(found, optimizer)
        self.tables = Tables(found, optimizer, self.peers, streams, options)
        self.dense = Dense(step, optimizer, self.tables.all, self.peers, streams)
        self.updater = Updater(self.dense, self.tables, self.peers, streams, options)
        self.lockstep = Lockstep(self.peers, self.tables, options, self.updater.bits)
        self.schedule = Schedule(self.tables, self.lockstep, self.peers, self.stats, options, step.leads)
        step.meet = self.lockstep.pause
        self.window: Window | None = None
        self.mark: Mark | None = None  # the state before batches that have run but taken no step
        self.updating = False
        self.last_step = Step()
        self._buffered = [module for module in step.model.modules() if module._buffers]

    def turn(self, source: Source) -> tuple[bool, Any]:
        """Run the source's next batch. Returns whether any rank had one, and this rank's output."""
        training = self.step.training
        if training and self.window is not None and self.window.source is not source:
            self.flush()
        size = self.options.window - (self.window.turns if self.window else 0) if training else 1
        group = item = None
        try:
            group = self.schedule.current(source, size, training)
            if group.turns:
                window = self._window(source, group) if training else None
                item = group.items.popleft() if group.items else None
                loss, output, masks = self._run(source, group, item, window)
        except BaseException as error:
            self._recover(source, item, error, training and group is not None)
            raise
        if not group.turns:
            if training:
                self.flush()
            return False, None
        rows = 0 if item is None else item.rows
        if window is not None and group.turn == group.turns:
            self.schedule.before_update(source)
            self._close(window, masks, loss, rows)
        else:
            self.last_step = Step(loss, rows, self.updater.steps)
        return True, output

    def flush(self) -> None:
        if self.window is not None:
            masks = self.lockstep.meet(Header(Point.FLUSHING, True), self.updater.mask())
            self._close(self.window, masks, None, 0)

    def _window(self, source: Source, group: Group) -> Window:
        if self.window is None:
            self.dense.clear()
            self.window, self.mark = Window(source), self._mark(source)
        if not group.turn:
            self.window.expected = self.window.expected or group.weight
            self.window.lookups.append(group.lookup)
        return self.window

    def _mark(self, source: Source) -> Mark:
        if self.options.window == 1 and not self.updater.skips:
            return Mark(source.position, None, {})
        buffers = {b: b.clone() for m in self._buffered for b in m._buffers.values() if b is not None}
        return Mark(source.position, position.random_state(self.streams), buffers)

    def _run(
        self, source: Source, group: Group, item: Item | None, window: Window | None
    ) -> tuple[Tensor | None, Any, list[int] | None]:
        weight, index = item.weight * self.step.leads if item else 0.0, source.next_index
        self.step.touched = False
        self.lockstep.inline = [] if window is None else window.lookups
        if self.peers.others:
            self.step.before_backward = functools.partial(self._post, source, group, weight)
        try:
            loss, output = self._compute(group, item, window)
        except BaseException as error:
            self._fail(error, index, loading=group.failing == group.turn)
        masks = None
        if self.peers.others:
            if self.lockstep.posted is None:
                self._post(source, group, weight)
            with self.stats.timed("exchange", index):
                weight, masks = self.lockstep.collect()
        if item is not None:
            source.passed(item)
            self.stats.batches += 1
        source.advance()
        if window is not None:
            window.weight, window.turns = window.weight + weight, window.turns + 1
        return loss, output, masks

    def _post(self, source: Source, group: Group, weight: float) -> None:
        last = group.turn + 1 == group.turns and group.failing is None
        following = self.schedule.propose(source, group.training) if last else None
        with self.stats.timed("exchange", source.next_index):
            header = Header(Point.RUNNING_A_BATCH, group.training, weight, self.step.touched)
            self.lockstep.post(header, self.updater.mask() if last and group.training else 0, following)

    def _compute(self, group: Group, item: Item | None, window: Window | None) -> tuple[Tensor | None, Any]:
        if group.failing == group.turn:  # no rank runs, so none has anything to undo
            if item is not None and (failure := item.failure(group.training)) is not None:
                raise failure
            return None, None
        if item is None or item.batch is None:
            return self.step.idle()
        scale = item.weight / window.expected * self.updater.loss_scale if window and window.expected else 0.0
        look_up = functools.partial(self.lockstep.look_up, training=group.training)
        self.dense.stash.active = True
        try:
            with self.stats.timed("dense", item.index), self.tables.server.serving(item.prepared, look_up):
                loss, output = self.step.run(item.batch.take(), item.rows, scale)
        finally:
            self.dense.stash.active = False
        if window is not None and self.options.skip_nonfinite and scale and loss is not None:
            window.losses.append(loss)
        return loss, output

    def _fail(self, error: BaseException, index: int, loading: bool) -> NoReturn:
        if error is self.lockstep.agreed_error:  # another rank's, met during an unprepared lookup
            raise error
        where = f"batch {index} on rank {self.peers.rank}"
        if isinstance(error, BatchError):
            error = BatchError(f"{where}: {error}").with_traceback(error.__traceback__)
            error.__suppress_context__ = True
        elif isinstance(error, StopIteration):  # it would pass for the end of the data
            cause, error = error, RuntimeError(f"{where}: the model or the transform raised StopIteration")
            error.__cause__ = cause
        else:
            error.add_note(f"at {where}")
        if self.lockstep.posted is not None or not (loading or self.step.recoverable):
            raise error
        self.lockstep.fail(error, failure_text(self.peers.rank, index, error), self.step.touched)

    def _recover(self, source: Source, item: Item | None, error: BaseException, in_window: bool) -> None:
        """The batch that failed is dropped, and one that has not run is kept."""
        agreed = error is self.lockstep.agreed_error  # else Ctrl-C may have struck anywhere
        if self.peers.others and not agreed:
            return  # the ranks are out of step for good
        touched = self.lockstep.touched if agreed else item is not None
        source.rewind()
        if item is not None:
            (source.passed if touched or self.lockstep.failed_here else source.put_back)(item)
        if in_window and self.window is not None and (touched or not self.window.turns):
            if touched:
                error.add_note("the open window was dropped, as its gradient holds part of this turn")
            self.drop_window()

    def drop_window(self) -> None:
        self.window, self.lockstep.inline = None, []
        self.dense.clear()
        self.schedule.window_ended()

    def start_afresh(self) -> None:
        """After a load."""
        self.tables.following.accept()
        self.drop_window()
        self.mark, self.last_step = None, Step(step=self.updater.steps)

    def _close(self, window: Window, masks: list[int] | None, loss: Tensor | None, rows: int) -> None:
        self.updating = True
        with self.stats.timed("update", window.source.next_index - 1):
            outcome = self.updater.apply(window, masks or [self.updater.mask()])
        if outcome.skipped and self.mark is not None:
            for buffer, before in self.mark.buffers.items():  # such as BatchNorm's, which a NaN poisons
                buffer.copy_(before)
        self.updating, self.window, self.mark = False, None, None
        window.lookups.clear()
        self.schedule.window_ended()
        self.last_step = Step(loss, rows, self.updater.steps, outcome)
        if outcome.skipped and self.updater.skipped_in_a_row >= self.options.max_skips:
            self.lockstep.agree_on(
                FloatingPointError(
                    f"{self.updater.skipped_in_a_row} windows in a row were skipped for a NaN or infinite "
                    "loss or gradient; check the data and the learning rate, or raise max_skips"
                )
            )


def _same_options_everywhere(peers: Peers, options: Options) -> None:
    names = ("window", "uneven", "clip_norm", "skip_nonfinite", "scales_loss", "staleness", "wire_dtype")
    reports = peers.gather(
        {"prefetch": options.prefetch > 0} | {name: getattr(options, name) for name in names}
    )
    for rank, report in enumerate(reports):
        if differing := [name for name, value in report.items() if value != reports[0][name]]:
            name = differing[0].replace("window", "grad_accum")
            raise ValueError(
                f"{name} is {reports[0][differing[0]]} on rank 0 but {report[differing[0]]} on rank {rank}"
            )
