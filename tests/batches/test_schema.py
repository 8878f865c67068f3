import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from batches import ClickLoader, DataError, Encoding, Schema, Split, infer_schema, synthetic_clicks
from batches.fit.sketches import IdCounts, Sample
from batches.values.ids import row_keys
from tests.batches.logs import encoded


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("user", [3, 900, 41], "categorical"),
        ("f7", [-1, 5, 7], "categorical"),
        ("store_num", [1, 2, 3], "categorical"),
        ("price_id", [1, 2, 3], "categorical"),
        ("size", ["01", "02", "10"], "categorical"),
        ("x", ["12e45678", "12345678", "1e234567"], "categorical"),
        ("x", [2**63 - 1, -(2**63), 5], "categorical"),
        ("x", ["Smith, John", "Doe, Jane", "Roe, Richard"], "categorical"),
        ("x", [True, False], "categorical"),
        ("userAge", [18, 30, 44], "numeric"),
        ("x", [-3, -2, 4], "numeric"),
        ("x", ["0.5", "NA", "1e-3"], "numeric"),
        ("x", ["a|b", "c"], "list"),
        ("x", ["1 2 3", "2", "3 1"], "list"),
        ("items", ["101,102,103", "102", "103,101"], "list"),
        ("x", [[1, 2], []], "list"),
        ("x", ["2024-01-31", "2024-02-01"], "timestamp"),
        ("ts", [1_700_000_000, 1_700_000_900], "timestamp"),
        ("date", [45_322, 45_323], "timestamp"),
        ("x", [[0.5], [1.5]], "vector"),
        ("x", [[0.5], [1.5, 2.5]], "ignored"),
        ("x", [{"a": 1}, {"a": 2}], "ignored"),
        ("x", [None], "ignored"),
        ("x", ["same"], "ignored"),
    ],
)
def test_kinds(name, values, kind):
    assert infer_schema(pa.table({name: values * 20}))[name].kind == kind


def test_a_column_unique_in_every_row_is_left_out_unless_asked_for():
    table = pa.table({"row": np.arange(6000), "nearly": np.arange(6000) // 2, "count": np.arange(1, 6001)})
    schema = infer_schema(table, encoding=Encoding(max_vocabulary=10))
    for name in ("row", "count"):
        assert (schema[name].kind, schema[name].reason) == ("ignored", "unique in every row")
    assert (
        schema["nearly"].kind
        == infer_schema(table, kinds={"ROW": "categorical"})["row"].kind
        == "categorical"
    )


@pytest.mark.parametrize("starts", [(0, 1), (1, 0)])
def test_whether_a_column_only_rises_does_not_depend_on_its_files(tmp_path, starts):
    halves = [pa.table({"x": 1000 * (np.arange(300) + 300 * start)}) for start in starts]
    for number, half in enumerate(halves):
        parquet.write_table(half, tmp_path / f"{number}.parquet")
    kind = "numeric" if starts[0] else "ignored"
    assert infer_schema(pa.concat_tables(halves).combine_chunks())["x"].kind == kind
    assert infer_schema(tmp_path)["x"].kind == kind


def test_a_column_that_starts_empty_gets_its_kind_from_its_later_values():
    assert infer_schema(pa.table({"x": [None] * 40_000 + [0.5, 1.5]}))["x"].kind == "numeric"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "clickd"}, "no column 'clickd'; the columns are 'clicked'"),
        ({"label": "price"}, "column 'price': an empty cell is not a label"),
        ({"label": "clicked", "kinds": {"Clicked": "numeric"}}, "cannot be both"),
        ({"kinds": {"price": "money"}}, "no kind 'money'"),
        ({"kinds": {"price": "weight"}}, "column 'price': an empty cell is not a weight"),
        ({"kinds": {"tags": "numeric"}}, "column 'tags'.*not a single value"),
    ],
)
def test_wrong_overrides(options, message):
    with pytest.raises(DataError, match=message):
        infer_schema(synthetic_clicks(100), **options)


def test_statistics_come_from_the_training_rows_only():
    table = pa.table({"price": ([1.0, 3.0, 2.0] * 3 + [1e6]) * 10, "item": (list("aab") * 3 + ["new"]) * 10})
    schema = infer_schema(table, rows=Split(validation=0).train)
    assert (schema.rows, schema.fitted_rows, schema["price"].center) == (100, 90, 2.0)
    assert max(schema["price"].edges) <= 3.0
    (batch,) = ClickLoader(table, schema)
    known, unknown = batch.sparse["t0_item"].values()[:9], batch.sparse["t0_item"].values()[9]
    assert set(known.tolist()) == {1, 2} and unknown == 0
    assert batch.dense[:10, 0].tolist() == pytest.approx([-(1.5**0.5), 1.5**0.5, 0] * 3 + [6])


def test_rare_ids_share_the_unknown_row_and_missing_ones_have_their_own():
    table = pa.table({"item": ["a", "a", "rare", "", None]})
    assert encoded(table, encoding=Encoding(min_count=2))[1] == [2, 2, 0, 1, 1]


def test_many_ids_are_hashed_into_a_table_sized_by_their_number():
    table = pa.table({"item_id": np.arange(100_000) // 2})
    column = infer_schema(table, encoding=Encoding(max_vocabulary=5000))["item_id"]
    assert column.distinct == pytest.approx(50_000, rel=0.05)
    assert (column.hashed_rows, len(column.vocabulary)) == (2 * column.distinct, 0)
    assert set(encoded(table, encoding=Encoding(max_vocabulary=0, max_table_rows=7))[1]) == set(range(7))


def test_a_time_gives_its_hour_and_weekday():
    (batch,) = ClickLoader(pa.table({"at": ["2024-01-01 05:30", "2024-01-07T01:00:00+02:00", ""]}))
    assert batch.sparse["t1_at_hour"].values().tolist() == [6, 24, 0]
    assert batch.sparse["t2_at_weekday"].values().tolist() == [1, 6, 0]


def test_sketches_stay_small_and_ignore_chunking():
    keys = row_keys(np.arange(20_000), 5)
    results = []
    for pieces in (1, 37):
        counts, sample = IdCounts(500), Sample(500)
        for part in np.array_split(np.arange(20_000), pieces):
            counts.add(keys[part // 2])
            sample.add(part.astype(float), keys[part])
        results.append((counts.distinct, counts.at_least(2).tolist(), sample.values().tolist()))
    assert results[0] == results[1]
    assert len(results[0][1]) == len(results[0][2]) == 500


def test_a_saved_schema_encodes_alike_and_carries_a_version(tmp_path):
    table = synthetic_clicks(500)
    infer_schema(table).save(tmp_path)
    assert encoded(table, Schema.load(tmp_path)) == encoded(table)
    content = json.loads((tmp_path / "schema.json").read_text())
    (tmp_path / "vocabulary.npz").write_bytes(b"PK")
    with pytest.raises(DataError, match="missing or damaged"):
        Schema.load(tmp_path)
    (tmp_path / "schema.json").write_text(json.dumps({**content, "version": 4}))
    with pytest.raises(DataError, match="format version 4"):
        Schema.load(tmp_path)


def test_synthetic_clicks_are_seeded_skewed_and_multi_hot():
    table = synthetic_clicks(5000, seed=3)
    assert table.equals(synthetic_clicks(5000, seed=3)) and not table.equals(synthetic_clicks(5000, seed=4))
    assert (table["item_id"].to_numpy() < 10).mean() > 0.25
    assert {len(tags) for tags in table["tags"].to_pylist()} == set(range(6))


@pytest.mark.parametrize(
    ("name", "count", "kinds"),
    [
        ("criteo/train-10k.txt", 10_000, {"label": "label", "I2": "numeric", "C26": "categorical"}),
        ("criteo/train.tiny.csv", 1999, {"Id": "ignored", "Label": "label", "I5": "numeric"}),
        ("criteo/spark_day_0.parquet", 2200, {"clicked": "label", "i0": "numeric", "c0": "categorical"}),
        ("ml-100k/test.csv", 10_000, {"zip": "categorical", "age": "numeric", "genres": "list"}),
        ("ml-100k/u.item", 1682, {"column_1": "ignored", "column_3": "timestamp"}),
        ("ebnerd/behaviors.parquet", 1046, {"impression_time": "timestamp", "article_ids_inview": "list"}),
        ("ebnerd/history.parquet", 44, {"article_id_fixed": "list", "read_time_fixed": "ignored"}),
    ],
)
def test_real_files(name, count, kinds, real_data):
    schema = infer_schema(real_data(name))
    assert {column: schema[column].kind for column in kinds} == kinds
    assert schema.rows == count == sum(batch.batch_size for batch in ClickLoader(real_data(name), schema))
