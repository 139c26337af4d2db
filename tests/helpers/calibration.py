"""Problems that depart from the planted model, and scores of the error estimates on them."""

from typing import NamedTuple

import numpy as np

import thinrank as tr

INTERVAL_STDS = 1.645  # The half width of a Gaussian 90% interval.
EXACT_ERROR = 1e-5  # Relative to the data's standard deviation; below it only rounding is left.

SPECTRA = {
    "rank 3": lambda index: 1.0 * (index <= 3),
    "1/k": lambda index: 1 / index,
    "1/k^1.5": lambda index: index**-1.5,
}
MASKS = "uniform", "band", "staircase", "skewed"
NOISES = "none", "white", "heavy-tailed", "unequal"


class Score(NamedTuple):
    """One problem's result. `error` and `estimate` are relative to the data's std."""

    error: float
    estimate: float
    coverage: float
    is_reliable: bool

    @property
    def is_exact(self):
        return max(self.error, self.estimate) < EXACT_ERROR

    @property
    def ratio(self):
        """The estimate over the error, or 1 if both are at the level of rounding."""
        return 1.0 if self.is_exact else self.estimate / max(self.error, 1e-300)


def compute_rms(values):
    return float(np.sqrt(np.mean(np.abs(values) ** 2)))


def sample_matrix(rng, shape, spectrum):
    """Random orthonormal factors, the named singular values, and a mean square of one."""
    size = min(shape)
    left, right = (np.linalg.qr(rng.standard_normal((length, size))).Q for length in shape)
    matrix = left * SPECTRA[spectrum](np.arange(1.0, size + 1)) @ right.T
    return matrix / compute_rms(matrix)


def sample_observed_mask(rng, shape, kind):
    """Each kind observes from a third to a half of the entries."""
    rows, cols = np.meshgrid(*((np.arange(n) + 0.5) / n for n in shape), indexing="ij", sparse=True)
    if kind == "band":
        return np.abs(rows - cols) < 0.25
    if kind == "staircase":  # Five cohorts of rows, each observed for longer than the next.
        return cols < (5 - np.floor(5 * rows)) ** 1.5 / 5**1.5 * 0.85 + 0.15
    if kind == "skewed":
        row_rates, col_rates = (rng.lognormal(0, 0.6, size) for size in ((shape[0], 1), shape[1]))
        return rng.random(shape) < 0.35 * row_rates * col_rates
    return rng.random(shape) < 0.4


def sample_noise(rng, shape, kind, std=0.15):
    """Unequal noise has a lognormal scale along the last axis."""
    if kind == "heavy-tailed":
        return std * rng.standard_t(4, shape) / np.sqrt(2)
    scales = rng.lognormal(0, 0.6, shape[-1]) if kind == "unequal" else np.ones(1)
    return (kind != "none") * std * scales / compute_rms(scales) * rng.standard_normal(shape)


def sample_completion_case(rng, shape, spectrum, mask, noise):
    """Return the values that would be observed everywhere, and the mask of the observed ones."""
    values = sample_matrix(rng, shape, spectrum) + sample_noise(rng, shape, noise)
    return values, sample_observed_mask(rng, shape, mask)


def score_errors(errors, std, estimate, is_reliable, data_std):
    is_inexact = np.maximum(np.abs(errors), std) >= EXACT_ERROR * data_std
    is_covered = np.abs(errors) <= INTERVAL_STDS * std
    coverage = float(np.mean(is_covered[is_inexact] if is_inexact.any() else is_covered))
    return Score(compute_rms(errors) / data_std, estimate / data_std, coverage, bool(is_reliable))


def score_completion(values, observed_mask, **options):
    """Complete one matrix, and score it on the entries that were hidden and then imputed."""
    result = tr.complete(np.where(observed_mask, values, np.nan), **options)
    errors = result.matrix - values
    is_scored = ~observed_mask & ~np.isnan(errors)
    data_std = np.sqrt(np.nanmean(np.nanvar(values, axis=0)))
    score = score_errors(
        errors[is_scored], result.std[is_scored], result.error_estimate, result.reliable, data_std
    )
    return score, result
