"""Recurrences over the columns of a stack of time series, with the axes (series, time, ...).

Exponential moving averages and their adjoint, and the Thomas algorithm in its L D Lᵀ form for
symmetric positive definite tridiagonal systems (Golub and Van Loan, Matrix Computations, 2013).
"""

from thinrank.core.arrays import FloatArray
from thinrank.kernels.compiler import kernel


@kernel
def compute_moving_averages(rows: FloatArray, decay_rates: FloatArray, out: FloatArray) -> None:
    """Set `out[s, t, k]` to the exponential moving average of `rows[s, :t]` at `decay_rates[k]`.

    `out[:, 0]` must hold the initial state.
    """
    for s in range(len(rows)):
        for t in range(1, rows.shape[1]):
            previous_row = rows[s, t - 1]
            for k in range(len(decay_rates)):
                previous, current, decay_rate = out[s, t - 1, k], out[s, t, k], decay_rates[k]
                for j in range(len(current)):
                    current[j] = previous_row[j] + decay_rate * (previous[j] - previous_row[j])


@kernel
def subtract_moving_average_adjoint(
    gradients: FloatArray, decay_rates: FloatArray, out: FloatArray
) -> None:
    """Subtract the adjoint of `compute_moving_averages` from `out`. Overwrites `gradients`."""
    for s in range(len(out)):
        for t in range(out.shape[1] - 1, 0, -1):
            previous_row = out[s, t - 1]
            for k in range(len(decay_rates)):
                previous, current = gradients[s, t - 1, k], gradients[s, t, k]
                decay_rate = decay_rates[k]
                for j in range(len(current)):
                    decayed = decay_rate * current[j]
                    previous[j] += decayed
                    previous_row[j] -= current[j] - decayed


@kernel
def factor_tridiagonal(diagonal: FloatArray, subdiagonal: FloatArray) -> None:
    """Factor each column's tridiagonal matrix as L D Lᵀ, in place. Time is on axis 0.

    `subdiagonal[t]` is entry (t, t - 1) of the matrix on entry, and of L on return. Series are
    concatenated, with a zero in `subdiagonal` at the start of each.
    """
    for t in range(1, len(diagonal)):
        for j in range(diagonal.shape[1]):
            multiplier = subdiagonal[t, j] / diagonal[t - 1, j]
            diagonal[t, j] -= multiplier * subdiagonal[t, j]
            subdiagonal[t, j] = multiplier


@kernel
def solve_tridiagonal(
    diagonal: FloatArray, subdiagonal: FloatArray, rhs: FloatArray, out: FloatArray
) -> None:
    """Solve L D Lᵀ `out` = `rhs` for each column, with the factors from `factor_tridiagonal`."""
    for j in range(out.shape[1]):
        out[0, j] = rhs[0, j]
    for t in range(1, len(out)):
        previous, current = out[t - 1], out[t]
        for j in range(len(current)):
            current[j] = rhs[t, j] - subdiagonal[t, j] * previous[j]
    for j in range(out.shape[1]):
        out[-1, j] /= diagonal[-1, j]
    for t in range(len(out) - 2, -1, -1):
        current, following = out[t], out[t + 1]
        for j in range(len(current)):
            current[j] = current[j] / diagonal[t, j] - subdiagonal[t + 1, j] * following[j]
