"""`Result`: a `Solution` in the form of the user's input."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from thinrank.core.arrays import Array, FloatArray, IndexArray, Shape
from thinrank.core.errors import InputError
from thinrank.core.extras import to_input_device
from thinrank.core.memory import check_memory_fits
from thinrank.core.progress import DeferredProgress
from thinrank.report.data import ReportData
from thinrank.results.summary import SummaryStatistics, compute_range, join_solver_names
from thinrank.solvers.base import Solution
from thinrank.solvers.estimates import Estimate

_MEMORY_HINT = "select fewer entries with `rows` and `cols`"


class Result(DeferredProgress):
    """Recovered matrices, with their diagnostics.

    For a batch, every attribute but `method` and `solver` has the batch's leading axes. For one
    problem, scalars are plain Python numbers. Attributes shaped like `matrix` are computed on first
    access, and raise `InputError` if they would not fit in memory. If the input was a tensor, they
    are tensors on its device. If it was a Dask array, all are lazy Dask arrays.

    `recover` and `complete` create a `Result`; its constructor is not public.

    Attributes
    ----------
    matrix : ndarray of shape (..., rows, cols)
        The estimate.
    factors : tuple of ndarray
        Its thin SVD `(U, s, Vh)`.
    rank, iterations, n_measurements : int
        The estimate's rank, the solver's iterations, and the measurements or observed entries.
    method, solver : str
        The method that was requested, and the algorithm that produced the estimate.
    reliable : bool
        Whether the estimate passed every diagnostic check. If not, `summary()` gives the reason.
    error_estimate : float
        The estimated root mean square error of an unknown entry, in the data's units.
    std, undetermined : ndarray of shape (..., rows, cols)
        Each entry's error estimate, and whether the data carries no information on it.
    n_undetermined : int
        The number of undetermined entries in the whole batch.
    """

    _report_data: ReportData | None = None
    """What the report shows of one dense matrix."""

    def __init__(
        self,
        method: str,
        solution: Solution[Any, Any],
        batch_shape: tuple[int, ...],
        device: Any = None,
    ) -> None:
        self.method, self._solution = method, solution
        self._batch_shape, self._device = batch_shape, device
        self._estimate: Estimate = solution.estimate
        self.iterations = self._restore_batch_axes(solution.iterations)
        self.n_measurements = self._restore_batch_axes(solution.measurement_counts)

    def _restore_batch_axes(self, stack: FloatArray) -> Any:
        shaped = stack.reshape(self._batch_shape + stack.shape[1:])
        return shaped if shaped.ndim else shaped.item()

    def _format_entries(self, stack: FloatArray) -> Array:
        return to_input_device(self._restore_batch_axes(stack), self._device)

    @property
    def solver(self) -> str:
        """The algorithm that produced the estimate. If a batch needed several, "+" joins them."""
        return join_solver_names(self._solution.solver_names)

    @functools.cached_property
    def matrix(self) -> Array:
        """Shape (..., rows, cols). `complete` leaves NaN in undetermined entries."""
        return self._format_entries(self._estimate.to_dense())

    @functools.cached_property
    def rank(self) -> Any:
        """The number of components in `factors`."""
        return self._restore_batch_axes(self._estimate.rank)

    @functools.cached_property
    def reliable(self) -> Any:
        """Whether the measurements determine this matrix among those of low rank."""
        parts = [part.reliable for part in self._solution.diagnostics]
        return self._restore_batch_axes(np.concatenate([np.zeros(0, bool), *parts]))

    @functools.cached_property
    def error_estimate(self) -> Any:
        """The estimated root mean square error of an unknown entry, in the data's units."""
        parts = [part.error for part in self._solution.diagnostics]
        return self._restore_batch_axes(np.concatenate([np.zeros(0), *parts]))

    @functools.cached_property
    def noise_std(self) -> Any:
        """The estimated standard deviation of the noise on one measurement, in its units."""
        parts = [part.noise_std for part in self._solution.diagnostics]
        return self._restore_batch_axes(np.concatenate([np.zeros(0), *parts]))

    @functools.cached_property
    def undetermined(self) -> Array:
        """Shaped like `matrix`: true where the measurements carry no information on an entry."""
        return self._format_entries(self._estimate.find_undetermined())

    @property
    def n_undetermined(self) -> int:
        """The number of undetermined entries in the whole batch, at any size."""
        return self._estimate.undetermined_count

    @functools.cached_property
    def std(self) -> Array:
        """Shaped like `matrix`: the error estimate, 0 where observed and NaN where undetermined."""
        errors = (part.entry_errors for part in self._solution.diagnostics)
        return self._format_entries(self._estimate.expand_errors(errors))

    @functools.cached_property
    def factors(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The thin SVD `(U, s, Vh)`. In a batch, `s` ends in zeros where a rank is lower."""
        left, values, right = map(self._restore_batch_axes, self._estimate.compute_svd())
        return left, values, right

    def predict(self, rows: Any, cols: Any) -> FloatArray:
        """Compute `matrix[..., rows, cols]` without forming `matrix`.

        Parameters
        ----------
        rows, cols : int, slice, or array of int or bool
            NumPy indices of the last two axes.

        Returns
        -------
        ndarray
            The selected entries, after the batch axes.

        Raises
        ------
        InputError
            If an index is invalid, or the selection would not fit in memory.
        """
        rows, cols = resolve_indices(self._estimate.shape, rows, cols)
        entries = self._estimate.compute_entries(rows.ravel(), cols.ravel())
        return entries.reshape(self._batch_shape + rows.shape)

    def plot(self) -> Any:
        """Plot the singular values.

        For one dense matrix or DataFrame, also plot the missing entries, some imputed series with
        their intervals, and the held-out errors, which take one more fit.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure, with one panel for each plot.
        """
        from thinrank.report.figures import plot_estimate  # Matplotlib is slow to import.

        return plot_estimate(self._estimate, self._report_data)

    def summary(self) -> str:
        """Describe the estimate, its solver and its reliability.

        Returns
        -------
        str
            One paragraph.
        """
        return compute_statistics(self).format_summary(self._describe())

    def _describe(self) -> str | None:
        """Return the summary's first sentences, or None for the default ones."""
        return None

    def __repr__(self) -> str:
        return f"Result({self.method!r}, shape={self._batch_shape + self._estimate.shape})"


def compute_statistics(result: Result) -> SummaryStatistics:
    """Compute the statistics behind `result.summary()`, which can be merged with other chunks'."""
    solution, count = result._solution, np.size(result.iterations)
    fields = result.n_measurements, result.rank, result.iterations, result.error_estimate
    return SummaryStatistics(
        result.method,
        solution.solver_names,
        solution.estimate.shape,
        count,
        tuple(map(compute_range, fields)),
        count - int(np.count_nonzero(result.reliable)),
        next(filter(None, (part.unreliable_reason for part in solution.diagnostics)), ""),
        result.n_undetermined,
    )


def write_report(path: Path, result: Result, title: str) -> None:
    """Write the summary and the figures of `result` as one page of HTML."""
    from thinrank.report.page import write_page  # Matplotlib is slow to import.

    is_reliable = bool(np.all(result.reliable))
    write_page(path, title, result.summary(), is_reliable, result._estimate, result._report_data)


def _resolve_index(index: Any, length: int) -> IndexArray:
    """Convert a NumPy index of one axis to nonnegative integers, without enumerating the axis."""
    if isinstance(index, slice):
        selected = range(length)[index]
        check_memory_fits((len(selected),), np.intp, "The indices of the slice", _MEMORY_HINT)
        return np.arange(selected.start, selected.stop, selected.step)
    indices = np.asarray(index)
    if indices.dtype == bool and indices.shape == (length,):
        return np.flatnonzero(indices)
    if indices.size:
        if indices.dtype.kind not in "iu":
            raise IndexError(f"an index must be integers, a slice or a mask of length {length}")
        for bound in int(indices.min()), int(indices.max()):
            if not -length <= bound < length:
                raise IndexError(f"index {bound} is out of bounds for an axis of length {length}")
    indices = indices.astype(np.intp, copy=False)
    return np.where(indices < 0, indices + length, indices)


def resolve_indices(shape: Shape, rows: Any, cols: Any) -> tuple[IndexArray, IndexArray]:
    """Return the row and the column of each entry that `matrix[rows, cols]` selects."""
    rows, cols = (slice(None) if index is Ellipsis else index for index in (rows, cols))
    try:
        row_indices, col_indices = map(_resolve_index, (rows, cols), shape)
        if isinstance(rows, slice):  # A slice has its own axis, which is not broadcast.
            row_indices = row_indices.reshape(-1, *[1] * col_indices.ndim)
        elif isinstance(cols, slice):
            row_indices = row_indices[..., None]
        row_indices, col_indices = np.broadcast_arrays(row_indices, col_indices)
    except InputError:
        raise
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(f"Invalid indices for shape {shape}: {error}.") from None
    check_memory_fits(
        (*row_indices.shape, 3), np.intp, "The rows, columns and values", _MEMORY_HINT
    )
    return row_indices, col_indices
