"""The table pipeline: align rows to a time grid, group the columns, fit each group, and impute."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.checks import create_generator
from thinrank.core.errors import InputError
from thinrank.core.progress import report_progress
from thinrank.core.threads import serial_blas
from thinrank.operators.connectivity import find_disconnected_entries
from thinrank.tables.config import CONFIG
from thinrank.tables.model import Holdout, TableModel
from thinrank.tables.outliers import mask_outliers
from thinrank.tables.partitioning import group_columns, select_training_rows
from thinrank.tables.power_transform import PowerTransform, infer_bounds
from thinrank.tables.seasonality import find_periods
from thinrank.tables.time_index import (
    SECONDS_PER_DAY,
    TimeIndex,
    build_time_grid,
    is_autocorrelated,
)


def fit_column_groups(
    table: FloatArray,
    target_mask: BoolArray | None,
    periods: tuple[int, ...] | None,
    times: FloatArray,
    seed: int,
) -> Iterator[tuple[IndexArray, FloatArray, Holdout, TableModel]]:
    """Fit a model to each group of columns that has entries to impute.

    Parameters
    ----------
    table : ndarray of shape (row_count, column_count)
        With NaN for missing values.
    target_mask : ndarray of bool or None
        The entries to impute. None prepares for new rows, in which any column may be missing.
    periods : tuple of int or None
        The seasonal periods in rows, or None for independent rows.
    times : ndarray of shape (row_count,)
        Strictly increasing, for a time series.
    seed : int

    Yields
    ------
    columns : ndarray of int
        The indices of the group's columns.
    values : ndarray
        Those columns with outliers masked.
    holdout : Holdout
        With the rows of them that were fitted.
    model : TableModel
    """
    rng = create_generator(seed, "imputer")
    has_targets = np.ones(table.shape[1], bool) if target_mask is None else target_mask.any(axis=0)
    max_size = CONFIG.max_mixture_columns if periods is None else CONFIG.max_series_columns
    if periods is not None and table.shape[1] > CONFIG.many_series_columns[0]:
        max_size = CONFIG.many_series_columns[1]
    groups = [group for group in group_columns(table, max_size) if has_targets[group].any()]
    for step, columns in enumerate(groups):
        report_progress("Fitting groups of columns", step, len(groups))
        mask_outliers(values := table.take(columns, axis=1))
        rows = select_training_rows(values, periods[-1] if periods else 1)
        training = values[rows]
        if target_mask is None:  # Simulate missing values in the columns that have few.
            mask, training = np.isnan(training), training.astype(float, copy=False)
            mask |= rng.random(mask.shape) < CONFIG.simulated_missing_fraction - mask.mean(axis=0)
        else:
            mask = target_mask[rows].take(columns, axis=1)
        bounds = infer_bounds(values)
        model, holdout = TableModel.from_table(training, mask, bounds, periods, times[rows], seed)
        yield columns, values, holdout, model


class ImputedTable(NamedTuple):
    """A completed table, with the estimated errors of its imputed values."""

    values: FloatArray
    std: FloatArray
    errors: FloatArray
    """Each column's RMSE, in data units."""
    error_bounds: FloatArray
    """Each column's RMSE if the entries that the holdout cannot imitate are unusually hard."""
    column_std: FloatArray
    noise_std: FloatArray
    """Each column's standard deviation without outliers, and that of its unpredictable part.

    Like the errors, they are zero for a column without imputed values.
    """
    periods: tuple[int, ...] | None
    """None if no imputed value depends on the order of the rows."""
    spacing: float | None
    iterations: int
    holdout: Holdout | None
    """That of the first group of columns, if any has entries to impute."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A real matrix with NaN for missing values, and the times of its rows."""

    values: FloatArray
    time_index: TimeIndex

    @functools.cached_property
    def missing_mask(self) -> BoolArray:
        """The mask of the missing entries."""
        return np.isnan(self.values)

    @functools.cached_property
    def _time_grid(self) -> tuple[IndexArray, float] | None:
        times = self.time_index.times
        return None if times is None or self.time_index.ordered is False else build_time_grid(times)

    @functools.cached_property
    def grid_indices(self) -> IndexArray | slice:
        """Each row's index on the time grid, or a full slice if the rows are that grid."""
        if self._time_grid is None or (np.diff(self._time_grid[0]) == 1).all():
            return slice(None)
        return self._time_grid[0]

    def scatter_to_grid(self, array: FloatArray, fill_value: float) -> FloatArray:
        """Scatter the rows of `array` to the time grid, with `fill_value` at the other steps."""
        if isinstance(self.grid_indices, slice):
            return array
        grid = np.full((self.grid_indices.max() + 1, array.shape[1]), fill_value, array.dtype)
        grid[self.grid_indices] = array
        return grid

    @property
    def spacing(self) -> float | None:
        """The seconds in one grid step, if the rows have dates."""
        return self._time_grid[1] if self._time_grid and self.time_index.is_seconds else None

    def _validate_period(self, period: float) -> int:
        """Convert the caller's `period` to grid steps."""
        if isinstance(period, float):
            if not self.spacing:
                raise InputError(
                    f"A period of {period:,g} seconds needs dates on the rows; "
                    "give period as a number of rows."
                )
            period /= self.spacing
        length = (
            len(self.values)
            if isinstance(self.grid_indices, slice)
            else self.grid_indices.max() + 1
        )
        if not 2 <= round(period) <= length / 2:
            raise InputError(
                f"A period of {period:.3g} steps must be from 2 to half of the table's {length:,}."
            )
        return round(period)

    @functools.cached_property
    def periods(self) -> tuple[int, ...] | None:
        """The seasonal periods in grid steps, possibly none, or None for independent rows."""
        ordered, period = self.time_index.ordered, self.time_index.period
        if period:
            return (self._validate_period(period),)
        columns = np.flatnonzero(self.missing_mask.any(axis=0) & ~self.missing_mask.all(axis=0))
        if ordered is False or not len(columns) or len(self.values) < 3:
            return None
        max_rows, max_columns = CONFIG.period_search_shape
        columns = columns[:: math.ceil(len(columns) / max_columns)]
        sample, spacing = (
            self.scatter_to_grid(self.values[:, columns], np.nan)[:max_rows],
            self.spacing,
        )
        calendar = [round(days * SECONDS_PER_DAY / spacing) for days in (1, 7)] if spacing else []
        with serial_blas, np.errstate(all="ignore"):
            mask_outliers(sample)
            scores = PowerTransform.from_table(sample, use_power=True).compute_scores(sample)
            is_ordered = ordered or is_autocorrelated(scores, has_times=bool(self._time_grid))
            periods = () if period == 0 else find_periods(scores, calendar, is_ordered=is_ordered)
        return periods if periods or is_ordered else None

    @functools.cached_property
    def undetermined(self) -> BoolArray:
        """The missing entries that are neither connected to observed ones nor interpolable."""
        observed_mask = ~self.missing_mask
        adjacency = np.zeros((observed_mask.shape[1],) * 2, bool)  # Of columns that share a row.
        for chunk in np.array_split(observed_mask, len(observed_mask) // 4096 + 1):
            if not adjacency.all():
                adjacency |= (chunk := chunk.astype(np.float32)).T @ chunk > 0
        # A row is in the component of its first observed column, so the graph needs no row nodes.
        is_nonempty_row = observed_mask.any(axis=1, keepdims=True)
        by_column = find_disconnected_entries(adjacency[None])[0]
        mask: BoolArray = by_column[observed_mask.argmax(axis=1)] | ~is_nonempty_row
        if self.periods is not None and mask.any():
            grid = self.scatter_to_grid(observed_mask, False)
            is_interior = (
                np.logical_or.accumulate(grid) & np.logical_or.accumulate(grid[::-1])[::-1]
            )
            mask &= ~is_interior[self.grid_indices] & (is_nonempty_row | ~observed_mask.any(axis=0))
        return mask

    def _compute_grid_times(self, step_count: int) -> FloatArray:
        """Return the true time of each grid row in steps, strictly increasing despite ties."""
        steps, times = np.arange(step_count, dtype=float), self.time_index.times
        if self._time_grid is None or times is None or self.periods is None:
            return steps
        indices, spacing = self._time_grid
        order = np.argsort(indices)
        order = order[~np.isnan(times[order])]
        elapsed = (times[order] - times[order[0]]) / spacing
        return np.asarray(np.interp(steps, indices[order], elapsed) + 1e-6 * steps)

    def impute_missing(self, seed: int) -> ImputedTable:
        """Fit the model, and impute every missing entry that is not undetermined."""
        periods, grid, target_mask = (
            self.periods,
            self.values,
            self.missing_mask & ~self.undetermined,
        )
        if periods is not None:
            grid, target_mask = (
                self.scatter_to_grid(grid, np.nan),
                self.scatter_to_grid(target_mask, False),
            )
        completed, std, times = (
            grid.copy(),
            np.zeros_like(grid),
            self._compute_grid_times(len(grid)),
        )
        statistics, is_temporal, iterations = np.zeros((4, grid.shape[1])), False, 0
        first_holdout = None
        with serial_blas, np.errstate(all="ignore"):
            for group, values, holdout, model in fit_column_groups(
                grid, target_mask, periods, times, seed
            ):
                first_holdout = first_holdout or holdout
                mask, sums = target_mask.take(group, axis=1), np.zeros((2, len(group)))
                for entries in model.impute_entries(values, mask, times):
                    indices = entries.rows, group[entries.columns]
                    completed[indices] = entries.means
                    std[indices] = entries.std * model.column_std[entries.columns]
                    for total, array in zip(
                        sums, (entries.errors, entries.error_bounds), strict=True
                    ):
                        total += np.bincount(entries.columns, np.nan_to_num(array) ** 2, len(group))
                counts = mask.sum(axis=0)
                rms_errors = np.sqrt(sums / counts.clip(1))
                # Heavy tails cannot raise an error above the column's std, which includes them.
                ratios = np.minimum(model.calibration.rmse_ratios, np.maximum(1 / rms_errors[0], 1))
                errors, bounds = rms_errors * ratios * model.column_std
                noise_std = np.fmin(model.noise_std, errors)
                statistics[:, group] = errors, bounds, model.column_std * (counts > 0), noise_std
                has_distant_entries = periods is not None and bool((bounds > errors).any())
                is_temporal |= model.is_temporal or has_distant_entries
                iterations = max(iterations, *(x.model.iterations for x in model.learners))
        if periods is not None:
            completed, std = completed[self.grid_indices], std[self.grid_indices]
        std[self.undetermined] = np.nan
        periods = periods if is_temporal else None
        errors, bounds, column_std, noise_std = statistics
        return ImputedTable(
            completed,
            std,
            errors,
            bounds,
            column_std,
            noise_std,
            periods,
            self.spacing,
            iterations,
            first_holdout,
        )
