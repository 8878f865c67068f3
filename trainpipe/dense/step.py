"""The dense step: one batch forward and backward, with no communication."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from batches import tree
from trainpipe.comm.peers import Peers
from trainpipe.dense.ddp import WithoutDDP
from trainpipe.options import Options
from trainpipe.tables.discover.survey import unwrap


class Copies(NamedTuple):
    """Parameters of which each of `ranks` holds a copy, in this order. Their gradients are summed."""

    parameters: list[nn.Parameter]
    ranks: tuple[int, ...]
    group: dist.ProcessGroup | None = None  # of those ranks; None if they are all ranks, or this one alone


class DenseStep:
    """Runs a model that returns `(loss, output)`. Another kind of step overrides what differs."""

    leads = True  # this rank's rows count, and it looks up its batches' ids
    serves_unsharded = True  # every rank has the model's unsharded table modules
    recoverable = True  # the other ranks finish their batch when this one's raises

    def __init__(self, model: nn.Module, device: torch.device, options: Options) -> None:
        self.model, self.device, self.options = model, device, options
        self.touched = False  # backward has begun on the current batch
        # Set by the loop, for a step whose ranks are about to wait for one another: it serves their
        # unprepared lookups until all of them have called it.
        self.meet: Callable[[bool], None] = lambda training: None
        self.before_backward: Callable[[], None] = lambda: None  # set by the loop; a step need not call it
        self._inner = unwrap(model)
        self._without_ddp = WithoutDDP(model)
        self._forward = torch.compile(self._inner, dynamic=True) if options.compile else model
        _refuse_sharded_dense(model)

    @property
    def training(self) -> bool:
        return self._inner.training

    def connect(self, peers: Peers, parameters: Sequence[nn.Parameter]) -> list[Copies]:
        """Say which ranks share which of these dense parameters. No two entries have the same ranks."""
        ignored = self._without_ddp.rank_local() if peers.others else set()
        shared = Copies([p for p in parameters if p not in ignored], tuple(range(peers.size)))
        own = Copies([p for p in parameters if p in ignored], (peers.rank,))
        return [shared, own] if own.parameters else [shared]

    def autocast(self) -> AbstractContextManager[Any]:
        """Entered anew for each forward: it caches its casts of the weights."""
        dtype = self.options.autocast
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def run(self, batch: Any, rows: int, scale: float) -> tuple[Tensor | None, Any]:
        """The batch's loss and output. When training, add the gradient of `scale * loss`."""
        training = self.training
        with self._without_ddp, nullcontext() if training else torch.no_grad():
            try:
                with self.autocast():
                    result = self._forward(batch)
            except RuntimeError:
                if rows:
                    raise
                return None, None  # view(0, -1) and its like; the batch adds nothing anyway
            loss, output = _unpack(result, training)
            if loss is not None and training and scale:
                if not loss.requires_grad:
                    raise RuntimeError(
                        "the loss needs no gradient: it was detached, or every weight behind it is frozen; "
                        "call model.eval() to run without training"
                    )
                self.touched = True
                self.before_backward()
                (loss if scale == 1 else loss.float() * scale).backward()
        return None if loss is None else loss.detach(), _detach(output) if training else output

    def idle(self) -> tuple[Tensor | None, Any]:
        """In place of `run`, when this rank has no batch but others do."""
        return None, None


def _unpack(result: Any, training: bool) -> tuple[Tensor | None, Any]:
    pair = isinstance(result, (tuple, list)) and len(result) == 2
    if pair and isinstance(result[0], Tensor):
        return result[0].sum() if result[0].dim() else result[0], result[1]
    if not training:  # predicting needs no loss
        return None, result[1] if pair and result[0] is None else result
    found = f"a {type(result[0]).__name__} as its loss" if pair else f"a {type(result).__name__}"
    raise TypeError(f"the model's forward must return (loss, output) with a tensor as the loss, not {found}")


def _detach(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output.detach()
    attached = any(tensor.requires_grad for tensor in tree.tensors(output))
    return tree.map_tensors(Tensor.detach, output) if attached else output


def _refuse_sharded_dense(model: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(m, (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)) for m in model.modules()):
        raise NotImplementedError("FSDP is not supported: the pipeline sums whole dense gradients itself")
