"""Fidelity and purity of the measured state, without the bias of a reconstruction."""

import math
from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.errors import InputError
from thinrank.core.progress import resume_progress
from thinrank.core.threads import serial_blas
from thinrank.results.result import Result
from thinrank.tomography.bounds import CONFIG, StateBounds
from thinrank.tomography.linear_inversion import LinearInversion
from thinrank.tomography.metrics import factorize_state, fidelity, purity
from thinrank.tomography.mixed_fidelity import estimate_mixed_fidelity
from thinrank.tomography.noise_estimation import NoiseEstimate, estimate_noise
from thinrank.tomography.state_result import StateResult

_MAX_STANDARD_ERROR = 0.5  # That of any quantity from 0 to 1.
_ROUNDING_ERROR = 1e-6
_MIN_PURE_WEIGHT = 1 - 1e-6  # A target's other eigenvalues below this are rounding error.


def _check_result(result: Any) -> StateResult:
    if not isinstance(result, StateResult):
        raise InputError(
            "The result must come from tomography.reconstruct, which keeps the measurements, not "
            f"be a {type(result).__name__}; use fidelity or purity for a state alone."
        )
    return result


def _find_trivial_error(result: StateResult, noise: NoiseEstimate | None) -> float | None:
    """Return NaN if the noise is unknown, 0 if the state is exact, and otherwise None."""
    if noise is None:
        return math.nan
    is_exact = not noise.noise.nominal_variances.any() and result.reliable
    return 0.0 if is_exact and result.error_estimate == 0 else None


def _estimate_noisy_fidelity(
    result: StateResult, noise: NoiseEstimate, factor: FloatArray, plug_in: float
) -> tuple[float, float]:
    """Use the model of the unmeasured strings where it applies, and otherwise their bounds."""
    target, is_pure = factor @ factor.conj().T, factor.shape[1] == 1
    inversion = LinearInversion(result, noise, target)
    bounds = StateBounds(inversion.design, inversion.values, noise.noise)
    is_measured = inversion.is_complete or (
        is_pure and np.linalg.norm(inversion.design.remove_measured(target)) < 1e-10
    )
    if is_measured or not bounds.has_few_strings or bounds.has_representative_sample(target):
        if is_pure:
            value, error, noise_error = inversion.estimate_overlap(target)
        else:
            value, error = estimate_mixed_fidelity(inversion, factor)
            noise_error = error
        tolerance = CONFIG.max_noise_score * noise_error + _ROUNDING_ERROR
        if is_measured or -tolerance <= value <= 1 + tolerance:
            is_sampled = is_measured or bounds.has_all_letters
            return (value, error) if is_sampled else bounds.bound_fidelity(value, target)
    return bounds.bound_fidelity(plug_in, target)


def _estimate_noisy_purity(result: StateResult, noise: NoiseEstimate) -> tuple[float, float]:
    """Use the model of the unmeasured strings where it applies, and otherwise their bounds."""
    inversion = LinearInversion(result, noise)
    bounds = StateBounds(inversion.design, inversion.values, noise.noise)
    if not bounds.has_few_strings:
        value, error, noise_error = inversion.estimate_purity()
        tolerance = CONFIG.max_noise_score * noise_error + _ROUNDING_ERROR
        if inversion.is_complete or value <= 1 + tolerance:
            value = max(value, bounds.measured_purity - tolerance)
            return (value, error) if bounds.has_all_letters else bounds.bound_purity(value)
    return bounds.bound_purity(purity(result))


def estimate_fidelity(result: Result, target: Any) -> tuple[float, float]:
    """Estimate the fidelity of the measured state with `target`, and its standard error.

    Parameters
    ----------
    result : Result
        From `reconstruct`.
    target : array of shape (d, d) or (d,), or Result
        A density matrix or a state vector, which is taken as exact. A vector is normalized first.

    Returns
    -------
    value : float
        Not clipped, since that would bias it: noise can take it below 0 or above 1. With too
        few Pauli strings to predict the others, it is that of `result.matrix`, within the range
        that the data allows, and the interval covers that range.
    standard_error : float
        `value` ± 1.96 `standard_error` is a 95% interval. It is 0 for exact data that determines
        the state. If the noise is unknown it is NaN, and `value` is that of `result.matrix`.

    Raises
    ------
    InputError
        If `result` is not from `reconstruct`, or `target` is not a state of its dimension.
    """
    result = _check_result(result)
    plug_in = fidelity(result, target)
    with serial_blas, resume_progress(result):
        noise = estimate_noise(result)
        if (error := _find_trivial_error(result, noise)) is not None:
            return plug_in, error
        assert noise is not None
        factor = factorize_state(target)
        if np.linalg.norm(factor[:, -1]) ** 2 >= _MIN_PURE_WEIGHT * np.linalg.norm(factor) ** 2:
            factor = factor[:, -1:] / np.linalg.norm(factor[:, -1])
        value, error = _estimate_noisy_fidelity(result, noise, factor, plug_in)
    return value, min(error, _MAX_STANDARD_ERROR)


def estimate_purity(result: Result) -> tuple[float, float]:
    """Estimate the purity Tr ρ² of the measured state, and its standard error.

    Parameters
    ----------
    result : Result
        From `reconstruct`.

    Returns
    -------
    value : float
        Not clipped, since that would bias it: noise can take it below 1/d or above 1. With too
        few Pauli strings it is bounded, as in `estimate_fidelity`.
    standard_error : float
        As in `estimate_fidelity`.

    Raises
    ------
    InputError
        If `result` is not from `reconstruct`.
    """
    result = _check_result(result)
    with serial_blas, resume_progress(result):
        noise = estimate_noise(result)
        if (error := _find_trivial_error(result, noise)) is not None:
            return purity(result), error
        assert noise is not None
        value, error = _estimate_noisy_purity(result, noise)
    return value, min(error, _MAX_STANDARD_ERROR)
