"""The canonical form of the ratings, independent of their source, row order and location."""

import dataclasses
import functools
import math
import zlib

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.ratings.epochs import BlockGrid, BlockSchedule, EpochRunner
from thinrank.ratings.id_index import IdIndex
from thinrank.ratings.partitions import (
    LocalStore,
    Partition,
    PartitionedAxis,
    PartitionStore,
    iterate_chunks,
    merge_marginals,
)

_HASH_MULTIPLIER = np.uint32(2654435761)  # Odd, and near 2³² over the golden ratio.


def _sum_squared_deviations(partition: Partition, mean: float) -> float:
    values = partition.values
    deviations = (values[chunk] - np.float32(mean) for chunk in iterate_chunks(len(values)))
    return math.fsum(np.einsum("i,i->", chunk, chunk, dtype=float) for chunk in deviations)


def _hash_rows(partition: Partition) -> FloatArray:
    """Return a hash of each user's items and values."""
    hashes = partition.indices * _HASH_MULTIPLIER + partition.values.view(np.uint32)
    for _ in range(2):
        hashes ^= hashes >> 16
        hashes *= _HASH_MULTIPLIER
    return np.add.reduceat(hashes, partition.indptr[:-1], dtype=np.uint32)


def _take_entries(partition: Partition, entries: IndexArray) -> tuple[FloatArray, FloatArray]:
    return partition.indices[entries], partition.values[entries]


def _cast_indices(partition: Partition, dtype: type) -> FloatArray:
    return partition.indices.astype(dtype, copy=False)


def standardize_values(partition: Partition, mean: float, std: float) -> Partition:
    """Return the partition with the values `(values - mean) / std`."""
    values = partition.values - np.float32(mean)
    values /= std or 1
    return partition._replace(values=values)


@dataclasses.dataclass(frozen=True)
class RatingMatrix:
    """A sparse matrix of users by items. Only `partitions` grows with the number of ratings."""

    users: IdIndex
    items: IdIndex
    partitions: PartitionStore
    """Holds `Partition`s of float32 scores: the ratings with `low` to `high` mapped onto 1 to 5."""
    boundaries: IndexArray
    """Partition k has the users from `boundaries[k]` to `boundaries[k + 1]`."""
    counts: tuple[IndexArray, IndexArray]
    """The number of ratings of each user, and of each item."""
    low: float
    high: float
    mean_times: tuple[FloatArray, FloatArray] | None
    """The mean time of each user and of each item, mapped onto 0 to 1."""
    skipped_count: int
    """The number of rows whose rating was missing."""
    duplicate_count: int
    """The number of rows that a later row for the same pair replaced."""
    column_names: dict[str, str]
    """The name of the column for each role."""
    notes: list[str]
    """A sentence for each guess, omission and anomaly in the input."""

    def __len__(self) -> int:
        return int(self.indptr[-1])

    @property
    def shape(self) -> tuple[int, int]:
        """The number of users and of items."""
        return len(self.users), len(self.items)

    @property
    def scale(self) -> float:
        """The difference in ratings that corresponds to a difference of 1 in scores."""
        return (self.high - self.low) / 4

    @functools.cached_property
    def indptr(self) -> IndexArray:
        """The row pointers of the full matrix."""
        return np.cumulative_sum(self.counts[0], include_initial=True)

    @functools.cached_property
    def sums(self) -> tuple[FloatArray, FloatArray]:
        """The sum of the scores of each user, and of each item."""
        return merge_marginals(
            self.partitions.map_partitions(Partition.sum_values, column_count=len(self.items))
        )

    @functools.cached_property
    def mean(self) -> float:
        """The mean score."""
        return float(self.sums[1].sum() / len(self))

    @functools.cached_property
    def std(self) -> float:
        """The standard deviation of the scores."""
        sums = self.partitions.map_partitions(_sum_squared_deviations, mean=self.mean)
        return math.sqrt(math.fsum(sums) / len(self))

    def compute_checksum(self) -> int:
        """Return a CRC-32 of the ratings that does not depend on the partitioning."""
        marginals = [*self.counts, *(self.mean_times or ())[:1], [self.low, self.high]]
        row_hashes = np.concatenate(self.partitions.map_partitions(_hash_rows))
        return zlib.crc32(row_hashes.data, zlib.crc32(np.concatenate(marginals).data))

    def sample_entries(self, count: int) -> tuple[IndexArray, FloatArray, FloatArray]:
        """Return the users, items and scores of at least `count` evenly spaced ratings, or all."""
        entries = np.arange(0, len(self), max(len(self) // count, 1))
        offsets = self.indptr[self.boundaries]
        by_partition = np.split(entries, entries.searchsorted(offsets[1:-1]))
        samples = self.partitions.map_partitions(
            _take_entries, [*map(np.subtract, by_partition, offsets)]
        )
        items, scores = map(np.concatenate, zip(*samples, strict=True))
        return self.indptr.searchsorted(entries, "right") - 1, items, scores

    def gather_indices(self) -> FloatArray:
        """Return the item of each rating, in the smallest integer type."""
        dtype = np.min_scalar_type(len(self.items))
        return np.concatenate(self.partitions.map_partitions(_cast_indices, dtype=dtype))

    def build_axes(self) -> list[PartitionedAxis]:
        """Return the standardized ratings by user and by item, which share one copy of them."""
        ((indptr, indices, values, _),) = self.partitions.map_partitions(
            standardize_values, mean=self.mean, std=self.std
        )
        matrix = SparseObservations.from_csr(
            indptr, indices.view(np.int32), values, len(self.items)
        )
        no_splits = np.zeros(0, np.intp)
        return [
            PartitionedAxis(
                LocalStore(Partition(axis.indptr, axis.indices, values, axis.data_indices)),
                no_splits,
                counts,
            )
            for axis, counts in zip((matrix.rows, matrix.cols), self.counts, strict=True)
        ]

    def build_epoch_runner(self, schedule: BlockSchedule) -> EpochRunner:
        """Shuffle the ratings into the blocks of `schedule`."""
        bands = range(schedule.band_count)
        grids = self.partitions.derive_store(
            BlockGrid.from_partition, bands=bands, schedule=schedule
        )
        return EpochRunner(schedule, grids)
