"""From a function that fits one matrix by its entries to a `Solution`."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.checks import create_generator
from thinrank.core.progress import report_progress
from thinrank.core.threads import serial_blas
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.base import Problem, Solution
from thinrank.solvers.estimates import FactoredEstimate
from thinrank.solvers.sparse.belief_propagation import fit_belief_propagation
from thinrank.solvers.sparse.config import VARIABLE_PROJECTION_CONFIG
from thinrank.solvers.sparse.constant_columns import fill_constant_columns
from thinrank.solvers.sparse.continuation import fit_by_continuation, needs_continuation
from thinrank.solvers.sparse.diagnostics import SparseDiagnostics
from thinrank.solvers.sparse.fit import FactoredFit, create_zero_fit
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.scaling import ColumnScaling, compute_common_scaling
from thinrank.solvers.sparse.variable_projection import fit_variable_projection

type ScaledFit = tuple[FactoredFit, ColumnScaling]
type MatrixFitter = Callable[[SparseObservations, Problem], ScaledFit]
type SparseSolution = Solution[FactoredEstimate, SparseDiagnostics]


def _run_fitter(
    fit_matrix: MatrixFitter, entries: SparseObservations, problem: Problem
) -> ScaledFit:
    if not entries.values.any():
        return create_zero_fit(entries), compute_common_scaling(entries)
    with serial_blas, np.errstate(all="ignore"):  # Solvers detect overflow themselves.
        return fit_matrix(entries, problem)


def _refit_entries(
    fit_matrix: MatrixFitter,
    problem: Problem,
    scaled_fit: ScaledFit,
    entries: SparseObservations,
    spectrum: MaskSpectrum,
) -> FactoredFit:
    """Fit some of the scaled entries, by the algorithm that produced `scaled_fit`."""
    fit, scaling = scaled_fit
    if fit.holdout_residuals is not None and entries.values.any():
        rng = create_generator(problem.seed, "refit")
        options = problem.rank, problem.mse_tolerance * scaling.tolerance_factor, rng
        if needs_continuation(fit, spectrum):
            return fit_by_continuation(entries, spectrum, *options)
        return fit_belief_propagation(entries, *options)
    if fit.solver == "variable_projection":  # One descent, since multistart takes seconds.
        stall_tolerance = VARIABLE_PROJECTION_CONFIG.stall_tolerances[0]
        return fit_variable_projection(entries, fit, problem.mse_tolerance, stall_tolerance)
    unscaled = entries.with_values(entries.values * scaling.scales[entries.rows.indices])
    refit, other = _run_fitter(fit_matrix, unscaled, problem)
    refit = other.restore_offsets(refit, problem.mse_tolerance)
    return FactoredFit(refit.left, refit.right * (other.scales / scaling.scales)[:, None])


def _pad_factor(factor: FloatArray) -> FloatArray:
    """Append the row of zeros that `FactoredEstimate` needs."""
    return np.pad(np.ascontiguousarray(factor), ((0, 1), (0, 0)))


def solve_each_matrix(problem: Problem, fit_matrix: MatrixFitter) -> SparseSolution:
    """Solve one matrix at a time, with `fit_matrix(entries, problem)`."""
    matrices = problem.to_observed_matrices()
    counts = np.array([len(observed.values) for observed in matrices], int)
    problem.check_rank(problem.shape, None)
    if matrices:  # Empty rows and columns stay undetermined, so they need no measurements.
        used_shape = matrices[counts.argmax()].entries.shape if counts.any() else problem.shape
        rows, cols = (max(length, problem.rank or 0) for length in used_shape)
        problem.check_rank((rows, cols), counts.max())
    if problem.method == "auto" and problem.is_completion:
        matrices = [fill_constant_columns(observed) for observed in matrices]
    parts, factors = [], []
    for index, observed in enumerate(matrices):
        if index:
            report_progress("Completing matrices", index, len(matrices))
        single = dataclasses.replace(problem, data=observed)
        fit, scaling = _run_fitter(fit_matrix, observed.entries, single)
        refit = functools.partial(_refit_entries, fit_matrix, single, (fit, scaling))
        parts.append(part := SparseDiagnostics(single, fit, scaling, refit))
        right = part.fit.right * scaling.scales[:, None]
        factors.append((_pad_factor(part.fit.left), _pad_factor(right)))
    return Solution(
        frozenset(part.fit.solver for part in parts),
        np.array([part.fit.iterations for part in parts], int),
        counts,
        FactoredEstimate(matrices, factors, problem.shape, problem.dtype, problem.is_completion),
        parts,
    )
