"""`Jagged`, which stores lists of ids of unequal length for several features, and needs no torchrec.

A *key* names a feature, and a *bag* is the list of ids that one row has for it. The functions below treat a
`Jagged` and torchrec's KeyedJaggedTensor and JaggedTensor alike, so that the rest of the project takes any.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class Jagged:
    """Stores one bag of values for each key and row. The layout and accessors are KeyedJaggedTensor's.

    `lengths` has the bag sizes of the first key for all rows, then those of the second key, and so on.
    `values`, and `weights` if there are any, have the bags' contents in the same order.
    """

    __slots__ = ("_keys", "_lengths", "_values", "_weights")

    def __init__(
        self, keys: Sequence[str], values: Tensor, lengths: Tensor, weights: Tensor | None = None
    ) -> None:
        self._keys = list(keys)
        self._values = values
        self._lengths = lengths
        self._weights = weights

    @classmethod
    def from_lists(cls, bags: Mapping[str, Sequence[Sequence[int]]]) -> Jagged:
        """Build one from Python lists. `{"item": [[1, 2], [], [7]]}` gives one key and three rows."""
        rows = {len(column) for column in bags.values()}
        if len(rows) > 1:
            raise ValueError(f"every key needs the same number of rows, but they have {sorted(rows)}")
        all_bags = [bag for column in bags.values() for bag in column]
        values = torch.tensor([value for bag in all_bags for value in bag], dtype=torch.int64)
        lengths = torch.tensor([len(bag) for bag in all_bags], dtype=torch.int64)
        return cls(list(bags), values, lengths)

    @classmethod
    def from_columns(cls, keys: Sequence[str], ids: Tensor) -> Jagged:
        """Build one with a single id in each bag, from a tensor of shape `[rows, len(keys)]`."""
        if ids.dim() != 2 or ids.shape[1] != len(keys):
            raise ValueError(f"{len(keys)} keys need ids of shape [rows, {len(keys)}], not {list(ids.shape)}")
        values = ids.t().reshape(-1)
        lengths = torch.ones(ids.numel(), dtype=torch.int64, device=ids.device)
        return cls(keys, values, lengths)

    def keys(self) -> list[str]:
        return self._keys

    def values(self) -> Tensor:
        return self._values

    def lengths(self) -> Tensor:
        return self._lengths

    def offsets(self) -> Tensor:
        """Return where each bag starts in `values`, followed by where the last one ends."""
        return torch.nn.functional.pad(self._lengths.cumsum(0), (1, 0))

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def weights(self) -> Tensor:
        if self._weights is None:
            raise ValueError(f"the features {self._keys} have no weights")
        return self._weights

    def inverse_indices_or_none(self) -> None:
        """Return None, because every key has the same rows. torchrec's modules ask this of their input."""

    def stride(self) -> int:
        """Return the number of rows, which torchrec calls the stride."""
        if self._keys:
            return self._lengths.numel() // len(self._keys)
        return 0

    def to_dict(self) -> dict[str, Jagged]:
        """Return a Jagged for each key. Their tensors are views of this one's."""
        lengths = self._lengths.reshape(len(self._keys), self.stride())
        counts = lengths.sum(1).tolist()
        values = self._values.split(counts)
        weights: Sequence[Tensor | None] = [None] * len(counts)
        if self._weights is not None:
            weights = self._weights.split(counts)
        return {key: Jagged([key], values[i], lengths[i], weights[i]) for i, key in enumerate(self._keys)}

    def __getitem__(self, key: str) -> Jagged:
        return self.to_dict()[key]

    def to_padded_dense(self, desired_length: int | None = None, padding_value: float = 0.0) -> Tensor:
        """Return the bags as a tensor of shape `[bags, desired_length, ...]`, cut or padded at the end."""
        if desired_length is None:
            desired_length = 0
            if self._lengths.numel():
                desired_length = int(self._lengths.max())
        position = torch.arange(desired_length, device=self._lengths.device)
        index = self.offsets()[:-1, None] + position
        # Positions beyond a bag's end point at one padding value, which is appended to the others.
        padding = self._values.new_full((1, *self._values.shape[1:]), padding_value)
        index = index.where(position < self._lengths[:, None], len(self._values))
        return torch.cat([self._values, padding])[index]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Jagged:
        return map_jagged(lambda tensor: tensor.to(device, non_blocking=non_blocking), self)

    def pin_memory(self) -> Jagged:
        return map_jagged(Tensor.pin_memory, self)

    def to_torchrec(self) -> Any:
        """Return a KeyedJaggedTensor that shares this one's tensors."""
        from torchrec import KeyedJaggedTensor

        return KeyedJaggedTensor(self._keys, self._values, self._weights, self._lengths, stride=self.stride())

    def __repr__(self) -> str:
        weighted = ""
        if self._weights is not None:
            weighted = ", weighted"
        return f"Jagged(keys={self._keys}, rows={self.stride()}, values={len(self._values)}{weighted})"


def is_keyed(value: Any) -> bool:
    """Return whether the value is a Jagged or a KeyedJaggedTensor."""
    return _layout(value.__class__) == "KeyedJaggedTensor"


def is_jagged(value: Any) -> bool:
    """Return whether the value is a Jagged, a KeyedJaggedTensor or a JaggedTensor."""
    return _layout(value.__class__) is not None


@functools.lru_cache(maxsize=256)
def _layout(kind: Any) -> str | None:
    """Return which of torchrec's two layouts a class has, if any. Going by name spares importing torchrec."""
    for base in kind.__mro__:
        if base.__module__.startswith("torchrec.") and base.__name__ in ("KeyedJaggedTensor", "JaggedTensor"):
            return base.__name__
    if issubclass(kind, Jagged):
        return "KeyedJaggedTensor"
    return None


def jagged_rows(jagged: Any) -> int:
    """Return the number of rows of any jagged tensor."""
    if is_keyed(jagged):
        return int(jagged.stride())
    lengths = jagged.lengths_or_none()
    if lengths is None:
        return len(jagged.offsets()) - 1
    return len(lengths)


def jagged_tensors(jagged: Any) -> list[Tensor]:
    """Return the tensors that a jagged tensor stores now, without computing any that it lacks."""
    if isinstance(jagged, Jagged):
        stored = [jagged.values(), jagged.lengths(), jagged.weights_or_none()]
    else:
        stored = [
            jagged.values(),
            jagged.lengths_or_none(),
            jagged.weights_or_none(),
            jagged.offsets_or_none(),
        ]
        if is_keyed(jagged) and (inverse := jagged.inverse_indices_or_none()) is not None:
            _, inverse_indices = inverse
            stored.append(inverse_indices)
    return [tensor for tensor in stored if tensor is not None]


def map_jagged(fn: Callable[[Tensor], Tensor], jagged: Any) -> Any:
    """Return a jagged tensor of the same type, with `fn` applied to each of its tensors."""

    def optional(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        return fn(tensor)

    values = fn(jagged.values())
    weights = optional(jagged.weights_or_none())
    if isinstance(jagged, Jagged):
        return Jagged(jagged.keys(), values, fn(jagged.lengths()), weights)
    parts: dict[str, Any] = {
        "values": values,
        "weights": weights,
        "lengths": optional(jagged.lengths_or_none()),
        "offsets": optional(jagged.offsets_or_none()),
    }
    if is_keyed(jagged):
        parts.update(keys=list(jagged.keys()), length_per_key=jagged.length_per_key_or_none())
        if jagged.variable_stride_per_key():
            parts["stride_per_key_per_rank"] = jagged.stride_per_key_per_rank()
        else:
            parts["stride"] = jagged.stride()
        if (inverse := jagged.inverse_indices_or_none()) is not None:
            inverse_keys, inverse_indices = inverse
            parts["inverse_indices"] = (inverse_keys, fn(inverse_indices))
    return type(jagged)(**parts)
