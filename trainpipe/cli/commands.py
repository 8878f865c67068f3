"""The commands."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import trainpipe
from trainpipe.cli import display
from trainpipe.cli import options as o
from trainpipe.job.folder import VERSION, RunFolder
from trainpipe.job.settings import Settings, read_config

app = typer.Typer(
    help="Train, evaluate and apply click models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trainpipe {trainpipe.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None: ...


def _changes(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """The config file's settings, then those of the flags that were given."""
    arguments = {**arguments, "list": arguments.get("lists")}
    with contextlib.suppress(ValueError):  # a number is a share of the rows; other text names a file
        arguments["validation"] = float(arguments.get("validation") or "")
    names = {field.name for field in dataclasses.fields(Settings)}
    flags = {
        name: value for name, value in arguments.items() if name in names and value not in (None, [], ())
    }
    return [read_config(arguments["config"]) if arguments["config"] else {}, flags]


@app.command()
def train(
    data: o.TrainingFiles = None,
    config: o.Config = None,
    label: o.Label = None,
    weight: o.Weight = None,
    group: o.Group = None,
    numeric: o.Numeric = None,
    categorical: o.Categorical = None,
    lists: o.Lists = None,
    timestamp: o.Timestamp = None,
    vector: o.Vector = None,
    ignore: o.Ignore = None,
    time: o.Time = None,
    test: o.Test = None,
    validation: o.Validation = None,
    split: o.Split = None,
    model: o.Model = None,
    dim: o.Dim = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    lr: o.Lr = None,
    table_lr: o.TableLr = None,
    seed: o.Seed = None,
    ranks: o.Ranks = None,
    workers: o.Workers = None,
    stages: o.Stages = None,
    grad_accum: o.GradAccum = None,
    amp: o.Amp = None,
    staleness: o.Staleness = None,
    wire_dtype: o.WireDtype = None,
    compile: o.Compile = None,
    device: o.Device = None,
    out: o.Out = None,
    resume: o.Resume = False,
    overwrite: o.Overwrite = False,
    checkpoint_every: o.CheckpointEvery = None,
    trace: o.Trace = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
    list_separator: o.ListSeparator = None,
) -> None:
    """Train a click model and print its quality on held-out rows."""
    changes = _changes(locals())
    from trainpipe.comm import ranks as group_of
    from trainpipe.job import launch, plan

    folder = None if out is None else RunFolder(out)
    with launch.joined(plan.resolve_settings(changes, folder, resume)) as settings:
        if launch.was_restarted(folder):
            resume, overwrite = True, False
            settings = plan.resolve_settings([*changes, {"ranks": settings.ranks}], folder, resume)
        with display.busy("reading the data"):
            job = plan.make_plan(settings, folder, resume, overwrite, trace)
        if speaks := group_of.rank() == 0:
            display.show_plan(job)
        outcome = launch.run(job)
    if speaks:
        display.show_outcome(job, outcome)


@app.command()
def inspect(
    data: o.Files,
    config: o.Config = None,
    as_json: o.Json = False,
    label: o.Label = None,
    weight: o.Weight = None,
    numeric: o.Numeric = None,
    categorical: o.Categorical = None,
    lists: o.Lists = None,
    timestamp: o.Timestamp = None,
    vector: o.Vector = None,
    ignore: o.Ignore = None,
    dim: o.Dim = None,
    workers: o.Workers = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
    list_separator: o.ListSeparator = None,
) -> None:
    """Show how a file would be read: kinds, missing values, cardinalities and table memory."""
    changes = _changes(locals())
    from batches.readers import Readers
    from trainpipe.job import plan
    from trainpipe.job.columns import find_schema
    from trainpipe.job.data import open_data

    settings = plan.resolve_settings(changes, None, resume=False)
    with display.busy("reading the data"):
        schema = find_schema(settings, open_data(settings), None, Readers(settings.workers))
    if as_json:
        display.show_schema_json(schema, settings)
    else:
        display.show_schema(schema, settings)
        display.show_warnings(schema.warnings)


@app.command()
def evaluate(
    run: o.Run,
    data: o.Files,
    as_json: o.Json = False,
    group: o.Group = None,
    device: o.Device = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
) -> None:
    """Print a trained model's quality on all rows of a labelled file."""
    from batches import Source

    source = Source(data, separator=separator, decimal=decimal, date_order=date_order)
    results = trainpipe.load(run, device or "cpu").evaluate(source, group)
    if as_json:
        print(json.dumps({"version": VERSION, **results}, indent=1))
    else:
        display.show_metrics(results)
    display.show_warnings(results["warnings"])


@app.command()
def predict(
    run: o.Run,
    data: o.Files,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help=".csv, .tsv or .parquet; else print.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="Copy these beside the score.")
    ] = None,
    device: o.Device = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
) -> None:
    """Score every row of a file, in order. It needs no label."""
    from batches import Source
    from batches.drift import Drift
    from trainpipe.job.scores import write_scores

    source = Source(data, separator=separator, decimal=decimal, date_order=date_order)
    predictor, drift = trainpipe.load(run, device or "cpu"), Drift()
    rows = write_scores(predictor, source, tuple(keep or ()), out, drift)
    if out is not None:
        print(f"{rows:,} scores in {out}")
    display.show_warnings(drift.warnings(predictor.schema))


@app.command()
def setup(
    cpu: Annotated[bool, typer.Option("--cpu", help="Take fbgemm's CPU build, whatever torch's is.")] = False,
) -> None:
    """Install the torchrec and fbgemm builds that match this torch."""
    from trainpipe import install

    raise typer.Exit(install.setup(cpu=cpu))


@app.command()
def doctor() -> None:
    """Print versions and devices, and explain a mismatch."""
    from trainpipe import install

    raise typer.Exit(install.doctor())
