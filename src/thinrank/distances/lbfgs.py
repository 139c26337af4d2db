"""Limited-memory BFGS with a diagonal preconditioner (Nocedal, 1980).

Unlike SciPy's L-BFGS-B it has no bound handling, which costs as much as the stress itself.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.cancellation import raise_if_cancelled

_HISTORY_LENGTH, _MAX_HALVING_COUNT, _ARMIJO_FRACTION = 6, 20, 1e-4


def minimize_lbfgs(
    compute_loss: Callable[[FloatArray], tuple[float, FloatArray]],
    start: FloatArray,
    preconditioner: FloatArray,
    max_iterations: int,
    tolerances: tuple[float, float],
) -> FloatArray:
    """Minimize `compute_loss`, which maps a vector to the loss and its gradient.

    `preconditioner` approximates the inverse Hessian's diagonal; a zero fixes that variable. The
    iteration stops once the decrease is within the absolute or the relative one of `tolerances`.
    """
    history: deque[tuple[FloatArray, FloatArray, float]] = deque(maxlen=_HISTORY_LENGTH)
    solution, (loss, gradient), scaling = start, compute_loss(start), 1.0
    for _ in range(max_iterations):
        raise_if_cancelled()
        step, coefficients = -gradient, []
        for past_step, gradient_change, curvature in reversed(history):
            coefficients.append(past_step.dot(step) / curvature)
            step -= coefficients[-1] * gradient_change
        step *= scaling * preconditioner
        for past_step, gradient_change, curvature in history:
            step += (coefficients.pop() - gradient_change.dot(step) / curvature) * past_step
        for _ in range(_MAX_HALVING_COUNT):
            new_loss, new_gradient = compute_loss(candidate := solution + step)
            if new_loss <= loss + _ARMIJO_FRACTION * gradient.dot(step):
                break
            step /= 2
        else:
            break
        if loss - new_loss <= max(tolerances[0], tolerances[1] * new_loss):
            return candidate
        gradient_change = new_gradient - gradient
        if (curvature := step.dot(gradient_change)) > 0:
            history.append((step, gradient_change, curvature))
            scaling = curvature / np.dot(gradient_change * preconditioner, gradient_change)
        solution, loss, gradient = candidate, new_loss, new_gradient
    return solution
