"""Selection of the noise model for a result, from its counts, its errors or its residual."""

__lazy_modules__ = ["scipy.special"]

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.special

from thinrank.core.arrays import FloatArray
from thinrank.tomography.design import PauliDesign
from thinrank.tomography.noise import (
    BinomialNoise,
    GaussianNoise,
    MultinomialNoise,
    Noise,
    compute_nominal_variances,
    estimate_binomial_variances,
    find_common_shots,
    find_shots_from_errors,
)
from thinrank.tomography.spiked_model import CONFIG as MODEL_CONFIG
from thinrank.tomography.spiked_model import count_spiked_dof, select_factor

if TYPE_CHECKING:
    from thinrank.tomography.state_result import StateResult


@dataclasses.dataclass(frozen=True)
class ShotInferenceConfig:
    """When expectations without errors count as means of the shots that their spacing implies.

    All are heuristic. They guard against exact or rounded values, which are evenly spaced too.
    """

    min_distinct_values: int = 5
    significance: float = 1e-3
    """The p-value at which the residual refutes the shot count."""


CONFIG = ShotInferenceConfig()


class NoiseEstimate(NamedTuple):
    """A noise model, and how well it is known."""

    noise: Noise
    dof: float = math.inf
    """The degrees of freedom behind a variance that was estimated from the residual."""
    ambiguous_variance: float = 0.0
    """The part of such a variance that a state of high rank could explain as well."""


def _create_binomial_estimate(
    values: FloatArray, shots: FloatArray, fitted: FloatArray
) -> NoiseEstimate:
    variances = estimate_binomial_variances(values, shots, fitted)
    return NoiseEstimate(BinomialNoise(shots, variances))


def _infer_shots(values: FloatArray, variance: float, dof: int) -> int | None:
    """Return the shot count that the spacing of `values` implies, unless `variance` refutes it."""
    if len(np.unique(values)) < CONFIG.min_distinct_values or not (
        shots := find_common_shots(values)
    ):
        return None
    chi_square = dof * variance * shots / max(float(np.mean(1 - values**2)), 1 / shots)
    if scipy.special.chdtr(dof, chi_square) < CONFIG.significance:
        return None
    # A larger residual may come from the state, unless rounding to decimals explains the spacing.
    is_decimal = str(shots).rstrip("0") == "2"
    is_refuted = is_decimal and scipy.special.chdtrc(dof, chi_square) < CONFIG.significance
    return None if is_refuted else shots


def _estimate_unknown_noise(result: "StateResult", fitted: FloatArray) -> NoiseEstimate | None:
    values, design = result.pauli_data.values, PauliDesign(result.pauli_data.operator)
    if result.noise_std == 0 and result.reliable:
        return NoiseEstimate(GaussianNoise(0 * values, 0 * values))
    factor = select_factor(design, values, np.ones(len(values)), result.matrix, None, 0.0)
    dof = len(values) - count_spiked_dof(factor.shape[1], design.size)
    if dof <= MODEL_CONFIG.min_residual_dof and not factor.size:
        return None
    variance = float(np.sum((values - design.measure(factor @ factor.conj().T)) ** 2)) / dof
    if shots := _infer_shots(values, variance, dof):
        return _create_binomial_estimate(values, np.full(len(values), float(shots)), fitted)
    # Only negative eigenvalues prove that there is noise, and the solver's estimate rests on them.
    proven = result.noise_std**2 if np.isfinite(result.noise_std) else 0.0
    variances = np.full(len(values), variance)
    return NoiseEstimate(GaussianNoise(variances, variances), dof, max(variance - proven, 0))


def find_inferred_shots(result: "StateResult") -> int | None:
    """Return the shot count that `estimate_noise` infers from the spacing of the values, if any."""
    _, values, stds, _ = result.pauli_data
    if stds is not None or not len(values) or not (shots := find_common_shots(values)):
        return None
    estimate = estimate_noise(result)
    return shots if estimate and isinstance(estimate.noise, BinomialNoise) else None


def estimate_noise(result: "StateResult") -> NoiseEstimate | None:
    """Return the noise of the expectations behind `result`, or None if nothing determines it."""
    operator, values, stds, counts = result.pauli_data
    if not len(values):
        return None
    fitted = PauliDesign(operator).measure(result.matrix)
    if counts is not None:
        return NoiseEstimate(MultinomialNoise(counts, values, fitted))
    if stds is None:
        return _estimate_unknown_noise(result, fitted)
    if (shots := find_shots_from_errors(values, stds)) is not None:
        return _create_binomial_estimate(values, shots, fitted)
    nominal = compute_nominal_variances(values, stds) if stds.any() else stds
    return NoiseEstimate(GaussianNoise(nominal, stds**2))
