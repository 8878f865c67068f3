"""Headers arrive as they were sent."""

import random

import torch
import torch.distributed as dist

from trainpipe.comm.header import Activity, Announcement, Header, HeaderChannel
from trainpipe.comm.peers import Peers
from trainpipe.streams import Streams

BITS = 200


def header_of(seed):
    draw = random.Random(seed)
    announced = Announcement(draw.randrange(9), draw.random(), draw.choice([None, 0, 3]))
    flags = draw.random() < 0.5, draw.random() < 0.5
    return Header(
        draw.choice(list(Activity)), flags[0], draw.random(), flags[1], announced, draw.getrandbits(BITS)
    )


def round_trips():
    peers = Peers(dist.group.WORLD, Streams(torch.device("cpu")), timeout=60)
    channel = HeaderChannel(peers, mask_bits=BITS * (peers.rank == 1), sizes=2)  # the widest mask counts
    for seed in range(0, 90, 3):
        sizes = [[peers.rank, 2**40 + to] for to in range(3)]
        received = channel.send(header_of(seed + peers.rank), sizes)()
        assert received.headers == [header_of(seed + rank) for rank in range(3)]
        assert received.sizes == [[rank, 2**40 + peers.rank] for rank in range(3)]


def test_every_field_and_a_wide_mask_arrive(on_ranks):
    on_ranks(3, round_trips)
