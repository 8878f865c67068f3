"""All tables of a model, as the pipeline sees them: prepare, look up, update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from trainpipe.comm.peers import Peers, Pending, join
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.discover.survey import Survey
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.lookup import Call, Gradients, Lookup, Wiring
from trainpipe.tables.exchange.routing import Router
from trainpipe.tables.exchange.serving import Server
from trainpipe.tables.fused import Bank
from trainpipe.tables.kernels import Bags, Gradient, join_bags
from trainpipe.tables.optim.following import Following
from trainpipe.tables.spec import Placed


class Tables:
    def __init__(
        self, found: Survey, optimizer: object, peers: Peers, streams: Streams, options: Options
    ) -> None:
        self.found, self.all = found, found.tables
        self.layout = Layout(found.collections, peers, streams)
        self._routers = [
            Router(c, n, self.layout, options.check_batches) for n, c in enumerate(found.collections)
        ]
        self.server = Server(self._routers, streams, options.compile)
        self._wiring = Wiring(self.layout, peers, streams, options.wire_dtype or torch.float32)
        self._sharded = [p for c in found.collections if c.sharded for p in c.tables if not p.replicated]
        self._owned = [p for p in self._sharded if p.sparse is None]  # by an ordinary optimizer
        self._replicas = [p for c in found.collections if c.sharded for p in c.tables if p.replicated]
        self.following = Following(found, optimizer, options.schedulers, peers)
        self._nothing = Lookup(self._wiring, [])
        self._prefetch = options.prefetch

    def lookup(self, calls: Sequence[Call]) -> Lookup:
        return Lookup(self._wiring, calls) if self.all else self._nothing

    def refresh(self) -> None:
        for collection in self.found.collections:
            collection.refresh()

    def _used(self, lookups: Iterable[Lookup]) -> set[Placed]:
        """The tables for which this rank holds a gradient; for those in `_owned`, any rank."""
        if read := [placed for placed in self._sharded if placed.parameter.grad is not None]:
            # The tables of one kernel share a gradient buffer.
            culprit = max(read, key=lambda placed: bool(placed.parameter.grad.any()))  # type: ignore[union-attr]
            raise NotImplementedError(
                f'the model reads the weights of table "{culprit.table.name}" directly, but each rank '
                "holds only a shard of them; look the rows up, or make the table data-parallel"
            )
        used = {placed for lookup in lookups for call in lookup.calls for placed in call.used}
        if self._owned:
            reports = self._wiring.peers.gather([placed in used for placed in self._owned])
            used.update(placed for placed, *flags in zip(self._owned, *reports, strict=True) if any(flags))
        return used

    def send_gradients(self, lookups: Sequence[Lookup], boost: float) -> Pending[list[tuple[Bank, Gradient]]]:
        """Bring the gradients to their rows.

        Replicated tables have theirs in `.grad` on return, and other tables of an ordinary optimizer once
        the result has been waited for. That result is for the tables that take sparse updates.
        """
        if not self.all:
            return list
        self.refresh()
        used = self._used(lookups)
        pending = [lookup.send_gradients(boost) for lookup in lookups]
        self._separate_gradients()
        self._sum([lookup.replicated_gradients() for lookup in lookups], used)

        def result() -> list[tuple[Bank, Gradient]]:
            sparse = self._sum([*(wait() for wait in pending), self._read_directly()], used)
            for placed in self._owned:  # momentum moves a shard even if none of the ids were its own
                if placed in used and placed.shards and placed.parameter.grad is None:
                    placed.parameter.grad = torch.zeros_like(placed.parameter)
            return sparse

        return result

    def _separate_gradients(self) -> None:
        """torchrec's replicated tables share one `.grad`, so that clearing one's would clear them all."""
        read = [(p, p.parameter.grad) for p in self._replicas if p.parameter.grad is not None]
        for placed, _ in read:
            placed.parameter.grad = None
        for placed, gradient in read:
            placed.parameter.grad = gradient if placed.parameter.requires_grad else None

    def _sum(self, sources: list[Gradients], used: set[Placed]) -> list[tuple[Bank, Gradient]]:
        by_bank = defaultdict(list)
        for source in sources:
            for index, gradients in source.items():
                by_bank[index].append(gradients)
        sparse = []
        for index, parts in by_bank.items():
            bank = self.layout.banks[index]
            # Zeros, as for a frozen or unused table, change nothing in a sparse update.
            if any(
                placed.parameter.requires_grad if bank.sparse else placed in used
                for placed, _ in bank.members
            ):
                whole = Gradient(
                    join_bags([part.bags for part in parts]), [g for part in parts for g in part.pieces]
                )
                if bank.sparse is None:
                    bank.deposit(whole, used)
                else:
                    sparse.append((bank, whole))
        return sparse

    def _read_directly(self) -> Gradients:
        """A local table that the model read as a matrix has a gradient for every row: each is a bag."""
        found: Gradients = {}
        for index, bank in enumerate(self.layout.banks):
            read = [
                (p, at)
                for (p, _), at in zip(bank.members, bank.starts, strict=True)
                if bank.sparse and p.parameter.grad is not None
            ]
            if read:
                ids = join([torch.arange(at, at + p.table.rows, device=bank.weight.device) for p, at in read])
                ones = torch.ones_like(ids)
                gradients: list[Tensor] = [p.parameter.grad.to_dense() for p, _ in read]  # type: ignore[union-attr]
                found[index] = Gradient(Bags(ids, ones, ones.float() if bank.weighted else None), gradients)
                for placed, _ in read:
                    placed.parameter.grad = None
        return found

    def explain(self) -> str:
        lines = []
        for router in self._routers:
            collection = router.collection
            lines.append(
                f"{collection.path or 'model'} ({type(collection.module).__name__}): {self._verdict(router)}"
            )
            for placed in collection.tables:
                size = f"{placed.table.rows} x {placed.table.dim}"
                lines.append(f"  {placed.table.name}: {size}, {placed.placement}, {_training(placed)}")
        for path, reason in self.found.unserved.items():
            lines.append(f"{path or 'model'}: not overlapped, and trained like a dense layer: {reason}")
        return "\n".join(lines) or "The model has no table modules."

    def _verdict(self, router: Router) -> str:
        calls = self.server.calls[router]
        if slow := [f"{reason} ({n} of {calls.total()} calls)" for reason, n in calls.items() if reason]:
            return f"not overlapped: {'; '.join(slow)}"
        if not self._prefetch:
            return "not overlapped: prefetch is 0"
        if not calls:
            return "not called yet; overlapped if the model passes it the batch's own jagged tensor"
        return f"overlapped ({calls.total()} calls)"


def _training(placed: Placed) -> str:
    if not placed.parameter.requires_grad:
        return "frozen"
    if placed.sparse is not None:
        return f"sparse {placed.sparse.kind}"
    return f"dense gradient for {'its own' if placed.rate else 'the dense'} optimizer"
