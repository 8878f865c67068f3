import contextlib
import io
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyarrow import csv

from batches import synthetic_clicks
from trainpipe.cli import main


class Result(NamedTuple):
    """What a command left."""

    code: int
    out: str
    err: str

    def number(self, name):
        (line,) = [line for line in self.out.splitlines() if line.startswith(f"{name} ")]
        return float(line.removeprefix(name))


def command(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    out.seek(0)
    return Result(exit.value.code, out.read(), err.getvalue())


def succeeds(*arguments):
    result = command(*arguments)
    assert result.code == 0, result.err
    return result


def fails(*arguments):
    """The one line that the command printed."""
    result = command(*arguments)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1), result
    return result.err


def log_table(rows, seed=0):
    table = synthetic_clicks(rows, seed)
    tags = pc.binary_join(table["tags"].cast(pa.list_(pa.string())), "|")
    return table.set_column(4, "tags", tags).append_column(
        "request", pa.array([f"r{i}" for i in range(rows)])
    )


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    csv.write_csv(log_table(4000), folder / "train.csv")
    csv.write_csv(log_table(500, seed=1), folder / "test.csv")
    return folder


@pytest.fixture(scope="session")
def run(logs):
    """A finished run's folder, and what its command printed."""
    options = ["--test", logs / "test.csv", "--group", "site_id", "--epochs", 3, "--batch-size", 128]
    return logs / "run", succeeds("train", logs / "train.csv", *options, "--trace", "--out", logs / "run")
