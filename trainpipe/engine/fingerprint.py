"""Detects that the user has changed the model or the optimizer, cheaply enough to run at every call.

When it finds a change, the training loop rebuilds what it has derived from them (see binding.py).
"""

from __future__ import annotations

from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from trainpipe.tables.adapters.collection import hook_dicts
from trainpipe.tables.adapters.survey import table_leaves
from trainpipe.tables.adapters.wrappers import is_sharded, walk
from trainpipe.tables.model_tables import ModelTables
from trainpipe.tables.optim.declarations import declared, groups_of
from trainpipe.tables.optim.in_backward import has_gradient_hooks
from trainpipe.tables.weight import Weight

_OPTIONS = attrgetter("sparse", "scale_grad_by_freq", "padding_idx", "max_norm")
_GRADIENT_HOOKS = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_STEP_HOOKS = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_STATE = attrgetter("state")


class Fingerprint:
    """A snapshot of the facts about a model and its optimizer that the training loop relies on.

    These are the parameters, the optimizers that train them, and the tables' memory, hooks and options. Other
    changes, such as a hook on a dense layer, are ignored.

    Walking the model would be too slow for every call. So this keeps the model's own dicts, and looks into
    them; it walks again only when a submodule has come or gone.
    """

    def __init__(self, model: nn.Module, optimizer: Any, tables: ModelTables) -> None:
        self._model = model
        # A table that runs its own forward takes whatever memory it has, as any dense layer does.
        self._run_as_dense = {table.parameter for table in tables.keys.keys() - set(tables.all)}
        groups = groups_of(optimizer)  # This maps each parameter to its optimizer and its group's number.
        self._table_optimizers = list(
            {groups[each.parameter][0] for each in tables.state_owners if each.parameter in groups}
        )
        # For these parameter groups, trainpipe's sparse update runs in place of the user's optimizer. That is
        # right only as long as the groups' settings stay the same.
        self._replaced_groups = list(
            {groups[table.parameter] for table in tables.all if table.lender is not None}
        )
        # The optimizer of a sharded table may load the state of the whole table, which must then be sharded.
        self._table_optimizers += {
            groups[t.parameter][0] for t in tables.all if t.parameter in groups and not t.is_whole
        }
        self._walk_model(optimizer)
        # Keeping these objects alive stops new ones from reusing their `id()`.
        self._objects = self._objects_now(optimizer)
        self._facts = self._facts_now(self._objects)

    def matches(self, optimizer: Any) -> bool:
        """Return whether the model and this optimizer still match the snapshot."""
        if (
            list(map(id, _values(self._child_dicts))) != self._child_ids
            or self._hook_summary() != self._last_hook_summary
        ):
            self._walk_model(optimizer)
        return self._facts_now(self._objects_now(optimizer)) == self._facts

    def _walk_model(self, optimizer: Any) -> None:
        """Find the dicts, tables and weights that the cheap check of each call looks at."""
        modules = list(self._model.modules())
        self._child_dicts = [module._modules for module in modules]
        self._children = list(_values(self._child_dicts))
        self._child_ids = list(map(id, self._children))
        self._parameter_dicts = [module._parameters for module in modules]

        collections = [each.module for each in walk(self._model) if table_leaves(each.module)]
        tables = [table for module in collections for table in table_leaves(module)]
        self._collections = [module for module in collections if not is_sharded(module)]
        self._tables = tables
        self._plain_tables = [table for table in tables if isinstance(table, (nn.Embedding, nn.EmbeddingBag))]
        self._weights = [weight for table in tables for weight in table.parameters()]
        # A Weight stands for a table that is not one tensor here, such as a sharded or a cached one.
        self._table_views = [weight for weight in self._weights if isinstance(weight, Weight)]
        self._ordinary_weights = [
            weight
            for weight in self._weights
            if not (isinstance(weight, Weight) or weight in self._run_as_dense)
        ]
        # `declared` gives the optimizers that apply_optimizer_in_backward has attached to a weight.
        self._backward_optimizers = [
            each for weight in self._weights for each in declared(weight) if each.param_groups
        ]
        self._stateful_optimizers = self._backward_optimizers + self._table_optimizers
        self._hook_dicts = [hooks for table in tables for hooks in hook_dicts(table)]
        self._hook_dicts += [hooks for each in self._backward_optimizers for hooks in _STEP_HOOKS(each)]
        self._has_gradient_hooks = list(map(has_gradient_hooks, self._weights))
        self._last_hook_summary = self._hook_summary()

    def _hook_summary(self) -> list[Any]:
        """Return a cheap summary of the weights' gradient hooks and in-backward optimizers.

        A change in it calls for a new walk. That may find nothing, since trainpipe's own hooks count too.
        """
        hooks = chain.from_iterable(map(_GRADIENT_HOOKS, self._weights))
        declarations = [len(getattr(weight, "_in_backward_optimizers", ())) for weight in self._weights]
        return [[list(each) for each in hooks if each], declarations]

    def _objects_now(self, optimizer: Any) -> list[Any]:
        """Return the objects that must not have been replaced by others."""
        objects = [optimizer, *_values(self._parameter_dicts), *self._collections, *self._backward_optimizers]
        objects += [weight.rows.memory for weight in self._table_views]
        objects += map(
            _STATE, self._stateful_optimizers
        )  # torch's load_state_dict replaces an optimizer's `state`.
        for group in () if optimizer is None else optimizer.param_groups:
            objects += group["params"]
        return objects

    def _facts_now(self, objects: list[Any]) -> list[Any]:
        """Return the values that are compared with the snapshot's."""
        return [
            list(map(id, objects)),
            list(map(Tensor.data_ptr, self._ordinary_weights)),
            [_settings(holder.param_groups[number]) for holder, number in self._replaced_groups],
            list(map(bool, self._hook_dicts)),
            list(map(type, self._tables)),  # A parametrization changes a module's type.
            list(map(_OPTIONS, self._plain_tables)),
            ["forward" in vars(module) for module in self._collections],
            self._has_gradient_hooks,
        ]


def _settings(group: dict[str, Any]) -> list[Any]:
    return [value for name, value in group.items() if name not in ("params", "lr")]


def _values(dicts: list[Any]) -> Any:
    return chain.from_iterable([each.values() for each in dicts if each])
