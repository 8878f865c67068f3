import bz2
import csv
import gzip
import io
import lzma
import zipfile
from unittest import mock

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batches import DataError, Source, infer_schema
from batches.errors import MAX_COLUMNS, MAX_LINE_BYTES, MAX_LIST_LENGTH
from batches.files import stream
from tests.batches.logs import HEADER, criteo_line, encoded, rows, text, write

ROWS = rows()
CLEAN = text(ROWS)


def changed(column, spell, **dialect):
    index = HEADER.index(column)
    return text([[*row[:index], spell(row[index]), *row[index + 1 :]] for row in ROWS], **dialect)


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.csv", content)
    return buffer.getvalue()


def german(price):
    return f"{price:,.2f}".translate(str.maketrans(",.", ".,"))


SAVED = {
    "tabs": text(ROWS, delimiter="\t"),
    "semicolons": text(ROWS, delimiter=";"),
    "bars": text(ROWS, delimiter="|"),
    "decimal commas": changed("price", lambda price: str(price).replace(".", ","), delimiter=";"),
    "quoted decimal commas": changed("price", lambda price: str(price).replace(".", ",")),
    "thousands points": changed("price", german, delimiter=";"),
    "thousands commas": changed("price", lambda price: f"{price:,.2f}"),
    "currency": changed("price", lambda price: f"{price:,.2f} €".replace(",", "\xa0").replace("-", "\u2212")),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308", 1),
    "crlf": text(ROWS, lineterminator="\r\n"),
    "cr": text(ROWS, lineterminator="\r"),
    "no final newline": CLEAN.rstrip(),
    "all quoted": text(ROWS, quoting=csv.QUOTE_ALL),
    "spaces after commas": text(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "empty rows": "\n" + CLEAN.replace("\n1,", "\n\n,,,,,\n  \n1,", 3) + "\n\n",
    "title": "Clicks, January\n\n" + CLEAN,
    "padded title": "Clicks,,,,,\nExported,2024-04-01,,,,\n,,,,,\n" + CLEAN,
    "title with commas": "Clicks, web, app, shop, mail, January 2024\n" + CLEAN,
    "sep line": "sep=;\n" + text(ROWS, delimiter=";"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "names": text(ROWS, [" Clicked", "User ID", "CITY ", "Price", "seen at", "Tags"]),
    "column order": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "-1/1": changed("clicked", lambda label: 2 * label - 1),
    "TRUE/FALSE": changed("clicked", lambda label: str(bool(label)).upper()),
    "Yes/No": changed("clicked", lambda label: ["No", "Yes"][label]),
    "1.0/0.0": changed("clicked", float),
    "ids as floats": changed("user_id", float),
    "printed lists": changed("tags", lambda tags: tags.split("|")),
    "comma lists": changed("tags", lambda tags: tags.replace("|", ", ")),
    **{
        spelling: changed("seen_at", lambda moment, spelling=spelling: moment.strftime(spelling))
        for spelling in (
            "%Y-%m-%dT%H:%M:%S.000Z",
            "%Y/%m/%d %H:%M",
            "%d.%m.%Y %H:%M",
            "%d/%m/%Y %H:%M:%S",
            "%m/%d/%y %I:%M %p",
            "%d-%b-%Y %H:%M",
            "%B %d, %Y %H:%M",
        )
    },
    "epoch milliseconds": changed("seen_at", lambda moment: pa.scalar(moment).value // 1000),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode("utf-16")),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "lz4": pa.compress(CLEAN.encode(), "lz4", asbytes=True),
    "zip": zipped(CLEAN),
    "windows-1252 with Ctrl-A": text(ROWS, delimiter="\x01").encode("cp1252"),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = write(tmp_path_factory.mktemp("clean"), CLEAN)
    kinds = [column.kind for column in infer_schema(path).columns]
    assert kinds == ["label", "categorical", "categorical", "numeric", "timestamp", "list"]
    return encoded(path)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(name, clean, tmp_path):
    assert encoded(write(tmp_path, SAVED[name]), label="CLICKED") == clean


@pytest.mark.parametrize("name", ["decimal commas", "names", "column order", "%m/%d/%y %I:%M %p", "utf-16"])
def test_a_schema_from_the_clean_file_reads_the_others(name, clean, tmp_path):
    schema = infer_schema(write(tmp_path, CLEAN))
    assert encoded(write(tmp_path, SAVED[name], "other.csv"), schema) == clean


@pytest.mark.parametrize("name", ["crlf", "cr", "utf-16", "windows-1252", "padded title", "empty rows"])
def test_block_boundaries_change_nothing(name, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 301)
    assert encoded(write(tmp_path, SAVED[name])) == clean


BROKEN = {
    "": "is empty",
    "\n \n": "is empty",
    "clicked,x\n": "no rows of data",
    "clicked,x,x\n1,2,3\n": "two columns are named 'x'",
    "clicked,x\n1,a\n\n0,b,c\n1,d\n": r"line 4: 3 fields, but the header has 2",
    'clicked,x\n1,"a\nb"\n0\n1,d\n': r"line 4: 1 field",
    'clicked,x\n1,a\n0,"b\n1,c\n': "line 3: a quote opens",
    'clicked,x\n1,"a\n0,b\n1,"c"\n': "line 2: a quote opens",
    "clicked,x\n" + "1,a\n0,b\n" * 9 + "2,c\n": r"line 20, column 'clicked': '2' is not a label",
    "clicked,x\n" + "1,a\n0,b\n" * 9 + ",c\n": r"line 20, column 'clicked': an empty cell",
    "clicked,x\n1,a\n0,b\n-1,c\n": r"line 4, column 'clicked': the labels have both 0 and -1",
    "clicked;price\n1;1.234\n0;2.500\n": r"line 2, column 'price'.*--decimal",
    'clicked,price\n1,"1,234"\n0,"2,500"\n': r"line 2, column 'price'.*--decimal",
    "clicked,day\n1,01/02/2024\n0,03/04/2024\n": r"line 2, column 'day'.*--date-order",
    "clicked,day\n1,2024-02-28\n0,2024-02-30\n": r"line 3, column 'day': '2024-02-30' is not a date",
    "clicked,day\n1,13/02/2024\n0,02/13/2024\n": r"line 3, column 'day'",
    b"clicked,x\n1,\xc3\xa9\n0,\xe9\n": "line 3: byte 0xe9 is not UTF-8",
    gzip.compress(CLEAN.encode())[:-20]: "cannot be read",
    pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-20]: "cannot be read: Compressed file ended",
    pa.compress(CLEAN.encode(), "lz4", asbytes=True)[:-20]: "cannot be read: Compressed file",
    CLEAN.encode("utf-16")[:-1]: "utf-16 text is damaged",
    b"PAR1 and no more": "damaged or unfinished Parquet",
    bytes(range(256)): "neither text nor Parquet",
    '[{"clicked": 1}]\n': "one JSON document",
    criteo_line(0)
    + criteo_line(1)[:-30]
    + "\n"
    + criteo_line(2): "line 2: 36 fields, but raw Criteo rows have 40",
    criteo_line(0)[:-30] + "\n": "line 1: 36 fields, but raw Criteo rows have 40",
    criteo_line(0) + criteo_line(1).replace("-1", "x"): "line 2, column 'I1': 'x' is not a number",
    "x" + criteo_line(0) + criteo_line(1): "line 1, column 'label'",
}


@pytest.mark.parametrize(("content", "message"), BROKEN.items(), ids=list(BROKEN.values()))
def test_what_is_broken_or_ambiguous_is_named(content, message, tmp_path):
    with pytest.raises(DataError, match=f"log.csv.*{message}"):
        infer_schema(write(tmp_path, content))


def test_a_number_that_overflows_is_clipped_and_counted_like_an_infinite_one(tmp_path):
    top = "clicked,price\n" + "1,0.5\n0,1.5\n" * 20
    overflowing = write(tmp_path, top + "1,1e310\n0,-1e310\n")
    infinite = write(tmp_path, top + "1,inf\n0,-inf\n", "infinite.csv")
    assert infer_schema(overflowing).notes == ["column 'price': 2 infinite numbers were clipped"]
    assert encoded(overflowing) == encoded(infinite)
    with pytest.raises(DataError, match=r"line 42, column 'price': '1e310' is infinite or too large"):
        infer_schema(overflowing, label="price")


def test_headers_with_numbers_for_names(tmp_path):
    assert Source(write(tmp_path, "clicked,2023,2024\nyes,1,2\nno,3,4\n")).names == [
        "clicked",
        "2023",
        "2024",
    ]
    assert Source(write(tmp_path, "yes,1,a\nno,3,b\n")).names == ["column_1", "column_2", "column_3"]


def test_options_settle_what_is_ambiguous(tmp_path):
    path = write(tmp_path, "clicked;price;day\n1;1.234;01/02/2024\n0;1.236;01/02/2024\n")
    comma = infer_schema(Source(path, decimal=",", date_order="dmy"))
    point = infer_schema(Source(path, decimal=".", date_order="mdy"))
    assert (comma["price"].center, point["price"].center) == pytest.approx((1235, 1.235))
    assert comma["day"].center - point["day"].center == 30 * 86_400


def test_late_rows_decide_the_date_order_and_the_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 2000)
    early = "clicked,day,city\n" + "1,01/02/2024,Bonn\n" * 500
    schema = infer_schema(write(tmp_path, (early + "0,13/02/2024,Köln\n").encode("cp1252")))
    clean = infer_schema(write(tmp_path, early.replace("01/02/2024", "2024-02-01") + "0,2024-02-13,Köln\n"))
    assert schema == clean


def test_a_late_misfit_is_reported_on_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 50_000)
    top = "clicked,x,code\r\n" + "1,0.5,7\r\n0,1.5,8\r\n" * 10_000 + "\r\n"
    with pytest.raises(DataError, match=r"line 20003, column 'x': 'oops' is not a number"):
        infer_schema(write(tmp_path, top + "1,oops,7\r\n"))
    schema = infer_schema(write(tmp_path, top + "1,2.5,A7\r\n"))
    assert schema["code"].distinct == 3
    assert "line 20003, column 'code': 'A7'" in schema.notes[0]


@pytest.mark.parametrize("separator", "\t,")
def test_raw_criteo(separator, tmp_path):
    lines = [criteo_line(index).replace("\t", separator) for index in range(30)]
    schema = infer_schema(write(tmp_path, "".join(lines)))
    assert (schema.rows, schema.label, schema["I1"].kind, schema["C1"].distinct) == (
        30,
        "label",
        "numeric",
        3,
    )
    unlabelled = Source(write(tmp_path, "".join(line[2:] for line in lines), "test.txt"))
    assert unlabelled.names == [column.name for column in schema.columns[1:]]


def test_limits(tmp_path):
    endless = "x" * (MAX_LINE_BYTES + 1)
    for content, message in (
        (endless, "line 1: longer than 8 MiB"),
        ("clicked,x\n" + "1,a\n" * 300 + f"0,{endless}\n", "line 302: longer than 8 MiB"),
        (",".join(f"c{i}" for i in range(MAX_COLUMNS + 1)) + "\n", "more than 10,000 columns"),
        ("clicked,x\n1,a|b\n0," + "a|" * MAX_LIST_LENGTH + "a\n", "line 3, column 'x'.*100,000 items"),
    ):
        with pytest.raises(DataError, match=message):
            infer_schema(write(tmp_path, content))


CELLS = st.text(st.sampled_from('ab é,;\t|"\n\r1.'), max_size=6)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=40),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.integers(1, 300),
)
def test_any_cells_come_back_with_their_lines(tmp_path_factory, cells, separator, encoding, block):
    table = [[f"r{index}", *pair] for index, pair in enumerate(cells)]
    content = text(table, ["row", "first", "second"], delimiter=separator, lineterminator="\r\n")
    path = write(tmp_path_factory.getbasetemp(), content.encode(encoding), "cells.csv")
    with mock.patch.object(stream, "BLOCK_BYTES", block):
        chunks = list(Source(path).chunks(["row", "first", "second"]))
    assert [list(row.values()) for chunk in chunks for row in chunk.table.to_pylist()] == table
    line = len(content[: content.rindex(f"\n{table[-1][0]}") + 1].splitlines()) + 1
    assert chunks[-1].locate(len(chunks[-1]) - 1) == f"{path}, line {line}"


PIECES = [
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b'"',
    b" ",
    b"0",
    b"1",
    b".",
    b"|",
    b"[",
    b"]",
    b"-",
    b"\x00",
    b"\xff",
]
PIECES += [b"\xc3", b"\xef\xbb\xbf", b"1e999", b"NA", b"13/13/2024", b"clicked", b"9" * 30, b"sep="]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 60), st.sampled_from(PIECES)), max_size=8))
def test_a_damaged_file_reads_or_gets_a_message(tmp_path_factory, edits):
    content = bytearray(text(ROWS[:6]).encode())
    for place, cut, piece in edits:
        content[place : place + cut] = piece
    path = write(tmp_path_factory.getbasetemp(), bytes(content), "fuzzed.csv")
    try:
        schema = infer_schema(path)
    except DataError as error:
        assert str(error).startswith(str(path)) and "\n" not in str(error)
    else:
        assert len(encoded(path, schema)[0]) == schema.rows
