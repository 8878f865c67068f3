"""The thread that watches NCCL's work must not keep that work's buffers."""

import weakref

from trainpipe.comm import nccl


class Work:
    """Stands for a collective and its buffers."""

    def __init__(self, done):
        self.done = done

    def is_completed(self):
        return self.done

    def on_delay(self, number, waited, timeout):
        pass


def test_finished_work_is_let_go_at_the_next_collective_and_the_rest_at_the_end(monkeypatch):
    monkeypatch.setattr(nccl, "_POLL_SECONDS", 3600)
    first, second = Work(False), Work(False)
    owner, alive = Work(True), weakref.WeakSet([first, second])
    watcher = nccl.NcclWatcher(owner.on_delay, owner.on_delay)
    watcher.watch(first.is_completed, 1, 10.0)
    first.done = True
    watcher.watch(second.is_completed, 2, 10.0)
    del first, second
    assert [work.done for work in alive] == [False] and watcher.is_busy()
    watcher.stop()
    assert not alive
