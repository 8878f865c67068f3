"""The engine. `Engine._progress` is one `progress()` call from top to bottom.

loader thread   window n+2   read, transform, copy to the device, check and bucketize the ids
exchange        window n+1   announced as window n-1 closes; its ids travel while n runs
compute         window n     one lookup; a forward and a backward each call; one update
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch

from trainpipe.comm.header import Activity, Announcement, Header
from trainpipe.comm.peers import Peers
from trainpipe.dense.parameters import DenseParameters, HeldBack
from trainpipe.dense.step import DenseStep, Forward
from trainpipe.engine.call import Call, Point, recovery
from trainpipe.engine.lockstep import Agreement, Failure, Lockstep, Sent, failure_text
from trainpipe.engine.lookahead import Lookahead, Proposal, Segment
from trainpipe.engine.result import Step
from trainpipe.engine.update import Updater
from trainpipe.engine.window import Window, WindowStart
from trainpipe.errors import BatchError, CheckpointError, RankError, describe
from trainpipe.feed import position
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.feed import Feed
from trainpipe.feed.prefetch import Preparation
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Streams
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.model_tables import ModelTables

log = logging.getLogger("trainpipe")


class Engine:
    """Runs a dense step over batches, window by window. Every rank makes the same calls, in the same mode."""

    def __init__(
        self, step: DenseStep[Any], optimizer: Any, peers: Peers, streams: Streams, options: Options
    ) -> None:
        self.model, self.optimizer = step.model, optimizer
        self.peers, self.device, self.options, self.stats = peers, streams.device, options, Stats()
        self._step, self._streams = step, streams
        self.tables = ModelTables(step.model, step.serves_unsharded, optimizer, peers, streams, options)
        self._dense = DenseParameters(step, optimizer, self.tables.all, peers, streams)
        self.updater = Updater(self._dense, self.tables, peers, streams, options)
        self._lockstep = Lockstep(peers, self.tables, options, self.updater.mask_bits)
        self._lookahead = Lookahead(self.tables, self._lockstep, peers, self.stats, options, step.leads)
        prepare = self.tables.server.candidates if step.leads else None
        self.feed = Feed(Preparation(options, streams, self.stats, prepare))
        self._finalizer = weakref.finalize(self, _shut_down, self.feed, self._dense.held_back)
        self._buffered = [module for module in step.model.modules() if module._buffers]

        self._window: Window | None = None
        self._start: WindowStart | None = None  # before the batches that have run but taken no step
        self._unusable: str | None = None  # why, once it is
        self._half_stepped = False
        self.last_step = Step()
        self.batches_left = 0  # on this rank, when uneven="stop" last ended an epoch

    @property
    def training(self) -> bool:
        return self._step.training

    def progress(self, data: Iterable[Any]) -> tuple[bool, Any]:
        """Whether any rank had a batch, and this rank's output."""
        call = self._guarded(self._progress, data)
        return call.ran, call.output

    def flush(self) -> None:
        self._guarded(self._flush)

    def _progress(self, call: Call, data: Iterable[Any]) -> None:
        if call.training and not torch.is_grad_enabled():
            raise RuntimeError(
                "gradients are disabled, but the model would train; to evaluate, call pipeline.model.eval()"
            )

        # Take the batch. A window belongs to one iterator, so training on another ends it.
        call.epoch = epoch = self.feed.epoch_of(data, call.training)
        if call.training and self._window is not None and self._window.epoch is not epoch:
            self._flush(call)
            call.point = Point.TAKING
        segment = self._lookahead.current(epoch, self._calls_left(call.training), call.training)
        if not segment.agreed.batches:
            self._end_epoch(call, epoch)
            return
        call.index, call.batch = epoch.next_index, segment.batch

        # If it opens a window: get the window's vectors, and send the next window's ids.
        if not segment.done:
            self._look_up(epoch, segment)
        if call.training:
            call.window = self._join_window(epoch, segment)

        # Forward; send the header; backward; agree on the headers.
        prepared = {} if call.batch is None else segment.own.prepared[segment.done]
        serving = self.tables.server.serving(prepared, functools.partial(self._look_up_unprepared, call))
        with self.stats.timed("dense", call.index), serving, self._dense.held_back:
            call.point = Point.FORWARD
            forward = self._forward(call, segment)
            proposal = self._lookahead.propose(epoch, segment)
            sent = self._send_header(call, segment, forward, proposal)
            call.point = Point.BACKWARD
            # The header travels beside the backward, unless that would wait for a rank that is still waiting
            # for our part in a lookup.
            agreement = self._agree(call, sent) if self._step.backward_needs_peers else None
            if forward is not None:
                call.adds_gradient = forward.adds_gradient
                call.loss, call.output = self._backward(call, forward)
            agreement = agreement or self._agree(call, sent)

        # Every rank's batch has run: it counts from here on.
        closes = segment.at_last_call
        if proposal is not None:
            self._lookahead.accept(epoch, proposal, agreement)
        self._count(call, epoch, agreement)

        # If it closes the window: table gradients out, dense gradients summed, clip or skip, step.
        if call.window is not None and closes:
            if self.options.staleness:  # the next lookup but one starts right after this update
                for later in self._lookahead.segments(epoch):
                    self._send_ids(later)
            self._close_window(call, call.window, agreement.masks)
        else:
            self.last_step = Step(call.loss, _rows(call), self.updater.steps)
            call.point = Point.DONE

    def _calls_left(self, training: bool) -> int:
        """Until the weights may change."""
        if not training:
            return 1
        return self.options.window - (0 if self._window is None else self._window.calls)

    def _look_up(self, epoch: Epoch, segment: Segment) -> None:
        """The order is that of the collectives: what is needed first leaves first."""
        self._send_ids(segment)  # unless they left a window ago
        following = self._lookahead.following(epoch)
        self._start_vectors(epoch, segment, self._lookahead.version)
        if self.tables.exchanged:
            with self.stats.timed("exchange", epoch.next_index):
                segment.lookup.wait_vectors()
        if following is not None and following.agreed.batches:
            self._send_ids(following)
            if self.options.staleness and segment.own.training:
                self._start_vectors(epoch, following, self._lookahead.version + 1)

    def _send_ids(self, segment: Segment) -> None:
        if self.tables.exchanged and segment.agreed.batches:
            index = segment.own.first_index
            with self.stats.timed("exchange", index):
                segment.lookup.send_ids(functools.partial(self.stats.add, "exchange", index, hidden=True))

    def _start_vectors(self, epoch: Epoch, segment: Segment, version: int) -> None:
        if self._lookahead.start(segment, version) and self.tables.all:
            with self.stats.timed("lookup", epoch.next_index):
                self.tables.refresh()
                segment.lookup.start_vectors()

    def _look_up_unprepared(self, call: Call, module_call: ModuleCall) -> None:
        """The model is waiting for these vectors, in the middle of its forward."""
        if call.point is Point.BACKWARD and self.tables.exchanged:
            raise NotImplementedError("the model looks up ids during backward that its forward did not")
        result = self._lockstep.look_up(module_call, call.training)
        if isinstance(result, Failure):
            _raise_others_failure(call, result)
        call.unprepared.append(result)

    def _join_window(self, epoch: Epoch, segment: Segment) -> Window:
        if self._window is None:
            self._dense.clear_gradients()
            self._window, self._start = Window(epoch), self._window_start(epoch)
        if not segment.done:
            self._window.add_segment(segment.lookup, segment.agreed.weight)
        return self._window

    def _window_start(self, epoch: Epoch) -> WindowStart:
        if self.options.window == 1 and not self.updater.may_skip:
            return WindowStart(epoch.position, None, {})
        buffers = [buffer for module in self._buffered for buffer in module.buffers(recurse=False)]
        random = position.random_state(self._streams)
        return WindowStart(epoch.position, random, {buffer: buffer.clone() for buffer in buffers})

    def _forward(self, call: Call, segment: Segment) -> Forward | None:
        """An error here is told to the other ranks in place of the header, so that all raise it together."""
        batch = call.batch
        try:
            if segment.agreed.failing == segment.done:  # some rank's loader raised, so no rank runs
                if batch is not None and (error := batch.failure(call.training)) is not None:
                    raise error
                return None
            if batch is None or batch.data is None:
                return self._step.idle()
            share = 0.0 if call.window is None else call.window.share_of(batch.weight)
            return self._step.forward(batch.data.take(), batch.rows, share * self.updater.loss_scale)
        except BaseException as caught:
            if call.failure is not None:  # another rank's, met during an unprepared lookup
                raise
            error = _located(caught, call.index, self.peers.rank)
            call.failure = self._lockstep.report(error, failure_text(self.peers.rank, call.index, error))
            raise error  # noqa: B904  (`_located` has set its cause)

    def _send_header(
        self, call: Call, segment: Segment, forward: Forward | None, own: Proposal | None
    ) -> Sent:
        weight = call.batch.weight if call.batch is not None and self._step.leads else 0.0
        # A step that agrees first adds nothing if another rank has failed.
        adds_gradient = forward is not None and forward.adds_gradient and not self._step.backward_needs_peers
        announced = Announcement() if own is None else own.announcement
        mask = self.updater.mask() if call.training and segment.at_last_call else 0
        header = Header(Activity.RUNNING_A_BATCH, call.training, weight, adds_gradient, announced, mask)
        with self._exchanging(call.index):
            return self._lockstep.send(header, None if own is None else own.outbox)

    def _backward(self, call: Call, forward: Forward) -> tuple[torch.Tensor | None, Any]:
        try:
            return self._step.backward(forward)
        except BaseException as error:
            raise _located(error, call.index, self.peers.rank)  # noqa: B904  (`_located` has set its cause)

    def _agree(self, call: Call, sent: Sent) -> Agreement:
        with self._exchanging(call.index):
            agreement = self._lockstep.agree(sent)
        if agreement.failure is not None:
            _raise_others_failure(call, agreement.failure)
        call.unprepared += agreement.lookups
        return agreement

    def _exchanging(self, index: int) -> AbstractContextManager[Any]:
        return self.stats.timed("exchange", index) if self.peers.others else nullcontext()

    def _count(self, call: Call, epoch: Epoch, agreement: Agreement) -> None:
        call.ran = True
        if call.batch is not None:
            epoch.consume(call.batch)
            self.stats.batches += 1
        self._lookahead.advance(epoch)
        if call.window is not None:
            watched = self.options.skip_nonfinite and call.batch is not None and call.batch.weight
            call.window.add_call(agreement.weight, call.unprepared, call.loss if watched else None)

    def _flush(self, call: Call) -> None:
        if self._window is not None:
            agreement = self._lockstep.meet(Header(Activity.FLUSHING, True, mask=self.updater.mask()))
            self._close_window(call, self._window, agreement.masks)

    def _close_window(self, call: Call, window: Window, masks: Sequence[int]) -> None:
        call.point = Point.UPDATING
        with self.stats.timed("update", window.epoch.next_index - 1):
            update = self.updater.apply(window, masks)
        if update.skipped and self._start is not None:
            for buffer, before in self._start.buffers.items():  # such as BatchNorm's, which a NaN poisons
                buffer.copy_(before)
        self._end_window(update.stepped)
        self._start, self.last_step = None, Step(call.loss, _rows(call), self.updater.steps, update)
        call.point = Point.DONE
        if update.skipped and self.updater.skipped_in_a_row >= self.options.max_skips:
            text = (
                f"{self.updater.skipped_in_a_row} windows in a row were skipped for a NaN or infinite "
                "loss or gradient; check the data and the learning rate, or raise max_skips"
            )
            call.failure = Failure(text, here=True)  # every rank has counted the same skips
            raise FloatingPointError(text)

    def _end_window(self, stepped: bool) -> None:
        if self._window is not None:
            self._window.lookups.clear()  # an error's traceback may keep the window, but not their memory
        self._window = None
        self.tables.end_window(stepped)
        self._lookahead.window_ended()

    def _drop_window(self) -> None:
        """`_start` stays, so that a checkpoint saved now goes back to the window's first batch."""
        self._dense.clear_gradients()
        self._end_window(stepped=False)

    def _end_epoch(self, call: Call, epoch: Epoch) -> None:
        if call.training:
            self._flush(call)
        if self.options.uneven == "stop":
            self.batches_left, exact = epoch.left()
            if self.batches_left:
                count = self.batches_left if exact else f"at least {self.batches_left}"
                log.warning("rank %d left %s batches: another rank ran out", self.peers.rank, count)
        self._lookahead.forget(epoch)
        self.feed.finish(epoch)

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> Call:
        if self._unusable is not None:
            raise RuntimeError(self._unusable)
        call = Call(self._step.training)
        if self.optimizer is None and call.training and self._dense.untrained:
            raise ValueError("training needs an optimizer; to predict without one, call model.eval() first")
        try:
            action(call, *arguments)
        except BaseException as error:
            self._recover(call, error)
            raise
        return call

    def _recover(self, call: Call, error: BaseException) -> None:
        """Do what the table in call.py says."""
        todo = recovery(call, alone=not self.peers.others)
        if todo.stop:
            self._unusable = f"the pipeline stopped at an earlier error: {describe(error)}"
            self._half_stepped = call.point is Point.UPDATING
            if self.peers.others and not isinstance(error, RankError):
                self.peers.watchdog.stop_others(failure_text(self.peers.rank, None, error), error)
            return
        if call.epoch is None or call.point is Point.DONE:
            return
        self._lookahead.forget(call.epoch)
        if todo.drop_batch and call.batch is not None:
            call.epoch.consume(call.batch)
        if call.window is not None and todo.drop_window:
            error.add_note("the open window was dropped, as its gradient holds part of this call")
        # A window that has no batch yet would keep the weight announced for the one that failed.
        if call.window is not None and (todo.drop_window or not call.window.calls):
            self._drop_window()

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, the random state and the buffers that differ, as of the last update."""
        if self._half_stepped:
            raise CheckpointError("an error interrupted the last update, so the weights are half stepped")
        if self._start is None:
            return self.feed.state_dict() | {"buffers": {}}
        at, random, buffers = self._start
        return self.feed.state_dict(at, random) | {"buffers": buffers}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """After the weights have been loaded. With None, the data goes on from where it is."""
        self.tables.follower.accept()
        self._drop_window()
        self._start, self.last_step = None, Step(step=self.updater.steps)
        if state is not None:
            self.feed.load_state_dict(state)

    def close(self) -> None:
        self._unusable = self._unusable or "the pipeline is closed"
        self._finalizer()


def _shut_down(feed: Feed, held_back: HeldBack) -> None:
    feed.close()
    held_back.close()


def _rows(call: Call) -> int:
    return 0 if call.batch is None else call.batch.rows


def _raise_others_failure(call: Call, failure: Failure) -> NoReturn:
    call.failure = failure
    raise RankError(failure.text)


def _located(error: BaseException, index: int, rank: int) -> BaseException:
    """The error to raise for one that a batch caused: it says which batch, and on which rank."""
    where = f"batch {index} on rank {rank}"
    if isinstance(error, BatchError):
        located: BaseException = BatchError(f"{where}: {error}").with_traceback(error.__traceback__)
        located.__suppress_context__ = True
    elif isinstance(error, StopIteration):  # it would pass for the end of the data
        located = RuntimeError(f"{where}: the model or the transform raised StopIteration")
        located.__cause__ = error
    else:
        located = error
        located.add_note(f"at {where}")
    return located
