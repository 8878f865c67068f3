"""Reads and edits the optimizers that `apply_optimizer_in_backward` attaches to a parameter.

This project calls such an optimizer *declared*.

torch keeps a declaration in three lists on the parameter, and torchrec reads it there: the classes, their
settings, and an instance of each.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainpipe.tables import torchrec_private
from trainpipe.tables.optim.kinds import dense_form, is_ours, kind_of


class Declaration(NamedTuple):
    """An optimizer class and its settings, and the instance that steps the parameter if there is one."""

    optimizer_class: Any
    settings: dict[str, Any]
    instance: torch.optim.Optimizer | None = None

    def plain(self) -> Declaration:
        """Return the declaration with a class that can step.

        torchrec.optim's SGD, Adagrad and Adam cannot, as they only name a fused optimizer.
        """
        if self.instance is not None or is_ours(self.optimizer_class):
            return self
        name = self.optimizer_class.__name__
        plain, settings = dense_form(kind_of(self.optimizer_class), name, self.settings)
        return Declaration(plain, settings)


def declarations(weight: Tensor) -> list[Declaration]:
    classes = getattr(weight, "_optimizer_classes", [])
    found = []
    unclaimed = declared(weight)
    for optimizer_class, settings in zip(classes, getattr(weight, "_optimizer_kwargs", []), strict=True):
        has_instance = bool(unclaimed) and type(unclaimed[0]) is optimizer_class
        found.append(Declaration(optimizer_class, settings, unclaimed.pop(0) if has_instance else None))
    return found


def declared(weight: Tensor) -> list[torch.optim.Optimizer]:
    """Return the instances that can step the parameter."""
    return [each for each in getattr(weight, "_in_backward_optimizers", ()) if hasattr(each, "param_groups")]


def declare(weight: Any, chosen: list[Declaration]) -> None:
    """Replace the parameter's declarations. Unlike `apply_optimizer_in_backward`, this adds no hook."""
    weight._optimizer_classes = [each.optimizer_class for each in chosen]
    # These are copies, because torchrec edits the settings in place, and several parameters may share them.
    weight._optimizer_kwargs = [dict(each.settings) for each in chosen]
    weight._in_backward_optimizers = [
        each.instance or each.optimizer_class([weight], **each.settings) for each in chosen
    ]


def torchs_registry() -> Any:
    """Return the module in which torch notes the hooks of its declarations, if anything has imported it."""
    return sys.modules.get("torch.distributed.optim.apply_optimizer_in_backward")


def undeclare(weight: Tensor) -> None:
    """Remove the declarations and their hook. torchrec's filter still leaves the parameter to others."""
    declare(weight, [])
    if (registry := torchs_registry()) is not None:
        registry.param_to_acc_grad_map.pop(weight, None)
        for handle in registry.param_to_optim_hook_handle_map.pop(weight, ()):
            handle.remove()


def move_declarations(old: Tensor, new: Tensor) -> None:
    """Carry a table's optimizers over to a new parameter, as after `load_state_dict(assign=True)`."""
    if not hasattr(old, "_optimizer_classes") or declarations(new):
        return
    if old.shape != new.shape or old.is_meta:
        declare(new, [each._replace(instance=None).plain() for each in declarations(old)])
        return
    for optimizer in declared(old):
        optimizer.param_groups[0]["params"] = [new]
        optimizer.state[new] = optimizer.state.pop(old, {})
    declare(new, declarations(old))


def move_state(weight: Tensor) -> None:
    """Move the declared optimizers' state to the weight's device, since `model.to` leaves it behind."""
    for optimizer in declared(weight):
        state = optimizer.state.get(weight, {})
        for name, value in state.items():
            # Step counts stay on the CPU, and sharded tensors stay where torchrec has placed them.
            if type(value) is Tensor and value.dim() and not value.is_meta:
                state[name] = value.to(weight.device)


def parts(optimizer: Any) -> Iterator[Any]:
    """Yield the optimizer, and then whatever torchrec's combined and wrapping optimizers hold."""
    if optimizer is not None:
        yield optimizer
        for _, part in getattr(optimizer, "optimizers", []):
            yield from parts(part)
        yield from parts(torchrec_private.wrapped_optimizer(optimizer))


def groups_of(optimizer: Any) -> dict[Tensor, tuple[Any, int]]:
    """Return, for each parameter, the innermost optimizer that holds it and the number of its group there."""
    found = {}
    for part in parts(optimizer):
        for number, group in enumerate(part.param_groups):
            # torchrec's fused optimizer lists sharded tensors, which are not the tables' parameters.
            listed = [
                each for each in group["params"] if isinstance(each, nn.Parameter) or type(each) is Tensor
            ]
            found.update(dict.fromkeys(listed, (part, number)))
    return found
