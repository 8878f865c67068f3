"""One stage's layers, and activation checkpointing: running some of them again during the backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainpipe.stages.pytrees import map_unique, unique_tensors
from trainpipe.stages.skips import Skips, holding, uses_of

Checkpoint = Literal["never", "always", "except_last"] | int

_Buffers = list[tuple[nn.Module, dict[str, Tensor]]]
# For their backward these keep at most their input or their output, which checkpoints keep as well.
_LEAN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ReLU, nn.Flatten, nn.Identity)


def require_mode(mode: object) -> None:
    if mode not in ("never", "always", "except_last") and (type(mode) is not int or mode < 1):
        raise ValueError(
            f'checkpoint must be "never", "always", "except_last" or a layer count, not {mode!r}'
        )


class Stage:
    """Consecutive layers. It takes and returns a value and the skips that are in flight."""

    def __init__(self, layers: Sequence[nn.Module], mode: Checkpoint) -> None:
        require_mode(mode)
        self._mode = mode
        self._whole = _LayerRange(layers)
        size = mode if isinstance(mode, int) else len(layers)
        self._ranges = [_LayerRange(layers[start : start + size]) for start in range(0, len(layers), size)]
        self.needs = self._whole.needs

    def recomputes(self, is_last: bool) -> bool:
        """`is_last` tells the batch's last micro-batch."""
        spared = self._mode == "never" or (self._mode == "except_last" and is_last)
        return torch.is_grad_enabled() and not spared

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
        self._pops = {use.key for layer in layers for use in uses_of(layer, 0) if not use.stashes}
        self._buffered = [m for m in nn.ModuleList(layers).modules() if list(m.buffers(recurse=False))]

    def run(self, value: Any, skips: Skips) -> tuple[Any, Skips]:
        with holding(skips):
            for layer in self._layers:
                value = layer(value)
        return value, skips

    def frees_nothing(self) -> bool:
        """Whether checkpointing would cost time and save no memory. Hooks and autocast make more tensors."""
        first, *others = self._layers
        if others or type(first) not in _LEAN or first._forward_hooks or first._forward_pre_hooks:
            return False
        return not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))

    def needs(self, value: Any, skips: Skips) -> Skips:
        """The skips that are popped here, and those that are the input itself: writes must reach them."""
        inputs = {id(tensor) for tensor in unique_tensors(value)} if skips else set()
        return {key: skip for key, skip in skips.items() if key in self._pops or id(skip) in inputs}

    def run_checkpointed(self, value: Any, skips: Skips) -> tuple[Any, Skips]:
        used = self.needs(value, skips)
        before: list[_Buffers] = []
        state = value, used

        def run(*_: Tensor) -> tuple[Any, Skips]:
            with self._replaying(before[0]) if before else self._recording(before):
                # A layer that works in place must not spoil the input of the second run.
                return self.run(*map_unique(Tensor.clone, state))

        # The arguments tell checkpoint() which devices' random state and autocast to restore.
        output, left = checkpoint(run, *unique_tensors(state), use_reentrant=False)
        return output, {key: skip for key, skip in skips.items() if key not in used} | left

    @contextmanager
    def _recording(self, before: list[_Buffers]) -> Iterator[None]:
        """Keep the buffers that the first run changes, as they were."""
        saved = [(module, _clones(_buffers(module)), _stamps(module)) for module in self._buffered]
        yield
        # BatchNorm's and InstanceNorm's kernels write their statistics without moving the version.
        changed = [m for m, _, stamps in saved if stamps != _stamps(m) or hasattr(m, "track_running_stats")]
        before.append([(module, buffers) for module, buffers, _ in saved if module in changed])

    @contextmanager
    def _replaying(self, before: _Buffers) -> Iterator[None]:
        """The second run sees what the first saw, and what it writes is thrown away."""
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
    return [(id(buffer), buffer._version) for buffer in module.buffers(recurse=False)]
