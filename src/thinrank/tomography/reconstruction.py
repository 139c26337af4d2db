"""Compressed-sensing quantum state tomography (Gross et al., 2010).

Pauli expectations are fitted by weighted least squares over density matrices, through `recover`.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from thinrank.api.recovery import recover
from thinrank.core.arrays import FloatArray
from thinrank.core.checks import check_choice, check_positive
from thinrank.core.errors import InputError
from thinrank.core.progress import ProgressCallback, accepts_progress
from thinrank.operators.pauli import Pauli, validate_labels
from thinrank.results.result import Result
from thinrank.tomography.counts import MAX_EXPECTATION, estimate_expectations
from thinrank.tomography.noise import PSEUDOCOUNT, BasisCounts, compute_nominal_variances
from thinrank.tomography.state_result import PauliData, StateResult

_MAX_STD_RATIO = 30  # Heuristic. Standard errors are at least their median divided by this.


def _to_complex(values: list[Any]) -> FloatArray:
    """Convert `values` to a complex array, with NaN for those that are not numbers."""
    if not all(issubclass(kind, numbers.Complex) for kind in {*map(type, values)}):
        values = [value if isinstance(value, numbers.Complex) else np.nan for value in values]
    return np.array(values, complex)


def _parse_expectations(
    data: Mapping[str, Any], errors: Any
) -> tuple[list[str], FloatArray, FloatArray | None]:
    """Return the validated labels, expectations and, if given, standard errors."""
    labels = validate_labels(data)
    if errors is None and all(isinstance(value, tuple | list) for value in data.values()):
        for label, pair in data.items():
            if len(pair) != 2:
                raise InputError(
                    f"{label!r} must have an expectation and a standard error, not {len(pair)} "
                    "values."
                )
        data, errors = ({label: pair[i] for label, pair in data.items()} for i in (0, 1))
    values = _to_complex([*data.values()])
    if not (is_valid := (np.abs(values.imag) < 1e-6) & (np.abs(values) <= MAX_EXPECTATION)).all():
        label = [*data][is_valid.argmin()]
        raise InputError(
            f"The expectation of {label!r} is {data[label]!r}, but must be real, from -1 to 1."
        )
    if errors is None:
        return labels, values.real, None
    if not hasattr(errors, "keys"):
        error = check_positive(errors, "The standard error", allow_zero=True)
        return labels, values.real, np.full(len(labels), error)
    errors = dict(errors)
    stds = _to_complex([errors.get(label, None if label.strip("Ii ") else 0) for label in data])
    if not (is_valid := (stds.imag == 0) & (stds.real >= 0) & np.isfinite(stds)).all():
        label = [*data][is_valid.argmin()]
        check_positive(errors.get(label), f"The standard error of {label!r}", allow_zero=True)
    return labels, values.real, stds.real


def _compute_weights(
    values: FloatArray, stds: FloatArray | None, *, is_counted: bool
) -> tuple[float | None, FloatArray | None]:
    """Return the noise at weight 1, and the weights of `values` and the identity if they differ."""
    if stds is None or not stds.any():
        return None if stds is None else 0.0, None
    if not is_counted and stds.min() == stds.max():
        return float(stds[0]), None
    nominal = stds**2 if is_counted else compute_nominal_variances(values, stds)
    median = float(np.median(nominal[nominal > 0]))
    weights = median / nominal.clip(median / _MAX_STD_RATIO**2)
    # The weights ignore that shot noise falls towards ±1, so the noise level accounts for it.
    variances = stds**2
    if is_counted:
        variances = variances * (1 - (values.clip(-1, 1) / (1 + PSEUDOCOUNT * nominal)) ** 2)
        # A mitigated expectation outside [-1, 1] is wrong by at least its excess.
        variances = np.maximum(variances, (np.abs(values) - 1).clip(0) ** 2)
    noise = float(np.mean(weights * variances)) ** 0.5
    return noise, None if np.ptp(weights) < 1e-9 else np.append(weights, 1)


@accepts_progress
def reconstruct(
    data: Any,
    errors: Any = None,
    *,
    bit_order: str = "big",
    seed: int = 0,
    progress: ProgressCallback | None = None,
) -> Result:
    """Estimate a state from Pauli measurements. `matrix` is always a valid density matrix.

    Parameters
    ----------
    data : mapping
        Expectations by label, as in `{"XX": 0.98, "ZI": 0.01}`, each alone or paired with its
        standard error. Or counts by basis and outcome, as in `{"XZ": {"00": 480, "11": 520}}`,
        where 0 is the eigenvalue +1. A label's first letter is the first Kronecker factor.
        An outcome may also be an integer, as in `3`, `"0x3"` or `"0b11"`. Counts may be
        fractional, as after readout mitigation, or probabilities if `errors` is given.
    errors : mapping or float, optional
        The standard errors of expectations. 0 if they are exact; by default, estimated. For
        probabilities it is required, and is `1 / sqrt(shots per basis)`.
    bit_order : {"big", "qiskit"}
        With "big", an outcome's first bit belongs to its basis's first letter. With "qiskit" its
        last bit does.
    seed : int, default=0
        For the random probes behind `reliable` and `error_estimate`.
    progress : callable, optional
        Called with a `SolverProgress` during the solve, and when the result computes diagnostics.

    Returns
    -------
    Result
        Its `matrix` is the density matrix, of shape (2**qubit_count, 2**qubit_count).
    """
    check_choice(bit_order, "bit_order", ["big", "qiskit"])
    if not hasattr(data, "keys"):
        raise InputError(
            f"The data must map Pauli labels to values or counts, not be a {type(data).__name__}."
        )
    data = dict(data)
    counts: BasisCounts | None = None
    if not any(issubclass(kind, Mapping) for kind in {*map(type, data.values())}):
        if bit_order != "big":
            raise InputError(f"bit_order={bit_order!r} requires counts, but data has expectations.")
        labels, values, stds = _parse_expectations(data, errors)
    else:
        labels, values, counts = estimate_expectations(
            data, errors, is_reversed=bit_order == "qiskit"
        )
        stds = np.sqrt(counts.variance_factor / counts.label_shots)
    # The unit trace is appended as a measurement of the identity.
    identity = "I" * len(labels[0])
    is_traceless = np.fromiter(map(identity.__ne__, labels), bool)
    if (np.abs(values[~is_traceless] - 1) > 0.1).any():
        raise InputError(
            f"The expectation of {identity!r} is {values[~is_traceless][0]}, but must be 1."
        )
    operator = Pauli([*filter(identity.__ne__, labels), identity])
    values, stds = values[is_traceless], None if stds is None else stds[is_traceless]
    noise, weights = _compute_weights(values, stds, is_counted=counts is not None)
    result = recover(
        operator, np.append(values, 1), seed=seed, noise=noise, structure="density", weights=weights
    )
    return StateResult(result, PauliData(operator, values, stds, counts), seed)
