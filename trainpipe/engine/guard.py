"""Detects changes that user code makes to the gradients and that would miss the tables.

During a *window*, the batches of one optimizer step, the tables' gradients are kept with the lookups and not
in `.grad`. So `zero_grad()` would clear only the dense gradients, and `autograd.grad` could not reach a table
at all.
"""

from __future__ import annotations

from trainpipe.dense.parameters import DenseParameters, GradientVersion
from trainpipe.tables.model_tables import ModelTables


class GradientGuard:
    """Remembers the gradients as each backward left them. A `with` block goes around the forward."""

    def __init__(self, dense: DenseParameters, tables: ModelTables) -> None:
        self._dense = dense
        self._is_active = bool(tables.all)
        self._table_watcher = tables.watched  # It sees the forward's own use of a table's `weight`.
        # A marker is an empty tensor in a table's `.grad`, which disappears if the user clears the gradients.
        self._markers = tables.markers
        self._remembered: list[GradientVersion] = []

    def __enter__(self) -> None:
        self._markers.backward_ran = False
        self._markers.is_in_forward = True
        self._table_watcher.__enter__()

    def __exit__(self, *error: object) -> None:
        self._table_watcher.__exit__()
        self._markers.is_in_forward = False

    @property
    def backward_ran(self) -> bool:
        """Say whether the model has run a backward of its own through the tables, in the last forward."""
        return self._markers.backward_ran

    def remember(self) -> None:
        """Remember the gradients as they are now. Call this after a batch that leaves its window open."""
        if self._is_active:
            self._remembered = self._dense.gradient_versions()
            # With no dense gradient, nothing else would show that the gradients have been cleared.
            if self._markers.has_gradient and not self._remembered:
                self._markers.place()

    def forget(self) -> None:
        """Stop watching the remembered gradients, because the pipeline is about to change them itself."""
        self._remembered = []
        self._markers.remove()

    def forward_changed_gradients(self) -> bool:
        """Say whether the last forward has changed the gradients that the window has accumulated."""
        return self.backward_ran or self._have_changed(may_have_grown=False)

    def _have_changed(self, may_have_grown: bool) -> bool:
        if self._markers.were_cleared():
            return True
        if may_have_grown:
            return any(parameter.grad is not gradient for parameter, gradient, _ in self._remembered)
        return self._dense.gradients_changed(self._remembered)

    def check(self, after_a_forward: bool = False) -> None:
        """Raise if the gradients have changed since `remember`.

        With `after_a_forward`, they may have grown by a backward that the model ran inside its forward.
        """
        if self._have_changed(may_have_grown=after_a_forward and self.backward_ran):
            raise NotImplementedError(
                "gradients were cleared or changed inside an open window, as by zero_grad() or by another "
                "pipeline, and that cannot reach the tables'. The pipeline clears them itself; to clip them, "
                "use clip_norm"
            )
