"""The diagnostics of a density matrix, whose solver supplies most of its error estimate."""

import dataclasses
import math
from typing import override

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, compute_rms
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.reasons import Reason
from thinrank.operators.structure import Mirrored
from thinrank.solvers.dense.density_shrinkage import SHRINKAGE_CONFIG
from thinrank.solvers.dense.diagnostics import DenseDiagnostics
from thinrank.solvers.measurement_model import MeasurementModel


def compute_noise_scale(model: MeasurementModel) -> float:
    """Compute the noise std of the most precise whitened measurement over that of a raw one."""
    if not isinstance(model.operator, Mirrored):
        return model.whitened.scale
    # The mirror image of a Hermitian observable repeats it and its noise, so nothing averages out.
    probe = np.cos(np.arange(model.operator.n_measurements // 2))
    even, odd = model.whitened.whiten_measurements(np.array([[*probe, *probe], [*probe, *-probe]]))
    is_repeated = np.linalg.norm(odd) < 1e-4 * np.linalg.norm(even)
    return model.whitened.scale * math.sqrt(2 if is_repeated else 1)


@dataclasses.dataclass
class DensityDiagnostics(DenseDiagnostics):
    """An exact fit is probed like any other. For a noisy one, the solver estimates the error."""

    needs_projection, rejection_reason = False, Reason.NOISE_NOT_ESTIMABLE
    rmse: FloatArray
    """The solver's estimate for an entry of each matrix."""

    def find_mixing_errors(self, index: int) -> FloatArray:
        """Return the unmeasured ways to mix one matrix's leading eigenvectors, as a stack.

        The solver's estimate assumes generic measurements. A subset of the Pauli strings can miss
        every one that tells two stabilizer states apart, and the fit is then their mixture. Each
        returned matrix has the norm of the error that is expected in its direction.
        """
        size, config = self.model.shape[0], SHRINKAGE_CONFIG
        rate, no_errors = self.model.whitened.rank / size**2, np.zeros((0, size, size))
        if rate == 1:
            return no_errors
        values, vectors = np.linalg.eigh(self.fit.matrices[index])
        noise_std = self.fit.noise_std[index] / math.sqrt(rate)
        threshold = max(config.max_bulk_radius * math.sqrt(size) * noise_std, values[-1] / 4)
        count = np.count_nonzero(values > threshold)
        # More eigenvectors would have unmeasured mixtures even under generic measurements.
        max_count = min(config.max_mixing_rank, max(math.isqrt(self.model.whitened.rank // 2), 2))
        if (
            not 2 <= count <= min(max_count, size // 2)
            or values[-count:].sum() < config.min_mixing_trace
        ):
            return no_errors
        leading, basis, values = vectors[:, -count:], self.model.whitened.basis, values[-count:]
        images = np.concatenate(
            [basis.measure(left[None, :, None] * leading.T[:, None].conj()) for left in leading.T]
        )
        gains, directions = np.linalg.eigh(images.conj() @ images.T)
        blocks = directions.T[gains < config.min_mixing_gain * rate].reshape(-1, count, count)
        # No mixture is farther from this one than a pure state is.
        max_variance = (values.sum() ** 2 - values @ values) / max(len(blocks), 1)
        std = math.sqrt(min(2 * values.mean() ** 2, max_variance))
        return np.asarray(leading @ (std * blocks) @ leading.conj().T)

    @override
    def compute_signal_scale(self) -> FloatArray:
        return compute_rms(self.fit.matrices)

    @override
    def estimate_noise_error(self, selected: BoolArray) -> FloatArray:
        errors = np.zeros(len(selected))
        for index in np.flatnonzero(selected):
            mixing_mse = np.sum(np.mean(np.abs(self.find_mixing_errors(int(index))) ** 2, (1, 2)))
            errors[index] = math.sqrt(self.rmse[index] ** 2 + mixing_mse)
        return errors

    def estimate_holdout_error(self, selected: BoolArray) -> FloatArray:
        """Bound the error by the matrix's own RMS, where the measurements do not determine it."""
        is_unique = self._null_space_fraction < DIAGNOSTICS_CONFIG.max_null_space_fraction
        has_estimate = (is_unique | ~self.fit.is_accepted) & ~self.undetermined.any(axis=(1, 2))
        errors = self.estimate_noise_error(selected & has_estimate)
        return np.where(has_estimate, errors, self.compute_signal_scale())[selected]

    @property
    def noise_std(self) -> FloatArray:
        """The given noise, unless the residual refutes it. NaN if it is unknown and inestimable."""
        estimated = self.fit.noise_std / compute_noise_scale(self.model)
        if (given := self.problem.noise) is None:
            return np.where(self.fit.is_accepted, estimated, np.nan)
        return np.where(estimated > DIAGNOSTICS_CONFIG.max_noise_ratio * given, estimated, given)

    @property
    @override
    def entry_errors(self) -> FloatArray:
        return self.error[:, None, None]
