"""Declared optimizers step inside backward(), except while a pipeline runs the batch."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import ClassVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from trainpipe.tables.optim.declarations import declared


def step_in_backward(weight: nn.Parameter) -> None:
    """Have an unsharded table train by its declared optimizer under any loop, as a sharded one does."""
    if _step not in _hooks(weight):
        _register(weight, _step)


def _step(weight: Tensor) -> None:
    if not HeldBack.blocks_entered:
        for optimizer in declared(weight):
            optimizer.step()
        weight.grad = None


def _register(parameter: Tensor, hook: object) -> RemovableHandle:
    trains = parameter.requires_grad  # a frozen one takes no hook, but may thaw later
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(trains)
    return handle


def _hooks(parameter: Tensor) -> list[object]:
    return list((parameter._post_accumulate_grad_hooks or {}).values())


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Of the user's: they expect a gradient to pass through the parameter."""
    ours = [
        hook is _step or isinstance(getattr(hook, "__self__", None), HeldBack) for hook in _hooks(parameter)
    ]
    return bool(parameter._backward_hooks) or not all(ours)


class HeldBack:
    """Keeps gradients from the hook of `apply_optimizer_in_backward`, which would step after every batch.

    Inside a `with` block, each is taken out of `.grad` as it arrives. Outside, the hook works as it did.
    """

    blocks_entered: ClassVar[int] = 0  # of any instance; our own hook reads it, and needs no more

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._holding = False
        self.gradients: dict[Tensor, Tensor] = {}
        torchs = sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")
        hooked = {} if torchs is None else torchs.param_to_optim_hook_handle_map
        self._handles = [_register(p, self._take) for p in parameters if p.is_leaf and p in hooked]

    def __enter__(self) -> None:
        self._holding = True
        HeldBack.blocks_entered += 1

    def __exit__(self, *error: object) -> None:
        self._holding = False
        HeldBack.blocks_entered -= 1

    def _take(self, parameter: Tensor) -> None:
        if self._holding and parameter.grad is not None:
            earlier = self.gradients.get(parameter)
            self.gradients[parameter] = parameter.grad if earlier is None else earlier + parameter.grad
            parameter.grad = None

    def give_back(self) -> None:
        """Put the window's sums into `.grad`."""
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        self.gradients.clear()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
