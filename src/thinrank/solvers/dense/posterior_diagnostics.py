"""The diagnostics of a dense fit by any solver, from the posterior unless the fit is exact."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_rms,
    replace_nan_with_zero,
)
from thinrank.core.progress import report_progress
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.reasons import Check, Reason
from thinrank.linalg.batch_loop import assign_problems, select_problems, solve_in_chunks
from thinrank.solvers.dense.assessment import (
    VALIDATION_CONFIG,
    Assessment,
    assess_fits,
)
from thinrank.solvers.dense.diagnostics import DenseDiagnostics
from thinrank.solvers.dense.posterior import Posterior, allocate_posterior
from thinrank.solvers.dense.shrinkage import fit_posterior_from
from thinrank.solvers.dense.tangent_space import DenseTangentSpace
from thinrank.solvers.dense.variance_components import (
    VARIANCE_CONFIG,
    NoiseEvidence,
    find_noise_evidence,
)
from thinrank.solvers.measurement_model import BatchFit, WhitenedBatch, count_model_dof

_EXACT_NOISE_VARIANCE = 1e-5  # Assumed for an exact fit that is not unique, relative to its power.


@dataclasses.dataclass
class PosteriorDiagnostics(DenseDiagnostics):
    """An exact fit is probed for uniqueness. Any other is assessed by its posterior."""

    stored_posteriors: tuple[BoolArray, Posterior] | None = None
    """Which problems have a posterior from the solver, and those posteriors in order."""

    def generate_fit_checks(self) -> Iterator[Check]:
        """Check that each inexact fit's error estimate is validated."""
        if self.fit.is_accepted.all() and not self.is_noisy.any():
            return
        fit, problem, assessment = self.fit, self.problem, self._assessment
        counts = self.model.whiten_batch(self.measurements).counts.astype(int)
        rank = assessment.rank if problem.rank is None else fit.rank
        values = {
            "structure": problem.structure,
            "distance": self.projection_distance,
            "noise": problem.noise,
            "ratio": assessment.noise_ratio,
            "rank": rank,
            "count": counts,
            "model_dof": count_model_dof(rank, self.model.shape),
            "residual": assessment.relative_residual,
            "dof": assessment.evidence_dof,
            "limit": VALIDATION_CONFIG.min_dof,
        }
        is_far = self.projection_distance > DIAGNOSTICS_CONFIG.max_projection_distance
        is_chance = self.is_noisy & ~assessment.is_significant
        yield Reason.NO_MEASUREMENTS, counts == 0, values
        yield Reason.STRUCTURE_VIOLATED, is_far, values
        yield Reason.NO_REDUNDANCY, assessment.is_noise_unknown, values
        is_excessive = assessment.noise_ratio > DIAGNOSTICS_CONFIG.max_noise_ratio
        yield Reason.EXCEEDS_NOISE, is_excessive, values
        yield Reason.NO_RESIDUAL_DOF, is_chance & (counts <= values["model_dof"]), values
        yield Reason.NOT_SIGNIFICANT, is_chance, values
        error = self.estimate_noise_error(self.is_noisy) / self.compute_signal_scale()
        bound, limit = error * assessment.confidence_factor, DIAGNOSTICS_CONFIG.max_error_fraction
        errors = {"error": error, "bound": bound, "limit": limit}
        yield Reason.LARGE_ERROR, self.is_noisy & ~(error < limit), errors
        is_uncertain = ~(assessment.evidence_dof >= VALIDATION_CONFIG.min_dof)
        yield Reason.UNCERTAIN_ERROR, self.is_noisy & is_uncertain, values
        yield Reason.ERROR_BOUND, self.is_noisy & ~(bound < limit), errors

    def compute_signal_scale(self) -> FloatArray:
        """Compute the true matrix's standard deviation, or in completion that within columns."""
        if not self.problem.is_completion:
            return self._assessment.signal_std
        data = self.measurements.reshape(-1, *self.model.shape)
        is_observed, values = ~np.isnan(data), replace_nan_with_zero(data)
        scale = compute_rms(values)
        values, counts = values / scale[:, None, None], is_observed.sum(axis=1, keepdims=True)
        deviations = (values - values.sum(axis=1, keepdims=True) / counts.clip(1)) * is_observed
        variances = (np.abs(deviations) ** 2).sum(axis=1, keepdims=True) / (counts - 1).clip(1)
        weights = self._is_scored * (counts > 1)
        return np.asarray(scale * np.sqrt(_compute_weighted_mean(variances, weights)))

    @functools.cached_property
    def _is_scored(self) -> BoolArray:
        """The entries of `error`: the imputed ones in completion, or else all determined ones."""
        is_scored = ~self.undetermined
        if self.problem.is_completion:
            is_scored = is_scored & np.isnan(self.measurements).reshape(-1, *self.model.shape)
        return np.asarray(is_scored | ~is_scored.any(axis=(1, 2), keepdims=True))

    def estimate_noise_error(self, selected: BoolArray) -> FloatArray:
        """Propagate an exact fit's convergence error, and read the others' posteriors."""
        gains = self._run_probe(selected & ~self.is_noisy, DenseTangentSpace.probe_noise_gain)
        errors = gains * np.where(selected & ~self.is_noisy, self.fit.noise_std, 0)
        if (is_noisy := selected & self.is_noisy).any():
            errors[is_noisy] = self._compute_rmse(self._assessment)[is_noisy]
        return np.asarray(errors)

    def estimate_holdout_error(self, selected: BoolArray) -> FloatArray:
        """Use the posterior, which needs no refit to cover an estimate that is wrong."""
        errors = np.zeros(len(selected))
        for is_assessed, assessment in self._generate_assessments():
            errors[is_assessed] = self._compute_rmse(assessment)[is_assessed]
        return errors[selected]

    def _compute_rmse(self, assessment: Assessment) -> FloatArray:
        scale = compute_rms(assessment.entry_errors)
        squares = (assessment.entry_errors / scale[:, None, None]) ** 2
        return np.where(
            scale == 0, 0, scale * np.sqrt(_compute_weighted_mean(squares, self._is_scored))
        )

    def _generate_assessments(self) -> Iterator[tuple[BoolArray, Assessment]]:
        """Yield the inexact fits, and the exact ones that are not reliable, if there are any."""
        if self.is_noisy.any():
            yield self.is_noisy, self._assessment
        if (is_ambiguous := ~self.is_noisy & ~self.reliable).any():
            yield is_ambiguous, self._ambiguous_assessment

    @property
    def entry_errors(self) -> FloatArray:
        """Each entry's error, which is constant in a reliable exact fit."""
        errors = super().entry_errors
        for is_assessed, assessment in self._generate_assessments():
            errors = np.where(is_assessed[:, None, None], assessment.entry_errors, errors)
        return errors

    @property
    def noise_std(self) -> FloatArray:
        """The given noise, or its estimate, which in completion includes the spectrum's tail."""
        if self.problem.noise is not None or not self.is_noisy.any():
            return np.full(len(self.is_noisy), float(self.problem.noise or 0))
        return self._assessment.noise_std

    @functools.cached_property
    def _assessment(self) -> Assessment:
        return self._assess_selected(self.is_noisy)

    @functools.cached_property
    def _ambiguous_assessment(self) -> Assessment:
        return self._assess_selected(~self.is_noisy & ~self.reliable)

    def _assess_selected(self, is_selected: BoolArray) -> Assessment:
        """Assess the selected fits. The others get zeros, or NaN if nothing is measured."""
        is_empty = np.isnan(self.measurements).all(axis=1)
        indices = np.flatnonzero(is_selected & ~is_empty)
        with np.errstate(all="ignore"):
            part = solve_in_chunks(self._assess_problems, indices, self.model.shape)
        count = len(is_empty)
        whole = Assessment._make(np.zeros((count, *x.shape[1:]), x.dtype) for x in part)
        assign_problems(whole, indices, part)
        whole.entry_errors[is_empty] = whole.noise_std[is_empty] = np.nan
        return whole

    def _get_posterior(
        self, indices: IndexArray, batch: WhitenedBatch, evidence: NoiseEvidence, fit: BatchFit
    ) -> Posterior:
        """Take the solver's posteriors, and fit those that it did not need."""
        posterior = allocate_posterior(self.model, len(indices), batch.values.dtype)
        is_missing = np.ones(len(indices), bool)
        if self.stored_posteriors:
            is_stored, stored = self.stored_posteriors
            is_missing = ~(is_stored & self.is_noisy)[indices]
            positions = np.cumsum(is_stored)[indices] - 1
            assign_problems(posterior, ~is_missing, select_problems(stored, positions[~is_missing]))
        inputs = select_problems((batch, evidence, fit), is_missing)
        assign_problems(posterior, is_missing, fit_posterior_from(self.model, *inputs))
        return posterior

    def _assess_problems(self, indices: IndexArray) -> Assessment:
        model, measurements = self.model, self.measurements[indices]
        batch = model.whiten_batch(measurements)
        evidence = find_noise_evidence(model, measurements, batch, self.problem.noise)
        is_exact = self.fit.is_exact[indices]
        evidence.variance[is_exact] = _EXACT_NOISE_VARIANCE
        evidence.dof[is_exact] = VARIANCE_CONFIG.given_noise_dof
        fit = select_problems(self.fit, indices)
        fit = fit._replace(matrices=fit.matrices / batch.scale[:, None, None])
        posterior = self._get_posterior(indices, batch, evidence, fit)
        report_progress("Estimating errors", int(indices.max(initial=0)), len(self.is_noisy))
        return assess_fits(self.problem, model, batch, evidence, posterior, fit)


def _compute_weighted_mean(values: FloatArray, weights: BoolArray) -> FloatArray:
    """Average each matrix of `values` over the entries where `weights` is true."""
    return np.asarray((values * weights).sum(axis=(1, 2)) / weights.sum(axis=(1, 2)))
