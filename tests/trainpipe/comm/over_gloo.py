"""Ranks on one machine share memory. This lets a test send everything over gloo, as between hosts."""

import os
from unittest import mock

import torch
import torch.distributed as dist

from trainpipe.comm import shared_memory
from trainpipe.comm.peers import Peers
from trainpipe.streams import Streams

TRANSPORTS = ["shared memory", "gloo"]


def group_over(transport):
    """A new group of all ranks, whose pipelines use that transport. One rank's switch is enough."""
    group = dist.new_group()
    switch = "0" if transport == "gloo" and dist.get_rank() == 1 else "1"
    with mock.patch.dict(os.environ, {shared_memory.SWITCH: switch}):
        assert peers_of(group).transport.startswith(transport)
    return group


def peers_of(group):
    return Peers(group, Streams(torch.device("cpu")), timeout=60)
