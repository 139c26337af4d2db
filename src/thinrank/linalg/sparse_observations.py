"""The observed entries of a matrix in CSR and CSC form, with multithreaded kernels over them.

A low-rank matrix is `left @ right.T`, without conjugation, so rows and columns are symmetric.
"""

__lazy_modules__ = ["scipy.sparse", "thinrank.kernels"]

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import scipy.sparse

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, Shape
from thinrank.core.threads import run_parallel
from thinrank.kernels import iterative_row_solve, row_solve, sparse_products
from thinrank.linalg.padding import (
    allocate_workspace,
    count_row_vectors,
    create_padded_zeros,
    pad_rows,
)

type Indices = npt.NDArray[np.uint32]

# A heuristic cost model, in entries. Each `cost_per_entry` below is a kernel's relative cost.
_ROW_COST, _TASK_COST, _MAX_TASK_COUNT = 8, 2**13, 64


class Prior(NamedTuple):
    """A Gaussian prior on the rows of a factor."""

    mean: FloatArray
    precision: FloatArray


@dataclasses.dataclass(frozen=True)
class CompressedAxis:
    """The entry indices in CSR form (by row) or CSC (by column). See `kernels.sparse_products`."""

    indptr: IndexArray
    indices: Indices
    data_indices: Indices

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @functools.cached_property
    def entry_counts(self) -> IndexArray:
        """The number of entries in each row."""
        return np.diff(self.indptr)

    @functools.cached_property
    def _cumulative_costs(self) -> IndexArray:
        return self.indptr + _ROW_COST * np.arange(len(self.indptr))

    def _run_parallel(self, process_chunk: Callable[[slice], None], cost_per_entry: float) -> None:
        """Call `process_chunk` on row ranges of about equal cost."""
        costs = self._cumulative_costs
        # The square root keeps the task count low for short jobs, where GIL handovers dominate.
        task_count = min(
            2 * int(math.sqrt(costs[-1] * cost_per_entry / _TASK_COST / 2)), _MAX_TASK_COUNT
        )
        boundaries = [0, len(self)]
        if task_count:
            boundaries = sorted(
                {*costs.searchsorted(costs[-1] * np.arange(task_count) / task_count), len(self)}
            )
        run_parallel(process_chunk, [slice(*bounds) for bounds in itertools.pairwise(boundaries)])

    def sum_rows(self, values: FloatArray) -> FloatArray:
        """Return the sum of `values` in each row. No row may be empty."""
        return np.asarray(np.add.reduceat(values[self.data_indices], self.indptr[:-1]))

    def sample_product(
        self, factor: FloatArray, other_factor: FloatArray, out: FloatArray | None = None
    ) -> FloatArray:
        """Return the observed entries of `factor @ other_factor.T`, added to any `out`."""
        factor, other_factor = pad_rows(factor), pad_rows(other_factor)
        sums = np.zeros(len(self.data_indices), factor.dtype) if out is None else out
        self._run_parallel(
            lambda chunk: sparse_products.add_sampled_product(
                self.indptr[chunk.start :],
                self.indices,
                self.data_indices,
                factor[chunk],
                other_factor,
                sums[:, None],
            ),
            count_row_vectors(factor) / 8,
        )
        return sums

    def multiply_dense(self, values: FloatArray, other_factor: FloatArray) -> FloatArray:
        """Return the sparse matrix of `values` times `other_factor.conj()`."""
        rank, other_factor = other_factor.shape[1], pad_rows(other_factor)
        out = create_padded_zeros((len(self), rank), other_factor.dtype)
        self._run_parallel(
            lambda chunk: sparse_products.multiply_sparse_dense(
                self.indptr[chunk.start :],
                self.indices,
                self.data_indices,
                out[chunk],
                other_factor,
                values[:, None],
            ),
            count_row_vectors(out) / 8,
        )
        return out[:, :rank]

    def sum_squared_residuals(
        self,
        factor: FloatArray,
        other_factor: FloatArray,
        values: FloatArray,
        column_precisions: FloatArray,
    ) -> FloatArray:
        """Return each row's sum of squared residuals, weighted by `column_precisions`."""
        factor, other_factor, out = pad_rows(factor), pad_rows(other_factor), np.empty(len(self))
        self._run_parallel(
            lambda chunk: sparse_products.sum_squared_residuals(
                self.indptr[chunk.start :],
                self.indices,
                self.data_indices,
                factor[chunk],
                other_factor,
                values[:, None],
                column_precisions,
                out[chunk],
            ),
            count_row_vectors(factor) / 4,
        )
        return out

    def solve_rows(
        self,
        factor: FloatArray,
        other_factor: FloatArray,
        records: FloatArray,
        prior: Prior,
        *,
        noise_variance: float = 1.0,
        damping: float,
        other_covariance: FloatArray | None = None,
        is_iterative: bool = False,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the rows' posterior means, covariances and statistics. See `kernels.row_solve`.

        The means are solved as an update of `factor`, with relative Levenberg-Marquardt `damping`.
        If `records` has only the values, each row's covariance is returned. If it also has cavity
        messages, which need the other factor's mean covariance `other_covariance`, their mean is.
        Messages allow `is_iterative`, which runs `kernels.iterative_row_solve` in single precision.
        """
        rank, dtype, is_per_row = factor.shape[1], factor.dtype, other_covariance is None
        covariance = np.zeros((0, rank), dtype) if other_covariance is None else other_covariance
        single = np.dtype(np.complex64 if dtype.kind == "c" else np.float32)
        factor, other_factor, mean, precision, covariance = (
            pad_rows(rows, single if is_iterative else dtype)
            for rows in (factor, other_factor, prior.mean[None], prior.precision, covariance)
        )
        covariances = create_padded_zeros((len(self) * is_per_row, rank, rank), dtype)
        statistics, sums = np.zeros((len(self), 4)), {}
        records = records.reshape(len(self.data_indices), -1)

        def process_chunk(chunk: slice) -> None:
            sums[chunk.start] = (
                covariances[chunk] if is_per_row else create_padded_zeros((1, rank, rank), dtype)
            )
            entries = self.indices, self.data_indices, other_factor, records, np.zeros(0)
            inputs = (
                self.indptr[chunk.start :],
                entries,
                factor[chunk],
                noise_variance,
                mean,
                precision,
                covariance,
            )
            tiles, workspace = allocate_workspace(factor, rank)
            if is_iterative:
                iterative_row_solve.update_rows(
                    *inputs, sums[chunk.start][0], statistics[chunk], tiles[0]
                )
            else:
                row_solve.solve_rows(
                    *inputs, damping, sums[chunk.start], statistics[chunk], tiles, workspace
                )

        cost_per_entry = count_row_vectors(factor) * (4 + rank * (not is_iterative)) / 12
        self._run_parallel(process_chunk, cost_per_entry)
        if not is_per_row:  # Summed in a fixed order, whichever thread finished first.
            covariances = np.sum([sums[i][0] for i in sorted(sums)], axis=0) / len(self)
        return factor[:, :rank].astype(dtype, copy=False), covariances[..., :rank], statistics

    def relax_rows(
        self,
        factor: FloatArray,
        other_factor: FloatArray,
        rank: int,
        values: FloatArray,
        relaxation_factor: float,
    ) -> tuple[float, float]:
        """Update the padded `factor` in place by one over-relaxed, unregularized ALS half-step.

        Return the explained sum of squares, and the maximum ratio of expected to actual pivot.
        """
        statistics, unpadded = np.zeros((len(self), 2)), other_factor[:, :rank]
        expected_pivots = np.einsum("ij,ij->j", unpadded.conj(), unpadded).real / len(other_factor)
        self._run_parallel(
            lambda chunk: row_solve.relax_rows(
                self.indptr[chunk.start :],
                (self.indices, self.data_indices, other_factor, values[:, None]),
                factor[chunk],
                relaxation_factor,
                expected_pivots,
                statistics[chunk],
                create_padded_zeros((rank + 2, rank), factor.dtype),
            ),
            count_row_vectors(factor) * (4 + rank) / 48,
        )
        return statistics[:, 0].sum(), statistics[:, 1].max()

    def sample_rows(
        self,
        other_factor: FloatArray,
        values: FloatArray,
        prior: Prior,
        noise_variances: FloatArray,
        column_precisions: FloatArray,
        normal_samples: FloatArray,
    ) -> tuple[FloatArray, FloatArray]:
        """Return each real row's posterior mean, and a deviation sampled from `normal_samples`.

        `prior` has one mean per row. The noise variance of entry (i, j) is
        `noise_variances[i] / column_precisions[j]`.
        """
        rank, other_factor = other_factor.shape[1], pad_rows(other_factor)
        prior_means, precision, normal_samples = map(pad_rows, (*prior, normal_samples))
        factor = pad_rows(prior.mean)
        self._run_parallel(
            lambda chunk: row_solve.sample_rows(
                self.indptr[chunk.start :],
                (self.indices, self.data_indices, other_factor, values[:, None], column_precisions),
                factor[chunk],
                noise_variances[chunk],
                prior_means[chunk],
                precision,
                normal_samples[chunk],
                *allocate_workspace(factor, rank),
            ),
            count_row_vectors(factor) * (4 + rank) / 24,
        )
        return factor[:, :rank], normal_samples[:, :rank]


@dataclasses.dataclass(frozen=True)
class SparseObservations:
    """The values of the observed entries, indexed by row (CSR) and by column (CSC)."""

    rows: CompressedAxis
    cols: CompressedAxis
    values: FloatArray

    @classmethod
    def from_csr(
        cls, indptr: IndexArray, indices: IndexArray, values: FloatArray, column_count: int
    ) -> Self:
        """Build from the arrays of a CSR matrix."""
        data_indices = np.arange(len(values), dtype=np.uint32)
        indices = indices.astype(np.int32, copy=False)
        shape = len(indptr) - 1, column_count
        csc = scipy.sparse.csr_array(
            (data_indices, indices, indptr.astype(np.int32)), shape
        ).tocsc()
        return cls(
            CompressedAxis(indptr.astype(np.intp), indices.view(np.uint32), data_indices),
            CompressedAxis(csc.indptr.astype(np.intp), csc.indices.view(np.uint32), csc.data),
            values,
        )

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> Shape:
        """The matrix's shape."""
        return len(self.rows), len(self.cols)

    @property
    def is_wide(self) -> bool:
        """Whether there are more columns than rows."""
        return len(self.rows) < len(self.cols)

    @property
    def min_entry_count(self) -> int:
        """The fewest entries in any row or column."""
        return int(min(self.rows.entry_counts.min(), self.cols.entry_counts.min()))

    @property
    def low_entry_count(self) -> int:
        """The entries that nine tenths of the rows, and of the columns, have at least."""
        return int(min(np.quantile(axis.entry_counts, 0.1) for axis in (self.rows, self.cols)))

    def with_values(self, values: FloatArray) -> "SparseObservations":
        """Return the same sparsity pattern with `values`."""
        return SparseObservations(self.rows, self.cols, values)

    def compute_coordinates(self) -> tuple[IndexArray, IndexArray]:
        """Return the row and the column of each entry. This must not be a transpose."""
        return np.arange(len(self.rows)).repeat(self.rows.entry_counts), self.rows.indices.astype(
            np.intp
        )

    def select_entries(self, is_selected: BoolArray) -> "SparseObservations":
        """Return the selected entries, in the same shape. This must not be a transpose."""
        indptr = np.flatnonzero(is_selected).searchsorted(self.rows.indptr)
        indices, values = self.rows.indices[is_selected].astype(np.intp), self.values[is_selected]
        return self.from_csr(indptr, indices, values, len(self.cols))

    def transpose(self) -> "SparseObservations":
        """Return the transpose, without copying."""
        return SparseObservations(self.cols, self.rows, self.values)

    def transpose_if_wide(self) -> "SparseObservations":
        """Return the orientation that has at least as many rows as columns."""
        return self.transpose() if self.is_wide else self

    def compute_residuals(self, left: FloatArray, right: FloatArray) -> FloatArray:
        """Return `values` minus the observed entries of `left @ right.T`."""
        return self.rows.sample_product(-left, right, self.values.copy())
