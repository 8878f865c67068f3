"""mock_pg and run_ranks."""

import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from trainpipe.testing import RanksFailed, mock_pg, ranks, run_ranks


def test_mock_pg_leaves_nothing_behind():
    before = dict(os.environ), sys.excepthook
    with pytest.raises(KeyError), mock_pg(), mock_pg():
        assert dist.get_world_size() == 1
        raise KeyError
    assert not dist.is_initialized()
    assert (dict(os.environ), sys.excepthook) == before


def total(rank, world_size, scale):
    dist.all_reduce(value := torch.tensor(rank * scale))
    return world_size, value


def test_run_ranks_returns_each_result():
    assert run_ranks(total, 3, 10) == [(3, 30)] * 3
    assert run_ranks(lambda rank: -rank, 2) == [0, -1]


def test_run_ranks_reports_tracebacks_and_timeouts():
    def misbehave(rank):
        return [lambda: "fine", lambda: 1 / 0, lambda: time.sleep(600)][rank]()

    with mock.patch.object(ranks, "_GRACE_SECONDS", 2), pytest.raises(RanksFailed) as caught:
        run_ranks(misbehave, 3)
    assert caught.value.results == {0: "fine"}
    assert "ZeroDivisionError" in caught.value.tracebacks[1]
    assert "timed out" in caught.value.tracebacks[2]


def test_run_ranks_in_a_notebook():
    cell = "from trainpipe.testing import run_ranks\ndef one(): return 1\nprint(run_ranks(one, 2))"
    assert (
        subprocess.run([sys.executable, "-c", cell], capture_output=True, timeout=200).stdout == b"[1, 1]\n"
    )
