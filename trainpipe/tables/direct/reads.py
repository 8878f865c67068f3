"""Fetches full copies of sharded tables, and sums over them, for a forward, and returns their gradients.

A rank sends a request (a `Wish`) from the middle of its forward, and all ranks then answer the requests
together in `serve`. A sum is that of a formula, which formulas.py describes.

The gradients wait for the optimizer step. That of a copied table is in its parameter's `.grad`, on the rank
that read it. That of a sum is one number, from which the table's owners compute their rows' gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers, Pending
from trainpipe.tables.direct.formulas import Expression, evaluate, tables_in
from trainpipe.tables.kernels.base import BagGradients
from trainpipe.tables.store.placement import Block, within
from trainpipe.tables.table import ShardedTable
from trainpipe.tables.weight import local_tensors

# This is a table's gradient on its owning rank, by the first row and column of each shard.
ShardGradients = dict[tuple[int, int], BagGradients]


class Wish(NamedTuple):
    """A rank's request to all others: for a full copy of one table, or for the sums of some formulas.

    `table` is an index into the tables of WholeReads. An empty Wish stands for a rank that needs nothing.
    """

    table: int | None = None
    sums: Sequence[Expression] = ()


@dataclass(eq=False)
class Total:
    """The sum of a formula over all elements of its tables."""

    expression: Expression
    value: float
    gradients: list[Tensor] = field(default_factory=list)  # This rank's backward passes have given them.
    before_a_write: dict[int, list[Tensor]] = field(default_factory=dict)  # It has old shards, by table.


class WholeReads:
    """The copies and sums of `tables` that this rank has fetched. All ranks list the same `tables`."""

    def __init__(self, tables: Sequence[ShardedTable], peers: Peers, device: torch.device) -> None:
        self._tables = tables
        self._peers = peers
        self._device = device
        # These are good until the weights change.
        self.copies: dict[int, Tensor] = {}
        self.totals: dict[Expression, Total] = {}
        # These may get a gradient before the next optimizer step. Every rank has the same, in the same order.
        self._read_in_window: dict[int, None] = {}
        self._summed_in_window: list[Total] = []

    def own_shards(self, number: int) -> list[Tensor]:
        table = self._tables[number]
        if table.rows.is_lazy:
            view = table.parameter.view_of_rows  # type: ignore[attr-defined]
            return [view.read(*region) for region in view.own_regions()]
        return local_tensors(table.parameter)

    def on_own_shards(self, expression: Expression) -> Iterator[Tensor]:
        """Yield the expression's value on each of this rank's shards."""
        numbers = tables_in(expression)
        for shards in zip(*map(self.own_shards, numbers), strict=True):
            yield evaluate(expression, dict(zip(numbers, shards, strict=True)).__getitem__)

    def serve(self, own_wish: Wish | None, training: bool) -> None:
        """Answer the requests of all ranks. Every rank calls this, whether it has a request or not."""
        wishes = [each or Wish() for each in self._peers.gather(own_wish)]
        for number in sorted({wish.table for wish in wishes if wish.table is not None}):
            self._send_table(number, [wish.table == number for wish in wishes])
            if training:
                self._read_in_window[number] = None
        wanted = dict.fromkeys(expression for wish in wishes for expression in wish.sums)
        if expressions := [each for each in wanted if each not in self.totals]:
            totals = self._sum(expressions)
            self.totals.update(zip(expressions, totals, strict=True))
            if training:
                self._summed_in_window += totals

    def _send_table(self, number: int, is_wanted: list[bool]) -> None:
        table = self._tables[number]
        rank = self._peers.rank
        own = [shard.to(self._device) for shard in self.own_shards(number)]
        outgoing = [own if wants and other != rank else [] for other, wants in enumerate(is_wanted)]
        incoming: list[list[int]] = [[] for _ in is_wanted]
        for block in table.rows.placement.blocks:
            if is_wanted[rank] and block.rank != rank:
                incoming[block.rank].append(len(block.rows) * len(block.columns))
        arrived = self._peers.all_to_all("reading a whole table", outgoing, incoming, table.config.dtype)()
        if not is_wanted[rank]:
            return
        arrived[rank] = own
        pieces = [iter(theirs) for theirs in arrived]
        full = torch.empty(table.rows.shape, dtype=table.config.dtype, device=self._device)
        for block in table.rows.placement.blocks:
            part = _part(full, block)
            part.copy_(next(pieces[block.rank]).view(part.shape))
        self.copies[number] = full

    def _sum(self, expressions: list[Expression]) -> list[Total]:
        places = []
        sums = []
        for place, expression in enumerate(expressions):
            for values in self.on_own_shards(expression):
                places.append(place)
                sums.append(values.sum(dtype=torch.promote_types(values.dtype, torch.float32)))
        own_sums = [0.0] * len(expressions)
        for place, value in zip(places, torch.stack(sums).tolist() if sums else [], strict=True):
            own_sums[place] += value
        sums_by_rank = self._peers.tell("summing over a table", [own_sums] * self._peers.size)()
        totals = [sum(by_rank) for by_rank in zip(*sums_by_rank, strict=True)]
        return list(map(Total, expressions, totals))

    def before_write(self, number: int) -> None:
        """Copy a table's shards before a write, if a sum's gradient still needs their old values."""
        for total in self._summed_in_window:
            if number in tables_in(total.expression) and number not in total.before_a_write:
                total.before_a_write[number] = [shard.clone() for shard in self.own_shards(number)]

    def forget(self, number: int | None = None) -> None:
        """Forget what was read of a table whose weights change, or by default of all tables."""
        if number is None:
            self.copies = {}
            self.totals = {}
            return
        self.copies.pop(number, None)
        self.totals = {key: total for key, total in self.totals.items() if number not in tables_in(key)}

    def end_window(self) -> None:
        self.forget()
        self._read_in_window = {}
        self._summed_in_window = []

    def send_gradients(self) -> Pending[dict[ShardedTable, ShardGradients]]:
        """Start sending. The result has every table that got a gradient, also if it has no shard here."""
        if not (self._read_in_window or self._summed_in_window):
            return dict
        self.forget()  # The copies would only add to the peak of memory.
        read = [self._tables[number] for number in self._read_in_window]
        # A report has a flag for each table that was read, and then for each sum the number of its gradients
        # and their total.
        own_report = [float(table.parameter.grad is not None) for table in read]
        for total in self._summed_in_window:
            own_report += [len(total.gradients), sum(map(float, total.gradients))]
        reports = self._peers.tell("telling which reads have a gradient", [own_report] * self._peers.size)()
        by_column = list(zip(*reports, strict=True))
        pending = {
            table: self._send_to_owners(table, senders)
            for table, senders in zip(read, by_column, strict=False)
            if any(senders)
        }
        of_totals = by_column[len(read) :]

        def result() -> dict[ShardedTable, ShardGradients]:
            by_table: dict[ShardedTable, ShardGradients] = defaultdict(dict)
            by_table.update({table: wait() for table, wait in pending.items()})
            factors = {
                total: sum(parts)
                for total, counts, parts in zip(
                    self._summed_in_window, of_totals[::2], of_totals[1::2], strict=True
                )
                if any(counts)
            }
            self._add_gradients_of(factors, by_table)
            return by_table

        return result

    def _send_to_owners(self, table: ShardedTable, senders: Sequence[float]) -> Pending[ShardGradients]:
        """Start sending the table's `.grad` to the ranks that own its rows.

        A flag travels with each row, because a sparse gradient reaches only some of them.
        """
        placement = table.rows.placement
        outgoing: list[list[Tensor]] = [[] for _ in senders]
        if (gradient := table.parameter.grad) is not None:
            table.parameter.grad = None
            values = gradient.float().to_dense()
            reached = values.new_full((len(values),), float(not gradient.is_sparse))
            if gradient.is_sparse:
                reached.index_fill_(0, gradient.coalesce().indices()[0], 1)
            for block in placement.blocks:
                outgoing[block.rank] += [_part(values, block), reached[within(block.rows, 0)]]
        kept = outgoing[self._peers.rank]
        outgoing[self._peers.rank] = []
        sizes = [size for own in placement.own for size in (len(own.rows) * len(own.columns), len(own.rows))]
        incoming = [sizes if sends else [] for sends in senders]
        incoming[self._peers.rank] = []
        wait = self._peers.all_to_all("closing a window", outgoing, incoming, torch.float32)

        def result() -> ShardGradients:
            arrived = wait()
            arrived[self._peers.rank] = kept
            by_sender = [pieces for pieces in arrived if pieces]
            by_shard = {}
            for number, own in enumerate(placement.own):
                values = torch.zeros(len(own.rows), len(own.columns), device=self._device)
                reached = torch.zeros(len(own.rows), device=self._device)
                for pieces in by_sender:
                    values += pieces[2 * number].reshape(values.shape)
                    reached += pieces[2 * number + 1]
                by_shard[own.rows.start, own.columns.start] = BagGradients(values, reached.clamp_(max=1))
            return by_shard

        return result

    def _add_gradients_of(
        self, factors: dict[Total, float], by_table: dict[ShardedTable, ShardGradients]
    ) -> None:
        """Differentiate formulas on this rank's shards, given the gradient of each one's sum."""
        values = []
        upstream = []
        inputs = []
        places = []  # Each input has its table's gradients, and its corner among those.
        for total, factor in factors.items():
            numbers = tables_in(total.expression)
            trained = {n: by_table[self._tables[n]] for n in tables_in(total.expression, differentiated=True)}
            for place, own in enumerate(self._tables[numbers[0]].rows.placement.own):
                shards = {
                    n: (total.before_a_write.get(n) or self.own_shards(n))[place].detach() for n in numbers
                }
                for number, by_shard in trained.items():
                    inputs.append(shards[number].requires_grad_())
                    places.append((by_shard, (own.rows.start, own.columns.start)))
                with torch.enable_grad():
                    values.append(evaluate(total.expression, shards.__getitem__))
                upstream.append(values[-1].new_full((), factor).expand(values[-1].shape))
        if not values:
            return
        gradients = torch.autograd.grad(values, inputs, upstream, materialize_grads=True)
        for (by_shard, corner), gradient in zip(places, gradients, strict=True):
            gradient = gradient.float().contiguous()
            if corner in by_shard:
                gradient = gradient + by_shard[corner].values
            by_shard[corner] = BagGradients(gradient)


def _part(full: Tensor, block: Block) -> Tensor:
    return full[within(block.rows, 0), within(block.columns, 0)]
