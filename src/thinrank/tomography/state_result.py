"""The result of `reconstruct`, which keeps its measurements for the estimators."""

import math
from typing import NamedTuple, override

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.progress import resume_progress
from thinrank.core.threads import serial_blas
from thinrank.operators.pauli import Pauli, compute_bit_masks
from thinrank.results.result import Result
from thinrank.solvers.dense.density_diagnostics import DensityDiagnostics
from thinrank.tomography.noise import BasisCounts
from thinrank.tomography.noise_estimation import find_inferred_shots


class PauliData(NamedTuple):
    """Validated expectations. `operator` has one more label than `values`: the identity, last."""

    operator: Pauli
    values: FloatArray
    stds: FloatArray | None
    """None if they are unknown."""
    counts: BasisCounts | None
    """None if the expectations were given directly."""


def _compute_correlation_factor(data: PauliData, counts: BasisCounts) -> float:
    """Compute by how much the correlations within bases raise the error of a nearly pure state.

    Shot noise is largest on the likely outcomes. Over all bases, that multiplies its variance in
    the directions that rotate a pure state by about Σ value² / 5^weight, where a label's weight is
    its number of letters other than I. One qubit has no correlations.
    """
    size, (x, z) = data.operator.shape[0], compute_bit_masks(data.operator.labels)
    weights = np.bitwise_count(x | z)[:-1]
    squares = data.values**2 - counts.variance_factor / counts.label_shots
    return math.sqrt(1 + (1 - 2 / size) * max(squares @ 0.2**weights, 0))


class StateResult(Result):
    """A `Result` whose `matrix` is a density matrix, with the data and the seed behind it."""

    def __init__(self, result: Result, data: PauliData, seed: int) -> None:
        super().__init__(result.method, result._solution, ())
        self.pauli_data, self.seed = data, seed
        (diagnostics,) = self._solution.diagnostics
        if data.counts is not None and isinstance(diagnostics, DensityDiagnostics):
            diagnostics.rmse = diagnostics.rmse * _compute_correlation_factor(data, data.counts)

    @override
    def summary(self) -> str:
        # The reasons name `recover`'s parameter `noise`, which `reconstruct` calls `errors`.
        summary = super().summary().replace("noise=", "errors=")
        with serial_blas, resume_progress(self):
            shots = find_inferred_shots(self)
        if shots:
            summary += (
                f" The standard errors of fidelity and purity assume {shots:,} shots per "
                "expectation, inferred from the spacing of the values; if that is wrong, pass "
                "errors=NUMBER."
            )
        return summary
