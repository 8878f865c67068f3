"""Sums large dense gradients in buckets, while the window's last backward is still running.

A *window* is the batches of one optimizer step. As in DDP, a *bucket* is a group of gradients that share one
all-reduce.

    backward      [ layer 4 ][ layer 3 ][ layer 2 ][ layer 1 ]
    collectives              [ bucket  ][ bucket  ][ bucket  ][ table gradients ][ the rest ]
    update                                                                       [ tables   ][ dense ]

Every rank sends the same buckets in the same order, whichever branches its model takes. A bucket that still
lacks a gradient is sent as the backward ends. The rest are the gradients in no bucket. They are ready last,
and are sent after the tables' gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from trainpipe.comm.peers import Peers, Pending

BUCKET_BYTES = 1 << 23
Bucket = list[nn.Parameter]


def early_buckets(parameters: Sequence[nn.Parameter]) -> list[Bucket]:
    """Group the parameters into buckets from the last one back, as their gradients tend to arrive.

    No bucket has the first parameter, whose gradient comes last and so has no backward left to overlap with.
    A bucket is one flat tensor, so only parameters of the last one's dtype are taken.
    """
    buckets: list[Bucket] = []
    filling: Bucket = []
    for parameter in reversed(parameters[1:]):
        if parameter.dtype == parameters[-1].dtype:
            filling.append(parameter)
        if sum(each.nbytes for each in filling) >= BUCKET_BYTES:
            buckets.append(filling)
            filling = []
    return buckets


class EarlySums:
    """The bucketed sums of one window.

    `start` begins a bucket's all-reduce. It returns a function that waits, and puts the sums in `.grad`.
    """

    def __init__(self, buckets: list[Bucket], start: Callable[[Bucket], Pending[None]], peers: Peers) -> None:
        self._buckets = buckets
        self._start = start
        self._peers = peers
        self.parameters = {parameter for bucket in buckets for parameter in bucket}
        # For each bucket, these are the parameters whose gradients have not arrived yet.
        self._missing = [{p for p in bucket if p.requires_grad} for bucket in buckets]
        self._started: list[Pending[None]] = []
        # Each entry has a parameter, the gradient that was sent, and that gradient's version.
        self._sent: list[tuple[nn.Parameter, Tensor | None, int]] = []

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        """Return the context for the backward, which starts each bucket as its gradients become ready."""
        with ExitStack() as hooks:
            for missing in self._missing:
                for parameter in missing:
                    hook = functools.partial(self._arrived, missing)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield
        while len(self._started) < len(self._buckets):
            self._start_next()

    def _arrived(self, missing: set[nn.Parameter], parameter: nn.Parameter) -> None:
        """Note that a gradient is ready, and start the buckets that are now complete.

        On a GPU this runs on autograd's thread, while the training thread waits for it.
        """
        missing.discard(parameter)
        while len(self._started) < len(self._buckets) and not self._missing[len(self._started)]:
            self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[len(self._started)]
        self._sent += [(p, p.grad, 0 if p.grad is None else p.grad._version) for p in bucket]
        self._started.append(self._start(bucket))

    def confirm(self) -> Pending[None]:
        """Check, after the backward, that the sums are still valid. Return the function that waits for them.

        A gradient can grow after it has been sent, because reentrant checkpointing adds to a shared weight's
        gradient once for each use. Then all ranks sum again.
        """
        grew = any(
            p.grad is not gradient or (gradient is not None and gradient._version != version)
            for p, gradient, version in self._sent
        )
        wait_for_answers = self._peers.tell("confirming the sums of gradients", [[grew]] * self._peers.size)

        def finish() -> None:
            grew_anywhere = any(row[0] for row in wait_for_answers())
            sums = self._started
            if grew_anywhere:
                sums = list(map(self._start, self._buckets))
            for wait in sums:
                wait()

        return finish
