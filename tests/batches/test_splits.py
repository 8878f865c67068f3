import numpy as np
import pyarrow as pa
import pytest

from batches import DataError, RandomSplit, Source
from batches.columns.schema import Column
from batches.files import part
from batches.loading.readers import Readers
from batches.splits.by_value import split_by_group, split_by_time

ROWS = np.arange(5000)
TIME = Column("at", "timestamp")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(part, "PIECE_ROWS", 333)


def parts_of(split, rows=ROWS):
    masks = split.train(rows), split.validate(rows), split.test(rows)
    assert (np.sum(masks, axis=0) == 1).all()
    return masks


@pytest.mark.parametrize("period", [2, 5, 10, 20, 100])
def test_a_random_split_follows_no_layout(period):
    rows = np.arange(100_000)
    test = parts_of(RandomSplit(seed=period), rows)[2]
    assert test.sum() == 10_000
    assert test.reshape(-1, period).mean(0) == pytest.approx(0.1, abs=0.04)


def test_a_random_split_depends_on_the_seed_and_the_rows_number_alone():
    whole = RandomSplit().test(ROWS)
    assert (
        np.concatenate([RandomSplit().test(rows) for rows in np.array_split(ROWS, 17)]).tolist()
        == whole.tolist()
    )
    assert (RandomSplit(seed=1).test(ROWS) != whole).any() and not RandomSplit(0).test(ROWS).any()


@pytest.mark.parametrize("workers", [0, 3])
def test_a_split_by_time_tests_on_the_future_of_unsorted_rows(workers):
    times = np.random.default_rng(0).integers(0, 300, len(ROWS)) + 1_700_000_000
    table = pa.table({"at": pa.array(times, mask=ROWS % 50 == 0)})
    train, validation, test = parts_of(split_by_time(Source(table), [TIME], 0.1, 0.1, Readers(workers)))
    assert train[::50].all()
    train[::50] = False
    assert times[train].max() < times[validation].min() and times[validation].max() < times[test].min()
    assert (test.mean(), validation.mean()) == pytest.approx((0.098, 0.088), abs=0.005)


@pytest.mark.parametrize("typed", [False, True])
def test_a_time_of_day_orders_the_rows_of_one_day(typed):
    seconds = np.random.default_rng(0).permutation(len(ROWS)) * 17
    clock = pa.array(seconds.astype(np.int32)).cast(pa.time32("s"))
    table = pa.table({"at": ["2024-01-31"] * len(ROWS), "clock": clock if typed else clock.cast(pa.string())})
    columns = [TIME, Column("clock", "numeric")]
    train, validation, test = parts_of(split_by_time(Source(table), columns, 0.1, 0.1, Readers()))
    assert seconds[train].max() < seconds[validation].min() < seconds[test].min() and test.sum() == 500


def test_without_a_time_the_last_rows_test():
    _, validation, test = parts_of(split_by_time(Source(pa.table({"x": ROWS})), [], 0.1, 0.1, Readers()))
    assert ROWS[test].tolist() == list(range(4500, 5000)) and ROWS[validation].tolist() == list(
        range(4050, 4500)
    )


def test_three_days_suffice_and_two_do_not():
    days = pa.table({"at": [f"2024-01-0{1 + row % 3}" for row in ROWS]})
    masks = parts_of(split_by_time(Source(days), [TIME], 0.1, 0.1, Readers()))
    assert [set(ROWS[mask] % 3) for mask in masks] == [{0}, {1}, {2}]
    with pytest.raises(DataError, match="column 'at' has too few different times"):
        split_by_time(Source(days.slice(0, 2)), [TIME], 0.1, 0.1, Readers())


@pytest.mark.parametrize("count", [3, 12, 500])
def test_a_split_by_group_keeps_each_group_whole(count):
    groups = np.random.default_rng(0).integers(0, count, len(ROWS))
    source = Source(pa.table({"query": groups}))
    train, validation, test = (
        set(groups[mask]) for mask in parts_of(split_by_group(source, "query", 0.1, 0.1, 0, Readers(2)))
    )
    assert len(train) + len(validation) + len(test) == count
    assert train and validation and len(test) == max(1, round(count / 10))
