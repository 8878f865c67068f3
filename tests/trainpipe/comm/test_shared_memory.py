"""Ranks on one host exchange through shared memory, with the results and the errors that gloo gives."""

import os
import random
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.oracle import Model, check, make_data, rank, world
from tests.trainpipe.comm.over_gloo import TRANSPORTS, group_over, peers_of
from tests.trainpipe.comm.test_mailbox import soon
from tests.trainpipe.simple import numbers, simple
from trainpipe import RankError, checkpoint
from trainpipe.comm import peers as peers_module
from trainpipe.comm.shared_memory import blocks, joining
from trainpipe.testing import RanksFailed, run_ranks


def values(turn, source, target, size):
    return torch.arange(size) % 50 + turn % 7 + 10 * source + 3 * target


def random_all_to_alls():
    """Several are in flight, some are never waited for, and some results are kept for many turns."""
    peers, draw, kept = peers_of(dist.group.WORLD), random.Random(0), []
    everyone = range(peers.size)
    for turn in range(60):
        started = []
        for _ in range(draw.randint(1, 3)):
            dtype = draw.choice([torch.int64, torch.float32, torch.bfloat16])
            sizes = {
                (a, b): draw.choices([0, 1, 7, 9000, 40_000], k=draw.randint(0, 3) * (a != b))
                for a in everyone
                for b in everyone
            }
            outgoing = [[values(turn, rank(), to, n) for n in sizes[rank(), to]] for to in everyone]
            incoming = [sizes[source, rank()] for source in everyone]
            expected = [[values(turn, at, rank(), n).to(dtype) for n in incoming[at]] for at in everyone]
            started.append((peers.all_to_all("testing", outgoing, incoming, dtype), expected))
        draw.shuffle(started)
        kept += [(wait(), expected) for wait, expected in started if draw.random() < 0.8]
        for found, expected in kept:
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
        kept = [each for each in kept if draw.random() < 0.6]
    peers.gather(None)


def test_tensors_arrive_whole_and_stay_so_while_they_are_in_use(on_ranks):
    on_ranks(3, random_all_to_alls)


def more_than_a_socket_holds():
    peers = peers_of(dist.group.WORLD)
    waits = [peers.tell("testing", [[n + rank()] * 2000] * 3) for n in range(100)]
    assert any(each.unsent for each in peers._connection.shared_memory.links.values())
    assert [wait()[2][-1] for wait in waits] == [n + 2 for n in range(100)]


def test_ranks_that_all_send_far_ahead_do_not_block_each_other(on_ranks):
    on_ranks(3, more_than_a_socket_holds)


def mapped_bytes():
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:trainpipe" in line]
    ranges = [line.split()[0].split("-") for line in lines]
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def one_large_message_among_small_ones():
    peers = peers_of(dist.new_group())
    before = mapped_bytes()

    def swap(size):
        outgoing = [[] if to == rank() else [torch.ones(size)] for to in range(2)]
        peers.all_to_all("testing", outgoing, [[size] * len(each) for each in outgoing], torch.float32)()

    swap(1 << 22)
    assert mapped_bytes() - before == 2 * 4 << 22
    for _ in range(blocks.IDLE_ALL_TO_ALLS + 20):
        swap(100)
    assert mapped_bytes() - before <= 6 * blocks.SMALLEST_BLOCK


def test_blocks_are_used_again_and_idle_ones_are_given_back(on_ranks):
    on_ranks(2, one_large_message_among_small_ones)


def on_both_transports():
    groups = [group_over(transport) for transport in TRANSPORTS]
    data = make_data([7, 5, 6][: world()])
    # With no direct sums, the dense gradients take the way of large ones.
    for plan, direct_bytes in (("row_wise", 1 << 20), ("table_wise", 0)):
        weights = []
        for transport, group in zip(TRANSPORTS, groups, strict=True):
            with mock.patch.object(peers_module, "_DIRECT_SUM_BYTES", direct_bytes):
                pipeline = check(Model(), data, 2, plan=plan, clip_norm=0.1, process_group=group)
            assert f"Transport between the ranks: {transport}" in pipeline.explain()
            weights.append(checkpoint.gather(pipeline.model))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3])
def test_both_transports_give_the_same_bits(on_ranks, ranks):
    on_ranks(ranks, on_both_transports)


def transport_if(owner, name, error):
    """Only the last rank meets the error."""
    fails = mock.patch.object(owner, name, side_effect=error)
    group = dist.new_group()
    with fails if rank() == 2 else mock.patch.dict({}):
        peers = peers_of(group)
    assert peers.gather(rank()) == [0, 1, 2]
    return peers.transport


@pytest.mark.parametrize(
    ("owner", "name", "error", "reason"),
    [
        (joining, "_call", ConnectionRefusedError(), "the ranks are not all on one host"),
        (os, "memfd_create", PermissionError("refused"), "this system cannot share memory: refused"),
    ],
)
def test_all_ranks_use_gloo_if_one_cannot_share(on_ranks, owner, name, error, reason):
    assert on_ranks(3, transport_if, owner, name, error) == [f"gloo ({reason})"] * 3


def test_a_caller_without_the_secret_is_turned_away():
    with joining._listen(3) as listener:
        secret = b"s" * 16
        callers = [
            joining._call(joining._Invitation(listener.getsockname(), given), number)
            for number, given in ((1, b"x" * 16), (2, secret))
        ]
        silent = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        silent.connect(listener.getsockname())
        accepted = joining._accept(listener, secret)
        assert list(accepted) == [2]
        for each in (*callers, silent, accepted[2]):
            each.close()


def a_rank_is_late():
    peers = peers_of(dist.group.WORLD)
    if rank():
        time.sleep(1.5)
    before = time.process_time()
    peers.gather(None)
    return time.process_time() - before


def test_a_waiting_rank_sleeps(on_ranks):
    assert on_ranks(2, a_rank_is_late)[0] < 0.3


def trains_until_a_rank_dies(done):
    """Rank 1 is killed while a child of it lives on, as a DataLoader's worker does."""
    with pytest.raises(RankError) as caught:
        for output in simple(timeout=10).run(numbers(*range(9))):
            if rank() == 1 and output.item() == 3:
                if os.fork() == 0:
                    soon(done.exists)
                    os._exit(0)
                os.kill(os.getpid(), signal.SIGKILL)
    done.touch()
    return str(caught.value)


def test_a_killed_rank_is_named_and_leaves_nothing_behind(tmp_path):
    with pytest.raises(RanksFailed) as caught:
        run_ranks(trains_until_a_rank_dies, 2, tmp_path / "done")
    assert caught.value.results == {0: "rank 1 died or exited"}
    assert not list(Path("/dev/shm").glob("*trainpipe*"))
