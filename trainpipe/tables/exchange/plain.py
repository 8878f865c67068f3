"""Serving plain nn.Embedding and nn.EmbeddingBag modules, whose input has no feature names to go by.

What a module was called with in one batch, say column 3 of the batch's first tensor, is a *guess* for the
batches to come. All guesses of a batch are looked up ahead, as one call of one collection. A call gets those
vectors only if its input is that very memory, unmodified; so a wrong guess costs time and nothing else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batches.containers import tree
from trainpipe.errors import BatchError
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.config import Output
from trainpipe.tables.exchange import views
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.features import of_tensors
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.table import ShardedTable

NOT_KNOWN_YET = "its input was not known yet"
_IDS = (torch.int64, torch.int32)
_BATCHES_TO_REMEMBER = 32  # a guess that has been right, for a model that takes turns between branches


class _Guess(NamedTuple):
    """This table will be asked for that part of the batch."""

    table: ShardedTable
    cutout: views.Cutout


class Guesses:
    """A batch's tensors of integers, and the request for the parts of them that are expected."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.versions = tensors, [tensor._version for tensor in tensors]
        self.outputs: dict[tuple[ShardedTable, object], tuple[int, _Guess]] = {}  # by table and elements
        self.padding_rows: dict[int, int] = {}  # for an output, the one with its table's padding row
        self.request: tuple[Router, Handoff[Request]] | None = None

    def new_call(self) -> ModuleCall | None:
        return None if self.request is None else ModuleCall(*self.request)


def _integers(batch: Any) -> list[Tensor]:
    return [each for each in tree.tensors(batch) if each.dtype in _IDS and each.layout == torch.strided]


def _padding(table: ShardedTable) -> int | None:
    return getattr(table.module, "padding_idx", None)


class PlainServer:
    """Makes the guesses, on the loader thread, and answers the calls of the batch that is running."""

    def __init__(self, collection: Collection, make_router: Callable[..., Router], streams: Streams) -> None:
        self.tables, self._streams = collection.tables, streams
        self._router = functools.lru_cache(len(self.tables) + 16)(functools.partial(_router_for, make_router))
        self._history: dict[_Guess, tuple[int, int]] = {}  # the first and the last batch in which it held
        self._batches = 0
        self._expected: tuple[_Guess, ...] = ()  # replaced, never changed: the loader thread reads it
        self._guesses: Guesses | None = None
        self._call: ModuleCall | None = None
        self._unclaimed: dict[
            tuple[int | None, bool], Tensor
        ] = {}  # by output, and whether gradients were on

    def guess(self, batch: Any) -> Guesses:
        guesses = Guesses(seen := _integers(batch))
        inputs: list[tuple[ShardedTable, Tensor]] = []
        for guess in self._expected:
            if (view := guess.cutout.of(seen)) is None or not view.numel():
                continue
            guesses.outputs[guess.table, views.elements(view)] = len(inputs), guess
            # Even a reshape that changes nothing would make the two threads trade the GIL.
            inputs.append((guess.table, view if view.dim() == 1 else view.reshape(-1)))
        padded = [n for n, (table, _) in enumerate(inputs) if _padding(table) is not None]
        guesses.padding_rows = {output: len(inputs) + n for n, output in enumerate(padded)}
        with suppress(BatchError):  # if the model does pass such an id, its call raises
            if inputs:
                router, request = self._request(inputs)
                guesses.request = router, self._streams.hand_off(request)
        return guesses

    def _request(self, inputs: Sequence[tuple[ShardedTable, Tensor]]) -> tuple[Router, Request]:
        """An output for each input; and behind those, the padding row of each table that has one."""
        router = self._router(tuple(table for table, _ in inputs))
        ids, padding = [each for _, each in inputs], [_padding(table) for table, _ in inputs]
        if padding_rows := [index for index in padding if index is not None]:
            ids += self._streams.constant(padding_rows, torch.int64).split(1)
        padding += [None] * (len(ids) - len(inputs))
        order = router.outputs_in_order
        features = of_tensors([ids[n] for n in order], [padding[n] for n in order], self._streams)
        return router, router.route(features, True)

    def begin(self, guesses: Guesses, call: ModuleCall | None) -> None:
        self._guesses, self._call = guesses, call

    def end(self) -> None:
        if self._guesses is not None:
            now = self._batches
            self._history = {
                guess: (first, last)
                for guess, (first, last) in self._history.items()
                if last == now or (first < last and now - last < _BATCHES_TO_REMEMBER)
            }
            self._expected, self._batches = tuple(self._history), now + 1
        self._guesses, self._call, self._unclaimed = None, None, {}

    def vectors(
        self, table: ShardedTable, input: Tensor, look_up_now: Callable[[Router, Request], ModuleCall]
    ) -> tuple[Tensor, str | None]:
        """The row of each id, in the order of `input.reshape(-1)`; and why it was not prepared, if so."""
        if not isinstance(input, Tensor) or input.dtype not in _IDS or input.is_nested:
            found = input.dtype if isinstance(input, Tensor) else type(input).__name__
            raise BatchError(f'table "{table.name}" takes a dense tensor of int64 or int32, not {found}')
        output, reason = self._find(table, input)
        if self._call is not None and output is not None:
            vectors, padding_row = self._claim(self._call, output)
            if (order := views.geometry(input.shape, input.stride()).order) is not None:
                vectors = vectors.view(*(input.shape[dim] for dim in order), -1)
                vectors = vectors.movedim(tuple(range(len(order))), order).flatten(0, -2)
        else:
            call = look_up_now(*self._request([(table, input.reshape(-1))]))
            vectors, padding_row = (*call.attached_output(), None)[:2]  # type: ignore[assignment]
        if padding_row is not None and (padding := _padding(table)) is not None:
            # That row is read like any other, but never trained.
            vectors = padding_row.detach().where(input.reshape(-1, 1) == padding, vectors)
        return vectors if table.parameter.requires_grad else vectors.detach(), reason

    def _find(self, table: ShardedTable, input: Tensor) -> tuple[int | None, str | None]:
        """The prepared output, or the reason why there is none."""
        if (guesses := self._guesses) is None or not input.numel():
            return None, NOT_KNOWN_YET
        output, guess = guesses.outputs.get((table, views.elements(input)), (None, None))
        if guess is None:
            if (cutout := views.find(input, guesses.tensors)) is None:
                return (
                    None,
                    "the model computes its input instead of passing a tensor of the batch, or a slice",
                )
            guess = _Guess(table, cutout)
        number = guess.cutout.number
        if guesses.tensors[number]._version != guesses.versions[number]:
            return None, "the model edits its input in place"
        self._history[guess] = self._history.get(guess, (self._batches,))[0], self._batches
        return (None, NOT_KNOWN_YET) if output is None or self._call is None else (output, None)

    def _claim(self, call: ModuleCall, output: int) -> tuple[Tensor, Tensor | None]:
        """All outputs share one node of the graph. Each is given out once, as the model may write to it."""
        assert self._guesses is not None
        mode = torch.is_grad_enabled()
        if (output, mode) not in self._unclaimed:
            self._unclaimed = {(n, mode): each for n, each in enumerate(call.attached_output())}
        padding_row = self._guesses.padding_rows.get(output)
        return self._unclaimed.pop((output, mode)), self._unclaimed.get((padding_row, mode))


def _router_for(make_router: Callable[..., Router], tables: tuple[ShardedTable, ...]) -> Router:
    padded = [table for table in tables if _padding(table) is not None]
    return make_router([Output(table.name, "input", table.config) for table in (*tables, *padded)])
