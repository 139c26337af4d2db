"""Split a residual into measurement noise and the tail of the spectrum.

The tail is modelled as a matrix of independent entries with variance t, so whitened measurement i
has the variance t + σ² gᵢ, with gᵢ its noise gain. The method is restricted maximum likelihood
(REML) for these two variance components, with the leverages held fixed, and a prior on t.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray, compute_squared_norms
from thinrank.solvers.measurement_model import MeasurementModel, WhitenedBatch


@dataclasses.dataclass(frozen=True)
class VarianceConfig:
    """The grid and the prior of the ratio t / σ². All are heuristic."""

    log_ratio_grid: tuple[float, float, float] = (-10, 70, 0.4)
    """Start, stop and step. At the stop, the noise is rounding error in double precision."""
    log_tail_std: float = 0.7
    """The scale of the Student-t prior on log t, about its extrapolated value."""
    prior_dof: float = 4
    noise_prior_exponent: float = 0.3
    """The prior of the ratio decays with this power, since most data has some noise."""
    negligible_noise_variance: float = 1e-8
    """Relative to the signal. A lower one is zero, unless it has `min_noise_evidence` in nats."""
    min_noise_evidence: float = 8
    given_noise_dof: float = 1e6
    """The weight of a noise level that the caller gives."""
    min_redundant_count: int = 5
    """The measurements in excess of the entries from which the noise variance is estimated."""


VARIANCE_CONFIG = VarianceConfig()


class NoiseEvidence(NamedTuple):
    """An estimate of σ² that is independent of the fit, and its degrees of freedom, or zero."""

    variance: FloatArray
    dof: FloatArray


def find_noise_evidence(
    model: MeasurementModel, measurements: FloatArray, batch: WhitenedBatch, noise_std: float | None
) -> NoiseEvidence:
    """Take the noise variance from `noise_std`, or from an overdetermined operator's residual."""
    whitened, ones = model.whitened, np.ones(len(measurements))
    if noise_std is not None:
        variance = np.minimum(noise_std * whitened.scale / batch.scale, 1e6) ** 2
        return NoiseEvidence(variance, ones * VARIANCE_CONFIG.given_noise_dof)
    redundant_count = model.operator.n_measurements - whitened.rank
    if not model.is_invertible or redundant_count < VARIANCE_CONFIG.min_redundant_count:
        return NoiseEvidence(0 * ones, 0 * ones)
    fitted = model.operator.measure(whitened.basis.spread(batch.values))
    residuals = (measurements / batch.scale[:, None] - fitted) * whitened.scale
    variance = compute_squared_norms(residuals) / redundant_count
    return NoiseEvidence(
        np.where(variance > model.mse_tolerance, variance, 0), ones * redundant_count
    )


def compute_precision(
    model: MeasurementModel, batch: WhitenedBatch, tail: FloatArray, noise: FloatArray
) -> FloatArray:
    """Compute 1 / (t + σ² gᵢ) for each measurement, or zero if it is missing."""
    gains = 1.0 if model.whitened.noise_gains is None else model.whitened.noise_gains
    variances = tail[:, None] + noise[:, None] * gains
    return np.broadcast_to(batch.observed_mask / variances, batch.values.shape)


class VarianceEstimator:
    """The estimator for one operator."""

    def __init__(self, model: MeasurementModel) -> None:
        gains = model.whitened.noise_gains
        self.gains = np.ones(1) if gains is None else gains
        self._min_noise_variance = (model.precision / 2) ** 2 * np.mean(1 / self.gains)  # Rounding.
        self._log_ratios = np.arange(*VARIANCE_CONFIG.log_ratio_grid)
        variances = self.gains[:, None] + np.exp(self._log_ratios)
        self._precisions, self._log_variances = 1 / variances, np.log(variances)

    def estimate_variances(
        self,
        residual: FloatArray,
        residual_dof: FloatArray,
        expected_tail: FloatArray,
        evidence: NoiseEvidence,
    ) -> tuple[FloatArray, FloatArray]:
        """Return t and σ². `residual_dof` is one minus each measurement's leverage."""
        squares, log_ratios = np.abs(residual) ** 2 + 1e-60, self._log_ratios
        if len(self.gains) == 1:
            squares, residual_dof = (x.sum(axis=1, keepdims=True) for x in (squares, residual_dof))
        total_dof = np.maximum(residual_dof.sum(axis=1) + evidence.dof, 1e-3)
        known_sum = evidence.dof * evidence.variance
        # At each ratio, σ² has a closed form.
        log_noise = np.log((squares @ self._precisions + known_sum[:, None]) / total_dof[:, None])
        log_likelihood = -(total_dof[:, None] * log_noise + residual_dof @ self._log_variances) / 2
        log_tail = log_noise + log_ratios
        # The tail cannot exceed its value without noise.
        max_tail = squares.sum(axis=1) / np.maximum(residual_dof.sum(axis=1), 1e-3)
        center = np.clip(np.log(expected_tail + 1e-300), log_tail[:, 0], np.log(max_tail))
        deviation = (log_tail - center[:, None]) / VARIANCE_CONFIG.log_tail_std
        log_posterior = (
            log_likelihood
            - (VARIANCE_CONFIG.prior_dof + 1)
            / 2
            * np.log1p(deviation**2 / VARIANCE_CONFIG.prior_dof)
            - VARIANCE_CONFIG.noise_prior_exponent * np.logaddexp(0, log_ratios)
        )
        weights = np.exp(log_posterior - log_posterior.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        is_noiseless = (
            np.vecdot(weights, log_noise) < np.log(VARIANCE_CONFIG.negligible_noise_variance)
        ) & (
            log_likelihood[:, -1] > log_likelihood.max(axis=1) - VARIANCE_CONFIG.min_noise_evidence
        )
        # Only an ill-conditioned operator can detect so little noise.
        is_noiseless &= self.gains[-1] * VARIANCE_CONFIG.negligible_noise_variance > max_tail
        ratio = np.exp(np.where(is_noiseless, log_ratios[-1], weights @ log_ratios))
        noise = ((squares / (self.gains + ratio[:, None])).sum(axis=1) + known_sum) / total_dof
        return noise * ratio, np.maximum(noise, self._min_noise_variance)
