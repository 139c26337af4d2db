"""Inexact Gauss-Newton on the factors L Rᴴ, at a fixed rank or with a greedy rank increase.

Each step is a ridge-regularized linearization, solved by conjugate gradients, and a line search.
Zilber and Nadler (2022) analyze this family of methods.
"""

import dataclasses
import itertools
import math

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, compute_real_dots
from thinrank.core.progress import report_progress
from thinrank.linalg.batch_loop import ArrayState, assign_problems, iterate, select_problems
from thinrank.linalg.rows import add_scaled
from thinrank.operators.base import LinearMap
from thinrank.solvers.dense.jacobian import (
    apply_jacobian,
    apply_jacobian_adjoint,
    compute_balanced_factors,
    multiply_factors,
    solve_normal_equations,
)
from thinrank.solvers.measurement_model import (
    RANK_CONFIG,
    BatchFit,
    MeasurementModel,
    WhitenedBatch,
    count_model_dof,
    is_large,
)


@dataclasses.dataclass(frozen=True)
class GaussNewtonConfig:
    """The stopping rules and the line search of Gauss-Newton. All are heuristic."""

    max_iterations: int = 100
    min_relative_decrease: float = 0.02
    """Of the loss in one step, relative to the squared residual."""
    cg_tolerance: float = 0.1
    max_cg_iterations: int = 100
    step_sizes: tuple[float, ...] = (*0.6 ** np.arange(-1, 12), 0.0)
    """The grid of the line search. It must end in 0."""


CONFIG = GaussNewtonConfig()


def _minimize_loss(
    model: MeasurementModel, batch: WhitenedBatch, factors: FloatArray, weights: FloatArray | float
) -> tuple[BatchFit, FloatArray]:
    """Iterate until `factors` fit exactly or stall. Return the fit and its factors.

    The ridge is that of a Gaussian prior on the factors, with the current residual as the noise.
    It bounds the unmeasured entries, and vanishes as the fit becomes exact.
    """
    basis, rows, rank = model.whitened.basis, model.shape[0], factors.shape[2]

    def advance_state(state: ArrayState) -> tuple[ArrayState, BoolArray]:
        factors, residual, values, precision, counts = state
        weighted = residual * precision
        squared_norm = compute_real_dots(residual, weighted)
        ridge = math.sqrt(rank) * squared_norm / np.maximum(counts, 1)
        rhs = add_scaled(apply_jacobian_adjoint(factors, basis.spread(weighted)), -ridge, factors)
        step = solve_normal_equations(
            basis,
            rows,
            factors,
            precision,
            ridge,
            rhs,
            CONFIG.cg_tolerance,
            CONFIG.max_cg_iterations,
        )
        step_size, decrease = search_step_size(
            basis, rows, factors, step, residual, precision, ridge[:, None, None]
        )
        factors = add_scaled(factors.copy(), step_size, step)
        residual = values - basis.measure(multiply_factors(factors, rows))
        is_stalled = ~(decrease > CONFIG.min_relative_decrease * squared_norm)
        is_exact = model.is_exact(residual * (precision > 0), counts)
        return (factors, residual, values, precision, counts), is_stalled | is_exact

    precision = np.broadcast_to(batch.observed_mask * weights**2, batch.values.shape)
    residual = batch.values - basis.measure(multiply_factors(factors, rows))
    initial: ArrayState = factors, residual, batch.values, precision, batch.counts
    (factors, *_), iterations = iterate(advance_state, initial, CONFIG.max_iterations)
    matrices = multiply_factors(factors, rows)
    return model.truncate_to_numerical_rank(batch, matrices, iterations, "gauss_newton"), factors


def search_step_size(
    basis: LinearMap,
    rows: int,
    factors: FloatArray,
    step: FloatArray,
    residual: FloatArray,
    precision: FloatArray,
    ridge: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return the best of `CONFIG.step_sizes`, and by how much it decreases the penalized loss."""
    # The residual is quadratic in the step size, so the loss is a known quartic.
    terms = [
        residual,
        -basis.measure(apply_jacobian(factors, step, rows)),
        -basis.measure(multiply_factors(step, rows)),
    ]
    losses = _evaluate_on_grid(terms, precision) + _evaluate_on_grid([factors, step], ridge)
    return np.take(CONFIG.step_sizes, losses.argmin(axis=1)), losses[:, -1] - losses.min(axis=1)


def _evaluate_on_grid(terms: list[FloatArray], weights: FloatArray | float) -> FloatArray:
    """Compute the weighted ‖Σ tⁱ terms[i]‖² for each t in `CONFIG.step_sizes`."""
    grid, weighted = np.array(CONFIG.step_sizes), [term * weights for term in terms]
    pairs = itertools.combinations_with_replacement(range(len(terms)), 2)
    return np.asarray(
        sum(
            np.outer(compute_real_dots(terms[i], weighted[j]), (1 + (i < j)) * grid ** (i + j))
            for i, j in pairs
        )
    )


def fit_fixed_rank(
    model: MeasurementModel, batch: WhitenedBatch, factors: FloatArray
) -> tuple[BatchFit, FloatArray]:
    """Fit least squares at the rank of the initial `factors`. Return the fit and its factors."""
    fit, factors = _minimize_loss(model, batch, factors, model.compute_robust_weights(batch))
    if model.whitened.noise_gains is not None and (is_noisy := ~fit.is_exact).any():
        # Whitening speeds the search for an exact fit, but would amplify noise.
        refit, factors[is_noisy] = _minimize_loss(
            model, select_problems(batch, is_noisy), factors[is_noisy], model.noise_weights
        )
        refit.iterations[:] += fit.iterations[is_noisy]
        assign_problems(fit, is_noisy, refit)
    return fit, factors


def _append_component(
    model: MeasurementModel, batch: WhitenedBatch, factors: FloatArray
) -> FloatArray:
    """Append the gradient's leading singular pair, scaled by an exact line search."""
    basis, rows = model.whitened.basis, model.shape[0]
    precision = model.compute_robust_weights(batch) ** 2
    weighted = (batch.values - basis.measure(multiply_factors(factors, rows))) * precision
    component = compute_balanced_factors(basis.spread(weighted), 1)
    measured = basis.measure(multiply_factors(component, rows))
    step_size = compute_real_dots(measured, weighted) / (
        compute_real_dots(measured, measured * precision) + 1e-300
    )
    return np.concatenate([factors, component * np.sqrt(np.abs(step_size))[:, None, None]], axis=2)


def grow_rank(
    model: MeasurementModel,
    batch: WhitenedBatch,
    final_rank: int | None,
    max_ranks: IndexArray | None = None,
) -> BatchFit:
    """Increase the rank from zero, until the fit is exact or the rank criterion stops decreasing.

    With `final_rank`, return the fit at that rank unless a lower one is exact. Otherwise
    `max_ranks` may limit each problem's rank.
    """
    count, shape = len(batch.values), model.shape
    zeros, iterations = np.zeros((count, *shape), batch.values.dtype), np.zeros(count, np.intp)
    best = model.evaluate_fit(batch, zeros, iterations.copy(), iterations.copy(), "gauss_newton")
    active = np.flatnonzero(batch.values.any(axis=1))
    factors = np.zeros((len(active), sum(shape), 0), batch.values.dtype)
    for rank in range(1, (final_rank or min(shape)) + 1):
        model_dof = count_model_dof(rank, shape)
        if final_rank is None:
            is_feasible = (batch.counts[active] > model_dof) | (rank == 1)
            is_feasible &= max_ranks is None or max_ranks[active] >= rank
            active, factors = active[is_feasible], factors[is_feasible]
        if not len(active):
            break
        subset = select_problems(batch, active)
        fit, factors = fit_fixed_rank(model, subset, _append_component(model, subset, factors))
        iterations[active] += fit.iterations
        is_better = (
            fit.is_exact
            | (final_rank is not None)
            | (subset.counts <= model_dof)  # The criterion is undefined; prefer rank 1 to 0.
            | (
                model.score_rank(subset, fit)
                < model.score_rank(subset, select_problems(best, active))
            )
        )
        assign_problems(best, active[is_better], select_problems(fit, is_better))
        current = select_problems(best, active)
        is_past_best = rank >= current.rank + RANK_CONFIG.max_ranks_past_best
        is_done = fit.is_exact | (is_past_best & model.is_significant(subset, current))
        if final_rank is None and is_large(shape):
            is_done |= rank >= current.rank + RANK_CONFIG.max_ranks_without_gain
        report_progress("Increasing the rank", rank, final_rank)
        active, factors = active[~is_done], factors[~is_done]
    return best._replace(iterations=iterations)
