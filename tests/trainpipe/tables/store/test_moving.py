"""Rows move alike with the C kernel and without it."""

from unittest import mock

import numpy as np
import pytest
import torch

from trainpipe.tables.store import moving

pytestmark = pytest.mark.parametrize("extension", [moving.extension, None], ids=["compiled", "torch"])


@pytest.mark.parametrize("count", [0, 1, 70])
def test_rows_of_any_kind(extension, count):
    draw = np.random.default_rng(count)
    rows, places = draw.integers(90, size=2 * count)[::2], draw.permutation(80)[:count].astype(np.int32)
    sources = [torch.randn(90, 33), torch.randn(90, 5).half(), torch.arange(90), torch.randn(4, 90).t()]
    targets = [each.new_zeros(80, *each.shape[1:]) for each in sources]
    with mock.patch.object(moving, "extension", extension):
        moving.move_rows(sources, rows, targets, places)
    for source, target in zip(sources, targets, strict=True):
        expected = torch.zeros_like(target)
        expected[places] = source[rows]
        assert torch.equal(target, expected)


@pytest.mark.parametrize(("row", "place"), [(3, 0), (0, 2), (-1, 0), (0, -1)])
def test_a_row_that_is_not_there_is_refused(extension, row, place):
    target = torch.zeros(2, 4)
    with mock.patch.object(moving, "extension", extension), pytest.raises(IndexError):
        moving.move_rows([torch.ones(3, 4)], np.array([row]), [target], np.array([place]))
    assert not target.any()
