"""One dense real matrix: a low-rank fit or the table model, whichever validates better."""

import dataclasses
import functools
from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray, replace_nan_with_zero
from thinrank.core.checks import check_finite
from thinrank.core.threads import serial_blas
from thinrank.solvers.base import Problem, Solution
from thinrank.solvers.estimates import SVD
from thinrank.solvers.sparse.auto import solve_sparse
from thinrank.solvers.sparse.solution import SparseSolution
from thinrank.solvers.table.comparison import count_sample_rows, is_low_rank_better
from thinrank.solvers.table.solution import TableDiagnostics
from thinrank.tables.config import CONFIG
from thinrank.tables.pipeline import Table
from thinrank.tables.subspace import Subspace
from thinrank.tables.time_index import TimeIndex


def _solve_row_sample(problem: Problem, values: FloatArray) -> SparseSolution:
    """Fit a low rank to `values`, or to a sample of its rows if it is tall."""
    count = count_sample_rows(values.shape[1])
    if len(values) > 2 * count:
        # The most complete row of each stratum, and the most complete ones that have each column.
        observed_mask = ~np.isnan(values)
        row_counts = observed_mask.sum(axis=1, dtype=np.int16)
        strata = row_counts[: len(values) // count * count].reshape(count, -1)
        rows = strata.argmax(axis=1) + strata.shape[1] * np.arange(count)
        for j in np.flatnonzero(observed_mask[rows].sum(axis=0) < values.shape[1]):
            rows = np.union1d(
                rows, np.argsort(observed_mask[:, j] * row_counts)[-values.shape[1] :]
            )
        values = values[rows]
    return solve_sparse(dataclasses.replace(problem, data=values[None]))


def _extract_exact_svd(solution: SparseSolution) -> SVD | None:
    """Return the SVD of a fit that is exact, with residual degrees of freedom."""
    (diagnostics,), (rows, cols) = solution.diagnostics, solution.estimate.shape
    if not diagnostics.is_verified_exact:
        return None
    # A row or column of zeros fits any factors, so it verifies nothing. Its own factor is rounding
    # error, which after scaling would pass for a linear relation among the others.
    observed = diagnostics.observed
    is_nonzero_row, is_nonzero_column = (
        np.bincount(indices[observed.values != 0], minlength=length) > 0
        for indices, length in zip(observed.compute_coordinates(), (rows, cols), strict=True)
    )
    if 1 < min(is_nonzero_row.sum(), is_nonzero_column.sum()) <= diagnostics.fit.rank:
        return None
    left, values, right = solution.estimate.compute_svd()
    return left[0] * is_nonzero_row[:, None], values[0], right[0] * is_nonzero_column


def _has_full_column_rank(values: FloatArray) -> bool:
    """Test whether the complete rows alone rule out an exact low rank."""
    rows = values[~np.isnan(values).any(axis=1)]
    rows = rows[:: len(rows) // count_sample_rows(values.shape[1]) + 1]
    if len(rows) <= values.shape[1] or not rows.any(axis=0).all():
        return False
    with serial_blas:
        singular_values = np.linalg.svdvals(rows / np.abs(rows).max(axis=0))
    return bool(singular_values[-1] > CONFIG.min_full_rank_ratio * singular_values[0])


def find_exact_subspace(values: FloatArray, seed: int) -> Subspace | None:
    """Find the subspace in which the rows of `values` lie exactly, if there is one."""
    if _has_full_column_rank(values):
        return None
    svd = _extract_exact_svd(_solve_row_sample(Problem(values[None], seed=seed), values))
    return Subspace.from_svd(*svd[1:]) if svd else None


def _orient_table(values: FloatArray, time_index: TimeIndex) -> tuple[Table, bool]:
    """Return the table with time along its rows, and whether that transposed it."""
    is_unspecified = (
        time_index.times is None and time_index.ordered is None and not time_index.period
    )
    if time_index.labels_columns or (is_unspecified and values.shape[1] > 2 * len(values)):
        transposed = Table(values.T, time_index)
        if time_index.labels_columns or transposed.periods is not None:
            return transposed, True
    return Table(values, time_index), False


def _clip_if_nonnegative(solution: SparseSolution) -> SparseSolution:
    """Bound the estimate below by zero, if the data is noisy and has no negative value."""
    (diagnostics,) = solution.diagnostics
    if diagnostics.fit.is_exact or diagnostics.observed.values.min(initial=0) < 0:
        return solution
    return dataclasses.replace(
        solution, estimate=dataclasses.replace(solution.estimate, lower_bound=0.0)
    )


def _is_table_model_applicable(table: Table) -> bool:
    """Test whether `table` is a time series, or dense and narrow enough for the mixture model."""
    missing_fraction = np.count_nonzero(table.missing_mask) / table.values.size
    is_dense = 1 - missing_fraction >= CONFIG.min_observed_fraction
    is_narrow = table.values.shape[1] <= CONFIG.max_mixture_columns
    return bool(missing_fraction < 1 and ((is_dense and is_narrow) or table.periods is not None))


def _impute_table(table: Table, is_transposed: bool, seed: int) -> TableDiagnostics:
    return TableDiagnostics(table.missing_mask, table.impute_missing(seed), is_transposed, None, "")


def _complete_exact_fit(
    low_rank: SparseSolution, svd: SVD, table: Table, is_transposed: bool, seed: int
) -> Solution[Any, Any]:
    """Keep the entries that an exact rank determines, and impute any others as a table."""
    (diagnostics,) = low_rank.diagnostics
    if diagnostics.reliable[0]:
        return low_rank
    svd = (svd[2].T, svd[1], svd[0].T) if is_transposed else svd
    determined = Subspace.from_svd(*svd[1:]).fill_determined_entries(table.values)
    determined[table.undetermined] = np.nan
    if np.array_equal(np.isnan(determined), table.undetermined):
        return low_rank
    filled = Table(determined, table.time_index).impute_missing(seed)
    reason = diagnostics.unreliable_reason
    return TableDiagnostics(table.missing_mask, filled, is_transposed, svd, reason).to_solution()


def solve_table(problem: Problem) -> Solution[Any, Any]:
    """Complete one dense real matrix whose rank and noise are not given."""
    (values,), time_index = problem.data, problem.time_index or TimeIndex()
    if np.isinf(values).any():
        check_finite(replace_nan_with_zero(values), "matrices")
    table, is_transposed = _orient_table(values, time_index)
    if not _is_table_model_applicable(table):
        return _clip_if_nonnegative(solve_sparse(problem))
    if _has_full_column_rank(table.values):  # Then the table model sees the whole covariance.
        return _impute_table(table, is_transposed, problem.seed).to_solution()

    # A fit to a sample of the rows shows whether a low rank is worth fitting to all of them.
    sample = _solve_row_sample(problem, table.values)

    @functools.cache
    def solve_low_rank() -> SparseSolution:
        is_whole = not is_transposed and sample.estimate.shape == values.shape
        return _clip_if_nonnegative(sample if is_whole else solve_sparse(problem))

    if sample.diagnostics[0].is_verified_exact:
        low_rank = solve_low_rank()
        if (
            low_rank.diagnostics[0].fit.is_well_determined
            and not low_rank.estimate.undetermined_count
        ):
            return low_rank
        if svd := _extract_exact_svd(low_rank):
            return _complete_exact_fit(low_rank, svd, table, is_transposed, problem.seed)

    # Under a Gaussian residual, belief propagation is close to the Bayes estimate.
    is_costly = table.values.shape[1] > CONFIG.max_cheap_columns and table.periods is None
    if is_costly and sample.diagnostics[0].has_gaussian_residual:
        return solve_low_rank()
    diagnostics = _impute_table(table, is_transposed, problem.seed)
    if is_low_rank_better(diagnostics, solve_low_rank, problem):
        return solve_low_rank()
    return diagnostics.to_solution()
