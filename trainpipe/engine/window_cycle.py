"""Opens, closes and drops the training loop's windows. A *window* is the batches of one optimizer step.

Each method's `binding` is what the loop has derived from the model and the optimizer as they are now.
"""

from __future__ import annotations

from collections.abc import Sequence

from trainpipe.engine.binding import Binding, PipelineParts
from trainpipe.engine.call import Call, Point
from trainpipe.engine.lockstep import Failure
from trainpipe.engine.lookahead import Segment
from trainpipe.engine.result import Update
from trainpipe.engine.window import Window, WindowStart
from trainpipe.feed import position
from trainpipe.feed.epoch import Epoch


class WindowCycle:
    """Keeps the window that is open, and the state to go back to if it never takes its step."""

    def __init__(self, parts: PipelineParts, binding: Binding) -> None:
        self._options = parts.options
        self._streams = parts.streams
        self._stats = parts.stats
        self.current: Window | None = None
        # The window opened with this binding. An evaluation inside it may swap the weights, and so use
        # another one until it swaps them back.
        self.binding = binding
        # This is the state before the batches that have run but have taken no step.
        self.start: WindowStart | None = None

    def calls_left(self, training: bool) -> int:
        """Return the number of progress() calls before the next optimizer step, or 1 for an evaluation."""
        if not training:
            return 1
        if self.current is None:
            return self._options.window
        return self._options.window - self.current.calls

    def join(self, epoch: Epoch, segment: Segment, binding: Binding) -> Window:
        """Return the window for the next batch, after opening one if none is open.

        `segment` is that batch and the others that share its lookup of embedding vectors.
        """
        if self.current is None:
            binding.guard.forget()
            binding.dense.clear_gradients()
            self.current = Window(epoch)
            self.binding = binding
            self.start = self._state_now(epoch)
            binding.tables.claim(self.current)  # No other pipeline may train the tables until it closes.
        if not segment.calls_done:
            self.current.add_lookup(segment.lookup, segment.agreed.weight)
        return self.current

    def _state_now(self, epoch: Epoch) -> WindowStart:
        # One batch that is never skipped leaves nothing to go back to, so the copies are spared.
        if self._options.window == 1 and not self._options.may_skip:
            return WindowStart(epoch.position, random=None, buffers={})
        buffers = {buffer: buffer.clone() for buffer in self.binding.buffers()}
        return WindowStart(epoch.position, position.random_state(self._streams), buffers)

    def close(self, call: Call, window: Window, masks: Sequence[int], binding: Binding) -> Update:
        """Step the weights by the window's gradient, or skip it. `masks` has each rank's flags for that."""
        if not window.one_correction_fits_all_losses():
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
        binding.guard.forget()
        with self._stats.timed("update", window.epoch.next_index - 1):
            update = binding.updater.apply(window, masks)
        if update.skipped and self.start is not None:
            # A NaN would otherwise stay in buffers such as BatchNorm's.
            for buffer, before in self.start.buffers.items():
                buffer.copy_(before)
        self._end(binding, update.stepped)
        self.start = None
        return update

    def drop(self, binding: Binding) -> None:
        """Discard the open window and its gradient.

        `start` stays, so that a checkpoint saved now goes back to the window's first batch.
        """
        self.binding.guard.forget()
        self.binding.dense.clear_gradients()
        self._end(binding, stepped=False)

    def _end(self, binding: Binding, stepped: bool) -> None:
        if self.current is not None:
            # An error's traceback may keep the window alive, and must not keep the lookups' memory too.
            self.current.lookups.clear()
        self.binding.tables.end_window(stepped)
        self.current = None
        self.binding = binding
        binding.lookahead.window_ended()
