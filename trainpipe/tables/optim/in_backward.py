"""Declared optimizers step inside backward(), except while a pipeline runs the batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn

from trainpipe.tables.optim.declarations import torchs_registry

_OURS = "belongs_to_a_table"  # Our own gradient hook has this attribute.


@contextmanager
def _thawed(parameter: Tensor) -> Iterator[Tensor]:
    """A frozen parameter takes no hook, but may thaw later."""
    trains = parameter.requires_grad
    yield parameter.requires_grad_()
    parameter.requires_grad_(trains)


def register_own_hook(parameter: Tensor, hook: Any) -> None:
    """Register a gradient hook that `has_gradient_hooks` overlooks, unless the parameter has one already."""
    if not any(hasattr(each, _OURS) for each in (parameter._backward_hooks or {}).values()):
        setattr(hook, _OURS, True)
        with _thawed(parameter):
            parameter.register_hook(hook)


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Say whether the user has hooks on it. They expect a gradient to pass through the parameter."""
    before = (parameter._backward_hooks or {}).values()
    after = (parameter._post_accumulate_grad_hooks or {}).values()
    ours = [hasattr(hook, _OURS) for hook in before]
    ours += [isinstance(getattr(hook, "__self__", None), HeldBack) for hook in after]
    return not all(ours)


class HeldBack:
    """Keeps gradients from the hook of `apply_optimizer_in_backward`, which would step after every batch.

    Inside a `with` block, each is taken out of `.grad` as it arrives. Outside, the hook works as it did.
    """

    blocks_entered: ClassVar[int] = 0  # of any instance; our own hook reads it, and needs no more

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._is_entered = False
        self.gradients: dict[Tensor, Tensor] = {}
        registry = torchs_registry()
        hooked = {} if registry is None else registry.param_to_optim_hook_handle_map
        self._handles = []
        for parameter in parameters:
            if parameter.is_leaf and parameter in hooked:
                with _thawed(parameter):
                    self._handles.append(parameter.register_post_accumulate_grad_hook(self._take))

    def __enter__(self) -> None:
        self._is_entered = True
        HeldBack.blocks_entered += 1

    def __exit__(self, *error: object) -> None:
        self._is_entered = False
        HeldBack.blocks_entered -= 1

    def _take(self, parameter: Tensor) -> None:
        if self._is_entered and parameter.grad is not None:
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
