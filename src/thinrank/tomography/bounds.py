"""Bounds on purity and fidelity that hold whatever the unmeasured Pauli strings are.

They replace the model of those strings where too few are measured to fit it, or where its
prediction is impossible. An overlap is bounded by a witness, which is a feasible point of the dual
semidefinite program, and a fidelity by the overlap and the superfidelity.
"""

__lazy_modules__ = ["scipy.optimize"]

import dataclasses
import functools
import math

import numpy as np
import scipy.optimize

from thinrank.core.arrays import FloatArray
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import report_progress
from thinrank.operators.pauli import compute_bit_masks
from thinrank.tomography.design import PauliDesign
from thinrank.tomography.noise import Noise
from thinrank.tomography.spiked_model import can_fit_rank

_NORMAL_QUANTILE = 1.9599  # Rounded down, so that 1.96 standard errors include a bound itself.


@dataclasses.dataclass(frozen=True)
class BoundsConfig:
    """All are heuristic."""

    max_noise_score: float = 3.0
    """An estimate may exceed its range by this many standard deviations of the noise alone."""
    min_effective_strings: float = 20.0
    """Of a target, for a sample of its strings to represent the others."""
    max_witness_exponent: float = 12.0
    """The limit on the inverse hyperbolic sine of a witness's scale."""
    witness_tolerance: float = 0.01


CONFIG = BoundsConfig()


def _cover_range(value: float, lower: float, upper: float) -> tuple[float, float]:
    """Clip `value` to the range. Return it and the error whose 95% interval covers the range."""
    lower, upper = sorted(min(max(bound, 0.0), 1.0) for bound in (lower, upper))
    value = min(max(value, lower), upper)
    return value, max(value - lower, upper - value) / _NORMAL_QUANTILE


@dataclasses.dataclass(frozen=True)
class StateBounds:
    """What the measured `values` alone imply about the state."""

    design: PauliDesign
    values: FloatArray
    noise: Noise

    @functools.cached_property
    def has_all_letters(self) -> bool:
        """Whether each qubit is measured in each of X, Y and Z."""
        x, z = compute_bit_masks(self.design.operator.labels)
        all_qubits = self.design.size - 1
        return all(np.bitwise_or.reduce(masks) == all_qubits for masks in (x & ~z, x & z, z & ~x))

    @property
    def has_few_strings(self) -> bool:
        """Whether strings are unmeasured, and the others are too few to fit a pure state."""
        can_fit = can_fit_rank(1, self.design.size, len(self.values))
        return bool(self.design.unmeasured_count) and not can_fit

    def has_representative_sample(self, target: FloatArray) -> bool:
        """Return whether the measured strings of `target` can be a random sample of its strings."""
        squares = self.design.measure(target) ** 2
        threshold = CONFIG.min_effective_strings * (squares @ squares) + 1e-20
        return self.has_all_letters and bool(squares.sum() ** 2 > threshold)

    @functools.cached_property
    def measured_purity(self) -> float:
        """An unbiased estimate of the part of the purity on the measured strings."""
        return (1 + float(np.sum(self.values**2 - self.noise.variances))) / self.design.size

    def _compute_margin(self, coefficients: FloatArray) -> float:
        """Compute the 95% margin of `coefficients` times the values."""
        return _NORMAL_QUANTILE * math.sqrt(self.noise.compute_variance(coefficients[None])[0])

    @functools.cached_property
    def _min_purity(self) -> float:
        margin = self._compute_margin(2 * self.values / self.design.size)
        return max(min(self.measured_purity, 1.0) - margin, 1 / self.design.size)

    def bound_purity(self, value: float) -> tuple[float, float]:
        """Return `value` within the possible purities, and an error that covers them all."""
        return _cover_range(max(value, self.measured_purity), self._min_purity, 1.0)

    def _compute_min_overlap(self, observable: FloatArray) -> float:
        """Bound Tr(`observable` ρ) from below, with multiples of its measured part as witnesses."""
        design, size = self.design, self.design.size
        coefficients = design.measure(observable) / size
        measured = design.invert(size * coefficients[None])[0]
        overlap, margin = float(coefficients @ self.values), self._compute_margin(coefficients)
        losses: list[float] = []

        def compute_loss(exponent: float) -> float:
            raise_if_cancelled()
            report_progress("Bounds of the fidelity", len(losses))
            scale = math.sinh(exponent)
            eigenvalue = np.linalg.eigvalsh(observable - scale * measured)[0]
            losses.append(float(abs(scale) * margin - scale * overlap - eigenvalue))
            return losses[-1]

        limit, tolerance = CONFIG.max_witness_exponent, CONFIG.witness_tolerance
        scipy.optimize.minimize_scalar(
            compute_loss, bounds=(-limit, limit), options={"xatol": tolerance}
        )
        # The Cauchy-Schwarz inequality bounds the overlap of the unmeasured parts.
        norm = float(np.linalg.norm(design.remove_measured(observable)))
        center = float(observable.trace().real) / size + overlap
        return max(-min(losses), center - margin - norm * math.sqrt(1 - self._min_purity))

    def bound_fidelity(self, value: float, target: FloatArray) -> tuple[float, float]:
        """Return `value` within the possible fidelities, and an error that covers them all."""
        mixedness = max(1 - float(np.vdot(target, target).real), 0) * (1 - self._min_purity)
        upper = math.sqrt(mixedness) - self._compute_min_overlap(-target)
        return _cover_range(value, self._compute_min_overlap(target), upper)
