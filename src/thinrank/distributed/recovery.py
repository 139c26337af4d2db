"""`recover` for a Dask array: one task solves each chunk, and the fields are read from it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from thinrank.core.arrays import Array, FloatArray, Shape
from thinrank.core.cancellation import register_dask_cancellation
from thinrank.core.dask_arrays import IndexFormatter, map_chunks
from thinrank.core.errors import InputError
from thinrank.results.result import Result, compute_statistics, resolve_indices
from thinrank.results.summary import SummaryStatistics, join_solver_names

type ChunkSolver = Callable[[FloatArray, IndexFormatter], Result]


@dataclasses.dataclass(frozen=True)
class _ChunkResult:
    """One chunk's result."""

    result: Result
    byte_count: int

    def __sizeof__(self) -> int:
        return self.byte_count  # Dask uses this to schedule transfers and spilling.


def _solve_chunk(
    solve_chunk: ChunkSolver, item_bytes: int, chunk: FloatArray, format_index: IndexFormatter
) -> _ChunkResult:
    return _ChunkResult(
        solve_chunk(chunk, format_index), chunk.nbytes + math.prod(chunk.shape[:-1]) * item_bytes
    )


def _run_diagnostics(solved: _ChunkResult) -> _ChunkResult:
    """Fill the result's caches in one task, or each field that needs them would do the work."""
    _ = solved.result.reliable, solved.result.error_estimate
    return solved


def _read_field(solved: _ChunkResult, read: Callable[[Result], Any], as_type: Any) -> FloatArray:
    return np.asarray(read(solved.result), as_type)


def _pad_factor(index: int, item_shape: tuple[int, ...], result: Result) -> FloatArray:
    """Pad `result.factors[index]` with zeros, so that its last axes have `item_shape`."""
    factor = result.factors[index]
    padding = np.subtract(factor.shape[: -len(item_shape)] + item_shape, factor.shape)
    return np.pad(factor, [(0, width) for width in padding])


def _read_as_block(
    solved: _ChunkResult, read: Callable[[Result], Any], as_type: Any, ndim: int
) -> FloatArray:
    block = np.empty((1,) * ndim, as_type)
    block[(0,) * ndim] = read(solved.result)
    return block


class LazyResult(Result):
    """See `Result`. Every field is a Dask array, with the measurements' chunks on its batch axes.

    Fields that are computed or persisted together share one solve of each chunk.
    """

    def __init__(
        self,
        method: str,
        solve_chunk: ChunkSolver,
        measurements: Array,
        shape: Shape,
        dtype: np.dtype[Any],
        rank: int | None,
    ) -> None:
        register_dask_cancellation()
        self.method, self._shape, self._dtype = method, shape, dtype
        solve = functools.partial(_solve_chunk, solve_chunk, math.prod(shape) * dtype.itemsize)
        self._solved = map_chunks(solve, measurements, 1, (), object, "recover")
        self._diagnosed = self._solved.map_blocks(
            _run_diagnostics, dtype=object, meta=self._solved._meta
        )
        self.iterations = self._map_field(self._solved, "iterations", np.intp)
        self.n_measurements = self._map_field(self._solved, "n_measurements", np.intp)
        self.rank = self._map_field(self._solved, "rank", np.intp)
        self.matrix = self._map_field(self._solved, "matrix", dtype, shape)
        self.undetermined = self._map_field(self._solved, "undetermined", bool, shape)
        self.std = self._map_field(self._diagnosed, "std", np.finfo(dtype).dtype, shape)
        self.reliable = self._map_field(self._diagnosed, "reliable", bool)
        self.error_estimate = self._map_field(self._diagnosed, "error_estimate", float)
        self.noise_std = self._map_field(self._diagnosed, "noise_std", float)
        # No rank is known yet, so zeros pad the factors to the highest possible one.
        (rows, cols), max_rank = shape, rank or min(shape)
        self.factors = (
            self._map_factor(0, dtype, (rows, max_rank)),
            self._map_factor(1, np.finfo(dtype).dtype, (max_rank,)),
            self._map_factor(2, dtype, (max_rank, cols)),
        )

    def _map_field(
        self,
        source: Array,
        name: str,
        dtype: Any,
        item_shape: tuple[int, ...] = (),
        read: Callable[[Result], Any] | None = None,
    ) -> Array:
        """Apply `read` to each chunk's result; by default it gets the attribute `name`."""
        batch, axes = tuple(range(source.ndim)), tuple(range(source.ndim + len(item_shape)))
        read = read or operator.attrgetter(name)
        return da.blockwise(
            functools.partial(_read_field, read=read, as_type=dtype),
            axes,
            source,
            batch,
            name=f"{name}-{tokenize(source.name, read)}",
            new_axes=dict(zip(axes[len(batch) :], item_shape, strict=True)),
            align_arrays=False,
            meta=np.empty((0,) * len(axes), dtype),
        )

    def _map_factor(self, index: int, dtype: Any, item_shape: tuple[int, ...]) -> Array:
        read = functools.partial(_pad_factor, index, item_shape)
        return self._map_field(self._solved, "factors", dtype, item_shape, read)

    def _map_scalar(self, source: Array, read: Callable[[Result], Any], dtype: Any) -> Array:
        """Compute one value for each chunk."""
        return source.map_blocks(
            functools.partial(_read_as_block, read=read, as_type=dtype, ndim=source.ndim),
            chunks=(1,) * source.ndim,
            meta=np.empty((0,) * source.ndim, dtype),
        )

    @property
    def n_undetermined(self) -> Array:
        """See `Result`."""
        return self._map_scalar(self._solved, operator.attrgetter("n_undetermined"), np.intp).sum()

    def predict(self, rows: Any, cols: Any) -> Array:
        """`matrix[..., rows, cols]`, without forming `matrix`."""
        rows, cols = resolve_indices(self._shape, rows, cols)
        read = operator.methodcaller("predict", rows, cols)
        return self._map_field(self._solved, "predict", self._dtype, rows.shape, read)

    def plot(self) -> Any:
        """Raise `InputError`, since a figure would gather the whole batch."""
        raise InputError(
            "A result of Dask arrays cannot be plotted; recover a part that fits in memory, "
            "such as measurements[:100].compute(), and plot that."
        )

    @property
    def solver(self) -> str:
        """See `Result`. Each access solves every chunk."""
        names = self._map_scalar(
            self._solved, operator.attrgetter("_solution.solver_names"), object
        )
        return join_solver_names(frozenset().union(*names.compute().flat))

    def summary(self) -> str:
        """See `Result`. Each call solves every chunk, and gathers a few numbers from each."""
        chunks = self._map_scalar(self._diagnosed, compute_statistics, object).compute()
        total: SummaryStatistics = functools.reduce(SummaryStatistics.merge_next, chunks.flat)
        return total.format_summary()

    def __repr__(self) -> str:
        return f"LazyResult({self.method!r}, shape={self._solved.shape + self._shape})"
