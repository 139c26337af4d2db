"""The sampling noise of Pauli expectations: independent, binomial, or multinomial within bases.

Variances of counted data are smoothed by the adjustment of Agresti and Coull (1998), so that they
stay positive when all outcomes are equal.
"""

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Protocol

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.operators.pauli import apply_walsh_hadamard

PSEUDOCOUNT = 4  # Two of each sign.
_MAX_INFERRED_SHOTS = 10**6
_COUNT_TOLERANCE = 1e-6  # The distance from an integer that floating-point error can explain.


class Noise(Protocol):
    """The covariance of the errors in a vector of expectations."""

    @property
    def nominal_variances(self) -> FloatArray:
        """Variances for weighting, which do not depend on the errors themselves."""

    @property
    def variances(self) -> FloatArray:
        """An unbiased estimate of each expectation's variance."""

    @property
    def jackknife_factors(self) -> FloatArray | float:
        """The shot counts over one less, by which leaving out a shot scales the others' weight."""

    def compute_variance(self, coefficients: FloatArray) -> FloatArray:
        """Compute the variance of each row of `coefficients` times the expectations."""

    def sample_errors(self, rng: np.random.Generator, count: int) -> FloatArray:
        """Draw `count` rows of Gaussian errors with this covariance."""


def _compute_smoothing(group_variances: FloatArray, shots: FloatArray) -> FloatArray:
    """Return the weight of the pseudocounts, from the effective shot count of each row."""
    total = group_variances.sum(axis=-1, keepdims=True)
    fractions = group_variances / (total + 1e-300)
    inverse_shots = np.sum(fractions**2 / shots, axis=-1, keepdims=True)
    return np.asarray(PSEUDOCOUNT * inverse_shots / (1 + PSEUDOCOUNT * inverse_shots))


@dataclasses.dataclass(frozen=True)
class GaussianNoise:
    """Independent errors whose variances are given."""

    nominal_variances: FloatArray
    variances: FloatArray
    jackknife_factors: float = 1.0

    def compute_variance(self, coefficients: FloatArray) -> FloatArray:
        """See `Noise.compute_variance`."""
        return np.asarray(coefficients**2 @ self.variances)

    def sample_errors(self, rng: np.random.Generator, count: int) -> FloatArray:
        """See `Noise.sample_errors`."""
        return np.asarray(rng.standard_normal((count, len(self.variances))) * self.variances**0.5)


@dataclasses.dataclass(frozen=True)
class BinomialNoise:
    """Independent expectations, each the mean of `shots` outcomes of ±1."""

    shots: FloatArray
    variances: FloatArray

    @property
    def nominal_variances(self) -> FloatArray:
        """See `Noise.nominal_variances`."""
        return 1 / self.shots

    @property
    def jackknife_factors(self) -> FloatArray:
        """See `Noise.jackknife_factors`."""
        return np.asarray(self.shots / (self.shots - 1).clip(1))

    def compute_variance(self, coefficients: FloatArray) -> FloatArray:
        """See `Noise.compute_variance`."""
        nominal = coefficients**2 / self.shots
        retained = (1 - _compute_smoothing(nominal, self.shots)) ** 2
        variances = retained * coefficients**2 * self.variances + (1 - retained) * nominal
        return np.asarray(variances.sum(axis=-1))

    def sample_errors(self, rng: np.random.Generator, count: int) -> FloatArray:
        """See `Noise.sample_errors`."""
        return np.asarray(rng.standard_normal((count, len(self.shots))) * self.variances**0.5)


def estimate_binomial_variances(
    values: FloatArray, shots: FloatArray, fitted: FloatArray
) -> FloatArray:
    """Estimate the variances without bias. A single shot has none, so `fitted` supplies it."""
    unbiased = (1 - values**2) / (shots - 1).clip(1)
    return np.asarray(np.where(shots >= 2, unbiased, 1 - fitted**2).clip(0))


@dataclasses.dataclass(frozen=True)
class BasisCounts:
    """Outcome counts by basis, and the label that each parity of a basis's bits measures."""

    histograms: FloatArray
    """(basis_count, outcome_count)."""
    is_measured: BoolArray
    """Shaped like `histograms`: whether that parity is among the labels."""
    label_indices: IndexArray
    """For each true entry of `is_measured`."""
    label_shots: FloatArray
    variance_factor: float
    """Above 1 if the bases disagree by more than shot noise, and 0 for exact probabilities."""

    def scatter(self, values: FloatArray) -> FloatArray:
        """Arrange rows of one value per label as (count, basis_count, outcome_count)."""
        output = np.zeros((len(values), *self.is_measured.shape))
        output[:, self.is_measured] = values[:, self.label_indices]
        return output


@dataclasses.dataclass(frozen=True)
class MultinomialNoise:
    """Expectations pooled over bases. Those that share a basis share its shots."""

    counts: BasisCounts
    values: FloatArray
    fitted: FloatArray
    """The expectations of the reconstructed state."""

    @functools.cached_property
    def _shots(self) -> FloatArray:
        return np.asarray(self.counts.histograms.sum(axis=1))

    @functools.cached_property
    def _fitted_probabilities(self) -> FloatArray:
        parities = self.counts.scatter(self.fitted[None])[0]
        parities[:, 0] = 1
        probabilities = apply_walsh_hadamard(parities).clip(0)
        return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))

    @property
    def nominal_variances(self) -> FloatArray:
        """See `Noise.nominal_variances`."""
        return self.counts.variance_factor / self.counts.label_shots

    @property
    def jackknife_factors(self) -> FloatArray:
        """See `Noise.jackknife_factors`."""
        return np.asarray(self.counts.label_shots / (self.counts.label_shots - 1).clip(1))

    @functools.cached_property
    def variances(self) -> FloatArray:
        """See `Noise.variances`."""
        variances = estimate_binomial_variances(self.values, self.counts.label_shots, self.fitted)
        return variances * self.counts.variance_factor

    def compute_variance(self, coefficients: FloatArray) -> FloatArray:
        """See `Noise.compute_variance`. It sums the sample variance of each basis's shots."""
        shots, has_variance = self._shots, self._shots >= 2
        # Mitigated counts may be negative.
        observed = (positive := self.counts.histograms.clip(0)) / positive.sum(1, keepdims=True)
        probabilities = np.where(has_variance[:, None], observed, self._fitted_probabilities)
        # What one shot adds to the linear combination, for each basis and outcome.
        terms = apply_walsh_hadamard(self.counts.scatter(coefficients / self.counts.label_shots))
        squares = terms**2
        means, uniform = np.einsum("cbo,bo->cb", terms, probabilities), squares.mean(axis=2)
        variances = np.einsum("cbo,bo->cb", squares, probabilities) - means**2
        variances *= np.where(has_variance, shots / (shots - 1).clip(1), 1)
        smoothing = _compute_smoothing(shots * uniform, shots)
        smoothed = (1 - smoothing) * (variances + smoothing * means**2) + smoothing * uniform
        return np.asarray(smoothed @ shots * self.counts.variance_factor)

    def sample_errors(self, rng: np.random.Generator, count: int) -> FloatArray:
        """See `Noise.sample_errors`. Fitted probabilities keep them independent of the counts."""
        counts, probabilities = self.counts, self._fitted_probabilities
        errors = rng.standard_normal((count, *probabilities.shape))
        errors *= np.sqrt(probabilities * self._shots[:, None] * counts.variance_factor)
        errors -= probabilities * errors.sum(axis=2, keepdims=True)
        parities = apply_walsh_hadamard(errors)[:, counts.is_measured]
        totals = [np.bincount(counts.label_indices, row) for row in parities]
        return np.asarray(totals / counts.label_shots)


def compute_nominal_variances(values: FloatArray, stds: FloatArray) -> FloatArray:
    """Return variances without the part of their spread that shot noise ties to `values`.

    A binomial variance falls as its expectation nears ±1, so weights from it favour the errors
    that point outwards. Dividing by 1 - value², but not beyond the median, removes that bias.
    """
    variances, shot_variances = stds**2, 1 - values**2
    rescaled = np.divide(
        variances, shot_variances, out=np.full(len(stds), np.inf), where=shot_variances > 1e-9
    )
    is_usable = (variances > 0) & (shot_variances > 1e-9)
    median = np.median(rescaled[is_usable] if is_usable.any() else variances[variances > 0])
    return np.asarray(np.maximum(variances, np.minimum(rescaled, median)))


def _is_integer(values: FloatArray) -> BoolArray:
    return np.asarray(np.abs(values - values.round()) < _COUNT_TOLERANCE)


def find_shots_from_errors(values: FloatArray, stds: FloatArray) -> FloatArray | None:
    """Return the shot counts, if `stds` are 1/√shots or binomial, and `values` fit them."""
    if not (is_usable := (stds > 0) & (np.abs(values) < 1)).any() or np.abs(values).max() > 1:
        return None
    variances = stds[is_usable] ** 2
    binomial = (1 - values[is_usable] ** 2) / variances
    for candidate in 1 / variances, binomial, binomial + 1:
        shots = np.full(len(values), np.sort(candidate)[len(candidate) // 2])
        shots[is_usable] = candidate
        counts = shots * (1 + values) / 2
        if shots.max() > _MAX_INFERRED_SHOTS**1.5 or shots.min() < 0.5:
            continue
        if _is_integer(shots).all() and _is_integer(counts).all():
            # Values rounded to a few decimals are multiples of a count too, but with a common one.
            divisor = np.gcd.reduce(np.r_[counts, shots].round().astype(np.int64))
            return shots.round() if divisor < 5 else None
    return None


def find_common_shots(values: FloatArray) -> int | None:
    """Return the least shot count of which all `values` can be means, if it is at most 10⁶."""
    frequencies, shots = (1 + values) / 2, 1
    if np.abs(values).max() > 1:
        return None
    while not (is_counted := _is_integer(frequencies * shots)).all():
        fraction = Fraction(frequencies[is_counted.argmin()]).limit_denominator(_MAX_INFERRED_SHOTS)
        previous, shots = shots, math.lcm(shots, fraction.denominator)
        if shots == previous or shots > _MAX_INFERRED_SHOTS:
            return None
    return shots
