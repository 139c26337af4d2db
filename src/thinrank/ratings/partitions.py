"""Row partitions of the rating matrix, and operations over them, locally or on a cluster."""

__lazy_modules__ = ["scipy.sparse"]

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import scipy.sparse

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.linalg.sparse_observations import CompressedAxis, Prior

_CHUNK_SIZE = 2**20  # In ratings. It bounds the size of temporary arrays.


def iterate_chunks(count: int) -> Iterator[slice]:
    """Yield consecutive slices that cover `range(count)`."""
    return (slice(start, min(start + _CHUNK_SIZE, count)) for start in range(0, count, _CHUNK_SIZE))


def sum_by_index(indices: FloatArray, length: int, weights: FloatArray | None = None) -> FloatArray:
    """Compute `numpy.bincount` in chunks, since it converts its arguments to 64 bits."""
    sums = (
        np.bincount(indices[chunk], None if weights is None else weights[chunk], length)
        for chunk in iterate_chunks(len(indices))
    )
    return functools.reduce(np.add, sums, np.zeros(length, np.intp))


def compute_boundaries(counts: IndexArray, range_count: int) -> IndexArray:
    """Return the boundaries of ranges of rows with about equal `counts`. Some may be empty."""
    range_indices = (np.cumsum(counts) - counts) * range_count // counts.sum()
    return np.searchsorted(range_indices, np.arange(range_count + 1))


class Partition(NamedTuple):
    """Consecutive rows of the rating matrix or its transpose, in compressed sparse row form.

    Rows count from zero, and each row's columns are sorted and distinct. With `data_indices`, the
    three index arrays are those of a `CompressedAxis`. They are optional here because they take
    four bytes for each rating, and SGD does not need them.
    """

    indptr: IndexArray
    indices: FloatArray
    """The column of each rating, as uint32."""
    values: FloatArray
    data_indices: Any = None
    """The index of each rating in `values`. The methods require None, which means the identity."""

    def sum_values(self, column_count: int) -> tuple[FloatArray, FloatArray]:
        """Return the sum of each row and of each column."""
        row_sums = np.add.reduceat(self.values, self.indptr[:-1], dtype=np.float32).astype(float)
        return row_sums, sum_by_index(self.indices, column_count, self.values)

    def to_csr(self, column_count: int) -> Any:
        """Return a SciPy array that shares `indices` and `values`."""
        return scipy.sparse.csr_array(
            (self.values, self.indices.view(np.int32), self.indptr.astype(np.int32)),
            (len(self.indptr) - 1, column_count),
        )


class PartitionStore(Protocol):
    """Holds partitions, or objects derived from them, and applies functions where they are.

    Partition k is passed as `function(partition, *(each[k] for each in arguments), **shared)`.
    """

    def map_partitions(
        self, function: Callable[..., Any], *arguments: Sequence[Any], **shared: Any
    ) -> list[Any]:
        """Return the result of `function` for each partition."""

    def derive_store(
        self, function: Callable[..., Any], *arguments: Sequence[Any], **shared: Any
    ) -> Self:
        """Return a store of the results, which stay where the partitions are."""


@dataclasses.dataclass(frozen=True)
class LocalStore:
    """A `PartitionStore` of one partition, in this process."""

    partition: Any

    def map_partitions(
        self, function: Callable[..., Any], *arguments: Sequence[Any], **shared: Any
    ) -> list[Any]:
        """Return the result of `function`, in a list."""
        return [function(self.partition, *(argument for (argument,) in arguments), **shared)]

    def derive_store(
        self, function: Callable[..., Any], *arguments: Sequence[Any], **shared: Any
    ) -> Self:
        """Return a store of the result of `function`."""
        return type(self)(*self.map_partitions(function, *arguments, **shared))


def merge_marginals(
    marginals: Sequence[tuple[FloatArray, FloatArray]],
) -> tuple[FloatArray, FloatArray]:
    """Combine the partitions' row sums and column sums into those of the matrix."""
    row_sums, column_sums = zip(*marginals, strict=True)
    return np.concatenate(row_sums), functools.reduce(np.add, column_sums)


def _view_axis(partition: Partition) -> CompressedAxis:
    return CompressedAxis(partition.indptr, partition.indices, partition.data_indices)


def _multiply_pattern(partition: Partition, other: FloatArray) -> FloatArray:
    return _view_axis(partition).multiply_dense(np.ones(len(partition.values), np.float32), other)


def _sample_rows(
    partition: Partition,
    prior_means: FloatArray,
    noise_variances: FloatArray,
    white_noise: FloatArray,
    prior_precision: FloatArray,
    other: FloatArray,
    weights: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    axis, prior = _view_axis(partition), Prior(prior_means, prior_precision)
    return axis.sample_rows(other, partition.values, prior, noise_variances, weights, white_noise)


def _sum_squared_errors(
    partition: Partition, factors: FloatArray, other: FloatArray, weights: FloatArray
) -> FloatArray:
    return _view_axis(partition).sum_squared_residuals(factors, other, partition.values, weights)


def _concatenate_rows(blocks: Sequence[FloatArray]) -> FloatArray:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


class PartitionedAxis(NamedTuple):
    """The standardized ratings grouped by user, or by item: a `CompressedAxis` in partitions.

    Each partition receives its own rows of the row arguments, and all of `other`, the factors of
    the opposite axis. `weights` are the relative noise precisions of the opposite axis.
    """

    store: PartitionStore
    """Holds `Partition`s that have `data_indices`."""
    split_indices: IndexArray
    """The first row of each partition but the first."""
    counts: IndexArray
    """The number of ratings in each row."""

    def multiply_pattern(self, other: FloatArray) -> FloatArray:
        """Multiply `other` by the matrix that has a one for each rating."""
        return _concatenate_rows(self.store.map_partitions(_multiply_pattern, other=other))

    def sample_rows(
        self,
        prior: tuple[FloatArray, FloatArray],
        noise_variances: FloatArray,
        white_noise: FloatArray,
        other: FloatArray,
        weights: FloatArray,
    ) -> tuple[FloatArray, FloatArray]:
        """Return each row's conditional mean, and `white_noise` with its conditional covariance.

        `prior` is the mean of each row, and the precision matrix that all rows share.
        """
        row_arguments = prior[0], noise_variances, white_noise
        blocks = self.store.map_partitions(
            _sample_rows,
            *(np.split(rows, self.split_indices) for rows in row_arguments),
            prior_precision=prior[1],
            other=other,
            weights=weights,
        )
        means, deviations = map(_concatenate_rows, zip(*blocks, strict=True))
        return means, deviations

    def sum_squared_errors(
        self, factors: FloatArray, other: FloatArray, weights: FloatArray
    ) -> FloatArray:
        """Return each row's weighted sum of squared residuals from `factors @ other.T`."""
        blocks = np.split(factors, self.split_indices)
        return _concatenate_rows(
            self.store.map_partitions(_sum_squared_errors, blocks, other=other, weights=weights)
        )
