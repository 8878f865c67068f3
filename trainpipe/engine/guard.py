"""Refusing what user code does to gradients that would miss the tables.

Until a window closes, the tables' gradients are not in `.grad` but with its lookups. So `zero_grad()` would
clear the dense gradients and leave theirs, and `autograd.grad` would find no way to a table at all.
"""

from __future__ import annotations

from typing import Any

import torch

from trainpipe.dense.parameters import DenseParameters, Mark
from trainpipe.tables.model_tables import ModelTables
from trainpipe.tables.patching import Patches

_RUN = "_engine_run_backward"  # the function of torch.autograd through which `backward` and `grad` both go


class GradientGuard:
    """Remembers the dense gradients as each backward left them. A `with` block goes around the forward."""

    def __init__(self, dense: DenseParameters, tables: ModelTables) -> None:
        self._dense, self._active = dense, bool(tables.all)
        self._names = {id(placed.parameter): placed.table.name for placed in tables.all}
        self._marks: list[Mark] = []
        self._run = getattr(torch.autograd, _RUN)
        self.backward_ran = False  # inside the last forward

    def __enter__(self) -> None:
        # Autograd has no hook for a question about a tensor that is not in the graph. Putting the tables into
        # the graph would have it visit each of them in every backward, and run their optimizers' hooks.
        self.backward_ran = False
        if self._active:
            self._patch = Patches([(torch.autograd, _RUN, self._run_inside_forward)])
            self._patch.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._active:
            self._patch.__exit__()
            del self._patch  # it refers back to this object

    def _run_inside_forward(self, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
        if asked := [self._names[id(each)] for each in inputs if id(each) in self._names]:
            raise NotImplementedError(
                f'the model asks autograd for the gradient of table "{asked[0]}", but the graph is cut at '
                "the lookup; ask for that of the table module's output instead"
            )
        if not kwargs.get("accumulate_grad"):
            return self._run(outputs, *args, **kwargs)
        self.check()
        self.backward_ran = True
        result = self._run(outputs, *args, **kwargs)
        self.mark()
        return result

    def mark(self) -> None:
        if self._active:
            self._marks = self._dense.gradient_marks()

    def forget(self) -> None:
        self._marks = []

    def disturbed(self) -> bool:
        """Whether the last forward has left the window's gradient other than it found it."""
        return self.backward_ran or self._dense.gradients_changed(self._marks)

    def check(self) -> None:
        if self._dense.gradients_changed(self._marks):
            raise NotImplementedError(
                "gradients were cleared or changed inside an open window, as by zero_grad() or by another "
                "pipeline, and that cannot reach the tables'. The pipeline clears them itself; to clip them, "
                "use clip_norm"
            )
