"""Every format gives the batches of the clean CSV file, and one that is not read says what it is."""

import gzip
import io
import json
import pickle
import sqlite3
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

from batches import ClickLoader, DataError, Source, infer_schema
from batches.files import stream
from tests.batches.logs import HEADER, encoded, rows, text, write

ROWS = rows()
TABLE = pa.table({name: [row[index] for row in ROWS] for index, name in enumerate(HEADER)})


def cells(path, **options):
    source = Source(path, **options)
    return [list(row.values()) for chunk in source.chunks(source.names) for row in chunk.table.to_pylist()]


def json_lines(objects):
    return "".join(json.dumps(each, default=str) + "\n" for each in objects)


WRITERS = {
    "feather": lambda path: feather.write_feather(TABLE, path, chunksize=7),
    "orc": lambda path: orc.write_table(TABLE, path),
    "jsonl": lambda path: path.write_text(json_lines(TABLE.to_pylist())),
    "commented jsonl": lambda path: path.write_text("# exported\n" + json_lines(TABLE.to_pylist())),
    "jsonl.gz": lambda path: path.write_bytes(gzip.compress(json_lines(TABLE.to_pylist()).encode())),
    "colons": lambda path: path.write_text(
        "".join("::".join(map(str, row)) + "\n" for row in [HEADER, *ROWS])
    ),
    "spaces": lambda path: path.write_text(text(ROWS, delimiter=" ").replace("\n", "  \n   ")),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("block_bytes", [301, 2**20])
def test_a_format_reads_like_csv(name, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", block_bytes)
    WRITERS[name](tmp_path / "log.data")
    assert encoded(tmp_path / "log.data") == encoded(write(tmp_path, text(ROWS)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            "114::528::5::978563345\n125::523::4::979024344\n",
            [["114", "528", "5", "978563345"], ["125", "523", "4", "979024344"]],
        ),
        (
            '1::"Heat", II::A|B\r\n2::Up: a film::C\r\n3::Go::A\r\n',
            [["1", '"Heat", II', "A|B"], ["2", "Up: a film", "C"], ["3", "Go", "A"]],
        ),
        ("user item  click\n  1   20  0\n 10 \t 3  1 \n", [["1", "20", "0"], ["10", "3", "1"]]),
        ("id,name\n1,a::b::c\n2,d::e::f\n", [["1", "a::b::c"], ["2", "d::e::f"]]),
        ("id,full name here\n1,Ann B Lee\n2,Bo C Day\n", [["1", "Ann B Lee"], ["2", "Bo C Day"]]),
    ],
)
def test_double_colons_and_runs_of_spaces_separate_only_where_nothing_else_does(content, expected, tmp_path):
    assert cells(write(tmp_path, content)) == expected


def test_a_long_separator_can_be_named_and_its_errors_have_lines(tmp_path):
    assert cells(write(tmp_path, "a~~b\n1~~2\n"), separator="~~") == [["1", "2"]]
    with pytest.raises(DataError, match="line 14: 2 fields, but the header has 3"):
        cells(write(tmp_path, "a::b::c\n" + "1::2::3\n" * 11 + "\n1::2\n"))


def test_recbole_headers_give_the_kinds(tmp_path):
    header = "year:TOKEN\tclass:token_seq\tshelf:float\ttimestamp:float\temb:float_seq\tlabel:float\n"
    lines = [
        f"{1980 + i % 5}\tDrama{' War' * (i % 2)}\t{i % 3}\t{881250949 + i}\t{i % 4} 2\t{i % 2}.0\n"
        for i in range(40)
    ]
    path = write(tmp_path, header + "".join(lines), "log.inter")
    schema = infer_schema(path)
    kinds = ["categorical", "list", "numeric", "timestamp", "vector", "label"]
    assert [column.kind for column in schema.columns] == kinds
    assert (schema.label, schema["class"].distinct, schema["year"].amount) == ("label", 2, False)
    # Schemas of version 1 hold the names with their types.
    before = encoded(path, schema)
    schema["year"].name = "year:token"
    assert encoded(path, schema) == before


def test_json_lines_keep_long_ids_mixed_types_inner_objects_and_absent_keys(tmp_path):
    objects = [{"id": 2**70 + i % 2, "user": {"age": 30 + i}, "tags": [1, 2]} for i in range(4)]
    found = cells(write(tmp_path, json_lines([*objects, {"id": "x"}])))
    assert found[1] == [str(2**70 + 1), "31", ["1", "2"]] and found[4] == ["x", None, None]
    assert [row[0] for row in cells(write(tmp_path, json_lines(objects)))[:2]] == [str(2**70), str(2**70 + 1)]
    assert Source(tmp_path / "log.csv").names == ["id", "user.age", "tags"]


def test_json_text_that_looks_like_a_date_is_the_same_id_in_every_segment(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 300)
    path = write(tmp_path, json_lines({"batch": day} for day in ["2024-01-01"] * 40 + ["late"] * 40))
    assert {row[0] for row in cells(path)} == {"2024-01-01", "late"}


def test_a_json_key_that_first_appears_late_is_reported(tmp_path):
    path = write(tmp_path, '{"clicked": 1, "x": "%s"}\n' % ("a" * 500) * 3000 + '{"clicked": 0, "late": 1}\n')
    with pytest.raises(DataError, match="line 3001: the key 'late' is not among those at the top"):
        cells(path)


def test_a_folder_of_spark_json_parts(tmp_path):
    write(tmp_path, json_lines(TABLE.to_pylist()), "part-0000.json")
    assert infer_schema(tmp_path).rows == len(ROWS)


def test_libsvm_gives_a_label_and_weighted_features(tmp_path):
    path = write(
        tmp_path, "# made up\n" + "+1 qid:3 4:0.25  7:2 # a note\n-1 qid:3\n\n-1 qid:4 4:-1e-1\n" * 3
    )
    schema = infer_schema(path)
    assert [(column.name, column.kind) for column in schema.columns] == [
        ("label", "label"),
        ("qid", "categorical"),
        ("features", "list"),
    ]
    (batch,) = ClickLoader(path, schema)
    features = batch.sparse["t0_features"]
    assert batch.labels[:3].tolist() == [1, 0, 0] and features.lengths()[:3].tolist() == [2, 0, 1]
    assert features.weights()[:3].tolist() == pytest.approx([0.25, 2, -0.1])
    assert features.values()[0] == features.values()[2] != features.values()[1]


def test_libsvm_counts_are_weights_too(tmp_path):
    assert infer_schema(write(tmp_path, "1 1:5 2:7\n0 1:9\n1 2:30\n"))["features"].weighted


def test_libffm_gives_a_column_for_each_field(tmp_path):
    path = write(tmp_path, "1 0:4:1 2:9:0.5 2:11:0.5\n0 1:7:1 0:5:1\n")
    assert Source(path).names == ["label", "field_0", "field_1", "field_2"]
    assert cells(path) == [["1", "4:1", "", "9:0.5 11:0.5"], ["0", "5:1", "7:1", ""]]


def test_hives_null_is_parquets(tmp_path):
    table = pa.table({"item": ["a", None, "b"] * 9, "n": [3, None, 7] * 9, "tags": ["a|b", None, "b"] * 9})
    pq.write_table(table, tmp_path / "log.parquet")
    lines = ["\x01".join(r"\N" if v is None else str(v) for v in row.values()) for row in table.to_pylist()]
    hive = write(tmp_path, "\n".join(["item\x01n\x01tags", *lines]))
    assert infer_schema(hive) == infer_schema(tmp_path / "log.parquet")
    assert encoded(hive, infer_schema(table)) == encoded(table)


def saved(save):
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("log.csv"))


def database():
    connection = sqlite3.connect(":memory:")
    connection.execute("create table clicks (x)")
    return connection.serialize()


REFUSED = {
    r"NumPy arrays \(.npz\); save": saved(lambda buffer: np.savez(buffer, a=[1], b=[2])),
    "a NumPy array; save": saved(lambda buffer: np.save(buffer, [1])),
    "a Python pickle": pickle.dumps({"a": 1}),
    "a tar archive; unpack": saved(tar),
    "SQLite database; export": database(),
    "one JSON document; write JSON Lines": '[{"clicked": 1}, {"clicked": 0}]',
    "one JSON document": '{\n "clicked": [1, 0]\n}',
    "a web page": "<!DOCTYPE html>\n<p>Sign in</p>",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\n",
    "Vowpal Wabbit": "1 |user a b |item c\n",
    "a MIND behaviors file.*a row for each": "1\tU7\t11/13/2019 2:05:58 AM\tN6 N3\tN25-1 N67-0\n",
    "damaged or unfinished Feather": b"ARROW1\x00\x00 and no more",
    "damaged or unfinished ORC": b"ORC\x11\x00\x00 and no more",
    "line 3: not one JSON object": '{"a": 1}\n\n{"a": \n{"a": 2}\n',
    "line 2: not one JSON object": '{"a": 1}\n{"a": 1} {"a": 2}\n',
    "line 10: '0 4:1 oops' is not libsvm": "1 4:0.5\n" * 9 + "0 4:1 oops\n",
    "line 2, column 'label': '3' is not a label": "1 4:0.5\n3 4:1\n" + "0 5:1\n" * 20,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_read_is_named(message, tmp_path):
    with pytest.raises(DataError, match=f"log.csv.*{message}"):
        infer_schema(write(tmp_path, REFUSED[message]))


@pytest.mark.parametrize("first", ["ORCID", "ORC", "PAR1S", "FEA1", "{id}"])
def test_a_header_that_begins_like_another_format_is_a_header(first, tmp_path):
    assert Source(write(tmp_path, f"{first},clicked\n5,1\n")).names == [first, "clicked"]
