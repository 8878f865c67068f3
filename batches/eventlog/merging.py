"""Merges a file's events with those that a run has stored, for `--init`, `evaluate` and `recommend`.

A *run* is a finished training, whose folder has its events. Successive files of a log often overlap, so the
events that the run already has are recognised and not added twice.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batches.errors import shown
from batches.eventlog.events import Events, appended, grouped, moments_of, numbers_of
from batches.values.ids import Salt, row_keys

# A file was cut from the same log as the run's if it has so many of the run's users, and if for this share of
# them it repeats the end of the history.
_FEWEST_USERS = 10
_NEARLY_ALL = 0.9
_RESPELLED_SHARE = 0.1  # From this share of respelled ids on, there is a warning.


class Merged(NamedTuple):
    """All the events, with the run's marked as `earlier`, and how many of the file's the run knew."""

    events: Events
    known: int


def merged(run: Events, file: Events) -> Merged:
    """Merge the events by time. The run's users and items keep their numbers.

    An event is known if the run has the same user and item at the same time. Where the run or the file
    lacks times, the file's events follow the run's, less any that repeat the end of a user's history.
    """
    users, user_places = appended(run.users, file.users)
    items, item_places = appended(run.items, file.items)
    user_of_event = user_places[file.user_of_event]
    item_of_event = item_places[file.sequence]
    run_times, file_times = _comparable_times(run, file)

    known = _known_by_order(run, file, user_places, item_of_event)
    if run.timed.any() and file.timed.any():
        known |= _known_by_time(run, run_times, user_of_event, item_of_event, file_times)
    new = ~known

    times = np.concatenate([run_times, file_times[new]])
    if run.timed.any() and not file.timed.any():
        times[len(run_times) :] = _after(run_times[run.timed], file.positions[new])
    events = grouped(
        users,
        items,
        np.concatenate([run.user_of_event, user_of_event[new]]),
        np.concatenate([run.sequence, item_of_event[new]]),
        times,
        earlier=np.arange(len(times)) < len(run_times),
    )
    events.user_columns = run.user_columns
    if run.user_columns is not None and file.user_columns is not None:
        events.user_columns = run.user_columns.updated(file.user_columns, user_places, len(users))
    events.item_columns = run.item_columns
    if run.item_columns is not None and file.item_columns is not None:
        events.item_columns = run.item_columns.updated(file.item_columns, item_places, len(items))
    return Merged(events, int(known.sum()))


def respelled(ids: pa.Array, known: pa.Array, column: str) -> list[str]:
    """Return a warning if many of these ids are known ones in another spelling, such as 7 for 007."""
    new = ids.filter(numbers_of(ids, known) < 0)
    if not len(new):
        return []
    twins = numbers_of(_bare(new), _bare(known))
    count = int((twins >= 0).sum())
    if count < _RESPELLED_SHARE * len(ids):
        return []
    example = int(np.argmax(twins >= 0))
    twin = known[int(twins[example])].as_py()
    return [
        f"changed data: {count:,} of the {len(ids):,} ids in column {shown(column)} are known ones in "
        f"another spelling, as {shown(new[example].as_py())} for {shown(twin)}; they count as new ids, so "
        "export the file as before"
    ]


def _bare(ids: pa.Array) -> pa.Array:
    """Strip what spreadsheets and exports change in an id: letter case, punctuation and leading zeros."""
    letters_and_digits = pc.replace_substring_regex(pc.utf8_lower(ids), r"[^\pL\pN]", "")
    return pc.replace_substring_regex(letters_and_digits, r"(^|\D)0+", r"\1")


def _comparable_times(run: Events, file: Events) -> list[np.ndarray]:
    """Return the run's and the file's times with equally many columns, as one may have had none."""
    width = max(run.times.shape[1], file.times.shape[1])
    padded = []
    for times in (run.times, file.times):
        missing = width - times.shape[1]
        padded.append(np.pad(times, [(0, 0), (0, missing)], constant_values=-np.inf))
    return padded


def _after(times: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return times just after all of `times`, which rise with `positions`."""
    latest = times[:, 0].max()
    later = np.zeros((len(positions), times.shape[1]))
    # The step is the least that float64 can still tell apart at twice the latest time.
    later[:, 0] = latest + (positions + 1) * np.spacing(2 * abs(latest) + 1)
    return later


def _known_by_time(
    run: Events,
    run_times: np.ndarray,
    user_of_event: np.ndarray,
    item_of_event: np.ndarray,
    times: np.ndarray,
) -> np.ndarray:
    """Return whether the run has each event. One that the run has once and the file twice is once new."""
    moments = moments_of(np.concatenate([run_times, times]))
    all_users = np.concatenate([run.user_of_event, user_of_event])
    all_items = np.concatenate([run.sequence, item_of_event])
    # The sort is stable, so among equal events those of the run come first.
    order = np.lexsort([all_items, moments, all_users])
    differs = np.zeros(len(order), bool)
    differs[0] = True
    for key in (all_items, moments, all_users):
        differs[1:] |= np.diff(key[order]) != 0
    group = np.cumsum(differs) - 1
    place_in_group = np.arange(len(order)) - np.flatnonzero(differs)[group]
    in_run = np.bincount(group, order < len(run_times))[group]

    known = np.empty(len(order), bool)
    # In a group of equal events, the run's n come first. The next n are the file's copies of them.
    known[order] = place_in_group < 2 * in_run
    return (known & (moments >= 0))[len(run_times) :]


def _known_by_order(
    run: Events, file: Events, user_places: np.ndarray, item_of_event: np.ndarray
) -> np.ndarray:
    """Return whether each of the file's events repeats one of the run's, where times cannot tell.

    A user's overlap is the most events with which the run's history ends and the file's begins. A short one
    may be a user who takes the same item again. So it counts only if it is the user's whole history, or if
    nearly all users have one, as in a file that was cut from the same log.
    """
    if file.timed.any():
        run = run.only(~run.timed)
    # This is the length of the run's history for each user of the file, and 0 for a new one.
    stored_lengths = np.append(run.lengths, 0)[np.minimum(user_places, len(run.users))]
    sizes = file.positions + 1
    possible = np.flatnonzero(sizes <= stored_lengths[file.user_of_event])
    sizes = sizes[possible]
    file_users = file.user_of_event[possible]

    run_ends = run.starts[user_places[file_users] + 1]
    file_starts = file.starts[file_users]
    # Sums of the items' hashes compare the two stretches whatever the order within their baskets.
    in_run = _hash_sums(run.sequence, run_ends - sizes, run_ends)
    equal = in_run == _hash_sums(item_of_event, file_starts, file_starts + sizes)
    if not (run.timed.any() or file.timed.any()):
        # Without baskets, each item must also have the same successor.
        in_run = _hash_sums(_with_successors(run.sequence), run_ends - sizes, run_ends - 1)
        equal &= in_run == _hash_sums(_with_successors(item_of_event), file_starts, file_starts + sizes - 1)
    overlaps = np.zeros(len(file.users), np.int64)
    np.maximum.at(overlaps, file_users[equal], sizes[equal])

    returning = (stored_lengths > 0) & (file.lengths > 0)
    whole_history = (overlaps == stored_lengths) & (overlaps > 1)
    same_log = returning.sum() >= _FEWEST_USERS and (overlaps[returning] > 0).mean() >= _NEARLY_ALL
    return file.before(np.where(whole_history | same_log, overlaps, 0))


def _hash_sums(values: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the sum of the values' hashes from each start to its end."""
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(row_keys(values, Salt.ITEM_HASHES))])
    return running[ends] - running[starts]


def _with_successors(item_of_event: np.ndarray) -> np.ndarray:
    """Return one number for each item and the one that follows it."""
    return (item_of_event[:-1].astype(np.int64) << 32) + item_of_event[1:]
