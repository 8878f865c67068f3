"""Finding out, within seconds, whether every rank has come to the same point outside a pipeline.

A collective that one rank starts alone waits until the timeout, and cannot be taken back. So the ranks first
sign in at the rendezvous store, where a rank that stays alone can give up and leave nothing unfinished.
"""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Iterator

import torch.distributed as dist

from trainpipe.comm.deadlines import BoundedStore

PATIENCE_SECONDS = 10.0
_EVERYONE_CAME = "everyone came"
_LONGEST_PAUSE_SECONDS = 0.02

# Each meeting has a number, so that its keys in the store are its own.
_numbers: weakref.WeakKeyDictionary[dist.ProcessGroup, Iterator[int]] = weakref.WeakKeyDictionary()


def every_rank_comes() -> bool:
    """Wait for all ranks to call this, and say whether they did. All that wait get the same answer."""
    group = dist.group.WORLD
    assert group is not None
    store = BoundedStore(dist.PrefixStore("trainpipe/meeting", group.get_group_store()))
    numbers = _numbers.setdefault(group, itertools.count())
    number = next(numbers)
    while store.read(f"{number}/verdict") is not None:  # Other ranks gave this one up before we came.
        number = next(numbers)

    key = f"{number}/verdict"
    if store.add(f"{number}/arrivals") == group.size():
        verdict = store.write_first(key, _EVERYONE_CAME)
        if verdict == _EVERYONE_CAME:  # Then no rank needs the keys of the previous meeting any more.
            store.delete([f"{number - 1}/verdict", f"{number - 1}/arrivals"])
        return verdict == _EVERYONE_CAME
    start = time.monotonic()
    while (posted_verdict := store.read(key)) is None:
        waited = time.monotonic() - start
        if waited > PATIENCE_SECONDS:
            return store.write_first(key, "given up") == _EVERYONE_CAME
        time.sleep(min(waited / 4, _LONGEST_PAUSE_SECONDS))
    return posted_verdict == _EVERYONE_CAME
