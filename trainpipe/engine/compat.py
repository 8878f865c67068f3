"""Supports scripts that were written for torchrec's pipeline, which use its grad scaler or subclass it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainpipe.engine.counters import Counters

# Subclasses of torchrec's pipeline override these methods. Each maps to advice on what to use here.
_OVERRIDES = {
    "_backward": "return the loss that you want from the model or custom_model_fwd; see also enable_amp",
    "_optimizer_step": "use grad_accum, clip_norm or scheduler, or a post-hook on the optimizer",
    **dict.fromkeys(["_next_batch", "enqueue_batch", "dequeue_batch"], "wrap the iterator, or use transform"),
    **dict.fromkeys(
        ["copy_batch_to_gpu", "inplace_copy_batch_to_gpu", "_copy_batch_to_gpu", "_wait_for_batch"],
        "use transform, or give the batch a `to` method",
    ),
    **dict.fromkeys(
        ["fill_pipeline", "_fill_pipeline", "_create_context"], "prefetch says how far it reads ahead"
    ),
    **dict.fromkeys(
        [
            *("start_sparse_data_dist", "_start_sparse_data_dist", "wait_sparse_data_dist"),
            *("_wait_sparse_data_dist", "_pipeline_model", "_init_pipelined_modules", "_set_module_context"),
        ],
        "build the ids in transform; explain() says which lookups are overlapped",
    ),
}


def refuse_overrides(kind: type, context_type: Any) -> None:
    """Raise if a subclass overrides a torchrec method that is never called here, or needs a context.

    torchrec keeps a context object for each batch in flight, and `context_type` is the class of those.
    """
    for name, remedy in _OVERRIDES.items():
        if hasattr(kind, name):
            raise NotImplementedError(
                f"{kind.__name__} overrides torchrec's {name}, which this pipeline never calls; {remedy}"
            )
    if context_type is not None and context_type.__name__ != "TrainPipelineContext":
        raise NotImplementedError(f"context_type={context_type.__name__}: this pipeline has no contexts")


class GradScalerView:
    """A view of the loss scale with the methods that scripts use to save and read a torch.amp.GradScaler."""

    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def is_enabled(self) -> bool:
        return self._counters.scales_loss

    def get_scale(self) -> float:
        return self._counters.loss_scale

    def state_dict(self) -> dict[str, Any]:
        if not self.is_enabled():
            return {}
        # These are GradScaler's defaults, and the only values that the pipeline uses.
        fixed = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 2000}
        tracker = self._counters.state_dict()["steps_at_scale"]
        return {"scale": self.get_scale(), **fixed, "_growth_tracker": tracker}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.is_enabled():
            loaded = {"loss_scale": float(state["scale"]), "steps_at_scale": int(state["_growth_tracker"])}
            self._counters.load_state_dict(self._counters.state_dict() | loaded)
