"""The baseline predictor: a global mean and shrunk biases, by alternating least squares.

See Koren (2008), "Factorization meets the neighborhood".
"""

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.ratings.partitions import Partition, merge_marginals
from thinrank.ratings.rating_matrix import RatingMatrix

_RIDGE, _ITERATION_COUNT = 5, 3  # Both are heuristic. The ridge is in ratings.


def _solve_user_biases(
    partition: Partition, centered_sums: FloatArray, item_biases: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the users' biases, and their sum over the users of each item."""
    pattern = partition._replace(values=np.ones_like(partition.values)).to_csr(len(item_biases))
    biases = (centered_sums - pattern @ item_biases) / (np.diff(partition.indptr) + _RIDGE)
    return biases.astype(np.float32), biases.astype(np.float32) @ pattern


def fit_biases(ratings: RatingMatrix) -> tuple[FloatArray, FloatArray]:
    """Return the user biases plus the mean, and the item biases. Each ends with an unseen id's."""
    user_sums, item_sums = (
        sums - ratings.mean * counts
        for sums, counts in zip(ratings.sums, ratings.counts, strict=True)
    )
    blocks, explained = np.split(user_sums, ratings.boundaries[1:-1]), np.zeros_like(item_sums)
    for _ in range(_ITERATION_COUNT):
        items = ((item_sums - explained) / (ratings.counts[1] + _RIDGE)).astype(np.float32)
        users, explained = merge_marginals(
            ratings.partitions.map_partitions(_solve_user_biases, blocks, item_biases=items)
        )
    return np.pad(users, (0, 1)) + np.float32(ratings.mean), np.pad(items, (0, 1))
