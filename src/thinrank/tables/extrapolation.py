"""The error of entries that no held-out entry resembles.

The stacking weights and the calibration are valid only within the range of the holdout. Beyond it,
each model here increases the standard deviation, and gives a pessimistic bound on it. An error
estimate counts as validated only if that bound is close to it.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.tables.config import CONFIG
from thinrank.tables.mixture_selection import sample_nonempty_rows
from thinrank.tables.power_transform import PowerTransform
from thinrank.tables.seasonality import compute_distances_to_observed, fit_seasonal_means
from thinrank.tables.splines import SplineInterpolator
from thinrank.tables.stacking import BasePredictions
from thinrank.tables.student_t_mixture import StudentTMixture


class ImputedEntries(NamedTuple):
    """Some imputed entries. Their errors are in column standard deviations."""

    rows: IndexArray
    columns: IndexArray
    means: FloatArray
    std: FloatArray
    """For intervals, so it allows for the uncertainty of `errors`."""
    errors: FloatArray
    error_bounds: FloatArray
    """The RMSE if the errors are Gaussian, and a pessimistic bound on it."""


def _compute_pair_counts(observed_mask: BoolArray) -> FloatArray:
    """Count the rows in which each pair of columns is observed."""
    indicators = observed_mask.astype(np.float32)
    return np.asarray(indicators.mT @ indicators)


def _compute_overlaps(observed_mask: BoolArray, pair_counts: FloatArray) -> FloatArray:
    """Return the observed fraction of the submatrix that links each entry's row and column."""
    counts = np.maximum(pair_counts.diagonal(axis1=-2, axis2=-1)[..., None, :], 1)
    row_counts = observed_mask.sum(axis=-1, keepdims=True)
    overlaps = observed_mask.astype(np.float32) @ (pair_counts / counts)
    return np.where(row_counts > 0, overlaps / np.maximum(row_counts, 1), 1)


@dataclasses.dataclass(frozen=True)
class OverlapExtrapolation:
    """For independent rows: entries whose column is rarely observed with those of their row.

    Under a band mask, say, their covariances follow from the factor model alone. Their standard
    deviation moves geometrically towards the column's, in proportion to the shortfall of the
    overlap and to the fraction of column pairs that are rarely observed together.
    """

    pair_counts: FloatArray
    holdout_overlap: float
    """The mean of `_compute_overlaps` over the held-out entries."""
    max_distances: tuple[float, float] = (np.inf, np.inf)

    @classmethod
    def from_masks(cls, observed_mask: BoolArray, holdout_masks: BoolArray) -> Self:
        """Measure the overlap that the folds in `holdout_masks` validate."""
        training_masks = observed_mask & ~holdout_masks
        overlaps = _compute_overlaps(training_masks, _compute_pair_counts(training_masks))
        mean = overlaps[holdout_masks].sum() / max(np.count_nonzero(holdout_masks), 1)
        return cls(_compute_pair_counts(observed_mask), max(float(mean), 1e-9))

    def adjust_entries(
        self, entries: ImputedEntries, table: FloatArray, first_row: int, _: BasePredictions
    ) -> ImputedEntries:
        """Widen the errors of `entries`. `table` holds the rows from index `first_row`."""
        indices, std = (entries.rows - first_row, entries.columns), entries.std
        overlaps = _compute_overlaps(~np.isnan(table), self.pair_counts)[indices]
        rare_fraction = np.mean(1 / (1 + self.pair_counts / CONFIG.rare_pair_count))
        exponents = rare_fraction * np.maximum(1 - overlaps / self.holdout_overlap, 0)
        ratios = np.maximum(1 / std, 1)
        widened, bound = (
            std * ratios ** np.minimum(factor * exponents, 1) for factor in CONFIG.overlap_exponents
        )
        return entries._replace(std=widened, errors=widened, error_bounds=bound)


def compute_variogram(series: FloatArray, octave_count: int) -> FloatArray:
    """Return each column's mean squared difference at the lags 1, 2, 4, ..., on axis 0.

    It is made nondecreasing. Beyond a third of the column's observed values it is extrapolated by a
    power law, whose exponent is that of the last three octaves.
    """
    counts = np.count_nonzero(~np.isnan(series), axis=0)
    logs = np.zeros((octave_count, series.shape[1]))
    for octave in range(octave_count):
        squares = (series[2**octave :] - series[: -(2**octave)]) ** 2
        pair_counts = np.count_nonzero(~np.isnan(squares), axis=0)
        measured = np.log2(np.nansum(squares, axis=0) / np.maximum(pair_counts, 1) + 1e-12)
        if not octave:
            logs[0] = measured
            continue
        start = max(octave - 4, 0)
        slope = (logs[octave - 1] - logs[start]) / max(octave - 1 - start, 1)
        is_measured = (3 * 2**octave <= counts) & (pair_counts >= 10)
        extrapolated = logs[octave - 1] + np.minimum(slope, 2)
        logs[octave] = np.where(is_measured, np.maximum(measured, logs[octave - 1]), extrapolated)
    return np.asarray(np.exp2(logs))


def _interpolate_linearly(series: FloatArray) -> FloatArray:
    """Fill the NaN of each column linearly, and with its first and last values at its ends."""
    means, _ = SplineInterpolator(is_cubic=False).predict(
        series, np.arange(len(series), dtype=float)
    )
    return np.where(np.isnan(series), means, series)


class _DriftModel(NamedTuple):
    """Each deseasonalized column is a regression on the others, plus a residual series."""

    seasonal_means: FloatArray
    coefficients: FloatArray
    predictor_weights: FloatArray
    """The importance of each row's column for predicting each column. Each column sums to 1."""
    variograms: FloatArray
    """With the axes (residual or whole series, octave, column)."""

    @classmethod
    def from_scores(cls, scores: FloatArray, periods: tuple[int, ...]) -> Self:
        """Fit to differences, since a regression of random walks on each other is spurious."""
        (row_count, size), lag = scores.shape, CONFIG.min_validated_distance
        (seasonal,) = fit_seasonal_means(scores[None], periods)
        series = scores - seasonal[np.arange(row_count) % len(seasonal)]
        filled = _interpolate_linearly(series)
        differences = series[lag:] - series[:-lag]
        count, prior_count = len(differences) + 1, CONFIG.mixture_prior_rows * size * lag
        model = StudentTMixture.from_precision(np.eye(size))
        model = dataclasses.replace(model, shrinkage=prior_count / (prior_count + count))
        transform = PowerTransform.from_table(differences, use_power=False)
        rows = transform.compute_scores(differences[sample_nonempty_rows(differences)])
        (precision,) = model.run_em(rows, CONFIG.mixture_iteration_range[1]).precisions
        slopes = np.eye(size) - precision / precision.diagonal()
        weights = slopes**2 / precision.diagonal()[:, None]
        scales = transform.std * transform.scale
        coefficients = slopes * scales / np.where(scales > 0, scales, np.inf)[:, None]
        residual, whole = (
            compute_variogram(x, row_count.bit_length() + 2)
            for x in (series - filled @ coefficients, series)
        )
        weights /= weights.sum(axis=0) + 1e-30
        return cls(seasonal, coefficients, weights, np.array([residual, whole]))

    def predict_random_walk(self, scores: FloatArray, first_row: int) -> FloatArray:
        """Return the means if the residuals are random walks. `scores` starts at `first_row`."""
        phases = np.arange(first_row, first_row + len(scores)) % len(self.seasonal_means)
        explained = self.seasonal_means[phases]
        explained = explained + _interpolate_linearly(scores - explained) @ self.coefficients
        return np.asarray(explained + _interpolate_linearly(scores - explained))

    def compute_forecast_variances(
        self, distances: FloatArray, columns: IndexArray, missing_weights: FloatArray
    ) -> FloatArray:
        """Interpolate the semivariogram at twice the `distances`.

        It moves from the residual's to the whole series' as more predictors are missing.
        """
        octaves = np.log2(2 * distances).clip(0, self.variograms.shape[1] - 1.001)
        fractions, floors = np.modf(octaves)
        lower, upper = (self.variograms[:, floors.astype(np.intp) + i, columns] for i in (0, 1))
        residual, whole = lower * (upper / lower) ** fractions / 2
        return np.asarray(residual + missing_weights * (whole - residual))


@dataclasses.dataclass(frozen=True)
class RunExtrapolation:
    """For a time series: entries further from an observed one than the held-out entries are.

    For white noise, an AR(1) process and a random walk alike, the variance of a forecast d steps
    ahead is γ(2 d), where γ is the semivariogram (Matheron, 1963), and the weight of the last value
    in that forecast is γ(2 d) / γ(d) - 1. So the stacked mean moves towards that of a random walk
    by this weight, and the growth of γ beyond `max_distances` is added to the calibrated variance.
    """

    transform: PowerTransform
    training_table: FloatArray
    periods: tuple[int, ...]
    max_distances: tuple[float, float]
    """The result of `find_validated_distances`."""

    @functools.cached_property
    def _drift_model(self) -> _DriftModel:
        scores = self.transform.compute_scores(self.training_table)
        return _DriftModel.from_scores(scores, self.periods)

    def adjust_entries(
        self,
        entries: ImputedEntries,
        table: FloatArray,
        first_row: int,
        predictions: BasePredictions,
    ) -> ImputedEntries:
        """Adjust the distant ones of `entries`. `table` holds the rows from index `first_row`."""
        limits = predictions.select_limits(self.max_distances)
        if not (is_far := predictions.distances > limits).any():
            return entries
        model, distances = self._drift_model, predictions.distances[is_far]
        rows, columns, means, std, *_ = (field[is_far] for field in entries)
        indices = rows - first_row, columns
        is_uninformed = compute_distances_to_observed(np.isnan(table)) > CONFIG.long_run_distance
        missing_weights = (is_uninformed @ model.predictor_weights)[indices]
        # The midpoint between two observed values is like a forecast over half the distance.
        factors = np.where(predictions.is_extrapolated[is_far], 1, 0.6)
        initial, halfway, final = (
            model.compute_forecast_variances(factors * x, columns, missing_weights)
            for x in (limits[is_far], distances / 2, distances)
        )
        # A ratio of 4 is a linear trend, which the base learners follow and a random walk does not.
        persistences = np.interp(final / halfway, [1, 2, 2.5, 3.5], [0, 1, 1, 0])
        persistences *= distances < len(table)  # Otherwise the window has no value to start from.
        # Near the validated distance, the holdout is better evidence than the semivariogram.
        weights = persistences * (1 - limits[is_far] / distances) ** 2
        scores = model.predict_random_walk(self.transform.compute_scores(table), first_row)[indices]
        walk_means, scales = self.transform.invert_scores(scores, np.ones(len(scores)), columns)
        steps = (walk_means - means) / np.where(scales > 0, scales, np.inf)
        variances = (1 - weights) * std**2 + weights * initial
        biases = persistences * (1 - weights) ** 2 + (1 - persistences) * weights**2
        growth = np.maximum(final - initial, 0) + biases * steps**2
        std, errors, bounds = (np.sqrt(variances + x * growth) for x in CONFIG.run_growth_factors)
        # A record cannot show a drift that is much slower than its own length.
        counts = np.count_nonzero(~np.isnan(self.training_table), axis=0)
        bounds = np.maximum(bounds, distances > counts[columns])
        adjusted = ImputedEntries(*(field.copy() for field in entries))
        adjusted.means[is_far], adjusted.std[is_far] = means + weights * steps * scales, std
        adjusted.errors[is_far], adjusted.error_bounds[is_far] = errors, bounds
        return adjusted


def find_validated_distances(held_out: BasePredictions) -> tuple[float, float]:
    """Return the largest distances that several held-out runs reach: interior, and at an end."""
    limits = []
    for is_selected in ~held_out.is_extrapolated, held_out.is_extrapolated:
        counts = np.bincount(held_out.distances[is_selected].astype(np.intp))
        reached = np.flatnonzero(counts >= CONFIG.min_distance_count)
        limits.append(float(reached.max(initial=CONFIG.min_validated_distance)))
    return limits[0], limits[1]
