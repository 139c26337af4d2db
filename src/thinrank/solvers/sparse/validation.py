"""Held-out residuals of a fit to one matrix, on entries that resemble the missing ones.

Under a random mask, the leave-one-out residuals of belief propagation are such a sample. Under any
other, entries are held out in the pattern of the mask itself, and the matrix is fitted again.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.core.progress import report_progress
from thinrank.linalg.factored import compute_entries, compute_thin_svd
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.sparse.config import VALIDATION_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit, compute_mean_square
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.variance import fit_variances

type Refitter = Callable[[SparseObservations, MaskSpectrum], FactoredFit]


class Validation(NamedTuple):
    """Held-out residuals, and the variances that a model predicted for them."""

    residuals: FloatArray
    variances: FloatArray
    instability: float = 0
    """The mean squared difference between the refits and the fit, over all entries."""

    @property
    def mse_ratio(self) -> float:
        """The actual over the predicted mean squared error."""
        return float(np.vdot(self.residuals, self.residuals).real / self.variances.sum())

    def compute_std_ratio(self) -> float:
        """Compute the factor on the predicted std that makes Gaussian 90% intervals hold 90%.

        This is split conformal prediction (Lei et al., 2018).
        """
        count, scores = len(self.residuals), np.abs(self.residuals) / np.sqrt(self.variances)
        gaussian_quantile = math.sqrt(math.log(10)) if self.residuals.dtype.kind == "c" else 1.645
        return float(np.quantile(scores, min(0.9 * (count + 1) / count, 1)) / gaussian_quantile)


def sample_holdout(
    entries: SparseObservations, spectrum: MaskSpectrum, rng: np.random.Generator
) -> BoolArray:
    """Select entries by lending rows the masks of other rows. No row or column becomes empty.

    A run of consecutive rows borrows from another such run, so that a block of missing entries is
    copied as a block. Where a row would lose too much, it loses the entries that are most
    distant in the mask's graph, which extends the missing region of a band.
    """
    (row_count, column_count), rows, count = entries.shape, entries.rows, len(entries)
    row_indices, column_indices = entries.compute_coordinates()
    keys = row_indices * column_count + column_indices  # Sorted, as the rows are in CSR form.
    run_indices = np.arange(row_count) * CONFIG.run_count // row_count
    shifts = rng.integers(1, max(row_count, 2), CONFIG.run_count)[run_indices]
    donors = (np.arange(row_count) + shifts) % row_count
    borrowed = donors[row_indices] * column_count + column_indices
    is_held_out = keys[keys.searchsorted(borrowed).clip(max=count - 1)] != borrowed

    counts, (own_fraction, donor_fraction) = rows.entry_counts, CONFIG.min_kept_fractions
    min_counts = np.maximum(own_fraction * counts, donor_fraction * counts.clip(max=counts[donors]))
    limits = (rows.entry_counts - np.ceil(min_counts))[row_indices]
    distances = rows.sample_product(*spectrum.factor_distances(spectrum.values**2))
    priorities = is_held_out * (distances + rng.uniform(1e-6, 2e-6, count))
    ranks = np.empty(count, np.intp)
    ranks[np.lexsort((-priorities, row_indices))] = np.arange(count) - rows.indptr[row_indices]
    is_held_out &= ranks < limits
    if not is_held_out.any():  # Every row has the same mask.
        is_held_out = rng.random(count) < CONFIG.holdout_fraction

    order = rng.permutation(CONFIG.run_count)[run_indices][row_indices]
    sizes = np.cumsum(np.bincount(order, is_held_out, CONFIG.run_count))
    is_held_out &= order <= sizes.searchsorted(CONFIG.holdout_fraction * count)
    for indices in row_indices, column_indices:
        is_held_out &= (np.bincount(indices, ~is_held_out) > 0)[indices]
    return np.asarray(is_held_out)


def _compute_mean_squared_difference(first: FactoredFit, second: FactoredFit) -> float:
    left, right = np.hstack([first.left, -second.left]), np.hstack([first.right, second.right])
    return float(np.sum(compute_thin_svd(left, right)[1] ** 2)) / len(left) / len(right)


def validate_by_refitting(
    entries: SparseObservations,
    fit: FactoredFit,
    refit: Refitter,
    spectrum: MaskSpectrum,
    rng: np.random.Generator,
) -> Validation:
    """Predict each holdout, and its variances, from a new fit to the other entries."""
    residuals, variances, differences = [entries.values[:0]], [np.zeros(0)], []
    for fold_index in range(CONFIG.max_fold_count):
        report_progress("Validating", fold_index)
        if not (is_held_out := sample_holdout(entries, spectrum, rng)).any():
            continue
        fold = refit(training := entries.select_entries(~is_held_out), spectrum)
        indices = [each[is_held_out] for each in entries.compute_coordinates()]
        predictions = compute_entries(fold.left, fold.right, *indices)
        residuals.append(entries.values[is_held_out] - predictions)
        variances.append(fit_variances(training, fold, spectrum)[0].compute_entries(*indices))
        differences.append(_compute_mean_squared_difference(fit, fold))
        # One refit that disagrees may itself have failed, so it takes a majority of three.
        is_decided = len(differences) >= 3 or max(differences) < compute_mean_square(residuals[-1])
        if is_decided and sum(map(len, residuals)) >= CONFIG.target_holdout_count:
            break
    instability = float(np.median(differences or [0]))
    return Validation(np.concatenate(residuals), np.concatenate(variances), instability)
