"""What users call."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainpipe.dense.step import DenseStep
from trainpipe.engine.lockstep import failure_text
from trainpipe.engine.loop import Loop
from trainpipe.engine.result import Step
from trainpipe.errors import RankError, describe
from trainpipe.feed.loader import Preparation
from trainpipe.feed.source import Source
from trainpipe.feed.sources import Sources
from trainpipe.options import Options
from trainpipe.streams import Streams, streams_for

T = TypeVar("T")
log = logging.getLogger("trainpipe")


class Pipeline:
    """The loop, whatever its dense step. Every rank makes the same calls, in the same mode."""

    def __init__(self, step: DenseStep, optimizer: Any, streams: Streams, options: Options) -> None:
        self.model = self._model = step.model  # torchrec scripts read the names with an underscore
        self.optimizer = self._optimizer = optimizer
        self.device = self._device = streams.device
        _check_devices(step.model, streams.device)
        self._loop = loop = Loop(step, optimizer, streams, options)
        self.rank, self.world_size, self.stats = loop.peers.rank, loop.peers.size, loop.stats
        self.batches_left = 0  # on this rank, when uneven="stop" last ended an epoch
        server = loop.tables.server if step.leads else None
        self._sources = Sources(Preparation(options, streams, loop.stats, server))
        self._unusable: str | None = None
        self._finalizer = weakref.finalize(self, _shut_down, self._sources, loop.dense.stash)

    @property
    def last_step(self) -> Step:
        return self._loop.last_step

    @property
    def skipped_windows(self) -> int:
        return self._loop.updater.skipped

    @property
    def loss_scale(self) -> float:
        return self._loop.updater.loss_scale

    def progress(self, batches: Iterable[Any]) -> Any:
        """Run the next batch of an iterator or a loader, and return its output.

        A rank that has run out before the others gets None. When all have, StopIteration is raised, and
        the next call with a loader starts a new epoch.
        """
        ran, output = self._guarded(self._turn, batches)
        if not ran:
            raise StopIteration
        return output

    def run(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The outputs of `progress`, up to the end of the data."""
        training = self._loop.step.training
        try:
            while (turn := self._guarded(self._turn, batches))[0]:
                yield turn[1]
        finally:
            if not isinstance(batches, Iterator):  # as in a for loop, a loader starts afresh after a break
                self._sources.release(batches, training)

    def flush(self) -> None:
        """End the open window now, with a step on the batches it has so far."""
        self._guarded(Loop.flush, self._loop)

    def release(self, batches: Iterable[Any]) -> None:
        """Stop reading ahead from this iterator or loader, and drop what has been read."""
        self._sources.release(batches)

    def explain(self) -> str:
        """For each table module, whether its lookups are overlapped and, if not, why; and its tables."""
        return self._loop.tables.explain()

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs. Inside a window, that is the state before its first batch."""
        from trainpipe.checkpoint import state

        return state.collect(self)

    def load_state_dict(self, state_dict: dict[str, Any], *, position: bool = True) -> None:
        """With `position`, the next training data is taken up where the saved run stood."""
        from trainpipe.checkpoint import state

        state.restore(self, state_dict, position)

    def close(self) -> None:
        """Stop the loader threads. An open window takes no step: call `flush` first for that."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _turn(self, batches: Iterable[Any]) -> tuple[bool, Any]:
        training = self._loop.step.training
        if training and not torch.is_grad_enabled():
            raise RuntimeError(
                "gradients are disabled, but the model would train; to evaluate, call pipeline.model.eval()"
            )
        source = self._sources.get(batches, training)
        ran, output = self._loop.turn(source)
        if not ran:
            self._report_left(source)
            self._sources.finish(source)
        return ran, output

    def _report_left(self, source: Source) -> None:
        if self._loop.options.uneven == "stop":
            self.batches_left, exact = source.left()
            if self.batches_left:
                bound = "" if exact else "at least "
                log.warning(
                    "rank %d left %s%d batches: another rank ran out", self.rank, bound, self.batches_left
                )

    def _guarded(self, action: Callable[[Any], T], argument: Any) -> T:
        """An error that the ranks have not agreed on leaves them out of step, so it stops them all."""
        loop = self._loop
        if self._unusable is not None or not self._finalizer.alive:
            raise RuntimeError(self._unusable or "the pipeline is closed")
        if self.optimizer is None and loop.step.training and loop.dense.untrained:
            raise ValueError("training needs an optimizer; to predict without one, call model.eval() first")
        try:
            return action(argument)
        except BaseException as error:
            if error is not loop.lockstep.agreed_error and (loop.peers.others or loop.updating):
                self._unusable = f"the pipeline stopped at an earlier error: {describe(error)}"
                if loop.peers.others and not isinstance(error, RankError):
                    loop.peers.watch.stop_others(failure_text(self.rank, None, error), error)
            raise
        finally:
            loop.lockstep.agreed_error = None


class TrainPipelineSparseDist(Pipeline):
    """Trains a model whose forward takes a batch and returns `(loss, output)`.

    Loading, the exchange of ids and the dense work of successive batches overlap. The weights are those
    of a plain single-process loop on the same global batches. For the keywords, see docs/pipeline.md.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device | str,
        execute_all_batches: bool = True,  # torchrec scripts pass it; every batch runs either way
        *,
        enable_amp: bool = False,
        enable_grad_scaling: bool = True,
        grad_accum: int | None = None,
        **options: Any,
    ) -> None:
        settings = Options(
            enable_amp=enable_amp, enable_grad_scaling=enable_grad_scaling, grad_accum=grad_accum, **options
        )
        streams = streams_for(device, overlap=settings.prefetch > 0)
        super().__init__(DenseStep(model, streams.device, settings), optimizer, streams, settings)


def _check_devices(model: nn.Module, device: torch.device) -> None:
    for name, parameter in model.named_parameters():
        if parameter.device != device and (is_lazy(parameter) or parameter.numel()):
            raise ValueError(
                f"{name} is on {parameter.device}, not {device}; see trainpipe.shard or model.to"
            )


def _shut_down(sources: Sources, stash: Any) -> None:
    sources.close()
    stash.close()
