"""The engine, which is the pipeline's training loop. `Engine._progress` is one `progress()` call.

A *window* is the batches of one optimizer step. A *header* is the short status message that each rank sends
to all others. A *lookup* fetches the embedding vectors of a window's ids from the ranks that own them. The
engine works on three windows at once:

loader thread   window n+2   read, transform, copy to the device, check and bucketize the ids
exchange        window n+1   its sizes go in a header as window n-1 closes; its ids travel while n runs
compute         window n     one lookup; a forward and a backward each call; one update
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from trainpipe.comm.header import Activity, Header
from trainpipe.comm.loss_weights import total
from trainpipe.comm.peers import Peers
from trainpipe.dense.step import DenseStep
from trainpipe.engine.batch import BatchRunner
from trainpipe.engine.binding import Binding, PipelineParts
from trainpipe.engine.call import Call, Point, recovery
from trainpipe.engine.counters import Counters
from trainpipe.engine.lockstep import Agreement, Failure, failure_text
from trainpipe.engine.requests import Requests
from trainpipe.engine.result import Step
from trainpipe.engine.update import any_requests_a_stop
from trainpipe.engine.window import Window
from trainpipe.engine.window_cycle import WindowCycle
from trainpipe.errors import CheckpointError, RankError, describe
from trainpipe.feed.epoch import Epoch
from trainpipe.feed.feed import Feed
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Streams
from trainpipe.tables.model_tables import ModelTables

log = logging.getLogger("trainpipe")
_NOTHING_TO_SUM = nullcontext()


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
        self._parts = PipelineParts(step, peers, streams, options, self.stats, self.counters)
        # The binding is all that is derived from the model and the optimizer. It is rebuilt if they change.
        self._use(Binding(self._parts, optimizer, earlier=None))
        self._binding.dense.warn_of_untrained()

        self._batches = BatchRunner(self._parts)
        self._windows = WindowCycle(self._parts, self._binding)
        self._unusable: str | None = None  # Once the pipeline is unusable, this says why.
        self._half_stepped = False  # An error struck when only some weights had been updated or loaded.
        self._stop_requested = False  # This rank wants a stop and has not told the others yet.
        self.last_step = Step()
        self.batches_left = 0  # This rank had so many left when uneven="stop" last ended an epoch.

    @property
    def training(self) -> bool:
        return self._step.training

    @property
    def tables(self) -> ModelTables:
        return self._binding.tables

    def progress(self, data: Iterable[Any]) -> tuple[bool, Any]:
        """Run one batch. Return whether any rank had a batch, and this rank's output."""
        if self.optimizer is None and self.training and self._binding.dense.untrained and not self._unusable:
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
        binding = self._binding

        # Take the batch. A window belongs to one iterator, so training on another ends it.
        call.epoch = epoch = self.feed.epoch_of(data, call.training)
        if call.training and self._windows.current is not None and self._windows.current.epoch is not epoch:
            self._flush(call)
            call.point = Point.TAKING
        # A segment is the batches that share one lookup. In training that is normally the whole window.
        segment = binding.lookahead.current(epoch, self._windows.calls_left(call.training), call.training)
        if not segment.agreed.batches:  # The data has ended.
            self._end_epoch(call, epoch)
            return
        call.index = epoch.next_index
        call.batch = segment.batch

        # If the batch opens a window, get the window's vectors and send the next window's ids.
        if not segment.calls_done:
            binding.lookahead.look_up(epoch, segment)
        if call.training:
            call.window = self._windows.join(epoch, segment, self._binding)

        # Run the forward, send the header, run the backward, and then agree on the headers.
        requests = Requests(call, binding)
        # Inside `serving`, the table modules return the lookup's vectors in place of running their forward.
        serving = binding.tables.server.serving(segment.prepared, segment.lookup, requests)
        with (
            self.stats.timed("dense", call.index),
            serving,
            binding.dense.deferred,  # This keeps apply_optimizer_in_backward from stepping at every batch.
            self._step.running(requests),
        ):
            call.point = Point.FORWARD
            forward = self._batches.forward(call, segment, binding)
            proposal = binding.lookahead.propose(epoch, segment)  # The header may announce a later window.
            sent = self._batches.send_header(call, segment, forward, proposal, binding, self._stop_requested)
            call.point = Point.BACKWARD
            # The header travels beside the backward, unless that would wait for a rank that is still waiting
            # for our part in a lookup, or would start to sum large dense gradients.
            sums_early = call.training and segment.at_last_call and binding.updater.sums_early
            agreement = None
            if self._step.backward_needs_peers or sums_early:
                agreement = self._batches.agree(call, sent, binding)
            summing: AbstractContextManager[None] = _NOTHING_TO_SUM
            if sums_early and agreement:
                summing = binding.updater.summing_early(agreement.masks)
            # The backward leaves the GIL free, so now the loader thread takes least from this one.
            epoch.read_more()
            with summing:
                if forward is not None:
                    self._batches.backward(call, forward, binding)
            agreement = agreement or self._batches.agree(call, sent, binding)

        # Every rank's batch has run, so it counts from here on.
        closes_window = segment.at_last_call
        if proposal is not None:
            binding.lookahead.accept(epoch, proposal, agreement)
        self._count_batch(call, epoch, agreement)

        # If the batch closes the window, exchange the gradients, clip them or skip the window, and step.
        if call.window is not None and closes_window:
            binding.lookahead.before_update(epoch)
            self._close_window(call, call.window, agreement.masks)
        else:
            if call.window is not None:
                binding.guard.remember()
                binding.tables.keep_window_open()
            self.last_step = Step(call.loss, call.rows, self.counters.steps)
            call.point = Point.DONE

    def _check_the_model(self, call: Call, continues_window: bool) -> None:
        """Take up the user's changes to the model. Raise if they have spoiled the open window's gradient."""
        self.rebind_if_changed()
        if continues_window and self._windows.current is not None:
            call.point = Point.CHECKING
            call.window = self._windows.current
            if self._binding is not self._windows.binding:
                raise NotImplementedError(
                    "parameters, the optimizer or a table's hooks were changed inside an open window, whose "
                    "gradient is for what there was before; call flush() before such a change"
                )
            self._binding.guard.check()
            self.tables.require_claim(self._windows.current)  # Another pipeline may share the tables.
            call.point = Point.TAKING
            call.window = None

    def rebind_if_changed(self) -> None:
        """If the user has changed the model or the optimizer, bind to what they are now, on every rank."""
        if self._binding.fingerprint.matches(self.optimizer):
            return
        self._binding.lockstep.meet(Header(Activity.ADOPTING_A_CHANGED_MODEL, self.training))
        self._binding.lookahead.forget_all()
        if self._windows.current is not None and self._windows.binding.fingerprint.matches(self.optimizer):
            # The user has swapped the open window's weights back in, as after evaluating with other ones.
            self._use(self._windows.binding)
            self.tables.follow_parameters()
        else:
            self._use(Binding(self._parts, self.optimizer, self._binding))
            self._binding.dense.warn_of_untrained()

    def _use(self, binding: Binding) -> None:
        self._binding = binding
        self.feed.prepare_with(binding.prepare_batch, binding.prepare_window)

    def _count_batch(self, call: Call, epoch: Epoch, agreement: Agreement) -> None:
        call.ran = True
        if call.batch is not None:
            epoch.consume(call.batch)
            self.stats.batches += 1
        self._binding.lookahead.advance(epoch)
        if call.window is not None:
            loss_to_check = None
            if self.options.skip_nonfinite and call.batch is not None and call.batch.weight:
                loss_to_check = total(call.loss)
            call.window.add_call(agreement.weight, call.unprepared, loss_to_check)

    def _flush(self, call: Call) -> None:
        if (window := self._windows.current) is not None:
            self._check_the_model(call, continues_window=True)
            mask = self._binding.updater.mask(self._stop_requested)
            header = Header(Activity.FLUSHING, training=True, mask=mask)
            self._close_window(call, window, self._binding.lockstep.meet(header).masks)

    def _close_window(self, call: Call, window: Window, masks: Sequence[int]) -> None:
        """Update the weights and report that in `last_step`. `masks` has each rank's flags for the update."""
        update = self._windows.close(call, window, masks, self._binding)
        if stop := any_requests_a_stop(masks):
            self._stop_requested = False
        self.last_step = Step(call.loss, call.rows, self.counters.steps, update, stop)
        call.point = Point.DONE
        if update.skipped and self.counters.skipped_in_a_row >= self.options.max_skips:
            text = (
                f"{self.counters.skipped_in_a_row} windows in a row were skipped for a NaN or infinite "
                "loss or gradient; check the data and the learning rate, or raise max_skips"
            )
            call.failure = Failure(text, here=True)  # Every rank has counted the same skips.
            raise FloatingPointError(text)

    def _end_epoch(self, call: Call, epoch: Epoch) -> None:
        if call.training:
            self._flush(call)
        if self.options.uneven == "stop":
            self.batches_left, exact = epoch.batches_left()
            if self.batches_left:
                if exact:
                    count = str(self.batches_left)
                else:
                    count = f"at least {self.batches_left}"
                log.warning("rank %d left %s batches: another rank ran out", self.peers.rank, count)
        self._binding.lookahead.forget(epoch)
        self.feed.finish(epoch)

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> Call:
        """Run `action(call, *arguments)` with a new record of the call, and recover if it raises."""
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
        remedy = recovery(call, alone=not self.peers.others)
        if remedy.stop:
            self._unusable = f"the pipeline stopped at an earlier error: {describe(error)}"
            self._half_stepped = call.point is Point.UPDATING
            if self.peers.others and not isinstance(error, RankError):
                self.peers.watchdog.stop_others(failure_text(self.peers.rank, None, error), error)
            return
        if call.point is Point.DONE:
            return
        if call.epoch is not None:
            self._binding.lookahead.forget(call.epoch)
            if remedy.drop_batch and call.batch is not None:
                call.epoch.consume(call.batch)
        if call.window is not None and remedy.drop_window:
            error.add_note("the open window was dropped, as its gradient is no longer that of its batches")
        # A window that has no batch yet would keep the weight announced for the one that failed.
        if call.window is not None and (remedy.drop_window or not call.window.calls):
            self._windows.drop(self._binding)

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
        if self._windows.start is None:
            return self.feed.state_dict() | {"buffers": {}}
        position, random, buffers = self._windows.start
        return self.feed.state_dict(position, random) | {"buffers": buffers}

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Return the context in which a checkpoint's weights are written, once all checks have passed."""
        self._windows.drop(self._binding)
        try:
            yield
        except BaseException as error:
            self._unusable = f"the pipeline stopped, as a load failed halfway: {describe(error)}"
            self._half_stepped = True
            raise

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Restore the data position, after the weights have been loaded. With None it stays as it is."""
        self.tables.follower.accept()  # The loaded learning rates must not look like a scheduler's change.
        self.tables.share_state(even_if_empty=True)
        self._windows.start = None
        self.last_step = Step(step=self.counters.steps)
        if state is not None:
            self.feed.load_state_dict(state)

    def close(self) -> None:
        self._unusable = self._unusable or "the pipeline is closed"
        self._stop_reading()
        self._binding.close()
        self._windows.binding.close()
