"""A decorator that keeps torch.compile out of the code that a compiled model calls when it uses a table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])
_compiler_of_new_frames = torch._C._dynamo.eval_frame.get_eval_frame_callback


def uncompiled(function: F) -> F:
    """Apply `torch.compiler.disable`, which is slow to import and to call, only under a compiler."""
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if not (torch.compiler.is_dynamo_compiling() or _compiler_of_new_frames()):
            return function(*args, **kwargs)
        if disabled is None:
            disabled = torch.compiler.disable(function)
            # Compiling this wrapper would gain nothing.
            torch._dynamo.eval_frame.skip_code(call.__code__)  # type: ignore[attr-defined]
        return disabled(*args, **kwargs)

    return cast(F, call)
