"""`recover`."""

import dataclasses
import functools
from typing import Any

import numpy as np

from thinrank.api.options import validate_options
from thinrank.core.arrays import FloatArray, to_numpy
from thinrank.core.dask_arrays import IndexFormatter, create_empty_stack, is_dask_array
from thinrank.core.errors import InputError
from thinrank.core.extras import get_device
from thinrank.core.progress import ProgressCallback, accepts_progress
from thinrank.operators import Operator
from thinrank.operators.adjoint_test import check_operator
from thinrank.operators.base import validate_measurements
from thinrank.results.result import Result
from thinrank.solvers.base import Problem
from thinrank.solvers.losses import SquaredLoss
from thinrank.solvers.selection import select_solver


@accepts_progress
def recover(
    operator: Operator,
    measurements: Any,
    rank: int | None = None,
    method: str = "auto",
    seed: int = 0,
    *,
    noise: float | None = None,
    tolerance: float | None = None,
    tau: float | None = None,
    delta: float | None = None,
    iterations: int | None = None,
    structure: str | None = None,
    weights: Any = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Recover low-rank matrices from their measurements, with no training.

    Parameters
    ----------
    operator : Operator
        The linear map from one matrix to its m measurements.
    measurements : array, tensor or Dask array of shape (..., m)
        A tensor is solved on the CPU, without gradients, and `matrix` returns to its device.
        A Dask array gives a `Result` of Dask arrays, and nothing is solved until they are computed.
    rank : int, optional
        By default each problem's rank is estimated. A lower rank that fits exactly is preferred.
    method : {"auto", "svt"}
        "svt" is the published algorithm, whose defaults suit entries of size near 1.
    seed : int
        For the random probes behind `reliable` and `error_estimate`.
    noise : float, optional
        The standard deviation of the noise on each measurement. By default it is estimated.
    tolerance : float, optional
        The relative residual that counts as exact: 1e-8 by default, and 1e-4 for SVT.
    tau, delta : float, optional
        SVT's threshold and step. The defaults are the published 5d and 1.2 d²/m.
    iterations : int, optional
        Make SVT run exactly this many thresholdings.
    structure : {"symmetric", "hermitian", "psd", "density"}, optional
        A constraint on square matrices. "psd" is Hermitian with no negative eigenvalue, and
        "density" is that with a trace of one. The estimate always satisfies it.
    weights : array of shape (m,), optional
        The inverse of each measurement's noise variance, up to a factor. `noise` then applies to a
        weight of 1.
    progress : callable, optional
        Called with a `SolverProgress` during the solve, and when the result computes diagnostics.
        Not for a Dask array, whose tasks Dask's own progress bars follow.

    Returns
    -------
    Result
        With the batch axes of `measurements`.

    Raises
    ------
    InputError
        If an argument is invalid, or is not used by `method`.
    DivergenceError
        If SVT's step is too large for the operator.
    """
    check_operator(operator)
    options = validate_options(
        method,
        ["auto", "svt"],
        seed,
        tolerance,
        rank=rank,
        noise=noise,
        tau=tau,
        delta=delta,
        iterations=iterations,
    )
    if method == "svt" and operator.has_gaps:
        raise InputError("Method 'svt' needs one operator for all problems, not varying masks.")
    loss = SquaredLoss(None if weights is None else _validate_weights(weights, operator))
    template = Problem(None, operator, loss, structure, **options)
    if not is_dask_array(measurements):
        return _recover_batch(operator, template, measurements)

    if progress is not None:
        raise InputError(
            "progress does not apply to a Dask array, which is solved later and perhaps in other "
            "processes; use dask.diagnostics.ProgressBar or distributed.progress instead."
        )
    from thinrank.distributed.recovery import LazyResult

    item_shape = (operator.n_measurements,)
    dtype = validate_measurements(
        operator, create_empty_stack(measurements, item_shape, "measurements")
    )[0].dtype
    # A dry run raises every input error now. Only the check of a rank needs a problem.
    _recover_batch(operator, template, np.zeros((1 if rank else 0, *item_shape), dtype))
    recover_chunk = functools.partial(
        _recover_batch, operator, dataclasses.replace(template, is_chunk=True)
    )
    return LazyResult(method, recover_chunk, measurements, operator.shape, dtype, template.rank)


def _validate_weights(weights: Any, operator: Operator) -> FloatArray:
    """Return a copy of `weights`, so that a lazy result does not see later changes to them."""
    values = to_numpy(weights, "weights")
    if values.shape != (operator.n_measurements,) or values.dtype.kind == "c" or operator.has_gaps:
        raise InputError(
            f"The weights must be {operator.n_measurements} real numbers, one for each measurement "
            f"of an operator without varying masks, not of shape {values.shape}."
        )
    if not (is_valid := (values > 0) & np.isfinite(values)).all():
        index = int(is_valid.argmin())
        raise InputError(
            f"Weight {index} is {values[index]}, but each must be finite and above zero."
        )
    return values.astype(float)


def _recover_batch(
    operator: Operator,
    template: Problem,
    measurements: Any,
    format_index: IndexFormatter | None = None,
) -> Result:
    """Solve `template` with `measurements` as its data."""
    stack, batch_shape = validate_measurements(
        operator, to_numpy(measurements, "measurements"), format_index
    )
    problem = dataclasses.replace(template, data=stack)
    solution = select_solver(problem)(problem)
    return Result(problem.method, solution, batch_shape, get_device(measurements))
