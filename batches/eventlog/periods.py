"""Splits each user's events into those that train, those that validate and those that test.

The split is either one cut in time for all users, or each user's last baskets. A *basket* is one user's
events at one moment, and is never divided. The `earlier` events, those of a training run that this one goes
on from, are never held out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from batches.eventlog.events import Events, moments_of
from batches.splits.by_value import cuts_among
from batches.values.ids import Salt, row_keys


class Periods(NamedTuple):
    """For each user, how many events precede the validation period, and how many precede the test."""

    validation: np.ndarray
    test: np.ndarray


def last_baskets(events: Events, validates: bool) -> Periods:
    """Return a split in which each user's last basket tests, and the one before it validates.

    Histories may be so short that this leaves nothing to train on. Then only a tenth of the users validate,
    and if that is not enough, only another tenth are tested.
    """
    test = before_last(events, 1)
    validation = before_last(events, 1 + validates)
    # A user needs two events to train on, as the first has no history to be predicted from.
    if events.earlier.any() or (validation > 1).any():
        return Periods(validation, test)
    tenth = row_keys(np.arange(len(events.users)), Salt.SPLIT_OF_USERS) % np.uint64(10)
    if (test > 1).any():
        return Periods(np.where(tenth == 1, validation, test), test)
    test_of_some = np.where(tenth == 0, test, events.lengths)
    return Periods(np.where((tenth == 1) & validates, test, test_of_some), test_of_some)


def before_last(events: Events, baskets: int) -> np.ndarray:
    """Return how many of each user's events precede the last `baskets`.

    A user's first basket is never held out, and nor is an event that an earlier run knew.
    """
    last_basket = events.baskets[events.starts[1:] - 1][events.user_of_event]
    first_basket = events.baskets[events.starts[:-1][events.user_of_event]]
    ends = events.per_user(events.baskets <= np.maximum(last_basket - baskets, first_basket))

    basket_ends = events.basket_starts[events.baskets + 1] - events.starts[events.user_of_event]
    np.maximum.at(ends, events.user_of_event[events.earlier], basket_ends[events.earlier])
    return ends


def cut_in_time(events: Events, test: float, validation: float) -> Periods | None:
    """Return a split that tests on the latest `test` share of the new events, and validates before that.

    The cuts are the same for all users. Events without a time train. The result is None if there are too few
    different times to leave any event to train on.
    """
    moments = moments_of(events.times)
    keys = np.sort(moments[events.timed & ~events.earlier])
    if events.earlier.any():
        # The earlier run's events are there to train on, so every new moment may be held out. They stand in
        # as a key below all moments, which start at -1.
        keys = np.concatenate([[-2], keys])
    cuts = cuts_among(keys, test, validation, len(keys)) or cuts_among(keys, test, 0.0, len(keys))
    if cuts is None:
        return None
    test_from, validation_from = cuts
    return Periods(
        validation=events.per_user(moments < validation_from), test=events.per_user(moments < test_from)
    )
