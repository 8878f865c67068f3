"""Numbers, soft labels, comparisons and several labels; histories; and a schema that grows."""

import numpy as np
import pyarrow as pa
import pytest

from batches import ClickLoader, DataError, Encoding, Schema, Source, infer_schema
from batches.fit.growth import grown
from batches.loading.readers import Readers
from tests import shop


def read(values, label="y"):
    table = pa.table({"y": values, "x": ["a", "b"] * (len(values) // 2)})
    schema = infer_schema(table, label)
    assert [column.name for column in schema.inputs] == ["x"]
    (batch,) = ClickLoader(table, schema, 10**6)
    return [target.kind for target in schema.targets], batch.labels.numpy()


@pytest.mark.parametrize(
    ("values", "label", "kinds", "labels"),
    [
        ([1, 2, 3, 5], "y", ["regression"], [1, 2, 3, 5]),
        (["1,5", "2", "3,25", "-4"], "y", ["regression"], [1.5, 2, 3.25, -4]),
        ([0, 1, 2, 2], "y", ["regression"], [0, 1, 2, 2]),
        ([0.0, 0.25, 0.5, 1.0], "y", ["soft"], [0, 0.25, 0.5, 1]),
        (["yes", "no", "TRUE", "0"], "y", ["binary"], [1, 0, 1, 0]),
        ([1, 4, 3, 5], "Y >= 4", ["binary"], [0, 1, 0, 1]),
        ([0.1, 0.2, 0.3, 0.0], "y<=0.1", ["binary"], [1, 0, 0, 1]),
        (["buy", "view", "buy", "cart"], "y=buy", ["binary"], [1, 0, 1, 0]),
        ([1, None, 4, 5], ["y>3", "y"], ["binary", "regression"], [[0, 1], [np.nan] * 2, [1, 4], [1, 5]]),
        ([1] * 20_000 + [2] * 20_000 + [3, 3], "y", ["regression"], [1] * 20_000 + [2] * 20_000 + [3, 3]),
    ],
)
def test_a_label_is_read_by_its_values(values, label, kinds, labels):
    found = read(values, label)
    assert found[0] == kinds
    np.testing.assert_array_equal(found[1], labels)


@pytest.mark.parametrize(
    ("values", "label", "message"),
    [
        ([0, 1] * 20 + [2, 0], "y", "row 41, column 'y': '2' is not a label"),
        ([1, 2, None, 5], "y", "row 3, column 'y': an empty cell is not a label"),
        ([*"123456789", "good"], "y", "row 10, column 'y': 'good' is not a number, as this label must be"),
        ([1.0, 2.0, 3.0, np.inf], "y", "row 4.*infinite"),
        ([1, 2, 3, 4], "y>=high", "not a number"),
        ([1, 2, 3, 4], "z>=2", "no column 'z'"),
        ([1, 2, 3, 4], ["y", "Y"], "given twice"),
    ],
)
def test_a_bad_label_is_named(values, label, message):
    with pytest.raises(DataError, match=message):
        read(values, label)


def test_a_soft_label_stays_within_its_range():
    schema = infer_schema(pa.table({"y": [0.1, 0.5, 0.7, 0.7], "x": list("abab")}), "y")
    with pytest.raises(DataError, match=r"row 1, column 'y': '1\.5' is not from 0 to 1"):
        list(ClickLoader(pa.table({"y": [1.5], "x": ["a"]}), schema))


def ids_of(table, schema):
    (batch,) = ClickLoader(table, schema, 10**6, labelled=False)
    by_key = batch.sparse.to_dict()
    return {feature.column: by_key[feature.key].values().tolist() for feature in schema.features}


def test_a_history_has_its_items_rows_and_keeps_its_latest_in_order():
    table = pa.table({"click": [0, 1] * 2, "item_id": list("abab"), "history": ["c|a|c|b", "", "b", "a|c"]})
    schema = infer_schema(
        table, histories={"history": None}, history_length=3, encoding=Encoding(min_count=1)
    )
    ids = ids_of(table, schema)
    a, b = ids["item_id"][:2]
    (c,) = {1, 2, 3} - {a, b}
    assert ids["history"] == [a, c, b, b, a, c] and schema.histories == {"t0_history": "t1_item_id"}
    with pytest.raises(DataError, match=r"cannot tell which column.*history:COLUMN"):
        infer_schema(table.rename_columns(["click", "thing", "history"]), histories={"history": None})


def test_a_grown_schema_keeps_known_rows_and_appends_new_ones(tmp_path):
    old, new = shop.log(500, user_count=20), shop.log(500, 1, user_count=40)
    before = infer_schema(old, "clicked", histories={"seen": "item_id"}, kinds={"bought": "ignored"})
    grown(before, Source(new), None, Encoding(), Readers()).save(tmp_path)
    after = Schema.load(tmp_path)
    assert ids_of(old, after) == ids_of(old, before)
    rows = dict(zip(new["user_id"].to_pylist(), ids_of(new, after)["user_id"], strict=True))
    assert sorted(row for user, row in rows.items() if int(user[1:]) >= 20) == list(range(21, 41))
    full = grown(before, Source(new), None, Encoding(max_table_rows=25), Readers())
    assert full["user_id"].table_rows() == {"": 25} and any("is full" in note for note in full.notes)
