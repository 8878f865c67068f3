"""What each of torch's operators does to a table that is not whole on this rank's device.

Every operator reaches `__torch_dispatch__`, also through `.data` and from TorchScript, so none can mistake a
shard for the table:

    an index or a slice                     gives a view, which can be written to
    element-wise work, nn.init, a write     each rank does it to the rows that it owns, as views.py shows
    any other read                          gives the table if it is all in this process, and else raises
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from trainpipe.comm import ranks
from trainpipe.tables import views
from trainpipe.tables.store.rows import WEIGHT, Rows
from trainpipe.tables.views import View

_ALIASES = ("detach", "alias")
_RESHAPES = ("view", "_unsafe_view", "reshape", "expand")
_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_empty_strided")
_FILLED = ("empty_like", "zeros_like", "ones_like", "full_like")
_COPIES = ("clone", "_to_copy")
_ALSO_ELEMENT_WISE = ("copy_", "fill_", "zero_", "masked_fill_", "lerp_", *_FILLED, *_COPIES)
_WRITES_TO_ROWS = ("index_put_", "index_copy_", "index_fill_", "index_add_")


class ViewTensor(Tensor):
    """A tensor with the shape of a View, and no memory of its own."""

    view_of_rows: View
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Rows | View, name: str = WEIGHT) -> Self:
        view = source if isinstance(source, View) else View.of(source, name)
        rows = view.rows
        device = rows.device if rows.is_lazy else rows.storage_device
        with torch.inference_mode(False):  # Its rows are not an inference tensor, whoever looks at them.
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

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(operator, args, kwargs or {})


def is_one_tensor(view: View) -> bool:
    return not (view.rows.placement.is_sharded or view.rows.is_lazy)


def refuse_reading(rows: Rows) -> NoReturn:
    table = rows.name
    if rows.is_mapped:
        raise NotImplementedError(
            f'this reads the weights of table "{table}" directly, but only the ids that it has admitted have '
            "rows; look the rows up, or use trainpipe.id_vectors or trainpipe.checkpoint"
        )
    raise NotImplementedError(
        f'this reads the weights of table "{table}" directly, but a rank has only a shard of them, or the '
        "rows in use; look the rows up, make the table data-parallel, or get a whole copy by calling "
        "trainpipe.checkpoint.gather(model) on every rank"
    )


def read(weight: ViewTensor, as_view: bool = False) -> Tensor:
    """Return an ordinary tensor. With `as_view` it must be the table's own memory, as it may be written."""
    view = weight.view_of_rows
    if view.rows.placement.is_sharded or view.has_every_mapped_id or (as_view and view.rows.is_lazy):
        refuse_reading(weight.rows)
    return view.read_all().to(weight.device)


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = operator.overloadpacket.__name__
    weights = [each for each in tree_leaves((args, kwargs)) if isinstance(each, ViewTensor)]
    first = weights[0]
    if (view := _view(name, args)) is not None:
        return first.of(view)
    if name in _FACTORIES:
        return operator(
            first.view_of_rows.nothing(),
            *args[1:],
            **kwargs | {"device": kwargs.get("device") or first.device},
        )
    if name.startswith(("_foreach_", "_fused_")):
        return _for_each(operator, args, kwargs)
    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result

    if torch.Tag.inplace_view in operator.tags:  # It would change a shape or swap memory.
        _refuse_writing(name, first)
    written = _written(operator, args, kwargs)
    if not all(is_one_tensor(each.view_of_rows) for each in weights):
        if written and isinstance(written[0], ViewTensor):
            _write(operator, args, kwargs, written[0])
            return written[0]
        if not written and (result := _compute(operator, args, kwargs, first)) is not None:
            return result
    result = _on_copies(operator, args, kwargs)
    return written[0] if written else result


def _on_copies(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(
        ViewTensor, lambda each: read(each, as_view=operator.is_view), (args, kwargs)
    )
    return operator(*args, **kwargs)


def _view(name: str, args: Sequence[Any]) -> View | None:
    """Return the view that the operator takes, if it is a rectangle."""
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
    return None if step != 1 or leaves_out_mapped_ids else narrowed


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operator changes."""
    described = operator._schema.arguments
    given = dict(zip([each.name for each in described], args, strict=False)) | kwargs
    return [given[each.name] for each in described if each.is_write and each.name in given]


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
    """Flatten the arguments. A ViewTensor becomes its View if that lines up with `view`, and else is read."""
    leaves, structure = tree_flatten((args, kwargs))

    def call(*operands: Any) -> Any:
        its_args, its_kwargs = tree_unflatten(operands, structure)
        return operator(*its_args, **its_kwargs)

    def operand(weight: ViewTensor) -> Any:
        return weight.view_of_rows if weight.view_of_rows.lines_up_with(view) else read(weight)

    return call, [operand(each) if isinstance(each, ViewTensor) else each for each in leaves]


def _compute(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], first: ViewTensor) -> Any:
    """Return the result of an operator that writes nothing, if it can be had without reading the table."""
    name = operator.overloadpacket.__name__
    view = first.view_of_rows
    if name == "any" and len(args) == 1 and not view.rows.is_mapped and _is_inside_nn_init():
        # trunc_normal_ draws again for as long as any number is out of bounds.
        found = any(bool(view.read(*region).any()) for region in view.own_regions())
        return torch.tensor(any(ranks.gather(found)))
    shapes = [each.shape for each in tree_leaves(args) if isinstance(each, Tensor)]
    if not (_is_element_wise(operator) and view.is_whole and torch.broadcast_shapes(*shapes) == first.shape):
        return None
    if view.rows.is_lazy and name in _COPIES + _FILLED:
        like = operator(view.nothing().new_zeros(1, 1), *args[1:], **kwargs)
        result = first.of(view.rows.copy(view.name, kwargs.get("device"), like.dtype))
        return result.fill_(like.item()) if name in _FILLED[1:] else result
    if view.rows.is_lazy and not (view.rows.placement.is_sharded or view.rows.is_mapped):
        return None
    call, operands = _operands(operator, args, kwargs, view)
    return first.of(views.compute(call, operands, view))


def _is_inside_nn_init() -> bool:
    """Every rank initialises a table, so there a read can be a collective without leaving one waiting."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != nn.init.__name__:
        frame = frame.f_back
    return frame is not None


def _write(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], target: ViewTensor) -> None:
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
        # With a keyword such as `alpha`, the operator is not the plain method of its name.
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
    mask = args[1][0] if name == "index_put_" else None
    if mask is not None and (mask.dtype, mask.shape, args[2].dim()) == (torch.bool, target.shape, 0):
        target.masked_fill_(mask, args[2])
        return
    _, *rest = tree_map_only(Tensor, Tensor.cpu, [None, *tree_map_only(ViewTensor, read, list(args[1:]))])
    if name != "index_put_" and rest[0] in (0, -len(view.dims)):
        views.write_rows(lambda rows, places: operator(rows, 0, places, *rest[2:], **kwargs), view, rest[1])
        return
    index = rest[0][0] if name == "index_put_" else None
    if index is None or (index.dtype == torch.bool and index.dim() > 1):
        _refuse_writing(name, target)
    views.write_rows(lambda rows, places: operator(rows, [places, *rest[0][1:]], *rest[1:]), view, index)


def _for_each(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply an operator on lists of tensors, as optimizers and averages use, to one place at a time."""
    name = operator.overloadpacket.__name__
    if name.startswith(("_foreach_norm", "_foreach_max", "_foreach_powsum")):
        return _on_copies(operator, args, kwargs)
    results: list[Tensor] = []
    for place in range(len(args[0])):
        own = [_at(each, place, len(args[0]), name) for each in args]
        weights = [each for each in tree_leaves(own) if isinstance(each, ViewTensor)]
        written = tree_leaves(_written(operator, own, kwargs))
        changed = [each.view_of_rows for each in written if isinstance(each, ViewTensor)]
        if all(is_one_tensor(each.view_of_rows) for each in weights) or (written and not changed):
            results += _on_copies(operator, own, kwargs) or []
            continue
        view = weights[0].view_of_rows
        call, operands = _operands(operator, own, kwargs, view)
        if changed:
            views.update(call, name.removeprefix("_foreach_") if not kwargs else "", operands, changed)
        else:
            results.append(weights[0].of(views.compute(lambda *parts: call(*parts)[0], operands, view)))  # noqa: B023
    return results or None


def _at(argument: Any, place: int, count: int, name: str) -> Any:
    """Return one place of a list, or of the vector in which some operators take their scalars."""
    is_scalars = isinstance(argument, Tensor) and argument.shape == (count,) and name.startswith("_foreach_")
    return argument[place : place + 1] if isinstance(argument, list | tuple) or is_scalars else argument
