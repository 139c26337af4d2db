"""Gaussian belief propagation (Pearl, 1988; Weiss and Freeman, 2001), with empirical Bayes priors.

It is ALS with a Gaussian posterior for each row of both factors, and cavity (leave-one-out)
messages: a row sees each neighbor's posterior without their shared entry, and weights that entry by
1 / (noise variance + predictive variance). Every sweep therefore also yields holdout errors.
"""

import math

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, conjugate_transpose
from thinrank.core.noise import add_noise
from thinrank.linalg.factored import compute_thin_svd
from thinrank.linalg.sparse_observations import CompressedAxis, Prior, SparseObservations
from thinrank.solvers.sparse.config import BELIEF_PROPAGATION_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit


class _FactorPosterior:
    """The posterior mean of each row of one factor, and the rows' mean covariance."""

    def __init__(self, axis: CompressedAxis, dtype: np.dtype) -> None:
        self._axis = axis
        self.set_rows(np.zeros((len(axis), 0), dtype), np.zeros((0, 0), dtype))

    def set_rows(self, means: FloatArray, covariance: FloatArray) -> None:
        self.means, self.covariance = means, covariance
        self.second_moments = conjugate_transpose(means) @ means / len(means) + covariance

    def update_rows(
        self,
        other: "_FactorPosterior",
        messages: FloatArray,
        noise_variance: float,
        is_iterative: bool,
    ) -> FloatArray:
        """Re-estimate the prior, update the rows and `messages`, and return the row statistics."""
        (count, rank), moments = self.means.shape, self.second_moments
        mean = np.full(count, 1 / (count + rank)) @ self.means  # Shrunk, in case of few rows.
        stds = np.sqrt(moments.diagonal().real)
        scales = np.outer(stds, stds)  # Components may differ in magnitude by any factor.
        precision = np.linalg.inv((moments - np.outer(mean.conj(), mean)) / scales) / scales
        means, covariance, statistics = self._axis.solve_rows(
            self.means,
            other.means,
            messages,
            Prior(mean, precision),
            noise_variance=noise_variance,
            damping=CONFIG.damping,
            other_covariance=other.covariance,
            is_iterative=is_iterative,
        )
        self.set_rows(means, covariance)
        return statistics

    def change_basis(self, matrix: FloatArray) -> FloatArray:
        """Multiply by `matrix`, and return the means' fraction of each component's variance."""
        self.means = self.means @ matrix
        self.covariance = conjugate_transpose(matrix) @ self.covariance @ matrix
        self.second_moments = conjugate_transpose(matrix) @ self.second_moments @ matrix
        mean_squares = np.vecdot(self.means.T, self.means.T).real / len(self.means)
        return np.asarray(mean_squares / (mean_squares + self.covariance.diagonal().real))

    def append_components(self, means: FloatArray, variance: float) -> None:
        covariance = np.pad(self.covariance, (0, means.shape[1]))
        np.fill_diagonal(covariance[-means.shape[1] :, -means.shape[1] :], variance)
        self.set_rows(np.hstack([self.means, means]), covariance)


class MessagePassingState:
    """The state for entries of unit mean square. Internally, the longer side is the rows.

    Attributes
    ----------
    typical_holdout_mse : float
        The geometric mean of the rows' leave-one-out MSEs, robust to a few underdetermined rows.
    holdout_mse : float
        The leave-one-out MSE over all entries.
    training_mse : float
        Approximately the mean squared residual.
    explained_variances : ndarray of shape (rank,)
        The mean square that each component's posterior mean adds to an entry.
    component_snrs : ndarray of shape (rank,)
        Each component's explained sum of squares per degree of freedom, over the holdout MSE.
    """

    def __init__(
        self, entries: SparseObservations, min_noise_variance: float, rng: np.random.Generator
    ) -> None:
        self._is_wide = entries.is_wide
        self._min_noise_variance, self._rng = min_noise_variance, rng
        self._entries = entries = entries.transpose_if_wide()
        # Each entry's value, and the cavity correction, variance and residual of its prediction.
        self._messages = np.zeros((len(entries), 4), entries.values.dtype)
        self._messages[:, 0], self._messages[:, 2] = entries.values, 1
        self._left = _FactorPosterior(entries.rows, entries.values.dtype)
        self._right = _FactorPosterior(entries.cols, entries.values.dtype)
        # Any fit predicts a row of zeros, whose error of zero would dominate a geometric mean.
        weights = entries.rows.entry_counts * (entries.rows.sum_rows(np.abs(entries.values)) > 0)
        self._row_weights = weights / weights.sum()
        self._noise_variance, self.typical_holdout_mse = max(0.1, min_noise_variance), 1.0

    @property
    def rank(self) -> int:
        """The number of components, significant or not."""
        return int(self._left.means.shape[1])

    def is_coherent(self) -> bool:
        """Test whether a few rows or columns dominate a component (Candès and Recht, 2009)."""
        for factor in self._left, self._right:
            leverages = np.abs(factor.means) ** 2 @ (1 / factor.second_moments.diagonal().real)
            if leverages.max() > CONFIG.max_coherence * (
                leverages.mean() + math.log(len(leverages))
            ):
                return True
        return False

    def add_components(self, count: int) -> None:
        """Add `count` random components, whose prior variances sum to the holdout MSE."""
        (rows, cols), std = self._entries.shape, CONFIG.initial_std
        means = add_noise(np.zeros((cols, count), self._right.means.dtype), std, self._rng)
        self._right.append_components(means, 1 - std**2)
        self._left.append_components(np.zeros((rows, count)), self.typical_holdout_mse / count)

    def initialize_from_fit(self, start: FactoredFit) -> None:
        """Center the posterior on `start`, with a variance proportional to its MSE."""
        start, (rows, cols) = start.transpose_if(self._is_wide), self._entries.shape
        mse = start.compute_mse(self._entries) + 1e-40
        self._noise_variance = self.typical_holdout_mse = self._messages[:, 2] = mse
        left, singular_values, right = compute_thin_svd(start.left, start.right)
        scale, identity = math.sqrt(cols), np.eye(start.rank, dtype=left.dtype)
        covariance = mse * identity * rows / len(self._entries)
        self._left.set_rows(left * singular_values / scale, covariance)
        self._right.set_rows(right.T * scale, 1e-6 * identity)

    def run_sweep(self, *, is_iterative: bool) -> None:
        """Update each row, then each column, and then the errors and the noise variance."""
        entries, noise_variance = self._entries, self._noise_variance
        self.is_iterative = is_iterative
        by_row = self._left.update_rows(self._right, self._messages, noise_variance, is_iterative)
        by_column = self._right.update_rows(
            self._left, self._messages, noise_variance, is_iterative
        )
        self.explained_variances = self._rotate_to_svd_basis()
        log_mses = np.log(by_row[:, 0] / entries.rows.entry_counts + 1e-100)
        self.typical_holdout_mse = typical_mse = math.exp(self._row_weights @ log_mses)
        means = by_column.sum(axis=0) / len(entries)
        self.holdout_mse, weighted_mse, precision, self.training_mse = means
        statistics, axis = (by_row, entries.rows) if self._is_wide else (by_column, entries.cols)
        self._holdout_rmse = np.sqrt(statistics[:, 0] / axis.entry_counts)
        # The fixed point is the noise variance that maximizes the holdout errors' likelihood.
        min_change, max_change = CONFIG.noise_change_range
        self._noise_variance = max(
            noise_variance * min(max(weighted_mse / precision, min_change), max_change),
            CONFIG.min_noise_fractions[0] * typical_mse,
            CONFIG.min_noise_fractions[1] * self.training_mse,
            self._min_noise_variance,
            1e-40,
        )
        snrs = self.explained_variances / max(typical_mse, self._noise_variance)
        self.component_snrs = snrs * len(entries) / sum(entries.shape)

    def _rotate_to_svd_basis(self) -> FloatArray:
        """Decorrelate the components, with all scale on the left; return `explained_variances`."""
        left, right = (
            np.linalg.cholesky(factor.second_moments, upper=True)
            for factor in (self._left, self._right)
        )
        _, singular_values, rotation = np.linalg.svd(left @ right.T)
        left_fractions = self._left.change_basis(right.T @ conjugate_transpose(rotation))
        right_fractions = self._right.change_basis(np.linalg.solve(right, rotation.T))
        return np.asarray(singular_values**2 * left_fractions * right_fractions)

    def find_significant_components(self, mse_tolerance: float) -> BoolArray:
        """Mark the components that fit more than noise or convergence error."""
        # One that fits only noise converges below this SNR, which is higher in a small matrix.
        min_snr = 0.1 + 4 / math.sqrt(math.prod(self._entries.shape))
        min_variance = CONFIG.min_component_ratio * min(mse_tolerance, self.typical_holdout_mse)
        return (self.component_snrs > min_snr) & (self.explained_variances > min_variance)

    def extract_fit(self, is_selected: BoolArray) -> FactoredFit:
        """Return the posterior mean of the selected components. The others count as noise."""
        left, right = self._left, self._right
        variances = left.covariance * (right.second_moments - right.covariance)
        variances += right.covariance * left.second_moments
        return FactoredFit(
            left.means[:, is_selected],
            right.means[:, is_selected],
            holdout_rmse=self._holdout_rmse,
            holdout_residuals=self._messages[:, 3].copy(),
            noise_variance=self._noise_variance + self.explained_variances[~is_selected].sum(),
            is_approximate=self.is_iterative,
            posterior_rmse=math.sqrt(abs(variances[is_selected][:, is_selected].sum())),
            solver="belief_propagation",
        ).transpose_if(self._is_wide)
