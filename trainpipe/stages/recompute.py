"""Runs one stage's layers, with activation checkpointing if that was asked for.

A checkpointed range of layers keeps only its input, and runs a second time during the backward. torch's
`checkpoint` does that. This module adds what it lacks: skip connections, layers that work in place, and
buffers such as BatchNorm's statistics, which must change only once.

`skips` are the tensors of skip connections, which one layer has *stashed* for a later one to *pop*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainpipe.stages.pytrees import map_unique, unique_tensors
from trainpipe.stages.skips import Skips, uses_of, using_skips

Checkpoint = Literal["never", "always", "except_last"] | int

_Buffers = list[tuple[nn.Module, dict[str, Tensor]]]
# For their backward these layers keep at most their input or their output, which a checkpoint keeps as well.
_LEAN_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ReLU, nn.Flatten, nn.Identity)


def require_mode(mode: object) -> None:
    """Raise unless the value is a valid `checkpoint` argument."""
    if mode not in ("never", "always", "except_last") and (type(mode) is not int or mode < 1):
        raise ValueError(
            f'checkpoint must be "never", "always", "except_last" or a layer count, not {mode!r}'
        )


class Stage:
    """Consecutive layers. A call takes and returns a value, and the skips that are not popped yet."""

    def __init__(self, layers: Sequence[nn.Module], mode: Checkpoint) -> None:
        require_mode(mode)
        self._mode = mode
        self._whole = _LayerRange(layers)  # This runs all layers when nothing is recomputed.
        size = mode if isinstance(mode, int) else len(layers)
        self._ranges = [_LayerRange(layers[start : start + size]) for start in range(0, len(layers), size)]
        self.needs = self._whole.needs

    def recomputes(self, is_last: bool) -> bool:
        """Return whether this micro-batch is checkpointed. `is_last` says if it is its batch's last."""
        keeps_activations = self._mode == "never" or (self._mode == "except_last" and is_last)
        return torch.is_grad_enabled() and not keeps_activations

    def __call__(self, value: Any, skips: Skips, is_last: bool) -> tuple[Any, Skips]:
        if not self.recomputes(is_last):
            return self._whole.run(value, skips)
        for layer_range in self._ranges:
            run = layer_range.run if layer_range.frees_nothing() else layer_range.run_checkpointed
            value, skips = run(value, skips)
        return value, skips


class _LayerRange:
    """Layers that are recomputed together, from one saved input."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        self._pops = {use.key for layer in layers for use in uses_of(layer, index=0) if not use.stashes}
        self._buffered = [module for module in nn.ModuleList(layers).modules() if _buffers(module)]

    def run(self, value: Any, skips: Skips) -> tuple[Any, Skips]:
        with using_skips(skips):
            for layer in self._layers:
                value = layer(value)
        return value, skips

    def frees_nothing(self) -> bool:
        """Return whether checkpointing would only cost time. With hooks or autocast, it could save memory."""
        first, *others = self._layers
        if others or type(first) not in _LEAN_LAYERS or first._forward_hooks or first._forward_pre_hooks:
            return False
        return not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))

    def needs(self, value: Any, skips: Skips) -> Skips:
        """Return the skips that are popped here, and those that are also the layers' input.

        A layer that works in place changes the second kind, as it would in the unsplit model.
        """
        inputs = {id(tensor) for tensor in unique_tensors(value)} if skips else set()
        return {key: skip for key, skip in skips.items() if key in self._pops or id(skip) in inputs}

    def run_checkpointed(self, value: Any, skips: Skips) -> tuple[Any, Skips]:
        used = self.needs(value, skips)
        before: list[_Buffers] = []  # The first run puts the buffers' earlier values here, for the second.
        state = (value, used)

        def run(*_: Tensor) -> tuple[Any, Skips]:
            is_second_run = bool(before)
            buffers = self._replaying(before[0]) if is_second_run else self._recording(before)
            with buffers:
                # A layer that works in place must not spoil the input of the second run.
                return self.run(*map_unique(Tensor.clone, state))

        # The arguments tell checkpoint() which devices' random state and autocast to restore.
        output, unpopped = checkpoint(run, *unique_tensors(state), use_reentrant=False)
        passing = {key: skip for key, skip in skips.items() if key not in used}
        return output, passing | unpopped

    @contextmanager
    def _recording(self, before: list[_Buffers]) -> Iterator[None]:
        """Around the first run, add to `before` the earlier values of the buffers that it changes."""
        saved = [(module, _clones(_buffers(module)), _stamps(module)) for module in self._buffered]
        yield
        changed = []
        for module, buffers, stamps in saved:
            # BatchNorm's and InstanceNorm's kernels write their statistics without raising the version.
            if stamps != _stamps(module) or hasattr(module, "track_running_stats"):
                changed.append((module, buffers))
        before.append(changed)

    @contextmanager
    def _replaying(self, before: _Buffers) -> Iterator[None]:
        """Around the second run, give it the buffers that the first saw, and throw away what it writes."""
        current = [(module, _buffers(module)) for module, _ in before]
        for module, buffers in before:
            module._buffers.update(_clones(buffers))
        try:
            yield
        finally:
            for module, buffers in current:
                module._buffers.update(buffers)


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False))


def _clones(buffers: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in buffers.items()}


def _stamps(module: nn.Module) -> list[tuple[int, int]]:
    """Return a value that changes when a buffer of the module is replaced or written to."""
    return [(id(buffer), buffer._version) for buffer in module.buffers(recurse=False)]
