"""Pauli expectations from outcome counts in product bases.

The Walsh-Hadamard transform of a basis's histogram gives the sums for all the labels that it
measures.
"""

__lazy_modules__ = ["scipy.special"]

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.special

from thinrank.core.arrays import FloatArray
from thinrank.core.checks import check_positive
from thinrank.core.errors import InputError, format_list
from thinrank.operators.pauli import apply_walsh_hadamard, validate_labels
from thinrank.tomography.noise import BasisCounts

# Heuristic. The bit order is rejected above this dispersion, if reversal divides it by this ratio.
_MAX_DISPERSION, _MIN_DISPERSION_RATIO = 5, 4
_DISPERSION_SIGNIFICANCE = 0.005  # The p-value below which overdispersion inflates the variances.
MAX_EXPECTATION = 1.5  # Readout mitigation can take an expectation a little past 1.
_MAX_PROBABILITY_SUM = 1.5  # Between the sum of probabilities and that of two shots.
_MIN_STANDARD_ERROR = 1e-5  # Below this, rounding would dominate the dispersion.
_PREFIXED_OUTCOME = re.compile(r"0x[0-9a-f]+|0b[01][01 ]*", re.ASCII | re.IGNORECASE)


def _parse_outcome(outcome: Any, basis: str, qubit_count: int) -> int:
    """Return the integer whose binary digits are the bits of `outcome`."""
    value = -1
    if isinstance(outcome, str):
        bits = outcome.replace(" ", "")
        if len(bits) == qubit_count and not bits.strip("01"):
            value = int(bits, 2)
        elif _PREFIXED_OUTCOME.fullmatch(outcome.strip(" ")):
            value = int(bits, 0)
    elif isinstance(outcome, numbers.Integral) and not isinstance(outcome, bool):
        value = int(outcome)
    if not 0 <= value < 2**qubit_count:
        max_value = 2**qubit_count - 1
        raise InputError(
            f"The outcome {outcome!r} in basis {basis!r} must be a string of {qubit_count} bits, "
            f"or an integer from 0 to {max_value}, which may be written as in {hex(max_value)!r}."
        )
    return value


def _build_histogram(basis: str, outcomes: Any, qubit_count: int) -> FloatArray:
    """Return the counts indexed by outcome, with zero for absent outcomes."""
    if not isinstance(outcomes, Mapping):
        raise InputError(
            f"Basis {basis!r} needs counts by outcome, such as {{'01': 7}}, not a "
            f"{type(outcomes).__name__}."
        )
    histogram = np.zeros(2**qubit_count)
    for outcome, count in outcomes.items():
        index = _parse_outcome(outcome, basis, qubit_count)
        if not (isinstance(count, numbers.Real) and math.isfinite(count)):
            raise InputError(
                f"The count of {outcome!r} in basis {basis!r} is {count!r}, but must be a finite "
                "number."
            )
        histogram[index] += float(count)
    return histogram


def _check_integer_outcomes(counts: Mapping[str, Any]) -> None:
    """Refuse outcomes such as 0, 1, 10 and 11, which could be bit strings parsed as decimals."""
    keys = {key for outcomes in counts.values() for key in outcomes if not isinstance(key, str)}
    if max(keys, default=0) > 1 and not any(str(key).strip("01") for key in keys):
        raise InputError(
            f"The integer outcome {max(keys)} could be decimal or binary; write the outcomes as "
            "bit strings, or in hexadecimal as in '0xb'."
        )


def _check_negative_counts(counts: Mapping[str, Any], histograms: FloatArray) -> None:
    """Allow the small negative values of readout mitigation, whose counts are fractional."""
    max_ratio = MAX_EXPECTATION if (histograms % 1).any() else 1
    if (is_invalid := np.abs(histograms).sum(axis=1) > max_ratio * histograms.sum(axis=1)).any():
        basis = [*counts][is_invalid.argmax()]
        outcome = min(counts[basis], key=counts[basis].get)
        raise InputError(
            f"The count of {outcome!r} in basis {basis!r} is {counts[basis][outcome]!r}, but must "
            "be zero or more; only fractional (mitigated) counts may be negative, by up to "
            f"{(MAX_EXPECTATION - 1) / 2:.0%} of their basis's total."
        )


def _convert_to_counts(
    bases: list[str], histograms: FloatArray, errors: Any
) -> tuple[FloatArray, float]:
    """Scale probabilities to `1 / errors**2` shots. Also return a factor for standard errors."""
    totals = histograms.sum(axis=1)
    is_normalized = totals < _MAX_PROBABILITY_SUM
    # Integer counts that sum to 1 are single shots, unless `errors` is given.
    has_probabilities = is_normalized & (histograms % 1).any(axis=1)
    if has_probabilities.any() and not is_normalized.all():
        raise InputError(
            f"Basis {bases[has_probabilities.argmax()]!r} has probabilities, but basis "
            f"{bases[is_normalized.argmin()]!r} has counts; multiply the probabilities by their "
            "shot count."
        )
    if errors is None:
        if has_probabilities.any():
            raise InputError(
                f"The values in basis {bases[has_probabilities.argmax()]!r} are probabilities, "
                "which carry no shot count; multiply them by it, or pass errors=1/sqrt(shots)."
            )
        return histograms, 1.0
    if not is_normalized.all():
        raise InputError(
            f"Basis {bases[is_normalized.argmin()]!r} has counts, which determine their standard "
            "errors; leave out errors."
        )
    standard_error = check_positive(errors, "With probabilities, errors", allow_zero=True)
    nominal_error = max(standard_error, _MIN_STANDARD_ERROR)
    return histograms / nominal_error**2, standard_error / nominal_error


def _pool_bases(
    bases: list[str], histograms: FloatArray, *, is_reversed: bool
) -> tuple[list[str], FloatArray, BasisCounts, float]:
    """Return the labels, expectations, counts and dispersion.

    The dispersion is the chi-square statistic of the differences between bases per degree of
    freedom. Shot noise alone gives at most about 1.
    """
    qubit_count = len(bases[0])
    if is_reversed:
        histograms = histograms[:, np.arange(2**qubit_count).reshape((2,) * qubit_count).T.ravel()]
    sums = apply_walsh_hadamard(histograms)
    if not (is_used := sums[:, 0] > 0).any():
        raise InputError(f"All counts are zero in the bases {format_list(bases)}.")
    # A label in base 4 has its basis's letter wherever its bit is set, and I elsewhere.
    shifts = np.arange(qubit_count)[::-1]
    letters = np.array([[*map("IXYZ".index, basis)] for basis in bases]) * 4**shifts
    bits = np.arange(2**qubit_count) >> shifts[:, None] & 1
    is_measured = (letters == 0) @ bits == 0  # A qubit with the letter I is not measured.
    codes, label_indices = np.unique((letters @ bits)[is_measured], return_inverse=True)
    basis_shots, basis_sums = (
        np.broadcast_to(sums[:, :1], sums.shape)[is_measured],
        sums[is_measured],
    )
    shots, totals = np.bincount(label_indices, basis_shots), np.bincount(label_indices, basis_sums)
    if not (is_kept := (shots > 0) & (codes > 0)).any():
        raise InputError(f"The counts in the bases {format_list(bases)} measure no qubit.")
    chi_square = np.sum(basis_sums**2 / basis_shots.clip(1)) - np.sum(totals**2 / shots.clip(1))
    dof = max(np.count_nonzero(basis_shots) - np.count_nonzero(shots) - is_used.sum() + 1, 1)
    dispersion = float(chi_square / dof)
    is_overdispersed = (
        dispersion > 1 and scipy.special.chdtrc(dof, chi_square) < _DISPERSION_SIGNIFICANCE
    )
    is_measured[is_measured.copy()] = is_counted = is_kept[label_indices] & (basis_shots > 0)
    label_indices = (is_kept.cumsum() - 1)[label_indices[is_counted]]
    codes, totals, shots = codes[is_kept], totals[is_kept], shots[is_kept]
    labels = [*map("".join, np.array([*"IXYZ"])[codes[:, None] >> 2 * shifts & 3])]
    # Overdispersion, as from drift between bases, inflates the variances.
    factor = dispersion if is_overdispersed else 1.0
    counts = BasisCounts(histograms[is_used], is_measured[is_used], label_indices, shots, factor)
    return labels, totals / shots, counts, dispersion


def estimate_expectations(
    counts: Mapping[str, Any], errors: Any = None, *, is_reversed: bool
) -> tuple[list[str], FloatArray, BasisCounts]:
    """Return the labels, their expectations pooled over bases, and the validated counts."""
    bases = validate_labels(counts)
    histograms = np.array([_build_histogram(*item, len(bases[0])) for item in counts.items()])
    _check_integer_outcomes(counts)
    _check_negative_counts(counts, histograms)
    histograms, error_factor = _convert_to_counts(bases, histograms, errors)
    labels, values, pooled, dispersion = _pool_bases(bases, histograms, is_reversed=is_reversed)
    if (
        dispersion > _MAX_DISPERSION
        and dispersion
        > _MIN_DISPERSION_RATIO * _pool_bases(bases, histograms, is_reversed=not is_reversed)[-1]
    ):
        raise InputError(
            f"The bases contradict each other (reduced chi-square {dispersion:.3g}), but agree in "
            f"the reverse bit order; pass bit_order={'big' if is_reversed else 'qiskit'!r}."
        )
    variance_factor = pooled.variance_factor * error_factor**2
    return labels, values, dataclasses.replace(pooled, variance_factor=variance_factor)
