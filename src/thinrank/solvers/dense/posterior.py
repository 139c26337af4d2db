"""An empirical Bayes fit of X = L Rᴴ + tail, for measurements that no low rank fits exactly.

Each component of the factors has a Gaussian prior, and the posterior is that of the model
linearized at its mode (the Laplace approximation). The priors' precisions follow MacKay's evidence
update, inflated so that a fully measured matrix gets the optimal shrinkage of Gavish and Donoho
(2017).
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_real_dots,
)
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import report_progress
from thinrank.linalg.batch_loop import assign_problems, select_problems
from thinrank.solvers.dense.gauss_newton import search_step_size
from thinrank.solvers.dense.jacobian import compute_balanced_factors, multiply_factors
from thinrank.solvers.dense.linearization import Linearization
from thinrank.solvers.dense.smoother import (
    Smoother,
    compute_edge_factor,
    propose_components,
    solve_with_probes,
)
from thinrank.solvers.dense.variance_components import (
    NoiseEvidence,
    VarianceEstimator,
    compute_precision,
)
from thinrank.solvers.measurement_model import MeasurementModel, WhitenedBatch


@dataclasses.dataclass(frozen=True)
class PosteriorConfig:
    """The iteration's limits and priors, chosen on calibration cases with seeds below 1000."""

    max_iterations: int = 30
    tolerance: float = 0.01
    """A step's squared length over the posterior's variance."""
    variance_tolerance: float = 0.05
    """The mean absolute change in the logarithm of the measurements' variances."""
    max_group_entries: int = 2**14
    """Of the matrices that are processed together, each with its probes or samples."""
    min_gain: float = 0.1
    """Below it, a shrinking component is dropped."""
    min_resolved_gain: float = 0.3
    """Components of pure noise rarely exceed it."""
    max_component_rms: float = 5
    """Under the prior, relative to the measurements."""
    min_residual_fraction: float = 0.3
    """Of the measurement count. With fewer residual degrees of freedom, the rank cannot grow."""
    min_residual_dof: float = 4
    min_interpolation_tail: float = 1e-3
    """The least tail variance below `min_residual_dof`, where the residual cannot estimate it."""
    tail_gains: tuple[float, float] = (0.3, 0.5)
    """Between these gains, a component becomes evidence of a tail."""
    tail_factor: float = 9
    """If the resolved components' gains γ have z = Σ(1 - γ), the tail's expected energy is that of
    this times z / √(1 + z) components at the threshold. It was fitted to power-law spectra."""


CONFIG = PosteriorConfig()


class Posterior(NamedTuple):
    """The mode and the hyperparameters of each problem, in the units of its `WhitenedBatch`."""

    matrices: FloatArray
    """L Rᴴ, without the tail."""
    rank: IndexArray
    resolved_rank: IndexArray
    """The number of components that are clearly above the noise."""
    ridge: FloatArray
    """(count, min(rows, cols)): the penalty on each component's factors, strongest first."""
    tail_variance: FloatArray
    noise_variance: FloatArray
    """Of the least noisy measurement."""
    expected_tail: FloatArray
    """The tail variance that the spectrum alone suggests."""
    residual_dof: FloatArray
    iterations: IndexArray


def allocate_posterior(model: MeasurementModel, count: int, dtype: np.dtype) -> Posterior:
    """Create a `Posterior` of zeros."""
    matrices, ridge = np.zeros((count, *model.shape), dtype), np.zeros((count, min(model.shape)))
    rank, resolved_rank, iterations = np.zeros((3, count), np.intp)
    return Posterior._make(
        [matrices, rank, resolved_rank, ridge, *np.zeros((4, count)), iterations]
    )


def group_by_rank(model: MeasurementModel, ranks: IndexArray) -> Iterator[IndexArray]:
    """Yield the indices of problems of one nonnegative rank, in groups of bounded memory."""
    length = max(CONFIG.max_group_entries // math.prod(model.shape), 1)
    for rank in np.unique(ranks[ranks >= 0]):
        indices = np.flatnonzero(ranks == rank)
        for start in range(0, len(indices), length):
            raise_if_cancelled()
            yield indices[start : start + length]


def _update_ridge(
    model: MeasurementModel,
    ridge: FloatArray,
    smoother: Smoother,
    edge_factor: FloatArray,
    norms: FloatArray,
    growth: FloatArray,
) -> FloatArray:
    """Apply the evidence update, for factors whose squared `norms` then grew by `growth`."""
    gains = smoother.gains
    inflation = 1 / ((1 - gains) / edge_factor + gains / 2)
    target = inflation * smoother.dof / norms / growth**gains
    # A weak component's dof is inversely proportional to its ridge, hence the exponent.
    ridge = ridge * (target / ridge) ** (1 / (2 - gains))
    max_value = CONFIG.max_component_rms * math.sqrt(math.prod(model.shape))
    return np.maximum.accumulate(np.maximum(ridge, sum(model.shape) / max_value), axis=1)


def _advance_state(
    model: MeasurementModel,
    estimator: VarianceEstimator,
    batch: WhitenedBatch,
    evidence: NoiseEvidence,
    state: Posterior,
) -> tuple[Posterior, BoolArray]:
    """Update the factors, the hyperparameters and the rank, for problems of one rank."""
    basis, rank, rows = model.whitened.basis, int(state.rank[0]), model.shape[0]
    factors, ridge = compute_balanced_factors(state.matrices, rank), state.ridge[:, :rank]
    precision = compute_precision(model, batch, state.tail_variance, state.noise_variance)
    system = Linearization(
        model, factors, precision, np.broadcast_to(ridge[:, None], factors.shape)
    )
    residual = batch.values - basis.measure(multiply_factors(factors, rows))
    step, smoother = solve_with_probes(system, residual)
    step_size, _ = search_step_size(basis, rows, factors, step, residual, precision, system.ridge)
    updated = factors + step_size[:, None, None] * step
    old_norms, norms = ((np.abs(x) ** 2).sum(axis=1) + 1e-300 for x in (factors, updated))
    tail_fraction = state.tail_variance / (state.tail_variance + state.noise_variance)
    edge_factor = compute_edge_factor(model.shape, tail_fraction)
    ridge = _update_ridge(model, ridge, smoother, edge_factor, old_norms, norms / old_norms)
    is_kept = (smoother.gains > CONFIG.min_gain) | (norms > old_norms)
    matrices = multiply_factors(updated * is_kept[:, None], rows)

    residual = (batch.values - basis.measure(matrices)) * batch.observed_mask
    tail, noise = estimator.estimate_variances(
        residual, smoother.residual_dof, state.expected_tail, evidence
    )
    residual_dof = smoother.residual_dof.sum(axis=1)
    is_interpolating = (residual_dof < CONFIG.min_residual_dof) & (not model.is_invertible)
    tail = np.maximum(tail, CONFIG.min_interpolation_tail * is_interpolating)
    new_precision = compute_precision(model, batch, tail, noise)

    system = dataclasses.replace(system, factors=updated, precision=new_precision)
    limit = min(1 + rank // 3, min(model.shape) - rank)
    components, sizes, thresholds = propose_components(
        system, residual, smoother, edge_factor, max(limit, 1)
    )
    sizes[(limit == 0) | (residual_dof < CONFIG.min_residual_fraction * batch.counts)] = 0
    matrices += (components * sizes[:, :, None, None]).sum(axis=1)
    values = np.concatenate([norms / 2 * is_kept, sizes], axis=1)
    order = np.argsort(-values, kind="stable")[:, : min(model.shape)]
    ridge = np.take_along_axis(np.concatenate([ridge, thresholds], axis=1), order, axis=1)
    state.ridge[:, : ridge.shape[1]] = ridge

    # Components just above the threshold imply others just below it. After a gap there are none.
    is_resolved = np.interp(smoother.gains, CONFIG.tail_gains, (0, 1))
    shrinkage = ((1 - smoother.gains) * is_resolved).sum(axis=1)
    expected_tail = (
        CONFIG.tail_factor * shrinkage / np.sqrt(1 + shrinkage) * (2 / thresholds[:, 0]) ** 2
    )

    change = basis.measure(matrices - state.matrices)
    max_change = CONFIG.tolerance * (smoother.dof.sum(axis=1) + sum(model.shape))
    log_change = np.abs(np.log((new_precision + 1e-300) / (precision + 1e-300))).sum(axis=1)
    is_converged = (compute_real_dots(change, change * precision) < max_change) & (
        log_change < CONFIG.variance_tolerance * batch.counts
    )
    # The threshold follows the tail's fraction, which follows `expected_tail`.
    expected_tail = np.where(is_resolved.any(axis=1), expected_tail, np.inf)
    old_prior, prior = (
        np.minimum(x / (tail + noise), 1) for x in (state.expected_tail, expected_tail)
    )
    drift = np.abs(prior - old_prior) + np.abs(tail / (tail + noise) - tail_fraction)
    is_converged &= drift < CONFIG.variance_tolerance
    return Posterior(
        matrices,
        np.count_nonzero(values, axis=1),
        np.count_nonzero(smoother.gains > CONFIG.min_resolved_gain, axis=1),
        state.ridge,
        tail,
        noise,
        expected_tail,
        residual_dof,
        state.iterations + 1,
    ), is_converged & (state.iterations > 0)


def fit_posterior(
    model: MeasurementModel,
    batch: WhitenedBatch,
    evidence: NoiseEvidence,
    matrices: FloatArray,
    rank: IndexArray,
    has_gap: BoolArray,
) -> Posterior:
    """Iterate from `matrices` of `rank`, which may be zero. Every problem needs a measurement.

    The residual starts as noise where `has_gap`, and as tail elsewhere.
    """
    estimator, count = VarianceEstimator(model), len(rank)
    state = allocate_posterior(model, count, batch.values.dtype)
    state.matrices[:], state.rank[:] = matrices, rank
    state.ridge[:] = sum(model.shape) / (np.linalg.svdvals(matrices) + 1e-30)
    state.expected_tail[~has_gap] = np.inf
    residual = (batch.values - model.whitened.basis.measure(matrices)) * batch.observed_mask
    fraction = np.maximum(1 - rank * (sum(model.shape) - rank) / batch.counts, 0.1)
    residual_dof = np.broadcast_to(batch.observed_mask * fraction[:, None], residual.shape)
    state.tail_variance[:], state.noise_variance[:] = estimator.estimate_variances(
        residual, residual_dof, state.expected_tail, evidence
    )
    is_active = np.ones(count, bool)
    for iteration in range(CONFIG.max_iterations):
        for indices in group_by_rank(model, np.where(is_active, state.rank, -1)):
            group = select_problems((batch, evidence, state), indices)
            updated, is_converged = _advance_state(model, estimator, *group)
            assign_problems(state, indices, updated)
            is_active[indices] = ~is_converged
        if not is_active.any():
            break
        report_progress("Fitting the posterior", iteration + 1)
    return state
