"""From an imputed table to a `Solution`, with its diagnostics."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Self

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_rms,
    replace_nan_with_zero,
)
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.procedure import Diagnostics
from thinrank.diagnostics.reasons import Check, Reason
from thinrank.solvers.base import Solution
from thinrank.solvers.estimates import SVD, DenseEstimate
from thinrank.tables.column_statistics import (
    compute_column_std,
    count_required_entries,
    estimate_factor_noise,
)
from thinrank.tables.config import CONFIG
from thinrank.tables.pipeline import ImputedTable
from thinrank.tables.principal_components import PrincipalComponents


@dataclasses.dataclass(frozen=True)
class TableDiagnostics(Diagnostics):
    """The table model's own holdout validation. Its arrays have time along their rows."""

    missing_mask: BoolArray
    filled: ImputedTable
    is_transposed: bool
    exact_svd: SVD | None
    """Set if the table is exactly of low rank, but that does not determine every entry."""
    low_rank_reason: str
    """Why that exact fit is not reliable."""

    def to_stack(self, array: FloatArray) -> FloatArray:
        """Restore the input's orientation, and add the batch axis."""
        return (array.T if self.is_transposed else array)[None]

    def to_solution(self) -> Solution[DenseEstimate, Self]:
        """Return the filled table with these diagnostics."""
        matrices = self.to_stack(self.filled.values)
        return Solution(
            frozenset({"table_model"}),
            np.array([self.filled.iterations]),
            np.array([np.count_nonzero(~self.missing_mask)]),
            DenseEstimate(matrices, np.isnan(matrices), self.compute_svd),
            [self],
        )

    @functools.cached_property
    def _svd(self) -> SVD:
        left, values, right = (
            self.exact_svd or PrincipalComponents(self.filled.values).compute_svd()
        )
        return (right.T, values, left.T) if self.is_transposed else (left, values, right)

    def compute_svd(self) -> SVD:
        """Compute the SVD of the filled table's significant components."""
        left, values, right = (part[None].astype(self.filled.values.dtype) for part in self._svd)
        return left, values, right

    @functools.cached_property
    def _observed_counts(self) -> IndexArray:
        return np.asarray(len(self.missing_mask) - self.missing_mask.sum(axis=0))

    @functools.cached_property
    def _filled_mask(self) -> BoolArray:
        return np.asarray(self.missing_mask & ~np.isnan(self.filled.values))

    @functools.cached_property
    def _filled_counts(self) -> IndexArray:
        return np.asarray(self._filled_mask.sum(axis=0))

    @functools.cached_property
    def _error_factors(self) -> FloatArray:
        """The factors on `filled.errors` that count exactly determined entries as having none."""
        imputed_counts = np.count_nonzero(self.filled.std > 0, axis=0)
        return np.asarray(np.sqrt(imputed_counts / np.maximum(self._filled_counts, 1)))

    @functools.cached_property
    def _series_errors(self) -> tuple[FloatArray, FloatArray]:
        """The RMSE in each of the model's columns, and a pessimistic bound on it."""
        errors, bounds = self.filled.errors, self.filled.error_bounds
        counts = CONFIG.min_scale_entries, CONFIG.min_column_entries
        factors = np.interp(self._observed_counts, counts, (CONFIG.sparse_column_bound, 1))
        is_sparse = self._observed_counts < count_required_entries(len(self.missing_mask))
        bounds = np.maximum(bounds, is_sparse * factors * errors)
        return errors * self._error_factors, bounds * self._error_factors

    @functools.cached_property
    def _series_std(self) -> FloatArray:
        """The standard deviation of each of the model's columns that has filled entries."""
        std = self.filled.column_std.copy()
        if len(columns := np.flatnonzero((std == 0) & (self._filled_counts > 0))):
            std[columns] = compute_column_std(self.filled.values[:, columns])
        return std

    def _pool_columns(self, values: FloatArray) -> float:
        """Compute the RMS of the columns' `values`, weighted by their filled entries."""
        weights = self._filled_counts / max(self._filled_counts.mean(), 1e-300)
        return float(compute_rms((values * np.sqrt(weights))[None])[0])

    def _pool_rows(self, entries: FloatArray) -> FloatArray:
        """Compute the RMS of `entries` over the filled entries of each row, or NaN for none."""
        counts = self._filled_mask.sum(axis=1)
        fractions = np.where(counts > 0, counts / self._filled_mask.shape[1], np.nan)
        return np.asarray(compute_rms(np.where(self._filled_mask, entries, 0)) / np.sqrt(fractions))

    @functools.cached_property
    def is_noisy(self) -> BoolArray:  # type: ignore[override]
        """Whether any imputed entry has an error."""
        return np.array([self._series_errors[0].any()])

    def compute_signal_scale(self) -> float:
        return self._pool_columns(self._series_std)

    def _generate_table_checks(self) -> Iterator[Check]:
        """Yield the checks whose failure applies to every column."""
        is_unresolved = bool(self.low_rank_reason) and self.filled.periods is None
        yield Reason.TERMINATED, is_unresolved, {"termination_reason": self.low_rank_reason}
        count, limit = self._observed_counts.sum(), CONFIG.min_entries
        yield Reason.TOO_FEW_ENTRIES, count < limit, {"count": count, "limit": limit}

    def generate_checks(self) -> Iterator[Check]:
        if not self.missing_mask.any():
            return
        yield from self._generate_table_checks()
        counts = self._observed_counts
        limit = min(CONFIG.min_scale_entries, count_required_entries(len(self.missing_mask)))
        count = np.count_nonzero((counts > 0) & (counts < limit))
        yield Reason.SPARSE_COLUMNS, count > 0, {"count": count, "limit": limit}
        count = np.count_nonzero(np.isnan(self.filled.values) & (counts > 0))
        yield Reason.DISCONNECTED, count > 0, {"count": count}
        error, bound = map(self._pool_columns, self._series_errors)
        ratio, max_ratio = bound / error if error else 1, CONFIG.max_bound_ratio
        yield Reason.UNLIKE_HOLDOUT, ratio > max_ratio, {"ratio": ratio, "limit": max_ratio}

    def estimate_noise_error(self, selected: BoolArray) -> FloatArray:
        return np.array([self._pool_columns(self._series_errors[0])])

    @functools.cached_property
    def noise_std(self) -> FloatArray:
        """The unpredictable part of an entry, pooled over the columns like `error`."""
        if self.exact_svd:
            return np.zeros(1)
        if self._filled_counts.any():
            return np.array([self._pool_columns(self.filled.noise_std * self._error_factors)])
        return compute_rms(estimate_factor_noise(self.filled.values)[None])

    @functools.cached_property
    def column_errors(self) -> FloatArray:
        if not self.is_transposed:
            return np.where(self._filled_counts > 0, self._series_errors[0], np.nan)
        # Each entry's RMSE is its `std` times the ratio that heavy tails cause in its series.
        std = replace_nan_with_zero(self.filled.std)
        rms_std = compute_rms(std.T) * np.sqrt(len(std) / np.maximum(self._filled_counts, 1))
        return self._pool_rows(std * (self._series_errors[0] / np.where(rms_std > 0, rms_std, 1)))

    @property
    def _column_scales(self) -> FloatArray:
        """The standard deviation that each of `column_errors` is compared with.

        If time runs along the input's columns, it is that of the series with a filled entry there.
        """
        return self._pool_rows(self._series_std) if self.is_transposed else self._series_std

    @property
    def _validated_columns(self) -> BoolArray:
        """Whether the holdout validates each of `column_errors`."""
        errors, bounds = self._series_errors
        is_validated = bounds <= CONFIG.max_bound_ratio * errors
        is_validated &= self._observed_counts >= count_required_entries(len(self.missing_mask))
        is_validated &= not any(applies for _, applies, _ in self._generate_table_checks())
        if self.is_transposed:
            return np.asarray((is_validated | ~self._filled_mask).all(axis=1))
        return np.asarray(is_validated)

    @property
    def column_reliable(self) -> BoolArray:
        errors, limits = (
            self.column_errors,
            DIAGNOSTICS_CONFIG.max_error_fraction * self._column_scales,
        )
        return np.asarray(self._validated_columns & ((errors == 0) | (errors < limits)))

    @property
    def entry_errors(self) -> FloatArray:
        return self.to_stack(self.filled.std)
