"""The error of any estimate under the posterior, and the evidence that validates it.

The expected squared error is the posterior's variance plus the estimate's squared distance from the
posterior mean. Its evidence is the part of the measurements that the fit could not absorb, as in
generalized cross-validation: the residual degrees of freedom.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.solvers.base import Problem
from thinrank.solvers.dense.posterior import Posterior, fit_posterior
from thinrank.solvers.dense.posterior_error import estimate_posterior_errors, estimate_tail
from thinrank.solvers.dense.shrinkage import has_spectral_gap, is_noise_unidentifiable
from thinrank.solvers.dense.variance_components import NoiseEvidence
from thinrank.solvers.measurement_model import BatchFit, MeasurementModel, WhitenedBatch


@dataclasses.dataclass(frozen=True)
class ValidationConfig:
    """When an error estimate counts as validated.

    The limits were chosen so that noiseless planted problems at 0.8 to 1.05 measurements per
    degree of freedom, with seeds below 1000, are reliable only if they are recovered exactly.
    """

    min_residual_dof: float = 32
    """Unless the fit passes `is_fit_significant`, or a known noise bounds its error."""
    full_credit_fraction: float = 0.5
    """Residual degrees of freedom below this fraction of the measurements count proportionally
    less, since the choice of the fit then biases the residual."""
    min_dof: float = 10
    """Of the residual. With fewer, chance often halves the error estimate."""
    error_dof_weight: float = 3
    """The error's own degrees of freedom count this much towards `min_dof`, since a χ² variable is
    less often four times its mean than a quarter of it."""
    confidence_stds: float = 3.1
    """The normal quantile, here 99.9%, of the upper bound that must be within the limit too."""
    max_mode_variance_ratio: float = 2
    """A second mode is plausible if its residual variance is at most this times the first's."""


VALIDATION_CONFIG = ValidationConfig()


class Assessment(NamedTuple):
    """What the posterior says of each fit, in the data's units."""

    entry_errors: FloatArray
    signal_std: FloatArray
    noise_std: FloatArray
    rank: IndexArray
    """The posterior's resolved components."""
    relative_residual: FloatArray
    evidence_dof: FloatArray
    confidence_factor: FloatArray
    """The error's upper confidence bound over its estimate."""
    is_significant: BoolArray
    is_noise_unknown: BoolArray
    noise_ratio: FloatArray
    """The residual over the given noise, for a fit with a spectral gap, and otherwise zero."""


def _compute_confidence_factor(dof: FloatArray) -> FloatArray:
    """Compute √(dof / χ²) at its lower quantile, by the approximation of Wilson and Hilferty."""
    variance = 2 / (9 * dof)
    root = 1 - variance - VALIDATION_CONFIG.confidence_stds * np.sqrt(variance)
    return np.asarray(np.maximum(root, 0.05) ** -1.5)


def _estimate_mode_variance(
    model: MeasurementModel, batch: WhitenedBatch, evidence: NoiseEvidence, posterior: Posterior
) -> FloatArray:
    """Estimate each entry's variance between modes, from a second fit that starts at zero.

    Under a mask, several fits can agree on the observed entries and differ far from them, which a
    linearization cannot show. Two plausible modes count as equally likely.
    """
    zeros, ranks = np.zeros_like(posterior.matrices), np.zeros_like(posterior.rank)
    second = fit_posterior(model, batch, evidence, zeros, ranks, ranks > 0)
    first_variance, variance = (x.tail_variance + x.noise_variance for x in (posterior, second))
    is_plausible = variance < VALIDATION_CONFIG.max_mode_variance_ratio * first_variance
    squares = np.abs(second.matrices - posterior.matrices) ** 2
    return np.where(is_plausible[:, None, None], squares / 2, 0)


def assess_fits(
    problem: Problem,
    model: MeasurementModel,
    batch: WhitenedBatch,
    evidence: NoiseEvidence,
    posterior: Posterior,
    fit: BatchFit,
) -> Assessment:
    """Assess `fit`, whose matrices are in the units of `batch`."""
    tail, noise, config = posterior.tail_variance, posterior.noise_variance, VALIDATION_CONFIG
    variances, error_dof = estimate_posterior_errors(model, batch, posterior, problem.seed)
    means = posterior.matrices + estimate_tail(model, batch, posterior)
    signal_std = np.sqrt(means.var(axis=(1, 2)) + variances.mean(axis=(1, 2)))
    variances += np.abs(fit.matrices - means) ** 2
    if model.whitened.is_orthonormal and not fit.is_exact.all() and model.is_mask:
        variances += _estimate_mode_variance(model, batch, evidence, posterior)
    if problem.is_completion:  # An entry's tail cannot be told from its noise.
        variances += noise[:, None, None]
    noise_variance = noise + tail * problem.is_completion

    residual = batch.values - model.whitened.basis.measure(posterior.matrices)
    squared_norm = model.compute_unwhitened_squared_norms(residual * batch.observed_mask)
    mode = model.evaluate_fit(batch, posterior.matrices, posterior.rank, posterior.iterations, "")
    credit = np.minimum(posterior.residual_dof / batch.counts / config.full_credit_fraction, 1)
    is_significant = fit.is_accepted | model.is_significant(batch, mode)
    has_residual = posterior.residual_dof * credit >= config.min_residual_dof
    # Where every entry is measured, a known noise bounds the error at any rank.
    is_bounded = model.is_invertible & (evidence.dof > 0)
    residual_dof = posterior.residual_dof * np.where(is_significant, 1, credit)
    residual_dof += is_bounded * evidence.dof
    noise_ratio = np.zeros(len(tail))
    if problem.noise is not None and not model.is_invertible:
        # After a spectral gap, no tail can explain a residual above the given noise.
        has_gap = model.is_significant(batch, fit) & has_spectral_gap(model, batch, fit)
        noise_ratio[has_gap] = np.sqrt(fit.noise_variance / evidence.variance)[has_gap]
    return Assessment(
        entry_errors=np.sqrt(variances) * batch.scale[:, None, None],
        signal_std=signal_std * batch.scale,
        noise_std=np.sqrt(noise_variance) * batch.scale / model.whitened.scale,
        rank=posterior.resolved_rank,
        relative_residual=np.sqrt(
            squared_norm / model.compute_unwhitened_squared_norms(batch.values)
        ),
        evidence_dof=np.minimum(residual_dof, config.error_dof_weight * error_dof),
        confidence_factor=_compute_confidence_factor(1 / (1 / residual_dof + 1 / error_dof)),
        is_significant=is_significant | is_bounded | (has_residual & (posterior.resolved_rank > 0)),
        is_noise_unknown=is_noise_unidentifiable(model, evidence, posterior),
        noise_ratio=noise_ratio,
    )
