"""The engine, which is the pipeline's training loop. `Engine._progress` is one `progress()` call.

A *window* is the batches of one optimizer step. A *header* is the short status message that each rank sends
to all others. The engine works on three windows at once:

loader thread   window n+2   read, transform, copy to the device, check and bucketize the ids
exchange        window n+1   announced as window n-1 closes; its ids travel while n runs
compute         window n     one lookup; a forward and a backward each call; one update
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from trainpipe.comm.header import Activity, Announcement, Header
from trainpipe.comm.loss_weights import counted, total
from trainpipe.comm.peers import Peers
from trainpipe.dense.step import DenseStep, Forward
from trainpipe.engine.binding import Binding, Lasting
from trainpipe.engine.call import Call, Point, recovery
from trainpipe.engine.counters import Counters
from trainpipe.engine.lockstep import Agreement, Failure, Sent, failure_text
from trainpipe.engine.lookahead import Proposal, Segment
from trainpipe.engine.own_collectives import OwnCollectives
from trainpipe.engine.requests import Requests
from trainpipe.engine.result import Step
from trainpipe.engine.update import any_requests_a_stop
from trainpipe.engine.window import Window, WindowStart
from trainpipe.errors import CheckpointError, RankError, describe
from trainpipe.feed import position
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.feed import Feed
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Streams
from trainpipe.tables.model_tables import ModelTables

log = logging.getLogger("trainpipe")


class Engine:
    """Trains on batches, one window at a time. Every rank makes the same calls, in the same mode."""

    def __init__(
        self, step: DenseStep[Any], optimizer: Any, peers: Peers, streams: Streams, options: Options
    ) -> None:
        self.model = step.model
        self.optimizer = optimizer
        self.peers = peers
        self.device = streams.device
        self.options = options
        self.stats = Stats(streams.clock())
        self.counters = Counters(options.scales_loss)
        self.feed = Feed(options, streams, self.stats)
        self._stop_reading = weakref.finalize(self, self.feed.close)
        self._step = step
        self._streams = streams
        self._lasting = Lasting(step, peers, streams, options, self.stats, self.counters)
        self._use(Binding(self._lasting, optimizer, None))
        self._bound.dense.warn_of_untrained()

        self._window: Window | None = None
        # An evaluation inside a window may swap the weights and swap them back.
        self._bound_for_window = self._bound
        # This is the state before the batches that have run but have taken no step.
        self._start: WindowStart | None = None
        self._unusable: str | None = None  # Once the pipeline is unusable, this says why.
        self._half_stepped = False
        self._stop_requested = False  # This rank wants a stop and has not told the others yet.
        self._own_collectives = OwnCollectives(step, peers, options.uneven == "join")
        self.last_step = Step()
        self.batches_left = 0  # This rank had so many left when uneven="stop" last ended an epoch.

    @property
    def training(self) -> bool:
        return self._step.training

    @property
    def tables(self) -> ModelTables:
        return self._bound.tables

    def progress(self, data: Iterable[Any]) -> tuple[bool, Any]:
        """Run one batch. Return whether any rank had a batch, and this rank's output."""
        if self.optimizer is None and self.training and self._bound.dense.untrained and not self._unusable:
            raise ValueError("training needs an optimizer; to predict without one, call model.eval() first")
        call = self._guarded(self._progress, data)
        return call.ran, call.output

    def flush(self) -> None:
        self._guarded(self._flush)

    def request_stop(self) -> None:
        self._stop_requested = True

    def _progress(self, call: Call, data: Iterable[Any]) -> None:
        if call.training and not torch.is_grad_enabled():
            raise RuntimeError(
                "gradients are disabled, but the model would train; to evaluate, call pipeline.model.eval()"
            )

        # The user may have changed the model or the optimizer since the last call.
        self._check_the_model(call, continues_window=call.training)
        bound = self._bound

        # Take the batch. A window belongs to one iterator, so training on another ends it.
        call.epoch = epoch = self.feed.epoch_of(data, call.training)
        if call.training and self._window is not None and self._window.epoch is not epoch:
            self._flush(call)
            call.point = Point.TAKING
        segment = bound.lookahead.current(epoch, self._calls_left(call.training), call.training)
        if not segment.agreed.batches:
            self._end_epoch(call, epoch)
            return
        call.index = epoch.next_index
        call.batch = segment.batch

        # If the batch opens a window, get the window's vectors and send the next window's ids.
        if not segment.done:
            bound.lookahead.look_up(epoch, segment)
        if call.training:
            call.window = self._join_window(epoch, segment)

        # Run the forward, send the header, run the backward, and then agree on the headers.
        requests = Requests(call, bound)
        serving = bound.tables.server.serving(segment.prepared, segment.lookup, requests)
        with (
            self.stats.timed("dense", call.index),
            serving,
            bound.dense.deferred,
            self._step.running(requests),
        ):
            call.point = Point.FORWARD
            forward = self._forward(call, segment)
            proposal = bound.lookahead.propose(epoch, segment)
            sent = self._send_header(call, segment, forward, proposal)
            call.point = Point.BACKWARD
            # The header travels beside the backward, unless that would wait for a rank that is still waiting
            # for our part in a lookup, or would start to sum large dense gradients.
            early = call.training and segment.at_last_call and bound.updater.sums_early
            agreement = None
            if self._step.backward_needs_peers or early:
                agreement = self._agree(call, sent)
            with bound.updater.summing_early(agreement.masks) if early and agreement else nullcontext():
                if forward is not None:
                    self._backward(call, forward)
            agreement = agreement or self._agree(call, sent)

        # Every rank's batch has run, so it counts from here on.
        closes = segment.at_last_call
        if proposal is not None:
            bound.lookahead.accept(epoch, proposal, agreement)
        self._count(call, epoch, agreement)

        # If the batch closes the window, exchange the gradients, clip them or skip the window, and step.
        if call.window is not None and closes:
            bound.lookahead.before_update(epoch)
            self._close_window(call, call.window, agreement.masks)
        else:
            if call.window is not None:
                bound.guard.mark()
                bound.tables.keep_window_open()
            self.last_step = Step(call.loss, call.rows, self.counters.steps)
            call.point = Point.DONE

    def _check_the_model(self, call: Call, continues_window: bool) -> None:
        self.follow_changes()
        if continues_window and self._window is not None:
            call.point = Point.CHECKING
            call.window = self._window
            if self._bound is not self._bound_for_window:
                raise NotImplementedError(
                    "parameters, the optimizer or a table's hooks were changed inside an open window, whose "
                    "gradient is for what there was before; call flush() before such a change"
                )
            self._bound.guard.check()
            self.tables.require_claim(self._window)
            call.point = Point.TAKING
            call.window = None

    def follow_changes(self) -> None:
        """If the user has changed the model or the optimizer, bind to what they are now, on every rank."""
        if self._bound.fingerprint.holds(self.optimizer):
            return
        self._bound.lockstep.meet(Header(Activity.ADOPTING_A_CHANGED_MODEL, self.training))
        self._bound.lookahead.forget_all()
        if self._window is not None and self._bound_for_window.fingerprint.holds(self.optimizer):
            self._use(self._bound_for_window)
            self.tables.follow_parameters()
        else:
            self._use(Binding(self._lasting, self.optimizer, self._bound))
            self._bound.dense.warn_of_untrained()

    def _use(self, bound: Binding) -> None:
        self._bound = bound
        self.feed.prepare_with(*bound.preparations)

    def _calls_left(self, training: bool) -> int:
        """Return the number of progress() calls before the next optimizer step."""
        if not training:
            return 1
        if self._window is None:
            return self.options.window
        return self.options.window - self._window.calls

    def _join_window(self, epoch: Epoch, segment: Segment) -> Window:
        if self._window is None:
            self._bound.guard.forget()
            self._bound.dense.clear_gradients()
            self._window = Window(epoch)
            self._bound_for_window = self._bound
            self._start = self._window_start(epoch)
            self.tables.claim(self._window)
        if not segment.done:
            self._window.add_segment(segment.lookup, segment.agreed.weight)
        return self._window

    def _window_start(self, epoch: Epoch) -> WindowStart:
        if self.options.window == 1 and not self.options.may_skip:
            return WindowStart(epoch.position, None, {})
        buffers = {buffer: buffer.clone() for buffer in self._bound.buffers()}
        return WindowStart(epoch.position, position.random_state(self._streams), buffers)

    def _forward(self, call: Call, segment: Segment) -> Forward | None:
        """Run the batch's forward.

        An error is sent to the other ranks in place of the header, so that all ranks raise it together.
        """
        batch = call.batch
        guard = self._bound.guard
        try:
            if segment.agreed.failing == segment.done:  # Some rank's loader raised, so no rank runs.
                if batch is not None and (error := batch.failure(call.training)) is not None:
                    raise error
                return None
            if segment.done >= segment.fewest:
                self._own_collectives.refuse_if_any(call.training)
            if batch is None or batch.data is None:
                return self._step.idle()
            if call.window is None:
                share = 0.0
            else:
                share = call.window.share_of(batch.weight)
            try:
                with guard, self._own_collectives.watching(call.training), self.tables.server.recording():
                    forward = self._step.forward(
                        batch.data.take(), batch.rows, share * self.counters.loss_scale
                    )
                self.tables.direct.end_forward()
            finally:
                call.adds_gradient = call.training and guard.disturbed()
            if call.adds_gradient:
                guard.check(after_a_forward=True)
            return forward
        except BaseException as caught:
            if call.failure is not None:  # This is another rank's failure, met during an unprepared lookup.
                raise
            error = call.locate(caught, self.peers.rank)
            text = failure_text(self.peers.rank, call.index, error)
            call.failure = self._bound.lockstep.report(error, text, call.adds_gradient)
            raise error  # noqa: B904  (`locate` has set its cause)

    def _send_header(
        self, call: Call, segment: Segment, forward: Forward | None, own: Proposal | None
    ) -> Sent:
        if call.batch is not None and self._step.leads:
            weight = call.batch.weight
        else:
            weight = 0.0
        # A step that agrees first adds nothing if another rank has failed.
        follows = forward is not None and forward.adds_gradient and not self._step.backward_needs_peers
        if own is None:
            announced = Announcement()
        else:
            announced = own.announcement
        if call.training and segment.at_last_call:
            mask = self._bound.updater.mask(self._stop_requested)
        else:
            mask = 0
        header = Header(
            Activity.RUNNING_A_BATCH, call.training, weight, call.adds_gradient or follows, announced, mask
        )
        with self._exchanging(call.index):
            return self._bound.lockstep.send(header, None if own is None else own.outbox)

    def _backward(self, call: Call, forward: Forward) -> None:
        call.adds_gradient |= forward.adds_gradient
        if call.training:
            self._bound.guard.forget()
        try:
            call.loss, call.output = self._step.backward(forward)
        except BaseException as error:
            raise call.locate(error, self.peers.rank)  # noqa: B904  (`locate` has set its cause)
        if call.loss is not None and call.batch is not None and not self._step.shares_loss:
            call.loss = counted(call.loss, call.batch.weight)

    def _agree(self, call: Call, sent: Sent) -> Agreement:
        with self._exchanging(call.index):
            agreement = self._bound.lockstep.agree(sent)
        if agreement.failure is not None:
            call.fail_with(agreement.failure)
        call.unprepared += agreement.lookups
        return agreement

    def _exchanging(self, index: int) -> AbstractContextManager[Any]:
        if self.peers.others:
            return self.stats.timed("exchange", index)
        return nullcontext()

    def _count(self, call: Call, epoch: Epoch, agreement: Agreement) -> None:
        call.ran = True
        if call.batch is not None:
            epoch.consume(call.batch)
            self.stats.batches += 1
        self._bound.lookahead.advance(epoch)
        if call.window is not None:
            watched = self.options.skip_nonfinite and call.batch is not None and call.batch.weight
            call.window.add_call(agreement.weight, call.unprepared, total(call.loss) if watched else None)

    def _flush(self, call: Call) -> None:
        if (window := self._window) is not None:
            self._check_the_model(call, continues_window=True)
            header = Header(Activity.FLUSHING, True, mask=self._bound.updater.mask(self._stop_requested))
            self._close_window(call, window, self._bound.lockstep.meet(header).masks)

    def _close_window(self, call: Call, window: Window, masks: Sequence[int]) -> None:
        if not window.correctable():
            text = (
                "a window of named losses ended without some of the batches that it began for, by flush(), "
                'other data, a failed batch or uneven="stop", so each loss would need another correction; '
                "let every window run to its end"
            )
            call.point = Point.CHECKING
            call.window = window
            call.failure = Failure(text, here=True)
            raise NotImplementedError(text)
        call.point = Point.UPDATING
        self._bound.guard.forget()
        with self.stats.timed("update", window.epoch.next_index - 1):
            update = self._bound.updater.apply(window, masks)
        if update.skipped and self._start is not None:
            # A NaN would otherwise stay in buffers such as BatchNorm's.
            for buffer, before in self._start.buffers.items():
                buffer.copy_(before)
        self._end_window(update.stepped)
        if stop := any_requests_a_stop(masks):
            self._stop_requested = False
        self._start = None
        self.last_step = Step(call.loss, call.rows, self.counters.steps, update, stop)
        call.point = Point.DONE
        if update.skipped and self.counters.skipped_in_a_row >= self.options.max_skips:
            text = (
                f"{self.counters.skipped_in_a_row} windows in a row were skipped for a NaN or infinite "
                "loss or gradient; check the data and the learning rate, or raise max_skips"
            )
            call.failure = Failure(text, here=True)  # Every rank has counted the same skips.
            raise FloatingPointError(text)

    def _end_window(self, stepped: bool) -> None:
        if self._window is not None:
            # An error's traceback may keep the window alive, and must not keep the lookups' memory too.
            self._window.lookups.clear()
        self._bound_for_window.tables.end_window(stepped)
        self._window = None
        self._bound_for_window = self._bound
        self._bound.lookahead.window_ended()

    def _drop_window(self) -> None:
        """Discard the open window and its gradient.

        `_start` stays, so that a checkpoint saved now goes back to the window's first batch.
        """
        self._bound_for_window.guard.forget()
        self._bound_for_window.dense.clear_gradients()
        self._end_window(stepped=False)

    def _end_epoch(self, call: Call, epoch: Epoch) -> None:
        if call.training:
            self._flush(call)
        if self.options.uneven == "stop":
            self.batches_left, exact = epoch.left()
            if self.batches_left:
                if exact:
                    count = str(self.batches_left)
                else:
                    count = f"at least {self.batches_left}"
                log.warning("rank %d left %s batches: another rank ran out", self.peers.rank, count)
        self._bound.lookahead.forget(epoch)
        self.feed.finish(epoch)

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> Call:
        if self._unusable is not None:
            raise RuntimeError(self._unusable)
        call = Call(self._step.training)
        try:
            action(call, *arguments)
        except BaseException as error:
            self._recover(call, error)
            raise
        return call

    def _recover(self, call: Call, error: BaseException) -> None:
        """Apply the recovery that `recovery` in call.py chooses for this error."""
        todo = recovery(call, alone=not self.peers.others)
        if todo.stop:
            self._unusable = f"the pipeline stopped at an earlier error: {describe(error)}"
            self._half_stepped = call.point is Point.UPDATING
            if self.peers.others and not isinstance(error, RankError):
                self.peers.watchdog.stop_others(failure_text(self.peers.rank, None, error), error)
            return
        if call.point is Point.DONE:
            return
        if call.epoch is not None:
            self._bound.lookahead.forget(call.epoch)
            if todo.drop_batch and call.batch is not None:
                call.epoch.consume(call.batch)
        if call.window is not None and todo.drop_window:
            error.add_note("the open window was dropped, as its gradient is no longer that of its batches")
        # A window that has no batch yet would keep the weight announced for the one that failed.
        if call.window is not None and (todo.drop_window or not call.window.calls):
            self._drop_window()

    def state_dict(self) -> dict[str, Any]:
        """Return the data position, the random state and any changed buffers, as of the last update."""
        if self._half_stepped:
            raise CheckpointError(
                "an error interrupted the last update or load, so the weights are half stepped"
            )
        if self.peers.others and self.peers.watchdog.aborted:
            raise CheckpointError(
                "a failure cut NCCL's collectives short, so the weights may be garbage; resume from the last "
                "checkpoint"
            )
        if self._start is None:
            return self.feed.state_dict() | {"buffers": {}}
        at, random, buffers = self._start
        return self.feed.state_dict(at, random) | {"buffers": buffers}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Return the context in which a checkpoint's weights are written, once all checks have passed."""
        self._drop_window()
        try:
            yield
        except BaseException as error:
            self._unusable = f"the pipeline stopped, as a load failed halfway: {describe(error)}"
            self._half_stepped = True
            raise

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Restore the data position, after the weights have been loaded. With None it stays as it is."""
        self.tables.follower.accept()
        self.tables.share_state(even_if_empty=True)
        self._start = None
        self.last_step = Step(step=self.counters.steps)
        if state is not None:
            self.feed.load_state_dict(state)

    def close(self) -> None:
        self._unusable = self._unusable or "the pipeline is closed"
        self._stop_reading()
        self._bound.close()
        self._bound_for_window.close()
