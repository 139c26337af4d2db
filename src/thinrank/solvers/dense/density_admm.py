"""Least squares over density matrices by over-relaxed ADMM (Boyd et al., 2011), at any rank.

Least squares overfits noise, so `density_shrinkage` then corrects the eigenvalues of the fit.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate_transpose
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import report_progress
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.linalg.batch_loop import solve_in_chunks
from thinrank.operators.structure import Structure
from thinrank.solvers.base import Problem
from thinrank.solvers.dense.density_diagnostics import DensityDiagnostics, compute_noise_scale
from thinrank.solvers.dense.density_problem import (
    DensityProblem,
    compose_psd_matrix,
    decompose_hermitian_part,
)
from thinrank.solvers.dense.density_shrinkage import (
    SHRINKAGE_CONFIG,
    apply_stein_correction,
    compute_debiased_variance,
    estimate_shrinkage_mse,
    move_leading_eigenvalue,
    solve_debiasing,
)
from thinrank.solvers.dense.gauss_newton import grow_rank
from thinrank.solvers.dense.solution import DenseSolution, create_solution
from thinrank.solvers.measurement_model import (
    BatchFit,
    MeasurementModel,
    count_model_dof,
)


@dataclasses.dataclass(frozen=True)
class DensityAdmmConfig:
    """The stopping rule of ADMM, and when Gauss-Newton seeks an exact fit. All are heuristic."""

    relaxation_factor: float = 1.6
    tolerance: float = 2e-3
    """The norm of a step over that of the residual."""
    max_iterations: int = 400
    max_work: float = 4e10
    """Iterations times the cube of the dimension."""
    min_gauss_newton_dimension: int = 64
    """From this dimension Gauss-Newton runs before ADMM, up to `max_gauss_newton_rank`."""
    max_gauss_newton_rank: int = 8
    max_near_exact_residual: float = 0.01
    """Below this relative residual it runs after ADMM, if the leading eigenvalues that the
    measurements can determine sum to more than `min_low_rank_trace`."""
    min_low_rank_trace: float = 0.8


CONFIG = DensityAdmmConfig()


class _DensityFit(NamedTuple):
    """A `BatchFit`, whose `noise_std` is estimated from the residual, and each entry's RMSE."""

    fit: BatchFit
    rmse: FloatArray


class _DensitySolver(DensityProblem):
    """`_project` sets the current estimate, `matrix`."""

    iterations = 0

    def _project(self, point: FloatArray) -> None:
        """Set `matrix` to the density matrix nearest to `point`."""
        self.raw_eigenvalues, self.eigenvectors = decompose_hermitian_part(point)
        self.eigenvalues = self.structure.project_eigenvalues(self.raw_eigenvalues)
        self.matrix = compose_psd_matrix(self.eigenvalues, self.eigenvectors)

    def _run_admm(self, point: FloatArray) -> int:
        """Run ADMM from `point`, in Douglas-Rachford form. Return the iteration count."""
        self._project(point)
        if self.is_isometry:
            return 1
        penalty = np.median(self.weights) * (
            self.sampling_rate / 2 if self.sampling_rate < 1 else 1
        )
        gains = self.weights / (self.weights + penalty)  # Orthonormal rows give a diagonal step.
        floor = self.model.mse_tolerance * np.vdot(self.values, self.values).real
        max_iterations = min(CONFIG.max_iterations, math.ceil(CONFIG.max_work / len(point) ** 3))
        limit = math.inf
        for iteration in range(1, max_iterations + 1):
            raise_if_cancelled()
            report_progress("ADMM", iteration - 1)
            reflected = 2 * self.matrix - point
            correction = self.basis.spread((gains * self.compute_residual(reflected))[None])[0]
            step = reflected + correction - self.matrix
            self._project(point := point + CONFIG.relaxation_factor * step)
            # The residual changes slowly, so it is recomputed only near convergence.
            if (squared_step := np.vdot(step, step).real) <= 4 * limit:
                residual_norm = np.linalg.norm(self.compute_residual(self.matrix))
                limit = float(CONFIG.tolerance * residual_norm) ** 2 + floor
                if squared_step <= limit:
                    return iteration
        return max_iterations

    def _create_fit(
        self,
        matrix: FloatArray,
        rank: int,
        *,
        noise_variance: float = 0.0,
        rmse: float = 0.0,
        is_exact: bool = True,
        is_accepted: bool = True,
        solver: str = "density_admm",
    ) -> _DensityFit:
        """Create the record of a batch of one problem."""
        fit = BatchFit(
            matrices=self.structure.symmetrize(matrix[None]),
            rank=np.array([rank]),
            iterations=np.array([self.iterations]),
            is_exact=np.array([is_exact]),
            noise_variance=np.array([noise_variance]),
            noise_std=np.array([math.sqrt(noise_variance)]),
            is_accepted=np.array([is_accepted]),
            solver=np.array([solver], object),
        )
        return _DensityFit(fit, np.array([rmse]))

    def _shrink_eigenvalues(self) -> _DensityFit:
        """Denoise the least-squares fit, and estimate the noise and the error."""
        residual, rate = self.compute_residual(self.matrix), self.sampling_rate
        values, vectors, is_kept = self.raw_eigenvalues, self.eigenvectors, self.eigenvalues > 0
        if self.is_isometry:
            threshold = values[-1] - self.eigenvalues[-1]
            debiasing = solve_debiasing(
                self.eigenvalues, threshold - values[~is_kept], self.weights
            )
        else:
            gradient = self.basis.spread((self.weights * residual)[None])[0]
            rotated = conjugate_transpose(vectors) @ gradient @ vectors
            threshold = rotated.diagonal().real[is_kept].mean()
            dual = threshold - np.linalg.eigvalsh(rotated[np.ix_(~is_kept, ~is_kept)])
            debiasing = solve_debiasing(self.eigenvalues, dual, self.weights)
            values, vectors = decompose_hermitian_part(self.matrix + debiasing.step_size * gradient)

        count, squared_residuals = len(residual), np.abs(residual) ** 2
        residual_dof = count * (1 - debiasing.dof_fraction / rate)
        squared_norm = float(self.weights @ squared_residuals)
        if self.noise_variance:
            limit = DIAGNOSTICS_CONFIG.max_noise_ratio**2 * self.noise_variance * (residual_dof + 3)
            is_estimable = squared_norm < limit
        else:
            is_estimable = residual_dof >= max(3, count / 10)
        noise_variances = (self.noise_variance or squared_norm / residual_dof) / self.weights
        variance = compute_debiased_variance(debiasing, squared_residuals, noise_variances, rate)

        corrected = apply_stein_correction(
            values, variance, is_variance_known=bool(self.noise_variance)
        )
        shrunk = self.structure.project_eigenvalues(corrected)
        mse = estimate_shrinkage_mse(values, shrunk, variance)
        leading_value = values[-1] + (1 - values.sum()) / len(values)
        if not self.is_isometry and len(values) > 1:
            # The first is too low for a stabilizer state, and the second for a generic one.
            leading_value = max(leading_value, self.refit_leading_eigenvalue(shrunk, vectors))
        shrunk = move_leading_eigenvalue(shrunk, leading_value, mse)
        is_saturated = rate < 1 and debiasing.dof_fraction >= SHRINKAGE_CONFIG.max_dof_ratio * rate
        if not (is_accepted := is_estimable and not is_saturated):
            misfit = 0.0 if is_estimable else float(squared_residuals.mean())
            mse = max(mse, misfit, self.estimate_rejected_mse(shrunk, vectors))
        return self._create_fit(
            compose_psd_matrix(shrunk, vectors),
            int(np.count_nonzero(shrunk > 1e-12)),
            noise_variance=squared_norm / residual_dof,
            rmse=math.sqrt(mse),
            is_exact=False,
            is_accepted=is_accepted,
        )

    def _fit_low_rank(self) -> _DensityFit:
        """Run Gauss-Newton. Only an exact fit is accepted."""
        batch = self.model.whiten_batch(self.measurements)
        fit = grow_rank(self.model, batch, None, np.array([CONFIG.max_gauss_newton_rank]))
        matrix = self.structure.project_matrices(fit.matrices * batch.scale[0])[0]
        rank, self.iterations = int(fit.rank[0]), self.iterations + int(fit.iterations[0])
        has_residual_dof = self.nonzero_count > count_model_dof(rank, self.model.shape)
        is_exact = bool(has_residual_dof) and self.is_residual_within(self.tolerance, matrix)
        return self._create_fit(
            matrix, rank, is_exact=is_exact, is_accepted=is_exact, solver="gauss_newton"
        )

    def solve(self) -> _DensityFit:
        """Return an exact fit of low rank if there is one, and otherwise the denoised fit."""
        shape, start = self.model.shape, self.basis.spread(self.values[None])[0]
        try_low_rank = self.sampling_rate < 1 and self.nonzero_count > count_model_dof(1, shape)
        if try_low_rank and shape[0] >= CONFIG.min_gauss_newton_dimension:
            if (low_rank := self._fit_low_rank()).fit.is_exact[0]:
                return low_rank
            start, try_low_rank = low_rank.fit.matrices[0], False

        self.iterations += self._run_admm(start)
        if self.noise_variance or not self.is_residual_within(
            CONFIG.max_near_exact_residual, self.matrix
        ):
            return self._shrink_eigenvalues()
        rank = int(np.sum(self.eigenvalues > 1e-6 * self.eigenvalues.max()))
        count, model_dof = len(self.values), count_model_dof(rank, shape)
        is_exact = self.is_residual_within(self.tolerance, self.matrix)
        is_well_determined = is_exact and 2 * model_dof < count
        max_rank = np.sum(count_model_dof(np.arange(1, shape[0]), shape) < self.nonzero_count)
        is_near_low_rank = self.eigenvalues[::-1][:max_rank].sum() > CONFIG.min_low_rank_trace
        try_low_rank = try_low_rank and is_near_low_rank and not is_well_determined
        if try_low_rank and (low_rank := self._fit_low_rank()).fit.is_exact[0]:
            return low_rank
        if not is_exact:
            return self._shrink_eigenvalues()
        # Without residual degrees of freedom, any noise would be fitted exactly too.
        is_verified = count > model_dof or (count == model_dof and self.noise_variance == 0)
        mse = (
            0.0 if is_verified else self.estimate_rejected_mse(self.eigenvalues, self.eigenvectors)
        )
        return self._create_fit(self.matrix, rank, rmse=math.sqrt(mse), is_accepted=is_verified)


def _fit_densities(
    model: MeasurementModel, measurements: FloatArray, structure: Structure, noise_std: float | None
) -> _DensityFit:
    """Fit `measurements` of shape (count, m), whose noise is `noise_std` if that is known."""
    whitened_std = noise_std and noise_std * compute_noise_scale(model)

    def fit_chunk(chunk: FloatArray) -> _DensityFit:
        fits, errors = zip(
            *(_DensitySolver(model, structure, row, whitened_std).solve() for row in chunk),
            strict=True,
        )
        fit = BatchFit(*map(np.concatenate, zip(*fits, strict=True)))
        fit = fit._replace(matrices=fit.matrices.astype(chunk.dtype))
        return _DensityFit(fit, np.concatenate(errors))

    return solve_in_chunks(fit_chunk, measurements, model.shape)


def solve_density(problem: Problem) -> DenseSolution:
    """Estimate density matrices by ADMM, and correct their eigenvalues for the noise."""
    model, measurements, structure = problem.dense_form
    assert structure is not None
    fit, rmse = _fit_densities(model, measurements, structure, problem.noise)
    return create_solution(problem, fit, DensityDiagnostics, rmse=rmse)
