"""Whether the anchors agree with the measured distances, and how well they orient the points.

Agreement is an F-test of the distances between anchors. Orientation is the covariance of a
linearized rigid motion, as in the dilution of precision of a position fix.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.special

from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph, compute_distances
from thinrank.distances.noise import NoiseModel
from thinrank.distances.problem import Fit, StressProblem

_MAD_TO_STD, _MAD_EFFICIENCY = 1.4826, 0.37  # Of the median absolute deviation, if Gaussian.
_MAX_DOF, _RANK_TOLERANCE = 1e9, 1e-12


class AnchorResiduals(NamedTuple):
    """The measured distances between anchors, against their coordinates, in the problem's units."""

    rms: float = 0.0
    limit: float = math.inf
    """The largest `rms` that noise explains."""
    worst_pair: tuple[int, int] = (0, 0)
    measured_length: float = 0.0
    implied_length: float = 0.0
    """The two lengths of `worst_pair`, which has the largest residual."""

    @property
    def is_inconsistent(self) -> bool:
        """Whether the distances contradict the coordinates."""
        return self.rms > self.limit


def compute_anchor_residuals(
    problem: StressProblem, fit: Fit, measured_graph: DistanceGraph
) -> AnchorResiduals:
    """Test the edges of `measured_graph` between anchors, which the stress omits.

    A wrong unit inflates the noise estimate of `fit`, and there is none if all points are anchors.
    So the limit is the lowest from that estimate, from the scatter about a common scale factor,
    and from the largest noise of a reliable result.
    """
    is_between_anchors = ~problem.is_free[measured_graph.edges].any(axis=1)
    if not (count := int(is_between_anchors.sum())):
        return AnchorResiduals()
    edges = measured_graph.edges[is_between_anchors]
    measured = measured_graph.lengths[is_between_anchors]
    implied = compute_distances(*fit.points[edges.T])
    residuals, rms_length = measured - implied, np.sqrt(np.mean(measured_graph.lengths**2))

    def compute_critical_ratio(dof: float) -> float:
        return math.sqrt(scipy.special.fdtri(count, dof, 1 - CONFIG.anchor_test_level))

    def compute_limit(noise_std: float, dof: float) -> float:
        return noise_std * max(compute_critical_ratio(dof), CONFIG.max_anchor_noise_ratio)

    limits = [CONFIG.max_relative_residual * rms_length * compute_critical_ratio(_MAX_DOF)]
    if problem.residual_dof > 0:
        limits.append(compute_limit(problem.estimate_noise_std(fit), problem.residual_dof))
    if count > 1:
        factor = np.median(measured / implied.clip(CONFIG.min_noise_std))
        scatter = _MAD_TO_STD * np.median(np.abs(measured - factor * implied))
        limit = compute_limit(float(scatter), _MAD_EFFICIENCY * (count - 1))
        limits.append(max(limit, CONFIG.min_anchor_residual * rms_length))
    worst = np.abs(residuals).argmax()
    return AnchorResiduals(
        math.sqrt(np.mean(residuals**2)),
        max(min(limits), CONFIG.max_anchor_noise_ratio * CONFIG.min_noise_std),
        (edges[worst, 0], edges[worst, 1]),
        measured[worst],
        implied[worst],
    )


def estimate_rigid_motion_error(problem: StressProblem, fit: Fit, noise: NoiseModel) -> float:
    """Estimate the largest RMS displacement of a free point when all move as one rigid body.

    Only the edges to anchors constrain that motion, and no distance between free points shows it.
    """
    edges, dim = problem.graph.edges, problem.dim
    edges = edges[problem.is_free[edges].sum(axis=1) == 1]
    if not len(edges):
        return 0.0
    anchors, targets = np.where(problem.is_free[edges[:, :1]], edges[:, ::-1], edges).T
    points = fit.points - problem.anchor_points.mean(axis=0)
    lengths = compute_distances(points[targets], points[anchors])
    directions = (points[targets] - points[anchors]) / (lengths[:, None] + 1e-300)
    # A motion maps (x, 1) to a displacement. Its parameters are the entries above the diagonal of
    # a skew-symmetric matrix, whose last column is the translation and whose last row is unused.
    rows, cols = np.triu_indices(dim + 1, 1)
    homogeneous = np.column_stack([points, np.ones(len(points))])
    padded, positions = np.pad(directions, ((0, 0), (0, 1))), homogeneous[targets]
    jacobian = padded[:, rows] * positions[:, cols] - padded[:, cols] * positions[:, rows]
    inverse = np.linalg.pinv(jacobian.T @ jacobian, _RANK_TOLERANCE, hermitian=True)
    variances = noise.compute_variances(anchors, targets, lengths)
    values, vectors = np.linalg.eigh(inverse @ (jacobian.T * variances) @ jacobian @ inverse)
    motions = np.zeros((len(values), dim + 1, dim + 1))
    motions[:, rows, cols] = (vectors * np.sqrt(values.clip(0))).T
    stacked = (motions - motions.mT)[:, :dim].reshape(-1, dim + 1)
    free_points = homogeneous[problem.is_free]
    return math.sqrt(np.vecdot(free_points @ (stacked.T @ stacked), free_points).max())
