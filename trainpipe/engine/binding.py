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


class Lasting(NamedTuple):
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

    def __init__(self, lasting: Lasting, optimizer: Any, earlier: Binding | None) -> None:
        step, peers, streams, options, stats, counters = lasting
        before = None
        if earlier is not None:
            before = earlier.tables
        self.tables: ModelTables = ModelTables(
            step.model, step.serves_unsharded, optimizer, peers, streams, options, before
        )
        self.dense: DenseParameters = DenseParameters(step, optimizer, self.tables, peers, streams)
        self.dense.replicas.broadcast(but_for=set(earlier.dense.replicas.parameters) if earlier else set())
        self.updater = Updater(self.dense, self.tables, counters, peers, streams, options)
        self.lockstep = Lockstep(peers, self.tables, options, self.updater.mask_bits)
        self.lookahead = Lookahead(self.tables, self.lockstep, peers, stats, options, step.leads)
        # The loader thread does these for the tables: the first to each batch, the second to each window.
        self.preparations: tuple[Any, Any] = None, None
        if step.leads:
            repeats = self.tables.repeats
            self.preparations = (
                self.tables.server.candidates,
                repeats.find_ahead if repeats.are_dropped else None,
            )
        self.guard = GradientGuard(self.dense, self.tables)
        self.fingerprint = Fingerprint(step.model, optimizer, self.tables)
        self._buffered = [module for module in step.model.modules() if module._buffers]
        self.close = weakref.finalize(self, self.dense.deferred.close)

    def buffers(self) -> list[Tensor]:
        return [buffer for module in self._buffered for buffer in module.buffers(recurse=False)]
