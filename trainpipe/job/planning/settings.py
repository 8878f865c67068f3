"""Declares a job's settings with their defaults, checks their values, and reads them from a TOML file.

The command line imports this module to answer --help, so it must not load torch.
"""

from __future__ import annotations

import codecs
import dataclasses
import difflib
import math
import re
import tomllib
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainpipe.errors import CheckpointError, RankError

NEXT_ITEM_MODELS = ("sasrec", "two-tower")
MODELS = ("deepfm", "dlrm", "dcnv2", "mmoe", *NEXT_ITEM_MODELS)
TABLE_OPTIMIZERS = ("adagrad", "rowwise_adagrad", "sgd", "adam", "adamw", "partial_rowwise_adam")
TABLE_DTYPES = ("float32", "bfloat16", "float16")
TABLE_IDS = ("auto", "hash", "map")
SPLITS = ("random", "time", "group", "tenth", "last", "auto")
# These are the settings that list columns, each with the kind that it gives them.
KINDS = {kind: kind for kind in ("numeric", "categorical", "list", "timestamp", "vector")}
KINDS |= {"ignore": "ignored"}
# These settings hold several paths, or one.
_NAMING_FILES = ("data", "join")
_NAMING_ONE_FILE = ("test", "validation", "init", "cache_folder")


class JobError(ValueError):
    """The job cannot go on. The message is all that the user needs."""


# These errors' messages name a cause that the user can act on, so they are shown without a traceback.
EXPLAINED = (ValueError, OSError, MemoryError, ImportError, RankError, CheckpointError)


@dataclass(frozen=True)
class Settings:
    """All that the user can choose about a job. docs/cli.md describes each setting."""

    data: tuple[str, ...] = ()  # With no file, the job trains on synthetic clicks.
    test: str | None = None
    join: tuple[str, ...] = ()
    init: str | None = None  # This is an earlier run, whose weights this one starts from.
    separator: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    list_separator: str | None = None
    split: str = "random"
    time: tuple[str, ...] = ()
    refit: bool = True  # Once the latest rows have been held out and measured, the model trains on them too.

    follow: bool = False
    settle: float = 5.0  # A followed file counts as complete after so many seconds without a change.
    max_wait: float | None = None  # A --follow run ends after so many seconds without a new file.

    label: tuple[str, ...] = ()
    user: str | None = None
    item: str | None = None
    repeats: bool | None = None  # The default depends on whether the log's users come back to items.
    history: tuple[str, ...] = ()
    history_length: int = 50
    weight: str | None = None
    group: str | None = None
    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    list: tuple[str, ...] = ()
    timestamp: tuple[str, ...] = ()
    vector: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    min_count: int = 2
    max_vocabulary: int = 100_000
    max_table_rows: int = 1_000_000
    buckets: int = 16

    model: str = "deepfm"
    dim: int = 32
    hidden: tuple[int, ...] = (64, 32)
    experts: int = 4
    blocks: int = 2
    heads: int = 2
    negatives: int | None = None  # The default depends on the size of the catalogue.
    horizon: int = 0  # So many of a user's events after the very next ones are targets too.
    dropout: float | None = 0.2  # That of a next-item model depends on the data.
    l2: float | None = None  # The defaults of this and of `lr` depend on the schema.

    epochs: int = 30
    batch_size: int = 512
    lr: float | None = None
    table_lr: float | None = 0.05  # That of a next-item model depends on the data.
    table_optimizer: str = "adagrad"
    table_weight_decay: float = 0.0
    table_dtype: str = "float32"
    table_ids: str = "auto"
    table_ttl: int | None = None
    validation: float | str = 0.1  # This is a share of the rows, or a file.
    patience: int = 3
    plateau_patience: int = 20
    eval_every: int = 2000
    checkpoint_every: int | None = None
    seed: int = 0
    streaming: bool = False  # The rows are shuffled in memory alone, without a temporary file.

    ranks: int = 1
    workers: int = 0
    stages: int = 1
    grad_accum: int = 1
    amp: bool = False
    staleness: int = 0
    wire_dtype: str | None = None
    compile: bool = False
    device: str | None = None
    cache: str | None = None  # This is a size, such as 4GB.
    cache_folder: str | None = None

    def __post_init__(self) -> None:
        for name in (
            "dim",
            "epochs",
            "batch_size",
            "patience",
            "eval_every",
            "ranks",
            "stages",
            "grad_accum",
            "history_length",
            "experts",
            "blocks",
            "heads",
        ):
            self._require(name, getattr(self, name) >= 1, "1 or more")
        for name in ("checkpoint_every", "table_ttl"):
            self._require(name, getattr(self, name) is None or getattr(self, name) > 0, "1 or more")
        for name in (
            "lr",
            "table_lr",
            "table_weight_decay",
            "l2",
            "workers",
            "plateau_patience",
            "negatives",
            "horizon",
            "settle",
            "max_wait",
        ):
            self._require(name, 0 <= (getattr(self, name) or 0) < math.inf, "0 or more")
        self._require("dropout", 0 <= (self.dropout or 0) < 1, "from 0 to below 1")
        self._require("validation", 0 <= self.validation_share < 1, "a file, or a share from 0 to below 1")
        self._require("split", self.split in SPLITS, f"one of {', '.join(SPLITS)}")
        self._require("seed", 0 <= self.seed < 2**62, "from 0 to 2**62")
        self._require("dim", self.dim % 4 == 0, "a multiple of 4, which sharded tables need")
        self._require("hidden", all(units > 0 for units in self.hidden), "positive sizes")
        self._require("model", self.model in MODELS, f"one of {', '.join(MODELS)}")
        self._require("heads", self.model != "sasrec" or self.dim % self.heads == 0, "a divisor of --dim")
        self._require("hidden", self.model != "mmoe" or bool(self.hidden), "at least the experts' size")
        self._require("staleness", self.staleness in (0, 1), "0 or 1")
        self._require("wire_dtype", self.wire_dtype in (None, "bfloat16", "float16"), "bfloat16 or float16")
        self._require("compile", not self.compile or self.stages == 1, "left out with --stages")
        choices = {"table_optimizer": TABLE_OPTIMIZERS, "table_dtype": TABLE_DTYPES, "table_ids": TABLE_IDS}
        for name, allowed in choices.items():
            self._require(name, getattr(self, name) in allowed, f"one of {', '.join(allowed)}")
        self._require("cache", self.cache is None or size_in_bytes(self.cache) > 0, "a size, such as 4GB")
        self._require("cache_folder", self.cache_folder is None or bool(self.cache), "given with --cache")
        if "://" in (self.cache_folder or ""):
            raise JobError("--cache-folder must be on this machine, not a URL")
        looks_up_on_the_host = self.cache is not None or self.table_ids == "map"
        self._require(
            "staleness", not (self.staleness and looks_up_on_the_host), "0 with --cache or --table-ids map"
        )

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise JobError(f"{flag(name)} must be {expected}, not {getattr(self, name)!r}")

    def updated(self, changes: dict[str, Any], origin: str = "the flags") -> Settings:
        """Return the settings with these changes. A column that is given a kind loses the kind it had."""
        changes = {name.replace("-", "_"): value for name, value in changes.items()}
        changes = {name: _checked(name, value, origin) for name, value in changes.items()}
        if isinstance(changes.get("model"), str):
            changes["model"] = changes["model"].lower().replace("_", "-")
        moved = {part.lower() for kind in KINDS for text in changes.get(kind, ()) for part in text.split(",")}
        for kind in KINDS:
            kept = (_without(moved, text) for text in getattr(self, kind))
            changes[kind] = tuple(sorted({*filter(None, kept), *changes.get(kind, ())}))
        return dataclasses.replace(self, **changes)

    def with_files(self, change: Callable[[str], str]) -> Settings:
        """Return the settings with `change` applied to every name of a file, a folder or a URL."""
        changed: dict[str, Any] = {name: tuple(map(change, getattr(self, name))) for name in _NAMING_FILES}
        for name in _NAMING_ONE_FILE:
            if isinstance(value := getattr(self, name), str):
                changed[name] = change(value)
        return dataclasses.replace(self, **changed)

    @property
    def next_item(self) -> bool:
        """Whether the job learns to rank each user's next item, and not to predict a label."""
        return self.user is not None or self.item is not None

    @property
    def validation_file(self) -> str | None:
        if isinstance(self.validation, str):
            return self.validation
        return None

    @property
    def validation_share(self) -> float:
        if isinstance(self.validation, str):
            return 0.0
        return self.validation

    @property
    def reading(self) -> dict[str, Any]:
        """The options for parsing text files, as keywords for `batches.Source`."""
        return {"separator": self.separator, "decimal": self.decimal, "date_order": self.date_order}


def size_in_bytes(text: str) -> int:
    """Return the bytes of a size such as 512MB or 1.5 GiB, or 0 if the text is no size."""
    if not (found := re.fullmatch(r"(\d+\.?\d*) *([kmgt]?)(i?)b?", text.strip().lower())):
        return 0
    number, prefix, is_binary = found.groups()
    base = 1000
    if is_binary:
        base = 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def _without(columns: set[str], text: str) -> str:
    """Remove these columns from a text of names such as "a,b"."""
    return ",".join(part for part in text.split(",") if part.lower() not in columns)


def flag(name: str) -> str:
    """Return what a message calls this setting."""
    if name == "data":
        return "the data"
    return "--" + name.replace("_", "-")


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a TOML file. Its keys are the flags' names, and its paths are relative to it."""
    try:
        raw = path.read_bytes()
        is_utf_16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        config = tomllib.loads(raw.decode("utf-16" if is_utf_16 else "utf-8-sig"))
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise JobError(f"{path}: not valid TOML in UTF-8: {error}") from None
    if (version := config.pop("version", 1)) != 1:
        raise JobError(f"{path}: format version {version}, but this release reads version 1")
    for key in config.keys() & _NAMING_FILES:
        config[key] = [_relative_to_config(path, name) for name in _checked(key, config[key], str(path))]
    for key in _NAMING_ONE_FILE:
        if isinstance(config.get(key), str):
            config[key] = _relative_to_config(path, config[key])
    Settings().updated(config, str(path))  # A mistake that shows here is blamed on the file.
    return config


def _relative_to_config(config: Path, name: str) -> str:
    if "://" in name:
        return name
    return str(config.parent / Path(name).expanduser())


def _checked(name: str, value: Any, origin: str) -> Any:
    """Return the value in the type of this setting, or raise a JobError that blames `origin`."""
    hints = typing.get_type_hints(Settings)
    if name not in hints:
        close = difflib.get_close_matches(name.lower(), hints, n=1)
        advice = "the keys are the names of the flags"
        if close:
            advice = f"did you mean {close[0]}?"
        raise JobError(f"{origin}: no setting {name!r}; {advice}")
    allowed = typing.get_args(hints[name]) or (hints[name],)
    if typing.get_origin(hints[name]) is tuple:
        if value is None:  # Earlier releases stored this for a run without a label.
            value = ()
        elif isinstance(value, (list, tuple)):
            value = tuple(value)
        else:
            value = (value,)
        if all(type(item) is allowed[0] for item in value):
            return value
        raise JobError(f"{origin}: {name} must be a list of {allowed[0].__name__}, not {list(value)!r}")
    if type(value) is int and float in allowed:
        return float(value)
    if type(value) not in allowed:
        raise JobError(f"{origin}: {name} must be of type {allowed[0].__name__}, not {value!r}")
    return value
