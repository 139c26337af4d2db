"""The whitened measurements of one density matrix, and statistics of their residuals."""

import math

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate_transpose
from thinrank.operators.structure import Structure
from thinrank.solvers.dense.density_shrinkage import SHRINKAGE_CONFIG
from thinrank.solvers.measurement_model import RANK_CONFIG, MeasurementModel, count_model_dof


def decompose_hermitian_part(matrix: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ascending eigenvalues and the eigenvectors of the Hermitian part of `matrix`."""
    return np.linalg.eigh((matrix + conjugate_transpose(matrix)) / 2)


def compose_psd_matrix(values: FloatArray, vectors: FloatArray) -> FloatArray:
    """Compose a matrix from the positive `values` and their eigenvectors."""
    kept = vectors[:, values > 0]
    return np.asarray((kept * values[values > 0]) @ conjugate_transpose(kept))


class DensityProblem:
    """One problem, in the data's units. `noise_std` is that of the most precise whitened value."""

    def __init__(
        self,
        model: MeasurementModel,
        structure: Structure,
        measurements: FloatArray,
        noise_std: float | None,
    ) -> None:
        self.model, self.structure, self.basis = model, structure, model.whitened.basis
        self.measurements = measurements[None].astype(np.result_type(measurements, np.float64))
        self.values = model.whitened.whiten_measurements(self.measurements)[0]
        self.noise_variance = noise_std and noise_std**2
        self.tolerance = RANK_CONFIG.residual_slack * math.sqrt(model.mse_tolerance)
        self.weights = np.broadcast_to(np.square(model.noise_weights), self.values.shape)
        self.sampling_rate = len(self.values) / math.prod(model.shape)
        # For an isometry, least squares is one projection.
        self.is_isometry = self.sampling_rate == 1 and model.whitened.noise_gains is None
        # The maximally mixed state gives zeros too, so they are no evidence of a low rank.
        self.nonzero_count = np.sum(np.abs(self.values) > 1e-6 * np.abs(self.values).max())

    def compute_residual(self, matrix: FloatArray) -> FloatArray:
        """Subtract the whitened measurements of `matrix` from `values`."""
        return np.asarray(self.values - self.basis.measure(matrix[None])[0])

    def is_residual_within(self, tolerance: float, matrix: FloatArray) -> bool:
        """Test whether the relative residual of `matrix` is at most `tolerance`."""
        norm = np.linalg.norm(self.values) + 1e-300
        return bool(np.linalg.norm(self.compute_residual(matrix)) / norm <= tolerance)

    def refit_leading_eigenvalue(self, shrunk: FloatArray, vectors: FloatArray) -> float:
        """Fit the leading eigenvalue by least squares, against a uniform shift of the others."""
        size, leading = len(shrunk), vectors[:, -1:]
        direction = (size * leading * conjugate_transpose(leading) - np.eye(size)) / (size - 1)
        image, fitted = self.basis.measure(
            np.stack([direction, compose_psd_matrix(shrunk, vectors)])
        )
        weighted = self.weights * image
        curvature = np.vdot(weighted, image).real + 1e-300
        return float(shrunk[-1] + np.vdot(weighted, self.values - fitted).real / curvature)

    def estimate_rejected_mse(self, eigenvalues: FloatArray, vectors: FloatArray) -> float:
        """Estimate an entry's MSE for a fit with too few residual degrees of freedom to show it."""
        return min(
            self._estimate_mse_from_norm(eigenvalues),
            self._estimate_mse_from_spike(eigenvalues, vectors),
        )

    def _estimate_mse_from_norm(self, eigenvalues: FloatArray) -> float:
        """Use that a matrix's squared norm exceeds its posterior mean's by the squared error."""
        size, rate = len(eigenvalues), self.sampling_rate
        traceless = self.compute_residual(np.eye(size, dtype=self.values.dtype) / size)
        measured = np.sum(np.abs(traceless) ** 2 - (self.noise_variance or 0) / self.weights)
        total = min(float(measured) / rate, 1 - 1 / size)
        fitted = float(eigenvalues @ eigenvalues) - 1 / size
        # Below the degrees of freedom of a pure state, positivity says little about the rest.
        fraction = SHRINKAGE_CONFIG.min_unresolved_fraction if len(traceless) >= 2 * size else 1
        error = max(total - fitted, fraction * (1 - rate) * max(total, fitted))
        if self.noise_variance is None:
            # Noise may explain the whole spread. A semicircle's interquartile range is 1.62 std.
            lower, upper = np.quantile(eigenvalues, [0.25, 0.75], method="hazen")
            error = max(error, min(size * ((upper - lower) / 1.62) ** 2, fitted))
        return error / size**2

    def _estimate_mse_from_spike(self, eigenvalues: FloatArray, vectors: FloatArray) -> float:
        """Use the residual of the leading eigenvector plus a multiple of the identity."""
        size, count, missing_rate = len(eigenvalues), len(self.values), 1 - self.sampling_rate
        model_dof = count_model_dof(1, self.model.shape)
        if count <= 1.5 * model_dof or size == 1:
            return math.inf
        flattened = np.append(np.full(size - 1, eigenvalues[:-1].mean()), eigenvalues[-1])
        residual = self.compute_residual(compose_psd_matrix(flattened, vectors))
        variance = float(np.vdot(residual, residual).real) / (count - model_dof)
        mse = variance * missing_rate * model_dof / (count - model_dof)
        if self.noise_variance is None:
            mse += variance
        else:
            noise_variance = float(np.mean(self.noise_variance / self.weights))
            mse += max(variance - noise_variance, 0) * missing_rate
        if missing_rate:  # An interpolating fit lacks the spike's unmeasured part.
            shortfall = self.refit_leading_eigenvalue(flattened, vectors) - flattened[-1]
            mse += (shortfall / size) ** 2 / missing_rate
        return float(mse)
