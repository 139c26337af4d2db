"""Singular value thresholding (SVT; Cai, Candès and Shen, 2010), for a dense batch."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, compute_rms, compute_squared_norms
from thinrank.core.errors import DivergenceError
from thinrank.core.progress import report_progress
from thinrank.diagnostics.reasons import Reason
from thinrank.iterations.svt import apply_svt_step, get_svt_parameters
from thinrank.linalg.batch_loop import ArrayState, iterate, solve_in_chunks
from thinrank.linalg.spectrum import compute_spectrum
from thinrank.solvers.base import Problem
from thinrank.solvers.dense.diagnostics import DenseDiagnostics
from thinrank.solvers.dense.posterior_diagnostics import PosteriorDiagnostics
from thinrank.solvers.dense.solution import DenseSolution, solve_batch
from thinrank.solvers.measurement_model import BatchFit, MeasurementModel, count_model_dof


@dataclasses.dataclass(frozen=True)
class SvtConfig:
    """The heuristic limits of dense and sparse SVT. `tau` and `delta` have published defaults."""

    max_iterations: int = 2000
    max_relative_residual: float = 1e3
    """Above this, the iteration has diverged."""


SVT_CONFIG = SvtConfig()


def check_not_diverged(relative_residual: FloatArray | float, delta: float) -> None:
    """Raise `DivergenceError` if `relative_residual` is above its limit, or NaN."""
    if not np.all(relative_residual < SVT_CONFIG.max_relative_residual):
        raise DivergenceError(
            f"SVT diverged with delta={delta:.4g}; it always converges for a delta "
            "below 2 / ‖A‖², which is 2 for orthonormal rows or entries."
        )


def _compute_numerical_rank(matrices: FloatArray) -> FloatArray:
    if not len(matrices):
        return np.zeros(0, np.intp)
    values = compute_spectrum(matrices).values
    tolerance = 10 * math.sqrt(values.shape[1]) * np.finfo(values.dtype).eps
    return np.asarray(np.count_nonzero(values > tolerance * values.max(1, keepdims=True), axis=1))


def _fit_batch(
    model: MeasurementModel,
    measurements: FloatArray,
    tau: float,
    delta: float,
    iterations: int | None,
) -> BatchFit:
    """Run SVT for `iterations`, or if that is None until the residual is within tolerance."""
    operator = model.operator

    def advance_state(steps: Iterator[int], state: ArrayState) -> tuple[ArrayState, BoolArray]:
        report_progress("SVT", next(steps), iterations)
        _, _, dual, residual, values, norms = state
        dual, estimate = apply_svt_step(operator, dual, residual, tau, delta)
        residual = values - operator.measure(estimate)
        relative_residual = np.sqrt(compute_squared_norms(residual / norms[:, None]))
        check_not_diverged(relative_residual, delta)
        is_converged = (relative_residual <= model.tolerance) & (iterations is None)
        return (estimate, relative_residual, dual, residual, values, norms), is_converged

    def fit_chunk(values: FloatArray) -> BatchFit:
        rms = compute_rms(values)
        norms = np.where(rms > 0, rms * math.sqrt(operator.n_measurements), 1)
        zeros = np.zeros((len(values), *model.shape), values.dtype)
        initial: ArrayState = (
            zeros,
            np.ones_like(norms),
            np.zeros_like(values),
            values,
            values,
            norms,
        )
        (estimate, relative_residual, *_), counts = iterate(
            functools.partial(advance_state, itertools.count()),
            initial,
            iterations or SVT_CONFIG.max_iterations,
        )
        rank = _compute_numerical_rank(estimate)
        model_dof = count_model_dof(rank, model.shape)
        is_exact = (relative_residual <= model.tolerance) & (model_dof < operator.n_measurements)
        squared_row_norm = operator.energy / operator.n_measurements
        noise_std = relative_residual * norms / np.sqrt(squared_row_norm * np.maximum(model_dof, 1))
        solver = np.full(len(rank), "svt", object)
        return BatchFit(
            estimate, rank, counts, is_exact, relative_residual**2, noise_std, is_exact, solver
        )

    return solve_in_chunks(fit_chunk, measurements, model.shape)


class _SVTDiagnostics(PosteriorDiagnostics):
    """SVT rejects every fit that is not within its tolerance."""

    rejection_reason = Reason.NOT_CONVERGED
    generate_fit_checks = DenseDiagnostics.generate_fit_checks


def solve_dense_svt(problem: Problem) -> DenseSolution:
    """Solve a batch by SVT, with the published defaults for `tau` and `delta`."""
    tau, delta = get_svt_parameters(problem.dense_form[0].operator, problem.tau, problem.delta)
    fit_batch = functools.partial(_fit_batch, tau=tau, delta=delta, iterations=problem.iterations)
    return solve_batch(problem, fit_batch, _SVTDiagnostics)
