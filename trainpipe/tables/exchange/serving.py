"""Answers the model's calls of its table modules, with the autograd graph cut at the answer.

Nothing is traced. A module's likely inputs are found in the batch by feature name and looked up ahead.
If the model passes one of those very objects, unmodified, it gets the prepared vectors. Anything else is
looked up on the spot, which is slower and just as exact.

Answering a module's calls in this way is called *serving* it. The *engine* is the training loop of the
pipeline, in engine/.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from batches.containers import tree
from batches.containers.jagged import is_keyed
from trainpipe.errors import BatchError
from trainpipe.options import Options
from trainpipe.streams import Handoff, Streams
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.direct.use import DirectUse, OtherRanks
from trainpipe.tables.exchange.calls import ModuleCall
from trainpipe.tables.exchange.features import select
from trainpipe.tables.exchange.guesses import Guesses
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.plain import PlainServer
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.patching import Patches
from trainpipe.tables.table import ShardedTable
from trainpipe.tables.uncompiled import uncompiled

_WRITTEN = "the forward writes to the table"
_NOT_RECORDING = nullcontext()


class Engine(OtherRanks, Protocol):
    """The services that the engine gives the batch that is running."""

    def look_up(self, module_call: ModuleCall) -> None:
        """Get the vectors of a call that was not prepared."""


class Candidate:
    """A jagged tensor of the batch that a module may be called with, bucketized on the loader thread."""

    def __init__(self, router: Router, features: Any) -> None:
        self.router = router
        self.features = features
        self.request: Handoff[Request] | None = None
        # This is not raised yet, because the model may be about to hash these ids.
        self.fault: BatchError | None = None
        try:
            request = router.bucketize(features, per_id=not router.collection.pooled)
            self.request = router.streams.hand_off(request)
        except BatchError as fault:
            self.fault = fault
        self._tensors = _tensors(features)  # Keeping them alive stops new objects from reusing their `id()`.
        self._stamp = _stamp(features)

    def new_call(self) -> ModuleCall | None:
        """Return a new ModuleCall for this input.

        Each lookup needs its own, or a batch that is looked up again would count twice.
        """
        if self.request is None:
            return None
        return ModuleCall(self.router, self.request)

    def unchanged(self) -> bool:
        return _stamp(self.features) == self._stamp


# This maps one batch's candidates to their calls.
PreparedCalls = Mapping[Candidate | Guesses, ModuleCall | None]


def _tensors(jagged: Any) -> list[Tensor]:
    return [t for t in (jagged.values(), jagged.weights_or_none(), jagged.lengths()) if t is not None]


def _stamp(jagged: Any) -> object:
    """Return a value that changes if the jagged tensor is edited."""
    return [(id(tensor), tensor._version) for tensor in _tensors(jagged)], tuple(jagged.keys())


def _learns_weights(router: Router, jagged: Any) -> bool:
    """Say whether the ids' weights need a gradient, as those from a feature processor do."""
    if not (router.collection.weighted and is_keyed(jagged)):
        return False
    weights = jagged.weights_or_none()
    return weights is not None and weights.requires_grad


class Server:
    """Finds the candidates in each batch, and stands in for the table modules while that batch runs."""

    def __init__(
        self,
        collections: Sequence[Collection],
        layout: Layout,
        direct: DirectUse,
        streams: Streams,
        options: Options,
    ) -> None:
        routers = []
        self._plain = None
        for number, collection in enumerate(collections):
            make_router = functools.partial(Router, collection, number, layout, options.check_batches)
            if collection.plain:
                self._plain = PlainServer(collection, make_router, streams)
            else:
                routers.append(make_router())
        self._routers = routers
        self._streams = streams
        self._direct = direct
        self._writes = direct.writes
        self._needed_features = [set(router.features) for router in routers]
        # Each module's calls are counted by the reason that they were not prepared. None counts those that
        # were.
        self.counts: dict[nn.Module, Counter[str | None]] = defaultdict(Counter)
        # These belong to the batch that is running.
        self._prepared: PreparedCalls = {}
        self._unprepared: list[tuple[Request, ModuleCall]] = []
        self._engine: Engine | None = None

        patches = []
        for router in routers:
            patches.append((router.collection.module, "forward", functools.partial(self._serve, router)))
            if router.collection.sharded:
                patches.append((router.collection.module, "input_dist", functools.partial(_refuse, router)))
        for table in self._plain.tables if self._plain else ():
            patches.append((table.module, "forward", functools.partial(self._serve_plain, table)))
        self._patches = Patches(patches)
        # Each module has its tables' own dicts of parameters, with the parameters that they should contain.
        self._weights = {router: _parameter_dicts(router.collection) for router in routers}

    def candidates(self, batch: Any) -> list[Candidate | Guesses]:
        """Return the inputs that the table modules may get from this batch, which is on the device."""
        if self._routers:
            keyed = [leaf for leaf in tree.leaves(batch) if is_keyed(leaf)]
        else:
            keyed = []
        found: list[Candidate | Guesses] = [
            Candidate(router, jagged)
            for router, needs in zip(self._routers, self._needed_features, strict=True)
            for jagged in keyed
            if needs.issubset(jagged.keys()) and not _learns_weights(router, jagged)
        ]
        if self._plain:
            return [*found, self._plain.guess(batch)]
        return found

    def serving(self, prepared: PreparedCalls, lookup: object, engine: Engine) -> Server:
        """Return the context for one batch, whose `prepared` calls are a part of that lookup."""
        self._prepared = prepared
        self._engine = engine
        self._direct.begin_batch(engine, lookup)
        for guesses, call in prepared.items():
            if isinstance(guesses, Guesses) and self._plain is not None:
                self._plain.begin(guesses, call)
        return self

    def never_record(self) -> None:
        """Stop recording forwards to learn how the model computes its ids.

        A recorded forward is not compiled, and so would draw other random numbers than the compiled ones.
        """
        if self._plain is not None:
            self._plain.guesser.may_record = False

    def recording(self) -> AbstractContextManager[Any]:
        """Return the context for the batch's forward, which now and then learns how its ids are computed."""
        if self._plain is None:
            recorder = None
        else:
            recorder = self._plain.guesser.recorder
        if recorder is None:
            return _NOT_RECORDING
        return recorder.recording()

    def __enter__(self) -> None:
        self._patches.__enter__()

    def __exit__(self, *error: object) -> None:
        self._patches.__exit__()
        if self._plain is not None:
            self._plain.end()
        self._direct.end_batch()
        # The loader thread holds this object, and must not keep the pipeline alive through the engine.
        self._prepared = {}
        self._unprepared = []
        self._engine = None

    @uncompiled
    def _serve(self, router: Router, features: Any) -> Any:
        swapped = any([own.get("weight") is not weight for own, weight in self._weights[router]])
        tables = router.collection.tables
        if (
            swapped
            or _under_torch_func()
            or (self._writes.suspects and any(map(self._writes.was_moved, tables)))
        ):
            return self._leave_to_the_module(router.collection, features)
        per_id = not router.collection.pooled or _learns_weights(router, features)
        call = None
        reason = self._outdated(tables)
        if reason is None:
            call, reason = self._find(router, features)
        self.counts[router.collection.module][reason] += 1
        if call is None:
            call = self._look_up_now(router, router.bucketize(features, per_id))
        vectors = call.attached_output()
        if not router.collection.pooled:
            return _sequences(router, features, vectors)
        return router.collection.make_output(_pool_here(router, features, vectors) if per_id else vectors[0])

    @uncompiled
    def _serve_plain(self, table: ShardedTable, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        assert self._plain is not None
        module: Any = table.module
        is_suspect = table in self._writes.suspects
        swapped = module._parameters.get("weight") is not table.parameter
        if swapped or _under_torch_func() or (is_suspect and self._writes.was_moved(table)):
            return self._leave_to_the_module(
                Collection(table.name, module, tables=[table]), input, *args, **kwargs
            )
        if is_suspect:
            outdated = self._outdated([table])
        else:
            outdated = None
        with torch._C.DisableTorchFunction():  # What follows is not the model's work, to watch or to record.
            vectors, reason = self._plain.vectors(table, input, self._look_up_now, outdated)
            if not table.parameter.requires_grad:
                vectors = vectors.detach()
        self.counts[module][reason] += 1
        return module.finish(vectors, input, *args, **kwargs)

    def _outdated(self, tables: Sequence[ShardedTable]) -> str | None:
        """Say why no earlier lookup of these tables may be used, if that is so."""
        if not (self._writes.suspects and any(map(self._writes.was_written, tables))):
            return None
        if not _in_backward():  # A forward that is recomputed there must still find its vectors.
            self._unprepared = [each for each in self._unprepared if set(tables).isdisjoint(each[1].tables)]
        return _WRITTEN

    def _leave_to_the_module(self, collection: Collection, *args: Any, **kwargs: Any) -> Any:
        """Run the module's own forward, on whatever weights it has now. Their gradient goes to `.grad`."""
        module = collection.module
        if collection.sharded or not all(table.is_whole for table in collection.tables):
            raise NotImplementedError(
                f"{collection.path} is sharded, mapped or cached, and takes neither torch.func nor "
                "other weights"
            )
        self.counts[module]["it is called under torch.func, or with other weights"] += 1
        return type(module).forward(module, *args, **kwargs)

    def _find(self, router: Router, features: Any) -> tuple[ModuleCall | None, str | None]:
        """Return the prepared call for this input, or else the reason why there is none."""
        if _learns_weights(router, features):
            return None, "the weights of its ids are learned"
        candidates = [
            each for each in self._prepared if isinstance(each, Candidate) and each.router is router
        ]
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
        """Look up an input that was not prepared, unless this batch has done so already.

        A forward that is recomputed during backward asks again, when the other ranks no longer listen.
        """
        for earlier, call in self._unprepared:
            if call.router is router and earlier.same_as(request):
                return call
        assert self._engine is not None
        call = ModuleCall(router, self._streams.hand_off(request))
        self._engine.look_up(call)
        self._unprepared.append((request, call))
        return call


_under_torch_func = torch._C._are_functorch_transforms_active


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _parameter_dicts(collection: Collection) -> list[tuple[dict[str, Any], Tensor]]:
    return [(table.module._parameters, table.parameter) for table in collection.tables]


def _sequences(router: Router, jagged: Any, vectors: Sequence[Tensor]) -> Any:
    names = [output.feature for output in router.outputs]
    keys = jagged.keys()
    by_key = jagged.lengths().reshape(len(keys), jagged.stride()).unbind()
    lengths = [by_key[keys.index(name)] for name in names]
    return router.collection.make_output(vectors, lengths, lambda: [jagged[name].values() for name in names])


def _pool_here(router: Router, jagged: Any, vectors: Sequence[Tensor]) -> Tensor:
    """Pool the bags where autograd can see it, because learned id weights need their gradient."""
    names = [output.feature for output in router.outputs]
    features = select(jagged, names, weighted=True, streams=router.streams)
    assert features.weights is not None
    pooled = []
    by_output = features.weights.split(list(map(len, vectors)))
    for rows, lengths, weights in zip(vectors, features.lengths, by_output, strict=True):
        bag = torch.repeat_interleave(lengths, output_size=len(rows))
        weighted = rows * weights[:, None]
        pooled.append(rows.new_zeros(len(lengths), rows.shape[1]).index_add(0, bag, weighted))
    return torch.cat(pooled, dim=1)


def _refuse(router: Router, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"the model calls {router.collection.path}.input_dist() itself, so its tables would update in "
        "backward(); call the module instead"
    )
