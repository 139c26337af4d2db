"""Local minimization of the raw stress of metric multidimensional scaling (Kruskal, 1964).

The raw stress is the sum of squared distance residuals. L-BFGS descends from a distant start, and
damped Gauss-Newton refines a nearby one.
"""

__lazy_modules__ = ["thinrank.kernels.stress"]

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.core.progress import report_progress
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph
from thinrank.distances.lbfgs import minimize_lbfgs
from thinrank.distances.rigidity import RigidityMatrix
from thinrank.kernels.stress import add_stress


def rotate_to_principal_axes(points: FloatArray) -> FloatArray:
    """Center `points`, and order the axes by decreasing variance."""
    centered = points - points.mean(axis=0)
    return np.asarray(centered @ np.linalg.eigh(centered.T @ centered).eigenvectors[:, ::-1])


def align_points(points: FloatArray, targets: FloatArray, weights: FloatArray) -> FloatArray:
    """Apply the isometry that best fits `targets`: weighted Procrustes (Schönemann, 1966)."""
    weights = weights / weights.sum()
    centered, centroid = points - weights @ points, weights @ targets
    left, _, right = np.linalg.svd(centered.T * weights @ (targets - centroid))
    return np.asarray(centered @ (left @ right) + centroid)


def run_lbfgs(
    graph: DistanceGraph,
    start: FloatArray,
    tolerances: tuple[float, float] = CONFIG.lbfgs_tolerances,
    *,
    is_free: BoolArray | bool = True,
    axis_penalties: FloatArray | None = None,
) -> FloatArray:
    """Minimize half of the stress plus `axis_penalties` times the squared coordinates."""
    edges: FloatArray = np.ascontiguousarray(graph.edges, np.uint32)
    count, dim = start.shape
    penalties = np.zeros(dim) if axis_penalties is None else axis_penalties
    weights = np.tile(penalties, count)

    def compute_loss(flattened: FloatArray) -> tuple[float, FloatArray]:
        gradient = weights * flattened
        penalty_term = gradient.dot(flattened) / 2
        points, forces = flattened.reshape(count, dim), gradient.reshape(count, dim)
        return penalty_term + add_stress(edges, graph.lengths, points, forces), gradient

    preconditioner = np.reshape(is_free, (-1, 1)) / (graph.degrees[:, None] / dim + penalties)
    solution = minimize_lbfgs(
        compute_loss, start.ravel(), preconditioner.ravel(), CONFIG.max_lbfgs_iterations, tolerances
    )
    return solution.reshape(count, dim)


def run_gauss_newton(
    graph: DistanceGraph, points: FloatArray, is_free: BoolArray
) -> tuple[FloatArray, int]:
    """Refine the free points until the fit is exact or stalls. Also return the iteration count."""
    residuals = graph.compute_residuals(points)
    for iteration in range(CONFIG.max_gauss_newton_iterations):
        if (stress := residuals @ residuals) <= CONFIG.target_residual**2 * len(residuals):
            break
        report_progress("Refining by Gauss-Newton", iteration)
        step = RigidityMatrix(graph, points, is_free).solve_least_squares(
            residuals[None], tolerance=0.01, max_iterations=300, ridge=stress / len(residuals)
        )[0]
        for halving_count in range(8):  # Backtracking line search.
            candidate = points + step / 2**halving_count
            if np.sum((candidate_residuals := graph.compute_residuals(candidate)) ** 2) < stress:
                points, residuals = candidate, candidate_residuals
                break
        if residuals @ residuals > (1 - CONFIG.min_stress_decrease) * stress:
            return points, iteration + 1
    return points, iteration
