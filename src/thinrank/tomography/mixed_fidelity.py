"""The fidelity with a mixed target, which is not linear, by an antithetic parametric bootstrap.

The statistic is the fidelity of the linear inversion after eigenvalue shrinkage. Simulating it at
its own estimate gives its bias and its spread. Eigenvalues below the noise affect the fidelity
through their square roots, so the result without shrinkage measures that uncertainty.
"""

import math

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate_transpose
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.checks import create_generator
from thinrank.core.progress import report_progress
from thinrank.operators.structure import Structure
from thinrank.solvers.dense.density_shrinkage import apply_stein_correction
from thinrank.tomography.linear_inversion import LinearInversion, VarianceTerm, combine_variances

# Heuristic. The pairs of replicates, fewer from dimension 32 since each needs eigendecompositions.
_MAX_PAIRS, _MIN_PAIRS, _PAIR_ENTRIES = 64, 16, 2**15
_MAX_ZERO_SCORE = 2.5  # Heuristic. Eigenvalues may be zero up to this many standard deviations.


def _compute_fidelity(factor: FloatArray, values: FloatArray, vectors: FloatArray) -> float:
    overlap = conjugate_transpose(factor) @ (vectors * np.sqrt(values))
    return float(np.linalg.svdvals(overlap).sum() ** 2)


def _to_hermitian(matrix: FloatArray) -> FloatArray:
    """Add the Hermitian part of `matrix` to that of i times it, which keeps the norm."""
    rotated = (1 + 1j) * matrix
    return np.asarray(rotated + conjugate_transpose(rotated)) / 2


def _sample_errors(
    inversion: LinearInversion, rng: np.random.Generator
) -> tuple[FloatArray, FloatArray]:
    """Draw an error of the inversion, and an unmeasured part of the state that it leaves out."""
    design, (noise,) = inversion.design, inversion.noise.sample_errors(rng, 1)
    error = design.invert(noise[None])[0]
    if inversion.is_complete:
        return error, np.zeros_like(error)
    model_std, size = math.sqrt(inversion.model_variance), design.size
    error += inversion.model.predict_unmeasured(noise + model_std * rng.standard_normal(len(noise)))
    hermitian = _to_hermitian(rng.standard_normal((size, size))) / math.sqrt(size)
    return error, model_std * design.remove_measured(hermitian)


def _truncate_insignificant(values: FloatArray, variance: float) -> FloatArray:
    """Zero as many ascending eigenvalues as have a sum that noise of `variance` can explain."""
    counts = np.arange(1, len(values))
    stds = np.sqrt(variance * counts * (1 - counts / len(values)))
    count = counts[values.cumsum()[:-1] <= _MAX_ZERO_SCORE * stds].max(initial=0)
    kept = values * (np.arange(len(values)) >= count)
    return np.asarray(kept / kept.sum())


def estimate_mixed_fidelity(inversion: LinearInversion, factor: FloatArray) -> tuple[float, float]:
    """Estimate the fidelity with `factor` times its adjoint. Return it and its standard error."""
    size, rng = inversion.design.size, create_generator(inversion.result.seed, "bootstrap")
    structure = Structure("density", inversion.design.operator)
    variance = float(inversion.noise.variances.sum()) / size**3

    def denoise(matrix: FloatArray, variance: float) -> tuple[FloatArray, FloatArray]:
        values, vectors = np.linalg.eigh(matrix)
        if variance:
            values = apply_stein_correction(values, variance, is_variance_known=True)
        return structure.project_eigenvalues(values), vectors

    def compute_fidelities(matrix: FloatArray) -> list[float]:
        """Compute the statistic, and a second one without shrinkage."""
        return [_compute_fidelity(factor, *denoise(matrix, each)) for each in (variance, 0)]

    values, vectors = denoise(inversion.matrix, variance)
    center = (vectors * values) @ conjugate_transpose(vectors)
    observed = np.array(compute_fidelities(inversion.matrix))
    pair_count = min(max(_PAIR_ENTRIES // size**2, _MIN_PAIRS), _MAX_PAIRS)
    errors = np.empty((2, pair_count, 2))
    for pair in range(pair_count):
        raise_if_cancelled()
        report_progress("Bootstrap of the fidelity", pair, pair_count)
        error, omitted = _sample_errors(inversion, rng)
        for side, sign in enumerate([1, -1]):
            truth = observed[0]
            if omitted.any():
                truth = _compute_fidelity(factor, *denoise(center + sign * omitted, 0))
            errors[side, pair] = np.array(compute_fidelities(center + sign * error)) - truth
    biases = errors.mean(axis=(0, 1))
    corrected = observed - biases
    # The distribution is skewed near a zero eigenvalue, so the longer tail sets the interval.
    deviations = errors[..., 0] - biases[0]
    tail = np.abs(np.quantile(deviations, [0.025, 0.975], method="hazen")).max()
    mixing_changes = [
        _compute_fidelity(factor, *denoise(center + sign * change, 0)) - observed[0]
        for change in map(_to_hermitian, inversion.mixing_errors)
        for sign in (1, -1)
    ]
    # The interval must reach the state of lowest rank that the data allows.
    truncated = _compute_fidelity(factor, _truncate_insignificant(values, variance), vectors)
    systematic = max(np.ptp(corrected), abs(observed[0] - truncated) / 2) ** 2
    systematic += (biases[0] / 2) ** 2 + np.sum(np.square(mixing_changes)) / 2
    return float(corrected[0]), combine_variances(
        VarianceTerm(max(tail / 1.96, deviations.std()) ** 2, inversion.noise_estimate.dof),
        VarianceTerm(float(systematic)),
    )
