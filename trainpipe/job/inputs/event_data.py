"""Reads the data of a next-item job, and decides which events train, validate and test.

An event is one user taking one item, and a *basket* is a user's events at one moment. A next-item model
learns to predict each user's next basket.

`read_event_data` turns the log into each user's sequence of events, merged with those of an earlier run under
`--init`. The settings whose defaults depend on the log, such as whether to recommend repeats, are also chosen
here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batches import Events, Schema, Source
from batches.columns import names
from batches.columns.schema import FEATURE_KINDS, Column
from batches.eventlog.merging import merged, respelled
from batches.eventlog.periods import Periods, cut_in_time, last_baskets
from batches.eventlog.reading import EventLog
from batches.eventlog.repeats import repeat_share
from batches.eventlog.sequences import learnable
from batches.eventlog.sides import agreements
from batches.eventlog.times import time_columns
from batches.files.joins import side_tables
from batches.fit.growth import grown
from batches.loading.readers import Readers
from trainpipe.job.planning.columns import encoding_of, guess_columns, split_names
from trainpipe.job.planning.settings import JobError, Settings
from trainpipe.job.recommending.stock import with_unseen_items

_TEST_SHARE = 0.1
_TABLE_LR = 0.05  # This is the tables' default rate if every basket has one event.
# A repeat is an event whose user has had the item before. From this share of them on, they are recommended.
FEWEST_REPEATS = 0.01
_TESTED_ON = {
    "time": "every basket after one cut in time, each ranked from all that its user did before it",
    "last": "each user's last basket",
}


@dataclass(frozen=True)
class EventData:
    """A log's events, and where each user's validation and test begin. `split` is "time" or "last"."""

    events: Events
    periods: Periods
    split: str

    @classmethod
    def of(cls, events: Events, settings: Settings) -> EventData:
        """Split the events as the settings say. Raise a JobError if that leaves nothing to train on."""
        by_time = settings.split == "time" or (settings.split == "auto" and events.timed.any())
        if by_time:
            return cls(events, _periods_by_time(events, settings), "time")
        periods = last_baskets(events, validates=settings.validation_share > 0)
        if not events.earlier.any() and not learnable(events, periods.validation).any():
            raise JobError(
                f"no user has two events to train on; is {settings.user!r} the user, and is there a row for "
                "each event?"
            )
        return cls(events, periods, "last")

    @property
    def tested_on(self) -> str:
        """A description of the test's baskets, for the report."""
        return _TESTED_ON[self.split]

    def known_up_to(self, ends: np.ndarray) -> Events:
        """Return the events as a model sees them that has trained on each user `u`'s first `ends[u]`.

        Under a split by time, an item that comes only later does not exist yet. Under the split "last", all
        the log's items can be ranked, as they are in published benchmarks.
        """
        events = self.events.learned_up_to(ends)
        if self.split == "time":
            return events
        return replace(events, cold=self.events.learned_up_to().cold)

    def with_defaults(self, settings: Settings) -> Settings:
        """Return the settings with the unset defaults filled in from the events before the test."""
        known = self.events.only(self.events.before(self.periods.test) | self.events.earlier)
        defaults = _defaults_for(known)
        unset = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
        return replace(settings, split=self.split, **unset)


def _defaults_for(events: Events) -> dict[str, Any]:
    """Return the settings that follow from how much evidence the log has for each item."""
    events_an_item = len(events.sequence) / np.count_nonzero(events.counts())
    # With few events for each item the model soon overfits. So the dropout is 0.5 up to 16 events for each
    # item, and falls to 0.2 at 64.
    dropout = np.interp(np.log2(events_an_item), [4, 6], [0.5, 0.2])
    # The events of a basket are one decision, and so tell less than as many single events do.
    basket_size = len(events.sequence) / events.opens_basket.sum()
    return {
        "repeats": repeat_share(events) >= FEWEST_REPEATS,
        "dropout": round(float(dropout), 2),
        "table_lr": round(float(_TABLE_LR / np.sqrt(basket_size)), 4),
    }


def _periods_by_time(events: Events, settings: Settings) -> Periods:
    """Cut all users' events at the same two times. Raise a JobError if none would be left to train on."""
    if not events.timed.any():
        raise JobError("--split time needs a column of times; name it with --time, or use --split last")
    # A log of few moments may have something to learn only if none of them is kept for validation.
    for validation in (settings.validation_share, 0.0):
        periods = cut_in_time(events, _TEST_SHARE, validation)
        if periods is not None and (events.earlier.any() or learnable(events, periods.validation).any()):
            return periods
    raise JobError(
        f"no user has two events before the last tenth of the log's times; is {settings.user!r} the user? "
        "If another column orders the events of one time, name both, as in --time day,second. If the times "
        "do not order the events, leave their column out with --ignore"
    )


def read_event_data(
    settings: Settings, source: Source, readers: Readers, earlier: tuple[Schema, Events] | None
) -> tuple[Schema, EventData]:
    """Read the log, and return its schema and its split events.

    `earlier` is the schema and the events of the run that `--init` names. The log's events are merged with
    those.
    """
    assert settings.user is not None and settings.item is not None
    user, item = names.match([settings.user, settings.item], source.names, source.name)
    if user == item:
        raise JobError("--user and --item name the same column")
    unwanted = set(map(names.key, split_names(settings.ignore, source)))
    ignored = [name for name in source.names if names.key(name) in unwanted]
    asked = split_names(settings.time, source)
    if earlier is not None and not asked:
        asked = earlier[0].time_order
    time = time_columns(source, asked, [user, item, *ignored])
    log = EventLog.read(source, user, item, time)

    if earlier is None:
        roles = {user: "user", item: "item"} | {column.name: "time" for column in time}
        schema = _find_schema(settings, source, readers, log, roles)
        events = log.events(source, schema)
    else:
        earlier_schema, earlier_events = earlier
        schema = grown(earlier_schema, source, None, encoding_of(settings), readers)
        # The earlier run's warnings were about its own file.
        del schema.warnings[: len(earlier_schema.warnings)]
        events = _after_earlier_run(earlier_events, log.events(source, schema), schema, source.name)
    events = with_unseen_items(events, schema, side_tables(source))

    if not time:
        schema.notes.append("no column holds times, so events are in the order of the rows; --time names one")
    if log.guests:
        schema.notes.append(f"{log.guests:,} rows have no user, and were skipped")
    schema.time_order = [column.name for column in time]
    schema.rows = len(log.rows) + log.guests
    schema.fitted_rows = schema.rows
    schema[user].distinct = len(events.users)
    schema[user].missing = log.guests
    schema[item].distinct = len(events.items)
    return schema, EventData.of(events, settings)


def _after_earlier_run(run: Events, file: Events, schema: Schema, name: str) -> Events:
    """Merge the file's events with the run's, and add notes and warnings about that to the schema."""
    events, known = merged(run, file)
    if known == len(file.sequence):
        raise JobError(f"{name}: nothing is new; the earlier run already has all these {known:,} events")
    if known:
        schema.notes.append(f"{known:,} events were known to the earlier run, and are not added again")
    schema.warnings += respelled(file.users, run.users, str(schema.column_of_kind("user")))
    schema.warnings += respelled(file.items, run.items, str(schema.column_of_kind("item")))
    return events


def _find_schema(
    settings: Settings, source: Source, readers: Readers, log: EventLog, roles: dict[str, str]
) -> Schema:
    """Return the schema of a log of events. `roles` names its user, item and time columns.

    A two-tower model also reads each column that has one value for each item, or one for each user. All other
    columns are ignored.
    """
    guess = guess_columns(settings, source, readers)
    schema = guess.schema
    schema.targets = []
    others = [column for column in schema.columns if column.name not in roles and column.kind != "ignored"]
    tower_of: dict[str, str] = {}  # This says whether a column describes the "user" or the "item".
    if settings.model == "two-tower":
        features = [column for column in others if column.kind in FEATURE_KINDS]
        for name, agreement in agreements(source, features, log).items():
            if agreement.item == 1:
                tower_of[name] = "item"
            elif agreement.user == 1:
                tower_of[name] = "user"
    for column in others:
        column.side = tower_of.get(column.name, "")
        if column.side:
            column.reason += f"; of the {column.side}"
        elif settings.model == "two-tower":
            column.kind = "ignored"
            column.reason = "it differs among the events of a user, and of an item"
        else:
            column.kind = "ignored"
            column.reason = "only --model two-tower reads other columns"
    for index, column in enumerate(schema.columns):
        role = roles.get(column.name)
        if role == "time":
            schema.columns[index] = Column(column.name, role, "orders the events")
        elif role:
            schema.columns[index] = Column(column.name, role, "as asked")
    if not tower_of:
        return schema
    return guess.fit(None, encoding_of(settings))
