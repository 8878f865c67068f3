"""Answering the model's calls of its table modules, with the autograd graph cut at the answer.

Nothing is traced. A module's likely inputs are found in the batch by feature name and looked up ahead.
If the model passes one of those very objects, unmodified, it gets the prepared vectors. Anything else is
looked up on the spot, which is slower and just as exact.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from batches import tree
from batches.jagged import is_keyed
from trainpipe.errors import BatchError
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.discover.local import holder
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.features import select
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.patching import Patches
from trainpipe.tables.spec import Collection


class Candidate:
    """A jagged tensor of the batch that a module may be called with, bucketized on the loader thread."""

    def __init__(self, router: Router, on_host: Any, on_device: Any, streams: Streams) -> None:
        self.router, self.features = router, on_device
        self.request: Handoff[Request] | None = None
        self.fault: BatchError | None = None  # not raised yet: the model may be about to hash these ids
        try:
            self.request = streams.upload(router.bucketize(on_host, per_id=not router.collection.pooled))
        except BatchError as fault:
            self.fault = fault
        self._held = _tensors(on_device)  # so that no other object can take their ids
        self._stamp = _stamp(on_device)

    def new_call(self) -> ModuleCall | None:
        """Each lookup has a call of its own, or a batch that is looked up again would count twice."""
        return None if self.request is None else ModuleCall(self.router, self.request)

    def unchanged(self) -> bool:
        return _stamp(self.features) == self._stamp


PreparedCalls = Mapping[Candidate, ModuleCall | None]  # of one batch


def _tensors(jagged: Any) -> list[Tensor]:
    return [t for t in (jagged.values(), jagged.weights_or_none(), jagged.lengths()) if t is not None]


def _stamp(jagged: Any) -> object:
    return [(id(tensor), tensor._version) for tensor in _tensors(jagged)], tuple(jagged.keys())


def _learns_weights(router: Router, jagged: Any) -> bool:
    if not (router.collection.weighted and is_keyed(jagged)):
        return False
    weights = jagged.weights_or_none()
    return weights is not None and weights.requires_grad


class _Cut(torch.autograd.Function):
    """Backward ends here: the gradient is kept for the window's one table update."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: ModuleCall) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)  # an output that was not used must not look like one of zeros
        return tuple(call.output())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        if any(gradient is not None for gradient in gradients):
            with torch.no_grad():
                ctx.call.add_gradients(gradients)
        return None, None


class Server:
    """Finds the candidates in each batch, and stands in for the table modules while that batch runs."""

    def __init__(self, routers: Sequence[Router], streams: Streams, compiled: bool) -> None:
        self._routers, self._streams = routers, streams
        self._needs = [set(router.features) for router in routers]
        self._anchor = torch.zeros((), requires_grad=True)  # makes autograd visit _Cut
        # For each module: how many calls were not prepared, by reason. None counts those that were.
        self.counts: dict[Router, Counter[str | None]] = {router: Counter() for router in routers}
        # Of the batch that is running:
        self._prepared: PreparedCalls = {}
        self._unprepared: list[tuple[Request, ModuleCall]] = []
        self._look_up: Callable[[ModuleCall], None] | None = None

        serve = torch.compiler.disable(self._serve) if compiled else self._serve
        patches = []
        for router in routers:
            patches.append((router.collection.module, "forward", functools.partial(serve, router)))
            if router.collection.sharded:
                patches.append((router.collection.module, "input_dist", functools.partial(_refuse, router)))
        self._patches = Patches(patches)
        self._guards = [router.collection.guard for router in routers if router.collection.guard is not None][
            :1
        ]
        # For each module: its tables' own dicts of parameters, and what they are to hold.
        self._weights = {router: _parameter_dicts(router.collection) for router in routers}

    def candidates(self, on_host: Any, on_device: Any) -> list[Candidate]:
        """Of a batch, given as it was read and as the model will see it."""
        if not self._routers:
            return []
        seen = [leaf for leaf in tree.leaves(on_device) if is_keyed(leaf)]
        read = seen if self._streams.on_host else [leaf for leaf in tree.leaves(on_host) if is_keyed(leaf)]
        if [jagged.keys() for jagged in seen] != [jagged.keys() for jagged in read]:
            return []  # the batch's own `to` rebuilt it
        return [
            Candidate(router, original, jagged, self._streams)
            for router, needs in zip(self._routers, self._needs, strict=True)
            for original, jagged in zip(read, seen, strict=True)
            if needs.issubset(jagged.keys()) and not _learns_weights(router, jagged)
        ]

    def serving(self, prepared: PreparedCalls, look_up: Callable[[ModuleCall], None]) -> Server:
        """For a `with` block around one batch. `look_up` gets the vectors of an unprepared call."""
        self._prepared, self._look_up = prepared, look_up
        return self

    def __enter__(self) -> None:
        self._patches.__enter__()
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in self._guards:
            guard.__exit__(None, None, None)
        self._patches.__exit__()
        # The loader thread holds this object, and must not keep the pipeline alive through `look_up`.
        self._prepared, self._unprepared, self._look_up = {}, [], None

    def _serve(self, router: Router, features: Any) -> Any:
        swapped = any([held.get("weight") is not weight for held, weight in self._weights[router]])
        if swapped or torch._C._are_functorch_transforms_active():
            return self._leave_to_the_module(router, features)
        per_id = not router.collection.pooled or _learns_weights(router, features)
        call, reason = self._find(router, features)
        self.counts[router][reason] += 1
        if call is None:
            call = self._look_up_now(router, router.bucketize(features, per_id))
        if torch.is_grad_enabled() and any(p.parameter.requires_grad for p in router.collection.tables):
            vectors = _Cut.apply(self._anchor, call)
        else:
            vectors = call.output()
        if not router.collection.pooled:
            return _sequences(router, features, vectors)
        return router.collection.wrap(_pool_here(router, features, vectors) if per_id else vectors[0])

    def _leave_to_the_module(self, router: Router, features: Any) -> Any:
        """Its own forward takes whatever weights it has just now. Their gradient comes through `.grad`."""
        module = router.collection.module
        if router.collection.sharded:
            raise NotImplementedError(
                f"{router.collection.path} is sharded, and takes neither torch.func nor other weights"
            )
        self.counts[router]["it is called under torch.func, or with other weights"] += 1
        return type(module).forward(module, features)

    def _find(self, router: Router, features: Any) -> tuple[ModuleCall | None, str | None]:
        """The prepared call, or the reason why there is none."""
        if _learns_weights(router, features):
            return None, "the weights of its ids are learned"
        candidates = [each for each in self._prepared if each.router is router]
        for candidate in candidates:
            if candidate.features is features:
                if not candidate.unchanged():
                    return None, "the model edits its input in place"
                if candidate.fault is not None:
                    raise candidate.fault
                return self._prepared[candidate], None
        if candidates:
            return None, "the model builds its input instead of passing the batch's own"
        return None, "no jagged tensor in the batch has all its features"

    def _look_up_now(self, router: Router, request: Request) -> ModuleCall:
        """A forward that is recomputed during backward asks again, when the other ranks no longer listen."""
        for earlier, call in self._unprepared:
            if call.router is router and earlier.same_as(request):
                return call
        assert self._look_up is not None
        call = ModuleCall(router, self._streams.upload(request))
        self._look_up(call)
        self._unprepared.append((request, call))
        return call


def _parameter_dicts(collection: Collection) -> list[tuple[dict[str, Any], Tensor]]:
    tables = getattr(collection.module, holder(collection.module))
    return [(tables[placed.table.name]._parameters, placed.parameter) for placed in collection.tables]


def _sequences(router: Router, jagged: Any, vectors: Sequence[Tensor]) -> Any:
    names, keys = [output.feature for output in router.outputs], jagged.keys()
    by_key = jagged.lengths().reshape(len(keys), jagged.stride()).unbind()
    lengths = [by_key[keys.index(name)] for name in names]
    return router.collection.wrap(vectors, lengths, lambda: [jagged[name].values() for name in names])


def _pool_here(router: Router, jagged: Any, vectors: Sequence[Tensor]) -> Tensor:
    """Weights that are learned need their gradient, so these bags are summed where autograd can see it."""
    features = select(jagged, [output.feature for output in router.outputs], weighted=True)
    assert features.weights is not None
    pooled = []
    by_output = features.weights.split(list(map(len, vectors)))
    for rows, lengths, weights in zip(vectors, features.lengths, by_output, strict=True):
        bag = torch.repeat_interleave(lengths).to(rows.device)
        weighted = rows * weights.to(rows.device)[:, None]
        pooled.append(rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, bag, weighted))
    return torch.cat(pooled, dim=1)


def _refuse(router: Router, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"the model calls {router.collection.path}.input_dist() itself, so its tables would update in "
        "backward(); call the module instead"
    )
