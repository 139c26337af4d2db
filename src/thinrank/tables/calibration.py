"""Calibration of the standard deviations on held-out errors.

The absolute errors are fitted by a gamma regression with a log link (McCullagh and Nelder, 1989),
which is then rescaled so that Gaussian 90% intervals cover 90% of the held-out entries, by the
quantile of split conformal prediction (Lei and others, 2018).
"""

import dataclasses
import math
from typing import Self

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.tables.config import CONFIG


@dataclasses.dataclass(frozen=True)
class Calibration:
    """log(std) = features @ slopes + intercepts[column], in column standard deviations."""

    slopes: FloatArray
    intercepts: FloatArray
    rmse_ratios: FloatArray
    """Each column's RMSE over the root mean square of its std. Heavy tails increase it."""

    @classmethod
    def from_errors(
        cls, features: FloatArray, columns: IndexArray, errors: FloatArray, column_count: int
    ) -> Self:
        """Fit to standardized `errors`, with `features` from `BasePredictions.combine_learners`."""
        slope_prior, intercept_prior, ratio_prior = CONFIG.calibration_prior_counts
        # The prior mean is the learners' own std, increased with the distance of extrapolation.
        prior_slopes = np.array([1, *np.zeros(features.shape[1] - 2), 0.2])
        if len(errors) < 10:
            return cls(prior_slopes, np.full(column_count, 0.5), np.ones(column_count))
        magnitudes, centered = np.abs(errors), features - features.mean(axis=0)
        covariance = np.linalg.inv(centered.T @ centered + slope_prior * np.eye(len(prior_slopes)))
        slopes, intercepts = prior_slopes.copy(), np.zeros(column_count)
        counts = np.bincount(columns, minlength=column_count)
        for _ in range(12):  # Fisher scoring, with half steps and clipped residuals.
            ratios = magnitudes / np.exp(centered @ slopes + intercepts[columns]) + 1e-30
            residuals = np.minimum(ratios * (len(ratios) / ratios.sum()), 6)
            residuals -= residuals.sum() / len(residuals)
            gradient = centered.T @ residuals - slope_prior * (slopes - prior_slopes)
            slopes += covariance @ gradient / 2
            gradient = np.bincount(columns, residuals, column_count) - intercept_prior * intercepts
            intercepts += gradient / (counts + intercept_prior) / 2
        # Each entry's influence on its intercept is removed, or the intervals would be too narrow.
        influences = residuals / (counts + intercept_prior)[columns]
        std = np.exp(features @ slopes + intercepts[columns] - influences)
        rank = min(math.ceil(0.9 * (len(errors) + 1)), len(errors)) - 1
        factor = np.partition(magnitudes / std, rank)[rank] / 1.645 + 1e-30
        intercepts, std = intercepts + np.log(factor), np.minimum(factor * std, CONFIG.max_std)
        actual, expected = (np.bincount(columns, x**2, column_count) for x in (magnitudes, std))
        mse_ratios = (actual + 1e-60) / (expected + 1e-60)
        pooled_ratio = np.average(mse_ratios.clip(max=9), weights=counts)
        shrunk = (counts * mse_ratios + ratio_prior * pooled_ratio) / (counts + ratio_prior)
        return cls(slopes, intercepts, np.sqrt(shrunk))

    def predict_std(self, features: FloatArray, columns: IndexArray) -> FloatArray:
        """Return each entry's standard deviation, relative to that of its column."""
        log_std = features @ self.slopes + self.intercepts[columns]
        return np.asarray(np.exp(log_std).clip(max=CONFIG.max_std))
