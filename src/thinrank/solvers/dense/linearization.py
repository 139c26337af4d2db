"""The ridge-regularized normal equations of a batch of factorizations, for many right-hand sides.

Arrays have a problem axis and then a right-hand-side axis.
"""

import dataclasses
import math

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate, conjugate_transpose
from thinrank.solvers.dense.jacobian import (
    apply_jacobian,
    apply_jacobian_adjoint,
    solve_normal_equations,
)
from thinrank.solvers.measurement_model import MeasurementModel


@dataclasses.dataclass(frozen=True)
class LinearizationConfig:
    """When to factorize the normal equations, and when to iterate. The limits are from timings."""

    max_direct_sizes: tuple[int, int] = (2**20, 400)
    """The operator's weights and the parameters, up to which factorizing is faster."""
    max_ill_conditioned_sizes: tuple[int, int] = (2**25, 2000)
    """The same, where the noise gains exceed `max_iterative_gain`."""
    max_iterative_gain: float = 1e3
    max_jacobian_entries: int = 2**20
    """Of the Jacobians that are in memory at once, unless a single one is larger."""
    min_relative_ridge: float = 1e-13
    """Of the largest diagonal entry. It keeps the factors' redundant directions invertible."""
    cg_tolerances: tuple[float, float] = (1e-4, 0.03)
    cg_noise_fraction: float = 0.2
    """Within those limits, the tolerance over the relative noise. It must resolve the prior."""
    max_cg_iterations: int = 100


CONFIG = LinearizationConfig()


def is_solved_directly(model: MeasurementModel, rank: int) -> bool:
    """Test whether the normal equations at `rank` are factorized, rather than iterated on."""
    gains = model.whitened.noise_gains
    is_ill_conditioned = gains is not None and gains[-1] > CONFIG.max_iterative_gain
    max_weights, max_parameters = (
        CONFIG.max_ill_conditioned_sizes if is_ill_conditioned else CONFIG.max_direct_sizes
    )
    weight_count = model.whitened.rank * math.prod(model.shape)
    return weight_count <= max_weights and rank * sum(model.shape) <= max_parameters


@dataclasses.dataclass(frozen=True)
class Linearization:
    """The matrix Jᴴ diag(precision) J + diag(ridge), with J the Jacobian at `factors`."""

    model: MeasurementModel
    factors: FloatArray
    """(count, rows + cols, rank)."""
    precision: FloatArray
    """(count, k), with zero where a measurement is missing."""
    ridge: FloatArray
    """Shaped like `factors`."""

    def measure(self, matrices: FloatArray) -> FloatArray:
        """Apply the whitened operator."""
        values = self.model.whitened.basis.measure(matrices.reshape(-1, *self.model.shape))
        return np.asarray(values.reshape(*matrices.shape[:2], -1))

    def spread(self, values: FloatArray) -> FloatArray:
        """Apply the adjoint of `measure`."""
        matrices = self.model.whitened.basis.spread(values.reshape(-1, values.shape[2]))
        return np.asarray(matrices.reshape(*values.shape[:2], *self.model.shape))

    def apply_jacobian(self, steps: FloatArray) -> FloatArray:
        """Compute the first-order change of the matrices."""
        factors = np.broadcast_to(self.factors[:, None], steps.shape)
        return apply_jacobian(factors, steps, self.model.shape[0])

    def compute_gradients(self, values: FloatArray) -> FloatArray:
        """Compute Jᴴ `values`."""
        return apply_jacobian_adjoint(self.factors[:, None], self.spread(values))

    def solve(self, targets: FloatArray) -> FloatArray:
        """Solve for `targets` of shape (count, right-hand sides, rows + cols, rank)."""
        count, target_count, size, rank = targets.shape
        if not rank:
            return targets
        if is_solved_directly(self.model, rank):
            length = max(CONFIG.max_jacobian_entries // (self.precision.shape[1] * size * rank), 1)
            chunks = (slice(start, start + length) for start in range(0, count, length))
            return np.concatenate([self._solve_directly(chunk, targets[chunk]) for chunk in chunks])
        factors, precision, ridge = (
            np.repeat(field, target_count, axis=0)
            for field in (self.factors, self.precision, self.ridge)
        )
        steps = solve_normal_equations(
            self.model.whitened.basis,
            self.model.shape[0],
            factors,
            precision,
            ridge,
            targets.reshape(-1, size, rank),
            np.clip(
                CONFIG.cg_noise_fraction / np.sqrt(precision.max(axis=1)), *CONFIG.cg_tolerances
            ),
            CONFIG.max_cg_iterations,
        )
        return steps.reshape(targets.shape)

    def _solve_directly(self, chunk: slice, targets: FloatArray) -> FloatArray:
        """Form J for `chunk`. It is complex-linear in dL and the conjugate of dR."""
        rows, factors = self.model.shape[0], self.factors[chunk]
        count, target_count, size, rank = targets.shape

        def conjugate_right(steps: FloatArray) -> FloatArray:
            return np.concatenate([steps[..., :rows, :], conjugate(steps[..., rows:, :])], axis=-2)

        by_row, by_column = self.model.whitened_weights
        blocks = by_row @ conjugate(factors[:, rows:]), by_column @ factors[:, :rows]
        shape = count, self.precision.shape[1], -1
        jacobian = np.concatenate([block.reshape(shape) for block in blocks], axis=2)
        jacobian *= np.sqrt(self.precision[chunk])[:, :, None]
        gram = conjugate_transpose(jacobian) @ jacobian
        diagonal = gram.reshape(count, -1)[:, :: size * rank + 1]
        min_ridge = CONFIG.min_relative_ridge * diagonal.real.max(axis=1, keepdims=True)
        diagonal += np.maximum(self.ridge[chunk].reshape(count, -1), min_ridge)
        columns = conjugate_right(targets).reshape(count, target_count, -1).mT
        return conjugate_right(np.linalg.solve(gram, columns).mT.reshape(targets.shape))
