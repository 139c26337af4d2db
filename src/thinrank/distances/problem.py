"""The stress minimization problem, in units of the RMS measured distance."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph


class Fit(NamedTuple):
    """A local minimum, with its sum of squared residuals."""

    stress: float
    points: FloatArray


@dataclasses.dataclass(frozen=True)
class StressProblem:
    """A graph to embed in `dim` dimensions. It includes noise-free edges between the anchors."""

    graph: DistanceGraph
    dim: int
    anchor_indices: IndexArray
    anchor_points: FloatArray

    @functools.cached_property
    def is_free(self) -> BoolArray:
        """For each point, whether it is not an anchor."""
        return np.asarray(np.bincount(self.anchor_indices, minlength=len(self.graph.names)) == 0)

    @functools.cached_property
    def is_fitted(self) -> BoolArray:
        """For each edge, whether it has a free endpoint. The others have no residual."""
        return np.asarray(
            self.is_free[self.graph.edges[:, 0]] | self.is_free[self.graph.edges[:, 1]]
        )

    @functools.cached_property
    def residual_dof(self) -> int:
        """The fitted edges minus the free coordinates, up to isometries that fix the anchors."""
        free_axis_count = max(self.dim + 1 - len(self.anchor_indices), 0)
        model_dof = self.is_free.sum() * self.dim - math.comb(free_axis_count, 2)
        return int(self.is_fitted.sum() - model_dof)

    def evaluate_fit(self, points: FloatArray) -> Fit:
        """Compute the stress at `points`."""
        residuals = self.graph.compute_residuals(points)[self.is_fitted]
        return Fit(float(residuals @ residuals), points)

    def is_exact(self, fit: Fit) -> bool:
        """Return whether the RMS residual is at the level of rounding."""
        return fit.stress <= CONFIG.min_noise_std**2 * len(self.graph.edges)

    def estimate_noise_std(self, fit: Fit) -> float:
        """Estimate the noise from the stress per residual degree of freedom."""
        return math.sqrt(fit.stress / max(self.residual_dof, 1))

    def compute_stress_tolerance(self, fit: Fit) -> float:
        """Compute the increase in stress that a likelihood-ratio test does not reject.

        With the noise variance profiled out, the statistic is `dof * log(stress ratio)`.
        """
        dof = max(self.residual_dof, CONFIG.min_test_dof)
        noise_std = max(self.estimate_noise_std(fit), CONFIG.min_noise_std)
        return noise_std**2 * dof * math.expm1(CONFIG.max_deviance / dof)

    def compute_squared_resolution(self, fit: Fit) -> float:
        """Compute the squared shift of a point that rounding explains; zero if `fit` is not exact.

        An offset h from the hyperplane of a point's neighbors changes a length L by only h² / 2L,
        so coplanar points are resolved to the square root of the residual.
        """
        if not self.is_exact(fit):
            return 0.0
        residuals = self.graph.compute_residuals(fit.points)[self.is_fitted]
        variances = np.linalg.eigvalsh(np.atleast_2d(np.cov(fit.points.T)))
        # A coplanar layout also bends, by an offset that is quadratic in its width.
        is_coplanar = variances[0] < CONFIG.max_coplanar_thickness**2
        amplification = max(variances.sum(), 1) ** 2 if is_coplanar else 1
        residual = np.abs(residuals).max(initial=CONFIG.target_residual)
        return float(CONFIG.resolution_ratio * amplification * residual)

    def compute_anchor_rank(self, noise_std: float) -> int:
        """Count the axes along which the anchors' extent exceeds the noise."""
        if not len(self.anchor_indices):
            return 0
        centered = self.anchor_points - self.anchor_points.mean(axis=0)
        return int(np.linalg.matrix_rank(centered, 1e-6 + 3 * noise_std))
