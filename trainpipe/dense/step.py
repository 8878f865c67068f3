"""Defines the *dense step*: the object through which the training loop (engine/) runs a batch's model.

`DenseStep` is the interface, and `ModelStep` implements it for an ordinary model. The other implementations
are in fully_sharded.py and stages/step.py. A *window* is the batches of one optimizer step.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from batches.containers import tree
from trainpipe.comm.loss_weights import Losses, NamedWeights, as_losses, detached, weighted_sum
from trainpipe.comm.peers import Peers
from trainpipe.dense.ddp import WithoutDDP
from trainpipe.dense.replicas import ReplicaGroup
from trainpipe.errors import RankError
from trainpipe.options import Options
from trainpipe.streams import Streams
from trainpipe.tables.adapters.wrappers import unwrap

_NOTHING_TO_DO = nullcontext()


class Forward(Protocol):
    """The result that a step's `forward` hands to its `backward`. The loop reads only this one field."""

    @property
    def adds_gradient(self) -> bool:
        """Whether `backward` adds this batch to the window's gradient."""


F = TypeVar("F", bound=Forward)


class OtherRanks(Protocol):
    """The services that the loop gives a step whose model has collectives that every rank must join."""

    def meet(self, point: int, complaint: str) -> None:
        """Wait until every rank is at the place in the forward that has the number `point`.

        If one is elsewhere, all raise an error with the text `complaint`.
        """

    def discarding_table_gradients(self) -> AbstractContextManager[None]:
        """Return the context for a backward that is to leave the tables as they are."""


class DenseStep(Protocol[F]):
    """Runs one batch through the model, in two halves. Between them the ranks exchange their status.

    Table modules may be called in `forward`, and each such call may be a collective. In `backward` they may
    only be called again with the same input, as recomputing does. A step itself sums no gradient over ranks
    and steps no weight.
    """

    @property
    def model(self) -> nn.Module: ...

    @property
    def training(self) -> bool: ...

    # This rank's rows count towards the loss, and it looks up their ids. That is false on the later stages of
    # a model that is split over ranks, which read the same rows as the first stage.
    owns_batches: bool
    # Every rank has the model's unsharded tables, so the pipeline may do their lookups for them.
    tables_are_on_every_rank: bool
    # `backward` waits for other ranks, so all must first have agreed that their `forward` is done.
    backward_needs_peers: bool
    returns_global_loss: bool  # The loss that `backward` returns is that of all ranks' batches.
    # This counts those of the model's collectives so far that even a rank without a batch takes part in.
    always_joined_collectives: int

    def replica_groups(self, parameters: Sequence[nn.Parameter]) -> list[ReplicaGroup]:
        """Return which ranks share which of these dense parameters. No two groups have the same ranks."""

    def sharded_parameters(self) -> dict[Tensor, float]:
        """Map each parameter whose gradient FSDP2 averages over the ranks to the number it divides by."""

    def running(self, others: OtherRanks) -> AbstractContextManager[None]:
        """Return the context for one batch's forward and backward."""

    def forward(self, batch: Any, rows: int, scale: float) -> F:
        """Run the forward of a batch.

        `scale` is the share of this batch's loss in the window's gradient. As NamedWeights, it has a
        share for each named loss.
        """

    def idle(self) -> F:
        """Run in place of `forward`, when this rank has no batch but others do."""

    def backward(self, forward: F) -> tuple[Losses | None, Any]:
        """Finish the batch, in training or evaluation, and return its loss and its output, detached."""


class ModelForward(NamedTuple):
    """The loss and the output that an ordinary model's forward returned."""

    loss: Losses | None = None
    output: Any = None
    scaled: Tensor | None = None  # This is the loss times its share, if there is anything to differentiate.

    @property
    def adds_gradient(self) -> bool:
        return self.scaled is not None


class ModelStep:
    """The step of a model that maps a batch to `(loss, output)`. `call` may stand in for its forward."""

    owns_batches = True
    tables_are_on_every_rank = True
    backward_needs_peers = False
    returns_global_loss = False
    always_joined_collectives = 0

    def __init__(
        self, model: nn.Module, peers: Peers, streams: Streams, options: Options, call: Any = None
    ) -> None:
        self.model = model
        self._peers = peers
        self._device = streams.device
        self._dtype = options.autocast
        self._inner = unwrap(model)
        self._without_ddp = WithoutDDP(model)
        self._call = model if call is None else call
        self._has_warned = False
        if options.compile:
            self._call = torch.compile(self._inner if call is None else call, dynamic=True)

    @property
    def training(self) -> bool:
        return self._inner.training

    def replica_groups(self, parameters: Sequence[nn.Parameter]) -> list[ReplicaGroup]:
        if self._peers.others:
            ignored = self._without_ddp.rank_local()
        else:
            ignored = set()
        shared = ReplicaGroup([p for p in parameters if p not in ignored], tuple(range(self._peers.size)))
        unshared = ReplicaGroup([p for p in parameters if p in ignored], ranks=(self._peers.rank,))
        if unshared.parameters:
            return [shared, unshared]
        return [shared]

    def sharded_parameters(self) -> dict[Tensor, float]:
        return {}

    def running(self, others: OtherRanks) -> AbstractContextManager[None]:
        return _NOTHING_TO_DO

    def forward(self, batch: Any, rows: int, scale: float) -> ModelForward:
        training = self.training
        with self._without_ddp, nullcontext() if training else torch.no_grad():
            try:
                with autocast(self._device, self._dtype):
                    result = self._call(batch)
            except RuntimeError as error:
                # RankError and NotImplementedError are RuntimeErrors too, but no empty batch causes those.
                if rows or isinstance(error, (RankError, NotImplementedError)):
                    raise
                # Code like view(0, -1) fails on an empty batch, which adds nothing anyway.
                return ModelForward()
            loss, output = _unpack(result, training)
            if training and isinstance(result[0], Tensor) and result[0].dim():
                self._warn_of_predictions(result[0], rows)
        if loss is None or not (training and scale):
            return ModelForward(loss, output)
        needs_no_scaling = isinstance(loss, Tensor) and scale == 1 and not isinstance(scale, NamedWeights)
        if needs_no_scaling:
            scaled = cast(Tensor, loss)
        else:
            scaled = weighted_sum(loss, scale)
        if not scaled.requires_grad:
            raise RuntimeError(
                "the loss needs no gradient: it was detached, or every weight behind it is frozen; "
                "call model.eval() to run without training"
            )
        return ModelForward(loss, output, scaled)

    def _warn_of_predictions(self, loss: Tensor, rows: int) -> None:
        """Warn once if the loss looks like predictions.

        Predictions have a number for each row, as few losses do, and their sum would be minimised silently.
        """
        if not self._has_warned and rows and loss.numel() > 1 and loss.numel() % rows == 0:
            self._has_warned = True
            warnings.warn(
                f"the forward's first result is taken for its loss, but has the shape {list(loss.shape)} for "
                f"{rows} rows, so its sum is minimised. If it holds predictions, return (loss, predictions) "
                "instead, as custom_model_fwd can; if it holds losses, sum them yourself",
                stacklevel=2,
            )

    def idle(self) -> ModelForward:
        return ModelForward()

    def backward(self, forward: ModelForward) -> tuple[Losses | None, Any]:
        loss, output, scaled = forward
        if loss is None:
            return None, output
        if scaled is not None:
            with self._without_ddp:  # Activation checkpointing runs parts of the forward again.
                scaled.backward()
        if self.training:
            output = _detach(output)
        return detached(loss), output


def autocast(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Return an autocast context. Enter a new one for each forward, since it caches the weights' casts."""
    if dtype is None:
        return nullcontext()
    return torch.autocast(device.type, dtype)


def _unpack(result: Any, training: bool) -> tuple[Losses | None, Any]:
    """Split what the model returned into its loss, if it has one, and its output."""
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    # Outside training, a dict of predictions may stand first in a pair too.
    predictions = is_pair and not training and isinstance(result[0], dict) and not _are_all_scalars(result[0])
    if is_pair and not predictions and (loss := as_losses(result[0])) is not None:
        return loss, result[1]
    if training:
        if is_pair:
            found = f"a {type(result[0]).__name__} as its loss"
        else:
            found = f"a {type(result).__name__}"
        raise TypeError(
            f"the model's forward must return (loss, output) with a tensor as the loss, not {found}; "
            "several losses go in a dict"
        )
    # Predicting needs no loss.
    if is_pair and result[0] is None:
        return None, result[1]
    return None, result


def _are_all_scalars(values: dict[str, Any]) -> bool:
    return all(isinstance(value, Tensor) and not value.dim() for value in values.values())


def _detach(output: Any) -> Any:
    """Detach the output's tensors. An output with nothing to detach is returned as the same object."""
    if isinstance(output, Tensor):
        return output.detach()
    if any(tensor.requires_grad for tensor in tree.tensors(output)):
        return tree.map_tensors(Tensor.detach, output)
    return output
