"""All tables of a model, as the engine sees them: make lookups, and bring their gradients home."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm.peers import Peers, Pending
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.discover.packing import pack
from trainpipe.tables.discover.survey import (
    local_weights,
    pass_declarations_on,
    rate_of,
    refuse_optimizers_of_shards,
    settle_declarations,
    survey,
    take_over,
    take_over_processors,
)
from trainpipe.tables.exchange.calls import ModuleCall, Outbox
from trainpipe.tables.exchange.distinct import Found, Repeats
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.lookup import Lookup, Wiring
from trainpipe.tables.exchange.serving import Server
from trainpipe.tables.explain import explain
from trainpipe.tables.following import RateFollower
from trainpipe.tables.fused import SparseGradient
from trainpipe.tables.gradients import TableGradients
from trainpipe.tables.optim.declarations import declared, move_state
from trainpipe.tables.optim.rates import Rate
from trainpipe.tables.optim.shared_state import share_state
from trainpipe.tables.spec import DenseTable, PlacedTable, count_loads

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
        # The parameters that the earlier binding had too.
        known = {*earlier._weights.values(), *earlier.by_name.values()} if earlier else set()
        self._take_over(optimizer, earlier, known)
        self._layout = Layout(found.collections, peers, streams)
        self._wiring = Wiring(self._layout, peers, streams, options.wire_dtype or torch.float32)
        self.repeats = Repeats(self._layout, peers.rank, streams, self._wiring.wire_dtype)
        self._empty = Outbox([], peers.rank)
        self.exchanged = self._layout.exchanged
        self.sizes_a_rank = 2 * self._layout.most_fused  # the length of a row of `sizes`
        self.server = Server(found.collections, self._layout, streams, options)
        self.follower = RateFollower(found.collections, optimizer, options.schedulers, peers)
        self._gradients = TableGradients(found.collections, self._layout.fused, peers)
        self._table_modules = [module for collection in found.collections for module in collection.modules]
        self._caches = [cache for fused in self._layout.fused for cache in fused.caches]
        self.cached = any(peers.gather(bool(self._caches)))  # on any rank
        self._mapped = [placed for placed in self.all if placed.table.ids == "map"]
        if options.staleness and (self.cached or self._mapped):
            raise NotImplementedError("staleness does not work with mapped or cached tables")
        for placed in self.all:
            if placed.replicated and placed.sparse is not None and placed.parameter not in known:
                peers.broadcast(placed.parameter.detach())

    def _take_over(self, optimizer: Any, earlier: ModelTables | None, known: set[Tensor]) -> None:
        share_state(optimizer)  # before the unsharded tables take their state
        for collection in self._found.collections:
            take_over(collection)
            if collection.sharded:  # torchrec has laid out all but the state of its replicas
                replicas = [placed for placed in collection.tables if placed.replicated]
                pack(replicas, {placed.parameter for placed in replicas})
            else:
                pack(collection.tables, known)
        take_over_processors(self._found)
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
        for module in self._table_modules:
            _claims[module] = id(window)

    def require_claim(self, window: object) -> None:
        if any(_claims[module] != id(window) for module in self._table_modules):
            raise NotImplementedError(
                "another pipeline has trained these tables inside this one's open window; call flush() "
                "before training with another pipeline"
            )

    def outbox(
        self, calls: Sequence[ModuleCall], ahead: Found | None = None, may_wait: bool = True
    ) -> Outbox:
        """See Repeats.drop."""
        outbox = Outbox(calls, self._peers.rank) if calls else self._empty
        self.repeats.drop(outbox, ahead, may_wait)
        return outbox

    def sizes(self, outbox: Outbox) -> list[list[int]]:
        """What to announce to each rank before a lookup of this outbox."""
        return outbox.sizes(self._layout, self._peers.size)

    def lookup(self, outbox: Outbox, incoming: Sequence[Sequence[int]], training: bool) -> Lookup:
        """`incoming` is what each rank announced to this one."""
        return Lookup(self._wiring, outbox, incoming, training)

    def loads(self) -> int:
        """How often weights have been loaded into a table module."""
        return sum([count_loads(module) for module in self._table_modules])

    def flush(self) -> None:
        """Make the model's own tensors current, before a checkpoint reads or writes them."""
        for fused in self._layout.fused:
            fused.store.flush()

    def keep_window_open(self) -> None:
        """After a batch that does not close its window. The user may freeze tables before the next."""
        for placed in self.all:
            placed.trained_earlier = placed.trains

    def end_window(self, stepped: bool) -> None:
        for placed in self.all:
            placed.trained_earlier = False
        for fused in self._layout.fused:
            fused.end_window(stepped)
        if stepped:
            self._gradients.count_step()
        if stepped and self._mapped:
            self._evict()

    def _evict(self) -> None:
        """A table that is spread over several ranks is full only as a whole, so they decide together."""
        from trainpipe.tables.store.mapped import evict  # which imports NumPy

        spread = {
            placed: placed.holding is not None and len(placed.holding.blocks) > 1 for placed in self._mapped
        }
        evict([placed.keyed for placed in self._mapped if not spread[placed]], lambda own: [own])
        if any(spread.values()):
            evict([placed.keyed for placed in self._mapped if spread[placed]], self._peers.gather)

    def take_cache_counts(self) -> tuple[int, int]:
        """The ids looked up in caches since this was last asked, and the rows that those fetched."""
        counts = [cache.take_counts() for cache in self._caches]
        return sum(asked for asked, _ in counts), sum(fetched for _, fetched in counts)

    def explain(self) -> str:
        return explain(self._found, self.server.counts, self._prefetch, self._layout.fused)

    def send_gradients(self, lookups: Sequence[Lookup], boost: float) -> Pending[list[SparseGradient]]:
        """See TableGradients.send."""
        return self._gradients.send(lookups, boost) if self.all else list
