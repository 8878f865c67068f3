"""What is made of whole numbers, lists, vectors, hours and infinities; and leaks and changed data."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from batches import ClickLoader, DataError, Encoding, Schema, infer_schema, synthetic_clicks
from batches.files.source import Source
from batches.fit.drift import Drift
from batches.loading.encode import Encoder
from batches.values.ids import to_ids
from tests.batches.logs import encoded
from tests.release.test_stored import STORED


def labelled(logits, draw, **columns):
    return pa.table({"clicked": draw.random(len(logits)) < 1 / (1 + np.exp(-logits)), **columns})


@pytest.mark.parametrize("seed", range(3))
def test_whole_numbers_are_told_apart_by_their_values(seed):
    draw, rows = np.random.default_rng(seed), 6000
    dwell, level, who = (
        draw.integers(0, 200_000, rows),
        draw.integers(0, 400, rows),
        draw.integers(0, 400, rows),
    )
    logits = (dwell - 100_000) / 50_000 + (level - 200) / 100 + draw.normal(0, 1.5, 400)[who]
    others = {
        "slot": draw.integers(0, 8, rows),
        "flag": draw.integers(0, 2, rows),
        "serial": np.arange(rows) * 9,
    }
    schema = infer_schema(labelled(logits, draw, dwell=dwell, level=level, who=who, **others))
    assert {column.name: (column.kind, column.amount) for column in schema.columns[1:]} == {
        "dwell": ("numeric", False),
        "level": ("numeric", False),
        "who": ("categorical", True),
        "slot": ("categorical", True),
        "flag": ("categorical", False),
        "serial": ("ignored", False),
    }
    assert len(schema["who"].vocabulary) == 400 and schema.dense == ["dwell", "level", "slot", "who"]


def test_an_amount_that_is_mostly_zero_keeps_its_buckets_and_its_telling_values():
    draw = np.random.default_rng(0)
    gain = draw.integers(1, 101, 20_000) * 50 * (draw.random(20_000) < 0.06)
    logits = np.where(gain > 0, draw.normal(0, 3, 5001)[gain], -2)
    schema = infer_schema(labelled(logits, draw, gain=gain, spend=gain * 1.01))
    assert len(schema["gain"].vocabulary) == 101
    assert len(schema["spend"].edges) == 14 and schema["spend"].edges[0] == 0


def test_words_for_a_missing_amount_do_not_make_ids_and_other_text_does():
    draw = np.random.default_rng(0)
    dwell = draw.integers(0, 200_000, 2000)
    spelled = {word: [word, *map(str, dwell[1:])] for word in ("NA", "inf", "A7")}
    schema = infer_schema(labelled(dwell / 50_000 - 2, draw, **spelled))
    assert [column.kind for column in schema.columns[1:]] == ["numeric", "numeric", "categorical"]
    assert (schema["NA"].missing, schema["inf"].infinite) == (1, 1)


def test_ids_that_matter_only_in_pairs_stay_ids():
    draw = np.random.default_rng(0)
    who, what = draw.integers(0, 100, (2, 5000))
    schema = infer_schema(labelled(np.where(who % 2 == what % 2, 2, -2), draw, who=who, what=what))
    assert len(schema["who"].vocabulary) == len(schema["what"].vocabulary) == 100


def test_an_unseen_value_of_an_open_column_keeps_its_amount_and_text_has_none():
    schema = infer_schema(pa.table({"x": [10, 20, 30] * 20}))
    dense, ids, _, _ = encoded(pa.table({"x": ["20", "25", "30.0", "A7"]}), schema)
    assert np.ravel(dense) == pytest.approx(np.array([0, 5, 10, 0]) / np.std([10, 20, 30]))
    assert [row > 0 for row in ids] == [True, False, True, False]
    assert infer_schema(pa.table({"x": [10, 20, 30] * 20}), kinds={"x": "categorical"}).dense == []


HISTORIES = [[27, 15, 12], [55, 20, 38, 63], [12], [20, 27], [63, 15, 55]] * 8


@pytest.mark.parametrize(
    "spell",
    [
        lambda ids: "\x03".join(map(str, ids)),
        lambda ids: "\x02".join(map(str, ids)),
        lambda ids: ",".join(map(str, [*ids, 0, 0, 0][:4])),
        lambda ids: " ".join(map(str, [0, 0, 0, *ids][-4:])),
        lambda ids: str([*ids, 0, 0, 0][:4]),
        lambda ids: [*ids, 0, 0, 0][:4],
    ],
)
def test_histories_in_any_spelling(spell):
    assert encoded(pa.table({"h": [spell(ids) for ids in HISTORIES]})) == encoded(pa.table({"h": HISTORIES}))


def test_fixed_lengths_are_lists_and_a_zero_in_the_middle_is_an_id():
    column = infer_schema(pa.table({"h": ["4,0,9", "0,9,4", "9,4,0"] * 9}))["h"]
    assert (column.kind, column.padded, column.distinct) == ("list", False, 3)


def test_a_lists_separator_can_be_named():
    table = pa.table({"a": ["x/y", "y"] * 9, "b": ["p|q", "q"] * 9})
    assert infer_schema(table)["a"].kind == "categorical"
    schema = infer_schema(table, list_separator="/")
    assert [(column.kind, column.separator) for column in schema.columns] == [("list", "/"), ("list", "|")]


def test_ids_keep_their_weights_and_plain_lists_beside_them_are_means():
    table = pa.table(
        {"a": ["t1:0.5|t2:2", "t2:0.25", ""] * 9, "b": ["x|y", "y", "x"] * 9, "c": list("uvw") * 9}
    )
    schema = infer_schema(table)
    (batch,) = ClickLoader(table.slice(0, 3), schema)
    assert schema["a"].distinct == 2
    assert batch.sparse.weights().tolist() == [0.5, 2, 0.25, 0.5, 0.5, 1, 1, 1, 1, 1]
    assert not infer_schema(pa.table({"at": ["12:30|13:45", "09:00"] * 9}))["at"].weighted
    assert not infer_schema(pa.table({"x": ["genre:12|genre:7", "genre:40"] * 9}))["x"].weighted
    assert infer_schema(pa.table({"x": ["a:2|b:1", "c:1"] * 9}))["x"].weighted


VECTORS = [[-0.75, 1.5, 0.0], [0.5, 2.0, 1e-5], None, [0.25, -1.0, 3.0]] * 5


@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda v: str(np.array(v)),
        lambda v: ",".join(map(str, v)),
        lambda v: " ".join(map(str, v)),
        lambda v: "|".join(map(str, v)),
    ],
)
def test_vectors_as_text_are_arrows(spell):
    arrow = pa.table({"emb": pa.array(VECTORS, pa.list_(pa.float32(), 3))})
    assert encoded(pa.table({"emb": [vector and spell(vector) for vector in VECTORS]})) == encoded(arrow)
    dense, present, _, _ = encoded(arrow)
    filled = np.array([vector for vector in VECTORS if vector])
    assert dense[0] == pytest.approx((filled[0] - filled.mean(0)) / filled.std(0))
    assert dense[2] == [0, 0, 0] and present[:4] == [1, 1, 0, 1]
    assert infer_schema(arrow).dense == ["emb[0]", "emb[1]", "emb[2]"]


@pytest.mark.parametrize(
    ("bad", "message"), [("[1.5]", "not a vector of 2 numbers"), ("[1.5, x]", "not a vector of numbers")]
)
def test_a_bad_vector_is_named(bad, message):
    with pytest.raises(DataError, match=f"row 41, column 'emb'.*{message}"):
        infer_schema(pa.table({"emb": ["[0.5, 1.5]", ""] * 20 + [bad]}))


@pytest.mark.parametrize(
    ("name", "values", "first"),
    [
        ("hour", [14102116, 14102201], datetime(2014, 10, 21, 16)),
        ("hour", [20011012, 20011112], datetime(2020, 1, 10, 12)),
        ("hour", ["14102116.0", "14102201.0"], datetime(2014, 10, 21, 16)),
        ("time", [2014102116, 2014102201], datetime(2014, 10, 21, 16)),
        ("date", [20011012, 20011112], datetime(2001, 10, 12)),
    ],
)
def test_hours_written_as_digits(name, values, first):
    column = infer_schema(pa.table({name: values * 9}))[name]
    assert column.kind == "timestamp" and column.edges[0] == first.replace(tzinfo=UTC).timestamp()
    assert infer_schema(pa.table({"hour": list(range(24)) * 2}))["hour"].kind == "categorical"


def test_infinite_numbers_are_clipped_counted_and_kept_out_of_the_scale():
    table = pa.table({"ratio": ["0.5", "1.5"] * 20 + ["inf", "-Infinity", "1e300", "NA"]})
    schema = infer_schema(table)
    assert (schema["ratio"].center, schema["ratio"].infinite, schema["ratio"].missing) == (1.0, 3, 1)
    assert schema.notes == ["column 'ratio': 3 infinite numbers were clipped"]
    assert encoded(table, schema)[0][-4:] == [[6], [-6], [6], [0]]
    with pytest.raises(DataError, match="infinite or too large for a weight"):
        infer_schema(pa.table({"w": [1, np.inf]}), kinds={"w": "weight"})


def test_in_a_schema_of_version_1_hives_null_stays_the_id_that_it_was():
    schema = Schema.load(STORED / "run")
    table = synthetic_clicks(3).set_column(3, "site_id", pa.array([r"\N", "", "0"]))
    schema["site_id"].vocabulary = np.sort(to_ids(table["site_id"].chunk(0)))
    (batch,) = ClickLoader(table, schema)
    assert sorted(batch.sparse["t3_site_id"].values().tolist()) == [1, 2, 3]


LEAKS = {
    "it is filled only": lambda y, draw: pa.array(draw.random(len(y)), mask=~y | (draw.random(len(y)) < 0.6)),
    "it alone nearly decides": lambda y, draw: y + draw.normal(0, 0.2, len(y)),
    "it alone nearly": lambda y, draw: np.char.add("s", (y * 5 + draw.integers(0, 5, len(y))).astype(str)),
    "it departs from its usual value": lambda y, draw: y * (draw.random(len(y)) < 0.3) * draw.random(len(y)),
    "a frequent value": lambda y, draw: np.where(
        y & (draw.random(len(y)) < 0.2), "paid", draw.choice(["a", "b"], len(y))
    ),
    "a frequent value of": lambda y, draw: np.where(
        y & (draw.random(len(y)) < 0.2), "a|paid", draw.choice(["a|b", "b"], len(y))
    ),
}


@pytest.mark.parametrize(("rows", "rate"), [(3000, 0.3), (60_000, 0.01)])
@pytest.mark.parametrize("reason", LEAKS)
def test_a_leak_is_named(reason, rows, rate):
    draw = np.random.default_rng(0)
    labels = draw.random(rows) < rate
    (warning,) = infer_schema(pa.table({"clicked": labels, "x": LEAKS[reason](labels, draw)})).warnings
    assert f"a likely leak in column 'x': {reason}" in warning


@pytest.mark.parametrize("seed", range(10))
def test_strong_features_and_rare_ids_raise_no_alarm(seed):
    draw, rows = np.random.default_rng(seed), [300, 5000][seed % 2]
    amount, item = draw.normal(size=rows), draw.integers(0, 5, rows)
    rare = {
        "session_id": draw.integers(0, rows // 2, rows),
        "note": pa.array(amount, mask=draw.random(rows) < 0.9),
    }
    assert infer_schema(labelled(3 * amount - 1, draw, amount=amount, **rare)).warnings == []
    assert infer_schema(labelled(np.array([-4, -3, -2, -1, 1.7])[item], draw, item_id=item)).warnings == []


def changes(schema, table):
    drift, encoder = Drift(), Encoder(schema, labelled=False)
    for chunk in Source(table).chunks(encoder.columns):
        encoder.encode(chunk, drift)
    return drift.warnings(schema)


@pytest.mark.parametrize("max_vocabulary", [100_000, 10])
def test_changed_columns_are_reported_and_fresh_rows_are_not(max_vocabulary, tmp_path):
    infer_schema(synthetic_clicks(3000), encoding=Encoding(max_vocabulary=max_vocabulary)).save(tmp_path)
    schema = Schema.load(tmp_path)
    for seed, rows in enumerate((1, 10, 100, 3000), 1):
        assert changes(schema, synthetic_clicks(rows, seed)) == []
    table = synthetic_clicks(500, seed=1)
    table = table.set_column(1, "user_id", pa.array([f"00{user}" for user in table["user_id"].to_pylist()]))
    table = table.set_column(5, "price", pa.array([None, 2.5] * 250))
    missing, unknown = changes(schema, table)
    assert "50% of the values in column 'price' are missing, against 5%" in missing
    assert "all of the ids in column 'user_id' are unknown" in unknown
