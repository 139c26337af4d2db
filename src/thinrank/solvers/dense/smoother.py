"""Statistics of the smoother matrix S, which maps measurements to their linearized ridge fit.

Traces are estimated from random probes (Hutchinson, 1989). The probes' residuals also show how
large a gradient noise alone would cause, which is the threshold for a new component.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray, Shape, compute_squared_norms, conjugate_transpose
from thinrank.core.checks import create_generator
from thinrank.solvers.dense.linearization import Linearization, is_solved_directly


@dataclasses.dataclass(frozen=True)
class SmootherConfig:
    """The Monte Carlo effort, and the threshold, chosen on calibration cases."""

    probe_counts: tuple[int, int] = (2, 12)
    """For each trace, with conjugate gradients and with a factorization."""
    threshold_factors: tuple[float, float] = (1.2, 0.7)
    """The squared threshold for a component, over the squared bulk edge of the noise: without a
    tail, and where it makes weak components likely."""
    full_tail_fraction: float = 0.4
    """The tail's fraction of the residual from which the second factor applies."""


CONFIG = SmootherConfig()


class Smoother(NamedTuple):
    """The statistics of S for each problem."""

    dof: FloatArray
    """(count, rank): each component's share of the trace of S."""
    gains: FloatArray
    """(count, rank): its share of the trace of S², over `dof`: its gain where it is measured."""
    residual_dof: FloatArray
    """(count, k): one minus each measurement's leverage, or zero if it is missing."""
    noise_residuals: FloatArray
    """(count, probes, k): the standardized residuals of pure noise."""


def compute_edge_factor(shape: Shape, tail_fraction: FloatArray) -> FloatArray:
    """Compute the squared threshold over half the noise energy in one row and one column."""
    factors = np.interp(tail_fraction, (0, CONFIG.full_tail_fraction), CONFIG.threshold_factors)[
        :, None
    ]
    return factors * 2 * sum(map(math.sqrt, shape)) ** 2 / sum(shape)


def _draw_signs(*shape: int) -> FloatArray:
    """Draw the same probes for every problem, so that none depends on its batch."""
    return create_generator(0, "trace probes").integers(2, size=shape) * 2.0 - 1


def solve_with_probes(system: Linearization, residual: FloatArray) -> tuple[FloatArray, Smoother]:
    """Return the Gauss-Newton step for `residual`, and the statistics from the same solve."""
    factors, weights = system.factors, np.sqrt(system.precision)[:, None]
    probe_count = CONFIG.probe_counts[is_solved_directly(system.model, factors.shape[2])]
    signs, prior_std = _draw_signs(probe_count, *factors.shape[1:]), system.ridge[:, None] ** -0.5
    noise = _draw_signs(probe_count, residual.shape[1]) * (weights > 0)
    measured_signs = system.measure(system.apply_jacobian(signs * prior_std))
    values = np.concatenate([residual[:, None] * weights, measured_signs * weights, noise], axis=1)
    targets = system.compute_gradients(values * weights)
    targets[:, 0] -= system.ridge * factors
    step, smoothed, fitted = np.split(system.solve(targets), [1, 1 + probe_count], axis=1)

    smoothed = smoothed / prior_std
    squares = (np.abs(smoothed) ** 2).sum(axis=2).mean(axis=1) + 1e-30
    dof = np.maximum((smoothed.real * signs).sum(axis=2).mean(axis=1), squares)
    residuals = noise - system.measure(system.apply_jacobian(fitted)) * weights
    residual_dof = (noise * residuals.real).mean(axis=1)
    # The probes' residuals have the covariance (I - S)², but those of data have I - S.
    ratio = residual_dof.sum(axis=1) * probe_count / compute_squared_norms(residuals)
    residuals *= np.sqrt(np.fmax(ratio, 1))[:, None, None]
    return step[:, 0], Smoother(dof, squares / dof, residual_dof, residuals)


def propose_components(
    system: Linearization,
    residual: FloatArray,
    smoother: Smoother,
    edge_factor: FloatArray,
    count: int,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the gradient's `count` leading components of norm one, their sizes and thresholds.

    A size is zero unless the gradient's singular value exceeds the threshold.
    """
    shape, precision = system.model.shape, system.precision
    left, right = (np.linalg.qr(part).Q for part in np.split(system.factors, shape[:1], axis=1))
    gradient = system.model.whitened.basis.spread(residual * precision)
    gradient = gradient - left @ (conjugate_transpose(left) @ gradient)
    gradient = gradient - gradient @ right @ conjugate_transpose(right)
    left, values, right = np.linalg.svd(gradient, full_matrices=False)
    left, values, right = left[:, :, :count], values[:, :count], right[:, :count]

    noise = system.spread(smoother.noise_residuals * np.sqrt(precision)[:, None])
    energies = (np.abs(conjugate_transpose(left)[:, None] @ noise) ** 2).sum(axis=3)
    energies += (np.abs(noise @ conjugate_transpose(right)[:, None]) ** 2).sum(axis=2)
    thresholds = np.sqrt(edge_factor / 2 * energies.mean(axis=1))
    # An unmeasured direction has no noise, but its ridge is at least that of the other components.
    thresholds = np.maximum(thresholds, system.ridge.max(axis=(1, 2), initial=1e-3)[:, None] / 2)

    components = left.mT[..., None] * right[:, :, None]
    curvatures = np.vecdot(np.abs(system.measure(components)) ** 2, precision[:, None])
    sizes = np.maximum(values - thresholds, 0) / (curvatures + 1e-300)
    return components, np.minimum(sizes, sum(shape) / thresholds), thresholds
