"""A 64-bit checksum for each row, which shows the changes to memory that anyone may write to.

The checksum is the sum of the row's 32-bit words, each times an odd key of its own, modulo 2^64. So a change
to one word always alters it, and any other change does unless its terms cancel by chance.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from trainpipe.tables import random
from trainpipe.tables.extension import extension


def row_checksums(matrices: Sequence[Tensor]) -> Tensor:
    """Return, on the host, one checksum for each row of these matrices, which have the same rows."""
    sums = torch.zeros(len(matrices[0]), dtype=torch.int64, device="cpu")
    first_key = 1
    for matrix in matrices:
        row_bytes = matrix.shape[1] * matrix.itemsize
        _add_checksums(matrix.contiguous(), _keys(first_key, row_bytes), sums)
        first_key += row_bytes
    return sums


@functools.cache
def _keys(first: int, count: int) -> Tensor:
    return random.mix(torch.arange(first, first + count, device="cpu")) | 1


def _add_checksums(matrix: Tensor, keys: Tensor, sums: Tensor) -> None:
    words, odd_bytes = divmod(matrix.shape[1] * matrix.itemsize, 4)
    if extension is not None and matrix.is_cpu and not odd_bytes:
        addresses = keys.data_ptr(), sums.data_ptr()
        extension.checksums(matrix.data_ptr(), len(matrix), words, *addresses, torch.get_num_threads())
        return
    word_type = torch.int32
    if matrix.itemsize == 2:
        word_type = torch.int16
    terms = matrix.view(word_type).long()
    terms.mul_(keys[: terms.shape[1]].to(terms.device))
    sums.add_(terms.sum(1).cpu())
