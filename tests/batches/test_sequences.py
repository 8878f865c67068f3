from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from batches import DataError, Events, HeldOutLoader, SequenceLoader, infer_schema, read_events
from batches.eventlog.merging import merged
from tests import shop
from trainpipe.serving.description import describe
from trainpipe.serving.inputs import Inputs

EVENTS = read_events(shop.events(), "user_id", "item_id")
LATER = merged(EVENTS, read_events(shop.events(150, 1), "user_id", "item_id")).events


def by_user(events):
    items, users = events.items.to_pylist(), events.users.to_pylist()
    lists = np.split(events.sequence, events.starts[1:-1])
    return {user: [items[item] for item in own] for user, own in zip(users, lists, strict=True)}


def plainly(table):
    found = defaultdict(list)
    for row in table.to_pylist():
        found[row["user_id"]].append(row["item_id"])
    return found


def test_events_follow_their_time_or_else_the_rows(tmp_path):
    assert by_user(EVENTS) == plainly(shop.events().sort_by("time"))
    assert by_user(read_events(shop.events().drop_columns("time"), "User ID", "item_id")) == plainly(
        shop.events()
    )
    LATER.save(tmp_path)
    assert by_user(Events.load(tmp_path)) == plainly(
        pa.concat_tables([shop.events(), shop.events(150, 1)]).sort_by("time")
    )
    assert LATER.users[:120] == EVENTS.users
    with pytest.raises(DataError, match="row 2, column 'i': an empty cell is no id"):
        read_events(pa.table({"u": [1, 1], "i": ["a", None]}), "u", "i")


@pytest.mark.parametrize(
    "times",
    [
        ["2024-03-01 10:00:00.25", "2024-03-01 10:00:00.250", "2024-03-01 10:00:00.5"],
        ["1709287200250", "1709287200250", "1709287200500"],
        [1709287200.25, 1709287200.25, 1709287200.5],
        pa.array([1709287200250000, 1709287200250000, 1709287200500000], pa.timestamp("us")),
    ],
)
def test_a_time_is_the_same_moment_in_any_spelling_to_a_part_of_a_second(times):
    events = read_events(pa.table({"u": ["a"] * 3, "i": [1, 2, 3], "time": times}), "u", "i")
    assert events.times[:, 0].tolist() == [1709287200.25, 1709287200.25, 1709287200.5]
    assert events.baskets.tolist() == [0, 0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_no_break_space_in_or_around_an_id_is_a_space(tmp_path, encoding):
    file = tmp_path / "log.csv"
    file.write_text('u,i\na b,7\na b\xa0,\xa07\n\xa0a\xa0b,"7\xa0"\nc,8\n', encoding)
    assert by_user(read_events(file, "u", "i")) == {"a b": ["7"] * 3, "c": ["8"]}
    schema = infer_schema(file)
    assert schema["u"].distinct == 2
    inputs = Inputs(describe(schema, []))
    assert inputs({"u": "a\xa0b", "i": 7})["ids"].tolist() == inputs({"u": "a b", "i": 7})["ids"].tolist()


@pytest.mark.parametrize("timed", [True, False])
def test_overlapping_windows_of_a_log_merge_into_the_log(timed):
    draw = np.random.default_rng(0)
    log = pa.table(
        {"u": draw.integers(20, size=900), "i": draw.integers(50, size=900), "time": np.arange(900) // 9}
    )
    log = log if timed else log.drop_columns("time")
    events, known = merged(read_events(log[:600], "u", "i"), read_events(log[200:], "u", "i"))
    assert known == 400 and events.earlier.sum() == 600
    assert by_user(events) == by_user(read_events(log, "u", "i"))


def pairs(batches):
    """Each target with the item before it, and its position."""
    found = Counter()
    for batch in batches:
        items = batch.items.values()
        query, place, _ = batch.targets
        columns = items[batch.history.flatten()[query]], items[place], batch.positions.flatten()[query]
        found.update(zip(*(column.tolist() for column in columns), strict=True))
        assert batch.batch_size == len(query)
    return found


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize(("ranks", "negatives"), [(1, None), (3, 8)])
def test_every_event_but_the_held_out_ones_is_a_target_once(ranks, negatives, later):
    events = LATER if later else EVENTS
    lists = np.split(events.sequence, events.starts[1:-1])
    expected = Counter(
        (own[at - 1], own[at], at)
        for own, earlier in zip(lists, events.per_user(events.earlier), strict=True)
        for at in range(max(earlier, 1), len(own) - 2)
    )
    options = {"length": 10, "negatives": negatives, "world_size": ranks}
    loaders = [SequenceLoader(events, 50, rank=rank, **options) for rank in range(ranks)]
    assert pairs(batch for own in loaders for batch in own) == expected
    assert loaders[0].targets == expected.total()


def test_a_position_holds_for_any_number_of_ranks():
    first = SequenceLoader(EVENTS, 50, length=10)
    done = pairs(islice(first, 4))
    for rank in range(2):
        other = SequenceLoader(EVENTS, 50, length=10, rank=rank, world_size=2)
        other.take_over([first.state_dict()])
        done += pairs(other)
    assert done == pairs(SequenceLoader(EVENTS, 50, length=10))


def test_log_q_is_each_negatives_chance_to_be_drawn():
    loader, drawn, chances, batches = SequenceLoader(EVENTS, 20, length=10, negatives=20), Counter(), {}, 0
    for batch in (batch for _ in range(15) for batch in loader):
        negatives = batch.items.values()[: len(batch.log_q)].tolist()
        drawn.update(negatives)
        chances.update(zip(negatives, batch.log_q.exp().tolist(), strict=True))
        batches += 1
    assert len(drawn) == shop.ITEMS
    assert max(abs(drawn[item] / batches - chance) for item, chance in chances.items()) < 0.07


@pytest.mark.parametrize("from_end", [1, 2])
def test_a_held_out_event_comes_with_what_preceded_it(from_end):
    found = []
    for batch in HeldOutLoader(EVENTS, from_end, length=5):
        for row, target in batch.held_out.T.tolist():
            history = batch.items.values()[batch.history[row]][batch.users[row] >= 0].tolist()
            found.append((batch.seen[1, batch.seen[0] == row].tolist(), history, target))
    lists = [own.tolist() for own in np.split(EVENTS.sequence, EVENTS.starts[1:-1]) if len(own) > from_end]
    assert sorted(found) == sorted((own[:-from_end], own[:-from_end][-5:], own[-from_end]) for own in lists)
