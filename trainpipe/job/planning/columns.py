"""Makes the schema, which says how each column is encoded, and checks that a model can train on it.

The kinds of the columns are guessed from the data, unless flags such as --numeric name them. A column of ids
finds its table's rows in one of three ways: by a *vocabulary* of the ids in the training data, by a hash, or
by a *map* that adds a row for each new id during training.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from batches import Encoding, Schema, Source
from batches.columns import names
from batches.columns.infer import Guess, label_candidates
from batches.columns.schema import Column
from batches.errors import listed, shown
from batches.files.formats import one_column_advice
from batches.loading.readers import Readers
from trainpipe.job.planning.settings import KINDS, JobError, Settings

_SAMPLE = 2**12  # So many of a column's smallest hashes are kept, by which changed data is noticed.


def guess_columns(settings: Settings, source: Source, readers: Readers, honour_ignore: bool = True) -> Guess:
    """Guess each column's kind, where no flag gives it. Without `honour_ignore`, --ignore has no effect."""
    if advice := one_column_advice(source.parts[0]):
        raise JobError(advice)
    kinds: dict[str, str] = {}
    if settings.weight is not None:
        kinds[settings.weight] = "weight"
    for option, kind in KINDS.items():
        for name in split_names(getattr(settings, option), source):
            if kinds.setdefault(name, kind) != kind:
                raise JobError(f"column {shown(name)} cannot be both {kinds[name]} and {kind}")
    kinds = {name: kind for name, kind in kinds.items() if honour_ignore or kind != "ignored"}
    return Guess(source, settings.label, kinds, settings.group, settings.list_separator, readers)


def find_schema(
    settings: Settings, source: Source, rows: Callable[[np.ndarray], np.ndarray] | None, readers: Readers
) -> Schema:
    """Return the schema, fitted on the rows that the function `rows` chooses, or on all if it is None."""
    guess = guess_columns(settings, source, readers)
    if settings.split == "group" and guess.schema.group is not None:
        # No held-out row has a group that training saw, so its ids could only be learned by heart.
        column = guess.schema[guess.schema.group]
        if column.kind == "categorical" and column.reason != "as asked":
            column.kind = "ignored"
            column.reason = "the split keeps its values apart"
            column.amount = False
    guess.add_histories(
        dict(_history_and_item(text, source) for text in settings.history), settings.history_length
    )
    schema = guess.fit(rows, encoding_of(settings))
    if settings.table_ids != "auto":
        _without_vocabularies(schema, settings)
    return schema


def _without_vocabularies(schema: Schema, settings: Settings) -> None:
    """Hash or map the columns of ids, as --table-ids asks. Lists of weighted ids are not mapped."""
    for column in schema.inputs:
        if not column.holds_ids or (column.weighted and settings.table_ids == "map"):
            continue
        rows = settings.max_table_rows
        if settings.table_ids == "hash":
            rows = max(1, min(2 * column.distinct, rows))  # Spare rows make collisions rarer.
        _drop_vocabulary(column, rows, mapped=settings.table_ids == "map")
    schema.share_vocabularies()


def admit_new_ids(schema: Schema, settings: Settings) -> None:
    """Give each column that has a vocabulary a table with room for the ids that are still to come."""
    for column in schema.inputs:
        if column.holds_ids and not column.hashed_rows:
            rows = max(settings.max_table_rows, len(column.vocabulary))
            _drop_vocabulary(column, rows, mapped=settings.table_ids != "hash")
    schema.share_vocabularies()


def _drop_vocabulary(column: Column, rows: int, mapped: bool) -> None:
    """Make the column's ids mapped, or else hashed, into a table of at most `rows` rows."""
    if len(column.vocabulary):
        column.sample = column.vocabulary[:_SAMPLE]
    column.vocabulary = column.vocabulary[:0]
    column.vocabulary_rows = column.vocabulary_rows[:0]
    column.mapped = mapped
    column.hashed_rows = rows


def encoding_of(settings: Settings) -> Encoding:
    return Encoding(settings.min_count, settings.max_vocabulary, settings.max_table_rows, settings.buckets)


def _history_and_item(text: str, source: Source) -> tuple[str, str | None]:
    """Split `COLUMN:ITEM` into its two names, unless a column is called just that."""
    is_one_name = names.key(names.split_type(text)[0]) in map(names.key, source.names)
    column, colon, item = text.rpartition(":")
    if colon and not is_one_name:
        return column, item
    return text, None


def split_names(given: tuple[str, ...], source: Source) -> list[str]:
    """Return the names in these texts. `a,b` names two columns, unless one is called just that."""
    known = set(map(names.key, source.names))
    column_names = []
    for text in given:
        if names.key(text) in known:
            column_names.append(text)
        else:
            column_names += text.split(",")
    return list(filter(None, column_names))


def check_trainable(schema: Schema, source: Source) -> None:
    if schema.label is None:
        raise JobError(f"{source.name}: {_no_label(source)}")
    if not schema.fitted_rows:
        raise JobError(f"{source.name}: too few rows ({schema.rows}) to train on")
    for target in schema.targets:
        if not target.rows:
            raise JobError(f"{source.name}: no training row has the label {shown(target.name)}")
        if target.kind == "binary" and target.mean in (0, 1):
            raise JobError(
                f"{source.name}: only one class: {shown(target.name)} is {target.mean:.0f} in all "
                f"{target.rows:,} training rows"
            )
    if not schema.features:
        raise JobError(f"{source.name}: no column is left to learn from; `trainpipe inspect` shows why")


def _no_label(source: Source) -> str:
    """Return the advice for data in which no label was found."""
    candidates = label_candidates(source)
    hint = f"the columns are {listed(source.names)}"
    if candidates:
        hint = f"it could be {listed(candidates)}"
    if source.raw_criteo:
        return "raw Criteo without its label, as in a test file; it can be scored, but not trained on"
    if source.names[0] == "column_1" and source.names[-1] == f"column_{len(source.names)}":
        return (
            f"no header, and not raw Criteo (40 fields), so name the label with --label; {hint}. If a line "
            "is a user and then that user's items, add --separator sequences"
        )
    return f"name the label with --label; {hint}"
