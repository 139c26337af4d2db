"""The error of a predicted distance: its own noise, plus the error of the fitted points.

The points' covariance is that of linearized least squares with unequal noise. It is represented by
the displacements that random draws of the noise cause (Hutchinson, 1989). Other local minima of
similar stress either make a point ambiguous, or add to its variance.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse.csgraph

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.progress import report_progress
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph
from thinrank.distances.noise import NoiseModel
from thinrank.distances.problem import Fit, StressProblem
from thinrank.distances.rigidity import RigidityMatrix
from thinrank.distances.stress import align_points

_MIN_RIDGE, _ALIGNMENT_ITERATIONS, _ALIGNMENT_START_COUNT = 1e-10, 8, 6


def _sample_displacements(
    problem: StressProblem, fit: Fit, noise: NoiseModel, rng: np.random.Generator
) -> FloatArray:
    """Draw the points' errors, of shape (point_count, dim, probe_count)."""
    graph = problem.graph
    lengths = graph.lengths - graph.compute_residuals(fit.points)
    stds = np.sqrt(noise.compute_variances(graph.edges[:, 0], graph.edges[:, 1], lengths))
    rigidity = RigidityMatrix(graph, fit.points, problem.is_free)
    # This is a prior of one RMS length on a displacement, beyond which linearization fails.
    ridge = max(problem.estimate_noise_std(fit) ** 2, _MIN_RIDGE)
    is_direct = fit.points.size <= CONFIG.max_direct_size
    min_count, max_count = CONFIG.probe_count_range
    budget = CONFIG.direct_probe_budget if is_direct else CONFIG.iterative_probe_budget
    probe_count = min(max(budget // len(stds), min_count), max_count)
    if problem.is_exact(fit):  # Only the magnitude of the rounding errors is of interest.
        probe_count, is_direct = 1, False
    draws = stds * rng.choice([-1.0, 1.0], (probe_count, len(stds)))
    if is_direct:
        displacements = rigidity.solve_normal_equations(draws, ridge)
    else:
        displacements = rigidity.solve_least_squares(
            draws, CONFIG.probe_tolerance, CONFIG.max_probe_iterations, ridge
        )
    return np.ascontiguousarray(np.moveaxis(displacements, 0, -1))


def _compute_squared_shifts(
    graph: DistanceGraph,
    points: FloatArray,
    targets: FloatArray,
    limits: FloatArray,
    is_reference: BoolArray,
) -> FloatArray:
    """Align `points` so that the most reference points are within their squared `limits`.

    Iteratively reweighted Procrustes analysis treats reflected points as outliers. If they are
    about half of all, it needs a start on one side, so neighborhoods are tried in turn.
    """
    references, best_count = np.flatnonzero(is_reference), -1
    centers = references[np.argsort(-graph.degrees[references], kind="stable")]
    for center in [None, *centers[:: max(len(centers) // _ALIGNMENT_START_COUNT, 1)]]:
        weights = 1.0 * is_reference
        if center is not None:
            weights = 1e-12 * weights + (graph.adjacency[[center]].toarray()[0] > 0)
        for _ in range(_ALIGNMENT_ITERATIONS):
            shifts = np.sum((align_points(points, targets, weights) - targets) ** 2, axis=1)
            if (count := int(np.sum(is_reference & (shifts <= limits)))) == len(references):
                break
            weights = is_reference / (shifts + limits) ** 2
        if count > best_count:
            best_count, best_shifts = count, shifts
        if 2 * best_count > len(references):
            break
    return np.asarray(best_shifts)


class ErrorComponents(NamedTuple):
    """The independent parts of some distances' errors."""

    noise_variances: FloatArray
    fit_variances: FloatArray
    changes: FloatArray
    """Along a last axis, the change that each draw of the noise causes in the fitted distance."""


@dataclasses.dataclass(frozen=True)
class ErrorModel:
    """The variances of the distances between `points`, in the problem's units."""

    points: FloatArray
    noise: NoiseModel
    displacements: FloatArray
    flip_variances: FloatArray
    """Along any axis of each point, from the other local minima, weighted by their probability."""
    is_unpinned: BoolArray
    """Whether the point is not rigid, or another minimum moves it more than its error explains."""

    @classmethod
    def from_fits(
        cls,
        problem: StressProblem,
        best: Fit,
        alternatives: list[Fit],
        is_non_rigid: BoolArray,
        rng: np.random.Generator,
    ) -> Self:
        """Build the model at `best`. The data must not reject any of `alternatives`."""
        noise, (count, dim) = NoiseModel.from_fit(problem, best), best.points.shape
        displacements = _sample_displacements(problem, best, noise, rng)
        noise_std = max(problem.estimate_noise_std(best), CONFIG.min_noise_std)
        variances = dim * noise_std**2 + np.mean(displacements**2, axis=2).sum(axis=1)
        limits = CONFIG.max_deviance * variances + problem.compute_squared_resolution(best)
        has_fixed_frame = problem.compute_anchor_rank(noise_std) == dim
        flip_variances, is_unpinned = np.zeros(count), is_non_rigid.copy()
        for step, (stress, points) in enumerate(alternatives):
            report_progress("Comparing local minima", step, len(alternatives))
            if has_fixed_frame or is_unpinned.all():
                shifts = np.sum((points - best.points) ** 2, axis=1)
            else:
                shifts = _compute_squared_shifts(
                    problem.graph, points, best.points, limits, ~is_unpinned
                )
            is_unpinned |= problem.is_free & (shifts > limits)
            if not problem.is_exact(best):
                probability = 1 / (1 + np.exp((stress - best.stress) / (2 * noise_std**2)))
                flip_variances = np.maximum(flip_variances, probability * shifts / dim)
        return cls(best.points, noise, displacements, flip_variances, is_unpinned)

    def compute_path_excesses(
        self, graph: DistanceGraph, rows: IndexArray, cols: IndexArray
    ) -> FloatArray:
        """Compute by how much the shortest measured paths exceed the fitted distances."""
        sources = np.unique(rows)
        paths = scipy.sparse.csgraph.dijkstra(graph.adjacency, True, sources)
        lengths = np.linalg.norm(self.points[rows] - self.points[cols], axis=-1)
        return np.asarray(paths[np.searchsorted(sources, rows), cols] - lengths)

    def compute_components(self, rows: IndexArray, cols: IndexArray) -> ErrorComponents:
        """Compute the errors of the distances from `rows` to `cols`, which broadcast."""
        differences = self.points[rows] - self.points[cols]
        lengths = np.sqrt(np.einsum("...i,...i", differences, differences))
        directions = differences / (lengths[..., None] + 1e-300)
        relative = self.displacements[rows] - self.displacements[cols]
        changes = np.einsum("...i,...ik->...k", directions, relative)
        fit_variances = np.einsum("...k,...k", changes, changes) / changes.shape[-1]
        fit_variances += self.flip_variances[rows] + self.flip_variances[cols]
        noise_variances = self.noise.compute_variances(rows, cols, lengths)
        return ErrorComponents(noise_variances, fit_variances, changes)
