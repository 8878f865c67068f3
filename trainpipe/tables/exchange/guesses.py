"""Guesses the ids that a model will pass to its plain nn.Embedding and nn.EmbeddingBag modules.

Such a module's input has no feature names to go by. So what it was called with in one batch is a *guess* for
the batches to come. That is either a part of the batch, such as column 3 of its first tensor, or a recipe
(recipes.py) that computes the ids from the batch. A guess that stops being right is forgotten.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from batches.containers import tree
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange import views
from trainpipe.tables.exchange.calls import ModuleCall, ShapedCall
from trainpipe.tables.exchange.recipes import Recipe, Recorder
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.table import ShardedTable

ID_DTYPES = (torch.int64, torch.int32)
NOT_KNOWN_YET = "its input was not known yet"
_UNPREDICTABLE = "the model computes its input in a way that cannot be repeated ahead"
_EDITED = "the model edits its input in place"

# A guess that has been right lasts this many batches, as a model may alternate its branches.
_BATCHES_TO_REMEMBER = 32
# This many batches pass between the first two recordings. Each later pause is twice as long.
_FIRST_PAUSE = 16


class _Guess(NamedTuple):
    """A guess that a table will be asked for the ids that come from a source."""

    table: ShardedTable
    source: views.Cutout | Recipe


class Match(NamedTuple):
    """The number of the prepared output that answers a call, or else the reason why there is none."""

    output: int | None = None
    reason: str | None = None
    in_memory_order: bool = False  # The output follows the input's memory, and not its dimensions.


class Guesses:
    """The ids that are expected of one batch. The loader thread works them out, and adds their request."""

    def __init__(self, batch: Any, expected: Sequence[_Guess]) -> None:
        self.tensors = [each for each in tree.tensors(batch) if each.layout == torch.strided]
        self.integers = [each for each in self.tensors if each.dtype in ID_DTYPES]
        self.versions = [tensor._version for tensor in self.integers]
        self.inputs: list[tuple[ShardedTable, Tensor]] = []  # Each output has a table and flat ids.
        # These find the output for a call: by its input's memory if that is a part of the batch, or else by
        # comparing its values with those that a recipe has computed.
        self.by_memory: dict[tuple[ShardedTable, object], tuple[int, _Guess]] = {}
        self.by_value: dict[ShardedTable, dict[_Guess, int]] = defaultdict(dict)
        # This maps an output to the output with its table's padding row.
        self.padding_rows: dict[int, int] = {}
        # These outputs are for an nn.Embedding whose input has several dimensions, and are to have them too.
        self._shapes: dict[int, tuple[int, ...]] = {}
        self.request: tuple[Router, Handoff[Request]] | None = None

        results: dict[Recipe, Any] = {}
        computed: dict[int, Tensor] = {}
        flat: dict[object, Tensor] = {}  # Several tables may take the same ids.
        for guess in expected:
            output = len(self.inputs)
            if isinstance(guess.source, Recipe):
                if (ids := _computed_ids(guess.source, self.tensors, results)) is None:
                    continue
                self.by_value[guess.table][guess] = output
                computed[output] = ids
                if ids.dim() > 1 and isinstance(guess.table.module, nn.Embedding):
                    self._shapes[output] = *ids.shape, guess.table.config.dim
            else:
                if (ids := guess.source.of(self.integers)) is None or not ids.numel():
                    continue
                self.by_memory[guess.table, views.elements(ids)] = output, guess
            # Every operator makes the two threads trade the GIL, even a reshape that changes nothing.
            if guess.source not in flat:
                flat[guess.source] = ids if ids.dim() == 1 else ids.reshape(-1)
            self.inputs.append((guess.table, flat[guess.source]))
        self.computed = self._own_copies(computed)

    def _own_copies(self, computed: dict[int, Tensor]) -> dict[int, Tensor]:
        """Copy the ids that are views of the batch, which the model may edit before they are compared."""
        of_batch = {each.untyped_storage().data_ptr() for each in self.integers}
        if not (of_batch and computed):
            return computed
        return {
            output: ids.clone() if ids.untyped_storage().data_ptr() in of_batch else ids
            for output, ids in computed.items()
        }

    def new_call(self) -> ModuleCall | None:
        if self.request is None:
            return None
        if self._shapes:
            return ShapedCall(*self.request, self._shapes)
        return ModuleCall(*self.request)


def _computed_ids(recipe: Recipe, tensors: Sequence[Tensor], results: dict[Recipe, Any]) -> Tensor | None:
    """Compute a recipe's ids, or return None if it does not suit this batch, as for another batch size."""
    try:
        ids = recipe.compute(tensors, results)
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    if ids.dtype in ID_DTYPES and ids.numel():
        return ids
    return None


class Guesser:
    """Matches each call of a table with the guesses for its batch, and learns from the calls that none fits.

    It runs on the training thread. The loader thread reads only `expected`, which is replaced and never
    changed.
    """

    def __init__(self, streams: Streams) -> None:
        self.expected: tuple[_Guess, ...] = ()
        self.recorder: Recorder | None = None  # The running batch's forward is to run under this recorder.
        self.may_record = True
        self._streams = streams
        # Each guess has the first and the last batch that it fitted.
        self._history: dict[_Guess, tuple[int, int]] = {}
        self._batches = 0
        self._guesses: Guesses | None = None
        self._recorded_tables: set[ShardedTable] = set()
        self._wants_recording = False
        self._next_recording = 0
        self._pause = _FIRST_PAUSE

    def begin(self, guesses: Guesses) -> None:
        """Start on a batch. A recording slows its forward down, so it is made only when it can help."""
        self._guesses = guesses
        if guesses.computed and not self._streams.on_host:
            # They were computed before the batch was handed off, so the wait for the batch covers them.
            self._streams.retain(guesses.computed)
        if self._wants_recording and self._batches >= self._next_recording:
            self.recorder = Recorder(guesses.tensors, self._streams)
            self._next_recording = self._batches + self._pause
            self._pause *= 2
        self._wants_recording = False

    def end(self) -> None:
        """Finish the batch, and forget the guesses that have not fitted."""
        if self._guesses is None:
            return
        now = self._batches
        self._history = {
            guess: (first, last)
            for guess, (first, last) in self._history.items()
            if last == now or (first < last and now - last < _BATCHES_TO_REMEMBER)
        }
        self.expected = tuple(self._history)
        self._batches += 1
        self._guesses = None
        self.recorder = None

    def match(self, table: ShardedTable, input: Tensor) -> Match:
        """Find the output that was prepared for exactly these ids."""
        guesses = self._guesses
        if guesses is None or not input.numel():
            return Match(reason=NOT_KNOWN_YET)
        if guesses.by_memory and (found := guesses.by_memory.get((table, views.elements(input)))):
            return self._match_part_of_batch(guesses, *found)
        for guess, output in guesses.by_value.get(table, {}).items():
            if self._are_equal(guesses.computed[output], input):
                self._confirm(guess)
                return Match(output)
        if (cutout := views.find(input, guesses.integers)) is not None:
            return self._match_part_of_batch(guesses, None, _Guess(table, cutout))
        return Match(reason=self._learn_recipe(guesses, table, input))

    def _match_part_of_batch(self, guesses: Guesses, output: int | None, guess: _Guess) -> Match:
        """Match an input that is a view of the batch. It has the guessed ids unless it was edited."""
        number = guess.source.number  # type: ignore[union-attr]
        if guesses.integers[number]._version != guesses.versions[number]:
            return Match(reason=_EDITED)
        self._confirm(guess)
        if output is None:
            return Match(reason=NOT_KNOWN_YET)
        return Match(output, in_memory_order=True)

    def _learn_recipe(self, guesses: Guesses, table: ShardedTable, input: Tensor) -> str:
        """Learn from computed ids that were not prepared, and return the reason why they were not."""
        # The loader thread is several batches ahead, so it may have read this one before a recipe was known.
        for guess in self.expected:
            is_new = guess.table is table and guess not in guesses.by_value.get(table, {})
            if is_new and isinstance(guess.source, Recipe):
                ids = _computed_ids(guess.source, guesses.tensors, {})
                if ids is not None and self._are_equal(ids, input):
                    self._confirm(guess)
                    return NOT_KNOWN_YET
        if not self.may_record:
            return _UNPREDICTABLE
        if self.recorder is None:
            self._wants_recording = True
            if table in self._recorded_tables:
                return _UNPREDICTABLE
            return NOT_KNOWN_YET
        self._recorded_tables.add(table)
        if (recipe := self.recorder.recipe_of(input)) is None:
            return _UNPREDICTABLE
        self._confirm(_Guess(table, recipe))
        return NOT_KNOWN_YET

    def _are_equal(self, guessed: Tensor, input: Tensor) -> bool:
        if guessed.shape != input.shape or guessed.device != input.device:
            return False
        if self._streams.on_host:
            return torch.equal(guessed, input)
        return bool(self._streams.read((guessed == input).all()))

    def _confirm(self, guess: _Guess) -> None:
        first, _ = self._history.get(guess, (self._batches, None))
        self._history[guess] = first, self._batches
