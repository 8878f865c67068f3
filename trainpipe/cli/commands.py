"""The commands. Each turns its flags into a call of `trainpipe.job`, and has `display` print the result."""

import contextlib
import dataclasses
import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import trainpipe
from trainpipe.cli import display
from trainpipe.cli import options as o
from trainpipe.job.planning.settings import JobError, Settings, read_config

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


def _changes(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the config file's settings, and then those of the flags that were given."""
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


def _reading(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in ("separator", "decimal", "date_order")}


def _source(data: list[str], joins: list[str] | None, arguments: dict[str, Any]) -> Any:
    from batches import Source
    from trainpipe.job.inputs.data import with_joins

    reading = _reading(arguments)
    return with_joins(Source(data, **reading), joins or (), reading)


def _destination(out: str | None) -> Any:
    """Return the path or the URL that --out names, in a form that shows no password."""
    from trainpipe.checkpoint.storage import as_path

    if out is None:
        return None
    return as_path(out)


def _files_of(names: list[str | None]) -> list[Any]:
    """Return the files that these names stand for. A name that stands for none is passed over."""
    from batches.errors import DataError
    from batches.files.location import find_files

    files = []
    for name in filter(None, names):
        with contextlib.suppress(DataError):
            files += find_files(name)
    return files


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
    changes = _changes(locals())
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
    changes = _changes(locals())
    from batches.loading.readers import Readers
    from trainpipe.job.inputs.data import open_log, with_joins
    from trainpipe.job.inputs.event_data import read_event_data
    from trainpipe.job.planning.columns import find_schema
    from trainpipe.job.planning.resolve import resolve_settings, without_following

    settings = resolve_settings(without_following(changes), None, resume=False)
    with display.busy("reading the data"):
        source = with_joins(open_log(settings), settings.join, settings.reading)
        readers = Readers(settings.workers)
        if settings.next_item:
            schema, _ = read_event_data(settings, source, readers, None)
        else:
            schema = find_schema(settings, source, None, readers)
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
    join: o.Join = None,
    device: o.Device = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
) -> None:
    """Print a trained model's quality on all rows of a labelled file."""
    source = _source(data, join, locals())
    from trainpipe.job.runs.folder import VERSION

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
    out: o.OutTable = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="Copy these beside the score.")
    ] = None,
    join: o.Join = None,
    device: o.Device = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
) -> None:
    """Score every row of a file, in order. It needs no label."""
    source = _source(data, join, locals())
    from batches.fit.drift import Drift
    from trainpipe.checkpoint.storage import as_path
    from trainpipe.job.runs.predictor import Predictor
    from trainpipe.job.runs.scores import write_scores

    predictor = trainpipe.load(run, device or "cpu").current
    drift = Drift()
    if not isinstance(predictor, Predictor):
        raise JobError(f"{as_path(run)} ranks items for users, and scores no rows; use `trainpipe recommend`")
    destination = _destination(out)
    rows = write_scores(predictor, source, tuple(keep or ()), destination, drift)
    if destination is not None:
        print(f"{rows:,} scores in {destination}")
    display.show_warnings(drift.warnings(predictor.schema))


@app.command()
def recommend(
    run: o.Run,
    k: Annotated[int, typer.Option("-k", "--k", metavar="N", help="Items for each user.")] = 10,
    users: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Only these users, with any events that it holds."),
    ] = None,
    out: o.OutTable = None,
    allow: o.Allow = None,
    block: o.Block = None,
    where: o.Where = None,
    repeats: o.OwnItems = None,
    join: o.Join = None,
    log: o.Log = None,
    user: o.RankedUser = None,
    item: o.RankedItem = None,
    label: o.RankedLabel = None,
    device: o.Device = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    date_order: o.DateOrder = None,
) -> None:
    """Write each user's best items."""
    arguments = dict(locals())
    source = None
    if users:
        source = _source(users, None, arguments)
    from trainpipe.checkpoint.storage import as_path
    from trainpipe.job.recommending.filters import ItemFilter, fresher_tables
    from trainpipe.job.runs.recommender import Recommender
    from trainpipe.job.runs.scores import write_tables
    from trainpipe.job.runs.served import ServedRun

    model = ServedRun(run, device or "cpu", fresher_tables(run, join or (), _reading(arguments))).current
    wanted = ItemFilter(allow, block, where or ())
    if isinstance(model, Recommender):
        if given := [name for name in ("log", "user", "item", "label") if arguments[name]]:
            raise JobError(
                f"--{given[0]} is for a run that predicts a label, and {as_path(run)} ranks the next item"
            )
        audience = model.audience(source)
        tables = model.recommendations(audience, k, wanted, repeats)
        warnings = audience.warnings()
    else:
        log_source = None
        if log:
            log_source = _source(log, None, arguments)
        ranker = model.ranker(log_source, user, item, label)
        tables = ranker.recommendations(source, k, wanted, repeats)
        warnings = ranker.warnings
    first = next(tables)
    inputs = _files_of([*(users or ()), allow, block, *(log or ()), *(join or ())])
    destination = _destination(out)
    rows = write_tables(itertools.chain([first], tables), first, destination, inputs)
    if destination is not None:
        print(f"{rows:,} items in {destination}")
    display.show_warnings(warnings + wanted.warnings)


@app.command()
def export(
    run: o.Run,
    out: Annotated[str, typer.Option(metavar="FILE", help=".pt2 or .onnx; or .parquet with --embeddings.")],
    int8: Annotated[bool, typer.Option("--int8", help="Store the tables as 8-bit numbers.")] = False,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Write each id's vector as Parquet.")
    ] = False,
    ids: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Rows with the ids to write, if not the training files."),
    ] = None,
) -> None:
    """Write a model that runs without trainpipe, or its vectors by id."""
    from trainpipe.job.runs.export import export_embeddings, export_model
    from trainpipe.job.runs.folder import RunFolder

    file = _destination(out)
    name = Path(file.name)
    vectors_alone = name.suffix.lower() == ".parquet"
    if (vectors_alone or ids) and not embeddings:
        raise JobError("--ids and a .parquet file go with --embeddings; a model's name ends in .pt2 or .onnx")
    if vectors_alone and int8:
        raise JobError("--int8 is for a model in .pt2 or .onnx; embeddings are written as float32")
    model = trainpipe.load(run).current
    if not vectors_alone:
        print(*export_model(model, file, int8), sep="\n")
        file = file.with_name(f"{name.stem}.embeddings.parquet")
    if embeddings:
        counts = export_embeddings(model, RunFolder(run).read_settings()[0], ids or (), file)
        print(f"{counts['ids']:,} vectors in {file}")
        if counts["unnamed"]:
            display.show_warnings(
                [f"{counts['unnamed']:,} known ids are not in these rows; add files with --ids"]
            )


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
