"""Fits the columns that hold ids or lists of ids, and decides whether whole numbers are ids or amounts.

A column of ids gets a vocabulary, or a hashed table if it has too many ids for one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow.compute as pc

from batches.columns.cells import read_ids, read_numbers
from batches.columns.schema import Column, Target
from batches.errors import shown
from batches.files.chunk import Chunk
from batches.fit.base import FEWEST_TO_CALL_UNIQUE, Encoding, Fitter
from batches.fit.evidence import TrainingRows
from batches.fit.leaks import Evidence
from batches.fit.numbers import NumberFitter
from batches.fit.sketches import IdCounts
from batches.values.ids import MISSING, id_text, mix
from batches.values.lists import Bags
from batches.values.text import is_empty, is_missing, mask, matches, to_text

_ID_SAMPLE = 2**12  # A hashed column stores this many of its smallest hashes, to notice changed data later.
_LARGE_WEIGHT = 10.0  # If an `id:weight` item has a larger one, its column's weights go through a log.
_FEW_VALUES = 16  # Whole numbers with at most this many values are always read as ids.
_ROWS_TO_LEARN_PAIRS = 30  # With this many rows of an id, a model can learn its interactions with others.
_NEARLY_ALL = 0.95
_FREQUENT = 100  # A value with this many rows is too frequent for the model to memorise their labels.


class IdFitter(Fitter):
    """Counts the ids of a column of ids or of lists, to build its vocabulary or size its hashed table."""

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        super().__init__(column, encoding, asked, targets)
        self.counts = IdCounts(max(encoding.max_vocabulary, _ID_SAMPLE))
        self.id_count = 0  # This counts every occurrence, of which a list has several in a row.
        self.largest_weight = 0.0

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        bags = read_ids(chunk, self.column)
        if bags.lengths is None:
            hashes = self._add_single(bags, training)
        else:
            hashes = self._add_lists(bags, training)
        self.counts.add(hashes[hashes != MISSING])
        self.rows += len(training.keys)
        self.id_count += len(hashes)
        if self.column.form == "integer" and bags.lengths is None and not self.notes and not self.asked:
            self._note_first_text(chunk)

    def _add_single(self, bags: Bags, training: TrainingRows) -> np.ndarray:
        hashes = bags.ids[training.mask]
        self.missing += int((hashes == MISSING).sum())
        self.evidence.add(hashes, training.keys, training.labels)
        return hashes

    def _add_lists(self, bags: Bags, training: TrainingRows) -> np.ndarray:
        assert bags.lengths is not None
        in_training = np.repeat(training.mask, bags.lengths)
        lengths = bags.lengths[training.mask]
        hashes = bags.ids[in_training]
        empty = lengths == 0
        self.missing += int(empty.sum())
        if bags.weights is not None:
            self.largest_weight = max(
                self.largest_weight, float(np.abs(bags.weights[in_training]).max(initial=0))
            )
        if training.labels is not None:
            keys = mix(np.repeat(training.keys, lengths) + hashes)
            self.evidence.add(hashes, keys, np.repeat(training.labels, lengths, axis=0))
            self.evidence.add(np.full(empty.sum(), MISSING), training.keys[empty], training.labels[empty])
        return hashes

    def _note_first_text(self, chunk: Chunk) -> None:
        """Note the first text among whole numbers.

        It is a valid id, but may be a mistake or show a wrong guess.
        """
        text = chunk.parse(self.column.name, lambda values: id_text(values, "integer", self.column.null))
        is_text = ~(mask(pc.ascii_is_decimal(text)) | is_empty(text))
        if is_text.any() and (is_text := is_text & ~matches(text, r"-\d+")).any():
            index = int(np.argmax(is_text))
            where = chunk.locate_cell(index, self.column.name)
            value = shown(text[index].as_py())
            note = f"{where}: {value} follows whole numbers; it is kept as one more id"
            self.notes.append((int(chunk.rows[index]), note))

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.counts.merge(other.counts)
        self.id_count += other.id_count
        self.largest_weight = max(self.largest_weight, other.largest_weight)

    def finish(self) -> None:
        super().finish()
        column = self.column
        counts = self.counts
        encoding = self.encoding
        single = column.kind == "categorical"
        occurrences = self.id_count
        if single:
            occurrences = self.rows - self.missing
        column.distinct = min(counts.distinct, occurrences)
        column.mean_length = self.id_count / max(self.rows, 1)
        column.log = self.largest_weight > _LARGE_WEIGHT
        # One id with weights that vary is still a feature.
        constant = not (column.weighted and column.distinct) and self._leave_out_if_constant()
        if not constant and single and self.all_unique:
            self._leave_out("unique in every row")
        if column.kind == "ignored":
            return
        # `unknown_share` is the Good-Turing estimate: a later row is as likely to have an unknown id as a
        # training row is to have one that the other training rows lack.
        if not counts.complete or column.distinct > encoding.max_vocabulary:
            # With twice as many rows as ids, about three ids in five have a row to themselves.
            column.hashed_rows = max(1, min(2 * column.distinct, encoding.max_table_rows))
            column.sample = counts.ids[:_ID_SAMPLE]
            column.unknown_share = counts.share_seen_at_most(1)
        else:
            column.vocabulary = counts.at_least(encoding.min_count)
            if single and self.missing:
                column.vocabulary = np.insert(column.vocabulary, 0, MISSING)
            column.unknown_share = counts.share_seen_at_most(encoding.min_count)

    @property
    def all_unique(self) -> bool:
        """Whether no id occurs twice, in enough rows to conclude that the column only names its rows."""
        filled = self.rows - self.missing
        return not self.counts.repeated and filled >= max(FEWEST_TO_CALL_UNIQUE, self.rows / 2)


class ItemFitter(IdFitter):
    """Fits the column of the item that a row is about, the *candidate*.

    A *history* is a column that lists a user's past items. It shares the candidate's table, so its ids count
    towards the vocabulary. `candidate_in_history` samples, for each history, whether it contains its row's
    candidate. That is checked for a leak of the label.
    """

    def __init__(
        self, column: Column, encoding: Encoding, histories: list[Column], targets: Sequence[Target]
    ) -> None:
        super().__init__(column, encoding, asked=True, targets=targets)
        self._histories = histories
        self.ids_in_histories = 0
        self.candidate_in_history = {history.name: Evidence(targets) for history in histories}

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        super().add(chunk, training)
        candidates = read_ids(chunk, self.column).ids
        for history in self._histories:
            bags = read_ids(chunk, history)
            assert bags.lengths is not None
            rows = np.repeat(np.arange(len(chunk)), bags.lengths)
            hashes = bags.ids[training.mask[rows]]
            self.counts.add(hashes)
            self.ids_in_histories += len(hashes)

            holds_candidate = np.zeros(len(chunk))
            holds_candidate[rows[bags.ids == candidates[rows]]] = 1
            self.candidate_in_history[history.name].add(
                holds_candidate[training.mask], training.keys, training.labels
            )

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.ids_in_histories += other.ids_in_histories
        for name, evidence in self.candidate_in_history.items():
            evidence.merge(other.candidate_in_history[name])

    def finish(self) -> None:
        self.rows += self.ids_in_histories  # These totals cap the estimate of the number of distinct ids.
        self.id_count += self.ids_in_histories
        super().finish()


class WholeNumberFitter(Fitter):
    """Fits whole numbers whose name tells nothing, and decides whether they are ids, amounts or both.

    Ids that are read as amounts lose all their information, and so do rare amounts that are read as ids.
    Reading a column as both loses little, unless the model memorises many rare values. So rare values are ids
    only if the labels follow them.
    """

    def __init__(self, column: Column, encoding: Encoding, asked: bool, targets: Sequence[Target]) -> None:
        super().__init__(column, encoding, asked, targets)
        self.as_ids = IdFitter(column, encoding, asked, targets)
        self.as_amounts = NumberFitter(column, encoding, asked, targets)
        self.has_text = False  # Words for a missing number, such as NA, do not count as text.

    def add(self, chunk: Chunk, training: TrainingRows) -> None:
        self.as_ids.add(chunk, training._replace(labels=None))
        numbers = read_numbers(chunk, self.column)
        self.as_amounts.add_numbers(numbers, chunk.rows, training)
        if not self.has_text and (unread := np.isnan(numbers)).any():
            self.has_text = not is_missing(chunk.parse(self.column.name, to_text).filter(unread)).all()

    def merge(self, other: Self) -> None:
        self.as_ids.merge(other.as_ids)
        self.as_amounts.merge(other.as_amounts)
        self.has_text |= other.has_text

    def finish(self) -> None:
        column = self.column
        ids = self.as_ids
        amounts = self.as_amounts
        self.evidence = amounts.evidence
        act_as_ids = self._act_as_ids()
        if self._only_amounts(act_as_ids):
            column.kind = "numeric"
            column.reason = "amounts, by the values"
            column.amount = False
            column.form = ""
            amounts.finish()
            return
        if act_as_ids is False:
            ids.encoding = replace(self.encoding, min_count=max(self.encoding.min_count, _FREQUENT))
        ids.finish()
        self.notes = ids.notes
        column.infinite = amounts.infinite
        # With two values, the amount says nothing that the id does not.
        column.amount = column.kind != "ignored" and column.distinct > 2
        if column.amount:
            column.reason = "whole numbers: ids or amounts"
            # Buckets pool the rows of neighbouring values, which frequent values have no need of.
            frequent = ids.id_count >= _FREQUENT * column.distinct or column.distinct <= _FEW_VALUES
            if frequent:
                amounts.set_scale(buckets=0)
            else:
                amounts.set_scale(self.encoding.buckets)

    def _act_as_ids(self) -> bool | None:
        """Return whether the values behave like ids, or None if the data cannot tell."""
        counts = self.as_ids.counts
        if self.has_text or counts.distinct <= _FEW_VALUES:
            return True
        if self._mostly_one_value():
            return bool(self.evidence.follows_exact_values(strongly=True))
        # Ids may matter only in pairs, which no test of one column shows. Learning pairs takes many rows.
        if np.median(counts.counts) >= _ROWS_TO_LEARN_PAIRS:
            return True
        return self.evidence.follows_exact_values()

    def _mostly_one_value(self) -> bool:
        """Return whether one value, such as 0 or -1 for "none", has most rows, and most others are rare."""
        counts = self.as_ids.counts.counts
        if len(counts) < 2:
            return False
        return bool(counts.max() > counts.sum() / 2 and np.median(counts) < _ROWS_TO_LEARN_PAIRS)

    def _only_amounts(self, act_as_ids: bool | None) -> bool:
        """Return whether to read the column as amounts alone, given the answer of `_act_as_ids`."""
        ids = self.as_ids
        if act_as_ids or (ids.all_unique and self._are_serial_numbers()):
            return False
        if self._mostly_one_value():
            others = np.sort(ids.counts.counts)[:-1]
            return bool(others[others < _FREQUENT].sum() > _NEARLY_ALL * others.sum())
        if act_as_ids is None:  # The labels cannot tell, so values that seldom recur are taken for amounts.
            return ids.counts.distinct > 0.6 * (ids.rows - ids.missing)
        return ids.counts.share_seen_at_most(_FREQUENT - 1) > _NEARLY_ALL

    def _are_serial_numbers(self) -> bool:
        """Return whether the values are serial numbers, which fill most of their range or only rise."""
        values = self.as_amounts.sample.values()
        return bool(np.ptp(values) < 2 * self.as_ids.id_count) or not self.as_amounts.ever_falls
