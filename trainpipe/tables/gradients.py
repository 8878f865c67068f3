"""Routes the gradients of a window, the batches of one optimizer step, to the table rows they belong to.

The result is a sparse gradient for each fused table (see fused/), which engine/update.py clips and applies.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from trainpipe.comm.flat import concat
from trainpipe.comm.peers import Peers, Pending
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.direct.reads import ShardGradients, WholeReads
from trainpipe.tables.exchange.lookup import Lookup, Returned
from trainpipe.tables.fused.gradient import SparseGradient, one_bag_per_id, reached_ids
from trainpipe.tables.fused.table import FusedTable
from trainpipe.tables.kernels.base import BagGradients, concat_bags
from trainpipe.tables.operators import refuse_reading
from trainpipe.tables.table import ShardedTable


class TableGradients:
    """Collects the tables' gradients from the lookups, and from `.grad` if the model read a table itself."""

    def __init__(
        self, collections: Sequence[Collection], fused: Sequence[FusedTable], reads: WholeReads, peers: Peers
    ) -> None:
        self._fused = fused
        self._reads = reads
        self._peers = peers
        tables = [table for each in collections for table in each.tables]
        by_torchrec = [table for each in collections if each.sharded for table in each.tables]
        self._torchrecs_replicas = [table for table in by_torchrec if table.is_whole]
        self._unreadable = [table for table in tables if table.is_external or table.finds_slots_on_host]
        self._sharded_dense = [table for table in tables if table.rule is None and not table.is_whole]
        self._counting_steps = [table for table in tables if table.counts_steps]
        self._used: set[ShardedTable] = set()  # A backward of this window has reached these tables.

    def send(self, lookups: Sequence[Lookup], boost: float) -> Pending[list[SparseGradient]]:
        """Start sending the gradients to their owners. The result has those for sparse updates.

        Other tables get `.grad`: replicated ones on return, ready to be summed like any dense gradient, and
        the rest once the result has been waited for. The gradients travel multiplied by `boost`, so that they
        do not underflow as float16.
        """
        self._refuse_direct_reads()
        self._used = {table for lookup in lookups for call in lookup.calls for table in call.used_tables()}
        pending = [lookup.send_gradients(boost) for lookup in lookups]
        of_full_reads = self._reads.send_gradients()
        self._separate_gradients()
        own = [each for lookup in lookups for each in lookup.own_gradients(replicated=True)]
        replicas = self._by_fused_table(own + self._read_directly(replicated=True))
        summed = self._sum_over_ranks(replicas)
        direct = self._read_directly(replicated=False)
        used_elsewhere = self._tell_what_was_used()

        def result() -> list[SparseGradient]:
            returned = [each for wait in pending for each in wait()]
            self._used |= used_elsewhere()
            returned += self._of_shards(of_full_reads())
            sparse = self._by_fused_table(returned + direct + summed())
            for table in self._sharded_dense:  # Momentum moves a shard even if none of the ids were its own.
                has_parameter = table.rows.placement.own or not table.is_external
                if table in self._used and has_parameter and table.parameter.grad is None:
                    table.add_to_grad({})
            return list(sparse.values())

        return result

    def count_step(self) -> None:
        """Count a step for each table that had a gradient, as torch does."""
        for table in self._counting_steps:
            if table in self._used:
                table.steps += 1

    def _tell_what_was_used(self) -> Pending[set[ShardedTable]]:
        """Start an exchange that finds which tables any rank's backward has reached.

        It covers only the tables that count their steps, and the sharded ones that take a dense gradient.
        """
        tables = self._sharded_dense + self._counting_steps
        if not (tables and self._peers.others):
            return set  # This is a Pending whose result is empty.
        used: list[float] = [table in self._used for table in tables]
        wait = self._peers.tell("telling which tables were used", [used] * self._peers.size)
        return lambda: {p for flags in wait() for p, flag in zip(tables, flags, strict=True) if flag}

    def _refuse_direct_reads(self) -> None:
        """Raise if a table that cannot be read directly has a `.grad`.

        A custom autograd function can give a gradient to a table that the forward was not seen to read.
        """
        gradients = {table: g for table in self._unreadable if (g := table.parameter.grad) is not None}
        if gradients:
            # The tables of one kernel share a gradient buffer, so look for the one that is not all zeros.
            refuse_reading(max(gradients, key=lambda table: bool(gradients[table].any())).rows)

    def _separate_gradients(self) -> None:
        """Give each of torchrec's replicated tables its own `.grad`, so that each can be cleared alone."""
        gradients = {p: g for p in self._torchrecs_replicas if (g := p.parameter.grad) is not None}
        for table in gradients:
            table.parameter.grad = None
        for table, gradient in gradients.items():
            if table.trains:
                table.parameter.grad = gradient

    def _by_fused_table(self, returned: Iterable[Returned]) -> dict[int, SparseGradient]:
        """Join the gradients that several lookups returned into one SparseGradient for each fused table.

        A table without a row optimizer gets its gradient in `.grad` instead.
        """
        by_fused = defaultdict(list)
        for each in returned:
            by_fused[each.fused].append(each)
        sparse = {}
        for index, parts in by_fused.items():
            fused = self._fused[index]
            if fused.optimizer is None:
                wanted = not self._used.isdisjoint(table for table, _ in fused.members)
            else:  # Another rank may have used it. The kernel skips the rows that no rank used.
                wanted = fused.trains
            if not wanted:
                continue
            # A table with ids="map" gives rows to the ids that the backward has reached.
            for part in parts if fused.is_mapped else ():
                assert part.asked is not None
                reached = reached_ids(part.asked, part.gradients)
                fused.id_map.saw(part.asked.ids if reached is None else part.asked.ids[reached > 0])
            located = concat_bags([part.located for part in parts])
            sorted_ahead = None
            if len(parts) == 1:
                sorted_ahead = parts[0].runs
            if sorted_ahead is None:
                runs = fused.prepare(located)
            else:
                runs = sorted_ahead.take()
            gradient = SparseGradient(fused, located, runs, [g for part in parts for g in part.gradients])
            if fused.optimizer is None:
                gradient.add_to_grad(self._used)
            else:
                sparse[index] = gradient
        return sparse

    def _sum_over_ranks(self, own: dict[int, SparseGradient]) -> Pending[list[Returned]]:
        """Start summing the gradients of replicas that have a row optimizer, with the rows they touched."""
        replicas = {n: f for n, f in enumerate(self._fused) if f.replicated and f.optimizer and f.trains}
        if not replicas:
            return list  # This is a Pending whose result is empty.
        pieces = []
        for index, fused in replicas.items():
            if index in own:
                pieces += [each.view(-1) for each in own[index].dense_and_touched()]
            else:
                weight = fused.store.slots.weight
                pieces += [
                    weight.new_zeros(size, dtype=torch.float32) for size in (weight.numel(), len(weight))
                ]
        wait = self._peers.sum("summing replicated tables' gradients", torch.cat(pieces))
        sizes = [len(piece) for piece in pieces]

        def result() -> list[Returned]:
            sums = wait().split_with_sizes(sizes)
            returned = []
            for index, values, touched in zip(replicas, sums[::2], sums[1::2], strict=True):
                rows = torch.arange(len(touched), device=touched.device)
                gradients = [BagGradients(values.view(len(rows), -1), touched.clamp(max=1))]
                returned.append(Returned(index, one_bag_per_id(rows, replicas[index]), gradients))
            return returned

        return result

    def _of_shards(self, gradients: dict[ShardedTable, ShardGradients]) -> list[Returned]:
        """Take the gradients of the sharded tables that the model has read in full, or summed over."""
        if not gradients:
            return []
        self._used.update(gradients)
        for table, by_shard in gradients.items():
            if table.finds_slots_on_host:
                refuse_reading(table.rows)
            if table.rule is None:
                table.add_to_grad({at: each.values.to(table.config.dtype) for at, each in by_shard.items()})
        returned = []
        for index, fused in enumerate(self._fused):
            rows = []
            pieces = []
            for (table, shard), start in zip(fused.members, fused.starts, strict=True):
                if table in gradients and table.rule is not None:
                    rows.append(torch.arange(start, start + len(shard.weight), device=shard.weight.device))
                    pieces.append(gradients[table][shard.row, shard.column])
            if rows:
                returned.append(Returned(index, one_bag_per_id(concat(rows), fused), pieces))
        return returned

    def _read_directly(self, replicated: bool) -> list[Returned]:
        """Take the gradients of unsharded tables that the model read as a matrix or through their module."""
        returned = []
        for index, fused in enumerate(self._fused):
            if fused.optimizer is None or fused.replicated != replicated or fused.on_host:
                continue
            rows = []
            gradients = []
            for (table, _), start in zip(fused.members, fused.starts, strict=True):
                if (gradient := table.parameter.grad) is None or not table.is_whole:
                    continue
                if gradient.is_sparse:
                    gradient = gradient.float().coalesce()
                    rows.append(gradient.indices()[0] + start)
                    gradients.append(BagGradients(gradient.values()))
                else:
                    rows.append(torch.arange(start, start + len(gradient), device=gradient.device))
                    gradients.append(BagGradients(gradient.float()))
                table.parameter.grad = None
                self._used.add(table)
            if rows:
                returned.append(Returned(index, one_bag_per_id(concat(rows), fused), gradients))
        return returned
