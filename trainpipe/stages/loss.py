"""Calls the user's loss function on the last stage, and weighs the micro-batches' losses.

Their weighted sum must equal the loss of the whole batch. The weights depend on what the function is a mean
over, so this module also recognises torch's own losses and their `reduction`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainpipe.comm.loss_weights import Losses, as_losses, share


def unpack_pair(batch: Any) -> tuple[Any, Any]:
    """Return a batch's inputs and its target. This is StagedModel's default for `unpack`.

    A pair is just those. A tensor, or a sequence of another length, has no target. A dict or a dataclass
    serves as both, and the layers and the loss each pick what they need.
    """
    if isinstance(batch, Tensor):
        return batch, None
    if not isinstance(batch, (tuple, list)):
        return batch, batch
    if len(batch) == 2:
        return batch[0], batch[1]
    if len(batch) == 1:
        return batch[0], None
    return batch, None


class Loss:
    """Calls `fn(output, target)` or `fn(output)`. Without a function, the last layer's output is the loss."""

    def __init__(self, fn: Callable[..., Any] | None, reduction: str | None) -> None:
        if isinstance(fn, type) or not (fn is None or callable(fn)):
            raise TypeError(f"loss_fn must be a function or a module, such as nn.MSELoss(), not {fn!r}")
        if reduction not in (None, "mean", "sum"):
            raise ValueError(f'loss_reduction must be "mean" or "sum", not {reduction!r}')
        # A loss module has its reduction as an attribute, and a functools.partial among its keywords.
        declared = getattr(fn, "reduction", None) or getattr(fn, "keywords", {}).get("reduction")
        self.fn = fn
        # reduction="none" gives a vector of the rows' losses, and a vector of losses is summed.
        self._is_a_sum = (reduction or declared) in ("sum", "none") or (fn is torch.sum and reduction is None)
        least_arguments, most_arguments = _arity(fn)
        self._needs_target = least_arguments > 1
        self.takes_target = most_arguments > 1

    def __call__(self, output: Any, target: Any, training: bool) -> tuple[Losses | None, Any]:
        """Return the loss, and the output that came with it if the function returned `(loss, output)`."""
        if self.fn is None:
            result = output
        elif self.takes_target and (target is not None or self._needs_target):
            result = self.fn(output, target)
        else:
            result = self.fn(output)
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        loss, user_output = result if is_pair else (result, None)

        if not training:
            is_scalar = isinstance(loss, Tensor) and loss.dim() == 0
            if self.fn is None and not is_scalar:  # The last layer has given predictions.
                return None, output
            if loss is None:  # The batch has no labels.
                return None, user_output
        if self.fn is not None and isinstance(loss, dict) and (named := as_losses(loss)) is not None:
            return named, user_output
        if not isinstance(loss, Tensor):
            source = "the last layer, as there is no loss_fn," if self.fn is None else "loss_fn"
            raise TypeError(f"{source} must return a loss or (loss, output), not {type(loss).__name__}")
        if loss.dim() == 0:
            return loss, user_output
        if self.fn is None:
            raise ValueError(
                f"there is no loss_fn, and the last layer returned the shape {list(loss.shape)}, not a "
                "scalar loss; give StagedModel a loss_fn, or call predict() for the outputs"
            )
        return loss.sum(), user_output

    def loss_factors(self, targets: Sequence[Any], weights: Sequence[float]) -> list[float]:
        """Return the factor for each micro-batch's loss that makes them add up to the whole batch's.

        `weights` says how much each micro-batch's loss is a mean over, which is usually its rows.
        """
        if self._is_a_sum:
            return [1.0] * len(weights)
        parts = self._class_weights(targets) or weights
        total = sum(parts)
        return [share(part, total) for part in parts]

    def _class_weights(self, targets: Sequence[Any]) -> list[float] | None:
        """For torch's cross-entropy, return each micro-batch's total label weight. For others, return None.

        That loss is not a mean over rows, but over the class weights of the labels that it does not ignore.
        """
        is_module = type(self.fn) in (nn.CrossEntropyLoss, nn.NLLLoss)
        is_function = self.fn in (functional.cross_entropy, functional.nll_loss)
        has_class_labels = isinstance(targets[0], Tensor) and not targets[0].is_floating_point()
        if not ((is_module or is_function) and has_class_labels):
            return None
        class_weights = getattr(self.fn, "weight", None)
        ignored_label = getattr(self.fn, "ignore_index", -100)  # This is torch's default.
        totals = []
        for labels in targets:
            counted = labels != ignored_label
            if class_weights is None:
                totals.append(counted.sum())
            else:
                totals.append(class_weights.to(labels.device)[labels[counted]].sum())
        return torch.stack(totals).tolist()


def _arity(fn: Callable[..., Any] | None) -> tuple[int, float]:
    """Return the least and the most positional arguments that the function can be called with."""
    # The second argument of these reductions is a dimension, not a target.
    if fn is None or fn in (torch.mean, torch.sum, Tensor.mean, Tensor.sum):
        return 1, 1
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):  # A function that is written in C may have no signature.
        return 1, math.inf
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    required = sum(each.default is each.empty for each in positional)
    takes_any_number = any(each.kind == each.VAR_POSITIONAL for each in parameters)
    most = math.inf if takes_any_number else len(positional)
    return required, most
