"""The pipeline classes that users call. They check the arguments and hand the work to engine/.

A *window* is the batches of one optimizer step. It is *open* from its first batch until that step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Generic, Literal, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from trainpipe.dense.fully_sharded import FullyShardedStep, sharded_blocks
from trainpipe.dense.optimizer_list import as_given, as_one_optimizer
from trainpipe.dense.step import ModelStep
from trainpipe.engine.compat import GradScalerView, refuse_overrides
from trainpipe.engine.loop import Engine
from trainpipe.engine.result import Step
from trainpipe.engine.setup import connect
from trainpipe.options import Options
from trainpipe.streams import streams_for

In = TypeVar("In")  # This is the type of a batch.
Out = TypeVar("Out")  # This is the type of a batch's output.


class Pipeline:
    """The methods that every pipeline has. All ranks must make the same calls, in the same mode."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine  # This is for the other parts of the package, and is not public API.
        self.device = self._device = engine.device
        self.rank = engine.peers.rank
        self.world_size = engine.peers.size
        self.stats = engine.stats

    @property
    def model(self) -> nn.Module:
        return self.engine.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        if model is not self.engine.model:
            raise NotImplementedError("a pipeline stays with its model; build a new one for another model")

    @property
    def optimizer(self) -> Any:
        """The optimizer. To train with another, assign it on every rank, between windows."""
        return as_given(self.engine.optimizer)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self.engine.optimizer = as_one_optimizer(optimizer)

    # Scripts written for torchrec use these names.
    _model = model
    _optimizer = optimizer

    @property
    def last_step(self) -> Step:
        return self.engine.last_step

    @property
    def skipped_windows(self) -> int:
        return self.engine.counters.skipped

    @property
    def loss_scale(self) -> float:
        return self.engine.counters.loss_scale

    @property
    def batches_left(self) -> int:
        """The number of batches that this rank had left when uneven="stop" last ended an epoch."""
        return self.engine.batches_left

    def progress(self, batches: Iterable[Any]) -> Any:
        """Run the next batch of an iterator or a loader, and return its output.

        A rank that has run out before the others gets None. When all have, StopIteration is raised, and
        the next call with a loader starts a new epoch.
        """
        ran, output = self.engine.progress(batches)
        if not ran:
            raise StopIteration
        return output

    def run(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the outputs of `progress`, up to the end of the data."""
        training = self.engine.training
        try:
            while True:
                ran, output = self.engine.progress(batches)
                if not ran:
                    return
                yield output
        finally:
            if not isinstance(batches, Iterator):  # As in a for loop, a loader starts afresh after a break.
                self.engine.feed.release(batches, training)

    def flush(self) -> None:
        """End the open window now, with a step on the batches it has so far."""
        self.engine.flush()

    def request_stop(self) -> None:
        """Ask all ranks to stop. Any one rank may call this, even from a signal handler.

        It stops nothing by itself. As a window ends, `last_step.stop_requested` is true on every rank, once,
        and that is the moment to save and leave.
        """
        self.engine.request_stop()

    def release(self, batches: Iterable[Any]) -> None:
        """Stop reading ahead from this iterator or loader, and drop what has been read."""
        self.engine.feed.release(batches)

    def explain(self) -> str:
        """Describe each table module and its tables, what is overlapped, and what connects the ranks."""
        text = self.engine.tables.explain()
        if self.engine.peers.others:
            text += f"\nTransport between the ranks: {self.engine.peers.transport}"
        return text

    def state_dict(self) -> dict[str, Any]:
        """Return all that a resumed run needs. Inside a window, that is the state before its first batch."""
        # This import is late because torch's checkpointing takes a second to load.
        from trainpipe.checkpoint import state

        return state.for_the_user(self.engine)

    def load_state_dict(self, state_dict: dict[str, Any], *, position: bool = True) -> None:
        """Load a saved state. With `position`, the training data resumes where the saved run stood."""
        from trainpipe.checkpoint import state

        restore = state.Restore(self.engine, position)
        restore.check(state_dict)
        restore.apply(state_dict)

    def close(self) -> None:
        """Stop the loader threads. An open window takes no step: call `flush` first for that."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class TrainPipelineSparseDist(Pipeline, Generic[In, Out]):
    """Trains a model whose forward takes a batch and returns `(loss, output)`.

    Loading, the exchange of ids and the dense work of successive batches overlap. The weights are those
    of a plain single-process loop on the same global batches. A window is the batches of one optimizer step.

    Args:
        model: A plain module, DDP, or torchrec's DistributedModelParallel, on `device`. Dense blocks may be
            under `fully_shard`.
        optimizer: One, or a list, for the parameters that have none of their own. None if there are none,
            or to predict.
        device: The device of this rank.
        custom_model_fwd: Called with each batch in place of `model`, as in torchrec.
        context_type: None or torchrec's default. This pipeline has no contexts.
        execute_all_batches, apply_jit, pipeline_postproc, dmp_collection_sync_interval_batches,
        enqueue_batch_after_forward, enable_inplace_copy_batch, free_features_storage_early,
        clear_data_dist_inputs:
            Accepted for torchrec's scripts, and without effect. Every batch runs.
        enable_amp: Run the forward under autocast. Weights stay float32.
        amp_dtype: bfloat16, the default, or float16. Giving one turns autocast on.
        enable_grad_scaling: Scale the loss as GradScaler does, under float16 only.
        grad_accum: The number of batches in a window; 1 by default.
        scheduler: A learning-rate scheduler, or a list of them. Each is stepped once a window.
        transform: Applied to each batch on the loader thread, before the copy to the device.
        loss_weight: A function of the batch: what its loss is a mean over. By default, its rows.
            If the model returns a dict of losses, this may give a dict with a weight for each.
        prefetch: The most windows that the loader thread keeps ready. 0: no thread and no overlap.
        check_batches: Check that ids are in range. Without it, a bad id may train another table's row.
        uneven: "join": a rank that has run out goes on answering lookups in its shards until all have.
            "stop": the epoch ends with the shortest rank.
        timeout: Seconds to wait for another rank or for the loader.
        clip_norm: Clip the norm of the whole gradient, table rows included, as clip_grad_norm_ would.
        skip_nonfinite: Skip a window on all ranks if a loss or gradient on any is NaN or infinite.
        max_skips: That many skipped windows in a row raise FloatingPointError.
        staleness: 1 looks each window up a step early, on tables one step old. Not exact.
        wire_dtype: bfloat16 or float16 for vectors and their gradients between ranks. Not exact.
        compile: Run the model through torch.compile, with dynamic shapes.
        process_group: The ranks that train together. By default the model's, or else all.
        table_norms: Put the norm of each table's gradient into `last_step.table_grad_norms`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
        device: torch.device | str,
        execute_all_batches: bool = True,
        apply_jit: bool = False,
        context_type: type | None = None,
        pipeline_postproc: bool = False,
        custom_model_fwd: Callable[[In], tuple[torch.Tensor, Out]] | None = None,
        dmp_collection_sync_interval_batches: int | None = 1,
        enqueue_batch_after_forward: bool = False,
        enable_inplace_copy_batch: bool = False,
        free_features_storage_early: bool = False,
        clear_data_dist_inputs: bool = False,
        *,
        enable_amp: bool = False,
        amp_dtype: torch.dtype | None = None,
        enable_grad_scaling: bool = True,
        grad_accum: int | None = None,
        scheduler: Any = None,
        transform: Callable[[Any], Any] | None = None,
        loss_weight: Callable[[Any], Any] | None = None,
        prefetch: int = 4,
        check_batches: bool = True,
        uneven: Literal["join", "stop"] = "join",
        timeout: float | timedelta = 1800.0,
        clip_norm: float | None = None,
        skip_nonfinite: bool = False,
        max_skips: int = 50,
        staleness: int = 0,
        wire_dtype: torch.dtype | None = None,
        compile: bool = False,
        process_group: dist.ProcessGroup | None = None,
        table_norms: bool = False,
    ) -> None:
        options = Options.from_arguments(locals())
        refuse_overrides(type(self), context_type)
        streams = streams_for(device, overlap=options.prefetch > 0)
        peers = connect(model, streams, options)
        step_class: type[ModelStep] = ModelStep
        if sharded_blocks(model):
            step_class = FullyShardedStep
        step = step_class(model, peers, streams, options, custom_model_fwd)
        super().__init__(Engine(step, as_one_optimizer(optimizer), peers, streams, options))

    def detach(self) -> nn.Module:
        """Return the model. torchrec undoes its rewriting here, but this pipeline has nothing to undo."""
        return self.model

    def attach(self, model: nn.Module | None = None, sparse_dist: bool = True) -> None:
        """Do nothing, since `detach` changes nothing. A model other than the pipeline's is refused."""
        if model is not None:
            self.model = model

    def reset(self) -> None:
        """Drop the batches read ahead from all iterators and loaders.

        The next call that trains ends the open window.
        """
        self.engine.feed.close()

    @property
    def _grad_scaler(self) -> GradScalerView:
        """The loss scale, under the name by which torchrec's scripts read and save it."""
        return GradScalerView(self.engine.counters)
