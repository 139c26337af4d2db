"""Pauli expectation values, computed by the Walsh-Hadamard transform without forming a matrix."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from thinrank.core.arrays import (
    Array,
    BoolArray,
    CachedConstant,
    IndexArray,
    get_namespace,
    is_complex,
)
from thinrank.core.errors import InputError
from thinrank.core.extras import CachedIndices
from thinrank.core.threads import serial_blas
from thinrank.operators.base import Operator

_MAX_QUBITS = 12
_LABEL_PATTERN = re.compile("[IXYZ]+")


def validate_labels(labels: Iterable[Any]) -> list[str]:
    """Return the labels in upper case. They must be strings over I, X, Y, Z of equal length."""
    raw_labels = [labels] if isinstance(labels, str) else [*labels]
    if not raw_labels:
        raise InputError("There are no labels, so nothing is measured.")
    normalized = raw_labels
    if {*map(type, raw_labels)} != {str} or not _LABEL_PATTERN.fullmatch("".join(raw_labels)):
        normalized = [
            label.strip().upper() if isinstance(label, str) else "?" for label in raw_labels
        ]
    if not _LABEL_PATTERN.fullmatch("".join(normalized)) or len({*map(len, normalized)}) > 1:
        for label, text in zip(raw_labels, normalized, strict=True):
            if not _LABEL_PATTERN.fullmatch(text):
                raise InputError(f"The label {label!r} must consist of the letters I, X, Y, Z.")
            if len(text) != len(normalized[0]):
                raise InputError(
                    f"The label {label!r} has {len(text)} letters, unlike {normalized[0]!r}."
                )
    if len(normalized[0]) > _MAX_QUBITS:
        raise InputError(f"The label {normalized[0]!r} is past the limit of {_MAX_QUBITS} qubits.")
    return normalized


@functools.cache
def _get_hadamard_matrix(size: int, dtype: type) -> CachedConstant:
    indices = np.arange(size)
    return CachedConstant(
        np.array([1, -1], dtype)[np.bitwise_count(indices[:, None] & indices) % 2]
    )


def apply_walsh_hadamard(values: Array) -> Array:
    """Return Σₖ (-1)^(z·k) values[..., k] for each z, in two Kronecker stages above length 64."""
    size = values.shape[-1]
    block_size = size if size <= 64 else 2 ** (size.bit_length() // 2)
    dtype = complex if is_complex(values) else float
    with serial_blas:
        output = values.reshape(-1, block_size) @ _get_hadamard_matrix(block_size, dtype).cast_like(
            values
        )
        if block_size < size:
            output = _get_hadamard_matrix(size // block_size, dtype).cast_like(
                values
            ) @ output.reshape(-1, size // block_size, block_size)
    return output.reshape(values.shape)


def compute_bit_masks(labels: Sequence[str]) -> tuple[IndexArray, IndexArray]:
    """Return the bit strings x and z of each valid label, whose matrix is iʸ Xˣ Zᶻ."""
    codes = np.frombuffer("".join(labels).encode(), np.uint8).reshape(len(labels), -1)
    bits = 2 ** np.arange(codes.shape[1])[::-1]
    x, z = (((codes == ord("Y")) | (codes == ord(letter))) @ bits for letter in "XZ")
    return x, z


class Pauli(Operator):
    """Measurements `b[i] = Tr(P[i] @ X)`, which are real for a Hermitian X.

    Parameters
    ----------
    labels : sequence of str
        Distinct strings over I, X, Y and Z of equal length, with the first Kronecker factor first.

    Notes
    -----
    P = iʸ Xˣ Zᶻ for bit strings x and z, so Tr(P X) = iʸ Σₖ (-1)^(z·k) X[k, k ⊕ x]: one
    Walsh-Hadamard transform serves all labels that share x.
    """

    is_complex = is_mirrored = True

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = tuple(validate_labels(labels))
        if len(set(self.labels)) < len(self.labels):
            unique_labels, counts = np.unique(self.labels, return_counts=True)
            raise InputError(
                f"The label {str(unique_labels[counts.argmax()])!r} is given more than once."
            )
        size, self.n_measurements = 2 ** len(self.labels[0]), len(self.labels)
        self.shape, self.energy = (size, size), float(size * len(self.labels))
        self.row_norm = size**0.5
        x, z = compute_bit_masks(self.labels)
        x_masks, group_indices = np.unique(x, return_inverse=True)
        rows, self._group_count = np.arange(size), len(x_masks)
        self._entry_indices = CachedIndices((size * rows + (rows ^ x_masks[:, None])).ravel())
        self._coefficient_indices = CachedIndices(size * group_indices + z)
        self._phases = CachedConstant(np.array([1, 1j, -1, -1j])[np.bitwise_count(x & z) % 4])

    def __call__(self, matrices: Any, *, seed: int = 0) -> Array:
        """Compute the expectation value of each Pauli string.

        Parameters
        ----------
        matrices : array, tensor or Dask array of shape (..., d, d)
            The matrices, with d = 2 ** qubits.
        seed : int, default 0
            Unused.

        Returns
        -------
        array, tensor or Dask array of shape (..., m)
            Real for a NumPy array of Hermitian matrices, and otherwise complex.
        """
        values = super().__call__(matrices, seed=seed)
        if not isinstance(values, np.ndarray):
            return values
        rounding = 100 * np.finfo(values.dtype).eps * np.abs(values).max(initial=0)
        return values.real.copy() if (np.abs(values.imag) <= rounding).all() else values

    def measure(self, stack: Array) -> Array:
        """See `Operator.measure`."""
        xp, (count, size, _) = get_namespace(stack), stack.shape
        diagonals = xp.take(
            stack.reshape(count, size * size), self._entry_indices.cast_like(stack), axis=1
        )
        coefficients = apply_walsh_hadamard(
            diagonals.reshape(count, self._group_count, size)
        ).reshape(diagonals.shape)
        return xp.take(
            coefficients, self._coefficient_indices.cast_like(stack), axis=1
        ) * self._phases.cast_like(stack)

    def spread(self, values: Array) -> Array:
        """See `Operator.spread`."""
        xp, count, size = get_namespace(values), len(values), self.shape[0]
        values = values * self._phases.cast_like(values).conj()
        coefficients = xp.zeros(
            (count, self._group_count * size), dtype=values.dtype, device=values.device
        )
        coefficients[:, self._coefficient_indices.cast_like(values)] = values
        flat = xp.zeros((count, size * size), dtype=values.dtype, device=values.device)
        flat[:, self._entry_indices.cast_like(values)] = apply_walsh_hadamard(
            coefficients.reshape(count, self._group_count, size)
        ).reshape(coefficients.shape)
        return flat.reshape(count, size, size)

    def support(self) -> BoolArray:
        """See `Operator.support`. In a generic basis, each label involves every entry."""
        return np.ones(self.shape, bool)
