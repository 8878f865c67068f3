"""Stops the optimizers of `apply_optimizer_in_backward` from stepping while a pipeline runs a batch.

They would step inside every backward(), before the gradient has been accumulated over all batches.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn

from trainpipe.tables.optim.declarations import torchs_registry

_OURS = "belongs_to_a_table"  # Our own gradient hook has this attribute.


@contextmanager
def _thawed(parameter: Tensor) -> Iterator[Tensor]:
    """Unfreeze a parameter for a moment. A frozen one takes no hook, but may be unfrozen later."""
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
    """Say whether the user has hooks on the parameter, which expect a gradient to pass through it."""
    before = (parameter._backward_hooks or {}).values()
    after = (parameter._post_accumulate_grad_hooks or {}).values()
    ours = [hasattr(hook, _OURS) for hook in before]
    ours += [isinstance(getattr(hook, "__self__", None), DeferredGradients) for hook in after]
    return not all(ours)


class DeferredGradients:
    """Keeps gradients from the hook of `apply_optimizer_in_backward`, which would step after every batch.

    Inside a `with` block, each is taken out of `.grad` as it arrives. Outside, the hook works as it did.
    """

    # This counts the open blocks of all instances, for trainpipe's own gradient hook.
    blocks_entered: ClassVar[int] = 0

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._is_entered = False
        self.gradients: dict[Tensor, Tensor] = {}
        registry = torchs_registry()
        if registry is None:
            hooked = {}
        else:
            hooked = registry.param_to_optim_hook_handle_map
        self._handles = []
        for parameter in parameters:
            if parameter.is_leaf and parameter in hooked:
                with _thawed(parameter):
                    self._handles.append(parameter.register_post_accumulate_grad_hook(self._take))

    def __enter__(self) -> None:
        self._is_entered = True
        DeferredGradients.blocks_entered += 1

    def __exit__(self, *error: object) -> None:
        self._is_entered = False
        DeferredGradients.blocks_entered -= 1

    def _take(self, parameter: Tensor) -> None:
        if self._is_entered and parameter.grad is not None:
            earlier = self.gradients.get(parameter)
            if earlier is None:
                self.gradients[parameter] = parameter.grad
            else:
                self.gradients[parameter] = earlier + parameter.grad
            parameter.grad = None

    def give_back(self) -> None:
        """Put the gradients that were taken, summed over the batches, back into `.grad` for the step."""
        for parameter, gradient in self.gradients.items():
            parameter.grad = gradient
        self.gradients.clear()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
