"""Figures of merit of quantum states: purity, and fidelity (Uhlmann, 1976; Jozsa, 1994)."""

from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray, conjugate_transpose, to_numpy
from thinrank.core.checks import check_finite
from thinrank.core.errors import InputError
from thinrank.core.threads import serial_blas
from thinrank.results.result import Result

_DENSITY_TOLERANCE = 1e-4


def factorize_state(state: Any) -> FloatArray:
    """Validate `state`, and return a factor L of its density matrix L Lᴴ."""
    array = to_numpy(state.matrix if isinstance(state, Result) else state, "state's entries")
    check_finite(array := array.astype(complex), "state's entries")
    if array.ndim == 1 or (array.ndim == 2 and array.shape[1] == 1):
        if not array.any():
            raise InputError(f"A state vector must be nonzero, but all {array.size} entries are 0.")
        return np.asarray(array.reshape(-1, 1) / np.linalg.norm(array))
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise InputError(f"A state is a vector or a square matrix, not of shape {array.shape}.")
    values, vectors = np.linalg.eigh(array)
    if (
        max(-values[0], abs(values.sum() - 1), np.abs(array - conjugate_transpose(array)).max())
        > _DENSITY_TOLERANCE
    ):
        raise InputError(
            "A density matrix is Hermitian, with trace 1 and no negative eigenvalue; this one has "
            f"trace {values.sum():.4g} and minimum eigenvalue {values[0]:.3g}."
        )
    is_kept = values > 1e-14
    return np.asarray(vectors[:, is_kept] * np.sqrt(values[is_kept]))


def fidelity(first: Any, second: Any) -> float:
    """Compute the fidelity (Tr √(√ρ σ √ρ))², which for a pure state ψ is ⟨ψ|σ|ψ⟩.

    Parameters
    ----------
    first, second : array of shape (d, d) or (d,), or Result
        Density matrices or state vectors. A vector is normalized first.

    Returns
    -------
    float
        From 0 for orthogonal states to 1 for equal ones.
    """
    with serial_blas:
        left, right = factorize_state(first), factorize_state(second)
        if len(left) != len(right):
            raise InputError(f"The states have the dimensions {len(left)} and {len(right)}.")
        return min(float(np.linalg.norm(conjugate_transpose(left) @ right, "nuc") ** 2), 1.0)


def purity(state: Any) -> float:
    """Compute the purity Tr ρ².

    Parameters
    ----------
    state : array of shape (d, d) or (d,), or Result
        A density matrix or a state vector. A vector is normalized first.

    Returns
    -------
    float
        From 1/d for the maximally mixed state to 1 for a pure one.
    """
    with serial_blas:
        factor = factorize_state(state)
        return min(float(np.linalg.norm(conjugate_transpose(factor) @ factor) ** 2), 1.0)
