"""Parallel SGD epochs over a grid of blocks, in which concurrent steps share no user or item.

This is stratified SGD: Gemulla, Nijkamp, Haas and Sismanis (2011), "Large-scale matrix
factorization with distributed stochastic gradient descent". Users and items are split into bands.
Stratum s pairs each user band b with item band `b ^ s`. So an aligned range of 2ᵏ user bands stays
with one such range of item bands for 2ᵏ strata, and workers that hold one range each take the same
steps as a single process.
"""

__lazy_modules__ = ["thinrank.kernels.sgd"]

import math
from typing import NamedTuple, Self

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.core.threads import map_parallel, run_parallel
from thinrank.kernels.sgd import run_sgd_steps, shuffle_into_blocks
from thinrank.ratings.config import SGD_CONFIG
from thinrank.ratings.partitions import Partition, PartitionStore, compute_boundaries

_RATING_DTYPE = np.dtype(
    [("user", np.uint32), ("item", np.uint32), ("value", np.float32)], align=True
)


class SGDState(NamedTuple):
    """The factors and step sizes, in the order of the arguments of `run_sgd_steps`."""

    left: FloatArray
    right: FloatArray
    user_rates: FloatArray
    """Each user's learning rate and weight decay."""
    item_rates: FloatArray
    factor_settings: FloatArray
    """Three rows: each factor's gain, its rate multiplier, and the value that it decays to."""


class BlockSchedule(NamedTuple):
    """The order of the SGD steps, which depends only on the ratings and the seed."""

    user_boundaries: IndexArray
    """The first user of each band, and the user count."""
    item_boundaries: IndexArray
    entry_boundaries: IndexArray
    """The first rating of each user band, and the rating count."""
    holdout_stride: int
    """One rating in this many is held out."""
    shuffle_seed: int
    batch_size: int
    repeat_count: int
    """The number of passes over the ratings in one epoch."""

    @classmethod
    def from_counts(
        cls,
        counts: tuple[IndexArray, IndexArray],
        holdout_fraction: float,
        rng: np.random.Generator,
        *,
        allow_repeats: bool,
    ) -> Self:
        """Create a schedule. Repeating a small data set speeds up convergence, and overfitting."""
        rating_count = int(counts[0].sum())
        exponent = round(max(math.log2(rating_count / SGD_CONFIG.block_size) / 2, 0))
        band_count = min(2**exponent, SGD_CONFIG.max_bands)
        users, items = (compute_boundaries(axis_counts, band_count) for axis_counts in counts)
        # A batch uses stale errors, so it is kept to a quarter of the size at which it would be
        # expected to contain the most frequent row once.
        max_row_fraction = max(axis.max() for axis in counts) * band_count / rating_count
        return cls(
            users,
            items,
            np.cumulative_sum(counts[0], include_initial=True)[users],
            holdout_stride=round(1 / holdout_fraction) if holdout_fraction else 2**62,
            shuffle_seed=int(rng.integers(2**32, 2**61)),
            batch_size=int(np.clip(1 / max_row_fraction / 4, 1, SGD_CONFIG.max_batch_size)),
            repeat_count=(
                math.ceil(SGD_CONFIG.min_epoch_steps / rating_count) if allow_repeats else 1
            ),
        )

    @property
    def band_count(self) -> int:
        """The number of bands on each axis, a power of two."""
        return len(self.user_boundaries) - 1

    def run_block(self, block: FloatArray, state: SGDState) -> float:
        """Take one step for each rating of `block`, and return the sum of squared errors."""
        return float(run_sgd_steps(block, *state, np.zeros(self.batch_size, np.float32)))


class BlockGrid(NamedTuple):
    """The ratings of a range of user bands, shuffled into one block for each item band.

    Its users count from zero. Each user band has one more block, of held-out ratings.
    """

    schedule: BlockSchedule
    bands: range
    ratings: FloatArray
    block_bounds: IndexArray
    """Each block's start and stop in `ratings`, of shape (len(bands), 2, band_count + 1)."""

    @classmethod
    def from_partition(cls, partition: Partition, bands: range, schedule: BlockSchedule) -> Self:
        """Shuffle a partition that holds exactly the users of `bands`."""
        first_users = schedule.user_boundaries - schedule.user_boundaries[bands.start]
        item_bands = np.repeat(np.arange(schedule.band_count), np.diff(schedule.item_boundaries))
        stride, seed = schedule.holdout_stride, schedule.shuffle_seed
        ratings = np.empty(len(partition.values), _RATING_DTYPE)
        block_bounds = np.zeros((len(bands), 2, schedule.band_count + 1), np.intp)

        def shuffle_band(band: int) -> None:
            shuffle_into_blocks(
                partition.indptr[first_users[band] : first_users[band + 1] + 1],
                first_users[band],
                partition.indices,
                partition.values,
                item_bands,
                stride,
                seed % stride,
                seed + schedule.entry_boundaries[bands.start],
                block_bounds[band - bands.start],
                ratings,
            )

        run_parallel(shuffle_band, [*bands])
        return cls(schedule, bands, ratings, block_bounds)

    def _get_block(self, band: int, block_index: int) -> FloatArray:
        return self.ratings[slice(*self.block_bounds[band - self.bands.start, :, block_index])]

    def _offset_users(self, ratings: FloatArray) -> FloatArray:
        """Convert local user indices to global ones, in place."""
        ratings["user"] += int(self.schedule.user_boundaries[self.bands.start])
        return ratings

    def copy_holdout(self) -> FloatArray:
        """Return the held-out ratings, with global user indices."""
        return self._offset_users(np.concatenate([self._get_block(b, -1) for b in self.bands]))

    def copy_sample(self, stride: int) -> FloatArray:
        """Return the ratings whose global index is a multiple of `stride`, with global users."""
        first = -self.schedule.entry_boundaries[self.bands.start] % stride
        return self._offset_users(self.ratings[first::stride].copy())

    def run_strata(self, strata: range, state: SGDState) -> list[float]:
        """Update `state` in place, and return each block's sum of squared errors."""
        schedule, squared_errors = self.schedule, []
        for stratum in strata:
            blocks = [self._get_block(band, band ^ stratum) for band in self.bands]
            if schedule.repeat_count > 1:  # So few ratings make a single block.
                blocks = [np.tile(blocks[0], schedule.repeat_count)]
            squared_errors += map_parallel(lambda block: schedule.run_block(block, state), blocks)
        return squared_errors


class EpochRunner:
    """Runs epochs over a store of `BlockGrid`s that together hold all the ratings."""

    def __init__(self, schedule: BlockSchedule, grids: PartitionStore) -> None:
        self.schedule, self.grids = schedule, grids
        self.holdout: FloatArray = np.concatenate(grids.map_partitions(BlockGrid.copy_holdout))

    def sample_ratings(self, count: int) -> FloatArray:
        """Return at least `count` ratings, or all."""
        stride = max(int(self.schedule.entry_boundaries[-1]) // count, 1)
        return np.concatenate(self.grids.map_partitions(BlockGrid.copy_sample, stride=stride))

    def _run_all_strata(self, state: SGDState) -> list[list[float]]:
        strata = range(self.schedule.band_count)
        return self.grids.map_partitions(BlockGrid.run_strata, strata=strata, state=state)

    def run_epoch(self, state: SGDState) -> float:
        """Update the factors of `state` in place, and return the training MSE."""
        training_count = int(self.schedule.entry_boundaries[-1]) - len(self.holdout)
        total = math.fsum(error for errors in self._run_all_strata(state) for error in errors)
        return total / self.schedule.repeat_count / training_count
