"""The commands that use a trained model: `evaluate`, `predict`, `recommend` and `export`.

Each takes a *run*, which is the folder that `trainpipe train --out` has written. `commands.py` registers them
with Typer, which makes a flag of each parameter. They import their work late, so that --help needs no torch.
"""

import contextlib
import itertools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import trainpipe
from trainpipe.cli import display
from trainpipe.cli import options as o
from trainpipe.job.planning.settings import JobError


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
        source = _source(users, joins=None, arguments=arguments)
    from trainpipe.checkpoint.storage import as_path
    from trainpipe.job.recommending.filters import ItemFilter, fresher_tables
    from trainpipe.job.runs.recommender import Recommender
    from trainpipe.job.runs.scores import write_tables
    from trainpipe.job.runs.served import ServedRun

    joined_tables = fresher_tables(run, join or (), _parsing_options(arguments))
    model = ServedRun(run, device or "cpu", joined_tables).current
    item_filter = ItemFilter(allow, block, where or ())
    if isinstance(model, Recommender):
        if given := [name for name in ("log", "user", "item", "label") if arguments[name]]:
            raise JobError(
                f"--{given[0]} is for a run that predicts a label, and {as_path(run)} ranks the next item"
            )
        audience = model.audience(source)
        tables = model.recommendations(audience, k, item_filter, repeats)
        warnings = audience.warnings()
    else:
        log_source = None
        if log:
            log_source = _source(log, joins=None, arguments=arguments)
        ranker = model.ranker(log_source, user, item, label)
        tables = ranker.recommendations(source, k, item_filter, repeats)
        warnings = ranker.warnings
    first = next(tables)
    inputs = _files_of([*(users or ()), allow, block, *(log or ()), *(join or ())])
    destination = _destination(out)
    rows = write_tables(itertools.chain([first], tables), first, destination, inputs)
    if destination is not None:
        print(f"{rows:,} items in {destination}")
    display.show_warnings(warnings + item_filter.warnings)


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
        settings, _ = RunFolder(run).read_settings()
        counts = export_embeddings(model, settings, ids or (), file)
        print(f"{counts['ids']:,} vectors in {file}")
        if counts["unnamed"]:
            display.show_warnings(
                [f"{counts['unnamed']:,} known ids are not in these rows; add files with --ids"]
            )


def _parsing_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return those of a command's arguments that say how to parse a text file."""
    return {name: arguments[name] for name in ("separator", "decimal", "date_order")}


def _source(data: list[str], joins: list[str] | None, arguments: dict[str, Any]) -> Any:
    """Open the files as one table, with the tables of --join added. `arguments` are all the command's."""
    from batches import Source
    from trainpipe.job.inputs.data import with_joins

    reading = _parsing_options(arguments)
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
