"""Gathers all of a model's embedding tables in one object, ModelTables.

The pipeline's training loop (engine/) uses it to look rows up and to send their gradients back. A *window* is
the batches of one optimizer step; docs/design.md defines the other terms.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm.peers import Peers, Pending
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables import torchrec_private
from trainpipe.tables.adapters.survey import sharded_adapter, survey
from trainpipe.tables.adapters.torchrec.rates import RateFollower
from trainpipe.tables.adapters.wrappers import has_compiled_parts
from trainpipe.tables.assign import borrow_rule, place_dense_state
from trainpipe.tables.direct.use import DirectUse
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.distinct import Found, Repeats
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.lookup import Lookup, Wiring
from trainpipe.tables.exchange.outbox import Outbox
from trainpipe.tables.exchange.serving import Server
from trainpipe.tables.explain import Counts, explain
from trainpipe.tables.fused.gradient import SparseGradient
from trainpipe.tables.gradients import TableGradients
from trainpipe.tables.optim.declarations import groups_of, move_state, parts
from trainpipe.tables.optim.kinds import NEEDS_WHOLE_ROWS, kind_of, needs_whole_rows
from trainpipe.tables.other_loops import watch_backward
from trainpipe.tables.packing import pack
from trainpipe.tables.state_sharing import StateOwner, carry_state, share_state
from trainpipe.tables.table import ShardedTable, needs_a_table_optimizer
from trainpipe.tables.watching import GradientMarkers, WatchedParameters

# This has, for each table module, the `id` of the window that trained it last.
_claims: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def _on_every_rank(action: Callable[[], None], peers: Peers) -> None:
    """Run the action, and if it raises NotImplementedError or ValueError on any rank, raise that on all.

    Some errors occur only on the rank that owns a table, and the other ranks must not go on without it.
    """
    refusal = None
    try:
        action()
    except (NotImplementedError, ValueError) as error:
        refusal = error
    for any_refusal in (refusal, *peers.gather(refusal)):
        if any_refusal is not None:
            raise any_refusal


class ModelTables:
    """Finds a model's tables and manages their lookups and updates. All ranks must construct it together.

    `all` lists the tables that the pipeline *serves*: it does their lookups in place of their modules'
    forward. `keys` also has the others, which train like dense layers, and maps each table to its key in the
    unsharded model's state dict. `earlier` is the ModelTables that this one replaces, if there is one.
    """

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
        self._survey = found = survey(model, peers.size, serve_unsharded, options.window)
        self._optimizer = optimizer
        self._peers = peers
        self._prefetch = options.prefetch
        self.all = found.tables
        self.keys = found.keys
        self._bound_parameters = {table: table.parameter for table in self.keys}
        # A table goes by its name, or by its key where two modules use one name.
        times = Counter(table.name for table in self.keys)
        self.by_name = {t.name if times[t.name] == 1 else key: t.parameter for t, key in self.keys.items()}
        if earlier is None:
            bound_before = set()
        else:
            bound_before = set(earlier._bound_parameters.values())
        _on_every_rank(lambda: self._take_over(model, bound_before), peers)

        self._layout = Layout(found.collections, peers, streams)
        wire_dtype = options.wire_dtype or torch.float32
        self._wiring = Wiring(self._layout, peers, streams, wire_dtype, stale=bool(options.staleness))
        self.repeats = Repeats(self._layout, peers.rank, streams, self._wiring.wire_dtype)
        self._empty = Outbox([], peers.rank)
        self.exchanged = self._layout.exchanged  # It is true if any lookup may leave its rank.
        # `sizes` gives each rank two numbers for each fused table: those of the bags and of the ids.
        self.sizes_a_rank = 2 * self._layout.most_fused
        # This passes changes of the learning rate on to the tables that torchrec's optimizer leaves out.
        self.follower = RateFollower(found.collections, optimizer, options.schedulers, peers)
        self.watched = WatchedParameters(self.all)
        self.markers = GradientMarkers(self.all)
        self.direct = DirectUse(self.all, self.markers, peers, streams.device)
        self.server = Server(found.collections, self._layout, self.direct, streams, options)
        if options.compile or has_compiled_parts(model):
            self.server.never_record()
        for collection in found.collections:
            collection.on_backward = self.markers.on_backward
        self._gradients = TableGradients(found.collections, self._layout.fused, self.direct.reads, peers)
        self._table_modules = [module for collection in found.collections for module in collection.modules]
        self._caches = [cache for fused in self._layout.fused for cache in fused.caches]
        self.cached = any(peers.gather(bool(self._caches)))  # It is true if any rank has a cache.
        self._fused_maps = [fused for fused in self._layout.fused if fused.is_mapped]
        self._mapped = [table for table in self.all if table.rows.is_mapped]
        if options.staleness and (self.cached or self._mapped):
            raise NotImplementedError("staleness does not work with mapped or cached tables")
        for table in self.all:
            if table.replicated and table.rule is not None and table.parameter not in bound_before:
                peers.broadcast(table.parameter.detach())

    def _take_over(self, model: nn.Module, bound_before: set[Tensor]) -> None:
        """Choose how each table is updated, and allocate the optimizer state that this needs."""
        for table in self.keys:
            table.replicated = table.is_whole and self._peers.size > 1
            borrow_rule(table, self._optimizer)
            self._require_a_fitting_optimizer(table)
            place_dense_state(table, self._optimizer)
            watch_backward(table)
        for parameter in model.parameters():
            move_state(parameter)
        for collection in self._survey.collections:
            # Weights that torchrec has allocated must not move. Only its replicated tables still need
            # optimizer state.
            must_stay = set(self._bound_parameters.values()) if collection.sharded else bound_before
            pack(collection.tables, must_stay)
            if collection.sharded:
                sharded_adapter().take_over(collection)
        for table in (table for collection in self._survey.unserved for table in collection.tables):
            table.adopt_state()
            table.load_state(table.state)
        for module in self._survey.processors:
            sharded_adapter().take_over_processors(module)

        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        tables = {table.parameter: table for table in self.keys}
        names.update({table.parameter: key for table, key in self.keys.items()})
        owners = (StateOwner.of(name, parameter, tables.get(parameter)) for parameter, name in names.items())
        self.state_owners = [owner for owner in owners if owner is not None]
        self.share_state()
        self._let_fused_optimizers_save_the_rest()

    def _require_a_fitting_optimizer(self, table: ShardedTable) -> None:
        """Raise if the table needs a dense gradient, and the pipeline's optimizer cannot train it by one."""
        if table.rate is not None or table.is_whole or self._optimizer is None:
            return
        groups = groups_of(self._optimizer)
        if table.former_parameter in groups:
            raise ValueError(
                f'the optimizer holds the parameter that table "{table.name}" had before shard(), which had '
                "to replace it; build the optimizer after shard()"
            )
        if table.finds_slots_on_host and table.parameter.requires_grad:
            raise NotImplementedError(needs_a_table_optimizer(table.name))
        if table.parameter not in groups:
            return
        has_whole_rows = table.rows.placement.has_whole_rows
        if needs_whole_rows(kind_of(type(groups[table.parameter][0]))) and not has_whole_rows:
            raise NotImplementedError(f'table "{table.name}": {NEEDS_WHOLE_ROWS}')
        if self._peers.size > 1 and any(map(torchrec_private.clips_by_norm, parts(self._optimizer))):
            raise NotImplementedError(
                "GradientClippingOptimizer would clip each rank by its own shard of table "
                f'"{table.name}"; use clip_norm, which takes the norm over all ranks'
            )

    def _let_fused_optimizers_save_the_rest(self) -> None:
        """Add the state that torchrec leaves out to `fused_optimizer`, which torchrec scripts save."""
        groups = groups_of(self._optimizer)
        sharded = [each for each in self._survey.collections if each.owner is not None]
        for model in dict.fromkeys(each.owner for each in sharded):
            own = {table.parameter for each in sharded if each.owner is model for table in each.tables}
            left_out = [each for each in self.state_owners if each.parameter in own - groups.keys()]
            carry_state(model.fused_optimizer, left_out)

    def share_state(self, even_if_empty: bool = False) -> None:
        """Have the pipeline's optimizer save the state of each parameter that has its own optimizer."""
        share_state(self._optimizer, self.state_owners, even_if_empty)

    def follow_parameters(self) -> None:
        """Point the tables back at their original parameters, after the user swapped those out and back."""
        for table, parameter in self._bound_parameters.items():
            table.follow(parameter)

    def trained_by_default(self) -> list[ShardedTable]:
        """Return the tables in a user's DistributedModelParallel for which nobody chose an optimizer."""
        sharded = [each for each in self._survey.collections if each.sharded]
        return [t for each in sharded for t in each.tables if sharded_adapter().trains_by_default(each, t)]

    def claim(self, window: object) -> None:
        """Record that this window trains the tables now, so that `require_claim` notices another pipeline."""
        for module in self._table_modules:
            _claims[module] = id(window)

    def require_claim(self, window: object) -> None:
        """Raise if another pipeline has trained the tables since this window claimed them."""
        if any(_claims[module] != id(window) for module in self._table_modules):
            raise NotImplementedError(
                "another pipeline has trained these tables inside this one's open window; call flush() "
                "before training with another pipeline"
            )

    def outbox(
        self, calls: Sequence[ModuleCall], ahead: Found | None = None, may_wait: bool = True
    ) -> Outbox:
        """Return the Outbox of these calls: their ids, grouped by the rank and fused table they go to.

        `Repeats.drop`, which removes duplicate ids, explains `ahead` and `may_wait`.
        """
        if calls:
            outbox = Outbox(calls, self._peers.rank)
        else:
            outbox = self._empty
        self.repeats.drop(outbox, ahead, may_wait)
        return outbox

    def sizes(self, outbox: Outbox) -> list[list[int]]:
        """Return how many bags and ids the outbox has for each rank, which that rank must know first."""
        return outbox.sizes(self._layout, self._peers.size)

    def lookup(self, outbox: Outbox, incoming: Sequence[Sequence[int]], training: bool) -> Lookup:
        """Create the Lookup of an outbox's rows. `incoming` has each rank's `sizes` for this one."""
        return Lookup(self._wiring, outbox, incoming, training)

    def loads(self) -> int:
        """Return how often weights have been loaded into the tables."""
        return sum([table.loads for table in self.all])

    def flush(self) -> None:
        """Write cached rows back to their tables, so that a checkpoint can read or overwrite them there."""
        for fused in self._layout.fused:
            fused.store.flush()

    def keep_window_open(self) -> None:
        """Record which tables have trained so far in this window, so that they step even if frozen later."""
        for table in self.all:
            table.trained_earlier = table.trains

    def end_window(self, stepped: bool) -> None:
        """Forget the window's state. If it has stepped, keep its new ids and evict old ones."""
        self.markers.has_gradient = False
        self.direct.reads.end_window()
        with contextlib.ExitStack() as stack:
            for fused in self._fused_maps:
                stack.enter_context(fused.store.changing_rows())
            for fused in self._layout.fused:
                fused.end_window(stepped)
            if stepped and self._mapped:
                self._evict()
        for table in self.all:
            table.trained_earlier = False
        if stepped:
            self._gradients.count_step()

    def _evict(self) -> None:
        """Evict ids from the tables with ids="map". A table's owners decide together whether it is full."""
        from trainpipe.tables.store.mapped import evict  # This import is late because it loads NumPy.

        on_one_rank: list[Any] = []
        on_several_ranks: list[Any] = []
        for table in self._mapped:
            if len(table.rows.placement.blocks) > 1:
                on_several_ranks.append(table.rows)
            else:
                on_one_rank.append(table.rows)
        evict(on_one_rank, gather=lambda own: [own])
        if on_several_ranks:
            evict(on_several_ranks, self._peers.gather)

    def take_cache_counts(self) -> tuple[int, int]:
        """Return the numbers of ids looked up in caches and of rows fetched, since the last call."""
        counts = [cache.take_counts() for cache in self._caches]
        return sum(asked for asked, _ in counts), sum(fetched for _, fetched in counts)

    def explain(self) -> str:
        counts = Counts(self.server.counts, self.direct.counts)
        return explain(self._survey, counts, self._prefetch, self._layout.fused, self._peers.size)

    def send_gradients(self, lookups: Sequence[Lookup], boost: float) -> Pending[list[SparseGradient]]:
        """Start sending a window's gradients to the rows' owners, as `TableGradients.send` describes.

        They are multiplied by `boost` in transit, so that they do not underflow when sent as float16.
        """
        if self.all:
            return self._gradients.send(lookups, boost)
        return list  # This is a Pending whose result is empty.
