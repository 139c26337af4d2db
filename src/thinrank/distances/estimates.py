"""Located points, as the `Estimate` of their distance matrix."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.spatial.distance

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, Shape
from thinrank.core.memory import check_memory_fits
from thinrank.core.threads import serial_blas
from thinrank.distances.diagnostics import LocateDiagnostics
from thinrank.distances.graph import DistanceGraph, compute_distances
from thinrank.linalg.factored import compute_thin_svd


@dataclasses.dataclass(frozen=True)
class Embedding:
    """The matrix holds the distances, and the SVD is of the points' Gram matrix."""

    graph: DistanceGraph
    """The measured distances, in the data's units."""
    points: FloatArray
    diagnostics: LocateDiagnostics

    @property
    def shape(self) -> Shape:
        return len(self.points), len(self.points)

    @property
    def rank(self) -> IndexArray:
        return np.array([self.points.shape[1]])

    @property
    def undetermined_count(self) -> int:
        is_unpinned = self.diagnostics.is_unpinned
        count, pinned_count = len(self.points), int(np.sum(~is_unpinned))
        measured_count = int(is_unpinned[self.graph.edges].any(axis=1).sum())
        return count * (count - 1) - pinned_count * (pinned_count - 1) - 2 * measured_count

    def _set_measured(self, matrix: FloatArray, values: Any) -> FloatArray:
        matrix[*self.graph.edges.T] = matrix[*self.graph.edges.T[::-1]] = values
        np.fill_diagonal(matrix, 0)
        return matrix[None]

    def to_dense(self) -> FloatArray:
        check_memory_fits(self.shape, float, "The distances", "use `points`")
        scale = self.diagnostics.scale
        points = self.points / scale
        distances = scale * scipy.spatial.distance.cdist(points, points)
        return self._set_measured(distances, self.graph.lengths)

    def find_undetermined(self) -> BoolArray:
        check_memory_fits(self.shape, bool, "The undetermined mask", "use `unpinned`")
        is_unpinned = self.diagnostics.is_unpinned
        return self._set_measured(is_unpinned[:, None] | is_unpinned, False)

    def expand_errors(self, errors: Iterable[FloatArray]) -> FloatArray:
        check_memory_fits(self.shape, float, "The standard deviations", "use `error_estimate`")
        return self._set_measured(
            np.where(self.find_undetermined(), np.nan, next(iter(errors)))[0], 0
        )

    def compute_svd(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        centered = np.nan_to_num(self.points - np.nanmean(self.points, axis=0))
        with serial_blas:
            left, values, right = compute_thin_svd(centered, centered)
        return left[None], values[None], right[None]

    def compute_entries(self, rows: IndexArray, cols: IndexArray) -> FloatArray:
        measured = self.graph.adjacency[rows, cols]
        fitted = compute_distances(self.points[rows], self.points[cols])
        return np.asarray(np.where((measured > 0) | (rows == cols), measured, fitted)[None])
