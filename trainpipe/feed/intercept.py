"""Notices the operations that the loader thread must not run while the training thread is running.

There are two kinds. A draw from torch's global generator would race with dropout, and a collective would pair
up with one that the training thread of another rank has issued. Both kinds pass through torch's dispatcher,
so a kernel is registered for each such operator under a dispatch key that only the loader thread switches on.
Every other operator falls through that key in C++. A TorchDispatchMode would see the same calls, but it would
send all of the loader's tensor operations through Python.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

# torch has no spare dispatch key but this one, under which it registers nothing. CustomRNGKeyId would not do:
# it counts as a backend, so generic kernels would run in place of the device's own.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_this_thread = threading.local()


def before_draw_or_collective(callback: Callable[[], None]) -> None:
    """Call `callback` once, before this thread's next global draw or collective. It may block or raise."""
    _this_thread.callback = callback
    _switch_key(on=True)


@functools.cache
def register_kernels() -> list[torch.library.Library]:
    """Register the kernels, once for the process. They last as long as the cache keeps their libraries."""
    # The library "_" stands for all namespaces at once.
    libraries = {name: torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d")}
    libraries["_"].fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for schema in torch._C._jit_get_all_schemas():
        if _draws_or_communicates(schema):
            namespace, name = schema.name.split("::")
            overloads = getattr(getattr(torch.ops, namespace), name)
            operator = getattr(overloads, schema.overload_name or "default")
            libraries[namespace].impl(operator, functools.partial(_kernel, operator), _KEY_NAME)
    # A DataLoader that is made inside a generator forks its workers from the loader thread. They have
    # generators of their own, and nobody would ever wake them.
    os.register_at_fork(after_in_child=functools.partial(_switch_key, on=False))
    return list(libraries.values())


def _draws_or_communicates(schema: torch.FunctionSchema) -> bool:
    """Return whether the operator is a collective, or one of those on which all random functions rest."""
    if schema.name.startswith("c10d::") or schema.name == "aten::native_dropout":
        return True
    return schema.name.startswith("aten::") and "Generator" in str(schema)


def _kernel(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the operator, after the thread's callback unless it draws from a generator of the loader's own."""
    is_private = any(map(_is_private_generator, (*args, *kwargs.values())))
    if not is_private:
        _this_thread.callback()
    _switch_key(on=False)
    try:
        return operator(*args, **kwargs)
    finally:
        _switch_key(on=is_private)


def _is_private_generator(value: object) -> bool:
    if not isinstance(value, torch.Generator):
        return False
    # The dispatcher wraps a generator in a new Python object, so only its address tells which one it is.
    defaults = (torch.default_generator, *torch.cuda.default_generators)
    return all(value._cdata != default._cdata for default in defaults)  # type: ignore[attr-defined]


def _switch_key(on: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, on)
