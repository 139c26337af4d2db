"""A local search over partial reflections, which repairs folds and finds flip ambiguities.

A point or a cluster whose neighbors are near a hyperplane has a mirror image of similar stress
(Hendrickson, 1992). Each candidate is screened by the stress of its rigid reflection, and then
refitted with its surroundings, since those have adapted to the current side.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.progress import report_progress
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph, compute_distances
from thinrank.distances.lateration import (
    compute_edge_weights,
    compute_monomials,
    fit_hyperplanes,
    generate_clusters,
    order_points,
)
from thinrank.distances.problem import Fit, StressProblem
from thinrank.distances.stress import run_gauss_newton, run_lbfgs


class ReflectionSearch(NamedTuple):
    """The best fit after all repairs, and the other local minima of similar stress."""

    best: Fit
    alternatives: list[Fit]
    is_trilateration: bool
    """See `Ordering`."""


class _Reflection(NamedTuple):
    """The reflection of the points `indices` in the hyperplane `normal · x = offset`."""

    added_stress: float
    local_stress: float
    """That of the edges which the reflection changes, before it."""
    indices: IndexArray
    normal: FloatArray
    offset: float

    def apply(self, points: FloatArray) -> FloatArray:
        reflected, heights = points.copy(), points[self.indices] @ self.normal - self.offset
        reflected[self.indices] -= 2 * heights[:, None] * self.normal
        return reflected


def _generate_point_reflections(
    problem: StressProblem, points: FloatArray
) -> Iterator[_Reflection]:
    """Reflect each free point in the hyperplane of all its neighbors."""
    adjacency, centered = problem.graph.adjacency, points - points.mean(axis=0)
    moments = compute_edge_weights(problem.graph) @ compute_monomials(centered)
    normals, heights, _ = fit_hyperplanes(centered, moments)
    owners = np.repeat(np.arange(len(points)), problem.graph.degrees)
    differences = points[owners] - points[adjacency.indices]
    squared_lengths = np.einsum("ij,ij->i", differences, differences)
    projections = np.einsum("ij,ij->i", differences, normals[owners])

    def compute_stresses(shifts: FloatArray) -> FloatArray:
        shifted = squared_lengths - shifts[owners] * (2 * projections - shifts[owners])
        return np.bincount(owners, (np.sqrt(shifted.clip(0)) - adjacency.data) ** 2)

    current, projected, reflected = (compute_stresses(k * heights) for k in range(3))
    # Within one quadratic basin, the reflection adds four times the stress of the projection.
    is_nonconvex = reflected - current < CONFIG.max_convexity_ratio * (projected - current)
    for index in np.flatnonzero(problem.is_free & is_nonconvex):
        offset = points[index] @ normals[index] - heights[index]
        added_stress = reflected[index] - current[index]
        yield _Reflection(added_stress, current[index], np.array([index]), normals[index], offset)


def _reflect_cluster(
    problem: StressProblem, points: FloatArray, cluster: IndexArray
) -> _Reflection:
    """Fit the hyperplane that least changes the edges between `cluster` and the other points."""
    edges, is_inside = problem.graph.edges, np.zeros(len(points), bool)
    is_inside[cluster] = True
    cut = np.flatnonzero(is_inside[edges[:, 0]] != is_inside[edges[:, 1]])
    pairs = np.where(is_inside[edges[cut, :1]], edges[cut], edges[cut, ::-1])  # Inside first.
    origin, lengths = points[pairs[0, 1]], problem.graph.lengths[cut]
    endpoints = points[pairs] - origin
    squared_lengths = np.sum((endpoints[:, 0] - endpoints[:, 1]) ** 2, axis=1)
    current = np.sum((np.sqrt(squared_lengths) - lengths) ** 2)
    monomials = compute_monomials(endpoints.reshape(-1, problem.dim))
    centroid = points[cluster].mean(axis=0, keepdims=True) - origin
    weights, planes = np.tile([0.0, 1.0], (len(cut), 1)), []
    # An edge is unchanged if either endpoint is in the plane, so each weights the other's height.
    for _ in range(CONFIG.hyperplane_iterations):
        weights /= squared_lengths[:, None] + 1e-4
        (normal,), (height,), _ = fit_hyperplanes(centroid, weights.reshape(1, -1) @ monomials)
        heights = endpoints @ normal - (offset := centroid[0] @ normal - height)
        reflected = np.sqrt((squared_lengths + 4 * heights[:, 0] * heights[:, 1]).clip(0))
        planes.append((np.sum((reflected - lengths) ** 2) - current, normal, offset))
        weights = heights[:, ::-1] ** 2 + 1e-20
    added_stress, normal, offset = min(planes, key=lambda plane: plane[0])
    # Either side gives the same distances. Anchors cannot move, and a smaller side is cheaper.
    offset += origin @ normal
    anchor_shifts = ~problem.is_free * np.abs(points @ normal - offset)
    is_moved = min(is_inside, ~is_inside, key=lambda side: (anchor_shifts @ side, side.sum()))
    indices = np.flatnonzero(is_moved & problem.is_free)
    return _Reflection(added_stress, float(current), indices, normal, offset)


def _find_surroundings(problem: StressProblem, indices: IndexArray) -> BoolArray:
    """Mark `indices`, and the nearest free points by breadth-first search."""
    is_reached = np.zeros(len(problem.is_free), bool)
    is_reached[indices] = True
    if (target_count := len(indices) + CONFIG.refit_point_count) >= len(is_reached):
        return problem.is_free
    while is_reached.sum() < target_count:
        is_reached |= problem.graph.adjacency @ is_reached > 0
    return is_reached & problem.is_free


def _refit_reflection(
    problem: StressProblem, fit: Fit, reflection: _Reflection, tolerance: float
) -> Fit:
    """Reflect, and minimize the stress over the reflected points and their surroundings."""
    graph, is_free = problem.graph, _find_surroundings(problem, reflection.indices)
    is_affected = is_free[graph.edges[:, 0]] | is_free[graph.edges[:, 1]]
    points, tolerances = reflection.apply(fit.points), (CONFIG.refit_precision * tolerance, 0.0)
    if is_affected.all():
        return problem.evaluate_fit(run_lbfgs(graph, points, tolerances, is_free=is_free))
    is_used = np.bincount(graph.edges[is_affected].ravel(), minlength=len(is_free)) > 0
    used, edges = np.flatnonzero(is_used), (is_used.cumsum() - 1)[graph.edges[is_affected]]
    subgraph = DistanceGraph(used.tolist(), edges, graph.lengths[is_affected])
    points[used] = run_lbfgs(subgraph, points[used], tolerances, is_free=is_free[used])
    before, after = (np.sum(subgraph.compute_residuals(p[used]) ** 2) for p in (fit.points, points))
    return Fit(max(fit.stress + after - before, 0.0), points)


def _list_reflections(
    problem: StressProblem, points: FloatArray, stages: IndexArray, tolerance: float
) -> list[_Reflection]:
    """List the reflections that are worth a refit, most plausible first."""

    def is_plausible(reflection: _Reflection) -> bool:
        # At a fold, the local stress far exceeds the tolerance, which is averaged over all edges.
        limit = CONFIG.screening_ratio * max(tolerance, reflection.local_stress / 4)
        return reflection.added_stress < limit and len(reflection.indices) > 0

    reflections = [*filter(is_plausible, _generate_point_reflections(problem, points))]
    clusters = generate_clusters(problem.graph, stages)
    if 1 < problem.is_free.sum() < len(points):  # The anchors may be near a hyperplane.
        clusters = itertools.chain(clusters, [np.flatnonzero(problem.is_free)])
    for step, cluster in enumerate(clusters):
        report_progress("Screening reflections", step)
        if is_plausible(reflection := _reflect_cluster(problem, points, cluster)):
            reflections.append(reflection)
    reflections.sort(key=lambda reflection: reflection.added_stress)
    return reflections[: CONFIG.max_refit_count]


def search_reflections(problem: StressProblem, fit: Fit) -> ReflectionSearch:
    """Keep each reflection that lowers the stress, until none does."""
    alternatives: list[Fit] = []
    rejected_stresses: dict[bytes, float] = {}  # The added stress, by the reflected points.
    for _ in range(CONFIG.max_reflection_rounds):
        tolerance, start = problem.compute_stress_tolerance(fit), fit
        min_squared_shift = max(tolerance, problem.compute_squared_resolution(fit))
        ordering = order_points(problem.graph, fit.points, CONFIG.margin_ratio * tolerance)
        reflections = _list_reflections(problem, fit.points, ordering.stages, tolerance)
        for step, reflection in enumerate(reflections):
            report_progress("Testing reflections", step, len(reflections))
            key = reflection.indices.tobytes()
            if abs(rejected_stresses.get(key, np.inf) - reflection.added_stress) < tolerance:
                continue  # No repair has changed its surroundings.
            other = _refit_reflection(problem, fit, reflection, tolerance)
            min_change = CONFIG.min_stress_change * tolerance
            if other.stress < fit.stress - min_change:
                fit, other = other, fit
            is_distinct = compute_distances(other.points, fit.points).max() ** 2 > min_squared_shift
            if is_distinct and other.stress < fit.stress + tolerance:
                alternatives.append(other)
            elif not is_distinct or other.stress > fit.stress + 2 * tolerance:
                rejected_stresses[key] = reflection.added_stress
        if fit is start:
            break
        fit = problem.evaluate_fit(run_gauss_newton(problem.graph, fit.points, problem.is_free)[0])
        alternatives = [other for other in alternatives if other.stress < fit.stress + tolerance]
    return ReflectionSearch(fit, alternatives, ordering.is_trilateration)
