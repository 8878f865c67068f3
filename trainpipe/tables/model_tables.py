"""All tables of a model, as the engine sees them: make lookups, and bring their gradients home."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm.flat import concat
from trainpipe.comm.peers import Peers, Pending
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.discover.survey import (
    local_weights,
    pass_declarations_on,
    rate_of,
    refuse_optimizers_of_shards,
    settle_declarations,
    survey,
    take_over,
)
from trainpipe.tables.exchange.calls import ModuleCall, Outbox
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.lookup import Lookup, Returned, Wiring
from trainpipe.tables.exchange.routing import Router
from trainpipe.tables.exchange.serving import Server
from trainpipe.tables.explain import explain
from trainpipe.tables.following import RateFollower
from trainpipe.tables.fused import SparseGradient
from trainpipe.tables.kernels.base import BagGradients, Bags, concat_bags
from trainpipe.tables.optim.declarations import declared, move_state
from trainpipe.tables.optim.rates import Rate
from trainpipe.tables.optim.shared_state import share_state
from trainpipe.tables.spec import DenseTable, PlacedTable, count_loads
from trainpipe.tables.store.packing import pack

_claims: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class ModelTables:
    """Finds a model's tables and takes them over. Every rank builds it together with the others."""

    def __init__(
        self,
        model: nn.Module,
        serve_unsharded: bool,
        optimizer: Any,
        peers: Peers,
        streams: Streams,
        options: Options,
        earlier: ModelTables | None,
    ) -> None:
        if earlier is not None:
            pass_declarations_on(earlier._weights)
        found = survey(model, peers.size, serve_unsharded)
        refuse_optimizers_of_shards(found, optimizer, peers.size)
        settle_declarations(model)  # the first change to the model: nothing is refused from here on
        self._found, self._peers, self._prefetch = found, peers, options.prefetch
        self.all = found.tables
        for parameter in model.parameters():
            move_state(parameter)
        self._weights: dict[tuple[nn.Module, str], Tensor] = local_weights(model)
        self._take_over(optimizer, earlier)
        self._layout = Layout(found.collections, peers, streams)
        self._wiring = Wiring(self._layout, peers, streams, options.wire_dtype or torch.float32)
        self._empty = Outbox([], peers.rank)
        self.exchanged = self._layout.exchanged
        self.sizes_a_rank = 2 * self._layout.most_fused  # the length of a row of `sizes`
        routers = [Router(c, n, self._layout, options.check_batches) for n, c in enumerate(found.collections)]
        self.server = Server(routers, streams, options.compile)
        self.follower = RateFollower(found.collections, optimizer, options.schedulers, peers)

        by_torchrec = [placed for each in found.collections if each.sharded for placed in each.tables]
        self._replicas = [placed for placed in by_torchrec if placed.replicated]
        self._sharded = [placed for placed in by_torchrec if not placed.replicated]
        self._sharded_dense = [placed for placed in self._sharded if placed.sparse is None]

    def _take_over(self, optimizer: Any, earlier: ModelTables | None) -> None:
        share_state(optimizer)  # before the unsharded tables take their state
        for collection in self._found.collections:
            take_over(collection)
            if not collection.sharded:
                pack(collection.tables, known=set(earlier._weights.values()) if earlier else ())
        share_state(optimizer)  # again, now that the sharded ones have their optimizers

        every: list[PlacedTable | DenseTable] = [*self.all, *self._found.dense_tables]
        named = [(each.table.name, each.name, each.parameter) for each in every]
        times = Counter(table for table, _, _ in named)
        # By the table's name, or by that in the state dict where two modules use one name.
        self.by_name = {table if times[table] == 1 else key: parameter for table, key, parameter in named}
        self.state_dict_keys = [(table, key) for table, key, _ in named]
        self.rates: dict[Tensor, Rate] = {p.parameter: p.rate for p in self.all if p.rate is not None}
        for dense in self._found.dense_tables:
            if dense.lr is not None:
                self.rates[dense.parameter] = rate_of(
                    dense.module, dense.table.name, dense.lr, declared(dense.parameter)
                )
        if earlier is not None:  # which of a table's groups was changed last, only its old rate knows
            for name, parameter in self.by_name.items():
                before = earlier.rates.get(earlier.by_name.get(name, parameter))
                if before is not None and parameter in self.rates:
                    self.rates[parameter].settle(before())

    def claim(self, window: object) -> None:
        """Say that this window is the one that trains the tables now."""
        for collection in self._found.collections:
            _claims[collection.module] = id(window)

    def require_claim(self, window: object) -> None:
        if any(_claims[collection.module] != id(window) for collection in self._found.collections):
            raise NotImplementedError(
                "another pipeline has trained these tables inside this one's open window; call flush() "
                "before training with another pipeline"
            )

    def outbox(self, calls: Sequence[ModuleCall]) -> Outbox:
        return Outbox(calls, self._peers.rank) if calls else self._empty

    def sizes(self, outbox: Outbox) -> list[list[int]]:
        """What to announce to each rank before a lookup of this outbox."""
        return outbox.sizes(self._layout, self._peers.size)

    def lookup(self, outbox: Outbox, incoming: Sequence[Sequence[int]], training: bool) -> Lookup:
        """`incoming` is what each rank announced to this one."""
        return Lookup(self._wiring, outbox, incoming, training)

    def loads(self) -> int:
        """How often weights have been loaded into a table module."""
        return sum([count_loads(collection.module) for collection in self._found.collections])

    def flush(self) -> None:
        """Make the model's own tensors current, before a checkpoint reads or writes them."""
        for fused in self._layout.fused:
            fused.store.flush()

    def end_window(self, stepped: bool) -> None:
        for fused in self._layout.fused:
            if stepped:
                fused.id_map.commit()
            else:
                fused.id_map.undo()

    def explain(self) -> str:
        return explain(self._found, self.server.counts, self._prefetch)

    def send_gradients(self, lookups: Sequence[Lookup], boost: float) -> Pending[list[SparseGradient]]:
        """Bring a window's gradients to their rows.

        Replicated tables have theirs in `.grad` on return, ready to be summed like any dense gradient. Other
        tables of an ordinary optimizer have it once the result has been waited for. That result is for the
        tables that take sparse updates.
        """
        if not self.all:
            return list
        self._refuse_direct_reads()
        used = self._used(lookups)
        pending = [lookup.send_gradients(boost) for lookup in lookups]
        self._separate_gradients()
        self._by_table([each for lookup in lookups for each in lookup.own_gradients(replicated=True)], used)

        def result() -> list[SparseGradient]:
            returned = [each for wait in pending for each in wait()]
            sparse = self._by_table(returned + self._read_directly(), used)
            for placed in self._sharded_dense:  # momentum moves a shard even if none of the ids were its own
                if placed in used and placed.shards and placed.parameter.grad is None:
                    placed.parameter.grad = torch.zeros_like(placed.parameter)
            return sparse

        return result

    def _refuse_direct_reads(self) -> None:
        gradients = {placed: g for placed in self._sharded if (g := placed.parameter.grad) is not None}
        if gradients:
            # The tables of one kernel share a gradient buffer, so look for the one that is not all zeros.
            culprit = max(gradients, key=lambda placed: bool(gradients[placed].any()))
            raise NotImplementedError(
                f'the model reads the weights of table "{culprit.table.name}" directly, but each rank '
                "holds only a shard of them; look the rows up, or make the table data-parallel"
            )

    def _used(self, lookups: Iterable[Lookup]) -> set[PlacedTable]:
        """The tables that this rank's backward reached; and the sharded dense ones that any rank's did."""
        used = {placed for lookup in lookups for call in lookup.calls for placed in call.used_tables()}
        if self._sharded_dense:
            for flags in self._peers.gather([placed in used for placed in self._sharded_dense]):
                used.update(placed for placed, flag in zip(self._sharded_dense, flags, strict=True) if flag)
        return used

    def _separate_gradients(self) -> None:
        """torchrec's replicated tables share one `.grad`, so that clearing one's would clear them all."""
        gradients = {placed: g for placed in self._replicas if (g := placed.parameter.grad) is not None}
        for placed in gradients:
            placed.parameter.grad = None
        for placed, gradient in gradients.items():
            if placed.parameter.requires_grad:
                placed.parameter.grad = gradient

    def _by_table(self, returned: list[Returned], used: set[PlacedTable]) -> list[SparseGradient]:
        """Join what several lookups gave one fused table. One without a row optimizer gets it as `.grad`."""
        by_fused = defaultdict(list)
        for each in returned:
            by_fused[each.fused].append(each)
        sparse = []
        for index, parts in by_fused.items():
            fused = self._layout.fused[index]
            tables = [placed for placed, _ in fused.members]
            if fused.optimizer is None:
                wanted = not used.isdisjoint(tables)
            else:  # another rank may have used it; the kernel skips the rows that none did
                wanted = any(placed.parameter.requires_grad for placed in tables)
            if not wanted:
                continue
            located = concat_bags([part.located for part in parts])
            gradient = SparseGradient(fused, located, [each for part in parts for each in part.gradients])
            if fused.optimizer is None:
                gradient.add_to_grad(used)
            else:
                sparse.append(gradient)
        return sparse

    def _read_directly(self) -> list[Returned]:
        """A local table that the model read as a matrix has a gradient for every row: each is a bag."""
        returned = []
        for index, fused in enumerate(self._layout.fused):
            if fused.optimizer is None:
                continue
            rows, gradients = [], []
            for (placed, _), start in zip(fused.members, fused.starts, strict=True):
                if (gradient := placed.parameter.grad) is not None:
                    rows.append(torch.arange(start, start + len(gradient), device=gradient.device))
                    gradients.append(BagGradients(gradient.to_dense()))
                    placed.parameter.grad = None
            if rows:
                slots = fused.store.fetch(concat(rows))
                ones = torch.ones_like(slots)
                located = Bags(slots, ones, ones.float() if fused.weighted else None)
                returned.append(Returned(index, located, gradients))
        return returned
