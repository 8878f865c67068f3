"""Answers a model's calls of plain nn.Embedding and nn.EmbeddingBag modules, in place of their forward.

guesses.py says which ids each module is expected to get. All guesses of a batch are looked up ahead, as one
call of one collection. A call gets those vectors only if its ids are the guessed ones, so a wrong guess costs
time and nothing else.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainpipe.errors import BatchError
from trainpipe.streams import Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.config import Output
from trainpipe.tables.exchange import views
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.features import of_tensors
from trainpipe.tables.exchange.guesses import ID_DTYPES, NOT_KNOWN_YET, Guesser, Guesses
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.table import ShardedTable


def _padding(table: ShardedTable) -> int | None:
    return getattr(table.module, "padding_idx", None)


def _has_padding_row(table: ShardedTable) -> bool:
    """Return whether the padding id has a row. Among raw ids it has none, and gives zeros."""
    return _padding(table) is not None and table.config.ids == "index"


class PlainServer:
    """Prepares each batch's request, on the loader thread, and answers the calls of the running batch."""

    def __init__(self, collection: Collection, make_router: Callable[..., Router], streams: Streams) -> None:
        self.tables = collection.tables
        self.guesser = Guesser(streams)
        self._streams = streams
        self._padding = {table: _padding(table) for table in self.tables}
        self._with_padding_row = set(filter(_has_padding_row, self.tables))
        # There is a router for each table that is looked up alone, and for a few combinations of guesses.
        self._router = functools.lru_cache(len(self.tables) + 16)(functools.partial(_router_for, make_router))
        self._guesses: Guesses | None = None
        self._call: ModuleCall | None = None
        # These outputs have not been given to the model yet. They are kept apart by the grad mode.
        self._unclaimed: dict[bool, dict[int | None, Tensor]] = {}

    def guess(self, batch: Any) -> Guesses:
        """Work out the ids that are expected of a batch, and bucketize them."""
        guesses = Guesses(batch, self.guesser.expected)
        inputs = guesses.inputs
        padded = [n for n, (table, _) in enumerate(inputs) if table in self._with_padding_row]
        guesses.padding_rows = {output: len(inputs) + n for n, output in enumerate(padded)}
        with suppress(BatchError):  # If the model does pass such an id, its call raises.
            if inputs:
                router, request = self._request(inputs)
                guesses.request = router, self._streams.hand_off(request)
        return guesses

    def _request(self, inputs: Sequence[tuple[ShardedTable, Tensor]]) -> tuple[Router, Request]:
        """Ask for an output for each input, and then for the padding row of each table that has one."""
        router = self._router(tuple(table for table, _ in inputs))
        ids = [each for _, each in inputs]
        padding = [self._padding[table] for table, _ in inputs]
        if padding_rows := [self._padding[table] for table, _ in inputs if table in self._with_padding_row]:
            ids += self._streams.constant(padding_rows, torch.int64).split(1)
        padding += [None] * (len(ids) - len(inputs))
        order = router.outputs_in_order
        features = of_tensors([ids[n] for n in order], [padding[n] for n in order], self._streams)
        return router, router.route(features, per_id=True)

    def begin(self, guesses: Guesses, call: ModuleCall | None) -> None:
        """Start on a batch, whose guesses have been looked up as this call."""
        self._guesses = guesses
        self._call = call
        self.guesser.begin(guesses)

    def end(self) -> None:
        self.guesser.end()
        self._guesses = None
        self._call = None
        self._unclaimed = {}

    def vectors(
        self,
        table: ShardedTable,
        input: Tensor,
        look_up_now: Callable[[Router, Request], ModuleCall],
        outdated: str | None,
    ) -> tuple[Tensor, str | None]:
        """Return the row of each id in `input`, and the reason if they were not prepared.

        The rows are a matrix, or for an nn.Embedding may have their final shape already. `outdated` is a
        reason not to use prepared rows, if there is one.
        """
        if not isinstance(input, Tensor) or input.dtype not in ID_DTYPES or input.is_nested:
            if isinstance(input, Tensor):
                found = str(input.dtype)
            else:
                found = type(input).__name__
            raise BatchError(f'table "{table.name}" takes a dense tensor of int64 or int32, not {found}')
        output = None
        reason = outdated
        in_memory_order = False
        if outdated is None:
            output, reason, in_memory_order = self.guesser.match(table, input)
        if self._call is not None and output is not None:
            vectors, padding_row = self._claim(self._call, output)
            if in_memory_order and (order := views.geometry(input.shape, input.stride()).order) is not None:
                vectors = vectors.view(*(input.shape[dim] for dim in order), -1)
                vectors = vectors.movedim(tuple(range(len(order))), order).flatten(0, -2)
        else:
            reason = reason or NOT_KNOWN_YET
            call = look_up_now(*self._request([(table, input.reshape(-1))]))
            vectors, padding_row = (*call.attached_output(), None)[:2]  # type: ignore[assignment]
        if padding_row is not None and (padding := self._padding[table]) is not None:
            # That row is read like any other, but never trained.
            is_padding = input.reshape(*vectors.shape[:-1], 1) == padding
            vectors = padding_row.detach().where(is_padding, vectors)
        return vectors, reason

    def _claim(self, call: ModuleCall, output: int) -> tuple[Tensor, Tensor | None]:
        """Take one prepared output, and its table's padding row if it has one.

        All outputs share one node of the graph. Each is given out once, as the model may write to it.
        """
        assert self._guesses is not None
        mode = torch.is_grad_enabled()
        unclaimed = self._unclaimed.get(mode, {})
        if output not in unclaimed:
            unclaimed = self._unclaimed[mode] = dict(enumerate(call.attached_output()))
        return unclaimed.pop(output), unclaimed.get(self._guesses.padding_rows.get(output))


def _router_for(make_router: Callable[..., Router], tables: tuple[ShardedTable, ...]) -> Router:
    padded = [table for table in tables if _has_padding_row(table)]
    return make_router([Output(table.name, "input", table.config) for table in (*tables, *padded)])
