"""The Jacobian of a factorization L Rᴴ, and the Gauss-Newton normal equations.

`factors` is L above R, of shape (count, rows + cols, rank). A step (dL, dR) has the same layout,
and changes the matrix by dL Rᴴ + L dRᴴ to first order.
"""

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate_transpose
from thinrank.linalg.conjugate_gradients import solve_conjugate_gradients
from thinrank.linalg.rows import add_scaled
from thinrank.operators.base import LinearMap


def multiply_factors(factors: FloatArray, rows: int) -> FloatArray:
    """Compute L Rᴴ."""
    return np.asarray(factors[:, :rows] @ conjugate_transpose(factors[:, rows:]))


def apply_jacobian(factors: FloatArray, step: FloatArray, rows: int) -> FloatArray:
    """Compute dL Rᴴ + L dRᴴ."""
    left = np.concatenate([step[..., :rows, :], factors[..., :rows, :]], axis=-1)
    right = np.concatenate([factors[..., rows:, :], step[..., rows:, :]], axis=-1)
    return np.asarray(left @ conjugate_transpose(right))


def apply_jacobian_adjoint(factors: FloatArray, matrices: FloatArray) -> FloatArray:
    """Apply the adjoint of `apply_jacobian`."""
    rows = matrices.shape[-2]
    left, right = factors[..., :rows, :], factors[..., rows:, :]
    return np.concatenate([matrices @ right, conjugate_transpose(matrices) @ left], axis=-2)


def compute_balanced_factors(matrices: FloatArray, rank: int, power: float = 0.5) -> FloatArray:
    """Compute U sᵖ above V sᵖ, from each matrix's truncated SVD."""
    left, values, right = np.linalg.svd(matrices, full_matrices=False)
    vectors = np.concatenate([left[:, :, :rank], conjugate_transpose(right[:, :rank])], axis=1)
    return np.asarray(vectors * values[:, None, :rank] ** power)


def solve_normal_equations(
    basis: LinearMap,
    rows: int,
    factors: FloatArray,
    weights: FloatArray,
    ridge: FloatArray,
    target: FloatArray,
    tolerance: FloatArray | float,
    max_iterations: int,
) -> FloatArray:
    """Solve (Jᴴ diag(weights) J + ridge) step = target by conjugate gradients.

    J is `apply_jacobian` followed by `basis.measure`. The preconditioner is the expectation of JᴴJ
    under uniform sampling, so the iteration count is independent of the matrix's condition number.
    `ridge` has one value for each problem, or is shaped like `factors` and constant in each column
    of L and of R.
    """
    left, right = factors[:, :rows], factors[:, rows:]
    sampling_fraction = weights.sum(axis=1) / (rows * right.shape[1])
    grams = (
        np.stack([conjugate_transpose(right) @ right, conjugate_transpose(left) @ left], axis=1)
        * sampling_fraction[:, None, None, None]
    )
    diagonals = ridge[:, None, None] if ridge.ndim == 1 else ridge[:, [0, rows]]
    diagonals = diagonals + 1e-14 * np.abs(grams).max(axis=(1, 2, 3))[:, None, None] + 1e-100
    inverses = np.linalg.inv(grams + diagonals[..., None] * np.eye(factors.shape[2]))

    def apply_preconditioner(
        gradient: FloatArray, inverses: FloatArray, *_: FloatArray
    ) -> FloatArray:
        return np.concatenate(
            [gradient[:, :rows] @ inverses[:, 0], gradient[:, rows:] @ inverses[:, 1]], axis=1
        )

    def apply_matrix(
        step: FloatArray, _: FloatArray, factors: FloatArray, weights: FloatArray, ridge: FloatArray
    ) -> FloatArray:
        measured = basis.measure(apply_jacobian(factors, step, rows)) * weights
        product = apply_jacobian_adjoint(factors, basis.spread(measured))
        return np.asarray(
            add_scaled(product, ridge, step) if ridge.ndim == 1 else product + ridge * step
        )

    system = inverses, factors, weights, ridge
    return solve_conjugate_gradients(
        apply_matrix, apply_preconditioner, target, tolerance, max_iterations, system
    )[0]
