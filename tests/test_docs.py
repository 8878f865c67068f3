"""Every Python sample in the manual runs as written, and every link leads somewhere."""

import contextlib
import io
import os
import re
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from batches import synthetic_clicks
from tests.trainpipe.cli.conftest import succeeds
from tests.trainpipe.following.hours import metrics, write_hours
from trainpipe.testing import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[be]*/README.md")), *sorted((ROOT / "docs").glob("*.md"))]


def samples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def execute(folder, code):
    os.chdir(folder)
    exec(code, {"__name__": "sample"})


@pytest.fixture
def logs(tmp_path, monkeypatch):
    table = synthetic_clicks(1000).drop_columns("tags")
    table = table.append_column("zip", table["site_id"]).append_column("request_id", pa.array(range(1000)))
    parquet.write_table(table, tmp_path / "clicks.parquet")
    for name in ("clicks", "yesterday", "tomorrow"):
        csv.write_csv(table, tmp_path / f"{name}.csv")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("page", "ranks"),
    [
        ("tables", 1),
        ("embeddings", 2),
        ("checkpoints", 2),
        ("from-torchrec", 2),
        ("data", 1),
        ("trainer", 1),
        ("stages", 4),
    ],
)
def test_page(on_ranks, logs, page, ranks):
    on_ranks(ranks, execute, logs, "\n".join(samples(f"docs/{page}.md")))


def test_the_frameworks_page(logs):
    pytest.importorskip("accelerate"), pytest.importorskip("lightning")
    run_ranks(execute, 2, logs, "\n".join(samples("docs/frameworks.md")))


TWO_HOSTS = """
import os, signal, sys, torch, trainpipe
from trainpipe import checkpoint
from tests.oracle import Model, build, make_data
trainpipe.init_distributed()
pipeline, folder = build(Model(), plan="row_wise"), sys.argv[1]

def loader():
    for n, batch in enumerate(make_data([40])[0]):
        if (n, pipeline.rank) == (9, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        yield batch

loader = loader()
"""


def test_the_clusters_page_with_two_launchers(tmp_path):
    """Each stands for a host. One of them is told to stop, and both save and exit."""
    (tmp_path / "train.py").write_text(
        TWO_HOSTS + samples("docs/clusters.md")[0].replace("143", "0") + "1 / 0"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    command = samples("docs/clusters.md", "sh")[0].replace("\\\n", "").replace("FIRST_HOST:29400", endpoint)
    _, *options, script = (
        command.replace("per-node 8", "per-node 1").replace("restarts 3", "restarts 0").split()
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    hosts = [subprocess.Popen([*launcher, script, "saved"], cwd=tmp_path, env=environment) for _ in range(2)]
    try:
        assert [host.wait(200) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.terminate()
    assert {part.name for part in tmp_path.glob("saved/000001-step*/rank-*")} == {"rank-0", "rank-1"}


def test_the_command_line_page(logs):
    for line in samples("docs/cli.md", "sh")[0].splitlines():
        succeeds(*line.split()[1:])
    execute(logs, samples("docs/cli.md")[0])
    assert len((logs / "scores.csv").read_text().splitlines()) == 1001


def test_the_continuous_page(logs, memory_store):
    """The commands end when the files run out, and a folder in memory stands for the bucket."""
    write_hours([0])
    names = {"__name__": "sample"}
    start, from_a_run, in_a_bucket = (block.splitlines() for block in samples("docs/continuous.md", "sh"))

    def run(lines):
        for line in lines:
            ending = ["--settle", 0, "--max-wait", 0] * ("--follow" in line)
            succeeds(*line.replace("s3://shop", memory_store).split()[1:], *ending)

    run(start)
    exec(samples("docs/continuous.md")[0].replace("wait(10)", "wait(0.05)"), names)
    try:
        before = names["model"].predict(names["request"])
        write_hours([1])
        run(start)
        deadline = time.monotonic() + 60
        while names["model"].predict(names["request"]) == before:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        names["stopping"].set()

    write_hours([2], "history")
    run(from_a_run)
    fsspec.filesystem("memory").put("hours", f"{memory_store}/hours", recursive=True)
    run(in_a_bucket)
    assert metrics(f"{memory_store}/run")["files"] == 2


def test_the_pipeline_page(tmp_path):
    (tmp_path / "sample.py").write_text("\n".join(samples("docs/pipeline.md")))
    done = subprocess.run(
        [sys.executable, tmp_path / "sample.py"], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr


def printed_by(folder, script, *arguments):
    """Run a script as `python SCRIPT ARGUMENTS` in `folder` would, and return what it printed."""
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.argv = [script, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(script, run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_readme_sample_learns(on_ranks, tmp_path, ranks):
    (tmp_path / "train.py").write_text(samples("README.md")[0])
    output = "".join(on_ranks(ranks, printed_by, tmp_path, "train.py"))
    first, last = map(float, re.fullmatch(r"loss (\S+) -> (\S+)\n", output).groups())
    assert last < first / 10


def test_the_tutorial_prints_what_it_says(on_ranks, real_data, tmp_path):
    _header, ratings = real_data("ml-100k/atomic/ml-100k.inter").read_text().split("\n", 1)
    (tmp_path / "ml-100k").mkdir()
    (tmp_path / "ml-100k/u.data").write_text(ratings)
    for code in samples("docs/tutorial.md"):
        (tmp_path / code.split()[1]).write_text(code)  # Its first line is a comment with the file's name.
    runs = "".join(samples("docs/tutorial.md", "console")).split("$ ")[1:]
    assert len(runs) == 5
    for run in runs:
        command, expected = run.split("\n", 1)
        ranks = 2 if command.startswith("torchrun") else 1
        arguments = re.search(r"\w+\.py.*", command).group().split()
        assert "".join(on_ranks(ranks, printed_by, tmp_path, *arguments)) == expected, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
