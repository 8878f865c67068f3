"""Runs one batch's forward and backward on this rank, and tells the other ranks how the forward went.

`Engine._progress` in loop.py calls the methods here, in the order in which they stand. Between the forward
and the backward, each rank sends all others a *header*, a short status message. A *window* is the batches of
one optimizer step, and a *segment* is the batches that share one lookup of embedding vectors.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trainpipe.comm.header import Activity, Announcement, Header
from trainpipe.comm.loss_weights import without_weightless
from trainpipe.dense.step import Forward
from trainpipe.engine.binding import Binding, PipelineParts
from trainpipe.engine.call import Call
from trainpipe.engine.lockstep import Agreement, Sent, failure_text
from trainpipe.engine.lookahead import Proposal, Segment
from trainpipe.engine.own_collectives import OwnCollectives


class BatchRunner:
    """Runs the batch of a `progress()` call, and writes what happens into that call's record."""

    def __init__(self, parts: PipelineParts) -> None:
        self._step = parts.step
        self._peers = parts.peers
        self._stats = parts.stats
        self._counters = parts.counters
        ranks_may_run_out = parts.options.uneven == "join"
        self._own_collectives = OwnCollectives(parts.step, parts.peers, ranks_may_run_out)

    def forward(self, call: Call, segment: Segment, binding: Binding) -> Forward | None:
        """Run the batch's forward.

        An error is sent to the other ranks in place of the header, so that all ranks raise it together.
        """
        batch = call.batch
        guard = binding.guard  # It notices a forward that changes the gradients.
        tables = binding.tables
        try:
            # If some rank's loader has raised in place of this batch, no rank runs.
            if segment.agreed.failed_batch == segment.calls_done:
                if batch is not None and (error := batch.failure(call.training)) is not None:
                    raise error
                return None
            if segment.calls_done >= segment.fewest_batches:  # Some rank has run out of batches.
                self._own_collectives.refuse_if_any(call.training)
            if batch is None or batch.data is None:
                return self._step.idle()
            if call.window is None:
                loss_factor = 0.0
            else:
                loss_factor = call.window.share_of(batch.weight) * self._counters.loss_scale
            try:
                with guard, self._own_collectives.watching(call.training), tables.server.recording():
                    forward = self._step.forward(batch.data.take(), batch.rows, loss_factor)
                tables.direct.end_forward()
            finally:
                call.adds_gradient = call.training and guard.forward_changed_gradients()
            if call.adds_gradient:
                guard.check(after_a_forward=True)
            return forward
        except BaseException as caught:
            if call.failure is not None:  # Another rank has failed, and the forward heard of it in a lookup.
                raise
            error = call.locate(caught, self._peers.rank)
            text = failure_text(self._peers.rank, call.index, error)
            call.failure = binding.lockstep.report(error, text, call.adds_gradient)
            raise error  # noqa: B904  (`locate` has set its cause)

    def send_header(
        self,
        call: Call,
        segment: Segment,
        forward: Forward | None,
        proposal: Proposal | None,
        binding: Binding,
        stop_requested: bool,
    ) -> Sent:
        """Start sending this rank's header. `proposal` has the later batches that it announces, if any."""
        if call.batch is not None and self._step.owns_batches:
            weight = call.batch.weight
        else:
            weight = 0.0
        # A backward that needs the other ranks waits for their headers, and never runs if one has failed.
        will_add = forward is not None and forward.adds_gradient and not self._step.backward_needs_peers
        if proposal is None:
            announced = Announcement()
            outbox = None
        else:
            announced = proposal.announcement
            outbox = proposal.outbox
        if call.training and segment.at_last_call:  # The optimizer step follows, which needs these flags.
            mask = binding.updater.mask(stop_requested)
        else:
            mask = 0
        header = Header(
            Activity.RUNNING_A_BATCH,
            training=call.training,
            weight=weight,
            adds_gradient=call.adds_gradient or will_add,
            announced=announced,
            mask=mask,
        )
        with self._timing_the_exchange(call.index):
            return binding.lockstep.send(header, outbox)

    def backward(self, call: Call, forward: Forward, binding: Binding) -> None:
        """Run the batch's backward, if it trains, and record its loss and its output."""
        call.adds_gradient |= forward.adds_gradient
        if call.training:
            binding.guard.forget()
        try:
            call.loss, call.output = self._step.backward(forward)
        except BaseException as error:
            raise call.locate(error, self._peers.rank)  # noqa: B904  (`locate` has set its cause)
        if call.loss is not None and call.batch is not None and not self._step.returns_global_loss:
            call.loss = without_weightless(call.loss, call.batch.weight)

    def agree(self, call: Call, sent: Sent, binding: Binding) -> Agreement:
        """Wait for every rank's header, and return their combination. Raise if one reports a failure."""
        with self._timing_the_exchange(call.index):
            agreement = binding.lockstep.agree(sent)
        if agreement.failure is not None:
            call.fail_with(agreement.failure)
        call.unprepared += agreement.lookups
        return agreement

    def _timing_the_exchange(self, index: int) -> AbstractContextManager[Any]:
        if self._peers.others:
            return self._stats.timed("exchange", index)
        return nullcontext()
