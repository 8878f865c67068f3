"""Implements torch's operators for the `weight` of a table that is sharded, mapped, cached or lazy.

This rank's device has only some rows of such a table, yet user code treats its `weight` as an ordinary tensor
of the full shape. weight.py builds that parameter on the ViewTensor here; docs/design.md defines the terms.

Every operator reaches `__torch_dispatch__`, also through `.data` and from TorchScript, so none can mistake a
shard for the table:

    an index or a slice                     gives a view, which can be written to
    element-wise work, nn.init, a write     each rank does it to the rows that it owns, as views.py shows
    any other read                          gets a full copy of the table, as whole_reads.py shows

That relies on all ranks applying the same operators. Inside a pipeline's forward they may not, as each has a
different batch, so tables/direct/ handles element-wise work there.

A *mapped* table (`ids="map"`) gives each raw id a row of its own. A *lazy* table stores only the rows that
have been used.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from trainpipe.tables import views, whole_reads
from trainpipe.tables.derived import DerivedTensor, Reshaped, facts_of, flat_arguments, written_arguments
from trainpipe.tables.store.rows import WEIGHT, Rows
from trainpipe.tables.uncompiled import uncompiled
from trainpipe.tables.views import View

# These list operators by their names, without the overload.
_ALIASES = ("detach", "alias")
_RESHAPES = ("view", "_unsafe_view", "reshape", "expand")
_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_FILLED = ("empty_like", "zeros_like", "ones_like", "full_like")
_COPIES = ("clone", "_to_copy")
_ALSO_ELEMENT_WISE = ("copy_", "fill_", "zero_", "masked_fill_", "lerp_", *_FILLED, *_COPIES)
_REDUCED_BY_OWNERS = (torch.ops.aten.sum.default, torch.ops.aten.any.default, torch.ops.aten.all.default)
_WRITES_TO_ROWS = ("index_put_", "index_copy_", "index_fill_", "index_add_")


class ViewTensor(Tensor):
    """A tensor that stands for a View, a range of a table's rows and columns, and has no storage itself."""

    view_of_rows: View
    # This is a checksum of the operators that computed the tensor from the table. Ranks that read the tensor
    # together compare it, to check that they all mean the same values.
    operations_checksum = 0
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Rows | View, name: str = WEIGHT) -> Self:
        if isinstance(source, View):
            view = source
        else:
            view = View.of(source, name)
        rows = view.rows
        if rows.is_lazy:
            device = rows.device
        else:
            device = rows.storage_device
        # Its rows are not an inference tensor, whoever looks at them.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            weight = cls._make_wrapper_subclass(
                cls, view.shape, dtype=rows.columns[view.name].dtype, device=device
            )
        weight.view_of_rows = view
        return weight

    def __init__(self, source: Rows | View, name: str = WEIGHT) -> None:
        pass

    @property
    def rows(self) -> Rows:
        return self.view_of_rows.rows

    @staticmethod
    def of(source: Rows | View) -> ViewTensor:
        """Return the tensor that stands for an operator's result."""
        raise NotImplementedError

    def read(self) -> Tensor:
        """Return the numbers as an ordinary tensor, which may be a copy."""
        view = self.view_of_rows
        if view.has_every_mapped_id or (view.rows.is_mapped and view.rows.placement.is_sharded):
            refuse_reading(view.rows)
        if not view.rows.placement.is_sharded:
            return view.read_all().to(self.device)
        batch = whole_reads.running_batch()
        if batch is None or not batch.serves(view):
            return whole_reads.read_together(view, self.operations_checksum).to(self.device)
        rows, columns = view.ranges
        return batch.full_copy(view)[rows.start : rows.stop, columns.start : columns.stop].view(view.shape)

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(issubclass(each, DerivedTensor) for each in types):
            return NotImplemented
        # `__torch_function__` has seen the model's call already, and must not see the calls that implement
        # it.
        with torch._C.DisableTorchFunctionSubclass():
            return _dispatch(operator, args, kwargs or {})


def is_one_tensor(view: View) -> bool:
    """Say whether the view's table is one ordinary tensor in this process, which operators can use."""
    return not (view.rows.placement.is_sharded or view.rows.is_lazy)


def refuse_cached(table: str) -> NoReturn:
    raise NotImplementedError(
        f'this reads the weights of table "{table}" directly, for a gradient or an address, but only the '
        "rows in use are on the device; look the rows up, or read the weights under torch.no_grad()"
    )


def refuse_reading(rows: Rows) -> NoReturn:
    """Raise the error that says why the memory of this kind of table cannot be read directly."""
    table = rows.name
    if rows.is_mapped:
        raise NotImplementedError(
            f'this reads the weights of table "{table}" directly, but only the ids that it has admitted have '
            "rows; look the rows up, or use trainpipe.id_vectors or trainpipe.checkpoint"
        )
    if rows.is_lazy or rows.cache is not None:
        refuse_cached(table)
    raise NotImplementedError(
        f'this reads the memory of table "{table}" directly, but a rank has only a shard of it; look the '
        "rows up, make the table data-parallel, or get a whole copy by calling "
        "trainpipe.checkpoint.gather(model) on every rank"
    )


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply an operator to ViewTensors, in the first way that fits, as the top of this file lists."""
    name, _, is_view, changes_shape, _ = facts_of(operator)
    batch = whole_reads.running_batch()
    if batch is not None and (deferred := batch.defer(operator, args, kwargs)) is not None:
        return deferred
    leaves = flat_arguments(args, kwargs)
    weights = [each for each in leaves if isinstance(each, ViewTensor)]
    first = weights[0]
    if (view := _view(name, args)) is not None:
        result = first.of(view)
        result.operations_checksum = first.operations_checksum
        return result
    if name in _FACTORIES:
        device = kwargs.get("device") or first.device
        return operator(first.view_of_rows.empty_matrix(), *args[1:], **kwargs | {"device": device})
    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if changes_shape:
        _refuse_writing(name, first)
    if is_view and not is_one_tensor(first.view_of_rows):
        return Reshaped.of(first, operator, args, kwargs)

    written = written_arguments(operator, args, kwargs)
    if batch is None or not any(batch.serves(each.view_of_rows) for each in weights):
        return _on_own_rows(operator, args, kwargs, weights, written)
    targets = [each.view_of_rows for each in flat_arguments(written, {}) if isinstance(each, ViewTensor)]
    if served := list(filter(batch.serves, targets)):
        with batch.writing(served, _checksum_of(operator, leaves)):
            return _on_own_rows(operator, args, kwargs, weights, written)
    if targets:
        return _on_own_rows(operator, args, kwargs, weights, written)
    return _on_copies(operator, args, kwargs)


def _on_own_rows(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], weights: list[ViewTensor], written: list[Any]
) -> Any:
    """Apply an operator that all ranks call, where possible without fetching other ranks' rows."""
    if operator.overloadpacket.__name__.startswith(("_foreach_", "_fused_")):
        return _for_each(operator, args, kwargs)
    if not all(is_one_tensor(each.view_of_rows) for each in weights):
        if written and isinstance(written[0], ViewTensor):
            _write(operator, args, kwargs, written[0])
            return written[0]
        if not written and (result := _compute(operator, args, kwargs, weights[0])) is not None:
            return result
    result = _on_copies(operator, args, kwargs)
    if written:
        return written[0]
    return result


def _on_copies(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply the operator to ordinary tensors, which for a sharded or lazy table are copies."""
    for target in flat_arguments(written_arguments(operator, args, kwargs), {}):
        if isinstance(target, ViewTensor) and not is_one_tensor(target.view_of_rows):
            _refuse_writing(facts_of(operator).name, target)  # The write would go to a copy.
    args, kwargs = tree_map_only(ViewTensor, ViewTensor.read, (args, kwargs))
    return operator(*args, **kwargs)


def _checksum_of(operator: Any, leaves: Sequence[Any]) -> int:
    """Return a checksum of the operator and its operands, which is the same on ranks that do the same."""

    def described(leaf: Any) -> Any:
        if not isinstance(leaf, ViewTensor):
            return leaf
        return leaf.rows.name, leaf.view_of_rows.ranges, leaf.operations_checksum

    return whole_reads.checksum([operator.__name__, *map(described, leaves)])


def _view(name: str, args: Sequence[Any]) -> View | None:
    """Return the View that the operator selects, or None unless it selects one contiguous block."""
    if not args or not isinstance(args[0], ViewTensor):
        return None
    view = args[0].view_of_rows
    if name in _ALIASES or (name in _RESHAPES and args[1] == list(view.shape)):
        return view
    if name == "select":
        return view.narrowed(args[1], args[2])
    if name != "slice":
        return None
    dim, start, stop, step = views.with_defaults(args[1:], 0, None, None, 1)
    narrowed = view.narrowed(dim, slice(start, stop))
    leaves_out_mapped_ids = view.has_every_mapped_id and narrowed.ranges[0] != view.ranges[0]
    if step != 1 or leaves_out_mapped_ids:
        return None
    return narrowed


def _is_element_wise(operator: Any) -> bool:
    name = operator.overloadpacket.__name__
    return (
        torch.Tag.pointwise in operator.tags
        or name in _ALSO_ELEMENT_WISE
        or name.startswith(("_foreach_", "_fused_"))
    )


def _operands(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], view: View
) -> tuple[Any, list[Any]]:
    """Return a function that calls the operator with flattened arguments, and those arguments.

    A ViewTensor among them becomes its View if each rank owns the same elements of it as of `view`. Otherwise
    it is read into an ordinary tensor.
    """
    leaves, structure = tree_flatten((args, kwargs))

    def call(*operands: Any) -> Any:
        its_args, its_kwargs = tree_unflatten(operands, structure)
        return operator(*its_args, **its_kwargs)

    def operand(weight: ViewTensor) -> Any:
        if weight.view_of_rows.lines_up_with(view):
            return weight.view_of_rows
        return weight.read()

    return call, [operand(each) if isinstance(each, ViewTensor) else each for each in leaves]


def _compute(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], first: ViewTensor) -> Any:
    """Return the result of an operator that writes nothing, if it can be had without reading the table."""
    name = operator.overloadpacket.__name__
    view = first.view_of_rows
    is_stored_in_shards = view.rows.placement.is_sharded and not view.rows.is_mapped
    if operator in _REDUCED_BY_OWNERS and is_stored_in_shards and not kwargs:
        return whole_reads.reduce_together(operator, view, first.operations_checksum).to(first.device)
    tensors = [each for each in flat_arguments(args, {}) if isinstance(each, Tensor)]
    if _is_element_wise(operator):
        shape = torch.broadcast_shapes(*[each.shape for each in tensors])
    else:
        shape = None
    if not (view.is_full and shape == first.shape):
        return None
    plain_tensors = [each for each in tensors if not isinstance(each, ViewTensor)]
    # An ordinary operand, such as a query, may differ from rank to rank.
    if is_stored_in_shards and any(each.dim() for each in plain_tensors):
        return None
    if view.rows.is_lazy and name in _COPIES + _FILLED:
        like = operator(view.empty_matrix().new_zeros(1, 1), *args[1:], **kwargs)
        result = first.of(view.rows.copy(view.name, kwargs.get("device"), like.dtype))
        if name in _FILLED and name != "empty_like":
            return result.fill_(like.item())
        return result
    if view.rows.is_lazy and not (view.rows.placement.is_sharded or view.rows.is_mapped):
        return None
    call, operands = _operands(operator, args, kwargs, view)
    result = first.of(views.compute(call, operands, view))
    # Only CPU scalars go into the checksum, because reading a GPU tensor would make the host wait.
    if all(each.is_cpu and not each.dim() for each in plain_tensors):
        with_numbers = [each.item() if type(each) is Tensor else each for each in args]
        result.operations_checksum = _checksum_of(operator, with_numbers)
    return result


def _write(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], target: ViewTensor) -> None:
    """Apply an operator that writes to `target`, on the rows that this rank owns."""
    name = operator.overloadpacket.__name__
    view = target.view_of_rows
    if views.reinitialise(view, name, args[1:]):
        return
    if torch.Tag.nondeterministic_seeded in operator.tags and not view.has_every_mapped_id:
        views.draw(lambda values: operator(values, *args[1:], **kwargs), view)
    elif name in _WRITES_TO_ROWS and 0 in view.dims:
        _write_rows(operator, args, kwargs, target)
    elif name == "eye":
        ones = min(target.shape)
        target.zero_()[torch.arange(ones)] = torch.eye(ones, target.shape[1], dtype=target.dtype)
    elif _is_element_wise(operator):
        call, operands = _operands(operator, args, kwargs, view)
        # `views.update` may replay the operator by its name, which would lose a keyword such as `alpha`.
        views.update(call, "" if kwargs and name != "copy_" else name, operands, [view])
    else:
        _refuse_writing(name, target)


def _refuse_writing(name: str, target: ViewTensor) -> NoReturn:
    raise NotImplementedError(
        f'{name} cannot write to table "{target.rows.name}", which is sharded, mapped or cached; '
        "use element-wise operations, write to whole rows, or use trainpipe.checkpoint.scatter"
    )


def _write_rows(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], target: ViewTensor) -> None:
    name = operator.overloadpacket.__name__
    view = target.view_of_rows
    mask = None
    if name == "index_put_":
        mask = args[1][0]
    if mask is not None and (mask.dtype, mask.shape, args[2].dim()) == (torch.bool, target.shape, 0):
        target.masked_fill_(mask, args[2])
        return
    rest = tree_map_only(ViewTensor, ViewTensor.read, list(args[1:]))
    rest = tree_map_only(Tensor, Tensor.cpu, rest)
    # `index_put_` takes a list of indices and then the values. The others take a dimension and an index.
    if name != "index_put_" and rest[0] in (0, -len(view.dims)):
        views.write_rows(lambda rows, places: operator(rows, 0, places, *rest[2:], **kwargs), view, rest[1])
        return
    if name == "index_put_":
        index = rest[0][0]
    else:
        index = None
    if index is None or (index.dtype == torch.bool and index.dim() > 1):
        _refuse_writing(name, target)
    views.write_rows(lambda rows, places: operator(rows, [places, *rest[0][1:]], *rest[1:]), view, index)


def _for_each(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply a `_foreach_` or `_fused_` operator, which takes lists of tensors, to one index at a time."""
    name = operator.overloadpacket.__name__
    if name in ("_foreach_norm", "_foreach_max", "_foreach_powsum"):
        return _on_copies(operator, args, kwargs)
    results: list[Tensor] = []
    for place in range(len(args[0])):
        its_args = [_argument_at(each, place, len(args[0]), name) for each in args]
        weights = [each for each in tree_leaves(its_args) if isinstance(each, ViewTensor)]
        written = tree_leaves(written_arguments(operator, its_args, kwargs))
        changed = [each.view_of_rows for each in written if isinstance(each, ViewTensor)]
        if all(is_one_tensor(each.view_of_rows) for each in weights) or (written and not changed):
            results += _on_copies(operator, its_args, kwargs) or []
            continue
        view = weights[0].view_of_rows
        call, operands = _operands(operator, its_args, kwargs, view)
        if changed:
            views.update(call, name.removeprefix("_foreach_") if not kwargs else "", operands, changed)
        else:
            results.append(weights[0].of(views.compute(lambda *parts: call(*parts)[0], operands, view)))  # noqa: B023
    return results or None


def _argument_at(argument: Any, place: int, count: int, name: str) -> Any:
    """Return the slice at index `place` of a list or a tensor of scalars, and any other argument as it is."""
    is_scalars = isinstance(argument, Tensor) and argument.shape == (count,) and name.startswith("_foreach_")
    if isinstance(argument, list | tuple) or is_scalars:
        return argument[place : place + 1]
    return argument
