"""Records one call of a table module, and cuts the autograd graph at that call's output.

The gradient stops there, and is kept with the call until the end of the *window*, which is the batches of one
optimizer step. A *bucket* is the call's ids for one destination, and a *slice* is one feature of the call.
With a column-wise table, a feature has one slice for each shard.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainpipe.comm.flat import concat
from trainpipe.comm.peers import Pending
from trainpipe.streams import Handoff
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.routing import Request, Router
from trainpipe.tables.kernels.base import BagGradients
from trainpipe.tables.table import ShardedTable

# This input requires a gradient, which makes autograd visit Cut.
_ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class ModuleCall:
    """One call of a table module: first the ids that it requests, then their vectors, then the gradients.

    All calls of a window are answered together, by one `Lookup`.
    """

    def __init__(self, router: Router, request: Handoff[Request]) -> None:
        self.router = router
        self.request = request
        self._deliveries: list[tuple[Sequence[int], Pending[Sequence[Tensor]]]] = []
        self._pool_output: Pending[Tensor] | None = None
        self.is_in_last_batch = False  # The call belongs to the last batch of its window.
        self._gradients: list[list[Tensor]] | None = None  # Each bucket has a list of gradient pieces.
        self._reached: set[int] = set()  # The backward has reached the slices with these numbers.

    def deliver(self, buckets: Sequence[int], vectors: Pending[Sequence[Tensor]]) -> None:
        """Give some buckets their vectors, which may still be travelling until the model asks for them."""
        self._deliveries.append((buckets, vectors))

    def deliver_output(self, pool: Pending[Tensor]) -> None:
        """Give a call of one bucket a function that pools straight into a new output, which saves a copy."""
        self._pool_output = pool

    def output(self) -> list[Tensor]:
        if self._pool_output is not None:
            return [self._pool_output()]
        request = self.request.value
        by_bucket: list[Any] = [None] * len(request.buckets)
        for buckets, wait in self._deliveries:
            for bucket, vectors in zip(buckets, wait(), strict=True):
                by_bucket[bucket] = vectors
        return self.router.assemble(request, by_bucket)

    def attached_output(self) -> Sequence[Tensor]:
        """Return the output, attached to the graph so that its gradient comes back if its tables train."""
        if torch.is_grad_enabled() and any(p.parameter.requires_grad for p in self.router.collection.tables):
            return Cut.apply(_ANCHOR, self)  # type: ignore[no-any-return]
        return self.output()

    def add_gradients(self, of_output: Sequence[Tensor | None]) -> None:
        """Add the output's gradient to any earlier one, as the model may have used this input twice."""
        request = self.request.value
        gradients, reached = self.router.scatter(request, of_output)
        if self._gradients is not None:
            pairs = zip(gradients, self._gradients, strict=True)
            gradients = [[concat(new) + concat(earlier)] for new, earlier in pairs]
        elif not self.is_in_last_batch:
            # Autograd may also use this memory as a parameter's `.grad`, which the next batch will add to. So
            # it is copied, except for the buckets of a row-wise table, which have `positions` and are copies.
            gradients = [
                [torch.cat(pieces)] if bucket.positions is None else pieces
                for pieces, bucket in zip(gradients, request.buckets, strict=True)
            ]
        self._gradients = gradients
        self._reached |= reached

    def gradients(self, layout: Layout) -> list[list[BagGradients]]:
        """Return each bucket's gradient as a list of pieces. It is zeros if no backward has come."""
        by_bucket = self._gradients or [
            [bags.ids.new_zeros(len(bags.lengths), layout.widths[address], dtype=torch.float32)]
            for address, _, bags, _ in self.request.value.buckets
        ]
        reached = self.router.reached_bags(self.request.value, self._reached, like=by_bucket[0][0])
        return [
            list(map(BagGradients, pieces)) if flags is None else [BagGradients(concat(pieces), flags)]
            for pieces, flags in zip(by_bucket, reached, strict=True)
        ]

    @property
    def tables(self) -> set[ShardedTable]:
        """The tables that the call reads."""
        return self.router.tables_of(set(range(len(self.router.features))))

    def used_tables(self) -> set[ShardedTable]:
        """Return the tables that the backward has reached through this call."""
        return self.router.tables_of(self._reached)


class ShapedCall(ModuleCall):
    """A call with a vector for each id, whose outputs already have the shape that the model needs.

    `shapes` maps an output's number to that shape. A view afterwards would give each output a node of the
    graph, which costs more than its lookup.
    """

    def __init__(
        self, router: Router, request: Handoff[Request], shapes: Mapping[int, Sequence[int]]
    ) -> None:
        super().__init__(router, request)
        self._shapes = shapes

    def output(self) -> list[Tensor]:
        outputs = super().output()
        for number, shape in self._shapes.items():
            outputs[number].resize_(shape)  # It keeps its elements, and unlike a view it may be written to.
        return outputs

    def add_gradients(self, of_output: Sequence[Tensor | None]) -> None:
        super().add_gradients([each if each is None else each.flatten(0, -2) for each in of_output])


class Cut(torch.autograd.Function):
    """Ends the backward at a table module's output, and keeps the gradient for the window's one update."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, call: ModuleCall) -> tuple[Tensor, ...]:
        ctx.call = call
        # An output that was not used must not look like one with a gradient of zeros.
        ctx.set_materialize_grads(False)
        return tuple(call.output())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        is_reached = any(gradient is not None for gradient in gradients)
        # `on_backward` says whether the tables are to keep this backward's gradient.
        if is_reached and ctx.call.router.collection.on_backward():
            with torch.no_grad():
                ctx.call.add_gradients(gradients)
        return None, None
