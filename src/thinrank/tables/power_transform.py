"""The marginal distribution of each column: its bounds, and a transform towards normality.

Skewed nonnegative columns get a shifted power transform (Box and Cox, 1964) with a fixed exponent.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.tables.config import CONFIG

_BLOCK_ENTRY_COUNT = 2**19  # Bounds the memory of the statistics of columns.


class SortedColumns(NamedTuple):
    """The observed values of some columns. An empty column has the single value zero."""

    values: FloatArray
    """Of shape (columns, rows), in double precision. Each column ascends, and ends with its NaN."""
    counts: IndexArray

    def get_order_statistics(self, indices: IndexArray | int) -> FloatArray:
        """Return the value at one index in each column."""
        return np.asarray(self.values[np.arange(len(self.values)), indices])

    def get_extremes(self) -> tuple[FloatArray, FloatArray]:
        """Return the minimum and the maximum of each column."""
        return self.values[:, 0], self.get_order_statistics(self.counts - 1)

    def compute_quantiles(self, probability: float) -> FloatArray:
        """Return a quantile of each column, by linear interpolation."""
        fractions, floors = np.modf(probability * (self.counts - 1))
        lower = self.get_order_statistics(indices := floors.astype(np.intp))
        upper = self.get_order_statistics(np.minimum(indices + 1, self.counts - 1))
        return np.asarray(lower + fractions * (upper - lower))

    def compute_means(self, values: FloatArray) -> FloatArray:
        """Return the mean of each row of `values`, which has NaN where `self.values` does."""
        return np.asarray(np.where(np.isnan(values), 0, values).sum(axis=1) / self.counts)


def iterate_sorted_columns(table: FloatArray) -> Iterator[SortedColumns]:
    """Yield the columns of `table` in blocks."""
    length = max(_BLOCK_ENTRY_COUNT // len(table), 1)
    for start in range(0, table.shape[1], length):
        values = table[:, start : start + length].T.astype(float, order="C")
        values.sort()
        counts = len(table) - np.isnan(values).sum(axis=1)
        values[counts == 0, 0] = 0
        yield SortedColumns(values, np.maximum(counts, 1))


def _infer_block_bounds(columns: SortedColumns, is_table_nonnegative: bool) -> FloatArray:
    """Return the result of `infer_bounds` for some columns."""
    minimum, maximum = columns.get_extremes()
    narrow_margin, margin = np.multiply.outer(CONFIG.extrapolation_range, maximum - minimum)
    shows_support = columns.counts >= 20
    point_mass = np.maximum(CONFIG.min_point_mass * columns.counts, 3)
    is_minimum_bound, is_maximum_bound = (
        shows_support & ((columns.values == extreme[:, None]).sum(axis=1) >= point_mass)
        for extreme in (minimum, maximum)
    )
    is_nonnegative = np.where(shows_support, minimum >= 0, is_table_nonnegative)
    lower = np.where(is_minimum_bound, minimum, minimum - margin)
    lower = np.where(is_nonnegative, np.maximum(lower, 0), lower)
    upper = np.where(is_maximum_bound, maximum, maximum + margin)
    for limit in 0, 1, 100:  # Nonpositive values, fractions and percentages.
        is_near = is_nonnegative & (maximum > 0.9 * limit) if limit else True
        np.minimum(upper, limit, out=upper, where=shows_support & is_near & (maximum <= limit))
    narrow = np.maximum(minimum - narrow_margin, lower), np.minimum(maximum + narrow_margin, upper)
    return np.array([narrow, (lower, upper)])


def infer_bounds(table: FloatArray) -> FloatArray:
    """Return bounds on imputed values, with the axes (narrow or wide, lower or upper, column).

    The wide bounds are the evident support: a sign, the maximum of a fraction or a percentage, or
    an extreme value with a point mass. The narrow bounds also stay near the observed range.
    """
    is_nonnegative = not np.fmin.reduce(table, axis=None) < 0
    blocks = iterate_sorted_columns(table)
    return np.concatenate([_infer_block_bounds(block, is_nonnegative) for block in blocks], axis=-1)


def _fit_block(columns: SortedColumns, min_skewness: float) -> FloatArray:
    """Return the fields of `PowerTransform` for some columns."""
    minimum, maximum = columns.get_extremes()
    is_varying, margin = minimum < maximum, CONFIG.extrapolation_range[1] * (maximum - minimum)
    lower, upper = minimum - margin, maximum + margin
    scale = np.where(is_varying, np.maximum(-minimum, maximum), 1)
    scaled = columns.values / scale[:, None]
    mean = np.where(is_varying, columns.compute_means(scaled), minimum)
    squares = (centered := scaled - mean[:, None]) ** 2
    std = np.sqrt(columns.compute_means(squares))
    offset, exponent = np.zeros(len(mean)), np.ones(len(mean))
    is_skewed = is_varying & (minimum >= 0) & (min_skewness < np.inf)
    if is_skewed.any():
        is_skewed &= columns.compute_means(squares * centered) > min_skewness * std**3
    if is_skewed.any():
        skewed = SortedColumns(columns.values[is_skewed], columns.counts[is_skewed])
        tail, multiple = CONFIG.winsorizing_limit
        first, last = skewed.compute_quantiles(tail), skewed.compute_quantiles(1 - tail)
        cap = np.where(last > first, last + multiple * (last - first), upper[is_skewed])
        scaled = np.minimum(skewed.values, cap[:, None]) / scale[is_skewed, None]
        lower[is_skewed], upper[is_skewed], exponent[is_skewed] = 0, cap, CONFIG.power_exponent
        offset[is_skewed] = CONFIG.power_offset * skewed.compute_means(scaled)
        scaled = (scaled + offset[is_skewed, None]) ** CONFIG.power_exponent
        mean[is_skewed] = skewed.compute_means(scaled)
        std[is_skewed] = np.sqrt(skewed.compute_means((scaled - mean[is_skewed, None]) ** 2))
    return np.array([lower, upper, scale, offset, exponent, mean, std])


@dataclasses.dataclass(frozen=True)
class PowerTransform:
    """Maps a column x to ((clip(x, lower, upper) / scale + offset) ** exponent - mean) / std."""

    lower: FloatArray
    upper: FloatArray
    scale: FloatArray
    offset: FloatArray
    exponent: FloatArray
    mean: FloatArray
    std: FloatArray
    """Zero for a constant column."""

    @classmethod
    def from_table(cls, table: FloatArray, *, use_power: bool) -> Self:
        """Fit the transform. Unless `use_power` is true, it only standardizes the columns."""
        # The second threshold applies only if some column exceeds the first.
        for threshold in CONFIG.skewness_thresholds if use_power else [np.inf]:
            fields = [_fit_block(block, threshold) for block in iterate_sorted_columns(table)]
            if (transform := cls(*np.concatenate(fields, axis=1))).is_linear:
                break
        return transform

    @property
    def is_linear(self) -> bool:
        """Whether every exponent is 1."""
        return bool((self.exponent == 1).all())

    def compute_scores(self, table: FloatArray) -> FloatArray:
        """Return the standard scores of `table`. NaN stays NaN."""
        values = table.clip(self.lower, self.upper) / self.scale + self.offset
        if not self.is_linear:
            np.power(values, self.exponent, out=values, where=self.exponent != 1)
        return np.asarray((values - self.mean) / np.where(self.std > 0, self.std, 1))

    def invert_scores(
        self, scores: FloatArray, variances: FloatArray, columns: IndexArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return entries in data units, and their standard deviations by the delta method.

        `columns` holds the column index for each position along the last axis.
        """
        offset, scale, score_std = self.offset[columns], self.scale[columns], self.std[columns]
        values, std = scores * score_std + self.mean[columns], np.sqrt(variances) * score_std
        if (is_power := self.exponent[columns] != 1).any():
            roots = np.maximum(values[..., is_power], offset[is_power] ** CONFIG.power_exponent)
            values[..., is_power] = powers = roots ** (1 / CONFIG.power_exponent)
            std[..., is_power] *= powers / roots / CONFIG.power_exponent
        return (values - offset) * scale, std * scale
