"""Finds the parameters that take dense gradients, and steps each of them by its optimizer.

engine/update.py uses it at each optimizer step, beside the sparse updates of the tables.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from trainpipe.comm.flat import concat
from trainpipe.comm.peers import Peers
from trainpipe.dense.on_shards import stepping_shards, works_on_shards
from trainpipe.dense.optimizer_list import OptimizerList
from trainpipe.dense.replicas import ReplicaGroup, Replicas
from trainpipe.dense.step import DenseStep
from trainpipe.streams import Streams
from trainpipe.tables.dtensors import is_dtensor
from trainpipe.tables.model_tables import ModelTables
from trainpipe.tables.optim.declarations import declared, groups_of, parts
from trainpipe.tables.optim.in_backward import DeferredGradients
from trainpipe.tables.weight import Weight, local_tensors

Mark = tuple[Tensor, Tensor, int]  # A mark is a parameter, its gradient, and that gradient's version.
_USERS_FRAME = 4  # This stack level points a warning at the line that builds the pipeline.


class DenseParameters:
    """The dense layers' parameters, and those of the tables that take no sparse update."""

    def __init__(
        self, step: DenseStep[Any], optimizer: Any, tables: ModelTables, peers: Peers, streams: Streams
    ) -> None:
        _refuse_closures(optimizer)
        self._optimizer = optimizer
        self._tables = tables
        self._rates = {table.parameter: table.rate for table in tables.keys if table.rate is not None}
        self._names: dict[Any, str] = {parameter: name for name, parameter in step.model.named_parameters()}
        optimized = groups_of(optimizer)
        # A replica with a row optimizer is summed with the tables.
        unreplicated: set[Any] = {p.parameter for p in tables.all if not p.replicated or p.rule is not None}
        # An optimizer may hold parameters from outside the model, such as those of a loss.
        shared: list[Any] = [p for p in dict.fromkeys([*self._names, *optimized]) if p not in unreplicated]
        self._divisors = step.sharded_parameters()
        _refuse_other_sharding(step.model, self._divisors)
        groups = step.replica_groups(shared)
        _refuse_max_norm(step.model, groups)
        sparse = _with_sparse_gradients(step.model)
        # A step that needs the other ranks has an order of its own in its backward.
        if step.backward_needs_peers:
            late = set(shared)
        else:
            late = sparse | {p.parameter for p in tables.all}
        ordinary = {p for p in shared if type(p) is nn.Parameter and p not in late and not declared(p)}
        self.replicas = Replicas(groups, sparse, ordinary, peers, streams)
        # These tables or shards are on this rank alone, and train by an ordinary optimizer.
        dense_tables = [table for table in tables.all if table.rule is None and not table.replicated]
        owned: list[Any] = [t.parameter for t in dense_tables if t.rows.placement.own or not t.is_external]
        self._stepped = self.replicas.parameters + owned
        self._counted = [p for p in self.replicas.counted if not _is_a_further_copy(p)] + owned
        self._everything = list({*self._stepped, *unreplicated})
        self._declared = [parameter for parameter in self._stepped if declared(parameter)]
        # These tables have a table optimizer, but their modules run their own forward.
        unserved = (table for table in tables.keys if table not in tables.all)
        self._unserved = {table.parameter: table for table in unserved if table.optimizer is not None}
        self._sharded = {table.parameter for table in dense_tables if isinstance(table.parameter, Weight)}
        holders = dict.fromkeys(optimized[each][0] for each in self._sharded if each in optimized)
        # A wrapper around an optimizer, as torchrec has them, may look at the gradients too.
        if isinstance(optimizer, OptimizerList):
            outermost = optimizer.given
        else:
            outermost = [optimizer]
        self._on_shards = [each for each in holders if works_on_shards(each) and each in outermost]
        self._first_step = True
        self.deferred = DeferredGradients(self._everything)

        trained = {*optimized, *self._declared, *self._unserved}
        self.untrained = [p for p in self._stepped if p.requires_grad and p not in trained]
        # The optimizer holds these, but never sees their gradients.
        self._stepped_elsewhere = [p for p in tables.all if p.rate is not None and p.parameter in optimized]

    def warn_of_untrained(self) -> None:
        if self.untrained and self._optimizer is not None:
            names = [self._names[parameter] for parameter in self.untrained]
            named = ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")
            warnings.warn(
                f"no optimizer trains {named}; "
                "give them to the optimizer, or freeze them with requires_grad_(False)",
                stacklevel=_USERS_FRAME,
            )
        if names := [
            table.name for table in self._tables.trained_by_default() if table in self._stepped_elsewhere
        ]:
            warnings.warn(
                f"the tables {names} train by the default, SGD at 0.01, and not by the optimizer that holds "
                "them; declare theirs with apply_optimizer_in_backward, or use trainpipe.shard",
                stacklevel=_USERS_FRAME,
            )

    def clear_gradients(self) -> None:
        self.deferred.gradients.clear()
        for parameter in self._everything:
            parameter.grad = None

    def undo_averaging(self) -> None:
        """Undo FSDP2's averaging over the ranks, because each loss is already scaled by its share."""
        for parameter, divisor in self._divisors.items():
            if parameter.grad is not None:
                local_tensors(parameter.grad)[0].mul_(divisor)

    def gradient_marks(self) -> list[Mark]:
        """Return a record of the current gradients, for `gradients_changed`.

        torchrec's parameters are left out, because each read of their `.grad` makes a new view.
        """
        leaves = (parameter for parameter in self._stepped if parameter.is_leaf)
        return [(p, gradient, gradient._version) for p in leaves if (gradient := p.grad) is not None]

    @staticmethod
    def gradients_changed(marks: list[Mark]) -> bool:
        return any(p.grad is not gradient or gradient._version != version for p, gradient, version in marks)

    def gradients(self) -> list[Tensor]:
        found = [parameter.grad for parameter in self._stepped if parameter.grad is not None]
        return [tensor for gradient in found for tensor in local_tensors(gradient)]

    def counted_gradients(self) -> dict[Tensor, Tensor]:
        """Return the gradients that this rank adds to the norm. Over all ranks, each is counted once."""
        found = {p: gradient for p in self._counted if (gradient := p.grad) is not None}
        return {parameter: _values(gradient) for parameter, gradient in found.items()}

    def step(self) -> None:
        """Step every parameter. One that has an optimizer of its own is stepped by that alone."""
        for parameter, table in self._unserved.items():
            if parameter.grad is not None:
                table.step_on_gradient()
        for parameter in self._declared:
            if parameter.grad is None:
                continue
            if (rate := self._rates.get(parameter)) is not None:
                declared(parameter)[0].param_groups[0]["lr"] = lr = rate()
                rate.settle(lr)  # Otherwise the write above would look like the user's change.
            for optimizer in declared(parameter):
                optimizer.step()
            parameter.grad = None  # The pipeline's optimizer may have this parameter too.
        if self._optimizer is not None:
            with self._around_the_step() if self._stepped_elsewhere or self._on_shards else nullcontext():
                self._optimizer.step()
            if self._first_step:
                self._first_step = False
                self._tables.share_state(even_if_empty=True)

    @contextmanager
    def _around_the_step(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._stepped_elsewhere:
                stack.enter_context(self._checking_hooks())
            for optimizer in self._on_shards:
                stack.enter_context(stepping_shards(optimizer, self._sharded))
            yield

    @contextmanager
    def _checking_hooks(self) -> Iterator[None]:
        """Raise if a step pre-hook changes the gradients, since it would miss those of the tables."""
        hooked = [part for part in parts(self._optimizer) if getattr(part, "_optimizer_step_pre_hooks", None)]
        if hooked:
            marks = self.gradient_marks()
        else:
            marks = []

        def last_hook(*_: Any) -> None:
            if self.gradients_changed(marks):
                raise NotImplementedError(
                    "a step pre-hook of the optimizer changes the gradients, but cannot reach that of table "
                    f'"{self._stepped_elsewhere[0].name}"; use clip_norm, or take it out of the optimizer'
                )

        with ExitStack() as stack:
            for part in hooked:
                stack.enter_context(part.register_step_pre_hook(last_hook))
            yield


def _values(gradient: Tensor) -> Tensor:
    """Return the numbers that this rank has of a gradient."""
    if gradient.is_sparse:
        return gradient.coalesce().values()
    if isinstance(gradient, Weight):
        return concat([each.reshape(-1) for each in local_tensors(gradient)] or [gradient.new_zeros(1)])
    return local_tensors(gradient)[0]


def _is_a_further_copy(parameter: Any) -> bool:
    """Return whether this rank's shard is a copy that the norm must not count.

    Under hybrid sharding several ranks have the same shard, and only the first counts it.
    """
    if not is_dtensor(parameter):
        return False
    places = zip(parameter.placements, parameter.device_mesh.get_coordinate(), strict=True)
    return any(placement.is_replicate() and place for placement, place in places)


def _refuse_other_sharding(model: nn.Module, known: Container[Tensor]) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in model.modules()):
        raise NotImplementedError(
            "FullyShardedDataParallel, the first FSDP, is not supported; use fully_shard"
        )
    for name, parameter in model.named_parameters():
        if is_dtensor(parameter) and parameter not in known:
            raise NotImplementedError(
                f"{name} is a DTensor, as in a tensor-parallel layer, which needs the same batch on several "
                "ranks, and here each has its own; use fully_shard instead, before a TrainPipelineSparseDist "
                "is built"
            )


def _with_sparse_gradients(model: nn.Module) -> set[Any]:
    return {m.weight for m in model.modules() if getattr(m, "sparse", None) is True and hasattr(m, "weight")}


def _refuse_closures(optimizer: Any) -> None:
    for part in parts(optimizer):
        arguments = inspect.signature(part.step).parameters.values()
        if any(each.name == "closure" and each.default is each.empty for each in arguments):
            raise NotImplementedError(
                f"{type(part).__name__} needs a closure, to run the model again at each step; the pipeline "
                "runs each batch once"
            )


def _refuse_max_norm(model: nn.Module, groups: list[ReplicaGroup]) -> None:
    replicated = {parameter for group in groups if len(group.ranks) > 1 for parameter in group.parameters}
    for path, module in model.named_modules():
        renormalises = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
        if renormalises and not replicated.isdisjoint(module.parameters()):
            raise NotImplementedError(
                f"{path} has max_norm, which changes the rows that a rank looks up on that rank alone, so "
                "the ranks would drift apart; renormalise the whole table after each step instead"
            )
