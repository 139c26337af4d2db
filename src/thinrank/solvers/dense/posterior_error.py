"""The posterior's mean, and its variance for each entry, by sampling the linearized model."""

import dataclasses
import math

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate_transpose
from thinrank.core.checks import create_generator
from thinrank.core.noise import add_noise
from thinrank.linalg.batch_loop import select_problems
from thinrank.solvers.dense.jacobian import compute_balanced_factors
from thinrank.solvers.dense.linearization import Linearization, is_solved_directly
from thinrank.solvers.dense.posterior import Posterior, group_by_rank
from thinrank.solvers.dense.variance_components import compute_precision
from thinrank.solvers.measurement_model import MeasurementModel, WhitenedBatch


@dataclasses.dataclass(frozen=True)
class SamplingConfig:
    """The Monte Carlo effort. 64 samples give each entry's standard deviation to 9%."""

    sample_counts: tuple[int, int] = (16, 64)
    """With conjugate gradients, and with a factorization."""
    max_sampled_entries: int = 2**21
    """In memory at once. A large matrix gets fewer samples, and at least two."""
    pooling_sample_count: float = 16
    """At this count, an entry's own variance has the same weight as the product of its row's and
    its column's. With more samples it has more."""
    selection_dof: float = 10
    """With ν residual degrees of freedom, variances are inflated by 1 + this / ν, at most doubled.
    The rank and the variances were chosen on the same residual, which biases it low."""
    nonlinearity_dof: float = 1.5
    """The same for the error's degrees of freedom. Where a few weakly measured directions dominate
    the error, the posterior has heavier tails than its linearization."""


CONFIG = SamplingConfig()


def estimate_tail(
    model: MeasurementModel, batch: WhitenedBatch, posterior: Posterior
) -> FloatArray:
    """Compute the posterior mean of the tail, by a Wiener filter on the residual."""
    basis = model.whitened.basis
    gains = posterior.tail_variance[:, None] * compute_precision(
        model, batch, posterior.tail_variance, posterior.noise_variance
    )
    return np.asarray(basis.spread((batch.values - basis.measure(posterior.matrices)) * gains))


def _count_samples(model: MeasurementModel, rank: int) -> int:
    """Count the posterior samples for one problem of `rank`."""
    limit = max(CONFIG.max_sampled_entries // math.prod(model.shape), 2)
    return min(CONFIG.sample_counts[is_solved_directly(model, rank)], limit)


def _sample_squared_errors(
    model: MeasurementModel, batch: WhitenedBatch, posterior: Posterior, seed: int
) -> FloatArray:
    """Sample each entry's squared deviation from the posterior mean, for problems of one rank.

    Each sample draws the factors' deviation, a tail and noise from the model, and keeps what the
    linearized estimator does not recover of them. That includes the directions that the operator
    attenuates, in which the error is the prior's.
    """
    (rows, cols), rank, dtype = model.shape, int(posterior.rank[0]), batch.values.dtype
    sample_count, rng = _count_samples(model, rank), create_generator(seed, "posterior samples")

    def draw_gaussian(*shape: int) -> FloatArray:
        return np.asarray(add_noise(np.zeros((1, sample_count, *shape), dtype), 1.0, rng))

    # The prior's precision is the ridge without its inflation, and depends on the factor's length.
    factors = compute_balanced_factors(posterior.matrices, rank)
    fractions = np.repeat([rows, cols], [rows, cols]) / (rows + cols)
    ridge = fractions[:, None] * posterior.ridge[:, None, :rank]
    precision = compute_precision(model, batch, posterior.tail_variance, posterior.noise_variance)
    system = Linearization(model, factors, precision, ridge)

    tail_variance = posterior.tail_variance[:, None, None]
    gains = 1.0 if model.whitened.noise_gains is None else model.whitened.noise_gains
    noise_std = np.sqrt(posterior.noise_variance[:, None, None] * gains)
    tail = draw_gaussian(rows, cols) * np.sqrt(tail_variance[..., None])
    values = system.measure(tail) + draw_gaussian(precision.shape[1]) * noise_std
    targets = system.compute_gradients(values * precision[:, None])
    steps = system.solve(targets + draw_gaussian(rows + cols, rank) * np.sqrt(ridge[:, None]))
    errors = system.apply_jacobian(steps)
    residuals = values - system.measure(errors)
    errors += system.spread(residuals * precision[:, None] * tail_variance) - tail

    # The second-order term, without the steps within the factors' spans, which cancel each other.
    normal_steps = []
    for part in slice(rows), slice(rows, None):
        span, step = np.linalg.qr(factors[:, None, part]).Q, steps[:, :, part]
        normal_steps.append(step - span @ (conjugate_transpose(span) @ step))
    left, right = normal_steps[0], np.roll(normal_steps[1], 1, axis=1)
    products = left @ conjugate_transpose(right)
    products -= system.spread(system.measure(products) * precision[:, None] * tail_variance)
    return np.asarray(np.abs(errors) ** 2 + np.abs(products) ** 2)


def estimate_posterior_errors(
    model: MeasurementModel, batch: WhitenedBatch, posterior: Posterior, seed: int
) -> tuple[FloatArray, FloatArray]:
    """Return each entry's variance, and the degrees of freedom of each matrix's squared error.

    The latter are those of a χ² variable with the same relative variance (Satterthwaite's method).
    """
    variances, error_dof = np.zeros(posterior.matrices.shape), np.zeros(len(posterior.rank))
    for indices in group_by_rank(model, posterior.rank):
        squares = _sample_squared_errors(model, *select_problems((batch, posterior), indices), seed)
        totals, means = squares.sum(axis=(2, 3)), squares.mean(axis=1)
        error_dof[indices] = 2 / np.var(totals / totals.mean(axis=1, keepdims=True), axis=1, ddof=1)
        pooled = means.mean(axis=1, keepdims=True) * means.mean(axis=2, keepdims=True)
        pooled /= means.mean(axis=(1, 2), keepdims=True) + 1e-300
        weight = 1 / (1 + (squares.shape[1] / CONFIG.pooling_sample_count) ** 2)
        variances[indices] = means + weight * (pooled - means)
    inflation = 1 + CONFIG.selection_dof / np.maximum(posterior.residual_dof, CONFIG.selection_dof)
    inflation += CONFIG.nonlinearity_dof / np.maximum(error_dof, CONFIG.nonlinearity_dof)
    return variances * inflation[:, None, None], error_dof
