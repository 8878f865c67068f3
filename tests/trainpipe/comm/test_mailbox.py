"""Rows arrive whole and in order: through shared memory, by the mailbox, and without either."""

import random
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.oracle import rank
from tests.trainpipe.comm.over_gloo import TRANSPORTS, group_over, peers_of
from tests.trainpipe.simple import numbers, simple
from trainpipe import RankError, checkpoint
from trainpipe.comm import mailbox, shared_memory


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def row(number, length, source, target):
    return [number + source / 4, *[-(2.0**52) - target] * (length - 1)]


def several_in_flight(transport, most_ranks):
    peers, draw = peers_of(group_over(transport)), random.Random(0)
    longest = (mailbox if transport == "gloo" else shared_memory).LONGEST_ROW
    with mock.patch.object(mailbox, "MOST_RANKS", most_ranks):
        for turn in range(30):
            lengths = draw.choices([1, 9, longest, longest + 1], k=3)
            with torch.inference_mode(turn % 2 == 0):
                waits = [
                    peers.tell("testing", [row(n, length, peers.rank, to) for to in range(3)])
                    for n, length in enumerate(lengths)
                ]
            for n in draw.sample(range(3), 3):
                assert waits[n]() == [row(n, lengths[n], source, peers.rank) for source in range(3)]


@pytest.mark.parametrize(("transport", "most_ranks"), [("gloo", 2), ("gloo", 3), ("shared memory", 3)])
def test_rows_of_any_length_keep_their_order(on_ranks, transport, most_ranks):
    on_ranks(3, several_in_flight, transport, most_ranks)


def one_rank_is_late():
    before, courier = threading.active_count(), mailbox._Courier(dist.new_group(backend="gloo"))
    with mock.patch.object(mailbox, "_Courier", lambda group: courier):
        box = mailbox.Mailbox(None)
    box.exchange([[0.0]] * 2).wait()
    if rank() == 0:
        assert soon(lambda: courier._posted.messages[1, :3].tolist() == [2, 7, 8])
    (delivery := box.exchange([[7.0, 8.0]] * 2)).wait()
    assert delivery.incoming == [[7, 8]] * 2
    del box
    assert soon(lambda: threading.active_count() <= before)


def test_a_row_arrives_before_its_receiver_asks_for_it(on_ranks):
    on_ranks(2, one_rank_is_late)


def one_rank_saves(folder, transport):
    pipeline, batches = simple(process_group=group_over(transport)), iter(numbers(*range(9)))
    pipeline.progress(batches)
    with pytest.raises(RankError) as caught:
        pipeline.progress(batches) if rank() else checkpoint.save(pipeline, folder)
    return str(caught.value)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_checkpoint_that_meets_a_header_is_named(on_ranks, tmp_path, transport):
    expected = "out of step: rank 0 is gathering objects, as for a checkpoint; rank 1 is between batches. "
    assert all(expected in text for text in on_ranks(3, one_rank_saves, tmp_path, transport))
