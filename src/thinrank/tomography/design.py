"""The measured Pauli strings as a real linear map, and operations on a matrix's strings."""

import dataclasses
import functools

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.operators.pauli import Pauli, compute_bit_masks


def to_real(array: FloatArray) -> FloatArray:
    """Concatenate the real and the imaginary parts along the last axis."""
    return np.concatenate([array.real, array.imag], axis=-1)


def apply_weight_operator(matrix: FloatArray) -> FloatArray:
    """Multiply each Pauli string of `matrix` by its weight: its number of letters other than I."""
    qubit_count = len(matrix).bit_length() - 1
    output = np.ascontiguousarray(qubit_count * matrix)
    for qubit in range(qubit_count):
        shape = (2**qubit, 2, len(matrix) >> qubit + 1) * 2
        blocks, output_blocks = matrix.reshape(shape), output.reshape(shape)
        identity_part = (blocks[:, 0, :, :, 0] + blocks[:, 1, :, :, 1]) / 2
        for bit in 0, 1:
            output_blocks[:, bit, :, :, bit] -= identity_part
    return output


def remove_trace(matrix: FloatArray) -> FloatArray:
    """Subtract the multiple of the identity that has the trace of `matrix`."""
    return np.asarray(matrix - np.eye(len(matrix)) * matrix.trace() / len(matrix))


@dataclasses.dataclass(frozen=True)
class PauliDesign:
    """The measured Pauli strings, as a map from Hermitian matrices to real expectations."""

    operator: Pauli
    """Its last label is the identity, which is left out."""

    @property
    def size(self) -> int:
        """The dimension of a state."""
        return self.operator.shape[0]

    @property
    def unmeasured_count(self) -> int:
        """The number of Pauli strings without an expectation."""
        return self.size**2 - self.operator.n_measurements

    @functools.cached_property
    def _signed_permutations(self) -> tuple[IndexArray, FloatArray]:
        """The column and the value of the nonzero entry in each row of each measured string."""
        x, z = (masks[:-1, None] for masks in compute_bit_masks(self.operator.labels))
        columns = np.arange(self.size) ^ x
        exponents = np.bitwise_count(x & z) + 2 * np.bitwise_count(columns & z)
        return columns, np.array([1, 1j, -1, -1j])[exponents % 4]

    def measure(self, matrix: FloatArray) -> FloatArray:
        """Compute the measured expectations of one matrix."""
        return np.asarray(self.operator.measure(matrix[None].astype(complex))[0, :-1].real)

    def invert(self, values: FloatArray) -> FloatArray:
        """Return the matrices with these rows of expectations, and zero for every other string."""
        padded = np.concatenate([values, np.zeros((len(values), 1))], axis=1)
        return np.asarray(self.operator.spread(padded.astype(complex)) / self.size)

    def remove_measured(self, matrix: FloatArray) -> FloatArray:
        """Return the part of `matrix` on the unmeasured strings."""
        return np.asarray(remove_trace(matrix) - self.invert(self.measure(matrix)[None])[0])

    def compute_jacobian(self, vectors: FloatArray) -> FloatArray:
        """Differentiate the expectations of `vectors` Bᴴ + B `vectors`ᴴ by Bᵀ, flat and real."""
        if not vectors.size:
            return np.zeros((self.operator.n_measurements - 1, 0))
        sources, factors = self._signed_permutations
        images = np.concatenate([factors * vector[sources] for vector in vectors.T], axis=1)
        return 2 * to_real(images)
