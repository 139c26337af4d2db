"""Calibration cases for the dense batch solvers: `recover`, and `complete` on stacks."""

import math

import numpy as np

import thinrank as tr
from tests.helpers.calibration import (
    compute_rms,
    sample_completion_case,
    sample_matrix,
    sample_noise,
    score_errors,
)

SAMPLING_RATE = 0.6  # Measurements per entry, except under the blur, which is square.
BLUR_STD = 1.2  # In entries. It attenuates the highest frequency of each axis 600 times.


def sample_gaussian_weights(rng, shape):
    return rng.standard_normal((round(SAMPLING_RATE * math.prod(shape)), math.prod(shape)))


def create_blur_weights(rng, shape):
    offsets = (np.subtract.outer(np.arange(size), np.arange(size)) for size in shape)
    return np.kron(*(np.exp(-(offset**2) / (2 * BLUR_STD**2)) for offset in offsets))


def sample_kronecker_weights(rng, shape):
    """B X Cᵀ, for wide Gaussian B and C. No rank makes their null spaces identifiable."""
    return np.kron(*(rng.standard_normal((round(SAMPLING_RATE**0.5 * n), n)) for n in shape))


def sample_fourier_weights(rng, shape):
    """Random coefficients of the two-dimensional Hartley transform, a real Fourier transform."""
    transform = np.kron(*(np.fft.fft(np.eye(size)) for size in shape))
    return rng.permutation(transform.real - transform.imag)[: round(SAMPLING_RATE * len(transform))]


OPERATORS = {
    "Gaussian": sample_gaussian_weights,
    "blur": create_blur_weights,
    "Kronecker": sample_kronecker_weights,
    "partial Fourier": sample_fourier_weights,
}


def sample_recovery_case(rng, shape, spectrum, operator, noise, problem_count):
    """Return an operator, matrices and measurements. The signal's mean square is about one."""
    weights = OPERATORS[operator](rng, shape)
    weights = weights / (compute_rms(weights) * math.sqrt(weights.shape[1]))
    dense = tr.operators.Dense(weights.reshape(-1, *shape))
    truth = np.stack([sample_matrix(rng, shape, spectrum) for _ in range(problem_count)])
    return dense, truth, dense(truth) + sample_noise(rng, (problem_count, len(weights)), noise)


def score_recovery_case(rng, shape, spectrum, operator, noise, problem_count):
    """Recover one batch, and score each problem on all entries, against the true matrix."""
    dense, truth, values = sample_recovery_case(
        rng, shape, spectrum, operator, noise, problem_count
    )
    result = tr.recover(dense, values)
    fields = result.matrix - truth, result.std, result.error_estimate, result.reliable
    return list(map(score_errors, *fields, truth.std(axis=(1, 2))))


def sample_stack_case(rng, shape, spectrum, mask, noise, problem_count):
    """Return the values that would be observed everywhere, and the mask of the observed ones."""
    cases = (
        sample_completion_case(rng, shape, spectrum, mask, noise) for _ in range(problem_count)
    )
    return tuple(map(np.stack, zip(*cases, strict=True)))


def score_stack_case(rng, shape, spectrum, mask, noise, problem_count):
    """Complete one stack, and score each matrix on the entries that were imputed."""
    values, observed_mask = sample_stack_case(rng, shape, spectrum, mask, noise, problem_count)
    result = tr.complete(np.where(observed_mask, values, np.nan))
    errors = result.matrix - values
    return [
        score_errors(
            errors[i][is_scored],
            result.std[i][is_scored],
            result.error_estimate[i],
            result.reliable[i],
            np.sqrt(np.var(values[i], axis=0).mean()),
        )
        for i, is_scored in enumerate(~observed_mask & ~np.isnan(errors))
    ]
