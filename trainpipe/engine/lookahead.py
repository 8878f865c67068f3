"""What runs ahead of what.

    loader thread   window n+2   read, transform, copy to the device, check and route the ids
    exchange        window n+1   announced as window n-1 closes; its ids travel while n runs
    compute         window n     one lookup; a forward and backward a turn; one update

Every rank passes the same points in the same order, whatever its loader does.
"""

from __future__ import annotations

import functools

from trainpipe.comm.peers import Peers
from trainpipe.engine.lockstep import Header, Lockstep, Point
from trainpipe.feed.source import Group, Source
from trainpipe.options import Options
from trainpipe.stats import Stats
from trainpipe.tables.engine import Tables


class Schedule:
    def __init__(
        self, tables: Tables, lockstep: Lockstep, peers: Peers, stats: Stats, options: Options, leads: bool
    ) -> None:
        self._tables, self._lockstep, self._peers, self._stats = tables, lockstep, peers, stats
        self._options, self._leads = options, leads
        # Alone there is nothing to exchange, and so no reason to wait for the next window.
        self._looks_ahead = bool(options.staleness or (peers.others and options.prefetch))
        self._windows = 0

    @property
    def version(self) -> int:
        """Of the weights. A stale lookup is good for the next version, so a load skips that one."""
        return self._windows + 2 * sum([collection.loads for collection in self._tables.found.collections])

    def window_ended(self) -> None:
        self._windows += 1

    def current(self, source: Source, size: int, training: bool) -> Group:
        """The group whose turn it is, looked up on the current weights."""
        group = source.front(size, training, self.version) or self._announce(source, size, training)
        if group.turns and not group.turn:
            self._open(source, group)
        return group

    def propose(self, source: Source, training: bool) -> Group | None:
        """The group to announce in the header that ends the current one, if one is due."""
        if not (self._looks_ahead and source.groups[-1].turns):
            return None
        return self._take(source, self._full(training), training)

    def before_update(self, source: Source) -> None:
        """A stale lookup starts as the window before it opens, so its ids travel during this update."""
        for group in source.groups if self._options.staleness else ():
            self._send(source, group)

    def _open(self, source: Source, group: Group) -> None:
        self._send(source, group)
        if self._looks_ahead and len(source.groups) == 1:
            self._announce(source, self._full(group.training), group.training)
        self._start(source, group, self.version)
        if self._tables.layout.exchanged:
            with self._stats.timed("exchange", source.next_index):
                group.lookup.finish()
        if len(source.groups) > 1:
            following = source.groups[1]
            self._send(source, following)
            if self._options.staleness and group.training and following.turns:
                self._start(source, following, self.version + 1)

    def _send(self, source: Source, group: Group) -> None:
        if group.turns and self._tables.layout.exchanged:
            index = group.items[0].index if group.items else source.next_index
            with self._stats.timed("exchange", index):
                group.lookup.send(functools.partial(self._stats.add, "exchange", index, hidden=True))

    def _start(self, source: Source, group: Group, version: int) -> None:
        if group.version is None:
            group.version = version
            if self._tables.all:
                with self._stats.timed("lookup", source.next_index):
                    self._tables.refresh()
                    group.lookup.receive()
                    group.lookup.start()

    def _full(self, training: bool) -> int:
        """An evaluation looks up batch by batch, as its caller may change weights between any two."""
        return self._options.window if training else 1

    def _announce(self, source: Source, size: int, training: bool) -> Group:
        group = self._take(source, size, training)
        if self._peers.others:
            self._lockstep.meet(Header(Point.STARTING_AN_ITERATOR, training), 0, group)
        return group

    def _take(self, source: Source, size: int, training: bool) -> Group:
        with self._stats.timed("data", source.next_index):
            items = source.take(size, training, self._while_waiting)
        calls = [call for item in items for prepared in item.prepared for call in prepared.renew()]
        weight = sum([item.weight for item in items]) * self._leads
        failing = len(items) - 1 if items and items[-1].failure(training) else None
        source.groups.append(
            Group(items, size, training, self._tables.lookup(calls), len(items), weight, failing)
        )
        return source.groups[-1]

    def _while_waiting(self, seconds: float) -> None:
        self._peers.check()
        if seconds > self._options.timeout:
            raise TimeoutError(f"the loader gave no batch within the timeout of {self._options.timeout:g} s")
