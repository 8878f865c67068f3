import pyarrow as pa
import pytest

from batches import ClickLoader, DataError, Source, infer_schema, join
from batches.files.joins import SideTable, completed, side_tables
from batches.fit.drift import Drift
from batches.loading.encode import Encoder
from tests import shop
from tests.batches.logs import encoded, write

LOG = shop.log(300).select(["clicked", "user_id", "item_id"])


def test_a_join_gives_the_batches_of_the_merged_table():
    users, towns = shop.users(100), pa.table({"town": [0, 1, 2], "coast": ["x", "y", "y"]})
    joined = join(join(join(LOG, users), shop.items()), towns)
    merged = LOG.to_pandas()
    for side in (users, shop.items(), towns):
        merged = merged.merge(side.to_pandas(), how="left")
    assert encoded(joined) == encoded(merged)

    schema, drift = infer_schema(joined), Drift()
    encoder = Encoder(schema, labelled=True)
    for chunk in joined.chunks(encoder.columns):
        encoder.encode(chunk, drift)
    assert list(drift.unmatched.values()) == [merged["age"].isna().sum(), 0, merged["coast"].isna().sum()]
    halves = [ClickLoader(joined, schema, 300, rank=rank, world_size=2) for rank in (0, 1)]
    assert [next(iter(half)).dense.tolist() for half in halves] == [
        encoded(merged)[0][at::2] for at in (0, 1)
    ]


def test_a_side_table_has_its_own_spelling_and_is_stored_without_it(tmp_path):
    lines = [f"{n}.0;{n},5;{13 + n}/02/2024;[a, b{n % 2}];x{n % 2}" for n in range(6)]
    side = write(tmp_path, "\n".join(["Item ID;price;since;tags;kind", *lines]), "films.csv")
    log = pa.table({"click": [0, 1] * 7, "item_id": [*range(7)] * 2, "kind": list("pq") * 7})
    joined = join(log, side, "item_id")
    schema = infer_schema(joined)
    kinds = {column.name: column.kind for column in schema.columns[3:]}
    assert kinds == {"price": "numeric", "since": "timestamp", "tags": "list", "films.kind": "categorical"}
    assert schema["price"].center == pytest.approx(3.0)
    side_tables(joined)[0].save(tmp_path / "stored.parquet", schema)
    again = completed(Source(log), [SideTable.load(tmp_path / "stored.parquet")], ["price"])
    assert encoded(again, schema) == encoded(joined, schema)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user_id,age\nu1,3\nu2,4\nu1,5\n", r"line 4, column 'user_id': the key 'u1' is there twice.*line 2"),
        ("who,age\nu1,3\n", "shares no column"),
        ("user_id,item_id,age\nu1,1,3\n", "shares the columns 'user_id', 'item_id'.*FILE:COLUMN"),
        ("user_id,age\n", "no rows"),
        (
            "user_id,age\n" + "".join(f"u{n},{'old' if n == 77 else n}\n" for n in range(120)),
            "side.csv, line 79",
        ),
    ],
    ids=["doubled", "no key", "two keys", "empty", "bad value"],
)
def test_a_bad_side_table_is_named(content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        infer_schema(join(shop.log(2000).select(LOG.column_names), write(tmp_path, content, "side.csv")))
