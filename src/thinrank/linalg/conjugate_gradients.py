"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952), for a batch of systems."""

from collections.abc import Callable

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, compute_real_dots
from thinrank.linalg.batch_loop import ArrayState, iterate
from thinrank.linalg.rows import add_scaled


def solve_conjugate_gradients(
    apply_matrix: Callable[..., FloatArray],
    apply_preconditioner: Callable[..., FloatArray],
    target: FloatArray,
    tolerance: FloatArray | float,
    max_iterations: int,
    system: tuple[FloatArray, ...] = (),
) -> tuple[FloatArray, IndexArray]:
    """Solve `apply_matrix(solution, *system) = target` for each problem, and count iterations.

    `system` holds the arrays that differ among the problems, and is reduced as they converge.
    """

    def advance_state(state: ArrayState) -> tuple[ArrayState, BoolArray]:
        solution, residual, direction, previous_squared_norm, threshold, system = state
        product = apply_matrix(direction, *system)
        step_size = previous_squared_norm / (compute_real_dots(direction, product) + 1e-300)
        solution = add_scaled(solution, step_size, direction)
        residual = add_scaled(residual, -step_size, product)
        preconditioned = apply_preconditioner(residual, *system)
        squared_norm = compute_real_dots(residual, preconditioned)
        direction = add_scaled(
            preconditioned, squared_norm / (previous_squared_norm + 1e-300), direction
        )
        is_converged = ~(squared_norm > threshold)
        return (solution, residual, direction, squared_norm, threshold, system), is_converged

    direction = apply_preconditioner(target, *system)
    squared_norm = compute_real_dots(target, direction)
    zeros, threshold = np.zeros(target.shape, target.dtype), squared_norm * tolerance**2
    initial: ArrayState = zeros, target.copy(), direction, squared_norm, threshold, system
    (solution, *_), iterations = iterate(advance_state, initial, max_iterations)
    return solution, iterations
