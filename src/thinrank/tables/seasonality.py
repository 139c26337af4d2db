"""Period detection and seasonal means, for series with missing values.

Candidate periods are peaks of the periodogram (Schuster, 1898). They are compared by
leave-one-cycle-out cross-validation of the seasonal means.
"""

__lazy_modules__ = ["scipy.fft", "scipy.ndimage"]

import functools
import math

import numpy as np
import scipy.fft
import scipy.ndimage

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.tables.config import CONFIG


def _measure_neighbor_distances(missing_mask: BoolArray) -> tuple[IndexArray, IndexArray]:
    """Return the distances to the previous and to the next observed entry, along axis -2.

    Where there is none, the distance is at least the row count.
    """
    row_count = missing_mask.shape[-2]
    rows = np.arange(row_count, dtype=np.int32)[:, None]
    previous = np.maximum.accumulate(np.where(missing_mask, -row_count, rows), axis=-2)
    following = np.where(missing_mask, 2 * row_count, rows)[..., ::-1, :]
    following = np.minimum.accumulate(following, axis=-2)[..., ::-1, :]
    return np.asarray(rows - previous), np.asarray(following - rows)


def compute_distances_to_observed(missing_mask: BoolArray) -> FloatArray:
    """Return the distance in rows from each entry to the nearest observed one in its column."""
    return np.asarray(np.minimum(*_measure_neighbor_distances(missing_mask)), np.float32)


def interpolate_with_taper(scores: FloatArray) -> FloatArray:
    """Interpolate each column linearly, with a Gaussian taper to zero inside long runs."""
    missing_mask, (row_count, column_count) = np.isnan(scores), scores.shape[-2:]
    filled, indices = np.where(missing_mask, 0, scores).ravel(), np.flatnonzero(missing_mask)
    before, after = (x.ravel()[indices] for x in _measure_neighbor_distances(missing_mask))
    previous, following = (
        filled.take(indices + column_count * offsets.astype(np.intp), mode="clip")
        for offsets in (-before, after)
    )
    fractions = np.where(before >= row_count, 1, (after < row_count) * before / (before + after))
    distances = np.minimum(before, after)
    tapers = np.exp(-((distances / (2 * CONFIG.long_run_distance)) ** 2)) * (distances < row_count)
    filled[indices] = tapers * (previous * (1 - fractions) + following * fractions)
    return filled.reshape(scores.shape)


@functools.cache
def _build_gaussian_window(bandwidth: float) -> FloatArray:
    radius = round(4 * bandwidth)
    window = np.exp(-((np.arange(-radius, radius + 1) / bandwidth) ** 2) / 2)
    return np.asarray(window / window.sum())


def smooth_series(values: FloatArray, bandwidth: float) -> FloatArray:
    """Smooth `values` of shape (series, time), and append an axis of columns."""
    smoothed: FloatArray = scipy.ndimage.correlate1d(values, _build_gaussian_window(bandwidth))
    return smoothed[..., None]


def _fold_cycles(scores: FloatArray, period: int) -> tuple[FloatArray, FloatArray]:
    """Return the zero-filled scores and their observed mask, as (..., cycle, phase, column)."""
    *batch_shape, row_count, column_count = scores.shape
    cycle_count = math.ceil(row_count / period)
    padded = np.full((*batch_shape, cycle_count * period, column_count), np.nan, np.float32)
    padded[..., :row_count, :] = scores
    cycles = padded.reshape(*batch_shape, cycle_count, period, column_count)
    observed_mask = ~np.isnan(cycles)
    return np.where(observed_mask, cycles, 0), observed_mask


def _denoise_means(means: FloatArray, noise_variances: FloatArray) -> FloatArray:
    """Shrink the singular values of the low-pass and high-pass parts of `means` by Wiener gains."""
    bandwidth, size = 1 + means.shape[1] / 200, max(means.shape[1:])
    low_pass = scipy.ndimage.gaussian_filter1d(means, bandwidth, axis=1, mode="wrap")
    denoised = np.zeros_like(means)
    for band, noise_fraction in (low_pass, 0.3), (means - low_pass, 1):
        eigenvalues, eigenvectors = np.linalg.eigh(band.mT @ band)
        power = eigenvalues.clip(0)
        gains = power / (power + noise_fraction * noise_variances[:, None] * size + 1e-30)
        denoised += band @ (eigenvectors * gains[:, None]) @ eigenvectors.mT
    return denoised


def fit_seasonal_means(scores: FloatArray, periods: tuple[int, ...]) -> FloatArray:
    """Return the mean row at each phase, for each of a stack of series.

    The `periods` are additive, and each divides the next.
    """
    observed_mask, axes = ~np.isnan(scores), (1, 2, 3)
    sums = np.where(observed_mask, scores, 0).sum(axis=1, dtype=float, keepdims=True)
    seasonal = sums / np.maximum(observed_mask.sum(axis=1, keepdims=True), 1)
    for period in periods:
        seasonal = np.tile(seasonal, (period // seasonal.shape[1], 1))
        values, observed_mask = _fold_cycles(scores, period)
        values, counts = (values - seasonal[:, None]) * observed_mask, observed_mask.sum(axis=1)
        means = values.sum(axis=1) / counts.clip(1)
        # The noise variance comes from first differences, which exclude slow drift.
        pair_mask = observed_mask[:, :, 1:] & observed_mask[:, :, :-1]
        differences = np.diff(values - means[:, None], axis=2) * pair_mask
        variances = np.sum(differences**2, axes) / np.maximum(2 * pair_mask.sum(axes), 1)
        variances /= np.maximum(counts.mean(axis=(1, 2)) - 1, 0.5)
        seasonal = seasonal + _denoise_means(means, variances)
    return np.asarray(seasonal, np.float32)


def _cross_validate_period(scores: FloatArray, period: int) -> float:
    """Return the MSE of predicting each entry by the mean of the other cycles at its phase."""
    values, observed_mask = _fold_cycles(scores, period)
    predictions = (values.sum(axis=0) - values) / (observed_mask.sum(axis=0) - observed_mask + 0.5)
    squared_error = np.sum(((values - predictions) * observed_mask) ** 2, dtype=float)
    return float(squared_error / max(observed_mask.sum(), 1))


def _compute_seasonal_gain(scores: FloatArray, period: int, base_period: int = 1) -> float:
    """Return the relative reduction in cross-validated MSE from `base_period` to `period`.

    A moving average is subtracted first. Without a base period, the gain is weighted by the
    standard deviation that remains, so that different windows are comparable.
    """
    if not 2 <= period <= len(scores) / CONFIG.min_cycle_count:
        return -np.inf
    observed_mask = ~np.isnan(scores)
    sums, counts = (
        scipy.ndimage.uniform_filter1d(array, 2 * period + 1, axis=0, mode="constant")
        for array in (np.where(observed_mask, scores, 0), observed_mask.astype(scores.dtype))
    )
    detrended = scores - sums / counts.clip(1e-3)
    base_mse, mse = (_cross_validate_period(detrended, p) for p in (base_period, period))
    return (base_mse - mse) / (base_mse + 1e-30) * (1 if base_period > 1 else float(base_mse**0.5))


def _find_candidate_periods(scores: FloatArray) -> set[int]:
    """Return periods near the three highest and the three most prominent periodogram peaks."""
    length = scipy.fft.next_fast_len(4 * len(scores), real=True)
    spectra = scipy.fft.rfft(interpolate_with_taper(scores), length, axis=0)
    power = np.sum(np.abs(spectra) ** 2, axis=1)
    is_peak = power == scipy.ndimage.maximum_filter1d(power, 9)
    is_peak[: int(0.9 * CONFIG.min_cycle_count * length / len(scores))] = False
    background = scipy.ndimage.median_filter(np.pad(power, 40, "reflect"), 81)[40:-40]
    peaks = np.flatnonzero(is_peak & (power > 5 * background))
    heights = power[peaks], power[peaks] / (background[peaks] + 1e-30)
    periods = length / peaks[np.argsort(np.negative(heights))[:, :3].ravel()]
    # A peak may be a harmonic, and the frequency resolution is coarse for long periods.
    multiples = np.multiply.outer(periods, [1, 2, 3]).ravel()
    return {round(p) + offset for p in multiples for offset in (-1, 0, 1) if offset == 0 or p > 30}


def find_periods(
    scores: FloatArray, calendar_periods: list[int], *, is_ordered: bool
) -> tuple[int, ...]:
    """Return the fundamental period, if any, and a multiple of it if that improves the fit.

    `calendar_periods` are additional candidates. The threshold is lower if `is_ordered`.
    """
    scores, min_gain = scores.astype(np.float32), CONFIG.min_seasonal_gain
    candidates = sorted({*calendar_periods, *_find_candidate_periods(scores)} - {0})
    gains = {period: _compute_seasonal_gain(scores, period) for period in candidates}
    if not gains or max(gains.values()) < min_gain / (4 if is_ordered else 1):
        return ()
    best = max(gains, key=gains.__getitem__)
    period = min(p for p in gains if best % p == 0 and gains[p] > 0.7 * gains[best])
    multiples = [
        multiple
        for multiple in {best, 7 * period}
        if multiple > period and _compute_seasonal_gain(scores, multiple, period) > 3 * min_gain
    ]
    return period, *multiples[:1]
