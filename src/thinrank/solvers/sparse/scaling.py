"""Column standardization: a common scale or each column's own, and optional centering.

Large column means form one component, which would otherwise dominate the others.
"""

import dataclasses
import functools
import math

import numpy as np

from thinrank.core.arrays import FloatArray, compute_rms
from thinrank.linalg.factored import compute_thin_svd
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.sparse.config import AUTO_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit, compute_mean_square

_MAX_SCALE_CHANGE = 5  # When the columns are rescaled by their errors.
_SMALL_COLUMN_SLACK = 100  # The smallest column may exceed the tolerance by this factor.


@dataclasses.dataclass(frozen=True)
class ColumnScaling:
    """A scale for each column, such that the scaled entries have unit mean square."""

    unscaled: SparseObservations
    scales: FloatArray
    tolerance_factor: float = 1.0
    """Tightens the MSE tolerance, so that an exact fit is also exact in small columns."""
    offsets: FloatArray | None = None
    """What has been subtracted from each column of `unscaled`, if anything."""

    def scale_entries(self) -> SparseObservations:
        """Divide each entry by its column's scale."""
        scales = self.scales[0] if self.is_common else self.scales[self.unscaled.rows.indices]
        return self.unscaled.with_values(self.unscaled.values / scales)

    @functools.cached_property
    def is_common(self) -> bool:
        """Whether all columns have the same scale."""
        return bool((self.scales == self.scales[:1]).all())

    def explains_errors(self, holdout_rmse: FloatArray) -> bool:
        """Test whether errors under a common scale grow with these scales, as in mixed units."""
        logs = np.log(self.scales) - np.log(self.scales).mean()
        return bool(logs @ np.log(holdout_rmse + 1e-100) > CONFIG.min_error_slope * logs @ logs)

    def equalize_errors(self, holdout_rmse: FloatArray) -> "ColumnScaling":
        """Rescale so that the columns' errors, rather than their magnitudes, are similar."""
        counts, logs = self.unscaled.cols.entry_counts, np.log(holdout_rmse + 1e-100)
        logs = (logs - np.median(logs)) * counts / (counts + CONFIG.min_column_entries)
        changes = np.exp(logs).clip(1 / _MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE)
        changes *= np.sqrt(np.average(changes**-2, weights=counts))
        return dataclasses.replace(self, scales=self.scales * changes)

    def restore_offsets(self, fit: FactoredFit, mse_tolerance: float) -> FactoredFit:
        """Undo any centering. The offsets and the fit's column means become one component."""
        if self.offsets is None:
            return fit
        left_mean = fit.left.mean(axis=0)
        left, values, right = compute_thin_svd(fit.left - left_mean, fit.right)
        min_variance = 100 * mse_tolerance if fit.is_exact else (fit.posterior_rmse or 0) ** 2 / 4
        is_kept = values**2 > min_variance * len(left) * right.shape[1]
        is_kept[:-1] |= not fit.is_exact  # Only one component can have been the column means.
        means = self.offsets / self.scales + fit.right @ left_mean
        return fit._replace(
            left=np.column_stack([(left * values)[:, is_kept], np.ones(len(left))]),
            right=np.column_stack([right[is_kept].T, means]),
        )


def compute_common_scaling(entries: SparseObservations) -> ColumnScaling:
    """Scale every column by the root mean square of all entries."""
    scale = compute_rms(entries.values[None])[0] or 1.0
    return ColumnScaling(entries, np.full(len(entries.cols), scale))


def list_scalings(
    entries: SparseObservations,
    offsets: FloatArray | None,
    tolerance_factor: float,
    *,
    is_noise_common: bool,
) -> list[ColumnScaling]:
    """List the common scaling and, if the columns differ much, their own; the likelier first."""
    entries = entries if offsets is None else _subtract_offsets(entries, offsets)
    common_scales = compute_common_scaling(entries).scales
    sums = np.bincount(entries.rows.indices, np.abs(entries.values / common_scales[0]) ** 2)
    mean_squares = sums / entries.cols.entry_counts
    ratios = np.sqrt(np.where(mean_squares > 0, mean_squares, 1))
    if is_noise_common or ratios.max() < CONFIG.common_scale_ratios[0] * ratios.min():
        return [ColumnScaling(entries, common_scales, tolerance_factor, offsets)]
    common_factor = min(_SMALL_COLUMN_SLACK * ratios.min(), 1) ** 2 * tolerance_factor
    common = ColumnScaling(entries, common_scales, common_factor, offsets)
    own = ColumnScaling(entries, ratios * common_scales, tolerance_factor, offsets)
    is_own_likelier = own.scales.max() > CONFIG.common_scale_ratios[1] * own.scales.min()
    return [own, common] if is_own_likelier else [common, own]


def _subtract_offsets(entries: SparseObservations, offsets: FloatArray) -> SparseObservations:
    return entries.with_values(entries.values - offsets[entries.rows.indices])


def _compute_column_moments(
    entries: SparseObservations,
) -> tuple[float, FloatArray, FloatArray, float]:
    """Return the RMS and, relative to it, the means, squared deviations and pooled variance."""
    rms = float(compute_rms(entries.values[None])[0]) or 1.0
    entries = entries.with_values(entries.values / rms)
    means = entries.cols.sum_rows(entries.values) / entries.cols.entry_counts
    deviations = entries.cols.sum_rows(np.abs(_subtract_offsets(entries, means).values) ** 2)
    dof = len(entries) - len(means)
    return rms, means, deviations, float(deviations.sum() / dof if dof else np.var(entries.values))


def compute_column_stds(entries: SparseObservations) -> FloatArray:
    """Compute each column's standard deviation. One with a single entry gets the pooled one."""
    rms, _, deviations, variance = _compute_column_moments(entries)
    dof = entries.cols.entry_counts - 1
    return np.asarray(rms * np.sqrt(np.where(dof > 0, deviations / dof.clip(1), variance)))


def estimate_offsets(entries: SparseObservations) -> tuple[FloatArray | None, float]:
    """Return the column means and the pooled std over the RMS, or (None, 1) if no mean is large."""
    rms, means, deviations, within_variance = _compute_column_moments(entries)
    counts, min_ratio = entries.cols.entry_counts, CONFIG.min_offset_stds**2
    is_estimable = counts >= CONFIG.min_column_entries
    is_large = is_estimable & (np.abs(means) ** 2 * counts > min_ratio * deviations)
    if not (is_large & (deviations > 0)).any() and not 0 < within_variance * min_ratio < 1:
        return None, 1.0
    # The mean of a few entries is shrunk towards the grand mean, as in a random-effects model.
    grand_mean = counts @ means / len(entries)
    between_variance = max(
        compute_mean_square(means - grand_mean) - within_variance * np.mean(1 / counts), 0
    )
    weights = np.where(
        is_estimable, 1, between_variance / (between_variance + within_variance / counts)
    )
    return rms * (grand_mean + weights * (means - grand_mean)), math.sqrt(within_variance)
