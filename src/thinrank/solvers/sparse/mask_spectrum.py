"""The spectrum of a mask's bipartite graph, which shows how far the mask is from a random one.

The mask is divided by the square roots of its row and column counts. Its largest singular value is
then 1, and the next ones are near 1 if a random walk mixes slowly, as on a band (Chung, 1997).
"""

import math
from typing import NamedTuple, Self

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.sparse.config import VALIDATION_CONFIG as CONFIG


class MaskSpectrum(NamedTuple):
    """The leading singular triplets after the first. Vectors have unit mean square over entries."""

    values: FloatArray
    row_vectors: FloatArray
    column_vectors: FloatArray
    random_value: float
    """A bound on `values` for entries that are observed independently."""

    @classmethod
    def from_entries(cls, entries: SparseObservations) -> Self:
        """Run subspace iteration, to convergence only if the mask is not random."""
        (rows, cols), count = (entries.rows, entries.cols), len(entries)
        ones, missing_fraction = np.ones(count), 1 - count / math.prod(entries.shape)
        edge = sum(math.sqrt(missing_fraction * length / count) for length in entries.shape)
        random_value = min(CONFIG.random_mask_margin * edge + 1e-3, CONFIG.max_random_value)
        roots = np.sqrt(cols.entry_counts / count)[:, None]
        block = np.random.default_rng(0).standard_normal((len(cols), CONFIG.mask_mode_count))
        gap = math.inf
        for iteration in range(CONFIG.mask_iteration_range[1]):
            # The first vector of the basis is the constant one, which is deflated.
            right = np.linalg.qr(roots * np.insert(block, 0, 1, axis=1)).Q[:, 1:] / roots
            left = rows.multiply_dense(ones, right) / rows.entry_counts[:, None]
            squares, rotation = np.linalg.eigh(left.T * rows.entry_counts @ left / count)
            # A mode on a few rows, such as a small disconnected part, says nothing about the rest.
            fourth_moments = cols.entry_counts @ ((right @ rotation) ** 2) ** 2 / count
            squares[fourth_moments * CONFIG.min_mode_support > 1] = 0
            previous_gap, gap = gap, 1 - math.sqrt(squares.max(initial=0))
            has_converged = 1 - gap < random_value or gap > 0.95 * previous_gap - 1e-9
            if has_converged and iteration >= CONFIG.mask_iteration_range[0]:
                break
            block = cols.multiply_dense(ones, left) / cols.entry_counts[:, None]
        order = np.argsort(squares, kind="stable")
        values, rotation = np.sqrt(squares[order].clip(1e-12, 1)), rotation[:, order]
        return cls(values, left @ rotation / values, right @ rotation, random_value)

    def factor_distances(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Factorize each row's squared distance to each column, over the modes above chance."""
        is_slow = (self.values > self.random_value) & (weights > 0)
        vectors = self.row_vectors, self.column_vectors
        rows, cols = (each[:, is_slow] * np.sqrt(weights[is_slow]) for each in vectors)
        return (
            np.column_stack([np.vecdot(rows, rows), np.ones(len(rows)), -2 * rows]),
            np.column_stack([np.ones(len(cols)), np.vecdot(cols, cols), cols]),
        )

    @property
    def is_random(self) -> bool:
        """Whether the missing entries are distributed like the observed ones, given the counts."""
        return bool(self.values.max(initial=0) < self.random_value)

    @property
    def has_small_gap(self) -> bool:
        """Whether regions of the mask can converge to mutually inconsistent factors."""
        return bool(self.values.max(initial=0) > max(self.random_value, CONFIG.small_gap_value))
