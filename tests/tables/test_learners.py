import numpy as np
import pytest
import scipy.interpolate
import scipy.optimize
import scipy.stats

from tests.helpers.sensors import generate_mixture_rows, generate_sensor_series, mask_random_runs
from thinrank.tables.autoregression import VectorAutoregression
from thinrank.tables.conditioning import RowConditioner
from thinrank.tables.config import CONFIG
from thinrank.tables.extrapolation import _DriftModel, compute_variogram
from thinrank.tables.holdout import sample_holdout_mask
from thinrank.tables.mixture_selection import train_mixtures
from thinrank.tables.splines import SplineInterpolator
from thinrank.tables.stacking import solve_simplex_weights
from thinrank.tables.student_t_mixture import StudentTMixture


def standardize_columns(table):
    return (table - np.nanmean(table, axis=0)) / np.nanstd(table, axis=0)


@pytest.mark.parametrize("uses_covariance", [False, True])
@pytest.mark.parametrize("component_count", [1, 18])
def test_conditional_moments_match_schur_complement(rng, uses_covariance, component_count):
    size = 37  # More than two SIMD chunks.
    roots = rng.normal(size=(2, component_count, size, 45))
    covariances, means = roots @ roots.mT, rng.normal(size=(2, component_count, size))
    missing_mask = rng.random((2, 7, size)) < np.linspace(0, 1, 7)[:, None]
    rows = np.where(missing_mask, np.nan, rng.normal(size=missing_mask.shape))
    weights = rng.random((2, component_count, 7)).round(1)
    conditioner = RowConditioner(missing_mask, uses_covariance)
    matrices = covariances if uses_covariance else np.linalg.inv(covariances)
    actual = conditioner.compute_conditionals(rows, means, matrices, None)

    sums, variances = np.zeros_like(covariances), np.zeros(rows.shape)
    for table, component, row in np.ndindex(weights.shape):
        covariance, is_observed = covariances[table, component], ~missing_mask[table, row]
        deviation = (rows[table, row] - means[table, component])[is_observed]
        block, index = covariance[np.ix_(is_observed, is_observed)], (table, component, row)
        gain = covariance[:, is_observed] @ np.linalg.inv(block)
        np.testing.assert_allclose(actual.deviations[index], gain @ deviation, atol=1e-9)
        distance = deviation @ np.linalg.solve(block, deviation)
        assert actual.squared_distances[index] == pytest.approx(distance, abs=1e-9)
        offset = 0 if uses_covariance else np.linalg.slogdet(covariance).logabsdet
        log_determinant = np.linalg.slogdet(block).logabsdet
        assert actual.log_determinants[index] + offset == pytest.approx(log_determinant, abs=1e-9)
        conditional = weights[index] * (covariance - gain @ covariance[is_observed])
        sums[table, component] += conditional
        variances[table, row] += conditional.diagonal()
    for moments, expected in ("covariance_sums", sums), ("variances", variances):
        actual_moments = conditioner.sum_moments(matrices, weights, moments)
        np.testing.assert_allclose(actual_moments, expected, atol=1e-8)


@pytest.mark.parametrize("missing_fraction", [0.2, 0.7])
def test_mixture_means_match_student_t_posterior(rng, missing_fraction):
    rows = standardize_columns(
        mask_random_runs(rng, generate_mixture_rows(rng, 90), missing_fraction)
    )
    model = StudentTMixture.from_precision(np.eye(8)).run_em(rows, 3).split_component(rows, 5, rng)
    rows = rows[~np.isnan(rows).all(axis=1)][:10]
    for row, actual in zip(rows, model.predict(rows)[0], strict=True):
        is_observed, densities, means = ~np.isnan(row), [], []
        for mean, covariance in zip(model.means, model.covariances, strict=True):
            block = covariance[np.ix_(is_observed, is_observed)]
            distribution = scipy.stats.multivariate_t(mean[is_observed], block, CONFIG.mixture_dof)
            densities.append(distribution.pdf(row[is_observed]))
            solution = np.linalg.solve(block, (row - mean)[is_observed])
            means.append(mean + covariance[:, is_observed] @ solution)
        weights = np.exp(model.log_weights) * densities
        weights *= weights > CONFIG.min_responsibility * weights.max()
        np.testing.assert_allclose(actual, weights @ np.array(means) / weights.sum(), atol=1e-9)


def test_stacked_autoregressions_predict_like_separate_ones(rng):
    scores = standardize_columns(mask_random_runs(rng, generate_sensor_series(rng, 100, 3)))[None]
    models = [
        VectorAutoregression.from_scores(scores, (24,), is_reversed).run_em(scores, 3, rng)
        for is_reversed in (False, True)
    ]
    actual, _ = VectorAutoregression.concatenate_stacks(models).predict(scores.repeat(2, axis=0), 0)
    expected = [model.predict(scores, 0)[0][0] for model in models]
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("is_cubic", [False, True])
def test_splines_match_scipy(rng, is_cubic):
    times = rng.uniform(0.5, 2, 30).cumsum()
    scores = mask_random_runs(rng, rng.normal(size=(30, 6)), 0.3)
    scores[:3, 0] = scores[-2:, 1] = scores[:, 2] = scores[1:, 3] = scores[4:, 4] = np.nan
    scores[0, 3:5] = 1
    means, variances = SplineInterpolator(is_cubic).predict(scores, times)
    assert (variances > 0).all()
    for column, actual in zip(scores.T, means.T, strict=True):
        is_missing = np.isnan(column)
        knots, values, queries = times[~is_missing], column[~is_missing], times[is_missing]
        expected = np.interp(queries, knots, values) if len(knots) else 0
        if is_cubic and len(knots) >= 5:
            spline = scipy.interpolate.CubicSpline(knots, values, bc_type="natural")
            clipped = queries.clip(knots[0], knots[-1])
            expected = spline(clipped) + spline(clipped, 1) * (queries - clipped)
        np.testing.assert_allclose(actual[is_missing], expected, atol=1e-10)


def test_simplex_weights_match_nonnegative_least_squares(rng):
    errors = rng.normal(size=(300, 1, 12)) * rng.uniform(0.5, 2, (300, 9, 1))
    errors += rng.normal(size=errors.shape) * rng.uniform(0.05, 1, (300, 9, 1))
    moments = errors @ errors.mT
    for matrix, actual in zip(moments, solve_simplex_weights(moments), strict=True):
        cholesky = np.linalg.cholesky(matrix)
        expected, _ = scipy.optimize.nnls(cholesky.T, np.linalg.solve(cholesky, np.ones(9)))
        np.testing.assert_allclose(actual, expected / expected.sum(), atol=1e-6)


def test_flexible_mixtures_are_trained_only_where_they_help(rng):
    def train_models(table):
        scores = standardize_columns(mask_random_runs(rng, table))
        mask = sample_holdout_mask(np.isnan(scores), ~np.isnan(scores), 0, rng)
        return train_mixtures(scores, mask[None], [3, 9], rng)

    noise_models = train_models(rng.normal(size=(1500, 12)))
    assert all(model.component_count == 1 and model.iterations < 12 for model in noise_models)
    assert 3 in [model.component_count for model in train_models(generate_mixture_rows(rng, 900))]


def test_holdout_of_truncated_rows_truncates_other_rows(rng):
    lengths = rng.choice([4, 10, 20], 600)
    missing_mask = np.arange(20) >= lengths[:, None]
    holdout_mask = sample_holdout_mask(missing_mask, ~missing_mask, 0, rng)
    remaining = ~missing_mask & ~holdout_mask
    assert holdout_mask.sum() > 300
    assert np.isin(remaining.sum(axis=1), [4, 10, 20]).all()


def test_variogram_of_random_walk_is_linear_beyond_its_length(rng):
    walks = rng.normal(size=(500, 200)).cumsum(axis=0)
    actual = np.median(compute_variogram(mask_random_runs(rng, walks), 10), axis=1)
    np.testing.assert_allclose(actual, 2.0 ** np.arange(10), rtol=0.5)


def test_drift_model_recovers_regression_of_random_walk_steps(rng):
    truth = (rng.normal(size=(2000, 1)) + 0.5 * rng.normal(size=(2000, 5))).cumsum(axis=0)
    data = truth.copy()
    data[:50, 0] = np.nan
    actual = _DriftModel.from_scores(data, ()).predict_random_walk(data, 0)[:50, 0]
    explained = truth[:, 1:].sum(axis=1) / 4.25  # The conditional mean of a step is linear.
    np.testing.assert_allclose(actual, explained[:50] + truth[50, 0] - explained[50], atol=0.7)
