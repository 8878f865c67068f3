"""`infer_schema`, which works out a schema from the data and from what the user says about it.

It goes in two steps. `Guess` chooses each column's kind from the first rows, and `Guess.fit` then reads all
rows to check them and collect the statistics.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batches.columns import kinds as guessing
from batches.columns import names
from batches.columns.histories import item_of
from batches.columns.labels import find_targets
from batches.columns.schema import Column, Schema
from batches.errors import DataError, listed, shown
from batches.files.formats import one_column_advice
from batches.files.separators import spelled_separator
from batches.files.source import Source, as_source
from batches.fit.base import Encoding
from batches.fit.table import FITTERS, SchemaFitter
from batches.loading.readers import Readers
from batches.values.numbers import label_signs
from batches.values.text import is_empty, is_list, to_text

HISTORY_LENGTH = 50
_SAMPLE_ROWS = 10_000
_LABEL_NAMES = ("label", "click", "clicked", "isclick", "isclicked", "target", "y")


def infer_schema(
    data: Any,
    label: str | Sequence[str] | None = None,
    *,
    kinds: Mapping[str, str] | None = None,
    group: str | None = None,
    rows: Callable[[np.ndarray], np.ndarray] | None = None,
    encoding: Encoding | None = None,
    list_separator: str | None = None,
    workers: int = 0,
    across_ranks: bool = False,
    histories: Mapping[str, str | None] | None = None,
    history_length: int = HISTORY_LENGTH,
) -> Schema:
    """Return the schema of `data`, which is anything that Source takes. It reads and checks every value once.

    `kinds` overrides the guesses, as in `{"zip": "categorical"}`. With no `label`, a column with a label's
    usual name is taken. `group` names the column for grouped AUC. Vocabularies and scales come only from the
    `rows` chosen, such as `Split().train`. A column whose text holds `list_separator` is a list.

    A label is a column, or a comparison such as "rating>=4", and there may be several. `histories` maps each
    column of ordered lists to the column whose ids it holds, or to None to have that guessed. Only the last
    `history_length` ids of a history count.

    `workers` threads share the reading. With `across_ranks`, so do the ranks of the process group, which must
    all make this call. Neither changes the result.
    """
    guess = Guess(as_source(data), label, kinds or {}, group, list_separator, Readers(workers, across_ranks))
    guess.add_histories(histories or {}, history_length)
    return guess.fit(rows, encoding or Encoding())


class Guess:
    """A schema whose columns have their kinds, guessed from the first rows, but no statistics yet.

    This is a step of its own because a split by time needs the kinds, and the statistics need the split.
    """

    def __init__(
        self,
        source: Source,
        label: str | Sequence[str] | None,
        kinds: Mapping[str, str],
        group: str | None,
        list_separator: str | None,
        readers: Readers,
    ) -> None:
        self._source = source
        self._readers = readers
        if isinstance(label, str):
            label = [label]
        targets = find_targets(source, label or [])
        self._asked_kinds = _asked_kinds(source, [target.column for target in targets], kinds)
        if list_separator is None:
            separator = None
        else:
            separator = spelled_separator(list_separator, "list separator")
        self._sample = sample = first_values(source)
        self._separator = separator
        named_label = _label_by_name(source, sample, self._asked_kinds)

        def column_of(name: str) -> Column:
            if name in self._asked_kinds:
                return guessing.as_kind(name, sample[name], self._asked_kinds[name], "as asked", separator)
            if name == named_label and source.raw_criteo:
                return Column(name, "label", "raw Criteo")
            if name == named_label:
                return Column(name, "label", "by the name")
            return guessing.guess(name, sample[name], source.declared.get(name), separator)

        columns = readers.divided(column_of, source.names)
        group = group and names.match([group], source.names, source.name)[0]
        self.schema = Schema(columns, group=group, targets=targets)
        self.schema.notes += filter(None, [one_column_advice(source.parts[0])])

    def add_histories(self, histories: Mapping[str, str | None], length: int) -> None:
        """Mark these columns as histories, each of the item column that it maps to. None has that guessed."""
        source = self._source
        if length < 1:
            raise DataError(f"history_length must be at least 1, not {length}")
        for given, item_column in histories.items():
            (name,) = names.match([given], source.names, source.name)
            others = [column.name for column in self.schema.columns if column.kind not in ("label", "weight")]
            if item_column is None:
                item = item_of(name, others)
            else:
                item = names.match([item_column], source.names, source.name)[0]
            history = self._as_kind(name, "list")
            candidate = self._as_kind(item, "categorical")
            history.history_of = item
            history.history_length = length
            history.form = candidate.form
            history.reason = f"a history of {item}"

    def _as_kind(self, name: str, kind: str) -> Column:
        """Give a column this kind as if the user had asked for it, and return the column."""
        if self._asked_kinds.setdefault(name, kind) != kind:
            raise DataError(f"column {shown(name)} cannot be both {self._asked_kinds[name]} and {kind}")
        if is_list(self._sample[name].type) and kind != "list":
            raise DataError(
                f"column {shown(name)} holds lists, but a history needs one candidate in each row"
            )
        declared = self._source.declared.get(name)
        separator = (declared and declared.separator) or self._separator
        column = guessing.as_kind(name, self._sample[name], kind, "as asked", separator)
        self.schema.columns[self._source.names.index(name)] = column
        return column

    def fit(self, rows: Callable[[np.ndarray], np.ndarray] | None, encoding: Encoding) -> Schema:
        """Read all rows, and return the finished schema.

        Call it only once, as it changes the columns in place.
        """
        used = [column.name for column in self.schema.columns if column.kind != "ignored"]
        fitter = self._readers.summarise_scattered(
            self._source,
            used or self._source.names[:1],
            lambda: SchemaFitter(self.schema, encoding, self._asked_kinds, rows),
            SchemaFitter.by_columns,
        )
        finished = self._readers.on_every_rank(fitter.finish_columns)
        return fitter.schema([column for columns_of_rank in finished for column in columns_of_rank])


def label_candidates(source: Source) -> list[str]:
    """Return the columns whose first values could all be yes-or-no labels."""
    return [name for name, values in first_values(source).items() if _label_share(values) == 1]


def _asked_kinds(source: Source, labels: list[str], kinds: Mapping[str, str]) -> dict[str, str]:
    """Return the kinds that the user chose, by the source's column names, and refuse any that conflict."""
    pairs = [*kinds.items(), *((label, "label") for label in labels)]
    found = names.match([name for name, _ in pairs], source.names, source.name)
    asked: dict[str, str] = {}
    for name, (_, kind) in zip(found, pairs, strict=True):
        if kind not in ("label", *FITTERS, "ignored"):
            raise DataError(
                f"column {shown(name)}: no kind {shown(kind)}; use label, {', '.join(FITTERS)} or ignored"
            )
        if asked.setdefault(name, kind) != kind:
            raise DataError(f"column {shown(name)} cannot be both {asked[name]} and {kind}")
    for kind, most in (("label", max(len(set(labels)), 1)), ("weight", 1)):
        if len(several := [name for name in asked if asked[name] == kind]) > most:
            raise DataError(f"only one column can be the {kind}, not {listed(several)}")
    return asked


def first_values(source: Source) -> dict[str, pa.Array]:
    """Return each column's first values that are not empty. A column that starts empty is read further."""
    parts: dict[str, list[pa.Array]] = {name: [] for name in source.names}
    still_needed = dict.fromkeys(source.names, _SAMPLE_ROWS)
    for chunk in source.chunks(source.names):
        for name in list(still_needed):
            values = _without_empty(chunk.column(name)).slice(0, still_needed[name])
            # The files of one folder may differ in type. The first one that has values decides it.
            if not parts[name] or not sum(map(len, parts[name])):
                parts[name] = [values]
            elif values.type == parts[name][0].type:
                parts[name].append(values)
            still_needed[name] -= len(values)
            # A column that is nearly always empty is not read to its end, once it has shown any value.
            searched_enough = chunk.first > 20 * _SAMPLE_ROWS and still_needed[name] < _SAMPLE_ROWS
            if not still_needed[name] or searched_enough:
                del still_needed[name]
        if not still_needed:
            break
    if not any(parts.values()):
        raise DataError(f"{source.name}: no rows of data, only the columns {listed(source.names)}")
    return {name: pa.concat_arrays(arrays) for name, arrays in parts.items()}


def _without_empty(values: pa.Array) -> pa.Array:
    if pa.types.is_nested(values.type):
        if is_list(values.type):
            return values.drop_null()
        return values
    return values.filter(~is_empty(to_text(values)))


def _label_share(values: pa.Array) -> float:
    """Return the share of the values that spell a yes or a no."""
    if not len(values) or pa.types.is_nested(values.type):
        return 0.0
    return float((~np.isnan(label_signs(values))).mean())


def _label_by_name(source: Source, sample: dict[str, pa.Array], asked: dict[str, str]) -> str | None:
    """Return the one yes-or-no column with a label's usual name, unless the user has named a label."""
    if "label" in asked.values():
        return None
    named = [name for name in source.names if names.key(name) in _LABEL_NAMES and name not in asked]
    # A few bad values are mistakes to report; with many, "y" or "target" means something else.
    named = [name for name in named if source.raw_criteo or _label_share(sample[name]) > 0.9]
    if len(named) == 1:
        return named[0]
    return None
