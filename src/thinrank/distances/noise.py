"""A model of the noise variance on a distance, fitted to the residuals.

The variance is a function of the length, selected by quasi-likelihood (Wedderburn, 1974), times an
empirical Bayes factor for each endpoint. Noise is whatever the points do not explain, so it
includes the part of a distance that is not Euclidean.
"""

import dataclasses
from typing import Self

import numpy as np
import scipy.sparse

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.distances.config import CONFIG
from thinrank.distances.problem import Fit, StressProblem

_INTERVAL_STDS, _COVERAGE = 1.645, 0.9


def _compute_profile(lengths: FloatArray, offset: float, exponent: float) -> FloatArray:
    return np.asarray((offset**2 + lengths**2) ** exponent)


def _estimate_residual_fractions(problem: StressProblem) -> FloatArray:
    """Approximate one minus each fitted edge's leverage, from the degrees of its endpoints."""
    excess_degrees = (problem.graph.degrees - problem.dim).clip(1e-3)
    odds = problem.is_free * problem.dim / excess_degrees
    fractions = 1 / (1 + odds[problem.graph.edges[problem.is_fitted]].sum(axis=1))
    return np.asarray(np.minimum(fractions * problem.residual_dof / fractions.sum(), 1))


def _shrink_point_factors(
    edges: IndexArray, ratios: FloatArray, weights: FloatArray, count: int
) -> tuple[FloatArray, FloatArray]:
    """Shrink each point's mean of `ratios` to one, by the moments of a random-effects model.

    Also return the product of each edge's two factors, with that edge left out of both.
    """

    def sum_by_point(values: FloatArray) -> FloatArray:
        return np.bincount(edges.ravel(), np.repeat(values, 2), count)

    deviations = weights * (ratios - 1)
    sums, totals = sum_by_point(deviations), sum_by_point(weights)
    # The covariance of two edges that share a point is the variance between points.
    pair_total = np.sum(totals**2 - sum_by_point(weights**2))
    between = max(np.sum(sums**2 - sum_by_point(deviations**2)) / max(pair_total, 1), 0)
    within = np.average((ratios - 1) ** 2, weights=weights) + 1e-300

    def shrink_means(sums: FloatArray, totals: FloatArray) -> FloatArray:
        return np.asarray(1 + between * sums / (between * totals + within))

    held_out = shrink_means(sums[edges] - deviations[:, None], totals[edges] - weights[:, None])
    return shrink_means(sums, totals), held_out.prod(axis=1)


def _compute_correlation_score(
    edges: IndexArray, lengths: FloatArray, residuals: FloatArray, count: int
) -> float:
    """Compute a z-score of the correlation between the residuals of nearly coincident edges.

    Edge (i, k) is paired with (j, k), where j is the nearest neighbor of i. Independent noise makes
    the score slightly negative; a detour that both edges take makes it positive.
    """
    sources, targets = np.concatenate([edges, edges[:, ::-1]]).T
    lengths, residuals = np.tile(lengths, 2), np.tile(residuals, 2)
    min_lengths, nearest = np.full(count, np.inf), np.arange(count)
    np.minimum.at(min_lengths, sources, lengths)
    is_shortest = lengths == min_lengths[sources]
    nearest[sources[is_shortest]] = targets[is_shortest]
    is_duplicate = (nearest[nearest] == np.arange(count)) & (nearest <= np.arange(count))
    matrix = scipy.sparse.csr_array((residuals, (sources, targets)), (count, count))
    products = (matrix[~is_duplicate] * matrix[nearest[~is_duplicate]]).data
    return float(products.sum() / (np.linalg.norm(products) + 1e-300))


@dataclasses.dataclass(frozen=True)
class NoiseModel:
    """The variance `scale * (offset² + length²) ** exponent * factors[i] * factors[j]`."""

    scale: float
    offset: float
    exponent: float
    factors: FloatArray
    interval_factor: float
    """Scales the variance so that 1.645 standard deviations hold 90% of the residuals."""
    is_correlated: bool
    """Whether the residuals show that the distances are systematically not Euclidean."""

    @classmethod
    def from_fit(cls, problem: StressProblem, fit: Fit) -> Self:
        """Fit the model to the residuals of `fit`."""
        count, dof = len(fit.points), problem.residual_dof
        if dof < CONFIG.min_noise_model_dof or problem.is_exact(fit):
            return cls(problem.estimate_noise_std(fit) ** 2, 0, 0, np.ones(count), 1, False)
        residuals = problem.graph.compute_residuals(fit.points)[problem.is_fitted]
        edges = problem.graph.edges[problem.is_fitted]
        lengths = problem.graph.lengths[problem.is_fitted] - residuals
        fractions = _estimate_residual_fractions(problem)

        def standardize_residuals(variances: FloatArray) -> tuple[FloatArray, FloatArray]:
            """Return the squared residuals over their expectations, and those expectations."""
            # A residual is part of its own edge's noise, plus noise from the adjacent edges.
            expected = fractions * (fractions * variances + (1 - fractions) * variances.mean())
            expected *= fit.stress / expected.sum()
            return residuals**2 / expected, expected

        deviances, dispersions = [], []
        for offset, exponent, _ in CONFIG.noise_profiles:
            ratios, expected = standardize_residuals(_compute_profile(lengths, offset, exponent))
            mean_ratio = np.average(ratios, weights=fractions)
            deviances.append(fractions @ np.log(expected * mean_ratio))
            dispersions.append(np.average((ratios / mean_ratio - 1) ** 2, weights=fractions) / 2)
        priors = np.array(CONFIG.noise_profiles)[:, 2]
        scores = np.array(deviances) / max(min(dispersions), 1) - 2 * np.log(priors)
        offset, exponent, _ = CONFIG.noise_profiles[scores.argmin()]

        variances = _compute_profile(lengths, offset, exponent)
        ratios, _ = standardize_residuals(variances)
        ratios /= np.average(ratios, weights=fractions)
        factors, held_out_factors = _shrink_point_factors(edges, ratios, fractions, count)
        variances *= held_out_factors
        ratios, _ = standardize_residuals(variances)
        quantile = np.quantile(ratios, _COVERAGE, method="inverted_cdf", weights=fractions)
        credibility = dof / (dof + CONFIG.interval_prior_dof)
        interval_factor = float(quantile / _INTERVAL_STDS**2) ** credibility
        scale = fit.stress / (fractions @ variances)
        score = _compute_correlation_score(edges, lengths, np.sign(residuals) * ratios**0.25, count)
        is_correlated = score > CONFIG.max_correlation_score
        return cls(float(scale), offset, exponent, factors, interval_factor, is_correlated)

    def compute_variances(
        self, rows: IndexArray, cols: IndexArray, lengths: FloatArray
    ) -> FloatArray:
        """Compute the noise variance on the distances `lengths` from `rows` to `cols`."""
        profile = _compute_profile(lengths, self.offset, self.exponent)
        return np.asarray(self.factors[rows] * self.factors[cols] * self.scale * profile)
