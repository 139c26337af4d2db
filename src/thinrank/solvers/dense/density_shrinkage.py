"""Eigenvalue shrinkage of a least-squares density matrix, and the error of the result.

The fit plus a multiple of its gradient is the true matrix plus nearly white noise, as at a fixed
point of vector approximate message passing. Stein's correction for eigenvalue repulsion, with
isotonic regression, then shrinks the eigenvalues of that matrix.
"""

__lazy_modules__ = ["scipy.optimize"]

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.optimize

from thinrank.core.arrays import FloatArray


@dataclasses.dataclass(frozen=True)
class DensityShrinkageConfig:
    """All are heuristic, from simulated states of 1 to 6 qubits."""

    max_dof_ratio: float = 0.85
    """Effective degrees of freedom per measurement, from which the error is not estimable."""
    max_bulk_radius: float = 2.2
    """Of pooled eigenvalues, in their standard deviations. The semicircle law gives 2."""
    bulk_variance_slack: float = 1.3
    """The factor by which a bulk's variance may exceed an estimated noise variance. The estimate
    comes from negative eigenvalues, so a depolarized state lowers it."""
    max_refit_step: float = 0.4
    """The relative change in the leading eigenvalue, over the Frobenius norm of the error. It
    bounds the increase of that norm at 8%."""
    risk_margin: float = 2.0
    """The standard deviations by which Stein's unbiased risk estimate must exceed the Bayes risk
    to replace it."""
    min_unresolved_fraction: float = 0.1
    """Of the unmeasured squared norm, the part that counts as error in a rejected fit."""
    max_mixing_rank: int = 8
    """The leading eigenvectors whose mixtures are tested for identifiability."""
    min_mixing_trace: float = 0.5
    """The sum of their eigenvalues, below which the state is too mixed for that test."""
    min_mixing_gain: float = 0.1
    """The measured fraction of a mixing direction, over the sampling rate, that identifies it."""


SHRINKAGE_CONFIG = DensityShrinkageConfig()


class Debiasing(NamedTuple):
    """The linear response of a least-squares fit to its measurements."""

    dof_fraction: float
    """The effective degrees of freedom per matrix entry."""
    leverages: FloatArray
    """The derivative of each fitted measurement with respect to its own value."""
    step_size: float
    """The multiple of the weighted gradient that removes the fit's bias."""


def solve_debiasing(
    eigenvalues: FloatArray, dual_eigenvalues: FloatArray, weights: FloatArray
) -> Debiasing:
    """Solve for the response of a fit, whose null space has the multipliers `dual_eigenvalues`."""
    kept, entry_count = eigenvalues[eigenvalues > 0, None], len(eigenvalues) ** 2
    rate, dual_eigenvalues = len(weights) / entry_count, dual_eigenvalues.clip(0)
    max_fraction = SHRINKAGE_CONFIG.max_dof_ratio * rate if rate < 1 else 1 - 1 / entry_count
    # Each iteration takes one fixed-point step towards leverages that sum to the model's dof.
    is_uniform, precision = weights.min() == weights.max(), float(weights.mean())
    step_size, leverage_odds = 1 / rate / precision, weights / precision
    for _ in range(1 if is_uniform and rate == 1 else 8):
        rotation_dof = np.sum(kept / (kept + step_size * dual_eigenvalues))
        model_dof = len(kept) ** 2 + 2 * rotation_dof - 1
        fraction = min(max(float(model_dof) / entry_count, 1e-9), max_fraction)
        mean_leverage = fraction / rate
        if is_uniform:
            step_size = (1 - fraction) / (rate - fraction) / precision
            continue
        current = float(np.mean(leverage_odds / (1 + leverage_odds)))
        leverage_odds *= mean_leverage / (1 - mean_leverage) * (1 - current) / current
        step_size = leverage_odds[0] / weights[0] * (1 - fraction) / fraction
    if is_uniform:
        return Debiasing(fraction, np.full(len(weights), mean_leverage), step_size)
    return Debiasing(fraction, leverage_odds / (1 + leverage_odds), step_size)


def compute_debiased_variance(
    debiasing: Debiasing, squared_residuals: FloatArray, noise_variances: FloatArray, rate: float
) -> float:
    """Compute the variance of an entry of the debiased matrix, at the sampling rate `rate`."""
    leverages = debiasing.leverages
    squared_gains = (leverages / leverages.mean() / rate) ** 2
    noise_term = float(squared_gains @ noise_variances) / len(leverages) * rate
    if (amplification := float(squared_gains.mean()) * rate - 1) < 1e-9:
        return noise_term
    # Leave-one-out residuals hold the noise and the error of the fit to the other measurements.
    excess = squared_residuals / (1 - leverages) ** 2 - noise_variances
    return noise_term + amplification * max(float(np.average(excess, weights=squared_gains)), 0)


def _find_bulk_size(values: FloatArray, variance: float) -> int:
    """Count the smallest of ascending eigenvalues that are one value plus noise, or return 0."""
    counts = np.arange(1, len(values) + 1)
    means = values.cumsum() / counts
    variances = (values**2).cumsum() / counts - means**2
    size = int(counts[variances <= variance * (counts + 3)].max(initial=0))
    bulk_std = (variance * size) ** 0.5
    is_bulk = (
        size > max(len(values) / 2, 2)
        and values[size - 1] - means[size - 1] < SHRINKAGE_CONFIG.max_bulk_radius * bulk_std
        and (size == len(values) or values[size] - values[size - 1] > bulk_std / 2)
    )
    return size if is_bulk else 0


def apply_stein_correction(
    values: FloatArray, variance: float, *, is_variance_known: bool
) -> FloatArray:
    """Remove from ascending eigenvalues the repulsion due to white noise of `variance`."""
    spacings, smoothing = values[:, None] - values, variance * len(values) ** (1 / 3)
    corrected = values - 2 * variance * (spacings / (spacings**2 + (smoothing + 1e-300))).sum(1)
    size = _find_bulk_size(values, variance)
    if not size and not is_variance_known:
        # A bulk of all the eigenvalues would have no gap to confirm it.
        size = _find_bulk_size(values, variance * SHRINKAGE_CONFIG.bulk_variance_slack) % len(
            values
        )
    if size:
        corrected[:size] = corrected[:size].mean()
    return np.asarray(scipy.optimize.isotonic_regression(corrected).x)


def estimate_shrinkage_mse(values: FloatArray, shrunk: FloatArray, variance: float) -> float:
    """Estimate an entry's MSE, where `shrunk` replaces the eigenvalues `values` of a noisy matrix.

    The Bayes risk is `variance` times the divergence of the shrinkage. Stein's unbiased risk
    estimate is far noisier, but also counts the true spread of pooled eigenvalues.
    """
    size, spacings = len(values), values[:, None] - values
    slopes = ((shrunk[:, None] - shrunk) * spacings / (spacings**2 + 1e-300)).clip(0, 1)
    level_count = max(int(np.count_nonzero(np.diff(shrunk) > 1e-12)), 1)
    divergence = float(slopes.sum()) + level_count
    change = values - shrunk
    squared_change = float(change @ change - change.sum() ** 2 / size)
    margin = SHRINKAGE_CONFIG.risk_margin * 2**0.5 * size
    stein_risk = squared_change + variance * (2 * divergence - size**2 + 1 - margin)
    return min(max(variance * divergence, stein_risk) / size**2, variance)


def move_leading_eigenvalue(shrunk: FloatArray, target: float, mse: float) -> FloatArray:
    """Move the last of `shrunk` towards `target`, and rescale the others to keep the trace at 1.

    Shrinkage minimizes the squared error, which biases the overlap with the true leading
    eigenvector. The eigenvalue before shrinkage does not, and costs error only at second order.
    """
    size, leading = len(shrunk), float(shrunk[-1])
    if size == 1:
        return shrunk
    # Only an eigenvalue of more than twice the next one moves.
    limit = SHRINKAGE_CONFIG.max_refit_step * max(leading - 2 * shrunk[-2], 0) * size * mse**0.5
    moved = min(max(target, leading - limit, 1 / size), leading + limit, 1.0)
    # Added weight is spread evenly, since the data do not resolve its direction.
    if moved < leading:
        result = shrunk + (leading - moved) / (size - 1)
    else:
        result = shrunk * ((1 - moved) / max(1 - leading, 1e-300))
    result[-1] = moved
    return result
