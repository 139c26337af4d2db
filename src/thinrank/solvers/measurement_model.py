"""Whitened measurements of a dense batch, the record of a fit to them, and rank selection."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    Shape,
    compute_row_scales,
    compute_squared_norms,
    conjugate,
    replace_nan_with_zero,
)
from thinrank.core.threads import estimate_svd_flops, run_interruptibly
from thinrank.diagnostics.identifiability import is_fit_significant
from thinrank.linalg.spectrum import compute_spectrum
from thinrank.operators.base import Operator
from thinrank.operators.whitening import ROUNDING_ULPS, WhitenedOperator, whiten_operator


@dataclasses.dataclass(frozen=True)
class RankSelectionConfig:
    """How the dense solvers choose among fits. All are heuristic, unless a field says otherwise."""

    dof_penalty: float = 3
    """The noise variances that a component must explain for each of its degrees of freedom. Pure
    noise explains about 2, and the optimal hard threshold corresponds to 8/3."""
    max_ranks_past_best: int = 2
    """The greedy rank increase stops this far above a significant minimum of the criterion."""
    min_criterion_gain: float = 0.3
    """By which least squares must beat OAMP, whose shrinkage increases its residual."""
    residual_slack: float = 20
    """The factor by which an exact fit may exceed the tolerance after truncation or projection."""
    uniqueness_sample_size: int = 8
    """The exact fits of each chunk whose uniqueness is tested while solving."""
    max_search_weights: int = 2**20
    """Measurements times entries. Above it, Gauss-Newton needs evidence of an exact fit."""
    max_search_variance: float = 3e-3
    """That evidence: a residual variance below this fraction of the signal power."""
    max_ranks_without_gain: int = 8
    """For a large matrix, the greedy rank increase stops this far above any minimum."""


RANK_CONFIG = RankSelectionConfig()


def is_large(shape: Shape) -> bool:
    """Whether a matrix of this shape is better completed by its entries than as a dense array."""
    return math.prod(shape) > 64 * 64


def count_model_dof(rank: Any, shape: Shape) -> Any:
    """Count the degrees of freedom of a matrix of `rank` and `shape`."""
    return rank * (sum(shape) - rank)


def compute_mse_tolerance(precision: float, tolerance: float) -> float:
    """Compute the mean squared residual of an exact fit, for measurements of unit power."""
    return tolerance**2 + (ROUNDING_ULPS * precision) ** 2


class WhitenedBatch(NamedTuple):
    """Whitened measurements in double precision, each problem divided by its `scale`."""

    values: FloatArray
    """(count, k), with zero where a measurement is missing."""
    observed_mask: FloatArray
    """(count, k) of 0 and 1, or (count, 1) of ones if none is missing."""
    counts: FloatArray
    """The number of independent measurements."""
    scale: FloatArray


class BatchFit(NamedTuple):
    """An estimate for each problem. `matrices` is normalized until the solver returns it."""

    matrices: FloatArray
    rank: IndexArray
    iterations: IndexArray
    is_exact: BoolArray
    noise_variance: FloatArray
    """The squared residual under `noise_weights` per residual degree of freedom.

    For an exact fit it is the convergence error, under `exact_weights` per degree of freedom.
    """
    noise_std: FloatArray
    """The square root of `noise_variance`, in the data's units."""
    is_accepted: BoolArray
    """Whether the residual is too small for chance. It is `is_exact` until the solver returns."""
    solver: np.ndarray[Any, Any]
    """The name of the algorithm behind each estimate."""


@dataclasses.dataclass(frozen=True)
class MeasurementModel:
    """An operator, and how closely its measurements can be expected to fit."""

    operator: Operator
    precision: float
    """The machine epsilon of the measurements before conversion."""
    tolerance: float

    @functools.cached_property
    def whitened(self) -> WhitenedOperator:
        """The operator with orthonormal rows."""
        flop_count = estimate_svd_flops(self.operator.n_measurements, math.prod(self.shape))
        return run_interruptibly(whiten_operator, self.operator, flop_count=flop_count)

    @functools.cached_property
    def whitened_weights(self) -> tuple[FloatArray, FloatArray]:
        """Each whitened measurement's weights, stacked: (k * rows, cols), and transposed."""
        dtype = complex if self.operator.is_complex else float
        weights = conjugate(self.whitened.basis.spread(np.eye(self.whitened.rank, dtype=dtype)))
        return weights.reshape(-1, self.shape[1]), weights.mT.reshape(-1, self.shape[0])

    @property
    def shape(self) -> Shape:
        """The matrices' shape."""
        return self.operator.shape

    @property
    def is_invertible(self) -> bool:
        """Whether the measurements determine every entry, at any rank."""
        has_full_rank = self.whitened.rank == math.prod(self.shape)
        return has_full_rank and self.whitened.is_orthonormal and not self.operator.has_gaps

    @functools.cached_property
    def is_mask(self) -> bool:
        """Whether some entries may have no weight in any measurement."""
        return self.operator.has_gaps or not self.operator.support().all()

    @property
    def is_costly(self) -> bool:
        """Whether the operator is so large that a search for an exact fit takes seconds."""
        return self.whitened.rank * math.prod(self.shape) > RANK_CONFIG.max_search_weights

    @property
    def rounding_variance(self) -> float:
        """The variance of the rounding error on the least noisy measurement."""
        return (ROUNDING_ULPS * self.precision) ** 2

    @property
    def mse_tolerance(self) -> float:
        """The mean square of an exact fit's residual, under `exact_weights`."""
        return compute_mse_tolerance(self.precision, self.tolerance)

    @functools.cached_property
    def exact_weights(self) -> FloatArray | float:
        """Weights that are uniform, except where whitening amplifies rounding error."""
        gains = self.whitened.noise_gains
        return (
            1.0
            if gains is None
            else np.sqrt(self.mse_tolerance / (self.tolerance**2 + self.rounding_variance * gains))
        )

    @functools.cached_property
    def noise_weights(self) -> FloatArray | float:
        """Weights that undo the whitening, so that noise is the same on every measurement."""
        return 1.0 if self.whitened.noise_gains is None else self.whitened.noise_gains**-0.5

    def estimate_noise_bound(self, residual: FloatArray) -> FloatArray:
        """Bound the noise variance, from the tenth of the measurements with the highest gains.

        It is zero unless whitening amplifies their variance at least 100 times.
        """
        gains, tail_count = self.whitened.noise_gains, max(self.whitened.rank // 10, 3)
        if gains is None or len(gains) <= tail_count or gains[-tail_count] < 100:
            return np.zeros(len(residual))
        return np.asarray(
            compute_squared_norms(residual[:, -tail_count:] / np.sqrt(gains[-tail_count:]))
            / tail_count
        )

    def compute_robust_weights(self, batch: WhitenedBatch) -> FloatArray:
        """Compute `exact_weights`, reduced where amplified noise may exceed the signal."""
        gains = self.whitened.noise_gains
        noise_ratio = (
            0.0 if gains is None else self.estimate_noise_bound(batch.values)[:, None] * gains
        )
        return np.asarray(batch.observed_mask * self.exact_weights / np.sqrt(1 + noise_ratio))

    def whiten_batch(self, measurements: FloatArray) -> WhitenedBatch:
        """Whiten and normalize `measurements` of shape (count, m)."""
        values = measurements.astype(np.result_type(measurements, np.float64))
        observed_mask = np.ones((len(values), 1))
        if self.operator.has_gaps:
            values, observed_mask = replace_nan_with_zero(values), (~np.isnan(values)).astype(float)
        values = self.whitened.whiten_measurements(values)
        counts = observed_mask.mean(axis=1) * self.whitened.rank
        gains = np.zeros(0) if self.whitened.noise_gains is None else self.whitened.noise_gains
        scale = compute_row_scales(values, gains) / np.maximum(
            observed_mask.mean(axis=1, keepdims=True), 1e-9
        )
        return WhitenedBatch(values / scale, observed_mask, counts.round(), scale[:, 0])

    def is_exact(self, residual: FloatArray, counts: Any) -> BoolArray:
        """Whether residuals are within the tolerance."""
        weighted = residual if self.whitened.noise_gains is None else residual * self.exact_weights
        return np.asarray(compute_squared_norms(weighted) <= self.mse_tolerance * counts)

    def compute_unwhitened_squared_norms(self, residual: FloatArray) -> FloatArray:
        """Compute the squared norms that `residual` had before whitening."""
        weighted = residual if self.whitened.noise_gains is None else residual * self.noise_weights
        return np.asarray(compute_squared_norms(weighted))

    def evaluate_fit(
        self,
        batch: WhitenedBatch,
        matrices: FloatArray,
        rank: IndexArray,
        iterations: IndexArray,
        solver: str,
    ) -> BatchFit:
        """Create a `BatchFit` of estimates whose rank is known."""
        residual = (batch.values - self.whitened.basis.measure(matrices)) * batch.observed_mask
        model_dof = count_model_dof(rank, self.shape)
        residual_dof = batch.counts - model_dof
        is_exact = self.is_exact(residual / RANK_CONFIG.residual_slack, batch.counts) & (
            residual_dof > 0
        )
        squared_norm = np.where(
            is_exact,
            compute_squared_norms(residual * self.exact_weights),
            self.compute_unwhitened_squared_norms(residual),
        )
        dof = np.maximum(np.where(is_exact, model_dof, residual_dof), 1)
        variance, names = squared_norm / dof, np.full(len(rank), solver, object)
        noise_std = np.sqrt(variance) * batch.scale
        return BatchFit(
            matrices, rank, iterations, is_exact, variance, noise_std, is_exact.copy(), names
        )

    def truncate_to_numerical_rank(
        self, batch: WhitenedBatch, matrices: FloatArray, iterations: IndexArray, solver: str
    ) -> BatchFit:
        """Create a `BatchFit`, without the singular values at the level of convergence error."""
        spectrum = compute_spectrum(matrices)
        is_kept = spectrum.values > 10 * math.sqrt(self.mse_tolerance * math.prod(self.shape))
        matrices = spectrum.apply_gains(is_kept.astype(float))
        return self.evaluate_fit(batch, matrices, is_kept.sum(axis=1), iterations, solver)

    def compute_signal_power(self, batch: WhitenedBatch) -> FloatArray:
        """Compute the measurements' mean square, on the scale of `BatchFit.noise_variance`."""
        return np.asarray(
            self.compute_unwhitened_squared_norms(batch.values) / np.maximum(batch.counts, 1)
        )

    def is_significant(self, batch: WhitenedBatch, fit: BatchFit) -> BoolArray:
        """`is_fit_significant` for a fit whose measurements may differ in their noise."""
        model_dof, weights = count_model_dof(fit.rank, self.shape), np.square(self.noise_weights)
        snr = self.compute_signal_power(batch) / np.mean(weights) / fit.noise_variance
        return is_fit_significant(np.outer(snr, weights), batch.counts, model_dof)

    def score_rank(self, batch: WhitenedBatch, fit: BatchFit) -> FloatArray:
        """`compute_rank_criterion` for a fit of integer ranks."""
        return compute_rank_criterion(
            fit.noise_variance, batch.counts - count_model_dof(fit.rank, self.shape)
        )


def compute_rank_criterion(noise_variance: FloatArray, residual_dof: FloatArray) -> FloatArray:
    """Compute a generalized cross-validation score for rank selection; lower is better.

    `noise_variance` is the residual sum of squares divided by `residual_dof`.
    """
    penalty = (RANK_CONFIG.dof_penalty - 1) * np.log(np.maximum(residual_dof, 1e-9))
    score = np.log(noise_variance + 1e-300) - penalty
    return np.asarray(np.where(residual_dof > 0, score, np.inf))
