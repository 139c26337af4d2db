"""A table as a matrix of measurements, the times of its rows, and its other columns."""

import dataclasses
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.errors import InputError, format_list
from thinrank.core.memory import check_memory_fits
from thinrank.io.data_checks import describe_absent_steps, describe_far_times
from thinrank.io.tabular.cells import (
    Column,
    combine_chunks,
    decode_dictionary,
    find_missing,
    is_text,
)
from thinrank.io.tabular.column_roles import find_column
from thinrank.io.tabular.column_types import NumericColumn, is_identifier, parse_numeric_columns
from thinrank.io.tabular.numbers import NumberFormat
from thinrank.io.tabular.row_types import classify_rows, match_total_labels
from thinrank.io.tabular.table_source import Fills, TableSource
from thinrank.io.tabular.time_columns import RowTimes, find_row_times

_DERIVED_NOTES = {
    "formula": "Formulas are neither used, filled nor recalculated, in {}.",
    "merged": "The hidden cells of merged ranges are neither used nor filled, in {}.",
}


@dataclasses.dataclass(frozen=True)
class NumericTable:
    """What `complete` and `read_table` read from a `TableSource`.

    Attributes
    ----------
    source : TableSource
    columns : list of Arrow arrays
        All columns and rows, as the source stores them.
    column_indices : ndarray of shape (column_count,)
        The columns that hold measurements.
    formats : list of NumberFormat
    values : ndarray of shape (row_count, column_count)
        The measurements in the data rows, with NaN for missing and derived cells.
    row_indices, total_row_indices : ndarray
        The rows that hold data, and those that hold totals.
    fixed_cells : dict
        By column of `values`: a mask of the source's derived cells and totals, and their values.
    row_times : RowTimes or None
        For the data rows.
    unmeasured : dict
        The values of other numeric columns by their index: times, and NaN for formulas.
    parse_notes : list of str
        A sentence for each guess and omission in parsing.
    """

    source: TableSource
    columns: list[Column]
    column_indices: IndexArray
    formats: list[NumberFormat]
    values: FloatArray
    row_indices: IndexArray
    total_row_indices: IndexArray
    fixed_cells: dict[int, tuple[BoolArray, FloatArray]]
    row_times: RowTimes | None
    unmeasured: dict[int, FloatArray]
    parse_notes: list[str]

    @classmethod
    def from_source(cls, source: TableSource, *, find_times: bool = True) -> Self:
        """Classify the columns, and the rows of a spreadsheet."""
        labels = source.labels
        columns = source.read_columns(range(len(labels)))
        row_count = len(columns[0])
        check_memory_fits((row_count, len(labels), 2), float, source.name, "split it")
        parsed, others, is_total = _parse_columns(source, columns)
        numeric = {
            index: np.where(is_total, np.nan, each.values) if is_total.any() else each.values
            for index, each in parsed.items()
        }
        row_times = find_row_times(source, numeric, others) if find_times else None
        excluded = {*source.index_columns, *(row_times.column_indices if row_times else ())}
        measured = {
            index: each
            for index, each in parsed.items()
            if index not in excluded
            and not is_identifier(labels[index], columns[index], each.values)
        }
        values, derived, notes = _stack_measurements(source, measured, row_count)
        is_data = np.ones(row_count, bool)
        if source.has_annotations:
            # The dates come first, since they label the rows best.
            order = [
                *(
                    row_times.column_indices[:1]
                    if row_times and row_times.column_indices[0] in others
                    else ()
                ),
                *range(len(labels)),
            ]
            passed = [
                columns[i] for i in dict.fromkeys(order) if i not in measured and i not in derived
            ]
            is_timed = ~np.isnan(row_times.times) if row_times else None
            is_data, is_total = classify_rows(values, passed, is_timed, is_total)
        rows, totals = np.flatnonzero(is_data), np.flatnonzero(is_total)
        fixed_cells = {
            position: (is_fixed, each.values[is_fixed])
            for position, (index, each) in enumerate(measured.items())
            if (is_fixed := derived.get(index, False) | is_total).any()
        }
        if len(totals):
            location, label = source.locate_cell(int(totals[0]), 0)
            notes.append(
                f"Rows of totals or statistics are neither used nor filled: {len(totals):,}, from "
                f"{location} ({str(label or '')[:40]!r})."
            )
        if row_times:
            series = None if row_times.series is None else row_times.series[rows]
            row_times = row_times._replace(times=row_times.times[rows], series=series)
            notes += filter(None, [row_times.guess])
        pa.default_memory_pool().release_unused()
        return cls(
            source,
            columns,
            np.array([*measured], np.intp),
            [each.format for each in measured.values()],
            values if len(rows) == row_count else values[rows],
            rows,
            totals,
            fixed_cells,
            row_times,
            {index: np.full(row_count, np.nan) for index in derived.keys() - measured}
            | {index: values for index, values in numeric.items() if index in excluded},
            source.get_notes() + notes,
        )

    @property
    def names(self) -> list[str]:
        """The name of each column of `values`."""
        return [*map(self.source.get_column_name, self.column_indices.tolist())]

    def list_notes(self) -> list[str]:
        """Return `parse_notes`, and notes on the times and on the columns that are not filled."""
        source, row_times, notes = self.source, self.row_times, [*self.parse_notes]
        if row_times:
            names = [*map(source.get_column_name, row_times.column_indices)]
            notes.append(f"The times come from {format_list(names)}.")
            if untimed_count := np.count_nonzero(np.isnan(row_times.times)):
                notes.append(f"Rows with no time lie between their neighbours: {untimed_count:,}.")
            notes += describe_far_times(row_times.times, is_seconds=row_times.is_seconds)
            notes += describe_absent_steps(
                row_times.times, row_times.series, is_seconds=row_times.is_seconds
            )
        excluded = {*self.column_indices.tolist(), *source.index_columns}
        missing_fractions = {
            name: find_missing(column)[self.row_indices].mean()
            for index, column in enumerate(self.columns)
            if index not in excluded and (name := source.get_column_name(index))
            if not source.find_derived_cells(index)
        }
        if names := [name for name, fraction in missing_fractions.items() if 0 < fraction < 1]:
            notes.append(
                f"Missing values remain in the text, ids or dates of {format_list(names)}."
            )
        if names := [name for name, fraction in missing_fractions.items() if fraction == 1]:
            notes.append(f"These columns are empty, and stay so: {format_list(names)}.")
        return notes

    def get_missing_mask(self) -> BoolArray:
        """Return where `values` are missing and may be filled."""
        mask = np.isnan(self.values)
        for position, (is_fixed, _) in self.fixed_cells.items():
            mask[:, position] &= ~is_fixed[self.row_indices]
        return mask

    def create_fills(self, filled: FloatArray) -> Fills:
        """Return the changes that put `filled`, shaped like `values`, into the source's rows."""
        shape = len(self.columns[0]), filled.shape[1]
        values, fill_mask = filled, self.get_missing_mask() & ~np.isnan(filled)
        if self.fixed_cells or shape != filled.shape:
            values, data_mask, fill_mask = np.full(shape, np.nan), fill_mask, np.zeros(shape, bool)
            values[self.row_indices], fill_mask[self.row_indices] = filled, data_mask
            for position, (is_fixed, fixed_values) in self.fixed_cells.items():
                values[is_fixed, position] = fixed_values
        return Fills(self.column_indices, self.formats, values, fill_mask)


def _parse_columns(
    source: TableSource, columns: list[Column]
) -> tuple[dict[int, NumericColumn], dict[int, Column], BoolArray]:
    """Return the numeric columns, the others, and where a first numeric column says "Total"."""
    skipped = {find_column(choice, source.labels, "text") for choice in source.options.text}
    candidates = {
        index: column
        for index, column in enumerate(columns)
        if index not in skipped and not (index in source.index_columns and is_text(column))
    }
    is_total = np.zeros(len(columns[0]), bool)
    if source.has_annotations and 0 in candidates:
        is_total = match_total_labels(columns[0])
        candidates[0] = pc.if_else(is_total, None, columns[0]) if is_total.any() else columns[0]
    parsed = parse_numeric_columns(source, candidates, source.create_number_parser(columns))
    others = {
        index: combine_chunks(decode_dictionary(column))
        for index, column in enumerate(columns)
        if index not in parsed and index not in skipped
    }
    return parsed, others, is_total & (0 in parsed)


def _stack_measurements(
    source: TableSource, measured: dict[int, NumericColumn], row_count: int
) -> tuple[FloatArray, dict[int, BoolArray], list[str]]:
    """Return the matrix without derived cells, their masks by column, and notes on them.

    A column whose values are all derived is removed from `measured`.
    """
    derived: dict[int, BoolArray] = {}
    names: dict[str, list[str]] = {}
    for index in range(len(source.labels)):
        masks = source.find_derived_cells(index)
        if masks and (index in measured or find_missing(source.read_columns([index])[0]).all()):
            derived[index] = np.logical_or.reduce([*masks.values()])
            for kind in masks:
                names.setdefault(kind, []).append(source.get_column_name(index))
            if index in measured and np.isnan(measured[index].values[~derived[index]]).all():
                del measured[index]
    if "formula" in names and not measured:
        raise InputError(
            f"All numbers in {source.name} are formulas; paste their values over them in a copy."
        )
    values = np.empty((row_count, len(measured)), order="F")
    for position, (index, column) in enumerate(measured.items()):
        values[:, position] = column.values
        if index in derived:
            values[derived[index], position] = np.nan
    notes = [_DERIVED_NOTES[kind].format(format_list(names[kind])) for kind in names]
    return np.ascontiguousarray(values), derived, notes
