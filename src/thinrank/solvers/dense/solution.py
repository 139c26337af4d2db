"""From a function that fits a dense batch to a `Solution`, with its diagnostics."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from thinrank.core.arrays import (
    FloatArray,
    IndexArray,
    compute_rms,
)
from thinrank.core.threads import (
    estimate_svd_flops,
    run_interruptibly,
    serial_blas,
)
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.operators.structure import Mirrored, Structure
from thinrank.solvers.base import Problem, Solution
from thinrank.solvers.dense.diagnostics import DenseDiagnostics
from thinrank.solvers.dense.posterior_diagnostics import PosteriorDiagnostics
from thinrank.solvers.estimates import SVD, DenseEstimate
from thinrank.solvers.measurement_model import (
    BatchFit,
    MeasurementModel,
)

type BatchFitter = Callable[[MeasurementModel, FloatArray], BatchFit]
type DenseSolution = Solution[DenseEstimate, DenseDiagnostics]


def _compute_truncated_svd(matrices: FloatArray, rank: IndexArray) -> SVD:
    flop_count = len(rank) * estimate_svd_flops(*matrices.shape[1:])
    with serial_blas:
        left, values, right = run_interruptibly(
            np.linalg.svd, matrices, False, flop_count=flop_count
        )
    max_rank = rank.max(initial=0)
    values = values[:, :max_rank] * (np.arange(max_rank) < rank[:, None])
    return left[:, :, :max_rank], values, right[:, :max_rank]


@np.errstate(all="ignore")
def _project_fit(fit: BatchFit, structure: Structure) -> tuple[BatchFit, FloatArray]:
    """Impose `structure`, and reject the fits that it changes much. Return the relative changes."""
    matrices = structure.project_matrices(fit.matrices)
    distance = compute_rms(matrices - fit.matrices) / compute_rms(matrices)
    is_far = distance > DIAGNOSTICS_CONFIG.max_projection_distance
    return fit._replace(matrices=matrices, is_accepted=fit.is_accepted & ~is_far), distance


def check_rank(problem: Problem) -> None:
    """Raise `InputError` if no matrix of the batch has enough measurements for the given rank."""
    if problem.rank is not None:
        counts = (~np.isnan(problem.dense_form[1])).sum(axis=1)
        problem.check_rank(problem.shape, counts.max() if len(counts) else None)


def solve_batch(
    problem: Problem,
    fit_batch: BatchFitter,
    diagnostics_type: type[DenseDiagnostics] = PosteriorDiagnostics,
) -> DenseSolution:
    """Solve all matrices of `problem` as one batch, with `fit_batch(model, measurements)`."""
    check_rank(problem)
    return create_solution(problem, fit_batch(*problem.dense_form[:2]), diagnostics_type)


def create_solution(
    problem: Problem, fit: BatchFit, diagnostics_type: type[DenseDiagnostics], **fields: Any
) -> DenseSolution:
    """Impose the structure on `fit`. `fields` are those that `diagnostics_type` adds."""
    model, measurements, structure = problem.dense_form
    is_measured = ~np.isnan(measurements)
    counts, distance = is_measured.sum(axis=1), np.zeros(len(measurements))
    if structure and diagnostics_type.needs_projection:
        fit, distance = _project_fit(fit, structure)
    # Diagnostics run on demand, and by then the caller may have reused their array.
    copy = dataclasses.replace(problem, data=measurements.copy())
    diagnostics = diagnostics_type(copy, model, fit, distance, **fields)
    undetermined = diagnostics.undetermined
    compute_svd = functools.partial(_compute_truncated_svd, fit.matrices, fit.rank)
    estimate = DenseEstimate(fit.matrices, undetermined, compute_svd, fit.rank)
    if problem.is_completion:
        is_observed = is_measured.reshape(problem.data.shape)
        matrices = np.where(is_observed, problem.data, np.where(undetermined, np.nan, fit.matrices))
        estimate = dataclasses.replace(estimate, matrices=matrices, is_observed=is_observed)
    elif isinstance(model.operator, Mirrored):
        counts //= 2  # The second half is implied, not measured.
    return Solution(frozenset(fit.solver), fit.iterations, counts, estimate, [diagnostics])
