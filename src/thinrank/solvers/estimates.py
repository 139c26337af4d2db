"""Estimated matrices: a dense stack, or thin factors that are expanded only on request."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, Shape
from thinrank.core.memory import check_memory_fits
from thinrank.core.threads import run_parallel, serial_blas, split_range
from thinrank.linalg.factored import compute_entries, compute_thin_svd
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix

type SVD = tuple[FloatArray, FloatArray, FloatArray]

_CHUNK_ENTRIES = 2**20
_INDEX_ARRAY_COUNT = 3


class Estimate(Protocol):
    """Matrices with one batch axis. Methods return new arrays, or read-only views."""

    @property
    def shape(self) -> Shape:
        """The shape of each matrix."""

    @property
    def rank(self) -> IndexArray:
        """The rank of each matrix."""

    @property
    def undetermined_count(self) -> int:
        """The number of undetermined entries in the whole batch."""

    def to_dense(self) -> FloatArray:
        """Return the matrices, with shape (count, rows, cols)."""

    def compute_entries(self, rows: IndexArray, cols: IndexArray) -> FloatArray:
        """Compute `to_dense()[:, rows, cols]`, for flat nonnegative indices."""

    def compute_svd(self) -> SVD:
        """Compute the thin SVDs, padded to the highest rank."""

    def find_undetermined(self) -> BoolArray:
        """Return the mask of undetermined entries, shaped like `to_dense()`."""

    def expand_errors(self, errors: Iterable[FloatArray]) -> FloatArray:
        """Expand each `Diagnostics.entry_errors` to the shape of `to_dense()`."""


@dataclasses.dataclass(frozen=True)
class DenseEstimate:
    """An `Estimate` stored as an array of shape (count, rows, cols)."""

    matrices: FloatArray
    undetermined: BoolArray
    """For each matrix, or once for all."""
    compute_svd: Callable[[], SVD]
    known_rank: IndexArray | None = None
    """None if only the SVD gives the rank."""
    is_observed: BoolArray | bool = False
    """The entries that are copied from the data, and so have no error."""

    @property
    def shape(self) -> Shape:
        return self.matrices.shape[1], self.matrices.shape[2]

    @property
    def rank(self) -> IndexArray:
        if self.known_rank is None:
            return np.array([*map(len, self.compute_svd()[1])])
        return self.known_rank

    @property
    def undetermined_count(self) -> int:
        return int(np.count_nonzero(np.broadcast_to(self.undetermined, self.matrices.shape)))

    def to_dense(self) -> FloatArray:
        return self.matrices.copy()

    def compute_entries(self, rows: IndexArray, cols: IndexArray) -> FloatArray:
        return self.matrices[:, rows, cols]

    def find_undetermined(self) -> BoolArray:
        if self.undetermined.shape == self.matrices.shape:
            return self.undetermined.copy()
        return np.broadcast_to(self.undetermined, self.matrices.shape)

    def expand_errors(self, errors: Iterable[FloatArray]) -> FloatArray:
        std = np.empty(self.matrices.shape, self.matrices.real.dtype)
        (std[:],) = errors
        np.copyto(std, 0, where=self.is_observed)
        np.copyto(std, np.nan, where=self.undetermined)
        return std


@dataclasses.dataclass(frozen=True)
class FactoredEstimate:
    """An `Estimate` whose memory is proportional to the observed entries."""

    observed: list[ObservedMatrix]
    factors: list[tuple[FloatArray, FloatArray]]
    """`left` and `right` by compact index. Each ends in a row of zeros, for the index -1."""
    shape: Shape
    dtype: np.dtype[Any]
    is_completion: bool
    """Whether observed entries are returned unchanged, and undetermined ones as NaN."""
    lower_bound: float | None = None

    @property
    def rank(self) -> IndexArray:
        return np.array([left.shape[1] for left, _ in self.factors], int)

    @property
    def undetermined_count(self) -> int:
        return sum(observed.undetermined_count for observed in self.observed)

    def _allocate(self, dtype: Any) -> FloatArray:
        count, hint = len(self.observed), "use `factors`, or `predict` the entries that you need"
        shape = self.shape if count == 1 else (count, *self.shape)
        check_memory_fits(shape, dtype, "The array", hint)
        # In a very narrow matrix, the indices, labels and factors outweigh the entries.
        work_shape = sum(self.shape), _INDEX_ARRAY_COUNT + int(self.rank.max(initial=0))
        check_memory_fits(work_shape, float, "The row and column work arrays", hint)
        return np.empty((count, *self.shape), dtype)

    def _clip(self, values: FloatArray) -> None:
        if self.lower_bound is not None:
            np.maximum(values, self.lower_bound, out=values)

    def _expand_rows(
        self,
        factors: tuple[FloatArray, FloatArray],
        labels: tuple[IndexArray, IndexArray] | None,
        out: FloatArray,
        chunk: slice,
    ) -> None:
        np.matmul(factors[0][chunk], factors[1].T, out=out[chunk])
        self._clip(out[chunk])
        if labels is not None:
            out[chunk][labels[0][chunk, None] != labels[1]] = np.nan

    def to_dense(self) -> FloatArray:
        stack = self._allocate(self.dtype)
        for out, observed, (left, right) in zip(stack, self.observed, self.factors, strict=True):
            rows, cols = map(np.arange, self.shape)
            factors = left[observed.compact_rows(rows)], right[observed.compact_columns(cols)]
            needs_mask = self.is_completion and observed.undetermined_count
            labels = observed.get_component_labels(rows, cols) if needs_mask else None
            chunks = split_range(len(out), _CHUNK_ENTRIES // self.shape[1])
            run_parallel(functools.partial(self._expand_rows, factors, labels, out), chunks)
            if self.is_completion:
                out[observed.compute_coordinates()] = observed.values
        return stack

    def compute_entries(self, rows: IndexArray, cols: IndexArray) -> FloatArray:
        stack = np.empty((len(self.observed), len(rows)), self.dtype)
        for out, observed, factors in zip(stack, self.observed, self.factors, strict=True):
            compact = observed.compact_rows(rows), observed.compact_columns(cols)
            out[:] = compute_entries(*factors, *compact)
            self._clip(out)
            if self.is_completion:
                indices = observed.find_entries(rows, cols)
                out[indices >= 0] = observed.values[indices[indices >= 0]]
                out[np.not_equal(*observed.get_component_labels(rows, cols))] = np.nan
        return stack

    def compute_svd(self) -> SVD:
        count, max_rank, (rows, cols) = len(self.observed), self.rank.max(initial=0), self.shape
        hint = "use `predict`, or remove the empty rows and columns"
        check_memory_fits((count * (rows + cols), int(max_rank)), self.dtype, "The factors", hint)
        lefts = np.zeros((count, rows, max_rank), self.dtype)
        rights = np.zeros((count, max_rank, cols), self.dtype)
        values = np.zeros((count, max_rank), np.finfo(self.dtype).dtype)
        with serial_blas:
            for i, observed in enumerate(self.observed):
                left, sigma, right = compute_thin_svd(*(factor[:-1] for factor in self.factors[i]))
                lefts[i][observed.used_rows, : len(sigma)], values[i, : len(sigma)] = left, sigma
                rights[i][: len(sigma), observed.used_columns] = right
        return lefts, values, rights

    def find_undetermined(self) -> BoolArray:
        stack = self._allocate(bool)
        for out, observed in zip(stack, self.observed, strict=True):
            np.not_equal.outer(*observed.get_component_labels(*map(np.arange, self.shape)), out=out)
        return stack

    def expand_errors(self, errors: Iterable[FloatArray]) -> FloatArray:
        stack = self._allocate(np.finfo(self.dtype).dtype)
        for out, observed, std in zip(stack, self.observed, errors, strict=True):
            # Empty rows and columns are undetermined, and so become NaN below.
            out[np.ix_(observed.used_rows, observed.used_columns)] = std
            if self.is_completion:
                out[observed.compute_coordinates()] = 0
        stack[self.find_undetermined()] = np.nan
        return stack
