"""Tensors that stand for something derived from a sharded table, and read the table only when they are used.

`weight.T` is one. It cannot be a view of a copy of the table, because a write to that would be lost.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainpipe.tables.uncompiled import uncompiled


class OperatorFacts(NamedTuple):
    """Cached facts about an operator. torch takes longer to report them than most operators take to run."""

    name: str  # The name leaves out the overload, as in "add_".
    is_pointwise: bool
    is_view: bool
    changes_shape: bool  # It changes a shape in place, or swaps the tensor's memory.
    # These are the position and the name of each argument that it changes.
    written: tuple[tuple[int, str], ...]


@functools.cache
def facts_of(operator: Any) -> OperatorFacts:
    arguments = enumerate(operator._schema.arguments)
    return OperatorFacts(
        operator.overloadpacket.__name__,
        torch.Tag.pointwise in operator.tags,
        operator.is_view,
        torch.Tag.inplace_view in operator.tags,
        tuple((position, each.name) for position, each in arguments if each.is_write),
    )


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operator changes."""
    written = facts_of(operator).written
    return [
        args[at] if at < len(args) else kwargs[name]
        for at, name in written
        if at < len(args) or name in kwargs
    ]


def flat_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return all arguments, with the items of any list in its place. This is far quicker than a pytree."""
    flat = []
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, list | tuple):
            flat += flat_arguments(argument, {})
        else:
            flat.append(argument)
    return flat


class DerivedTensor(Tensor):
    """A tensor without memory, which gives its `value` to whatever needs its numbers."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def value(self) -> Tensor:
        """Return the numbers as an ordinary tensor."""
        raise NotImplementedError

    @staticmethod
    def call_on_values(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if facts_of(operator).changes_shape:
            raise NotImplementedError(
                f"{facts_of(operator).name} cannot change the shape of a tensor that stands for a "
                "sharded table; use the method that returns a new tensor"
            )
        if any(
            isinstance(each, Reshaped)
            for each in flat_arguments(written_arguments(operator, args, kwargs), {})
        ):
            raise NotImplementedError(
                f"{facts_of(operator).name} cannot write to a reshaped view of a sharded table; write to the "
                "table itself, or to one such view at a time"
            )
        args, kwargs = tree_map_only(DerivedTensor, lambda each: each.value(), (args, kwargs))
        return operator(*args, **kwargs)

    # These methods of a tensor go to its memory without an operator.

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(of a sharded table, shape {list(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self.value(), force)

    def tolist(self) -> Any:
        return self.value().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.value())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().clone().__reduce_ex__(protocol)


def read_only_array(copied: Tensor, force: bool) -> Any:
    """Return a copied tensor as a read-only NumPy array.

    It is read-only because a write to it would be lost, whereas in a plain model it would change the weight.
    """
    array = copied.numpy(force=force)
    array.flags.writeable = False
    return array


class Reshaped(DerivedTensor):
    """A view of a table that is not a rectangle, such as its transpose. `base` is the rectangle behind it."""

    base: Any

    def __new__(cls, base: Tensor, layout: Tensor) -> Self:
        """Create the view. `layout` is the same view of a tensor on the meta device."""
        with torch.inference_mode(False):
            view = cls._make_wrapper_subclass(
                cls,
                layout.shape,
                layout.stride(),
                layout.storage_offset(),
                None,
                base.dtype,
                device=base.device,
            )
        view.base = base
        return view

    def __init__(self, base: Tensor, layout: Tensor) -> None:
        pass

    @classmethod
    def of(cls, base: Tensor, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Apply an operator that takes views of its first argument, which is `base` or a view of that."""
        layout = torch.empty(base.shape, dtype=base.dtype, device="meta")
        if isinstance(args[0], Reshaped):
            layout = args[0].within(layout)

        def wrapped(view: Tensor) -> Reshaped:
            if view.dtype != base.dtype:
                raise NotImplementedError("a sharded table cannot be viewed as another dtype; clone it first")
            return cls(base, view)

        return tree_map_only(Tensor, wrapped, operator(layout, *args[1:], **kwargs))

    def within(self, base_copy: Tensor) -> Tensor:
        """Return this view of a contiguous copy of `base`."""
        offset = base_copy.storage_offset() + self.storage_offset()
        return base_copy.as_strided(self.shape, self.stride(), offset)

    def value(self) -> Tensor:
        return self.within(self.base.read().contiguous())

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if operator.is_view and isinstance(args[0], Reshaped):
            return cls.of(args[0].base, operator, args, kwargs)
        written = written_arguments(operator, args, kwargs)
        if not (written and isinstance(written[0], Reshaped)) or facts_of(operator).changes_shape:
            result = cls.call_on_values(operator, args, kwargs)
            if written and isinstance(written[0], Tensor):
                return written[0]
            return result
        target = written[0]
        base_copy = target.base.read().clone(memory_format=torch.contiguous_format)
        args, kwargs = tree_map_only(
            Reshaped, lambda each: each.within(base_copy) if each is target else each, (args, kwargs)
        )
        operator(*args, **kwargs)
        target.base.copy_(base_copy)
        return target
