"""The record of a fit to one matrix's observed entries."""

import math
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.measurement_model import count_model_dof


class FactoredFit(NamedTuple):
    """The matrix `left @ right.T`. Errors are in the units of the fitted entries."""

    left: FloatArray
    right: FloatArray
    iterations: int = 0
    is_exact: bool = False
    holdout_rmse: FloatArray | None = None
    """Each column's leave-one-out error, if the solver computes it."""
    holdout_residuals: FloatArray | None = None
    noise_variance: float | None = None
    """Likewise each entry's leave-one-out residual, and the variance that no component explains."""
    is_approximate: bool = False
    """Whether those rest on diagonal covariances, which need incoherent factors."""
    posterior_rmse: float | None = None
    """The expected error of a missing entry, if the solver has a posterior."""
    termination_reason: str | None = None
    """Why the solver stopped before converging, if it did."""
    is_well_determined: bool = False
    """Whether each row and column is known to have entries that fix its factor, given the other."""
    solver: str = "none"
    """The name of the algorithm behind the factors."""
    mse: float = math.inf
    """The mean squared residual, after variable projection."""
    cg_iterations: int = 0
    """The iterations of conjugate gradients that variable projection took."""

    @property
    def rank(self) -> int:
        """The number of components."""
        return int(self.left.shape[1])

    def transpose_if(self, should_transpose: bool) -> "FactoredFit":
        """Exchange the factors if `should_transpose`."""
        return self._replace(left=self.right, right=self.left) if should_transpose else self

    def compute_mse(self, entries: SparseObservations) -> float:
        """Compute the mean squared residual on `entries`."""
        return compute_mean_square(entries.compute_residuals(self.left, self.right))

    def compute_holdout_mse(self) -> float:
        """Compute the leave-one-out MSE, which is infinite if the solver gives none."""
        return (
            math.inf
            if self.holdout_residuals is None
            else compute_mean_square(self.holdout_residuals)
        )

    def estimate_noise_variance(self, entries: SparseObservations) -> float:
        """Return the solver's estimate, or else the residual per residual degree of freedom."""
        residual_dof = max(len(entries) - count_model_dof(self.rank, entries.shape), 1)
        return (
            self.noise_variance or self.compute_mse(entries) * len(entries) / residual_dof + 1e-100
        )


def create_zero_fit(entries: SparseObservations, solver: str = "none") -> FactoredFit:
    """Create the fit of rank 0."""
    left, right = (np.zeros((length, 0), entries.values.dtype) for length in entries.shape)
    return FactoredFit(left, right, is_exact=not entries.values.any(), solver=solver)


def compute_mean_square(values: FloatArray) -> float:
    """Compute the mean squared magnitude."""
    return float(np.vdot(values, values).real) / max(values.size, 1)
