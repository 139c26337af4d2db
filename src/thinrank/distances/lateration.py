"""The sets of points that may have a mirror image, from a noise-robust trilateration ordering.

A point is determined by `dim + 1` located neighbors, unless they are within the noise of a
hyperplane (Moore, Leonard, Rus and Teller, 2004). So a flip ambiguity can begin only where no
remaining point is determined. Each such point starts a stage of the ordering.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.core.progress import report_progress
from thinrank.distances.graph import DistanceGraph

_TIEBREAK_WEIGHT, _MIN_MARGIN, _MIN_SQUARED_LENGTH = 1e-10, 1e-8, 1e-4  # Above rounding errors.


class Hyperplanes(NamedTuple):
    """For each point, the weighted least-squares hyperplane of its neighbors."""

    normals: FloatArray
    heights: FloatArray
    """The point's signed distance from it."""
    margins: FloatArray
    """About the stress that reflecting the point adds, if it moves by the neighbors' thickness."""


class Ordering(NamedTuple):
    """The stage at which each point is located."""

    stages: IndexArray
    is_trilateration: bool
    """Whether each point has `dim + 1` earlier neighbors, which implies generic global rigidity."""


def compute_edge_weights(graph: DistanceGraph) -> Any:
    """Compute the CSR matrix of inverse squared lengths.

    A reflection changes a length L by 2 h h' / L, for endpoints at heights h and h'.
    """
    adjacency = graph.adjacency
    weights = 1 / (adjacency.data**2 + _MIN_SQUARED_LENGTH)
    return scipy.sparse.csr_array((weights, adjacency.indices, adjacency.indptr), adjacency.shape)


def compute_monomials(points: FloatArray) -> FloatArray:
    """Compute the rows `(1, x, x xᵀ)`, whose weighted sums are the moments of a set of points."""
    products = points[:, :, None] * points[:, None]
    return np.column_stack([np.ones(len(points)), points, products.reshape(len(points), -1)])


def fit_hyperplanes(points: FloatArray, moments: FloatArray) -> Hyperplanes:
    """Fit a hyperplane to each row of `moments`. Ties go to the farthest from `points`."""
    dim, totals = points.shape[1], moments[:, 0]
    means = moments[:, 1:] / totals[:, None]
    centroids, offsets = means[:, :dim], points - means[:, :dim]
    covariances = means[:, dim:].reshape(-1, dim, dim) - centroids[:, :, None] * centroids[:, None]
    variances, axes = np.linalg.eigh(
        covariances - _TIEBREAK_WEIGHT * offsets[:, :, None] * offsets[:, None]
    )
    heights, variance = np.vecdot(offsets, axes[:, :, 0]), variances[:, 0].clip(0)
    return Hyperplanes(axes[:, :, 0], heights, 4 * (heights**2 + variance) * variance * totals)


def order_points(graph: DistanceGraph, points: FloatArray, min_margin: float) -> Ordering:
    """Locate every point whose margin exceeds `min_margin`; if none does, start a new stage."""
    (count, dim), weights = points.shape, compute_edge_weights(graph)
    points = points - points.mean(axis=0)
    monomials = compute_monomials(points)
    located_monomials, stages = np.zeros_like(monomials), np.full(count, -1)
    neighbor_counts = np.zeros(count, np.intp)
    # The located neighbors, up to dim + 1, plus a fraction. From dim + 2, a point is determined.
    tiebreakers = graph.degrees / (graph.degrees.max() + 1)
    priorities, stage, located_count, is_trilateration = tiebreakers.copy(), -1, 0, True
    while located_count < count:
        report_progress("Ordering points by trilateration", located_count, count)
        if not len(batch := np.flatnonzero(priorities >= dim + 2)):
            batch, stage = priorities.argmax(keepdims=True), stage + 1
            is_trilateration &= bool(neighbor_counts[batch[0]] >= min(located_count, dim + 1))
        stages[batch], priorities[batch], located_monomials[batch] = stage, -1, monomials[batch]
        located_count += len(batch)
        rows = [weights.indices[weights.indptr[i] : weights.indptr[i + 1]] for i in batch]
        increments = np.bincount(np.concatenate(rows), minlength=count)
        neighbor_counts += increments
        frontier = np.flatnonzero((increments > 0) & (stages < 0))
        priorities[frontier] = neighbor_counts[frontier] + tiebreakers[frontier]
        if len(frontier := frontier[neighbor_counts[frontier] > dim]):
            margins = fit_hyperplanes(
                points[frontier], weights[frontier] @ located_monomials
            ).margins
            priorities[frontier] = dim + 1 + margins / max(min_margin, _MIN_MARGIN)
    return Ordering(stages, is_trilateration)


def generate_clusters(graph: DistanceGraph, stages: IndexArray) -> Iterator[IndexArray]:
    """Yield each stage but the first, and its connected component among it and later stages.

    Clusters of one point are omitted.
    """
    stage_count = int(stages.max()) + 1
    pairs = np.sort(stages[graph.edges])
    links = scipy.sparse.csr_array((np.ones(len(pairs)), pairs.T), (stage_count, stage_count))
    roots = np.arange(stage_count)  # The first stage of each stage's component.
    for stage in range(stage_count - 1, 0, -1):
        is_merged = np.zeros(stage_count, bool)
        is_merged[roots[links.indices[links.indptr[stage] : links.indptr[stage + 1]]]] = True
        roots[is_merged[roots]] = stage
        members, component = np.flatnonzero(stages == stage), np.flatnonzero(roots[stages] == stage)
        if len(members) > 1:
            yield members
        if len(component) > len(members):
            yield component
