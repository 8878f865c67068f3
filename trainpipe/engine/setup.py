"""Connects the ranks as a pipeline is built, and checks their devices and options."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainpipe.comm.peers import Peers
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.adapters.wrappers import process_group
from trainpipe.tables.weight import Weight


def connect(model: nn.Module, streams: Streams, options: Options) -> Peers:
    """Return the ranks that train the model together, after checking that they can."""
    _check_devices(model, streams.device)
    peers = Peers(options.process_group or process_group(model), streams, options.timeout)
    _check_options(peers, options)
    return peers


def _check_devices(model: nn.Module, device: torch.device) -> None:
    for name, parameter in model.named_parameters():
        # The rows of a cached table are on the host, but its cache is on the device.
        if isinstance(parameter, Weight):
            actual = parameter.rows.device
        else:
            actual = parameter.device
        # torchrec leaves an empty parameter, on any device, where a rank has no shard.
        if actual != device and (is_lazy(parameter) or parameter.numel()):
            raise ValueError(f"{name} is on {actual}, not {device}; see trainpipe.shard or model.to")


def _check_options(peers: Peers, options: Options) -> None:
    """Raise if the ranks differ in an option that decides which collectives run or what they carry."""
    own_options = {
        "prefetch": options.prefetch > 0,
        "grad_accum": options.window,
        "uneven": options.uneven,
        "clip_norm": options.clip_norm,
        "skip_nonfinite": options.skip_nonfinite,
        "scales_loss": options.scales_loss,
        "table_norms": options.table_norms,
        "staleness": options.staleness,
        "wire_dtype": options.wire_dtype,
    }
    first, *others = peers.gather(own_options)
    for rank, theirs in enumerate(others, 1):
        for name, value in theirs.items():
            if value != first[name]:
                raise ValueError(f"{name} is {first[name]} on rank 0 but {value} on rank {rank}")
