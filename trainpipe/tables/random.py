"""Random numbers that are a function of where they are used, so that no rank, plan or cache changes them.

Stored models depend on these functions: they are part of the formats. The C and Triton kernels have them too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from trainpipe.tables.extension import extension

DRAW_BITS = 24
# These are the bounds of a uniform distribution, or None for the standard normal one.
Bounds = tuple[float, float] | None
# These are SplitMix64's constants as signed numbers, since torch's int64 wraps around and has no unsigned
# shift.
_GOLDEN, _FIRST, _SECOND = (
    value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def _unsigned_shift(values: Tensor, bits: int) -> Tensor:
    return (values >> bits).bitwise_and_((1 << 64 - bits) - 1)


def mix(values: Tensor) -> Tensor:
    """Scramble int64 values one-to-one."""
    values = _unsigned_shift(values, 30).bitwise_xor_(values).mul_(_FIRST)
    values.bitwise_xor_(_unsigned_shift(values, 27)).mul_(_SECOND)
    return values.bitwise_xor_(_unsigned_shift(values, 31))


def hashed(ids: Tensor, buckets: Tensor | int) -> Tensor:
    """Hash any int64 ids evenly into `range(buckets)`."""
    return mix(ids).remainder_(buckets)


def new_seed() -> int:
    """Draw a seed from torch's generator, so that `torch.manual_seed` decides it."""
    return int(torch.randint(2**62, (), device="cpu"))


def salt_of(seed: int, step: int) -> int:
    """Return an int64 that depends on the seed and differs from step to step."""
    return (seed * _FIRST + step * _GOLDEN + 2**63) % 2**64 - 2**63


def draws(salt: Tensor | int, keys: Tensor, columns: Tensor) -> Tensor:
    """Return a random integer of DRAW_BITS bits for each of the `[n, 1]` keys and each column."""
    if not isinstance(salt, Tensor):
        salt = keys.new_full((), salt)
    return _unsigned_shift(mix(mix(keys ^ salt) + columns * _GOLDEN), 64 - DRAW_BITS)


def initial_rows(seed: int, keys: Tensor, columns: range, bounds: Bounds) -> Tensor:
    """Return the initial float32 values of the rows with these keys."""
    if bounds is None:  # erfinv needs values strictly between -1 and 1.
        scale = 2.0 ** (1 - DRAW_BITS)
        shift = 2.0**-DRAW_BITS - 1
    else:
        scale = (bounds[1] - bounds[0]) / 2**DRAW_BITS
        shift = bounds[0]
    if extension is not None and keys.is_cpu:  # C gives the same numbers in one pass.
        keys = keys.contiguous()
        count = keys.numel()
        width = len(columns)
        uniform = keys.new_empty(count, width, dtype=torch.float32)
        extension.draws(seed, keys.data_ptr(), count, columns.start, width, scale, shift, uniform.data_ptr())
    else:
        every = torch.arange(columns.start, columns.stop, device=keys.device)
        uniform = draws(seed, keys[:, None], every).float().mul_(scale).add_(shift)
    if bounds is None:
        return uniform.erfinv_().mul_(2**0.5)
    return uniform


def round_stochastically(values: Tensor, dtype: torch.dtype, drawn: Tensor) -> Tensor:
    """Round each value to one of the two nearest numbers of `dtype`, with chances that keep the mean.

    Rounding to the nearest would lose every step that is less than half of their distance. `drawn` has a
    result of `draws` for each value.
    """
    lost_bits = 16  # float32 has this many more bits of mantissa than the dtype.
    if dtype is torch.float16:
        lost_bits = 13
    chance = (drawn >> DRAW_BITS - lost_bits).int()
    # The chance is added to the bits that are lost, and may carry into those that stay.
    rounded = (values.view(torch.int32) + chance).bitwise_and_(-1 << lost_bits).view(torch.float32)
    if dtype is torch.float16:  # Its numbers below 2^-14 are all 2^-24 apart.
        small = (values.abs() * 2.0**24 + chance * 2.0**-lost_bits).floor_().mul_(2.0**-24).copysign_(values)
        rounded = small.where(values.abs() < 2.0**-14, rounded)
    return values.where(values.isnan(), rounded).to(dtype)
