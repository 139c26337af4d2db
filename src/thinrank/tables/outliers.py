"""Outliers: gross ones are masked before fitting, and milder ones are shrunk during it."""

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.io.data_checks import is_all_nines
from thinrank.tables.config import CONFIG
from thinrank.tables.power_transform import SortedColumns, iterate_sorted_columns


def _find_fences(columns: SortedColumns) -> FloatArray:
    """Return the last order statistic before a large spacing in each tail, or infinity.

    The result has the axes (lower or upper, column).
    """
    counts, fraction = columns.counts[:, None], CONFIG.outlier_tail_fraction
    starts = np.maximum(np.minimum(((1 - fraction) * counts).astype(np.intp), counts - 2), 0)
    tail = np.minimum(starts + np.arange((counts - starts).max(initial=2)), counts - 1)
    ranks = np.hstack([counts // 20, tail])  # The ranges are from the 5% quantile.
    values = columns.values[np.arange(len(counts))[:, None], [counts - 1 - ranks, ranks]]
    ranges = np.abs(values[..., 1:] - values[..., :1])
    is_jump = ranges[..., 1:] > CONFIG.outlier_range_ratio * ranges[..., :-1]
    is_jump &= (ranges[..., :-1] > 0) & (counts >= 10)
    fences = np.take_along_axis(values, 1 + is_jump.argmax(axis=2, keepdims=True), axis=2)
    return np.where(is_jump.any(axis=2), fences[..., 0], [[-np.inf], [np.inf]])


def mask_outliers(table: FloatArray) -> None:
    """Set sentinels and isolated extreme values to NaN, in place.

    A column's extreme values are kept if they are frequent, or if they are corroborated by other
    extreme values in the same row or in adjacent rows.
    """
    blocks = iterate_sorted_columns(table[:: len(table) // 50_000 + 1])
    lower, upper = np.hstack([*map(_find_fences, blocks)])
    is_extreme = (table < lower) | (table > upper)
    row_counts = is_extreme.sum(axis=1)
    for j in np.flatnonzero(is_extreme.any(axis=0)):
        column, rows = table[:, j], np.flatnonzero(is_extreme[:, j])
        is_adjacent = np.pad(np.diff(rows) == 1, 1)
        is_corroborated = (row_counts[rows] > 1) | is_adjacent[1:] | is_adjacent[:-1]
        is_rare = len(rows) <= max(CONFIG.max_outlier_fraction * np.sum(~np.isnan(column)), 2)
        is_sentinel = np.ptp(column[rows]) == 0 and is_all_nines(column[rows[0]])
        if is_sentinel or (is_rare and is_corroborated.mean() < CONFIG.max_corroborated_fraction):
            column[rows] = np.nan


def shrink_outliers(
    observed: FloatArray,
    current: FloatArray,
    gradient: FloatArray,
    precision_diagonal: FloatArray,
    variance_scale: FloatArray | float,
) -> FloatArray:
    """Take one damped Jacobi step that shrinks large leave-one-out residuals of a Gaussian.

    `gradient` is the precision matrix times `current`, the previous iterate. A residual r above the
    threshold c becomes c² / r, which redescends, and `variance_scale` multiplies c². Entries that
    are NaN in `observed` keep their `current` values.
    """
    conditional_means = current - gradient / precision_diagonal
    residuals = observed - conditional_means
    threshold = CONFIG.shrinkage_threshold**2 * variance_scale / precision_diagonal
    shrunk = conditional_means + residuals * (threshold / np.maximum(residuals**2, threshold))
    damped = current + CONFIG.shrinkage_damping * (shrunk - current)
    return np.where(np.isnan(observed), current, damped)
