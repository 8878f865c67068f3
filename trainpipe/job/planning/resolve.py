"""Works out a job's settings from its flags, its config file, and the run of `--resume` or `--init`.

What the user gave arrives as `changes`: dicts of settings by name, the config file's and then the flags'.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from batches import Source
from batches.files import sequences
from batches.files.location import without_secrets
from trainpipe.job.planning.settings import KINDS, NEXT_ITEM_MODELS, JobError, Settings, flag
from trainpipe.job.runs.folder import RunFolder

# These may change on a resume. Changed data shows in its fingerprint, so moving the files is fine.
_FREE_ON_RESUME = {"data", "test", "join", "init", "epochs", "checkpoint_every", "device", "workers", "ranks"}
_FREE_ON_RESUME |= {"cache", "cache_folder", "settle", "max_wait"}
# These shape the weights or what they mean, so --init takes them from the earlier run.
_FIXED_BY_INIT = {"label", "weight", "user", "item", "history", "history_length", "buckets", "list_separator"}
_FIXED_BY_INIT |= {"model", "dim", "hidden", "experts", "blocks", "heads", "table_optimizer", *KINDS}
_FIXED_BY_INIT |= {"table_ids", "repeats"}

# These are the defaults of a next-item job. Those that are None are later chosen from the data.
_FOR_NEXT_ITEM = {"model": "sasrec", "dim": 64, "history_length": 100, "batch_size": 2000, "patience": 5}
_FOR_NEXT_ITEM |= {"horizon": 3}
_FOR_NEXT_ITEM |= {"lr": 0.002, "table_lr": None, "l2": 0.0, "split": "auto", "dropout": None}
# These choose held-out rows or repeat the training rows, and a --follow run does neither.
_NOT_WHEN_FOLLOWING = ["epochs", "validation", "split", "time", "refit", "patience", "plateau_patience"]
_NOT_WHEN_FOLLOWING += ["eval_every"]
# A --follow run sees each example once. If an id had to recur before it got a row in its table, what its
# first examples teach would be lost.
_FOR_FOLLOWING = {"min_count": 1}
_LABEL_SPLITS = ("random", "time", "group", "tenth")
_NEXT_ITEM_SPLITS = ("auto", "time", "last")


def continues_following(changes: list[dict[str, Any]], folder: RunFolder | None) -> bool:
    """Return whether --follow meets its own run in the folder, as when a service starts the command again."""
    follows = any(change.get("follow") for change in changes)
    if not follows or folder is None or not folder.settings.exists():
        return False
    if not folder.read_settings()[0].follow:
        raise JobError(
            f"{folder.path} holds a run that follows no folder; to go on from it, give it as --init and "
            "choose another --out"
        )
    return True


def without_following(changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the changes without those about --follow, so that `inspect` takes a --follow run's config."""
    left_out = {"follow", "settle", "max_wait", "table_ttl"}
    return [
        {name: change[name] for name in change if name.replace("-", "_") not in left_out}
        for change in changes
    ]


def resolve_settings(changes: list[dict[str, Any]], folder: RunFolder | None, resume: bool) -> Settings:
    """Return the settings. Each of `changes` overrides those before it, and those of a resumed run."""
    if resume and folder is None:
        raise JobError("--resume needs --out, the folder of the run")
    resuming = resume and folder is not None and folder.settings.exists()
    if resume and not resuming and not any(changes):
        raise JobError(f"{folder and folder.path}: no run to resume")
    if resuming and folder is not None:
        before = dataclasses.replace(folder.read_settings()[0], max_wait=None)
        settings = _applied(before, changes)
        _check_resumable(before, settings)
    elif (asked := _applied(Settings(), changes)).init is not None:
        before = _inherited_from(RunFolder(asked.init), folder, asked.follow)
        settings = _applied(before, changes)
        _check_same_model(before, settings)
    else:
        changes = [_implied_by_the_file(asked), *changes]
        defaults = _defaults_for(_applied(Settings(), changes))
        settings = _applied(Settings().updated(defaults), changes)
    _check_following(settings, changes, folder)
    _check_task(settings)
    return settings


def _applied(settings: Settings, changes: list[dict[str, Any]]) -> Settings:
    for change in changes:
        settings = settings.updated(change)
    return settings


def _implied_by_the_file(asked: Settings) -> dict[str, Any]:
    """Return a next-item job's settings if each line of the file is a user and then that user's items."""
    if asked.label or asked.next_item or asked.follow or not asked.data:
        return {}
    first = Source(asked.data, **asked.reading).parts[0]
    if isinstance(first, sequences.SequenceFile):
        return {"user": sequences.USER, "item": sequences.ITEM}
    return {}


def _defaults_for(asked: Settings) -> dict[str, Any]:
    if asked.next_item:
        return _FOR_NEXT_ITEM
    defaults: dict[str, Any] = {}
    if len(asked.label) > 1:
        defaults["model"] = "mmoe"
    if asked.follow:
        defaults |= _FOR_FOLLOWING
    return defaults


def _inherited_from(earlier: RunFolder, folder: RunFolder | None, follows: bool) -> Settings:
    """Return the earlier run's settings, without those that are about its files and its machine."""
    settings = earlier.read_settings()[0]
    if not settings.follow and not earlier.model.exists():
        raise JobError(
            f"{earlier.path}: the run has not finished; continue it with `trainpipe train --resume`"
        )
    if folder is not None and folder.is_same(earlier):
        raise JobError(
            "--init and --out name the same folder; the earlier run stays as it is, so choose another"
        )
    if follows and not settings.follow:
        settings = settings.updated(_FOR_FOLLOWING)
    back_to_default = [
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
        "follow",
        "max_wait",
    ]
    if settings.validation_file is not None:
        back_to_default.append("validation")
    return dataclasses.replace(settings, **{name: getattr(Settings, name) for name in back_to_default})


def _check_same_model(before: Settings, settings: Settings) -> None:
    for name in sorted(_FIXED_BY_INIT):
        if (new := getattr(settings, name)) != (old := getattr(before, name)):
            earlier = _shown(settings.init)
            raise JobError(
                f"cannot go on from {earlier} with {flag(name)} {_shown(new)}: it has {_shown(old)}"
            )
    if not settings.data:
        raise JobError("--init needs a FILE with the new rows")


def _check_resumable(before: Settings, settings: Settings) -> None:
    may_change = set(_FREE_ON_RESUME)
    if before.validation_file and settings.validation_file:
        may_change.add("validation")
    if before.follow:  # A later file may need a flag that the first ones did not, such as --date-order.
        may_change |= before.reading.keys()
    for name, old in dataclasses.asdict(before).items():
        if name not in may_change and (new := getattr(settings, name)) != old:
            raise JobError(f"cannot resume with {flag(name)} {_shown(new)}: the run has {_shown(old)}")
    if before.test is None and settings.test is not None and not before.follow:
        raise JobError(
            "cannot resume with --test: the run holds out rows of its own; use `trainpipe evaluate`"
        )
    if len(settings.join) != len(before.join) or (settings.init is None) != (before.init is None):
        raise JobError("cannot resume with another --join or --init than the run began with")


def _shown(value: Any) -> Any:
    if isinstance(value, tuple):
        return ", ".join(map(str, value)) or None
    return without_secrets(value)


def _check_following(settings: Settings, changes: list[dict[str, Any]], folder: RunFolder | None) -> None:
    """Refuse the settings that need --follow and lack it, and those that do not go with it."""
    asked = {name.replace("-", "_") for change in changes for name in change}
    if not settings.follow:
        if needing := sorted(asked & {"settle", "max_wait"}):
            raise JobError(f"{flag(needing[0])} is for a run that follows a folder; add --follow")
        if "table_ttl" in asked and settings.table_ids != "map":
            raise JobError("--table-ttl needs tables that admit ids; add --follow or --table-ids map")
        return
    if not settings.data or folder is None:
        raise JobError("--follow needs a FOLDER to follow, and --out, where it publishes the model")
    if settings.next_item:
        raise JobError(
            "--follow does not go with --user and --item, because a next-item run keeps every event and so "
            "would grow without end; train on each new file with --init, or give a --label"
        )
    if refused := [name for name in _NOT_WHEN_FOLLOWING if name in asked]:
        raise JobError(
            f"{flag(refused[0])} does not go with --follow, which scores each file and then trains on all "
            "its rows once"
        )
    if settings.stages > 1 or settings.staleness:
        raise JobError("--stages and --staleness do not go with --follow")


def _check_task(settings: Settings) -> None:
    """Refuse the settings that do not suit the task, which is to predict labels or to rank the next item."""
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
    refused = [name for name in ("label", "weight", "group", "history", "test") if getattr(settings, name)]
    if settings.validation_file:
        refused.append("validation")
    if settings.stages > 1:
        refused.append("stages")
    if settings.table_ids != Settings.table_ids:  # A next-item model always has a row for every item.
        refused.append("table_ids")
    if settings.split not in _NEXT_ITEM_SPLITS:
        raise JobError(f"with --user and --item, --split is time or last, not {settings.split}")
    if refused:
        raise JobError(
            f"{flag(refused[0])} does not go with --user and --item, which rank the next item in one stage, "
            "learn from every row, and hold out the latest events"
        )
