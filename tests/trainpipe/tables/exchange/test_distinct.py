"""Each row travels once, wherever that is fewer bytes than pooled vectors."""

from unittest import mock

import pytest
import torch
from torch import nn

import trainpipe
from batches import Jagged
from tests.oracle import Clicks, Model, check, make_data, rank, world
from trainpipe import Table
from trainpipe.comm.peers import Peers
from trainpipe.streams import Streams
from trainpipe.tables.exchange import distinct

ROWS, DIM, BATCH = 4000, 16, 50


class OneTable(nn.Module):
    def __init__(self, pooled):
        super().__init__()
        torch.manual_seed(0)
        kind = trainpipe.EmbeddingBags if pooled else trainpipe.Embeddings
        self.tables, self.head = kind([Table("item", ROWS, DIM)]), nn.Linear(DIM, 1)

    def forward(self, batch):
        found = self.tables(batch.ids)["item"]
        vectors = found if isinstance(found, torch.Tensor) else found.values()
        return self.head(vectors.sin()).square().mean(), None


def batch_of(ids, length):
    lengths = torch.full((BATCH,), length)
    return Clicks(torch.zeros(BATCH, 1), Jagged(["item"], ids, lengths), torch.zeros(BATCH))


def floats_received(pooled, plan, k, ids, length, **options):
    """As vectors, in each window. All windows are compared with the plain loop too."""
    received, all_to_all = [], Peers.all_to_all

    def spy(peers, what, outgoing, incoming, dtype, *more):
        if dtype == torch.float32 and peers._merging is None:
            received.append(sum(map(sum, incoming)))
        return all_to_all(peers, what, outgoing, incoming, dtype, *more)

    data = [[batch_of(ids.roll(n + own), length) for n in range(3 * k)] for own in range(2)]
    with mock.patch.object(Peers, "all_to_all", spy):
        check(OneTable(pooled), data, k, plan=plan, **options)
    return received[::2]


def counts_of_rows():
    ten = torch.arange(10) * (ROWS // 10)  # half of them in each half of the table
    rare = torch.arange(20 * BATCH) * 4
    for k, prefetch in ((1, 2), (3, 2), (3, 0)):
        for pooled in (True, False):
            whole = floats_received(pooled, "table_wise", k, ten.repeat(10), 2, prefetch=prefetch)
            assert whole == [10 * DIM * rank()] * 3  # rank 0 owns the table
            assert (
                floats_received(pooled, "row_wise", k, ten.repeat(10), 2, prefetch=prefetch) == [5 * DIM] * 3
            )
    # Long bags of rare ids are cheaper pooled.
    assert floats_received(True, "table_wise", 1, rare, 20) == [BATCH * DIM * rank()] * 3
    assert floats_received(True, "table_wise", 1, rare[:0], 0) == [0] * 3


def test_a_window_gets_each_row_once_or_else_pooled_vectors(on_ranks):
    on_ranks(2, counts_of_rows)


def with_and_without_repeats():
    for plan in ("table_wise", "row_wise", "column_wise"):
        for saving, compiled in ((1.0, distinct.extension), (-1e9, distinct.extension), (-1e9, None)):
            with mock.patch.multiple(distinct, _LEAST_SAVING=saving, extension=compiled):
                check(Model(), make_data([5, 4, 3][: world()]), 2, plan=plan, clip_norm=0.1)


@pytest.mark.parametrize("ranks", [2, 3])
def test_either_way_is_exact_for_every_kind_of_bag(on_ranks, ranks):
    on_ranks(ranks, with_and_without_repeats)


def by_sorting(*arguments):
    return distinct._number_by_sorting(*arguments, Streams(torch.device("cpu")))


needs_c = pytest.mark.skipif(
    distinct.extension is None, reason="the C kernel needs a compiler at install time"
)


@pytest.mark.parametrize("number", [by_sorting, pytest.param(distinct._number_by_hashing, marks=needs_c)])
@pytest.mark.parametrize(("count", "below"), [(0, 1), (1, 1), (500, 9), (3000, 2**40)])
def test_numbering_the_distinct_ids(number, count, below):
    ids = torch.randint(below, (count,), generator=torch.Generator().manual_seed(0))
    expected = ids.unique()
    among_others, sizes = torch.cat([torch.tensor([7, 7, 1]), ids]), [3, count, 0]
    (_, rows, _), places = number(among_others, sizes, [2, len(expected), 0])
    assert torch.equal(rows.sort().values, expected) and torch.equal(rows[places[3:]], ids)
    assert not count or number(among_others, sizes, [2, len(expected) - 1, 0])[0][1] is None
