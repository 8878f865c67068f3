"""A job's settings, from its flags and its config, and from the run that it resumes or goes on from."""

from __future__ import annotations

import dataclasses
from typing import Any

from batches import Source
from batches.files import sequences
from trainpipe.job.planning.settings import KINDS, NEXT_ITEM_MODELS, JobError, Settings, flag
from trainpipe.job.runs.folder import RunFolder

# These may change on a resume. Changed data shows in its fingerprint, so moving the files is fine.
_FREE_ON_RESUME = {"data", "test", "join", "init", "epochs", "checkpoint_every", "device", "workers", "ranks"}
_FREE_ON_RESUME |= {"cache", "cache_folder"}
# These shape the weights or what they mean, so --init takes them from the earlier run.
_FIXED_BY_INIT = {"label", "weight", "user", "item", "history", "history_length", "buckets", "list_separator"}
_FIXED_BY_INIT |= {"model", "dim", "hidden", "experts", "blocks", "heads", "table_optimizer", *KINDS}
_FIXED_BY_INIT |= {"table_ids", "repeats"}

_FOR_NEXT_ITEM = {"model": "sasrec", "dim": 64, "history_length": 100, "batch_size": 2000, "patience": 5}
_FOR_NEXT_ITEM |= {"horizon": 3}
_FOR_NEXT_ITEM |= {"lr": 0.002, "table_lr": None, "l2": 0.0, "split": "auto", "dropout": None}
_LABEL_SPLITS = ("random", "time", "group", "tenth")
_NEXT_ITEM_SPLITS = ("auto", "time", "last")


def resolve_settings(changes: list[dict[str, Any]], folder: RunFolder | None, resume: bool) -> Settings:
    """Each of `changes` overrides those before it; a resumed run starts from its own settings."""
    if resume and folder is None:
        raise JobError("--resume needs --out, the folder of the run")
    resuming = resume and folder is not None and folder.settings.exists()
    if resume and not resuming and not any(changes):
        raise JobError(f"{folder and folder.path}: no run to resume")
    if resuming and folder is not None:
        before = folder.read_settings()[0]
        _check_resumable(before, settings := _applied(before, changes))
    elif (asked := _applied(Settings(), changes)).init is not None:
        before = _for_another_day(RunFolder(asked.init), folder)
        _check_same_model(before, settings := _applied(before, changes))
    else:
        changes = [_implied_by_the_file(asked), *changes]
        defaults = _defaults_for(_applied(Settings(), changes))
        settings = _applied(Settings().updated(defaults), changes)
    _check_task(settings)
    return settings


def _applied(settings: Settings, changes: list[dict[str, Any]]) -> Settings:
    for change in changes:
        settings = settings.updated(change)
    return settings


def _implied_by_the_file(asked: Settings) -> dict[str, Any]:
    """A file with a user and then that user's items on each line can only be for the next item."""
    if asked.label or asked.next_item or not asked.data:
        return {}
    first = Source(asked.data, **asked.reading).parts[0]
    return (
        {"user": sequences.USER, "item": sequences.ITEM} if isinstance(first, sequences.SequenceFile) else {}
    )


def _defaults_for(asked: Settings) -> dict[str, Any]:
    if asked.next_item:
        return _FOR_NEXT_ITEM
    return {"model": "mmoe"} if len(asked.label) > 1 else {}


def _for_another_day(earlier: RunFolder, folder: RunFolder | None) -> Settings:
    """The earlier run's settings, without its files and its machine."""
    settings = earlier.read_settings()[0]
    if not earlier.model.exists():
        raise JobError(
            f"{earlier.path}: the run has not finished; continue it with `trainpipe train --resume`"
        )
    if folder is not None and folder.path.exists() and folder.path.samefile(earlier.path):
        raise JobError(
            "--init and --out name the same folder; the earlier run stays as it is, so choose another"
        )
    anew = [
        "data",
        "test",
        "join",
        "ranks",
        "stages",
        "workers",
        "device",
        "streaming",
        "cache",
        "cache_folder",
        "refit",
    ]
    anew += ["validation"] * (settings.validation_file is not None)
    return dataclasses.replace(settings, **{name: getattr(Settings, name) for name in anew})


def _check_same_model(before: Settings, settings: Settings) -> None:
    for name in sorted(_FIXED_BY_INIT):
        if (new := getattr(settings, name)) != (old := getattr(before, name)):
            raise JobError(
                f"cannot go on from {settings.init} with {flag(name)} {_shown(new)}: it has {_shown(old)}"
            )
    if not settings.data:
        raise JobError("--init needs a FILE with the new rows")


def _check_resumable(before: Settings, settings: Settings) -> None:
    moved = {"validation"} if before.validation_file and settings.validation_file else set()
    for name, old in dataclasses.asdict(before).items():
        if name not in _FREE_ON_RESUME | moved and (new := getattr(settings, name)) != old:
            raise JobError(f"cannot resume with {flag(name)} {_shown(new)}: the run has {_shown(old)}")
    if before.test is None and settings.test is not None:
        raise JobError(
            "cannot resume with --test: the run holds out rows of its own; use `trainpipe evaluate`"
        )
    if len(settings.join) != len(before.join) or (settings.init is None) != (before.init is None):
        raise JobError("cannot resume with another --join or --init than the run began with")


def _shown(value: Any) -> Any:
    return ", ".join(map(str, value)) or None if isinstance(value, tuple) else value


def _check_task(settings: Settings) -> None:
    if not settings.next_item:
        if settings.model in NEXT_ITEM_MODELS:
            raise JobError(f"--model {settings.model} ranks the next item, so it needs --user and --item")
        if len(settings.label) > 1 and settings.model != "mmoe":
            raise JobError(f"--model {settings.model} predicts one label; for several, use mmoe")
        if settings.split not in _LABEL_SPLITS:
            raise JobError(
                f"without --user and --item, --split must be one of {', '.join(_LABEL_SPLITS)}, "
                f"not {settings.split}"
            )
        if settings.repeats is not None:
            raise JobError("--repeats is for a model of the next item, so it needs --user and --item")
        if settings.time and settings.split != "time":
            raise JobError("--time names the column for --split time; add that, or leave --time out")
        return
    if settings.user is None or settings.item is None or not settings.data:
        raise JobError("next-item training needs a FILE of events, and both --user and --item")
    if settings.model not in NEXT_ITEM_MODELS:
        raise JobError(
            f"with --user and --item, --model is {' or '.join(NEXT_ITEM_MODELS)}, not {settings.model}"
        )
    unfit = [name for name in ("label", "weight", "group", "history", "test") if getattr(settings, name)]
    unfit += ["validation"] * bool(settings.validation_file) + ["stages"] * (settings.stages > 1)
    unfit += ["table_ids"] * (settings.table_ids != Settings.table_ids)  # every item has a row as it is
    if settings.split not in _NEXT_ITEM_SPLITS:
        raise JobError(f"with --user and --item, --split is time or last, not {settings.split}")
    if unfit:
        raise JobError(
            f"{flag(unfit[0])} does not go with --user and --item, which rank the next item in one stage, "
            "learn from every row, and hold out the latest events"
        )
