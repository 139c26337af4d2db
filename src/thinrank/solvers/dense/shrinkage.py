"""Replace inexact fits by the posterior mean, which shrinks components and restores the tail."""

import dataclasses
import math

import numpy as np

from thinrank.core.arrays import BoolArray, compute_rms
from thinrank.linalg.batch_loop import assign_problems, select_problems
from thinrank.solvers.dense.jacobian import compute_balanced_factors, multiply_factors
from thinrank.solvers.dense.posterior import Posterior, fit_posterior
from thinrank.solvers.dense.posterior_error import estimate_tail
from thinrank.solvers.dense.variance_components import NoiseEvidence, compute_precision
from thinrank.solvers.measurement_model import (
    BatchFit,
    MeasurementModel,
    WhitenedBatch,
    count_model_dof,
)


@dataclasses.dataclass(frozen=True)
class ShrinkageConfig:
    """When the posterior mean replaces a fit, and which of its parts. All are heuristic."""

    max_skipped_shrinkage: float = 0.1
    """Of a significant fit's weakest component. Below it, the fit is kept."""
    max_gap_shrinkage: float = 0.15
    """Below it, the posterior's iteration starts without a tail."""
    max_initial_rms: float = 3
    """Relative to the measurements. A larger fit is not used as the initial point."""
    min_tail_benefit: float = 0.07
    """The fraction of the mean squared error that the tail's estimate must remove, since it makes
    the rank full."""
    min_expected_tail_fraction: float = 0.6
    """Of the residual, if only the spectrum suggests a tail. One spurious component gives less."""
    min_tail_rank: int = 6
    """From this rank, one spurious component cannot account for the tail's benefit."""


CONFIG = ShrinkageConfig()


def has_spectral_gap(
    model: MeasurementModel,
    batch: WhitenedBatch,
    fit: BatchFit,
    max_shrinkage: float = CONFIG.max_skipped_shrinkage,
) -> BoolArray:
    """Test whether each fit's weakest component would shrink by less than `max_shrinkage`."""
    gains = model.whitened.noise_gains
    residual_dof = np.maximum(batch.counts - count_model_dof(fit.rank, model.shape), 1e-9)
    variance = fit.noise_variance * math.prod(model.shape) / residual_dof
    variance *= 1 if gains is None else gains.mean()
    values = np.linalg.svdvals(np.nan_to_num(fit.matrices))
    weakest = values[np.arange(len(values)), np.maximum(fit.rank - 1, 0)]
    return np.asarray(sum(model.shape) * variance < max_shrinkage * weakest**2)


def fit_posterior_from(
    model: MeasurementModel, batch: WhitenedBatch, evidence: NoiseEvidence, fit: BatchFit
) -> Posterior:
    """Fit the posterior from `fit`, or from zero where that interpolates or has diverged."""
    is_usable = count_model_dof(fit.rank, model.shape) < batch.counts
    is_usable &= compute_rms(fit.matrices) < CONFIG.max_initial_rms * np.where(
        fit.is_accepted, math.inf, 1
    )
    matrices = np.where(is_usable[:, None, None], fit.matrices, 0)
    initial = model.evaluate_fit(batch, matrices, fit.rank * is_usable, fit.iterations, "")
    has_gap = has_spectral_gap(model, batch, initial, CONFIG.max_gap_shrinkage)
    return fit_posterior(model, batch, evidence, matrices, initial.rank, has_gap)


def is_noise_unidentifiable(
    model: MeasurementModel, evidence: NoiseEvidence, posterior: Posterior
) -> BoolArray:
    """Mark where every entry is measured once, and the error depends on an undetectable noise.

    That is a residual with more tail than noise under an isometry, and otherwise one without noise.
    """
    is_isometry = model.whitened.noise_gains is None
    limit = posterior.tail_variance if is_isometry else model.rounding_variance
    return np.asarray(
        model.is_invertible & (evidence.dof == 0) & (posterior.noise_variance < limit)
    )


def create_posterior_fit(
    model: MeasurementModel,
    batch: WhitenedBatch,
    evidence: NoiseEvidence,
    posterior: Posterior,
    restores_tail: bool,
) -> BatchFit:
    """Create the fit of the resolved components, or of the whole mean where the tail matters."""
    rank, name = posterior.resolved_rank.copy(), "empirical_bayes"
    factors = compute_balanced_factors(posterior.matrices, int(rank.max(initial=0)))
    factors *= np.arange(factors.shape[2]) < rank[:, None, None]
    matrices = multiply_factors(factors, model.shape[0])
    fit = model.evaluate_fit(batch, matrices, rank, posterior.iterations.copy(), name)
    fit.is_exact[:] = fit.is_accepted[:] = False
    if not restores_tail:
        return fit

    tail, noise = posterior.tail_variance, posterior.noise_variance
    precision = compute_precision(model, batch, tail, noise)
    tail_dof = tail * precision.sum(axis=1) * posterior.residual_dof / batch.counts
    # Estimating the tail removes t tail_dof, of about t N (1 + model_dof / tail_dof).
    model_dof = batch.counts - posterior.residual_dof
    benefit = tail_dof**2 / (math.prod(model.shape) * (tail_dof + model_dof))
    is_inverse = is_noise_unidentifiable(model, evidence, posterior)
    is_full = (benefit > CONFIG.min_tail_benefit) | (
        model.is_invertible & (tail * precision.min(axis=1) > 0.5)
    )
    if model.whitened.noise_gains is None:  # Only the spectrum tells an unknown noise from a tail.
        min_tail = CONFIG.min_expected_tail_fraction * (tail + noise)
        is_expected = (posterior.expected_tail > min_tail) | (rank >= CONFIG.min_tail_rank)
        is_full &= (evidence.dof > 0) | is_expected
    if (is_full := is_full | is_inverse).any():
        means = posterior.matrices + estimate_tail(model, batch, posterior)
        if model.whitened.noise_gains is None:  # Otherwise the mean is the inverse already.
            means[is_inverse] = model.whitened.basis.spread(batch.values[is_inverse])
        full = model.truncate_to_numerical_rank(
            select_problems(batch, is_full), means[is_full], fit.iterations[is_full], name
        )
        full.is_exact[:] = full.is_accepted[:] = False
        assign_problems(fit, is_full, full)
        fit.solver[is_inverse] = "pseudoinverse"
    return fit
