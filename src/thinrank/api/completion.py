"""`complete`."""

__lazy_modules__ = ["thinrank.tables.frames"]

from typing import Any

from thinrank.api.options import validate_options, validate_time_options
from thinrank.core.arrays import is_sparse, replace_nan_with_zero, to_numpy
from thinrank.core.checks import check_finite
from thinrank.core.errors import InputError
from thinrank.core.extras import get_device
from thinrank.core.progress import ProgressCallback, accepts_progress
from thinrank.results.result import Result
from thinrank.results.table import TableResult
from thinrank.solvers.base import Problem
from thinrank.solvers.selection import is_table, select_solver
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.tables.frames import Frame
from thinrank.tables.table_input import TableInput
from thinrank.tables.time_index import TimeIndex

_METHODS = ["auto", "gauss-newton", "svt"]


@accepts_progress
def complete(
    data: Any,
    rank: int | None = None,
    method: str = "auto",
    seed: int = 0,
    *,
    noise: float | None = None,
    tolerance: float | None = None,
    tau: float | None = None,
    delta: float | None = None,
    iterations: int | None = None,
    ordered: bool | None = None,
    period: Any = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Fill the missing entries of a table, a matrix, or each matrix of a stack, with no training.

    Observed entries are returned unchanged. An entry that the data does not determine stays NaN,
    and is marked in `undetermined`.

    Parameters
    ----------
    data : array or tensor of shape (..., rows, cols), DataFrame, or SciPy sparse matrix
        Missing entries are NaN, masked, or not stored. A stored zero is an observation. A tensor
        is solved on the CPU, without gradients, and `matrix` returns to its device. A DataFrame's
        dates give its rows' times, and pass through with its text.
    rank : int, optional
        By default it is estimated. A lower rank that fits exactly is preferred.
    method : {"auto", "gauss-newton", "svt"}
        "auto" is exact on exact data, shrinks on noisy data, and has a richer model for real
        tables. "gauss-newton" is plain least squares at `rank`. "svt" is the published algorithm.
    seed : int
        For the random initialization, and the probes behind `reliable` and `error_estimate`.
    noise : float, optional
        The standard deviation of the noise on each entry. By default it is estimated.
    tolerance : float, optional
        The relative residual that counts as exact: 1e-8 by default, and 1e-4 for SVT.
    tau, delta : float, optional
        SVT's threshold and step size. The defaults are the published ones.
    iterations : int, optional
        Make SVT run exactly this many thresholdings.
    ordered : bool, optional
        Whether the rows are a time series. By default it is inferred.
    period : int, timedelta or str, optional
        The seasonal period, in steps or as a duration such as "1D"; 0 for none. By default it is
        inferred.
    progress : callable, optional
        Called with a `SolverProgress` during the solve, and when the result computes diagnostics.

    Returns
    -------
    Result
        For one dense matrix or DataFrame, it also has `column_error_estimates`, `column_reliable`,
        `periods` and `notes`.

    Raises
    ------
    InputError
        If an argument is invalid, or is not used by `method`.
    DivergenceError
        If SVT's step is too large for the mask.
    """
    options = validate_options(
        method,
        _METHODS,
        seed,
        tolerance,
        rank=rank,
        noise=noise,
        tau=tau,
        delta=delta,
        iterations=iterations,
    )
    time_options = validate_time_options(ordered, period)
    frame = (
        Frame(data, find_times=time_options.ordered is not False) if hasattr(data, "iloc") else None
    )
    table = frame.table if frame else data
    if not isinstance(table, TableInput):
        table = TableInput(data, TimeIndex())
    values = table.values if frame else _validate_matrices(table.values)
    if is_sparse(values):
        problem = Problem(ObservedMatrix.from_sparse(values), **options)
    elif values.ndim > 2:
        check_finite(replace_nan_with_zero(values), "matrices")
        problem = Problem(values.reshape(-1, *values.shape[-2:]), **options)
    elif values.size:
        time_index = table.time_index._replace(
            ordered=time_options.ordered, period=time_options.period
        )
        problem = Problem(values[None], time_index=time_index, **options)
    else:
        raise InputError("The table has no rows, or no column of numbers.")
    if (time_options.ordered or time_options.period) and not is_table(problem):
        raise InputError(
            "Time order is used only for one dense table of real numbers, by method 'auto' with "
            "no rank or noise given; leave out ordered and period."
        )

    solution, device = select_solver(problem)(problem), None if frame else get_device(data)
    if problem.time_index is None:
        return Result(method, solution, values.shape[:-2], device)
    return TableResult(problem, solution, table._replace(values=values), frame, device)


def _validate_matrices(data: Any) -> Any:
    """Return `data` as a sparse matrix, or as an array of shape (..., rows, cols)."""
    values = data if is_sparse(data) else to_numpy(data, "matrices")
    if values.ndim < 2 or 0 in values.shape[-2:] or (is_sparse(values) and values.ndim > 2):
        raise InputError(
            f"The matrices have shape {values.shape}, but need shape "
            f"({'' if is_sparse(values) else '..., '}rows, cols)."
        )
    return values
