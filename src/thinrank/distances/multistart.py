"""Multistart minimization of the stress, with a search of reflections around the best fits."""

from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.progress import report_progress
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph
from thinrank.distances.initialization import compute_landmark_mds, trilaterate_points
from thinrank.distances.problem import Fit, StressProblem
from thinrank.distances.reflections import ReflectionSearch, search_reflections
from thinrank.distances.stress import (
    align_points,
    rotate_to_principal_axes,
    run_gauss_newton,
    run_lbfgs,
)


class MultistartResult(NamedTuple):
    """The fit of lowest stress, and the evidence that it is the only one."""

    best: Fit
    search: ReflectionSearch | None
    """None if `best` needed no repair since it is exact, or is too poor to repair."""
    alternatives: list[Fit]
    """The local minima from all starts and searches that fit about as well as `best`."""
    is_reproduced: bool
    """Whether `best` is exact, or two starts reached it and its residuals are light-tailed."""
    iterations: int


def _relax_landmark_mds(graph: DistanceGraph, dim: int, rng: np.random.Generator) -> FloatArray:
    """Embed with extra dimensions, in which folds can open, and penalize those increasingly."""
    points = compute_landmark_mds(graph, dim + CONFIG.extra_dimension_count, rng)
    points += 0.1 * rng.standard_normal(points.shape)
    is_extra = np.arange(points.shape[1]) >= dim
    for step, penalty in enumerate(penalties := CONFIG.extra_dimension_penalties):
        report_progress("Relaxing in extra dimensions", step, len(penalties))
        points = rotate_to_principal_axes(points)
        weight = penalty * len(graph.edges) / (np.sum(points**2) + 1e-300)
        points = run_lbfgs(graph, points, axis_penalties=weight * is_extra)
    return rotate_to_principal_axes(points)[:, :dim]


def _align_to_anchors(problem: StressProblem, points: FloatArray) -> FloatArray:
    """Apply the isometry that best fits the anchors, then set their coordinates exactly."""
    if not len(problem.anchor_indices):
        return rotate_to_principal_axes(points)
    targets = np.zeros_like(points)
    targets[problem.anchor_indices] = problem.anchor_points
    aligned = align_points(points, targets, 1.0 * ~problem.is_free)
    return np.where(problem.is_free[:, None], aligned, targets)


def _has_light_tails(problem: StressProblem, fit: Fit) -> bool:
    residuals = np.abs(problem.graph.compute_residuals(fit.points)[problem.is_fitted])
    limit = CONFIG.max_rms_to_median_ratio * np.median(residuals)
    return bool(fit.stress < limit**2 * len(residuals))


def minimize_stress(problem: StressProblem, rng: np.random.Generator) -> MultistartResult:
    """Alternate two initializers until a fit is exact or reproduced, or none can be reliable."""
    graph, total_iterations = problem.graph, 0
    fits: list[tuple[Fit, ReflectionSearch | None]] = []  # By increasing stress.
    initializers = (_relax_landmark_mds, trilaterate_points) * CONFIG.max_starts_per_initializer

    def is_unverifiable(fit: Fit) -> bool:
        noise_std = problem.estimate_noise_std(fit)
        return problem.residual_dof <= 0 or noise_std > CONFIG.max_relative_residual

    def is_best_repeated() -> bool:
        return len(fits) > 1 and fits[1][0].stress < CONFIG.agreement_ratio * fits[0][0].stress

    def repair_fit(index: int) -> None:
        fit, search = fits[index]
        if not (search or problem.is_exact(fit) or is_unverifiable(fit)):
            search = search_reflections(problem, fit)
            fits[index] = search.best, search
            fits.sort(key=lambda entry: entry[0].stress)

    for start_count, initialize in enumerate(initializers, 1):
        report_progress("Minimizing the stress", start_count - 1, len(initializers))
        points = run_lbfgs(graph, initialize(graph, problem.dim, rng))
        fit = problem.evaluate_fit(_align_to_anchors(problem, points))
        if not fits or fit.stress < CONFIG.max_refined_stress_ratio * fits[0][0].stress:
            points, iterations = run_gauss_newton(graph, fit.points, problem.is_free)
            fit, total_iterations = problem.evaluate_fit(points), total_iterations + iterations
        fits = sorted([*fits, (fit, None)], key=lambda entry: entry[0].stress)
        is_repeated = is_best_repeated()
        if start_count > 1:
            repair_fit(0)
            is_close = fits[1][0].stress < CONFIG.max_repaired_stress_ratio * fits[0][0].stress
            if not is_repeated and is_close:
                repair_fit(1)
                is_repeated = is_best_repeated()
        best, search = fits[0]
        is_reproduced = problem.is_exact(best) or (is_repeated and _has_light_tails(problem, best))
        if is_reproduced or (
            is_unverifiable(best) and (is_repeated or start_count >= CONFIG.max_unverifiable_starts)
        ):
            break
    minima = [fit for fit, _ in fits[1:]]
    minima += [fit for _, other in fits if other for fit in other.alternatives]
    limit = best.stress + problem.compute_stress_tolerance(best)
    alternatives = [fit for fit in minima if fit.stress < limit]
    return MultistartResult(best, search, alternatives, is_reproduced, total_iterations)
