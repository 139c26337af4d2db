"""Notes for a summary, on values and times that were read but are probably not as intended."""

import datetime
from collections.abc import Sequence

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.core.errors import format_list

_MIN_VALUE_COUNT = 10
_SAMPLE_SIZE = 20_000
_MAX_REPORTED = 4
_SECONDS_PER_DAY, _SECONDS_PER_WEEK = 86_400, 604_800
# Loggers' overrange codes, the limits of 16-bit and 32-bit integers, and netCDF's fill value.
_ERROR_CODES = 6999, 7999, 8888, 32767, 32768, 65535, 2147483647, 2147483648, 1e20, 9.96921e36
_SENTINEL_DISTANCE = 3  # In standard deviations, from the nearest other value.
_FAR_TIME_DISTANCE = 3  # In interquartile ranges, from the quartiles.


def is_all_nines(value: float) -> bool:
    """Return whether `value` is written as 99, -999.9 or the like."""
    return abs(value) >= 99 and any(
        set(f"{abs(value):.{digits}g}") <= {"9", "."} for digits in (7, 12)
    )


def _is_error_code(value: float) -> bool:
    """Return whether `value` is a conventional marker of a missing value, such as -999.9."""
    return is_all_nines(value) or any(
        abs(abs(value) - code) <= 1e-6 * code for code in _ERROR_CODES
    )


def find_sentinels(column: FloatArray) -> list[float]:
    """Return the extreme values that look like codes, and lie far from the rest of `column`."""
    sample = column[:: len(column) // _SAMPLE_SIZE + 1]
    sample = np.append(sample[~np.isnan(sample)], [np.nanmin(column), np.nanmax(column)])
    distinct, counts = np.unique(sample, return_counts=True)
    if len(sample) < _MIN_VALUE_COUNT + 2 or len(distinct) < 3:
        return []
    candidates = [
        float(distinct[index])
        for index in sorted({0, 1, len(distinct) - 2, len(distinct) - 1})
        if _is_error_code(value := float(distinct[index]))
        or (
            counts[index] > 3
            and len(distinct) > 6
            and (value == -1 or (value and value % 100 == 0))
        )
    ]
    rest = sample[~np.isin(sample, candidates)].astype(float)
    if not (candidates and len(rest) > len(sample) / 10):
        return []
    limit = _SENTINEL_DISTANCE * rest.std()
    return [value for value in candidates if np.abs(rest - value).min() > limit > 0]


def format_sentinel_note(value: float, location: str, *, has_option: bool) -> str:
    """Return the note for a sentinel. `has_option` says whether the call takes `missing`."""
    hint = f"pass missing={value:.15g}" if has_option else "replace it with NaN"
    return (
        f"The value {value:.15g} is far from all others, in {location}; if it marks a missing "
        f"value, {hint}."
    )


def describe_sentinels(
    values: FloatArray, names: Sequence[str] | None, *, has_option: bool
) -> list[str]:
    """Return a note for each probable sentinel in the columns of `values`."""
    if values.dtype.kind != "f" or not values.size:
        return []
    extremes = np.abs([np.fmin.reduce(values), np.fmax.reduce(values)])
    # Every candidate is -1 or at least 99 in magnitude, which spares most columns the search.
    is_searched = ((extremes >= 99) | (extremes == 1)).any(axis=0)
    columns: dict[float, list[int]] = {}
    with np.errstate(all="ignore"):
        for index in np.flatnonzero(is_searched).tolist():
            for value in find_sentinels(values[:, index]):
                columns.setdefault(value, []).append(index)
    notes = []
    for value, indices in [*columns.items()][:_MAX_REPORTED]:
        location = f"{np.count_nonzero(values[:, indices] == value):,} of the cells"
        location += f" of {format_list([names[index] for index in indices], 3)}" if names else ""
        typed_value = float(str(values.dtype.type(value)))  # -99.9, also from float32.
        notes.append(format_sentinel_note(typed_value, location, has_option=has_option))
    return notes


def _format_time(time: float, *, is_seconds: bool) -> str:
    if not (is_seconds and -6e10 < time < 2.5e11):  # The years 1 to 9999, roughly.
        return f"{time:.15g}"
    timestamp = datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=round(time))
    return str(timestamp).removesuffix(" 00:00:00")


def _find_far_times(times: FloatArray) -> FloatArray:
    """Return a mask of the few `times`, if any, that lie far from all others."""
    low, high = np.quantile(times, [0.25, 0.75]) if len(times) >= _MIN_VALUE_COUNT else (0, 0)
    margin = _FAR_TIME_DISTANCE * (high - low)
    is_near = (times >= low - margin) & (times <= high + margin)
    is_far = np.zeros(len(times), bool)
    if not margin or np.count_nonzero(~is_near) > max(0.02 * len(times), 2):
        return is_far
    # A thin tail that continues from the others is not far.
    first, last = times[is_near].min(), times[is_near].max()
    for distances in first - times, times - last:
        steps = np.sort(np.append(0, distances[distances > 0]))
        if (is_gap := np.diff(steps) > high - low).any():
            is_far |= distances > steps[is_gap.argmax()]
    return is_far


def describe_far_times(times: FloatArray, *, is_seconds: bool) -> list[str]:
    """Return a note if a few of `times` lie far from all others."""
    times = times[~np.isnan(times)]
    if not (is_far := _find_far_times(times)).any():
        return []
    example, first, last = (
        _format_time(float(time), is_seconds=is_seconds)
        for time in (times[is_far][0], times[~is_far].min(), times[~is_far].max())
    )
    return [
        f"The time {example} is far from the others, which run from {first} to {last}; check it."
    ]


def describe_absent_steps(
    times: FloatArray, series: IndexArray | None, *, is_seconds: bool
) -> list[str]:
    """Return a note if the rows of evenly spaced `series` skip some time steps."""
    is_used = ~np.isnan(times)
    is_used[is_used] = ~_find_far_times(times[is_used])
    times, series = times[is_used], np.zeros(is_used.sum()) if series is None else series[is_used]
    if (
        is_seconds
        and len(times)
        and np.ptp(times) > _SECONDS_PER_WEEK
        and not np.ptp(times % _SECONDS_PER_DAY)
    ):
        days = (times // _SECONDS_PER_DAY).astype("datetime64[D]")
        if np.is_busday(days).all():  # Weekends are not absent from business days.
            times = np.busday_count(days.min(), days).astype(float)
    order = np.lexsort((times, series))
    steps = np.diff(times[order])[np.diff(series[order]) == 0]
    if len(steps := steps[steps > 0]) < 2:
        return []
    multiples = steps / np.quantile(steps, 0.25, method="lower")
    is_even = np.abs(multiples - 1) < 0.12  # Months differ by 11%.
    if is_even.mean() < 0.5:
        return []
    absent_counts = np.round(steps / steps[is_even].mean()).clip(1) - 1
    if not absent_counts.any():
        return []
    return [f"Time steps that have no row, and are not added: {absent_counts.sum():,.0f}."]
