"""Random quantum states, and simulated Pauli measurements."""

import functools
import itertools

import numpy as np

from tests.helpers.ill_conditioned import sample_gaussian
from thinrank.operators import Pauli

PAULI_MATRICES = {
    "I": np.eye(2),
    "X": [[0, 1], [1, 0]],
    "Y": [[0, -1j], [1j, 0]],
    "Z": np.diag([1, -1]),
}


def compute_kronecker_product(matrices):
    return functools.reduce(np.kron, matrices, np.eye(1))


def sample_state(rng, qubit_count, rank=1, depolarization=0.0):
    factor = sample_gaussian(rng, (2**qubit_count, rank), np.complex128)
    low_rank = factor @ factor.conj().T / np.linalg.norm(factor) ** 2
    return (1 - depolarization) * low_rank + depolarization * np.eye(len(factor)) / len(factor)


def sample_labels(rng, qubit_count, fraction=1.0):
    codes = (
        rng.choice(4**qubit_count - 1, round(fraction * (4**qubit_count - 1)), replace=False) + 1
    )
    return ["".join("IXYZ"[code >> 2 * i & 3] for i in range(qubit_count)) for code in codes]


def measure_expectations(rng, truth, labels, shots=None):
    values = Pauli(labels)(truth).clip(-1, 1)
    if shots:
        values = 2 * rng.binomial(shots, (1 + values) / 2) / shots - 1
    return dict(zip(labels, values.tolist(), strict=True))


def create_ghz_state(qubit_count, depolarization=0.0):
    size = 2**qubit_count
    state = np.eye(size, dtype=complex) * depolarization / size
    state[np.ix_([0, -1], [0, -1])] += (1 - depolarization) / 2
    return state


def compute_probabilities(truth):
    """Compute the outcome probabilities in every Pauli basis, by the Born rule."""
    qubit_count, probabilities_by_basis = len(truth).bit_length() - 1, {}
    eigenvectors = {letter: np.linalg.eigh(PAULI_MATRICES[letter])[1][:, ::-1] for letter in "XYZ"}
    for basis in itertools.product("XYZ", repeat=qubit_count):
        vectors = compute_kronecker_product(map(eigenvectors.get, basis))
        probabilities = np.diag(vectors.conj().T @ truth @ vectors).real.clip(0)
        probabilities_by_basis["".join(basis)] = probabilities / probabilities.sum()
    return probabilities_by_basis


def draw_counts(rng, probabilities_by_basis, shots):
    return {
        basis: {
            f"{outcome:0{len(basis)}b}": count
            for outcome, count in enumerate(rng.multinomial(shots, probabilities).tolist())
            if count
        }
        for basis, probabilities in probabilities_by_basis.items()
    }


def sample_counts(rng, truth, shots):
    """Sample outcome counts in every Pauli basis."""
    return draw_counts(rng, compute_probabilities(truth), shots)
