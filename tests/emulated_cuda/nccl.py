"""NCCL process groups on the emulated device. gloo carries the bytes.

As with the real one, such a group takes no CPU tensor, runs its collectives on a stream of its own, and
`wait()` orders the current stream after them. Unlike it, `wait()` also blocks until the values are there,
or the group is aborted; that stands for the host's next read.

Work whose peer is lost never finishes, as on one host. With the variable that `REMOTE_PEERS` names set, it
fails as it does between hosts: it then calls itself completed, and only its result tells of the error.
"""

import contextlib
import datetime
import functools
import os
import time
import types
import warnings
import weakref

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map

from tests.emulated_cuda.monitor import monitor
from tests.emulated_cuda.operators import on_host, tensors_in

# The operators of torch.ops.c10d. All but `send` write their first argument.
_OPERATORS = (
    "allreduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "alltoall_base_",
    "send",
    "recv_",
    "barrier",
)
# The methods of ProcessGroup whose Work the caller gets to wait for.
_METHODS = ("allreduce", "broadcast", "allgather", "all_to_all_single", "send", "recv")
REMOTE_PEERS = "EMULATED_NCCL_REMOTE_PEERS"
_library = torch.library.Library("c10d", "IMPL")
_streams = weakref.WeakKeyDictionary()
_aborted = weakref.WeakSet()


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    """torch registers it for the device `cuda` alone."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def _abort(group):
    """As on NCCL, whoever waits for unfinished work goes on, with garbage. gloo's own abort does nothing."""
    _aborted.add(group)
    backend = group._get_backend(torch.device("cuda"))
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):  # a receive that times out closes the connections
            backend.recv([torch.empty(1)], peer, 2**30).wait(datetime.timedelta(milliseconds=1))


def _for_the_host(group):
    """A group that sends CPU tensors through the backend which `group` has for the device."""
    backend = group._get_backend(torch.device("cuda"))
    shadow = dist.ProcessGroup(group.get_group_store(), group.rank(), group.size())
    shadow._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return shadow


def _through_the_host(name, *args):
    given = tensors_in(args)
    written = [] if name == "send" else tensors_in(args[0])
    aliases = {id(tensor): on_host(tensor) for tensor in given}
    originals = {id(aliases[id(tensor)]): tensor for tensor in given}
    if any(not tensor.is_cuda for tensor in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got some on the CPU")

    def swap(value):
        if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
            return _for_the_host(dist.ProcessGroup.unbox(value)).boxed()
        return aliases.get(id(value), value)

    monitor.ran(name, given[0].device, given, written)
    result = getattr(torch.ops.c10d, name).default(*tree_map(swap, args))
    return tree_map(lambda value: originals.get(id(value), value), result)


class Work:
    """Like NCCL's, it keeps its tensors alive until it has been waited for, or else until it is done."""

    def __init__(self, work, group, tensors):
        self._group, stream = group, _streams[group]
        self._work, self._stream, self._done, self._tensors = work, stream, stream.record_event(), tensors

    def __del__(self):
        for tensor in self._tensors:
            tensor.record_stream(self._stream)

    def wait(self, *args, **kwargs):
        try:
            self._work.wait(*args, **kwargs)
        except RuntimeError:
            if args or kwargs:  # the caller asked for a timeout
                raise
            while self._group not in _aborted:  # NCCL notices no dead peer
                time.sleep(0.01)
        torch.cuda.current_stream(self._stream.device).wait_event(self._done)
        self._tensors = []
        return True

    def _has_failed(self):
        try:
            return self._work.is_completed() and not self._work.wait()
        except RuntimeError:
            return True

    def is_completed(self):
        return self._work.is_completed() and (REMOTE_PEERS in os.environ or not self._has_failed())

    def get_future_result(self):
        result = torch.futures.Future()
        if self.is_completed():
            result.set_result(2 if self._has_failed() else 0)  # WorkResult.COMM_ERROR, or SUCCESS
        return result

    def __getattr__(self, name):
        return getattr(self._work, name)


def _on_its_own_stream(method):
    @functools.wraps(method)
    def issue(group, *args, **kwargs):
        tensors = [tensor for tensor in tensors_in(args) if tensor.is_cuda]
        if not tensors:
            return method(group, *args, **kwargs)
        device = tensors[0].device
        if group not in _streams:
            _streams[group] = torch.cuda.Stream(device)
        _streams[group].wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(_streams[group]):
            return Work(method(group, *args, **kwargs), group, tensors)

    return issue


def install():
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        for name in _OPERATORS:
            _library.impl(name, functools.partial(_through_the_host, name), "CUDA")
    dist.ProcessGroup.abort = _abort
    dist.ProcessGroupGloo._group_start = dist.ProcessGroupGloo._group_end = lambda backend: None
    for name in _METHODS:
        setattr(dist.ProcessGroup, name, _on_its_own_stream(getattr(dist.ProcessGroup, name)))
