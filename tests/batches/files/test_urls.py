"""URLs, on fsspec's memory file system and on a server of our own on the loopback interface."""

import gzip
import http.server
import io
import re
import sys
import threading

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batches import ClickLoader, DataError, Source, infer_schema
from batches.loading import shares
from tests.batches.logs import HEADER, encoded, rows, text, write

ROWS = rows()
TABLE = pa.table({name: [row[index] for row in ROWS] for index, name in enumerate(HEADER)})


def parquet(table):
    buffer = io.BytesIO()
    pq.write_table(table, buffer, row_group_size=9)
    return buffer.getvalue()


FILES = {
    "log.csv": text(ROWS).encode(),
    "log.gz": gzip.compress(text(ROWS).encode()),
    "log.parquet": parquet(TABLE),
}


@pytest.fixture
def clean(tmp_path):
    return encoded(write(tmp_path, text(ROWS)))


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe({f"/logs/{name}": content for name, content in FILES.items()})
    yield filesystem
    filesystem.rm("/logs", recursive=True)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves FILES. Only below /ranges/ does it honour a Range header."""

    def do_GET(self):
        content = FILES.get(self.path.partition("?")[0].rpartition("/")[2])
        if content is None:
            return self.send_error(403 if "private" in self.path else 404)
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        ranged = asked and self.path.startswith("/ranges/")
        self.send_response(206 if ranged else 200)
        if ranged:
            content = content[int(asked[1]) : int(asked[2]) + 1]
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("name", FILES)
def test_a_file_in_memory(name, memory, clean):
    assert encoded(f"memory://logs/{name}") == clean


def test_folders_globs_and_partitions_in_memory(memory, clean):
    memory.pipe(
        {"/logs/days/day=2/a": text(ROWS[:20]).encode(), "/logs/days/day=10/a": parquet(TABLE.slice(20))}
    )
    memory.pipe("/logs/days/_SUCCESS", b"x")
    assert encoded("memory://logs/days") == encoded("memory://logs/days/*/a") == clean
    assert Source("memory://logs/days/*10/a").names[-1] == "day"
    assert (
        len(Source("memory://logs/days").without(Source("memory:///logs/days/day=2/a").locations).parts) == 1
    )


@pytest.mark.parametrize("folder", ["ranges", "whole"])
@pytest.mark.parametrize("name", FILES)
def test_a_file_on_a_server(folder, name, server, clean, monkeypatch):
    source = Source(f"{server}/{folder}/{name}?signature=a")
    assert encoded(source) == clean
    monkeypatch.setattr(shares, "FEWEST_TO_DIVIDE", 0)
    loaders = [ClickLoader(source, infer_schema(source), rank=rank, world_size=2) for rank in range(2)]
    assert sorted(row for loader in loaders for batch in loader for row in batch.rows.tolist()) == list(
        range(60)
    )


def test_a_file_url(tmp_path, clean):
    assert encoded((tmp_path / "log.csv").as_uri()) == clean


def test_errors_name_the_cause_and_no_secret(server, memory):
    for url, message in (
        ("memory://logs/gone.csv", "gone.csv: no such file"),
        ("memory://logs/*.tsv", "no file matches"),
        ("abacus://logs/a.csv", "Protocol not known: abacus"),
        (f"{server}/gone.csv?token=secret", "gone.csv: no such file"),
        (server.replace("//", "//me:secret@") + "/private.csv", "private.csv: cannot be read: Forbidden"),
    ):
        with pytest.raises(DataError, match=message) as raised:
            Source(url)
        assert "secret" not in str(raised.value)


def test_a_missing_backend_names_its_package(monkeypatch):
    # Nothing is contacted, whatever is installed. fsspec remembers s3fs once another test has used it.
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(DataError, match=r"a package is missing.*gcsfs"):
        Source("gs://bucket/log.csv")
