"""Whole tables wait in a scratch file while their shards are made."""

import copy
import errno
import os
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import trainpipe
from tests.oracle import LR, rank
from tests.trainpipe.tables.kinds.nets import ADAM, Net, assert_same
from trainpipe.tables import filling
from trainpipe.tables.store.memory import is_in_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SGD = trainpipe.TableOptimizer("sgd", LR)


def shard_by_way_of_a_file(model, optimizer, plan, device="cpu", in_memory=False):
    """The sharded model, and whether its tables were filled from a file, however small they are."""
    files, set_aside = [], filling.set_aside
    with (
        mock.patch.object(filling, "WORTH_SETTING_ASIDE", 1),
        mock.patch.object(filling, "is_in_memory", return_value=in_memory),
        mock.patch.object(filling, "set_aside", lambda *args: files.append(set_aside(*args))),
    ):
        sharded = trainpipe.shard(model, device, optimizer, plan)
    return sharded, {file is not None for file in files}


def get_rank_0s_weights(optimizer, plan, changes, device="cpu"):
    model = Net(**changes)
    expected = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        for weight in model.parameters():
            weight += rank()
    sharded, from_a_file = shard_by_way_of_a_file(model.to(device), optimizer, plan, device)
    assert from_a_file == {True}
    assert_same(sharded, expected, tolerance=0)


@pytest.mark.parametrize("plan", ["table_wise", "row_wise", "column_wise"])
@pytest.mark.parametrize(("optimizer", "changes"), [(SGD, {}), (ADAM, {"dtype": torch.bfloat16})])
def test_the_shards_get_rank_0s_weights(on_ranks, optimizer, plan, changes):
    on_ranks(2, get_rank_0s_weights, optimizer, plan, changes)


def scratch_files():
    """By name: a new file may get the inode of one that has just gone."""
    with open("/proc/self/maps") as maps:
        return {line.split()[5] for line in maps if "/trainpipe-" in line and "(deleted)" in line}


def leave_no_file():
    before = scratch_files()
    sharded, _ = shard_by_way_of_a_file(Net(), SGD, "row_wise")
    assert scratch_files() <= before
    assert_same(sharded, Net().state_dict(), tolerance=0)


def test_the_file_goes_once_the_shards_are_made(on_ranks):
    on_ranks(2, leave_no_file)


def rank_1_has_no_disk(is_full):
    model, error = Net(), OSError(errno.ENOSPC, "No space left on device")
    expected = copy.deepcopy(model.state_dict())
    with mock.patch.object(os, "posix_fallocate", side_effect=error) if rank() and is_full else nullcontext():
        sharded, from_a_file = shard_by_way_of_a_file(
            model, ADAM, "row_wise", in_memory=rank() and not is_full
        )
    assert from_a_file == {rank() == 0}
    assert_same(sharded, expected, tolerance=0)


@pytest.mark.parametrize("is_full", [True, False], ids=["full", "in memory"])
def test_without_room_on_a_disk_they_stay_where_they_are(on_ranks, is_full):
    on_ranks(2, rank_1_has_no_disk, is_full)


def test_shared_memory_is_no_disk():
    assert is_in_memory("/dev/shm") and not is_in_memory("/proc")
