"""Method "auto": ALS, then belief propagation, refined by variable projection, for each scaling."""

import math

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.checks import create_generator
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.base import Problem
from thinrank.solvers.sparse.als import fit_als
from thinrank.solvers.sparse.belief_propagation import fit_belief_propagation
from thinrank.solvers.sparse.config import AUTO_CONFIG as CONFIG
from thinrank.solvers.sparse.fallback import run_fallback_solvers
from thinrank.solvers.sparse.fit import FactoredFit
from thinrank.solvers.sparse.refinement import refine_to_exact
from thinrank.solvers.sparse.scaling import ColumnScaling, estimate_offsets, list_scalings
from thinrank.solvers.sparse.solution import ScaledFit, SparseSolution, solve_each_matrix


def _fit_truncated_svd(
    entries: SparseObservations, max_rank: int | None, mse_tolerance: float
) -> FactoredFit | None:
    """Return the SVD of a fully observed matrix, if it is small and exactly of low rank."""
    if len(entries) < math.prod(entries.shape) or min(entries.shape) > CONFIG.max_svd_size:
        return None
    left, values, right = np.linalg.svd(entries.values.reshape(entries.shape), full_matrices=False)
    rank = np.count_nonzero(np.cumsum(values[::-1] ** 2) > mse_tolerance * len(entries))
    fit = FactoredFit((left * values)[:, :rank], right[:rank].T, 1, is_exact=True, solver="svd")
    return fit if rank < len(values) and rank <= (max_rank or rank) else None


def _fit_scaled(scaling: ColumnScaling, problem: Problem, rng: np.random.Generator) -> FactoredFit:
    entries, tolerance = scaling.scale_entries(), problem.mse_tolerance * scaling.tolerance_factor
    noise_variance = min((problem.noise or 0.0) / scaling.scales[0], 1e6) ** 2
    fit = _fit_truncated_svd(entries, problem.rank, tolerance)
    if not (fit or noise_variance):
        fit = fit_als(entries, problem.rank, tolerance, create_generator(problem.seed, "short cut"))
    fit = fit or fit_belief_propagation(
        entries, problem.rank, tolerance, rng, min_noise_variance=noise_variance
    )
    return fit if noise_variance else refine_to_exact(entries, fit, tolerance)


def _compute_holdout_score(candidate: ScaledFit) -> float:
    """Compute the columns' mean log holdout error, plus a penalty for scaling and for centering."""
    fit, scaling = candidate
    if fit.is_exact or fit.holdout_rmse is None:
        return -np.inf if fit.is_exact else np.inf
    counts = scaling.unscaled.cols.entry_counts
    # With fewer entries, a column's own scale leaks its held-out entries.
    weights = counts * (counts >= min(CONFIG.min_column_entries, int(counts.max())))
    log_errors = np.log(fit.holdout_rmse + 1e-100) + np.log(scaling.scales)
    margin = 3 / np.sqrt(weights.sum())
    penalty = (0.1 + margin) * (not scaling.is_common) + margin * (scaling.offsets is not None)
    return float(np.average(log_errors, weights=weights) + penalty)


def _fit_scalings(
    entries: SparseObservations,
    offsets: FloatArray | None,
    tolerance_factor: float,
    problem: Problem,
    rng: np.random.Generator,
) -> list[ScaledFit]:
    """Fit under each scaling until one is exact. Otherwise, also try equalizing the errors."""
    candidates: list[ScaledFit] = []
    for scaling in list_scalings(
        entries, offsets, tolerance_factor, is_noise_common=bool(problem.noise)
    ):
        rmse = candidates[0][0].holdout_rmse if candidates else None
        if rmse is not None and not scaling.is_common and not scaling.explains_errors(rmse):
            continue
        candidates.append((fit := _fit_scaled(scaling, problem, rng), scaling))
        if fit.is_exact:
            return candidates
    fit, scaling = min(candidates, key=_compute_holdout_score)
    if not scaling.is_common and fit.holdout_rmse is not None:
        scaling = scaling.equalize_errors(fit.holdout_rmse)
        candidates.append((_fit_scaled(scaling, problem, rng), scaling))
    return candidates


def fit_best_scaling(entries: SparseObservations, problem: Problem) -> ScaledFit:
    """Return the first exact fit over the candidate scalings, or the best by holdout error."""
    rng = create_generator(problem.seed, "start")
    offsets, relative_std = estimate_offsets(entries)
    # Without centering, a fit that captures only large offsets must not count as exact.
    candidates = _fit_scalings(entries, None, min(10 * relative_std, 1) ** 2, problem, rng)
    if offsets is not None and not problem.rank and not candidates[-1][0].is_exact:
        candidates += _fit_scalings(entries, offsets, 1, problem, rng)
    best, scaling = min(candidates, key=_compute_holdout_score)
    return best._replace(iterations=sum(fit.iterations for fit, _ in candidates)), scaling


def _fit_matrix(entries: SparseObservations, problem: Problem) -> ScaledFit:
    """Run `fit_best_scaling`, and then the fallback solvers unless it soon found an exact fit."""
    fit, scaling = fit_best_scaling(entries, problem)
    if not fit.is_exact or fit.iterations > CONFIG.max_iterations_without_fallback:
        tolerance = problem.mse_tolerance * scaling.tolerance_factor
        rng = create_generator(problem.seed, "restarts")
        fit = run_fallback_solvers(scaling.scale_entries(), fit, problem.rank, tolerance, rng)
    return fit, scaling


def solve_sparse(problem: Problem) -> SparseSolution:
    """Solve each matrix by ALS, then belief propagation, then variable projection, as needed."""
    return solve_each_matrix(problem, _fit_matrix)
