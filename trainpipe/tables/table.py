"""ShardedTable, which ties together a table's description, its rows and its optimizer.

Every table is one, even in a single process, where it has one shard.

A table is *whole* if it is an ordinary parameter on this rank's device. A *rule* is an optimizer's sparse
form, which updates only the rows that were looked up. A *mapped* table (`ids="map"`) gives each raw id a row
of its own. A *lazy* table stores only the rows that have been used.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainpipe.comm.flat import concat
from trainpipe.tables.config import Table
from trainpipe.tables.optim.base import RowOptimizer
from trainpipe.tables.optim.declarations import move_declarations
from trainpipe.tables.optim.kinds import TableOptimizer, row_optimizer
from trainpipe.tables.optim.rates import Rate
from trainpipe.tables.store.dense_rows import DenseRows
from trainpipe.tables.store.row_store import Column
from trainpipe.tables.store.rows import WEIGHT, RowBlock, Rows
from trainpipe.tables.weight import Weight, local_tensors, rows_of, saved_rows

_ATTRIBUTE = "sharded_table"


class ShardedTable:
    """A table's description, its rows on this rank, and how it trains.

    It stays with the `module` that has the table's `weight`, and so outlasts any pipeline. `rows` has the
    placement, the id map, the row store and the optimizer's tensors. The `parameter` is one of three things:

    - an ordinary parameter, if the whole table is on this rank's device;
    - a Weight, if the table is sharded, mapped, cached or lazy;
    - torchrec's own, if the user's DistributedModelParallel has sharded it. Then the table `is_external`.
    """

    def __init__(
        self, config: Table, module: nn.Module, parameter: Tensor, external: Rows | None = None
    ) -> None:
        self.config = config
        self.module: Any = module
        self.parameter = parameter
        self.rows: Rows = rows_of(parameter, config.name)[0] if external is None else external
        self.is_external = external is not None
        self.is_plain = False  # The model calls `module` itself: it is an nn.Embedding in no collection.
        self.former_parameter: Tensor | None = None  # This is set if `shard` had to make a new parameter.
        self.loads = 0  # Each load of its weights outdates the lookups that were prepared.

        self.optimizer: TableOptimizer | None = None  # This is the optimizer that `shard` was given.
        self.rule: RowOptimizer | None = None  # Without a rule, the gradient goes to `parameter.grad`.
        self.rate: Rate | None = None  # This is None unless it has an optimizer of its own, or a rule.
        # This is the pipeline's optimizer, if that holds the parameter and the rule steps the table in its
        # place. It "lends" the table its settings and its learning rate, and shows the table's state.
        self.lender: Any = None
        # Optimizers show this very dict as their state for the parameter. It has the "step", and the live
        # views of the state's tensors, which `_shown` has too, to tell them from tensors that were loaded.
        self.state: dict[str, Any] = {}
        self._shown: dict[str, Tensor] = {}

        # The pipeline that is bound to the table sets these.
        self.replicated = False  # Every rank has a copy of the table.
        # The table was not frozen for some earlier batch of the coming optimizer step. So it may have a
        # gradient, and must step even if it has been frozen since.
        self.trained_earlier = False

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def is_whole(self) -> bool:
        """Say whether the parameter is the table, on the device, so that torch alone can train it."""
        return not (self.is_external or isinstance(self.parameter, Weight))

    @property
    def finds_slots_on_host(self) -> bool:
        """Whether the host works out where each row is in device memory, and so has to see the ids."""
        return self.rows.is_lazy or self.rows.cache is not None

    @property
    def trains(self) -> bool:
        """Whether the next optimizer step updates the table. As in torch, freezing keeps its gradient."""
        return self.trained_earlier or self.parameter.requires_grad

    def describe_placement(self, ranks: int) -> str:
        if self.rows.placement.blocks:
            return self.rows.placement.describe()
        if ranks > 1:
            return "replicated on every rank"
        return "local"

    # These methods read and write blocks of rows.

    def read_rows(self, names: Sequence[str] | None = None) -> list[RowBlock]:
        """Return this rank's rows. `names` are by default the weights and all of their state."""
        return self.rows.read(list(self.rows.columns) if names is None else names)

    def write_rows(self, block: RowBlock) -> None:
        """Store this rank's part of the block."""
        self.rows.write(block)

    @property
    def sees_every_write(self) -> bool:
        """Say whether only `write_rows` and the table's own steps change the rows.

        Otherwise users or an optimizer hold the memory as an ordinary tensor. They can write to that through
        `.data` or NumPy, which leaves no trace.
        """
        if self.is_external or self.is_whole:
            return False
        return self.rows.is_lazy or (self.rows.placement.is_sharded and self.rule is not None)

    def require_ids_of_rows(self) -> None:
        """Raise if the table hashes its ids, as a search over its rows could then not name an id."""
        if self.config.ids == "hash":
            raise NotImplementedError(
                f'table "{self.name}" hashes its ids, so a row does not say which ids it stands for; look up '
                'your candidates and search a Catalogue of their vectors, or use ids="map"'
            )

    def view(self, name: str = WEIGHT) -> Tensor:
        """Return the weights, or a tensor of the state, as a live tensor of the full table's shape."""
        if self.is_whole:
            return self.read_rows(names=[name])[0].values[name]
        return Weight(self.rows, name)

    def view_of(self, tensor: Tensor) -> Tensor:
        """Return a live view, of the full table's shape, of a matrix laid out like the parameter."""
        if not self.is_external:
            return tensor
        row_bytes = self.parameter.shape[1] * self.parameter.element_size()
        pieces = []
        for shard in self.rows.shards():
            start = (shard.weight.data_ptr() - self.parameter.data_ptr()) // row_bytes
            pieces.append(tensor.narrow(0, start, len(shard.weight)))
        rows = DenseRows.placed_like(self.rows, WEIGHT, pieces, tensor)
        if tensor.shape[1] != self.parameter.shape[1]:
            rows.columns[WEIGHT] = Column(tensor.shape[1], tensor.dtype)
        return Weight(rows)

    # These methods keep the table and its module's parameter consistent.

    def follow(self, parameter: Tensor) -> None:
        """Update the table after the user has moved or replaced the module's weight."""
        if self.is_external:
            return
        if isinstance(self.parameter, Weight):
            self.rows = self.parameter.rows
            return
        old: Any = self.rows
        facts = parameter.shape, parameter.dtype, parameter.device
        if parameter is self.parameter and facts == (old.shape, old.columns[WEIGHT].dtype, old.device):
            return
        if parameter is not self.parameter:
            move_declarations(self.parameter, parameter)
        self.parameter = parameter
        self.rows = rows = DenseRows.of(parameter, self.name)
        for name, column in old.state_columns.items():
            if rows.shape == old.shape and old.device.type != "meta":
                rows.put_column(name, column, [old.tensors[name][0].to(parameter.device)])
            self.state.pop(name, None)
        self._show_state()

    def replace_rows(self, rows: Rows, is_whole: bool) -> None:
        """Make these the table's rows. The parameter stays the same object, as optimizers may hold it."""
        old = self.parameter
        if is_whole:
            tensor = rows.read([WEIGHT])[0].values[WEIGHT]
        else:
            tensor = Weight(rows)
        if is_whole and not old.is_meta:
            old.data = tensor
        else:
            new = nn.Parameter(tensor, old.requires_grad)
            try:
                torch.utils.swap_tensors(old, new)
                vars(old).update(vars(new) | vars(old))
            except RuntimeError:  # A graph, a view or a weak reference still needs the old tensor.
                self.former_parameter = old
                self.module.weight = self.parameter = new
        self.rows = rows
        if is_whole:
            rows.tensors[WEIGHT] = [self.parameter]  # type: ignore[attr-defined]

    # These methods manage the optimizer's rule, state, step count and learning rate.

    def set_optimizer(self, optimizer: TableOptimizer) -> None:
        """Train by this optimizer from now on, with a fresh state and rate."""
        self.set_rule(None)
        self.set_rule(row_optimizer(optimizer))
        self.optimizer = optimizer
        self.rate = Rate(self.name, optimizer.lr)

    def set_rule(self, rule: RowOptimizer | None) -> None:
        """Set the row optimizer, keeping its state if only the settings differ from the old one's.

        Otherwise the state starts afresh, and any optimizer that exposed the old state keeps that.
        """
        if type(rule) is not type(self.rule):
            if not self.is_whole:
                self.state.update({name: view.clone() for name, view in self._shown.items()})
            self.state = {}
            self._shown = {}
            self.rows.set_state({})
            self.optimizer = self.lender = None
        self.rule = rule

    @property
    def state_columns(self) -> dict[str, Column]:
        if self.rule is None:
            return {}
        return self.rule.state_columns(self.rows.shape[1])

    @property
    def counts_steps(self) -> bool:
        """Whether the step count matters, to the optimizer or to the rounding of half-precision rows."""
        return self.rule is not None and (self.rule.counts_steps or self.config.dtype.itemsize == 2)

    @property
    def steps(self) -> int:
        """The number of updates in which any rank had a gradient for the table."""
        return int(self.state.get("step", 0))

    @steps.setter
    def steps(self, count: int) -> None:
        if isinstance(self.state.get("step"), Tensor):  # torch's Adagrad needs it to stay a tensor.
            self.state["step"].fill_(count)
        else:
            self.state["step"] = count

    def adopt_state(self) -> None:
        """Use the very tensors that an optimizer has put into `state`, if the table has none of its own."""
        for name, column in self.state_columns.items():
            given: Any = self.state.get(name)
            fits = type(given) is Tensor and given.shape == (self.rows.shape[0], column.width)
            if fits and self.is_whole and name not in self.rows.columns and not given.is_meta:
                own = given.to(self.parameter.device, torch.float32).contiguous()
                self.rows.put_column(name, column, [own])  # type: ignore[attr-defined]
                self._shown[name] = given

    def load_state(self, saved: Mapping[str, Any]) -> None:
        """Copy in the state that an optimizer has for the parameter, and show the table's own in `state`."""
        self.rows.set_state(self.state_columns)
        given = {}
        for name in self.state_columns:
            value = saved.get(name)
            # The state of a mapped table is in its module's state dict, and so was that of a lazy one once.
            if value is not None and value is not self._shown.get(name) and len(value) and not value.is_meta:
                given[name] = saved_rows(value)
                if (reason := self.rows.mismatch(name, given[name])) is not None:
                    raise ValueError(f'the optimizer\'s {name} of table "{self.name}" {reason}')
                self.rows.reserve(given[name])
        for name, rows in given.items():
            self.rows.load(name, rows)
        if "step" in saved:
            self.state["step"] = copy.deepcopy(saved["step"])
        self._show_state()

    def _show_state(self) -> None:
        """Put live views of the optimizer state into `state`.

        torchrec's optimizer shows the state of its own tables instead, and a mapped table's module shows its
        own.
        """
        if self.is_external or self.rows.is_mapped:
            names: Iterable[str] = []
        else:
            names = self.rows.state_columns
        for name in self.rows.state_columns:
            self.state.pop(name, None)
        self._shown = {name: self.view(name) for name in names}
        self.state.update(self._shown)
        if self.counts_steps:
            self.state.setdefault("step", 0)
        elif self._shown and not self.steps:
            # No rule reads this count, but torch's optimizers load no state without one.
            self.state["step"] = torch.tensor(1.0, device="cpu")

    def step_on_gradient(self) -> None:
        """Step a whole table by the gradient in `.grad`, where the pipeline has not served its lookups."""
        assert self.optimizer is not None and self.rule is not None and self.rate is not None
        self.load_state(self.state)
        torch_optimizer = self.rule.plain([self.parameter.detach()[:0]], **self.optimizer.settings)
        torch_optimizer.param_groups[0].update(params=[self.parameter], lr=self.rate())
        torch_optimizer.state[self.parameter] = self.state
        torch_optimizer.step()
        self.parameter.grad = None

    def add_to_grad(self, by_shard: Mapping[tuple[int, int], Tensor]) -> None:
        """Add dense gradients to `.grad`. They are keyed by their shard's first row and column."""
        parameter = self.parameter
        if self.finds_slots_on_host:
            raise NotImplementedError(needs_a_table_optimizer(self.name))
        if not isinstance(parameter, Weight):
            if by_shard:
                gradient = concat(list(by_shard.values()))
            else:
                gradient = torch.zeros_like(parameter)
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                parameter.grad = gradient.add_(parameter.grad)
            return
        rows = parameter.rows
        corners = [(own.rows.start, own.columns.start) for own in rows.placement.own]
        if parameter.grad is None:
            shards = zip(corners, local_tensors(parameter), strict=True)
            own = [by_shard[at] if at in by_shard else torch.zeros_like(each) for at, each in shards]
            parameter.grad = Weight(DenseRows.placed_like(rows, WEIGHT, own, parameter))
            return
        for corner, so_far in zip(corners, local_tensors(parameter.grad), strict=True):
            if corner in by_shard:
                so_far.add_(by_shard[corner])

    # A copy or a pickle of the model has its own tables.

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTable | None:
        """Copy the table. As with any copy of a model, the copy's optimizer starts afresh."""
        if self.is_external:  # The adapter finds the copy's memory anew.
            return None
        other = ShardedTable(
            self.config, copy.deepcopy(self.module, memo), copy.deepcopy(self.parameter, memo)
        )
        other.is_plain = self.is_plain
        if self.optimizer is not None:
            other.set_optimizer(self.optimizer)
            other.rate = copy.copy(self.rate)
        return other

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle. The rows have the optimizer's tensors, so their views are left out."""
        if "step" in self.state:
            state = {"step": self.state["step"]}
        else:
            state = {}
        return vars(self) | {"state": state, "_shown": {}, "lender": None, "former_parameter": None}


def needs_a_table_optimizer(name: str) -> str:
    return (
        f'table "{name}" is mapped or cached, and so cannot have a gradient for every row; it needs a table '
        "optimizer from trainpipe.shard, or an optimizer that steps only the rows used, such as SGD without "
        "momentum, Adagrad or SparseAdam"
    )


def table_of(module: nn.Module) -> ShardedTable | None:
    """Return the table whose `weight` this module has, if it has been found to be one."""
    table = vars(module).get(_ATTRIBUTE)
    if table is not None and (parameter := only_parameter(module)) is not None:
        table.follow(parameter)
    return table


def table_for(module: nn.Module, config: Table, external: Rows | None = None) -> ShardedTable:
    """Return the module's table, which is made if it has none yet."""
    if (table := table_of(module)) is None:
        parameter = next(module.parameters())
        table = vars(module)[_ATTRIBUTE] = ShardedTable(config, module, parameter, external)
        module.register_load_state_dict_post_hook(count_load)
    table.config = config
    return table


def only_parameter(module: nn.Module) -> Tensor | None:
    """Return the module's one matrix. Pruning or a parametrization gives that another name than `weight`."""
    parameters = list(module.parameters())
    if len(parameters) == 1 and parameters[0].dim() == 2:
        return parameters[0]
    return None


def count_load(module: nn.Module, _: object = None) -> None:
    """Note that weights have been loaded into the module, if it has a table."""
    if (table := vars(module).get(_ATTRIBUTE)) is not None:
        table.loads += 1
