"""Defines `DirectUse`, which a table's `weight` calls when a batch reads it, sums over it or writes to it.

A *formula* is element-wise work on sharded tables that has not been computed yet (formulas.py). A *window* is
the batches of one optimizer step.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers
from trainpipe.tables import whole_reads
from trainpipe.tables.derived import facts_of
from trainpipe.tables.direct import formulas
from trainpipe.tables.direct.formulas import Contents, Expression, Formula, Operand, Operation, tables_in
from trainpipe.tables.direct.reads import Total, WholeReads, Wish
from trainpipe.tables.direct.writes import Writes
from trainpipe.tables.operators import refuse_cached
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.rows import WEIGHT
from trainpipe.tables.table import ShardedTable
from trainpipe.tables.views import View
from trainpipe.tables.watching import GradientMarkers
from trainpipe.tables.weight import Weight

_NUMBERS = (int, float, bool, str, type(None))
_MOST_RESULTS = 4096  # A formula with a number that changes from step to step would fill any cache.


class OtherRanks(Protocol):
    """The calls by which a forward gets the other ranks' help. Both may raise another rank's error."""

    def read(self, wish: Wish) -> None:
        """Have all ranks answer this request for a table or for sums."""

    def meet(self, point: int, complaint: str) -> None:
        """Wait until every rank is at the meeting point with this number. If one is elsewhere, all raise."""


class DirectUse:
    """Implements `whole_reads.RunningBatch` for one pipeline's tables.

    `counts` has, for `explain()`, how often each table was "read" in full and "summed" over on this rank.
    """

    def __init__(
        self, tables: Sequence[ShardedTable], markers: GradientMarkers, peers: Peers, device: torch.device
    ) -> None:
        self._tables = [table for table in tables if isinstance(table.parameter, Weight)]
        self._numbers = {id(table.rows.memory): number for number, table in enumerate(self._tables)}
        self._markers = markers
        self._results: dict[object, formulas.Result | None] = {}
        # One rank's shard of a table may be cached while another's fits, and all ranks must act alike.
        cached_here = [number for number, table in enumerate(self._tables) if table.finds_slots_on_host]
        self._cached = {self._tables[number] for theirs in peers.gather(cached_here) for number in theirs}
        self.reads = WholeReads(self._tables, peers, device)
        self.writes = Writes()
        self.counts: dict[ShardedTable, Counter[str]] = defaultdict(Counter)
        self._others: OtherRanks | None = None
        self._lookup: weakref.ref[Any] | None = None
        self._pending: weakref.WeakSet[Contents] = weakref.WeakSet()  # These formulas have no value yet.
        # A model sums the same formulas again and again, so all of the last window's are asked for at once.
        self._summed: dict[Expression, None] = {}
        self._summed_before: dict[Expression, None] = {}

    def begin_batch(self, others: OtherRanks, lookup: object) -> None:
        """Start a batch. Earlier reads are kept only if it shares its `lookup` with the batch before."""
        if self._lookup is None or self._lookup() is not lookup:
            self._lookup = weakref.ref(lookup)
            self.reads.forget()
            self.writes.forget()
            self._summed_before = self._summed
            self._summed = {}
        self._others = others
        whole_reads.set_running_batch(self)

    def end_forward(self) -> None:
        """Compute the formulas that the model still holds, while the other ranks can still help."""
        for contents in list(self._pending or ()):
            self.compute(contents)

    def end_batch(self) -> None:
        whole_reads.set_running_batch(None)
        self._others = None
        self._pending.clear()
        if self.writes.suspects:
            self.writes.end_batch()

    def note_use(self, table: ShardedTable, tensor: Tensor, needs_gradient: bool) -> None:
        if table.is_whole:  # It is an ordinary parameter, whose writes must be watched for.
            self.writes.note_use(table, tensor)
        elif needs_gradient and table in self._cached:
            refuse_cached(table.name)

    # A table may be read in full.

    def serves(self, view: View) -> bool:
        return view.name == WEIGHT and id(view.rows.memory) in self._numbers

    def full_copy(self, view: View) -> Tensor:
        return self._copy(self._numbers[id(view.rows.memory)])

    def _copy(self, number: int) -> Tensor:
        if number not in self.reads.copies:
            assert self._others is not None
            self._others.read(Wish(table=number))
            self.counts[self._tables[number]]["read"] += 1
        return self.reads.copies[number]

    # Element-wise work becomes a formula.

    def defer(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        facts = facts_of(operator)
        if not facts.is_pointwise or facts.written:
            return None
        operands = tuple([self._operand(each) for each in args])
        if NotImplemented in operands or not all(isinstance(each, _NUMBERS) for each in kwargs.values()):
            return None
        expression: Expression = Operation(operator.__name__, operands, tuple(kwargs.items()))
        if (result := self._result_of(expression)) is None:
            return None
        if not (torch.is_grad_enabled() and result.dtype.is_floating_point):
            expression = formulas.detached(expression)
        contents = Contents(expression, self)
        self._pending.add(contents)
        return Formula(contents, result)

    def _result_of(self, operation: Any) -> formulas.Result | None:
        """Return what kind of tensor the operation gives, or None if its tables do not line up."""
        key = operation, *map(type, operation.args)  # The numbers 2 and 2.0 are equal, but not their results.
        if key not in self._results:
            if len(self._results) > _MOST_RESULTS:
                self._results.clear()
            self._results[key] = self._work_out_result(operation)
        return self._results[key]

    def _work_out_result(self, expression: Expression) -> formulas.Result | None:
        first, *others = (self._tables[number].rows for number in tables_in(expression))
        if any((rows.placement, rows.shape) != (first.placement, first.shape) for rows in others):
            return None
        example = formulas.evaluate(expression, self._no_rows)
        if not isinstance(example, Tensor):
            return None
        return formulas.Result(first.shape, example.dtype, first.device)

    def _no_rows(self, number: int) -> Tensor:
        return torch.empty(0, dtype=self._tables[number].config.dtype, device="cpu")

    def _operand(self, value: Any) -> Any:
        """Return a value as a part of an expression, or NotImplemented if the owners could not know it."""
        if isinstance(value, _NUMBERS):
            return value
        if isinstance(value, Formula):
            expression = value.expression() if value.contents in self._pending else None
            return NotImplemented if expression is None else expression
        if type(value) is Tensor and not value.dim() and not value.requires_grad:
            return value.item()
        if not isinstance(value, Weight) or not self.serves(value.view_of_rows):
            return NotImplemented
        number = self._numbers[id(value.rows.memory)]
        table = self._tables[number]
        if table in self._cached or not table.rows.placement.is_sharded:
            return NotImplemented
        if not value.requires_grad:
            return formulas.detached(Operand(number)) if value.view_of_rows.is_full else NotImplemented
        return Operand(number) if value is table.parameter else NotImplemented

    def compute(self, contents: Contents) -> None:
        """Give a formula its value, from full copies of its tables."""
        if contents not in self._pending:
            table = self._tables[tables_in(contents.expression)[0]].name
            raise NotImplementedError(
                f'a tensor that the forward computed from table "{table}" is used after it was written to a '
                "table, or after its batch failed; compute it again"
            )
        contents.value = formulas.evaluate(contents.expression, self._copy)
        self._pending.discard(contents)

    def on_own_rows(self, formula: Formula) -> Tensor:
        """Evaluate a formula on this rank's shards, and return it as a sharded tensor to write to a table.

        The formula is then no longer pending, so `end_forward` does not compute it.
        """
        if formula.contents not in self._pending:
            return formula
        self._pending.discard(formula.contents)
        expression = formula.contents.expression
        numbers = tables_in(expression)
        values = list(self.reads.on_own_shards(expression))
        result = Weight(DenseRows.placed_like(self._tables[numbers[0]].rows, WEIGHT, values, formula))
        result.operations_checksum = whole_reads.checksum([expression])
        return result

    # The sum of a formula is worked out by the owners.

    def total(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        if function not in formulas.REDUCTIONS or not args or not args[0].is_floating_point():
            return None
        if not isinstance(self._operand(args[0]), Expression):
            return None
        return formulas.reduce_by_sums(function, args, kwargs, self._sum)

    def _sum(self, tensor: Tensor) -> Tensor:
        expression = self._operand(tensor)
        if expression not in self.reads.totals:
            assert self._others is not None
            self._others.read(Wish(sums=[expression, *self._summed_before]))
            self._summed_before = {}
        if expression not in self._summed:
            self._summed[expression] = None
            for number in tables_in(expression):
                self.counts[self._tables[number]]["summed"] += 1
        total = self.reads.totals[expression]
        value = torch.full((), total.value, dtype=tensor.dtype, device=tensor.device)
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return value
        # The backward ends at this leaf, whose gradient is kept until the window closes.
        value.requires_grad_().register_hook(functools.partial(self._keep_gradient, total))
        return value.clone()

    def _keep_gradient(self, total: Total, gradient: Tensor) -> None:
        if self._markers.on_backward():
            total.gradients.append(gradient)

    # Every rank writes to the rows that it owns.

    @contextmanager
    def writing(self, targets: Sequence[View], operations_checksum: int) -> Iterator[None]:
        numbers = [self._numbers[id(view.rows.memory)] for view in targets]
        tables = [self._tables[number] for number in numbers]
        for table in tables:
            if table in self._cached:
                raise NotImplementedError(
                    f'the forward writes to table "{table.name}", which is mapped or cached and has rows in '
                    "use; write to it between two optimizer steps"
                )
        for contents in list(self._pending):
            if not set(numbers).isdisjoint(tables_in(contents.expression)):
                self.compute(contents)
        assert self._others is not None
        self._others.meet(
            operations_checksum,
            f'the forward writes to table "{tables[0].name}", of which each rank has only a shard, but not '
            "on every rank, or not the same values; write between two optimizer steps, or if a rank has run "
            'out of batches, pass uneven="stop"',
        )
        for number in numbers:
            self.reads.before_write(number)
            self.reads.forget(number)  # If the write reads the table, then it does so on all ranks at once.
        yield
        for number, table in zip(numbers, tables, strict=True):
            self.reads.forget(number)
            self.writes.note_write(table)
            table.follow(table.parameter)
