"""Builds a *binding*: the objects that the training loop derives from the model and the optimizer.

A binding is a cache. When the user changes the model or the optimizer, loop.py builds a new one.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from trainpipe.comm.peers import Peers
from trainpipe.dense.parameters import DenseParameters
from trainpipe.dense.step import DenseStep
from trainpipe.engine.counters import Counters
from trainpipe.engine.fingerprint import Fingerprint
from trainpipe.engine.guard import GradientGuard
from trainpipe.engine.lockstep import Lockstep
from trainpipe.engine.lookahead import Lookahead
from trainpipe.engine.update import Updater
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.streams import Streams
from trainpipe.tables.model_tables import ModelTables


class PipelineParts(NamedTuple):
    """The objects that stay the same for as long as a pipeline lives, and that every binding shares."""

    step: DenseStep[Any]
    peers: Peers
    streams: Streams
    options: Options
    stats: Stats
    counters: Counters


class Binding:
    """The engine's parts for one state of the model and the optimizer.

    All ranks must build it together. `earlier` is the binding that it replaces.
    """

    def __init__(self, parts: PipelineParts, optimizer: Any, earlier: Binding | None) -> None:
        step, peers, streams, options, stats, counters = parts
        earlier_tables = None
        already_broadcast: set[Tensor] = set()
        if earlier is not None:
            earlier_tables = earlier.tables
            already_broadcast = set(earlier.dense.replicas.parameters)
        self.tables: ModelTables = ModelTables(
            step.model, step.tables_are_on_every_rank, optimizer, peers, streams, options, earlier_tables
        )
        self.dense: DenseParameters = DenseParameters(step, optimizer, self.tables, peers, streams)
        self.dense.replicas.broadcast(excluded=already_broadcast)
        self.updater = Updater(self.dense, self.tables, counters, peers, streams, options)
        self.lockstep = Lockstep(peers, self.tables, options, self.updater.mask_bits)
        self.lookahead = Lookahead(self.tables, self.lockstep, peers, stats, options, step.owns_batches)
        # The loader thread calls these two. The first finds a batch's ids, and the second finds the distinct
        # ids among all batches of an optimizer step.
        self.prepare_batch: Any = None
        self.prepare_window: Any = None
        if step.owns_batches:
            self.prepare_batch = self.tables.server.candidates
            if self.tables.repeats.are_dropped:
                self.prepare_window = self.tables.repeats.find_ahead
        self.guard = GradientGuard(self.dense, self.tables)
        self.fingerprint = Fingerprint(step.model, optimizer, self.tables)
        self._modules_with_buffers = [module for module in step.model.modules() if module._buffers]
        # This removes the hooks that were put on the parameters, at the latest as the binding is freed.
        self.close = weakref.finalize(self, self.dense.deferred.close)

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self._modules_with_buffers for buffer in module.buffers(recurse=False)]
