"""Rows that are not data: totals and other statistics, footnotes and blank rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.io.tabular.cells import Column, find_missing, match_cells

_TOTAL_WORD = r"((grand |sub-?)?totals?|sum|average|mean)"
_STATISTIC = r"(?i)^\W*(min(imum)?|max(imum)?|median|avg|count|sd|st(an)?d(ard)?\W*(dev\w*)?)\W*$"
_FOOTNOTE = r"(?i)^\s*([*#©]|\pL[\pL ]*:|source|note|end of)|(\pL+ ){4}"
_MAX_TOTAL_FRACTION = 0.2  # A more frequent label is a category.
_SUM_TOLERANCE, _MEAN_TOLERANCE = 1e-3, 2e-2  # Relative. Means are rounded to few digits.
# Heuristic. The columns that must agree where a row's position does not suggest a total.
_MIN_STRICT_SUMS, _MIN_STRICT_MEANS = 2, 3
_MEAN_SPREAD_TOLERANCE = 0.05  # Of a column's range, since near-constant data is near its mean.


def match_total_labels(column: Column) -> BoolArray:
    """Return where a cell says only "Total", "Sum", "Mean" or the like."""
    return match_cells(column, rf"(?i)^\W*{_TOTAL_WORD}\W*$")


def match_total_mentions(column: Column) -> BoolArray:
    """Return where a cell has such a word among others: "Total North", but also "Total fat"."""
    return match_cells(column, rf"(?i)\b{_TOTAL_WORD}\b")


def _is_aggregate(
    row: FloatArray, block: FloatArray, *, allow_means: bool, has_gaps: bool, is_strict: bool
) -> bool:
    """Return whether `row` has the sums or the means of `block`.

    Only a sum of several terms, or a mean of unequal ones, is evidence. `is_strict` requires it in
    several columns. Without `has_gaps`, a value in only one of `row` and `block` counts against it.
    """
    is_compared = ~np.isnan(row) & ~np.isnan(block).all(axis=0)
    term_counts = np.count_nonzero(np.nan_to_num(block), axis=0)
    is_unmatched = ~is_compared & ((term_counts > 0) | (np.nan_to_num(row) != 0))
    row, block = row[is_compared], block[:, is_compared]
    if not len(row) or (not has_gaps and 2 * np.count_nonzero(is_unmatched) > len(row)):
        return False
    has_terms = term_counts[is_compared] > 1
    if has_terms.sum() >= (_MIN_STRICT_SUMS if is_strict else 1) and np.allclose(
        row, np.nansum(block, axis=0), _SUM_TOLERANCE, 0
    ):
        return True
    means, spreads = np.nanmean(block, axis=0), np.nanmax(block, axis=0) - np.nanmin(block, axis=0)
    is_evidence = has_terms & (spreads > 0)
    if is_strict:
        is_evidence &= np.abs(row - means) <= _MEAN_SPREAD_TOLERANCE * spreads
    required_count = max(_MIN_STRICT_MEANS, has_terms.sum() // 2) if is_strict else 1
    has_evidence = allow_means and is_evidence.sum() >= required_count
    return bool(has_evidence and np.allclose(row, means, _MEAN_TOLERANCE, 0))


def find_totals(
    values: FloatArray,
    is_named: BoolArray,
    is_candidate: BoolArray,
    *,
    allow_means: bool = True,
    has_gaps: bool = False,
) -> BoolArray:
    """Return the rows of totals. This is the one rule for tables, lists and matrices of ratings.

    Parameters
    ----------
    values : ndarray of shape (row_count, column_count)
    is_named : ndarray of bool
        The rows that are totals by their label alone, as from `match_total_labels`.
    is_candidate : ndarray of bool
        The rows whose label only mentions a total. Each is one if its values aggregate the rows
        since the previous candidate, or all the others. Several columns must agree for all the
        others, unless the row is the first or the last and such labels are rare.
    allow_means : bool
        Whether means count as aggregates. A single rating equals the mean too often.
    has_gaps : bool
        Whether NaN is a lost value, which a total in the first or last row may include.
    """
    is_total, has_values = is_named.copy(), ~np.isnan(values).all(axis=1)
    indices = np.flatnonzero(is_candidate & has_values | is_named).tolist()
    if not indices:
        return is_total
    is_frequent = len(indices) > _MAX_TOTAL_FRACTION * len(values) + 1
    ends = has_values.argmax(), len(values) - 1 - has_values[::-1].argmax()
    for previous, index in itertools.pairwise([-1, *indices]):
        if is_total[index]:
            continue
        # Each block is paired with whether it needs strict evidence.
        row, blocks = values[index], [] if is_frequent else [(values[previous + 1 : index], False)]
        # Few rows are compared with all others, so that the time is linear in the row count.
        if index in (*ends, *indices[-2:]):
            rest, is_expected = np.delete(values, indices, 0), index in ends and not is_frequent
            others = np.delete(values, [*np.flatnonzero(is_total), index], axis=0)
            blocks += [(rest, not is_expected), (others, True)]
            if has_gaps and is_expected and len(rest) > 2 and np.isnan(rest).any():
                is_total[index] = (row > 0).any() and not (row < np.nansum(rest, axis=0)).any()
        is_total[index] |= any(
            _is_aggregate(row, block, allow_means=allow_means, has_gaps=has_gaps, is_strict=strict)
            for block, strict in blocks
        )
    return is_total


def _find_final_run(mask: BoolArray) -> BoolArray:
    return np.logical_and.accumulate(mask[::-1])[::-1]


def classify_rows(
    values: FloatArray,
    labels: Sequence[Column],
    is_timed: BoolArray | None,
    has_word_for_number: BoolArray,
) -> tuple[BoolArray, BoolArray]:
    """Return masks of the data rows, which include outages, and of the rows of statistics.

    Parameters
    ----------
    values : ndarray of shape (row_count, column_count)
        The measurements.
    labels : sequence of Arrow arrays
        The other columns.
    is_timed : ndarray of bool or None
        Where a row has a time, if any has.
    has_word_for_number : ndarray of bool
        Rows that have the label of a total in a column of numbers.
    """
    is_empty, is_total = np.isnan(values).all(axis=1), has_word_for_number.copy()
    is_after_values = _find_final_run(is_empty)
    is_untimed = np.ones_like(is_empty) if is_timed is None else ~is_timed
    present = [(column, mask) for column in labels if (mask := ~find_missing(column)).any()]
    if not present:  # Without labels, an empty row between others is an outage.
        is_data = np.logical_or.accumulate(~is_empty) & ~is_after_values
    else:
        label, label_counts = present[0][0], np.sum([mask for _, mask in present], axis=0)
        is_note = match_cells(label, _FOOTNOTE) & (is_after_values | (is_timed is not None))
        is_data = ~(is_empty & is_untimed & ((label_counts == 0) | is_note))
        is_annotation = is_untimed & (label_counts == 1)
        is_named = is_annotation & match_total_labels(label)
        if is_named.sum() <= max(_MAX_TOTAL_FRACTION * len(values), 1):
            is_total |= is_named
        # At either end of a dated table, a word for the date labels a header or a statistic.
        is_word = is_annotation & match_cells(label, r"^\D*\pL\D*$") & (is_timed is not None)
        is_statistic = is_annotation & match_cells(label, _STATISTIC)
        # A single Max may be a person, and SD a state.
        is_statistic = is_word | is_statistic & (np.count_nonzero(is_statistic | is_total) > 1)
        is_total |= is_statistic & _find_final_run(is_statistic | is_total | ~is_data) & ~is_empty
        is_data &= ~(is_word & is_empty & np.logical_and.accumulate(is_untimed))
        is_total = find_totals(
            values, is_total, is_untimed & match_total_mentions(label), has_gaps=True
        )
    last = np.count_nonzero(~is_after_values) - 1
    if last > 3 and is_untimed[last] and not is_total.any():  # Its label may be blank or foreign.
        is_total[last] = _is_aggregate(
            values[last], values[:last], allow_means=False, has_gaps=True, is_strict=True
        )
    return is_data & ~is_total, is_total
