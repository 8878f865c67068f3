"""The Trainer's two callbacks that write to a folder or a URL: checkpoints, and TensorBoard logs."""

from __future__ import annotations

import tempfile
from pathlib import Path
from time import monotonic
from typing import Any

from trainpipe import checkpoint
from trainpipe.checkpoint.storage import PathOrUrl, UrlPath, as_path, upload
from trainpipe.comm import ranks
from trainpipe.trainer.display import log
from trainpipe.trainer.loop import Callback, Trainer
from trainpipe.trainer.resume import resume


class Checkpoints(Callback):
    """Saves a checkpoint after each epoch, every `every` steps, after `seconds` without one, and on SIGTERM.

    Only the newest `keep` checkpoints stay. With `resume`, the fit goes on from the folder's latest
    checkpoint, if it has one. To resume inside an epoch on another number of ranks, the loader needs a method
    `take_over`, which divides the rest of the epoch anew. The loaders of the package `batches` have it.
    """

    restores_others = True

    def __init__(
        self,
        folder: PathOrUrl,
        every: int | None = None,
        seconds: float | None = 300.0,
        keep: int = 2,
        resume: bool = False,
    ) -> None:
        if every is not None and every < 1:
            raise ValueError(f"every must be at least 1 step, not {every}")
        self.folder = as_path(folder)
        self.every = every
        self.seconds = seconds
        self.keep = keep
        self.resume = resume
        self._saved_at = monotonic()
        self._overdue = False  # This says that more than `seconds` have passed since the last checkpoint.

    def on_fit_start(self, trainer: Trainer) -> None:
        self._saved_at = monotonic()
        if checkpoint.latest(self.folder) is None:
            return
        if not self.resume:
            raise FileExistsError(
                f"{self.folder} already holds checkpoints; pass resume=True or use a new folder"
            )
        trainer_state = resume(trainer.pipeline, self.folder, trainer.training_data)
        trainer.load_state_dict(trainer_state)

    def on_report(self, trainer: Trainer, loss: float) -> None:
        if self.seconds is not None:
            overdue_here = monotonic() - self._saved_at > self.seconds
            # The ranks must save together, and their clocks differ, so rank 0 decides.
            self._overdue = ranks.gather(overdue_here)[0]

    def on_step(self, trainer: Trainer) -> None:
        if self._overdue or (self.every and trainer.state.step % self.every == 0):
            self._save(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._save(trainer)

    def on_preempted(self, trainer: Trainer) -> None:
        self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        for callback in trainer.callbacks:
            if hasattr(callback, "before_checkpoint"):  # A callback need not derive from Callback.
                callback.before_checkpoint(trainer)
        with trainer.state.timer("checkpoint"):
            checkpoint.save(trainer.pipeline, self.folder, keep=self.keep, extra=trainer.state_dict())
        self._saved_at = monotonic()
        self._overdue = False
        for callback in trainer.callbacks:
            callback.on_checkpoint(trainer)


class TensorBoard(Callback):
    """Writes the training loss, the speed and every validation metric for TensorBoard, from rank 0.

    An object store cannot append to a file, so there the log appears at each checkpoint and at the end.
    """

    def __init__(self, folder: PathOrUrl) -> None:
        self.folder = as_path(folder)
        self._writer: Any = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def on_report(self, trainer: Trainer, loss: float) -> None:
        self._write(trainer, "train", {"loss": loss, "samples_per_second": trainer.state.samples_per_second})

    def on_evaluate(self, trainer: Trainer, results: dict[str, Any]) -> None:
        self._write(trainer, "validation", results)
        for name, task in results.get("tasks", {}).items():
            self._write(trainer, f"validation/{name}", task)

    def _write(self, trainer: Trainer, section: str, values: dict[str, Any]) -> None:
        if ranks.rank() != 0:
            return
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            local = str(self.folder)
            if isinstance(self.folder, UrlPath):
                self._scratch = tempfile.TemporaryDirectory(prefix="trainpipe-")
                local = self._scratch.name
            # After a resume, the points that the killed run wrote past its checkpoint are dropped.
            self._writer = SummaryWriter(local, purge_step=trainer.state.step, flush_secs=10)
        for name, value in values.items():
            if isinstance(value, float):
                self._writer.add_scalar(f"{section}/{name}", value, trainer.state.step)

    def on_checkpoint(self, trainer: Trainer) -> None:
        self._upload()

    def _upload(self) -> None:
        """Copy the log to its URL, if it has one. Only rank 0 would notice a failure, so that ends no fit."""
        if self._scratch is None or not isinstance(self.folder, UrlPath):
            return
        self._writer.flush()
        try:
            self.folder.mkdir()
            for file in Path(self._scratch.name).iterdir():
                upload(file, self.folder / file.name)
        except OSError as error:
            log.warning("cannot write the TensorBoard log: %s", error)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._upload()
            self._writer = None
        if self._scratch is not None:
            self._scratch.cleanup()
            self._scratch = None
