"""What overlaps what, and how many collectives a window takes: by order of events, with no clock."""

import functools
import threading
from unittest import mock

import torch

from tests.oracle import Model, build, make_data, rank
from trainpipe.comm.peers import Peers
from trainpipe.testing import run_ranks


def events_of(k, count=12, **options):
    events, read = [], [threading.Event() for _ in range(count)]
    all_to_all, exchange = Peers.all_to_all, Peers.tell

    def spy(peers, what, outgoing, incoming, dtype, *more):
        wait = all_to_all(peers, what, outgoing, incoming, dtype, *more)
        if peers._merging is not None:  # It leaves later, as a part of another.
            return wait
        kind = "ids" if dtype == torch.int64 else "floats"
        events.append(f"{kind} sent")

        @functools.cache
        def result():
            arrived = wait()
            events.append(f"{kind} awaited")
            return arrived

        return result

    def tell(*arguments):
        events.append("header sent")
        return exchange(*arguments)

    class Announces(Model):
        def forward(self, batch):
            n = events.count("forward")
            assert read[min(n + 2 * k, count - 1)].wait(30)  # the window after next is loading
            events.append("forward")
            result = super().forward(batch)
            events.append("forward done")
            return result

    def loader():
        for n, batch in enumerate(make_data([count] * 2)[rank()]):
            read[n].set()
            yield batch

    pipeline = build(Announces(), plan="table_wise", grad_accum=k, **options)
    with mock.patch.multiple(Peers, all_to_all=spy, tell=tell):
        list(pipeline.run(loader()))
    return events


def positions(events, name):
    return [n for n, event in enumerate(events) if event == name]


def on_ranks():
    for k in (1, 4):
        events = events_of(k)
        forwards, sent, awaited = (positions(events, e) for e in ("forward", "ids sent", "ids awaited"))
        assert len(sent) == len(awaited) == 12 // k
        for window in range(1, 12 // k):
            # A window's ids are in flight during all of the dense work of the window before it.
            assert sent[window] < forwards[(window - 1) * k] <= forwards[window * k - 1] < awaited[window]
        assert events.count("floats sent") == 2 * (12 // k)  # the vectors; their gradients and the dense ones
        assert 12 <= events.count("header sent") <= 12 + 3

    events = events_of(1, staleness=1)
    for forward in positions(events, "forward done")[:-1]:  # the next window's vectors are in flight too
        assert events[:forward].count("floats sent") == events[:forward].count("floats awaited") + 1


def test_loading_exchange_and_dense_work_overlap():
    run_ranks(on_ranks, 2)
