"""Answering the model's calls of its table modules, with the autograd graph cut at the answer.

Nothing is traced. A module's likely inputs are found in the batch by feature name and looked up ahead.
If the model passes one of those very objects, unmodified, it gets the prepared answer. Anything else is
looked up on the spot, which is slower and just as exact.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from batches import tree
from batches.jagged import is_keyed
from trainpipe.errors import BatchError
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.exchange.features import select
from trainpipe.tables.exchange.lookup import Call
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.patching import Patches


class Prepared:
    """A jagged tensor of the batch that a module may be called with."""

    def __init__(self, router: Router, host: Any, moved: Any, streams: Streams) -> None:
        self.router, self.features = router, moved
        self.request: Handoff[Request] | None = None
        self.call: Call | None = None
        # Not raised yet: the model may be about to hash these ids into range.
        self.fault: BatchError | None = None
        try:
            self.request = streams.upload(router.route(host, not router.collection.pooled))
        except BatchError as fault:
            self.fault = fault
        self._held, self._stamp = _stamp(moved)

    def renew(self) -> list[Call]:
        """The call for a new lookup. An earlier lookup keeps its own, or a gradient would count twice."""
        self.call = None if self.request is None else Call(self.router, self.request)
        return [] if self.call is None else [self.call]

    def unchanged(self) -> bool:
        return _stamp(self.features)[1] == self._stamp


def _stamp(jagged: Any) -> tuple[list[Tensor], object]:
    """The caller keeps the tensors, so that no other object can take their ids."""
    held = [t for t in (jagged.values(), jagged.weights_or_none(), jagged.lengths()) if t is not None]
    return held, ([(id(tensor), tensor._version) for tensor in held], tuple(jagged.keys()))


def _learns_weights(router: Router, jagged: Any) -> bool:
    weights = jagged.weights_or_none() if router.collection.weighted and is_keyed(jagged) else None
    return weights is not None and weights.requires_grad


class _Cut(torch.autograd.Function):
    """Backward ends here: the gradient is kept for the window's one table update."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: Call) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(call.router.assemble(call.request.value, call.answers))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        call = ctx.call
        if any(gradient is not None for gradient in gradients):
            with torch.no_grad():
                parts, used = call.router.scatter(call.request.value, gradients)
                call.used |= used
                call.gradients = (
                    parts if call.gradients is None else list(map(Tensor.add, parts, call.gradients))
                )
        return None, None


class Server:
    def __init__(self, routers: Sequence[Router], streams: Streams, compiled: bool) -> None:
        self._routers, self._streams = routers, streams
        self._needs = [set(router.features) for router in routers]
        self._anchor = torch.zeros((), requires_grad=True)  # makes autograd visit _Cut
        self._prepared: Sequence[Prepared] = ()
        self._inline: list[tuple[Request, Call]] = []  # this batch's unprepared calls
        self._look_up: Callable[[Call], None] | None = None
        # For each module: how many calls were not prepared, by reason. None counts those that were.
        self.calls: dict[Router, Counter[str | None]] = {router: Counter() for router in routers}
        serve = torch.compiler.disable(self._serve) if compiled else self._serve
        forwards = [(r.collection.module, "forward", functools.partial(serve, r)) for r in routers]
        sharded = [router for router in routers if router.collection.sharded]
        refusals = [(r.collection.module, "input_dist", functools.partial(_refuse, r)) for r in sharded]
        self._patches = Patches(forwards + refusals)

    def prepare(self, host: Any, moved: Any) -> list[Prepared]:
        """Route the ids of a batch, given as it was read and as the model will see it."""
        if not self._routers:
            return []
        seen = [leaf for leaf in tree.leaves(moved) if is_keyed(leaf)]
        read = seen if self._streams.on_host else [leaf for leaf in tree.leaves(host) if is_keyed(leaf)]
        if [jagged.keys() for jagged in seen] != [jagged.keys() for jagged in read]:
            return []  # the batch's own `to` rebuilt it
        return [
            Prepared(router, source, jagged, self._streams)
            for router, needs in zip(self._routers, self._needs, strict=True)
            for source, jagged in zip(read, seen, strict=True)
            if needs.issubset(jagged.keys()) and not _learns_weights(router, jagged)
        ]

    def serving(self, prepared: Sequence[Prepared], look_up: Callable[[Call], None] | None) -> Patches:
        self._prepared, self._look_up, self._inline = prepared, look_up, []
        return self._patches

    def _serve(self, router: Router, features: Any) -> Any:
        per_id = not router.collection.pooled or _learns_weights(router, features)
        call, reason = self._find(router, features)
        self.calls[router][reason] += 1
        call = call or self._unprepared(router, router.route(features, per_id))
        if torch.is_grad_enabled() and any(p.parameter.requires_grad for p in router.collection.tables):
            vectors = _Cut.apply(self._anchor, call)
        else:
            vectors = router.assemble(call.request.value, call.answers)
        if not per_id:
            return router.collection.wrap(vectors[0])
        return _per_id_output(router, features, vectors)

    def _unprepared(self, router: Router, request: Request) -> Call:
        """A forward that is recomputed during backward asks again, when the other ranks no longer listen."""
        for earlier, call in self._inline:
            if call.router is router and earlier.same_as(request):
                return call
        assert self._look_up is not None
        self._look_up(call := Call(router, self._streams.upload(request)))
        self._inline.append((request, call))
        return call

    def _find(self, router: Router, features: Any) -> tuple[Call | None, str | None]:
        candidates = [each for each in self._prepared if each.router is router]
        if _learns_weights(router, features):
            return None, "the weights of its ids are learned"
        for prepared in candidates:
            if prepared.features is features:
                if not prepared.unchanged():
                    return None, "the model edits its input in place"
                if prepared.fault is not None:
                    raise prepared.fault
                return prepared.call, None
        if candidates:
            return None, "the model builds its input instead of passing the batch's own"
        return None, "no jagged tensor in the batch has all its features"


def _per_id_output(router: Router, jagged: Any, vectors: Sequence[Tensor]) -> Any:
    names, counts, device = (
        [out.feature for out in router.outputs],
        list(map(len, vectors)),
        vectors[0].device,
    )
    if not router.collection.pooled:
        keys = jagged.keys()
        rows = jagged.lengths().reshape(len(keys), jagged.stride()).unbind()
        lengths = [rows[keys.index(name)] for name in names]
        return router.collection.wrap(vectors, lengths, lambda: [jagged[name].values() for name in names])
    # Learned weights: pool here, where autograd can see them.
    features = select(jagged, names, weighted=True)
    assert features.weights is not None
    pooled = []
    for rows, lengths, weights in zip(vectors, features.lengths, features.weights.split(counts), strict=True):
        bag = torch.repeat_interleave(lengths).to(device)
        pooled.append(
            rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, bag, rows * weights.to(device)[:, None])
        )
    return router.collection.wrap(torch.cat(pooled, dim=1))


def _refuse(router: Router, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"the model calls {router.collection.path}.input_dist() itself, so its tables would update in "
        "backward(); call the module instead"
    )
