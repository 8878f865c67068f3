"""Routes a module's input into bags for each fused table, and assembles their vectors into its output.

This is the requesting rank's side, and all of it runs on the device. The host gets the sizes and errors that
it needs through `Streams.read`.

A *fused* table is several shards that share one lookup and one update. A *bucket* is the bags for one of
them. A *slice* is one feature read through one range of a table's columns, and a *route* is the slices that
travel as one tensor (routes.py).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batches.containers import tree
from trainpipe.comm.flat import concat
from trainpipe.tables.adapters.collection import Collection
from trainpipe.tables.config import Output, outputs_of
from trainpipe.tables.exchange.features import Features, feature_of_each_id, select
from trainpipe.tables.exchange.ids import IdTranslator
from trainpipe.tables.exchange.layout import Layout
from trainpipe.tables.exchange.routes import Bucket, Route, Slice
from trainpipe.tables.kernels.base import Bags, split_bags
from trainpipe.tables.table import ShardedTable


class Request(NamedTuple):
    """One input of a table module, bucketized."""

    buckets: list[Bucket]
    sizes: tuple[int, ...]  # This has the number of bags of each slice.
    per_id: bool  # Every id is a bag of its own.
    by_row: bool  # The bags go row by row instead of slice by slice, so their vectors are already the output.
    features: int  # If one bucket makes all of the pooled output, this counts its features. Else it is 0.

    def same_as(self, other: Request) -> bool:
        pairs = zip(tree.tensors(self.buckets), tree.tensors(other.buckets), strict=True)
        return self[1:] == other[1:] and all(torch.equal(*pair) for pair in pairs)


class Router:
    """Translates between one table module's inputs and outputs, and the buckets of the fused tables.

    `outputs` are by default those of the module.
    """

    def __init__(
        self, collection: Collection, number: int, layout: Layout, check: bool, outputs: Sequence[Output] = ()
    ) -> None:
        self.collection = collection
        self.streams = layout.streams
        self.outputs = outputs or outputs_of([table.config for table in collection.tables])
        by_name = {table.name: table for table in collection.tables}
        in_output = [
            Slice(index, feature, by_name[config.name], width, shards)
            for index, (_, feature, config) in enumerate(self.outputs)
            for width, shards in layout.columns(number, config.name)
        ]
        by_route: dict[object, list[int]] = defaultdict(list)
        for index, each in enumerate(in_output):
            by_route[each.route].append(index)
        order: list[int] = []
        self._routes = []
        for indices in by_route.values():
            self._routes.append(Route([in_output[index] for index in indices], len(order), self.streams))
            order += indices

        # From here on, slices are numbered in the order of travel.
        self._slices = [in_output[index] for index in order]
        self._left_to_right = sorted(range(len(order)), key=order.__getitem__)
        self._of_output: list[list[int]] = [[] for _ in self.outputs]
        for index in self._left_to_right:
            self._of_output[self._slices[index].output].append(index)
        self.features = [each.feature for each in self._slices]
        # This has the output of each of `features`.
        self.outputs_in_order = [each.output for each in self._slices]
        shifts = [shift for route in self._routes for shift in route.shifts]
        self._translator = IdTranslator(self._slices, shifts, check, self.streams)
        self._tags = None
        if any(route.is_mapped for route in self._routes):
            self._tags = torch.tensor([tag for route in self._routes for tag in route.tags])
        self._means = torch.tensor([each.table.config.pooling == "mean" for each in self._slices])[:, None]
        self._one_bucket = len(self._routes) == 1 and not self._routes[0].row_wise
        self._has_weights = collection.has_id_weights

    def bucketize(self, jagged: Any, per_id: bool) -> Request:
        """Turn a jagged tensor into a request, or raise BatchError.

        This needs no weights and no other rank, so it can run ahead.
        """
        weighted = self.collection.weighted and not per_id
        return self.route(select(jagged, self.features, weighted, self.streams), per_id)

    def route(self, features: Features, per_id: bool) -> Request:
        """Divide the features, in the order of `self.features`, into buckets for the fused tables."""
        ids = self._translator.translate(features)
        weights = self._id_weights(features, per_id)
        if per_id:
            lengths, sizes = features.present or (torch.ones_like(ids), features.counts)
        else:
            # This is a copy, like the ids and weights, as the model may write to its batch before the update.
            lengths = features.lengths.flatten().clone()
            sizes = [features.lengths.shape[1]] * len(self._slices)
        by_row = self._one_bucket and features.single and not per_id
        if by_row:
            ids = _transposed(ids, sizes[0])
            if weights is not None:
                weights = _transposed(weights, sizes[0])
        id_counts = [sum(features.counts[route.slices]) for route in self._routes]
        bag_counts = [sum(sizes[route.slices]) for route in self._routes]
        one_id_each = features.single or (per_id and features.present is None)
        tags = self._tags_by_route(features, by_row, id_counts)
        buckets: list[Bucket] = []
        for number, bags in enumerate(split_bags(Bags(ids, lengths, weights), bag_counts, id_counts)):
            route = self._routes[number]
            if route.is_mapped:
                bags = bags._replace(ids=torch.stack([bags.ids, tags[number]], 1))
            if route.row_wise:
                buckets += route.bucketize(number, bags, one_id_each)
            else:
                buckets.append(Bucket(route.addresses[0], number, bags))
        in_one_bucket = 0
        if self._one_bucket and not per_id:
            in_one_bucket = len(self._slices)
        return Request(buckets, tuple(sizes), per_id, by_row, in_one_bucket)

    def _tags_by_route(self, features: Features, by_row: bool, id_counts: list[int]) -> Sequence[Tensor]:
        """Return the tag of each id of each route, or nothing if the module has no mapped table."""
        if self._tags is None:
            return ()
        slice_of_id = feature_of_each_id(features.counts, self.streams)
        tags = self.streams.put(self._tags).index_select(0, slice_of_id)
        if by_row:
            tags = _transposed(tags, features.lengths.shape[1])
        return tags.split_with_sizes(id_counts)

    def _id_weights(self, features: Features, per_id: bool) -> Tensor | None:
        """Return each id's weight, if the module has any. A mean is a sum with weights of 1 / length."""
        if not self._has_weights:
            return None
        if per_id:
            return torch.ones_like(features.ids, dtype=torch.float32)
        if features.weights is not None:
            return features.weights.clone()
        of_bag = (1 / features.lengths).where(self.streams.put(self._means), 1.0)
        return of_bag.view(-1).repeat_interleave(features.lengths.view(-1), output_size=len(features.ids))

    def assemble(self, request: Request, vectors: Sequence[Tensor]) -> list[Tensor]:
        """Build the module's output from each bucket's vectors.

        That is one `[rows, total dim]` tensor, or for a request per id, one `[ids, dim]` tensor for each
        output.

        The tensors are new ones, so that the model may write to them and still ask again.
        """
        if request.by_row:
            return [vectors[0].view(request.sizes[0], -1).clone()]
        one_slice_each = request.per_id and len(self._slices) == len(self.outputs)
        by_route: list[list[tuple[Bucket, Tensor]]] = [[] for _ in self._routes]
        for bucket, of_bucket in zip(request.buckets, vectors, strict=True):
            by_route[bucket.route].append((bucket, of_bucket))
        by_slice: list[Tensor] = []
        for route, own in zip(self._routes, by_route, strict=True):
            sizes = request.sizes[route.slices]
            if route.row_wise:
                pooled = _from_all_owners(own, sum(sizes), request.per_id)
            else:
                _, pooled = own[0]
                if one_slice_each:  # No `cat` follows, which would copy it.
                    pooled = pooled.clone()
            # These must not be views, as autograd lets nobody write to views that one function returns
            # together.
            by_slice += [pooled] if len(sizes) == 1 else pooled.unsafe_split_with_sizes(sizes)
        if one_slice_each:
            return [by_slice[n] for (n,) in self._of_output]
        return [
            torch.cat([by_slice[n] for n in slices], dim=1) for slices in self._slices_of_results(request)
        ]

    def _slices_of_results(self, request: Request) -> list[list[int]]:
        if request.per_id:
            return self._of_output
        return [self._left_to_right]

    def scatter(
        self, request: Request, gradients: Sequence[Tensor | None]
    ) -> tuple[list[list[Tensor]], set[int]]:
        """Reverse `assemble`: return each bucket's gradient in pieces, and the slices that were reached.

        The pieces may be views. The other slices get zeros, because the sizes of what travels have been
        announced.
        """
        trained = {n for n, each in enumerate(self._slices) if each.table.parameter.requires_grad}
        like = next(gradient for gradient in gradients if gradient is not None)
        if request.by_row:
            by_slice = like.unflatten(1, (len(self._slices), -1))
            if len(trained) < len(self._slices):
                columns = enumerate(by_slice.unbind(1))
                zeros = torch.zeros_like(by_slice[:, 0])
                by_slice = torch.stack([g if n in trained else zeros for n, g in columns], 1)
            return [[by_slice.flatten(0, 1)]], trained
        reached: dict[int, Tensor] = {}
        for slices, gradient in zip(self._slices_of_results(request), gradients, strict=True):
            if gradient is not None:
                widths = [self._slices[n].width for n in slices]
                pieces: Sequence[Tensor]
                if len(slices) == 1:
                    pieces = [gradient]
                else:
                    pieces = gradient.split_with_sizes(widths, dim=1)
                reached |= {n: piece for n, piece in zip(slices, pieces, strict=True) if n in trained}
        if len(reached) == len(self._slices):
            zero = like  # It will not be used, so this spares a launch.
        else:
            zero = like.new_zeros(())
        filled = [
            reached[n] if n in reached else zero.expand(request.sizes[n], each.width)
            for n, each in enumerate(self._slices)
        ]
        return self._by_bucket(request, filled), set(reached)

    def reached_bags(self, request: Request, reached: set[int], like: Tensor) -> Sequence[Tensor | None]:
        """Return each bucket's flags, which are 1 for the bags of `reached` slices, or None if all are."""
        if len(reached) == len(self._slices):
            return [None] * len(request.buckets)
        zero = like.new_zeros(())
        one = like.new_ones(())
        flags = [(one if n in reached else zero).expand(size) for n, size in enumerate(request.sizes)]
        if request.by_row:
            return [torch.stack(flags, 1).view(-1)]
        return list(map(torch.cat, self._by_bucket(request, flags)))

    def _by_bucket(self, request: Request, by_slice: list[Tensor]) -> list[list[Tensor]]:
        row_wise = {
            n: concat(by_slice[route.slices]) for n, route in enumerate(self._routes) if route.row_wise
        }
        return [
            by_slice[self._routes[route].slices]
            if positions is None
            else [row_wise[route].index_select(0, positions)]
            for _, route, _, positions in request.buckets
        ]

    def tables_of(self, slices: set[int]) -> set[ShardedTable]:
        return {self._slices[n].table for n in slices}


def _from_all_owners(parts: list[tuple[Bucket, Tensor]], bags: int, per_id: bool) -> Tensor:
    """Add up the owners' vectors of a row-wise route. One owner's positions are distinct, so none race."""
    like = parts[0][1]
    if per_id and sum(len(vectors) for _, vectors in parts) == bags:  # Each bag has one id, and so one owner.
        sums = like.new_empty(bags, like.shape[1])
        put = Tensor.index_copy_
    else:
        sums = like.new_zeros(bags, like.shape[1])
        put = Tensor.index_add_  # type: ignore[assignment]
    for bucket, vectors in parts:
        assert bucket.positions is not None
        put(sums, 0, bucket.positions, vectors)
    return sums


def _transposed(values: Tensor, rows: int) -> Tensor:
    """Reorder values that go slice by slice, with one for each row, to go row by row."""
    return values.view(-1, rows).t().contiguous().view(-1)
