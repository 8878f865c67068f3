"""Declares the flags of the `trainpipe` command, as types that the commands give their parameters.

A value of None means "not given", so that a config file or a resumed run can supply it.
"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from trainpipe.job.planning.settings import MODELS, TABLE_OPTIMIZERS, Settings


def _option(name: str, text: str, panel: str, metavar: str | None = None) -> Any:
    """Declare a flag with this help `text`, under the heading `panel`. Its default comes from Settings."""
    default = getattr(Settings, name.replace("-", "_"), None)
    shown: bool | str = str(default)
    if default in (None, ()) or isinstance(default, bool):
        shown = False
    return typer.Option(f"--{name}", help=text, rich_help_panel=panel, metavar=metavar, show_default=shown)


def _column(name: str, text: str) -> Any:
    """Declare a flag that names one column of the data, or several."""
    if name in ("label", "weight", "group", "user", "item"):
        return _option(name, text, "Columns", "COLUMN")
    return _option(name, text, "Columns", "COLUMNS")


_DATA = "Files, folders, globs or URLs: CSV, Parquet, JSON Lines, Feather, ORC, libsvm or raw Criteo."
Files = Annotated[list[str], typer.Argument(metavar="FILE", help=_DATA, show_default=False)]
TrainingFiles = Annotated[
    list[str] | None, typer.Argument(metavar="FILE", help=f"{_DATA} With none, synthetic clicks.")
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="The folder or URL that `train --out` wrote.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A TOML file of settings; flags override it.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Label = Annotated[
    list[str] | None,
    _column("label", 'What to predict: yes or no, a number, or as in "rating>=4". Repeat for several.'),
]
User = Annotated[str | None, _column("user", "With --item and no label: learn each user's next item.")]
Item = Annotated[str | None, _column("item", "The item of each event.")]
History = Annotated[
    list[str] | None,
    _option("history", "A list of the item's ids, oldest first.", "Columns", "COLUMN[:ITEM]"),
]
Join = Annotated[
    list[str] | None,
    _option("join", "A table of users or items, by a shared column.", "Columns", "FILE[:COLUMN]"),
]
Weight = Annotated[str | None, _column("weight", "Each row's weight in the loss and the metrics.")]
Group = Annotated[str | None, _column("group", "Also report AUC within each value of this column.")]
Numeric = Annotated[list[str] | None, _column("numeric", "Read as amounts. Repeat the flag, or write a,b.")]
Categorical = Annotated[list[str] | None, _column("categorical", "Read as ids.")]
Lists = Annotated[list[str] | None, _column("list", "Read as lists of ids, such as a|b.")]
Timestamp = Annotated[list[str] | None, _column("timestamp", "Read as dates or times.")]
Vector = Annotated[list[str] | None, _column("vector", "Read as vectors of numbers, such as 0.1,0.7.")]
Time = Annotated[list[str] | None, _column("time", "What orders events or --split time, such as day,offset.")]
Ignore = Annotated[list[str] | None, _column("ignore", "Leave out.")]

Separator = Annotated[
    str | None, _option("separator", "Such as ; or :: or tab, spaces or sequences.", "Text files", "TEXT")
]
ListSeparator = Annotated[
    str | None, _option("list-separator", "Between a list's items.", "Text files", "TEXT")
]
Decimal = Annotated[str | None, _option("decimal", "The decimal mark: . or ,", "Text files", "CHAR")]
DateOrder = Annotated[str | None, _option("date-order", "How to read 01/02/2024.", "Text files", "dmy|mdy")]

Test = Annotated[str | None, _option("test", "Test on this, not on a tenth of the rows.", "Training", "FILE")]
Validation = Annotated[
    str | None,
    _option("validation", "Stop early by this file, or this share of the rows.", "Training", "FILE"),
]
_SPLIT = "What is held out: random, time, group or tenth. For events: time if they have any, or else last."
Split = Annotated[str | None, _option("split", _SPLIT, "Training", "NAME")]
Repeats = Annotated[
    bool | None,
    _option(
        "repeats/--no-repeats",
        "Recommend a user's own items again. By default, as the log shows.",
        "Training",
    ),
]
Refit = Annotated[
    bool | None,
    _option("refit/--no-refit", "Train on the latest rows too, once they have been held out.", "Training"),
]
Init = Annotated[
    str | None, _option("init", "Go on from this run's weights and optimizer state.", "Training", "RUN")
]
Model = Annotated[str | None, _option("model", f"One of {', '.join(MODELS)}.", "Training", "NAME")]
Dim = Annotated[int | None, _option("dim", "The size of a table's vectors.", "Training", "N")]
Epochs = Annotated[int | None, _option("epochs", "At most this many; it stops early.", "Training", "N")]
BatchSize = Annotated[int | None, _option("batch-size", "Rows a batch, over all ranks.", "Training", "N")]
Lr = Annotated[
    float | None, _option("lr", "The dense layers' rate: 0.001, or 0.003 on amounts.", "Training", "RATE")
]
TableLr = Annotated[float | None, _option("table-lr", "The tables' learning rate.", "Tables", "RATE")]
TableOptimizer = Annotated[
    str | None, _option("table-optimizer", f"One of {', '.join(TABLE_OPTIMIZERS)}.", "Tables", "NAME")
]
TableWeightDecay = Annotated[
    float | None, _option("table-weight-decay", "For the rows that a step uses.", "Tables", "RATE")
]
TableDtype = Annotated[
    str | None, _option("table-dtype", "bfloat16 or float16 halves the rows.", "Tables", "NAME")
]
TableIds = Annotated[
    str | None, _option("table-ids", "hash, or map: a row for each id as it comes.", "Tables", "NAME")
]
TableTtl = Annotated[
    int | None, _option("table-ttl", "Drop an id that has not trained for N steps.", "Tables", "N")
]
Cache = Annotated[
    str | None, _option("cache", "The most device memory for a rank's tables, such as 4GB.", "Tables", "SIZE")
]
CacheFolder = Annotated[
    str | None, _option("cache-folder", "Keep the rest in files here, not in memory.", "Tables", "DIR")
]
Seed = Annotated[int | None, _option("seed", "One seed gives one result.", "Training", "N")]

_FOLLOWING = "Following a folder"
Follow = Annotated[bool | None, _option("follow", "Train on each new file as it appears.", _FOLLOWING)]
Settle = Annotated[
    float | None, _option("settle", "A file is complete after this long unchanged.", _FOLLOWING, "SECONDS")
]
MaxWait = Annotated[
    float | None, _option("max-wait", "End after this long without a new file.", _FOLLOWING, "SECONDS")
]

Ranks = Annotated[int | None, _option("ranks", "Processes to start and shard tables over.", "Machine", "N")]
Workers = Annotated[int | None, _option("workers", "Threads that read for each rank.", "Machine", "N")]
Stages = Annotated[
    int | None, _option("stages", "Cut the dense layers over this many ranks.", "Machine", "N")
]
GradAccum = Annotated[int | None, _option("grad-accum", "Batches an optimizer step.", "Machine", "K")]
Amp = Annotated[bool | None, _option("amp", "Run the forward pass in bfloat16.", "Machine")]
Staleness = Annotated[int | None, _option("staleness", "1 looks rows up a step early.", "Machine", "0|1")]
WireDtype = Annotated[
    str | None, _option("wire-dtype", "bfloat16 or float16 between ranks.", "Machine", "NAME")
]
Compile = Annotated[bool | None, _option("compile", "torch.compile the dense layers.", "Machine")]
Device = Annotated[str | None, _option("device", "cpu or cuda.", "Machine", "NAME")]

Allow = Annotated[str | None, _option("allow", "Recommend only the items in this file.", "Items", "FILE")]
Block = Annotated[str | None, _option("block", "Never recommend the items in this file.", "Items", "FILE")]
Where = Annotated[
    list[str] | None,
    _option("where", 'Such as in_stock, or "price<20". Repeat for several.', "Items", "CONDITION"),
]
OwnItems = Annotated[
    bool | None,
    _option("repeats/--no-repeats", "Include a user's own items. By default, as in training.", "Items"),
]
_BY_LABEL = "A run that predicts a label"
Log = Annotated[
    list[str] | None,
    _option("log", "Rows with the users and items, if not the training files.", _BY_LABEL, "FILE"),
]
RankedUser = Annotated[str | None, _option("user", "The user's column.", _BY_LABEL, "COLUMN")]
RankedItem = Annotated[str | None, _option("item", "The item's column.", _BY_LABEL, "COLUMN")]
RankedLabel = Annotated[
    str | None, _option("label", "Of several labels, the one to rank by.", _BY_LABEL, "NAME")
]

Out = Annotated[
    str | None, _option("out", "The run's folder or URL. Without it nothing is written.", "Output", "DIR")
]
OutTable = Annotated[str | None, typer.Option(metavar="FILE", help=".csv, .tsv or .parquet; else print.")]
Resume = Annotated[bool, _option("resume", "Continue the run in --out.", "Output")]
Overwrite = Annotated[bool, _option("overwrite", "Replace the run in --out.", "Output")]
CheckpointEvery = Annotated[
    int | None, _option("checkpoint-every", "Also save every N steps.", "Output", "N")
]
Trace = Annotated[
    str | None, _option("trace", "Write a Perfetto timeline, by default into --out.", "Output", "[FILE.json]")
]
