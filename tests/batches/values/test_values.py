import re
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from batches.errors import BadValue
from batches.values.ids import hash_text, to_ids
from batches.values.lists import to_bags
from batches.values.numbers import to_numbers
from batches.values.times import to_seconds


def reference_hash(text):
    def mix(bits):
        bits %= 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    data, golden = text.encode(), 0x9E3779B97F4A7C15
    words = [int.from_bytes(data[start : start + 8], "little") for start in range(0, len(data), 8)]
    return mix(len(data) * golden + sum(mix(word + place * golden) for place, word in enumerate(words)))


@given(st.lists(st.text(max_size=20), max_size=8), st.integers(0, 3))
def test_the_hash_is_the_documented_one_whatever_stands_around_an_id(texts, start):
    sliced = pa.array(texts, pa.string()).slice(min(start, len(texts)))
    assert hash_text(sliced).tolist() == [reference_hash(text) for text in texts[start:]]


def test_ids_stay_exact():
    big = [str(2**53), str(2**53 + 1), str(2**64 - 1), str(2**64), str(2**64 + 1)]
    ids = ["7", "07", "007", "12e45678", "12e45679", "1e3", "1000", "NA", "null", "nan", "", "a", "A", *big]
    assert len(set(to_ids(pa.array(ids), "integer").tolist())) == len(ids)


def test_an_id_is_the_same_in_every_type():
    expected = to_ids(pa.array(["196", ""])).tolist()
    for kind in (pa.int16(), pa.uint64(), pa.float32(), pa.decimal128(30)):
        assert to_ids(pa.array([196, None], kind)).tolist() == expected
    for kind in (pa.large_string(), pa.binary()):
        assert to_ids(pa.array(["196", None], kind)).tolist() == expected
    assert to_ids(pa.array([2**64 - 1], pa.uint64())).tolist() == [reference_hash(str(2**64 - 1))]
    assert to_ids(pa.array([b"\xff\x00"])).tolist() == [reference_hash("ff00")]
    assert (to_ids(pa.array([True, False]), "boolean") == to_ids(pa.array(["TRUE", "no"]), "boolean")).all()


@pytest.mark.parametrize(
    "values",
    [
        [[1, 2], None, [], [None, 3]],
        ["1|2", None, "", "|3"],
        ["[1, 2]", "", "[]", "['3']"],
        ["[1  2]", "", "[ ]", "3"],
    ],
)
def test_lists(values):
    ids, lengths, _ = to_bags(pa.array(values), "|")
    assert (ids.tolist(), lengths.tolist()) == ([reference_hash(item) for item in "123"], [2, 0, 0, 1])


@given(st.floats(-1e12, 1e12), st.sampled_from([".,", ",.", ", ", ".'"]), st.booleans())
def test_numbers_in_any_spelling(number, marks, grouped):
    spelled = f"{number:{',' * grouped}.3f}".translate(str.maketrans(".,", marks))
    numbers = to_numbers(pa.array([spelled, "", "N/A"]), lambda _: marks[0])
    assert numbers[0] == float(f"{number:.3f}") and np.isnan(numbers[1:]).all()


@given(
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)),
    st.integers(-720, 840),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%f%z", "%a, %d %b %Y %H:%M:%S %z", "%d/%m/%Y %I:%M:%S %p %z"]),
)
def test_times_in_any_spelling(moment, minutes, spelling):
    moment = moment.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    expected = moment.replace(microsecond=0).timestamp()
    assert to_seconds(pa.array([moment.strftime(spelling)]), lambda: "dmy").tolist() == [expected]
    assert to_seconds(pa.array([moment.astimezone(UTC)]), lambda: None).tolist() == [expected]


@settings(max_examples=300)
@example("1e310", ".")
@given(st.text("0123456789.,-+e:/ %$T", max_size=12), st.sampled_from([".", ",", None]))
def test_any_text_parses_or_is_refused_by_its_place(text, mark):
    cells = pa.array(["", text])
    try:
        numbers = to_numbers(cells, lambda _: mark)
        # Twelve characters reach beyond float64 only by an exponent of three digits or more.
        assert not np.isinf(numbers).any() or re.search(r"\d\D?e\+?\d.*\d.*\d", text)
    except BadValue as bad:
        assert bad.index == 1
    try:
        assert not np.isinf(to_seconds(cells, lambda: "mdy")).any()
    except BadValue as bad:
        assert bad.index == 1


@pytest.mark.parametrize("neighbour", ["1", "$1"])  # with a sign of money, the column takes the slower parser
def test_a_number_beyond_float64_is_infinite_or_zero_as_in_python(neighbour):
    spelled = ["1e310", "-1e310", "1.5E+999", "9" * 400, "1e-400"]
    numbers = to_numbers(pa.array([neighbour, *spelled]), lambda _: ".")
    assert numbers.tolist() == [1, np.inf, -np.inf, np.inf, np.inf, 0]
