"""The choice of solver. To add one, write its module and add a line to `RULES`."""

from collections.abc import Callable

import numpy as np

from thinrank.core.arrays import FloatArray, compute_rms, replace_nan_with_zero
from thinrank.operators import Entries
from thinrank.solvers.base import Problem, Solver
from thinrank.solvers.dense.auto import solve_dense
from thinrank.solvers.dense.density_admm import solve_density
from thinrank.solvers.dense.svt import solve_dense_svt
from thinrank.solvers.measurement_model import is_large
from thinrank.solvers.sparse.auto import solve_sparse
from thinrank.solvers.sparse.config import AUTO_CONFIG
from thinrank.solvers.sparse.least_squares import solve_least_squares
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.solvers.sparse.svt import solve_sparse_svt
from thinrank.solvers.table.auto import solve_table


def is_table(problem: Problem) -> bool:
    """Test for one dense real matrix, with no method, rank or noise given."""
    is_constrained = problem.method != "auto" or problem.rank or problem.noise
    return problem.time_index is not None and problem.dtype.kind != "c" and not is_constrained


def is_density(problem: Problem) -> bool:
    """Test for density matrices of unknown rank, under an operator that can be whitened."""
    if problem.structure != "density" or problem.rank or not len(problem.data):
        return False
    return problem.dense_form[0].whitened.is_orthonormal


def is_entrywise(problem: Problem) -> bool:
    """Test whether to solve one matrix at a time by its entries, rather than as a dense batch."""
    if not problem.is_completion:
        is_plain = problem.structure is None and problem.loss.weights is None
        return is_plain and isinstance(problem.operator, Entries) and is_large(problem.shape)
    is_single = isinstance(problem.data, ObservedMatrix) or problem.time_index is not None
    return is_single or is_large(problem.shape) or not _has_homogeneous_columns(problem.data)


def _has_homogeneous_columns(stack: FloatArray) -> bool:
    """Test that all columns have similar scales, and that none is always nearly constant."""
    scales = compute_rms(np.moveaxis(replace_nan_with_zero(stack), 2, 0))
    highs, lows = np.fmax.reduce(stack, axis=1), np.fmin.reduce(stack, axis=1)
    is_constant = (np.abs(highs - lows) <= AUTO_CONFIG.min_relative_range * np.abs(highs)).all(
        axis=0
    )
    min_scale = scales[scales > 0].min(initial=np.inf)
    return bool(
        scales.max() <= AUTO_CONFIG.common_scale_ratios[0] * min_scale
        and not is_constant[scales > 0].any()
    )


RULES: list[tuple[Callable[[Problem], bool], Solver]] = [
    (lambda problem: problem.method == "svt" and problem.is_completion, solve_sparse_svt),
    (lambda problem: problem.method == "svt", solve_dense_svt),
    (lambda problem: problem.method == "gauss-newton", solve_least_squares),
    (is_table, solve_table),  # An exact low-rank fit, or else the table model.
    (is_density, solve_density),  # ADMM.
    (is_entrywise, solve_sparse),  # ALS, then belief propagation, then variable projection.
    (lambda problem: True, solve_dense),  # OAMP, then Gauss-Newton.
]


def select_solver(problem: Problem) -> Solver:
    """Return the solver of the first rule that applies to `problem`."""
    return next(solver for applies, solver in RULES if applies(problem))
