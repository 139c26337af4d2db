"""Linear and natural cubic spline interpolation of each column in time.

These are the posterior means of a noiseless random walk and of an integrated random walk (Wahba,
1978), so they are limiting cases of the autoregression, at the true times of the rows.

All columns are interpolated at once, with their knots concatenated.
"""

__lazy_modules__ = ["scipy.linalg"]

import dataclasses

import numpy as np
import scipy.linalg

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray

_MIN_KNOTS = 5  # Of a cubic spline, and of a variance estimate.
_VARIANCE_WINDOW = np.arange(-4, 5)[:, None]  # The offsets of the knots in a local variance.


def _solve_curvatures(
    intervals: FloatArray, slopes: FloatArray, is_interior: BoolArray
) -> FloatArray:
    """Return the spline's second derivatives at the knots, which are zero unless `is_interior`."""
    bands, rhs = np.zeros((2, len(is_interior))), np.zeros(len(is_interior))
    bands[0, 1:-1] = 2 * (intervals[:-1] + intervals[1:])
    bands[0, ~is_interior] = 1
    bands[1, :-1] = intervals * (is_interior[:-1] & is_interior[1:])
    rhs[1:-1] = 6 * np.diff(slopes) * is_interior[1:-1]
    return np.asarray(scipy.linalg.solveh_banded(bands, rhs, lower=True, check_finite=False))


def _compute_median_intervals(
    intervals: FloatArray, knot_columns: IndexArray, starts: IndexArray, counts: IndexArray
) -> FloatArray:
    """Return the lower median of each column's `intervals` between knots."""
    upper_bound = 2 * intervals.max()
    is_last = knot_columns[:-1] != knot_columns[1:]
    keys = np.sort(np.where(is_last, 0.75, intervals / upper_bound) + knot_columns[:-1])
    return np.asarray(keys.take(starts + (counts - 2) // 2, mode="clip") % 1 * upper_bound)


@dataclasses.dataclass(frozen=True)
class SplineInterpolator:
    """An interpolating spline, linear or cubic. It has no parameters to fit."""

    is_cubic: bool
    iterations: int = 0

    def predict(self, scores: FloatArray, times: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each missing entry's mean and approximate variance. `times` must increase.

        `scores` has the shape (..., rows, columns).
        """
        series = scores.mT.reshape(-1, len(times))
        means, variances = np.zeros(series.shape), np.ones(series.shape)
        observed_mask = ~np.isnan(series)
        counts = observed_mask.sum(axis=1)
        query_mask = ~observed_mask & (counts[:, None] > 0)
        if counts.sum() == 1:
            means[query_mask] = series[observed_mask]
        elif query_mask.any():
            means[query_mask], variances[query_mask] = self._interpolate_knots(
                series[observed_mask], observed_mask, query_mask, times
            )
        return means.reshape(scores.mT.shape).mT, variances.reshape(scores.mT.shape).mT

    def _interpolate_knots(
        self, values: FloatArray, knot_mask: BoolArray, query_mask: BoolArray, times: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the means and variances at `query_mask`. The masks have time on axis 1."""
        (knot_columns, knot_rows), (columns, rows) = np.nonzero(knot_mask), np.nonzero(query_mask)
        knots, queries, counts = times[knot_rows], times[rows], knot_mask.sum(axis=1)
        starts, is_joined = counts.cumsum() - counts, knot_columns[:-1] == knot_columns[1:]
        intervals = np.where(is_joined, knots[1:] - knots[:-1], 1)
        slopes = (values[1:] - values[:-1]) / intervals
        first, last = starts[columns], (starts + counts - 1)[columns]
        previous = knot_mask.cumsum()[query_mask.ravel()] - 1
        left = np.maximum(np.minimum(previous, last - 1), first)
        right = np.minimum(left + 1, last)
        clipped = np.minimum(np.maximum(queries, knots[first]), knots[last])
        width = np.where(right > left, knots[right] - knots[left], 1)
        offset, slope = clipped - knots[left], (values[right] - values[left]) / width
        means, has_enough_knots = values[left] + offset * slope, counts >= _MIN_KNOTS
        if not has_enough_knots.any():
            return means, np.ones(len(means))
        if self.is_cubic:  # Extrapolation is linear.
            is_interior = has_enough_knots[knot_columns]
            is_interior[1:-1] &= is_joined[:-1] & is_joined[1:]
            is_interior[[0, -1]] = False
            curvatures = _solve_curvatures(intervals, slopes, is_interior)
            quadratic = curvatures[left] / 2
            cubic = (curvatures[right] - curvatures[left]) / (6 * width)
            linear = -width * (quadratic + width * cubic)
            means += offset * (linear + offset * (quadratic + offset * cubic))
            tangent = slope + linear + offset * (2 * quadratic + 3 * offset * cubic)
            means += tangent * (queries - clipped) * has_enough_knots[columns]

        # A central difference of this order, over its middle coefficient, is a leave-one-out error.
        order, middle_coefficient = (4, 6) if self.is_cubic else (2, 2)
        squares = np.diff(values, order) ** 2 / middle_coefficient**2
        squares *= knot_columns[:-order] == knot_columns[order:]
        sums = np.bincount(knot_columns[:-order], squares, len(counts))
        window = left + (2 * offset > width) - order // 2 + _VARIANCE_WINDOW
        window = np.minimum(np.maximum(window, first), last - order)
        local_mse = squares.take(window, mode="clip").mean(axis=0)
        local_mse += 0.01 * (sums / np.maximum(counts - order, 1))[columns]
        distances = np.minimum(np.abs(queries - knots[left]), np.abs(queries - knots[right]))
        spacings = _compute_median_intervals(intervals, knot_columns, starts, counts)[columns]
        growth = np.maximum(distances / spacings, 0.3) ** (order - 1)
        return means, np.where(has_enough_knots[columns], growth * local_mse, 1)
