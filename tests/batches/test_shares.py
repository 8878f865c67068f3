"""Dividing the reading among ranks and workers, and shuffling across the whole file."""

import csv
import gzip
import pickle
import tempfile
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather
from torch.utils.data import DataLoader

from batches import ClickLoader, DataError, Encoding, RandomSplit, Source, infer_schema, synthetic_clicks
from batches.files import columnar, lines, part, stream
from batches.loading import shares
from batches.loading.rows import Rows
from batches.values.ids import row_keys
from tests.batches.logs import HEADER, rows, text, write
from tests.batches.test_loader import by_row, numbers
from trainpipe.testing import run_ranks

ROWS = rows(4000)
TABLE = pa.table({name: [row[index] for row in ROWS] for index, name in enumerate(HEADER)})
SCHEMA = infer_schema(TABLE)


def use_small_segments(patch):
    patch.setattr(part, "PIECE_ROWS", 50)
    patch.setattr(stream, "BLOCK_BYTES", 3000)
    patch.setattr(shares, "FEWEST_TO_DIVIDE", 0)


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    use_small_segments(monkeypatch)


def many_files(path):
    path.mkdir()
    for first in range(0, len(ROWS), 250):
        write(path, text(ROWS[first : first + 250]), f"day_{first}.csv")


LAYOUTS = {
    "csv": lambda path: path.write_text(text(ROWS)),
    "quoted, crlf and a bom": lambda path: path.write_text(
        text(ROWS, quoting=csv.QUOTE_ALL, lineterminator="\r\n"), "utf-8-sig"
    ),
    "windows-1252": lambda path: path.write_text(text(ROWS), "cp1252"),
    "gzip": lambda path: path.write_bytes(gzip.compress(text(ROWS).encode())),
    "parquet": lambda path: pq.write_table(TABLE, path, row_group_size=120),
    "feather": lambda path: feather.write_feather(TABLE, path, chunksize=120),
    "many files": many_files,
}


@pytest.fixture
def parsed(monkeypatch):
    """How many rows were parsed or decoded, a piece at a time."""
    counts = []
    load, tables = lines.LineFile._load, columnar.ColumnarFile._tables

    def counted(table):
        counts.append(len(table))
        return table

    monkeypatch.setattr(lines.LineFile, "_load", lambda *arguments: counted(load(*arguments)))
    monkeypatch.setattr(columnar.ColumnarFile, "_tables", lambda *arguments: map(counted, tables(*arguments)))
    return counts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_of_8_ranks_parses_under_a_quarter_and_no_row_is_lost(layout, parsed, tmp_path):
    LAYOUTS[layout](tmp_path / "log")
    train, found, sizes = RandomSplit().train, {}, []
    for rank in range(8):
        parsed.clear()
        batches = list(
            ClickLoader(Source(tmp_path / "log", decimal="."), SCHEMA, rows=train, rank=rank, world_size=8)
        )
        assert 0 < sum(parsed) <= len(ROWS) / 4
        found |= by_row(batches)
        sizes.append(len(numbers(batches)))
    assert found == by_row(ClickLoader(TABLE, SCHEMA, rows=train))
    assert sum(sizes) == len(found) and max(sizes) - min(sizes) <= 1


def test_line_breaks_in_cells_and_blank_rows_do_not_shift_row_numbers(tmp_path):
    table = [[index % 2, f"a\n{index % 7}" if index % 5 else "", index] for index in range(2000)]
    path = write(tmp_path, text(table, ["clicked", "note", "row"]).replace("0\n1,", "0\n\n,,\n1,"))
    source = Source(path)
    for rank in range(3):
        for chunk in shares.own_chunks(source, ["row"], None, rank, 3):
            assert chunk.column("row").cast(pa.int64()).to_pylist() == chunk.rows.tolist()


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.text(st.sampled_from('ab,"\né'), max_size=5), min_size=20, max_size=60),
    st.integers(2, 5),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252"]),
    st.booleans(),
)
def test_ranks_that_scan_shares_of_a_file_find_its_rows_or_give_up(
    tmp_path_factory, cells, ranks, encoding, breaks
):
    cells = cells if breaks else [cell.replace("\n", "") for cell in cells]
    content = text([[f"r{index}", cell] for index, cell in enumerate(cells)], ["row", "note"])
    source = Source(
        write(tmp_path_factory.getbasetemp(), content.encode(encoding), "shares.csv"), separator=","
    )

    def read(wanted):
        chunks = source.chunks(["note"], wanted)
        return [
            (chunk.locate(at), cell)
            for chunk in chunks
            for at, cell in enumerate(chunk.column("note").to_pylist())
        ]

    (file,) = source.parts
    file.segments = part.joined_segments([file.find_segments_in(rank, ranks) for rank in range(ranks)])
    assert breaks or file.segments is not None
    assert read(lambda rows: True) == read(None)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 60), max_size=20), st.integers(1, 9), st.floats(0, 1))
def test_any_segments_are_divided_evenly(sizes, readers, share):
    ends = np.cumsum(sizes).tolist()
    segments = [range(end - size, end) for end, size in zip(ends, sizes, strict=True)]
    everything = np.arange(sum(sizes))

    def chosen(rows):
        return row_keys(rows, 1) < share * 2.0**64

    by_rank = [
        shares.Share(ranges).contains(everything) & chosen(everything)
        for ranges in shares.divide(segments, chosen, readers)
    ]
    assert (np.sum(by_rank, axis=0) == chosen(everything)).all()
    assert np.ptp(np.sum(by_rank, axis=1)) <= 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_change_no_batch(shuffle, tmp_path):
    path = write(tmp_path, text(ROWS))
    options = {"shuffle": shuffle, "rank": 1, "world_size": 2, "buffer_bytes": 20_000}
    alone, helped = (list(ClickLoader(path, SCHEMA, 32, workers=workers, **options)) for workers in (0, 3))
    assert numbers(alone) == numbers(helped) and by_row(alone) == by_row(helped)


def test_dataloader_workers_divide_segments_too(tmp_path):
    loader = ClickLoader(write(tmp_path, text(ROWS)), SCHEMA, shuffle=True, buffer_bytes=20_000)
    assert sorted(numbers(DataLoader(loader, batch_size=None, num_workers=2))) == list(range(len(ROWS)))


def described(schema):
    return schema, [(column.vocabulary.tolist(), column.sample.tolist()) for column in schema.columns]


def schema_of(path, **options):
    return described(
        infer_schema(path, rows=RandomSplit().train, encoding=Encoding(max_vocabulary=6), **options)
    )


def infer_on_ranks(good, bad, expected):
    with pytest.MonkeyPatch.context() as patch:
        use_small_segments(patch)
        counts, load = [], lines.LineFile._load
        patch.setattr(lines.LineFile, "_load", lambda *given: counts.append(given[2].rows) or load(*given))
        patch.setattr("batches.columns.infer._SAMPLE_ROWS", 100)
        assert schema_of(good, across_ranks=True, workers=2) == expected
        assert sum(counts) < 0.7 * len(ROWS)
        with pytest.raises(DataError, match="line 4002, column 'price': 'oops'"):
            infer_schema(bad, across_ranks=True)


def test_the_schema_is_the_same_from_any_readers_and_so_is_an_error(tmp_path):
    good = write(tmp_path, text(ROWS))
    bad = write(tmp_path, text([*ROWS, [*ROWS[0][:3], "oops", *ROWS[0][4:]]]), "bad.csv")
    expected = schema_of(good)
    assert schema_of(good, workers=3) == expected
    run_ranks(infer_on_ranks, 2, good, bad, expected)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("done", [1, 9, 20, 41, 42])
def test_a_divided_file_resumes_exactly(done, shuffle, tmp_path):
    path = write(tmp_path, text(ROWS))
    options = {"shuffle": shuffle, "rank": 2, "world_size": 3, "buffer_bytes": 20_000}
    original, resumed = (
        ClickLoader(path, SCHEMA, 32, **options),
        ClickLoader(path, SCHEMA, 32, workers=2, **options),
    )
    batches = iter(original)
    list(islice(batches, done))
    resumed.load_state_dict(original.state_dict())
    assert [batch.rows.tolist() for batch in resumed] == [batch.rows.tolist() for batch in batches]
    assert numbers(resumed) == numbers(original)
    assert numbers(pickle.loads(pickle.dumps(resumed))) == numbers(original)


def test_a_position_of_version_1_goes_on_in_the_order_of_version_1():
    table = synthetic_clicks(1000)
    schema = infer_schema(table)
    loader = ClickLoader(table, schema, 32, shuffle=True, seed=5, rank=1, world_size=2, buffer_bytes=9000)
    order = {"batch_size": 32, "shuffle": True, "seed": 5, "world_size": 2, "buffer_bytes": 9000}
    loader.load_state_dict({"version": 1, "epoch": 2, "batches": 5, "order": order})
    # As the first release printed them.
    assert [batch.rows[0].item() for batch in loader] == [
        237,
        487,
        443,
        413,
        729,
        625,
        761,
        775,
        793,
        953,
        999,
    ]
    assert loader.state_dict()["streaming"]


def test_a_file_sorted_by_label_is_mixed_throughout_and_never_held_whole(monkeypatch):
    table = synthetic_clicks(20_000).sort_by("clicked")
    schema, joined, join = infer_schema(table), [], Rows.join
    monkeypatch.setattr(Rows, "join", lambda parts: joined.append(sum(map(len, parts))) or join(parts))
    loader = ClickLoader(table, schema, 500, shuffle=True, buffer_bytes=80_000)
    first, second = list(loader), list(loader)
    assert max(joined) <= 1100
    assert [batch.batch_size for batch in first] == [500] * 40
    assert max(abs(batch.labels.mean() - schema.positive_rate) for batch in first) < 0.08
    assert numbers(first) != numbers(second) and by_row(first) == by_row(ClickLoader(table, schema))
    streamed = next(iter(ClickLoader(table, schema, 500, shuffle=True, buffer_bytes=80_000, streaming=True)))
    assert streamed.labels.sum() == 0


def test_a_full_disk_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b", buffering=0))  # noqa: SIM115
    with pytest.raises(DataError, match=r"No space left.*TMPDIR"):
        next(iter(ClickLoader(TABLE, SCHEMA, shuffle=True, buffer_bytes=20_000)))


def test_a_file_that_changes_under_a_reader_is_reported(tmp_path):
    source = Source(write(tmp_path, text(ROWS)))
    source.segments()
    write(tmp_path, text(ROWS[:100]))
    with pytest.raises(DataError, match="changed while"):
        list(ClickLoader(source, SCHEMA, rank=1, world_size=2))
