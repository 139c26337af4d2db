"""The columns that give each row its time, and the label that separates series."""

__lazy_modules__ = ["pandas"]

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.io.tabular.cells import (
    CellError,
    Column,
    find_missing,
    is_text,
    match_cells,
    nullify_missing,
)
from thinrank.io.tabular.column_roles import CALENDAR_FIELDS, ROW_TIME, normalize_name
from thinrank.io.tabular.datetimes import (
    DATE_PATTERN,
    SECONDS_PER_DAY,
    ParsedDates,
    convert_temporal,
    decode_numeric_dates,
    is_date_text,
    parse_dates,
    parse_times_of_day,
    to_seconds,
)
from thinrank.io.tabular.identifiers import deduplicate_ids
from thinrank.io.tabular.table_source import TableSource

_MAX_UNTIMED_FRACTION = 0.1
_MIN_SERIES_LENGTH = 8


class RowTimes(NamedTuple):
    """The time of each row, with NaN where it has none."""

    times: FloatArray
    column_indices: list[int]
    is_seconds: bool = True
    """False for a count in unknown units."""
    has_dates: bool = True
    """False for times of day alone, whose days are inferred."""
    guess: str | None = None
    series: IndexArray | None = None
    """A code for each row's series, if several share their times."""


def parse_date_column(column: Column, dayfirst: bool | None, *, exact: bool) -> ParsedDates | None:
    """Parse a column if it holds dates. A cell that is not written as one has no time."""
    types = pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration
    if any(is_type(column.type) for is_type in types):
        return ParsedDates(convert_temporal(column))
    if not (is_text(column) and is_date_text(column)):
        return None
    column = nullify_missing(column)
    return parse_dates(
        pc.if_else(match_cells(column, DATE_PATTERN), column, None), dayfirst, exact=exact
    )


def _covers_rows(is_untimed: BoolArray, has_values: BoolArray) -> bool:
    untimed_count = np.count_nonzero(is_untimed & has_values)
    return bool(untimed_count <= max(_MAX_UNTIMED_FRACTION * has_values.sum(), 1.0))


def _select_date_column(
    table: TableSource, columns: Mapping[int, Column], has_values: BoolArray
) -> RowTimes | None:
    """Select a column that dates nearly every row, preferring a sorted one and then by name."""
    candidates: list[tuple[bool, RowTimes]] = []
    failures: list[tuple[CellError, int]] = []
    for index in sorted(columns, key=lambda index: not ROW_TIME.matches_label(table.labels[index])):
        try:
            dates = parse_date_column(columns[index], table.options.dayfirst, exact=False)
        except CellError as error:
            if _covers_rows(find_missing(columns[index]), has_values):
                failures.append((error, index))
            continue
        if dates and _covers_rows(is_untimed := np.isnan(dates.seconds), has_values):
            steps = np.diff(dates.seconds[~is_untimed])
            is_sorted = steps.any() and max(np.mean(steps >= 0), np.mean(steps <= 0)) > 0.95
            candidates.append((not is_sorted, RowTimes(dates.seconds, [index], guess=dates.guess)))
    if failures and (not candidates or ROW_TIME.matches_label(table.labels[failures[0][1]])):
        raise table.format_error(*failures[0])
    return min(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _select_time_of_day_column(
    columns: Mapping[int, Column], has_values: BoolArray
) -> RowTimes | None:
    for index, column in columns.items():
        texts = column.cast(pa.string()) if pa.types.is_time(column.type) else column
        seconds = parse_times_of_day(texts) if is_text(texts) else None
        if seconds is not None and _covers_rows(np.isnan(seconds), has_values):
            return RowTimes(seconds, [index], has_dates=False)
    return None


def _find_text_times(
    table: TableSource, columns: Mapping[int, Column], has_values: BoolArray
) -> RowTimes | None:
    dates = _select_date_column(table, columns, has_values)
    hours = _select_time_of_day_column(columns, has_values)
    if dates and hours and not np.nansum(dates.times % SECONDS_PER_DAY):
        indices = dates.column_indices + hours.column_indices
        return dates._replace(times=dates.times + hours.times, column_indices=indices)
    if dates or not hours:
        return dates
    is_known = ~np.isnan(hours.times)
    passes_midnight = np.diff(hours.times[is_known], prepend=0) < -SECONDS_PER_DAY / 2
    if np.mean(passes_midnight) < 0.1:  # Otherwise the rows are unsorted.
        hours.times[is_known] += SECONDS_PER_DAY * np.cumsum(passes_midnight)
    return hours


def _find_numeric_times(
    table: TableSource, columns: Mapping[int, FloatArray], has_values: BoolArray
) -> RowTimes | None:
    # A column that has a missing value in a row of measurements is itself a measurement.
    indices = {
        normalize_name(table.labels[index]): index
        for index, values in columns.items()
        if not np.isnan(values[has_values]).any()
    }
    if all(field in indices for field in CALENDAR_FIELDS[:3]):
        used = {field: indices[field] for field in CALENDAR_FIELDS if field in indices}
        fields = pd.DataFrame({field: columns[index] for field, index in used.items()})
        seconds = to_seconds(pd.DatetimeIndex(pd.to_datetime(fields, errors="coerce")))
        if not np.isnan(seconds).all():
            return RowTimes(seconds, [*used.values()])
    for name, index in indices.items():
        values = columns[index]
        # T is as often a temperature, so a column with a short name must also be sorted.
        if ROW_TIME.matches_label(name) and (len(name) > 2 or not (np.diff(values) < 0).any()):
            dates = decode_numeric_dates(values, allow_serial="date" in name or "stamp" in name)
            return RowTimes(values if dates is None else dates, [index], dates is not None)
    return None


def _find_series(times: FloatArray, labels: list[Column | FloatArray]) -> IndexArray | None:
    """Return the codes of the first label, such as a station, that separates repeated times."""
    time_codes, distinct = pd.factorize(times)
    known_count = np.count_nonzero(time_codes >= 0)
    if len(distinct) > 0.75 * known_count:
        return None
    for label in labels:
        if isinstance(label, pa.Array) and is_text(label):
            texts = pc.utf8_trim_whitespace(label.cast(pa.string())).fill_null("")
            label = deduplicate_ids(texts, infer_integers=False)[1]
        codes = pd.factorize(label if isinstance(label, np.ndarray) else label.to_pandas())[0]
        if _MIN_SERIES_LENGTH * codes.max() < len(times):
            pair_count = len(np.unique((codes * len(distinct) + time_codes)[time_codes >= 0]))
            if pair_count > 0.95 * known_count:
                return np.asarray(codes)
    return None


def find_row_times(
    table: TableSource, numeric: Mapping[int, FloatArray], others: Mapping[int, Column]
) -> RowTimes | None:
    """Find the rows' times among a table's `numeric` columns and its `others`, by their index."""
    if not numeric:
        return None
    has_values = ~np.logical_and.reduce([np.isnan(values) for values in numeric.values()])
    row_times = _find_text_times(table, others, has_values)
    row_times = row_times or _find_numeric_times(table, numeric, has_values)
    if row_times is None or np.isnan(row_times.times).all():
        return None
    labels = [column for column in others.values() if not pa.types.is_nested(column.type)]
    labels += [values for values in numeric.values() if not np.any(values % 1)]
    return row_times._replace(series=_find_series(row_times.times, labels))
