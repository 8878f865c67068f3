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

GradientVersion = tuple[Tensor, Tensor, int]  # This is a parameter, its gradient, and that one's `_version`.
_MOST_NAMES = 8  # A warning lists this many parameters.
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
        optimized = groups_of(optimizer)  # This maps each parameter to its optimizer and its group's number.

        # Find the parameters whose gradients are summed over the ranks here. `tables.all` are the tables
        # whose lookups the pipeline does. One with a `rule`, a sparse optimizer, is summed by tables/.
        unreplicated: set[Any] = {t.parameter for t in tables.all if not t.replicated or t.rule is not None}
        # An optimizer may hold parameters from outside the model, such as those of a loss.
        shared: list[Any] = [p for p in dict.fromkeys([*self._names, *optimized]) if p not in unreplicated]
        self._fsdp_divisors = step.sharded_parameters()
        _refuse_other_sharding(step.model, self._fsdp_divisors)
        groups = step.replica_groups(shared)
        _refuse_max_norm(step.model, groups)
        sparse = _with_sparse_gradients(step.model)
        # The sums of the `late` ones cannot start during the backward. In a backward that has collectives of
        # its own, none can, as they would disturb the order of those.
        if step.backward_needs_peers:
            late = set(shared)
        else:
            late = sparse | {table.parameter for table in tables.all}
        # `declared` gives the optimizers that apply_optimizer_in_backward has attached to a parameter.
        may_sum_early = {p for p in shared if type(p) is nn.Parameter and p not in late and not declared(p)}
        self.replicas = Replicas(groups, sparse, may_sum_early, peers, streams)

        # These tables or shards are on this rank alone, and train by an ordinary optimizer.
        dense_tables = [table for table in tables.all if table.rule is None and not table.replicated]
        # torchrec's parameter for a table is empty on a rank that has no shard of it.
        owned: list[Any] = [t.parameter for t in dense_tables if t.rows.placement.own or not t.is_external]
        self._stepped = self.replicas.parameters + owned
        self._in_norm = [p for p in self.replicas.in_norm if not _is_a_further_copy(p)] + owned
        self._to_clear = list({*self._stepped, *unreplicated})
        self._with_own_optimizer = [parameter for parameter in self._stepped if declared(parameter)]
        # These tables got an optimizer from `trainpipe.shard`, but their modules run their own forward.
        run_as_dense = (table for table in tables.keys if table not in tables.all)
        self._self_stepping = {t.parameter: t for t in run_as_dense if t.optimizer is not None}
        self._sharded = {table.parameter for table in dense_tables if isinstance(table.parameter, Weight)}
        holders = dict.fromkeys(optimized[each][0] for each in self._sharded if each in optimized)
        # An optimizer may step a table's shards in place of the table, which is faster (see on_shards.py).
        # One inside a wrapper, as torchrec has them, may not, since the wrapper may look at the gradients.
        if isinstance(optimizer, OptimizerList):
            outermost = optimizer.given
        else:
            outermost = [optimizer]
        self._on_shards = [each for each in holders if works_on_shards(each) and each in outermost]
        self._first_step = True
        # This hides gradients from the hooks of apply_optimizer_in_backward, which would step every batch.
        self.deferred = DeferredGradients(self._to_clear)

        trained = {*optimized, *self._with_own_optimizer, *self._self_stepping}
        self.untrained = [p for p in self._stepped if p.requires_grad and p not in trained]
        # The optimizer holds these tables, but never sees their gradients, as another one steps them.
        self._stepped_elsewhere = [t for t in tables.all if t.rate is not None and t.parameter in optimized]

    def warn_of_untrained(self) -> None:
        if self.untrained and self._optimizer is not None:
            names = [self._names[parameter] for parameter in self.untrained]
            named = ", ".join(names[:_MOST_NAMES])
            if len(names) > _MOST_NAMES:
                named += " and more"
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
        for parameter in self._to_clear:
            parameter.grad = None

    def undo_fsdp_averaging(self) -> None:
        """Undo FSDP2's averaging over the ranks, because each loss is already scaled by its share."""
        for parameter, divisor in self._fsdp_divisors.items():
            if parameter.grad is not None:
                local_tensors(parameter.grad)[0].mul_(divisor)

    def gradient_versions(self) -> list[GradientVersion]:
        """Return a record of the current gradients, for `gradients_changed`.

        torchrec's parameters are left out, because each read of their `.grad` makes a new view.
        """
        leaves = (parameter for parameter in self._stepped if parameter.is_leaf)
        return [(p, gradient, gradient._version) for p in leaves if (gradient := p.grad) is not None]

    @staticmethod
    def gradients_changed(versions: list[GradientVersion]) -> bool:
        return any(
            p.grad is not gradient or gradient._version != version for p, gradient, version in versions
        )

    def gradients(self) -> list[Tensor]:
        """Return this rank's dense gradients as ordinary tensors, with one for each shard."""
        gradients = [parameter.grad for parameter in self._stepped if parameter.grad is not None]
        return [tensor for gradient in gradients for tensor in local_tensors(gradient)]

    def gradients_for_norm(self) -> dict[Tensor, Tensor]:
        """Return the gradients that this rank adds to the norm. Over all ranks, each is counted once."""
        gradients = {p: gradient for p in self._in_norm if (gradient := p.grad) is not None}
        return {parameter: _values(gradient) for parameter, gradient in gradients.items()}

    def step(self) -> None:
        """Step every parameter. One that has an optimizer of its own is stepped by that alone."""
        for parameter, table in self._self_stepping.items():
            if parameter.grad is not None:
                table.step_on_gradient()
        for parameter in self._with_own_optimizer:
            if parameter.grad is None:
                continue
            if (rate := self._rates.get(parameter)) is not None:
                declared(parameter)[0].param_groups[0]["lr"] = lr = rate()
                rate.settle(lr)  # Otherwise the write above would look like the user's new rate.
            for optimizer in declared(parameter):
                optimizer.step()
            parameter.grad = None  # The pipeline's optimizer may have this parameter too.
        if self._optimizer is not None:
            with self._around_the_step() if self._stepped_elsewhere or self._on_shards else nullcontext():
                self._optimizer.step()
            if self._first_step:
                self._first_step = False
                # From now on, the optimizer's state_dict has the state of the tables' own optimizers too.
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
            versions = self.gradient_versions()
        else:
            versions = []

        def last_hook(*_: Any) -> None:
            if self.gradients_changed(versions):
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
