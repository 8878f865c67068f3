"""Declares the commands of `trainpipe`. Those that use a trained model are in `applying.py`.

Typer makes a flag of each parameter, and `options.py` has the flags' types and help. A command turns its
flags into a call of `trainpipe.job`. It imports that only when it runs, so that --help does not load torch.
"""

import contextlib
import dataclasses
from typing import Annotated, Any

import typer

import trainpipe
from trainpipe.cli import applying, display
from trainpipe.cli import options as o
from trainpipe.job.planning.settings import Settings, read_config

app = typer.Typer(
    help="Train, evaluate and apply recommender models.",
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


def _given_settings(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the config file's settings, and then those of the flags that were given."""
    # The parameter of --list is named `lists`, so that it does not hide the built-in.
    arguments = {**arguments, "list": arguments.get("lists")}
    with contextlib.suppress(ValueError):  # A number is a share of the rows, and other text names a file.
        arguments["validation"] = float(arguments.get("validation") or "")
    names = {field.name for field in dataclasses.fields(Settings)}
    flags = {
        name: value for name, value in arguments.items() if name in names and value not in (None, [], ())
    }
    if arguments["config"] is None:
        return [{}, flags]
    return [read_config(arguments["config"]), flags]


@app.command()
def train(
    data: o.TrainingFiles = None,
    config: o.Config = None,
    label: o.Label = None,
    weight: o.Weight = None,
    group: o.Group = None,
    user: o.User = None,
    item: o.Item = None,
    history: o.History = None,
    join: o.Join = None,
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
    refit: o.Refit = None,
    repeats: o.Repeats = None,
    init: o.Init = None,
    follow: o.Follow = None,
    settle: o.Settle = None,
    max_wait: o.MaxWait = None,
    model: o.Model = None,
    dim: o.Dim = None,
    epochs: o.Epochs = None,
    batch_size: o.BatchSize = None,
    lr: o.Lr = None,
    table_lr: o.TableLr = None,
    table_optimizer: o.TableOptimizer = None,
    table_weight_decay: o.TableWeightDecay = None,
    table_dtype: o.TableDtype = None,
    table_ids: o.TableIds = None,
    table_ttl: o.TableTtl = None,
    cache: o.Cache = None,
    cache_folder: o.CacheFolder = None,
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
    """Train a model and print its quality on held-out rows."""
    changes = _given_settings(locals())
    from trainpipe.cli import training

    training.train(changes, out, resume, overwrite, trace)


@app.command()
def inspect(
    data: o.Files,
    config: o.Config = None,
    as_json: o.Json = False,
    label: o.Label = None,
    weight: o.Weight = None,
    user: o.User = None,
    item: o.Item = None,
    history: o.History = None,
    join: o.Join = None,
    numeric: o.Numeric = None,
    categorical: o.Categorical = None,
    lists: o.Lists = None,
    timestamp: o.Timestamp = None,
    vector: o.Vector = None,
    ignore: o.Ignore = None,
    time: o.Time = None,
    dim: o.Dim = None,
    workers: o.Workers = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
    list_separator: o.ListSeparator = None,
) -> None:
    """Show how a file would be read: kinds, missing values, cardinalities and table memory."""
    changes = _given_settings(locals())
    from batches.loading.readers import Readers
    from trainpipe.job.inputs.data import open_log, with_joins
    from trainpipe.job.inputs.event_data import read_event_data
    from trainpipe.job.planning.columns import find_schema
    from trainpipe.job.planning.resolve import resolve_settings, without_following

    settings = resolve_settings(without_following(changes), folder=None, resume=False)
    with display.busy("reading the data"):
        source = with_joins(open_log(settings), settings.join, settings.reading)
        readers = Readers(settings.workers)
        if settings.next_item:
            schema, _ = read_event_data(settings, source, readers, earlier=None)
        else:
            schema = find_schema(settings, source, rows=None, readers=readers)
    if as_json:
        display.show_schema_json(schema, settings)
    else:
        display.show_schema(schema, settings)
        display.show_warnings(schema.warnings)


app.command()(applying.evaluate)
app.command()(applying.predict)
app.command()(applying.recommend)
app.command()(applying.export)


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
