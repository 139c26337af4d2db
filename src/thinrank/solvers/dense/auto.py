"""The default dense solver: OAMP, refined by Gauss-Newton, then a greedy rank increase.

Where none of them fits exactly or finds a clear spectral gap, the estimate is a posterior mean.
"""

import functools
import math

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.linalg.batch_loop import assign_problems, select_problems, solve_in_chunks
from thinrank.solvers.base import Problem
from thinrank.solvers.dense.gauss_newton import fit_fixed_rank, grow_rank
from thinrank.solvers.dense.jacobian import compute_balanced_factors
from thinrank.solvers.dense.oamp import solve_oamp
from thinrank.solvers.dense.posterior import Posterior, allocate_posterior
from thinrank.solvers.dense.posterior_diagnostics import PosteriorDiagnostics
from thinrank.solvers.dense.shrinkage import (
    create_posterior_fit,
    fit_posterior_from,
    has_spectral_gap,
)
from thinrank.solvers.dense.solution import DenseSolution, check_rank, create_solution
from thinrank.solvers.dense.tangent_space import DenseTangentSpace
from thinrank.solvers.dense.variance_components import find_noise_evidence
from thinrank.solvers.measurement_model import (
    RANK_CONFIG,
    BatchFit,
    MeasurementModel,
    WhitenedBatch,
    count_model_dof,
)


def solve_dense(problem: Problem) -> DenseSolution:
    """Search for an exact fit of each matrix, and otherwise estimate its posterior mean."""
    check_rank(problem)
    model, measurements, _ = problem.dense_form
    # OAMP assumes a white error, but under a mask the error concentrates in the missing entries.
    use_oamp = model.whitened.is_orthonormal and len(measurements) > 0 and not model.is_mask
    fit_chunk = functools.partial(_fit_chunk, problem, use_oamp)
    fit, posteriors = solve_in_chunks(fit_chunk, measurements, model.shape)
    return create_solution(problem, fit, PosteriorDiagnostics, stored_posteriors=posteriors)


def _fit_chunk(
    problem: Problem, use_oamp: bool, chunk: FloatArray
) -> tuple[BatchFit, tuple[BoolArray, Posterior]]:
    """Fit measurements of shape (count, m). Return which problems needed a posterior, and those."""
    model, rank = problem.dense_form[0], problem.rank
    batch = model.whiten_batch(chunk)
    evidence = find_noise_evidence(model, chunk, batch, problem.noise)
    noise_variance = evidence.variance if evidence.dof.any() else None

    def search_exact_fits(is_selected: BoolArray) -> None:
        _refine_by_gauss_newton(model, batch, fit, rank, is_selected)
        _restart_from_rank_zero(model, batch, fit, rank, noise_variance, is_selected)

    def update_posteriors(is_selected: BoolArray) -> None:
        if is_selected.any():
            inputs = select_problems((batch, evidence, fit), is_selected)
            assign_problems(posterior, is_selected, fit_posterior_from(model, *inputs))

    fit = solve_oamp(model, batch, noise_variance) if use_oamp else grow_rank(model, batch, rank)
    needs_posteriors = rank is None and not fit.is_exact.all()
    posterior = allocate_posterior(model, len(chunk) * needs_posteriors, batch.values.dtype)
    is_skipped = np.zeros(len(chunk), bool)
    if use_oamp:
        if needs_posteriors:
            is_skipped = ~fit.is_exact & _is_search_unpromising(model, batch, fit)
            update_posteriors(is_skipped)
            is_skipped &= ~_is_near_exact(posterior)
        search_exact_fits(~is_skipped)
    if model.is_invertible and noise_variance is not None:
        _assign_exact_inverse(model, batch, fit, (noise_variance == 0) & ~fit.is_exact, rank)
    fit = fit._replace(is_accepted=_is_acceptable(model, batch, fit, noise_variance))

    is_shrunk = ~fit.is_exact & (batch.counts > 0) & needs_posteriors
    is_clear = is_shrunk & ~is_skipped
    if is_clear.any():
        # A residual above a known noise is a tail only if the operator can resolve all of it.
        is_clear &= fit.is_accepted if model.is_invertible else model.is_significant(batch, fit)
        is_shrunk[is_clear] = ~has_spectral_gap(model, *select_problems((batch, fit), is_clear))
    update_posteriors(is_shrunk & ~is_skipped)
    indices = np.flatnonzero(is_shrunk)
    subset, evidence, posterior = select_problems((batch, evidence, posterior), indices)
    if len(indices):
        shrunk = create_posterior_fit(model, subset, evidence, posterior, not problem.is_completion)
        _refine_by_gauss_newton(model, subset, shrunk, None, _is_near_exact(posterior))
        is_better = shrunk.is_exact | ~_is_oamp_sufficient(
            model, select_problems(fit, indices), shrunk
        )
        _merge_candidates(fit, indices, shrunk, is_better)
    fit = fit._replace(
        matrices=(fit.matrices * batch.scale[:, None, None]).astype(chunk.dtype, copy=False),
        noise_std=np.sqrt(fit.noise_variance) * batch.scale,
    )
    return fit, (is_shrunk, posterior)


def _is_oamp_sufficient(model: MeasurementModel, fit: BatchFit, shrunk: BatchFit) -> BoolArray:
    """Test whether OAMP has shrunk all but the weakest component, under white noise."""
    is_similar = (fit.rank > 0) & (fit.rank <= shrunk.rank) & (shrunk.rank <= fit.rank + 1)
    return np.asarray((fit.solver == "oamp") & is_similar & (model.whitened.noise_gains is None))


def _is_near_exact(posterior: Posterior) -> BoolArray:
    """Test whether the residual is small enough to suggest an exact or nearly exact fit."""
    variances = posterior.tail_variance + posterior.noise_variance
    return np.asarray(variances < RANK_CONFIG.max_search_variance)


def _is_search_unpromising(
    model: MeasurementModel, batch: WhitenedBatch, fit: BatchFit
) -> BoolArray | bool:
    """Test whether Gauss-Newton should wait for evidence of an exact fit from the posterior.

    It is slow under a large operator, and under an invertible one it would try every rank.
    """
    limit = RANK_CONFIG.max_search_variance * model.compute_signal_power(batch)
    return model.is_invertible or (model.is_costly & (fit.noise_variance > limit))


def _is_noise_consistent(fit: BatchFit, noise_variance: FloatArray | None) -> BoolArray | bool:
    """Test whether a known `noise_variance` explains each fit's residual."""
    return (
        noise_variance is None
        or fit.noise_variance <= DIAGNOSTICS_CONFIG.max_noise_ratio**2 * noise_variance
    )


def _is_acceptable(
    model: MeasurementModel, batch: WhitenedBatch, fit: BatchFit, noise_variance: FloatArray | None
) -> BoolArray:
    """Test whether each fit is exact, or else significant and consistent with a known noise."""
    return np.asarray(
        fit.is_exact
        | (model.is_significant(batch, fit) & _is_noise_consistent(fit, noise_variance))
    )


def _merge_candidates(
    fit: BatchFit, indices: IndexArray, candidates: BatchFit, is_better: BoolArray
) -> None:
    """Overwrite `fit` at `indices` where `is_better`. The iterations of both always count."""
    iterations = fit.iterations[indices] + candidates.iterations
    assign_problems(fit, indices[is_better], select_problems(candidates, is_better))
    fit.iterations[indices] = iterations


def _refine_by_gauss_newton(
    model: MeasurementModel,
    batch: WhitenedBatch,
    fit: BatchFit,
    rank: int | None,
    is_selected: BoolArray,
) -> None:
    """Continue from `fit`, at its rank or at `rank`, since slow convergence resembles noise."""
    ranks = fit.rank.copy() if rank is None else np.full_like(fit.rank, rank)
    is_unconverged = (~fit.is_exact | (fit.rank > ranks)) & (ranks > 0) & is_selected
    if rank is None:  # Without residual degrees of freedom, no fit counts as exact.
        is_unconverged &= count_model_dof(ranks, model.shape) < batch.counts
    for group_rank in np.unique(ranks[is_unconverged]):
        indices = np.flatnonzero(is_unconverged & (ranks == group_rank))
        factors = compute_balanced_factors(fit.matrices[indices], group_rank)
        refined, _ = fit_fixed_rank(model, select_problems(batch, indices), factors)
        _merge_candidates(fit, indices, refined, refined.is_exact | (rank is not None))


def _restart_from_rank_zero(
    model: MeasurementModel,
    batch: WhitenedBatch,
    fit: BatchFit,
    rank: int | None,
    noise_variance: FloatArray | None,
    is_selected: BoolArray,
) -> None:
    """Run the greedy rank increase where `fit` is inexact or not unique, and keep the better."""
    if not is_selected.any():
        return
    indices = np.flatnonzero(
        is_selected & (~fit.is_exact | _find_non_unique_fits(model, batch, fit))
    )
    if not len(indices):
        return
    subset, current = select_problems(batch, indices), select_problems(fit, indices)
    is_accepted = _is_acceptable(model, batch, fit, noise_variance)[indices]
    grown = grow_rank(model, subset, rank, np.where(is_accepted, current.rank, min(model.shape)))
    if rank is None:  # If neither fit is significant, OAMP's shrinkage gives the lower error.
        gain = model.score_rank(subset, current) - model.score_rank(subset, grown)
        has_lower_score = (gain > RANK_CONFIG.min_criterion_gain) & model.is_significant(
            subset, grown
        )
    else:
        has_lower_score = grown.noise_variance < current.noise_variance
    is_better = np.where(
        current.is_exact,
        grown.is_exact & (grown.rank < current.rank),
        grown.is_exact | has_lower_score,
    )
    _merge_candidates(fit, indices, grown, is_better)


def _find_non_unique_fits(
    model: MeasurementModel, batch: WhitenedBatch, fit: BatchFit
) -> BoolArray:
    """Mark all exact fits above rank 1, if one in a sample of the highest rank is not unique.

    An operator can be a mask in another basis, such as a partial Fourier transform. OAMP then
    finds exact fits of too high a rank. The sample is the fits with the most iterations.
    """
    is_candidate = fit.is_exact & (fit.rank > 1)
    if not is_candidate.any():
        return is_candidate
    rank = int(fit.rank[is_candidate].max())
    indices = np.flatnonzero(is_candidate & (fit.rank == rank))
    order = np.argsort(-fit.iterations[indices], kind="stable")
    sample = indices[order[: RANK_CONFIG.uniqueness_sample_size]]
    space = DenseTangentSpace(
        model, select_problems(batch, sample), fit.matrices[sample], rank, is_exact=True
    )
    is_non_unique = space.probe_null_space(0) >= DIAGNOSTICS_CONFIG.max_null_space_fraction
    return np.asarray(is_candidate & is_non_unique.any())


def _assign_exact_inverse(
    model: MeasurementModel,
    batch: WhitenedBatch,
    fit: BatchFit,
    is_noiseless: BoolArray,
    max_rank: int | None,
) -> None:
    """Invert the operator where `is_noiseless`, and keep the solutions up to `max_rank`."""
    if not len(indices := np.flatnonzero(is_noiseless)):
        return
    subset = select_problems(batch, indices)
    matrices = model.whitened.basis.spread(subset.values * model.exact_weights**2)
    inverse = model.truncate_to_numerical_rank(
        subset, matrices, fit.iterations[indices], "pseudoinverse"
    )
    inverse.is_exact[:] = True
    is_allowed = inverse.rank <= (max_rank or math.inf)
    assign_problems(fit, indices[is_allowed], select_problems(inverse, is_allowed))
