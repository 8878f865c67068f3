"""A base class for batches that are dataclasses. It derives `to`, `pin_memory` and the like from the fields.

These are the methods of torchrec's Pipelineable, which users otherwise write by hand for each kind of batch.
"""

from __future__ import annotations

import copyreg
import dataclasses
import uuid
import weakref
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from batches.containers import tree
from batches.containers.jagged import is_jagged, is_keyed, jagged_rows

_ITEMS_SHOWN = 8


class _BatchSize:
    """The descriptor behind `batch_size`. Unlike a property, it gives way to a field of that name."""

    def __get__(self, batch: Any, owner: type) -> int:
        if batch is None:
            # Otherwise @dataclass would take this object for the default of a field named batch_size.
            raise AttributeError("batch_size")
        return tree.infer_rows(batch) or 0


class DataclassBatch:
    """The base of a batch class. Subclass it, and decorate the subclass with `@dataclass`.

    Fields may be tensors, jagged tensors, other batches, dicts, lists, tuples, None or plain values.
    """

    __slots__ = ()
    batch_size = _BatchSize()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # The __repr__ that @dataclass generates would print whole tensors, but it leaves a class's own alone.
        if "__repr__" not in vars(cls):
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return the batch with all of its tensors on the device."""
        return tree.map_children(lambda field: tree.to_device(field, device, non_blocking), self)

    def pin_memory(self) -> Self:
        """Return the batch with its host tensors in pinned memory."""
        return tree.pin(self)

    def record_stream(self, stream: torch.Stream) -> None:
        """Call `record_stream` on each of the batch's tensors that is on a GPU."""
        tree.record_stream(self, stream)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields by name. Nothing is copied."""
        if not dataclasses.is_dataclass(self):
            raise TypeError(f"{type(self).__name__} has no fields: decorate it with @dataclass")
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        fields: dict[str, Any] = {}
        if dataclasses.is_dataclass(self):
            fields = self.as_dict()
        described = [f"{name}={_describe(value)}" for name, value in fields.items()]
        return f"{type(self).__name__}({', '.join(described)})"

    @classmethod
    def from_fields(cls, name: str, fields: Mapping[str, Any]) -> type[Any]:
        """Make a batch class from `{field name: type}`. Every field defaults to None."""
        return _make_class(cls, name, tuple(fields), uuid.uuid4().hex, fields)


def _describe(value: Any) -> str:
    """Return a short text for a field, with the dtypes and shapes of its tensors and not their values."""
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        if value.is_cpu:
            device = ""
        else:
            device = f" on {value.device}"
        return f"{dtype}{list(value.shape)}{device}"
    if is_jagged(value):
        if is_keyed(value):
            keys = f"keys={value.keys()}, "
        else:
            keys = ""
        return f"{type(value).__name__}({keys}rows={jagged_rows(value)}, values={_describe(value.values())})"
    if isinstance(value, dict):
        entries = [f"{key!r}: {_describe(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, (list, tuple)):
        items = [_describe(item) for item in value[:_ITEMS_SHOWN]]
        if len(value) > _ITEMS_SHOWN:
            items.append("...")
        text = ", ".join(items)
        if isinstance(value, list):
            return f"[{text}]"
        return f"({text})"
    return repr(value)


class _MadeFromFields(type):
    """The metaclass of what `from_fields` makes.

    pickle cannot find such a class in any module, so it stores its recipe: the arguments of `_make_class`.
    """


_classes_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def _make_class(
    base: type, name: str, names: tuple[str, ...], token: str, types: Mapping[str, Any] | None = None
) -> type:
    """Make a batch class, or return the one that this process has already made for the token.

    By the token, a batch that comes back from a DataLoader worker gets the very class that it started from.
    """
    made = _classes_by_token.get(token)
    if made is None:
        types = types or {}
        namespace: dict[str, Any] = dict.fromkeys(names)
        namespace["__annotations__"] = {field: types.get(field, Any) for field in names}
        namespace["__recipe__"] = (base, name, names, token)
        undecorated: type = _MadeFromFields(name, (base,), namespace)
        made = dataclasses.dataclass(undecorated)
        _classes_by_token[token] = made
    return made


def _reduce_class(made: type) -> Any:
    """Tell pickle how to make the class again. A subclass has no recipe, and is found by its name."""
    recipe = vars(made).get("__recipe__")
    if recipe is None:
        return made.__qualname__
    return (_make_class, recipe)


copyreg.pickle(_MadeFromFields, _reduce_class)
