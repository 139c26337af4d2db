import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.impute import KNNImputer
from threadpoolctl import threadpool_limits

import thinrank as tr
from tests.helpers.sensors import (
    compute_imputation_rmse,
    generate_ar1_series,
    generate_mixture_rows,
    generate_sensor_series,
    interpolate_linearly,
    mask_random_runs,
)
from thinrank.tables import model, partitioning, pipeline
from thinrank.tables.autoregression import VectorAutoregression, _LatentSeries
from thinrank.tables.config import CONFIG
from thinrank.tables.holdout import sample_holdout_mask


def test_joint_precision_of_series_is_symmetric_positive_definite(rng):
    rows = mask_random_runs(rng, generate_ar1_series(rng, (200, 3), 0.9))
    autoregression = VectorAutoregression.from_scores(rows[None], (), is_reversed=False)
    series = _LatentSeries(autoregression.run_em(rows[None], 3, rng), rows[None, :12])
    matrix = np.array(
        [
            series.apply_precision(step).ravel()
            for step in np.eye(36, dtype="f").reshape(36, 1, 12, 3)
        ]
    )
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-4)
    assert np.linalg.eigvalsh(matrix)[0] > 0


@pytest.mark.parametrize("length", [1, 24])
def test_series_imputation_outperforms_baselines_and_is_calibrated(rng, length):
    truth = generate_sensor_series(rng, 2400)
    data = mask_random_runs(rng, truth, length=length)
    result, missing_mask = tr.complete(data), np.isnan(data)
    error = compute_imputation_rmse(result.matrix, truth, data)
    baselines = interpolate_linearly(data), KNNImputer().fit_transform(data)
    assert error < 0.8 * min(compute_imputation_rmse(filled, truth, data) for filled in baselines)
    assert 1 / 1.5 < result.error_estimate / error < 1.5
    assert 0.85 < np.mean((np.abs(result.matrix - truth) < 1.645 * result.std)[missing_mask]) < 0.95
    assert result.periods == (24,)
    assert result.reliable
    np.testing.assert_array_equal(result.matrix[~missing_mask], data[~missing_mask])
    assert not result.std[~missing_mask].any()


def test_independent_rows_are_detected_and_outperform_knn(rng):
    truth = generate_mixture_rows(rng)
    data = mask_random_runs(rng, truth)
    result = tr.complete(data)
    assert result.periods is None
    np.testing.assert_array_equal(result.matrix, tr.complete(data, ordered=False).matrix)
    assert compute_imputation_rmse(result.matrix, truth, data) < 0.7 * compute_imputation_rmse(
        KNNImputer().fit_transform(data), truth, data
    )


def test_holdout_mask_preserves_run_lengths(rng):
    missing_mask = np.isnan(mask_random_runs(rng, np.zeros((4800, 5)), 0.1, 24))
    holdout_mask = sample_holdout_mask(missing_mask, ~missing_mask, 24, rng)
    assert not (holdout_mask & missing_mask).any()
    assert holdout_mask.sum() / np.sum(holdout_mask[1:] & ~holdout_mask[:-1]) > 20


@pytest.mark.parametrize("generate_table", [generate_sensor_series, generate_mixture_rows])
def test_result_is_independent_of_scale_column_order_and_thread_count(rng, generate_table):
    data = mask_random_runs(rng, generate_table(rng, 300, 5))
    expected, scales, order = tr.complete(data), np.array([1e-8, 1, 1e8, 3, 1e150]), [3, 0, 4, 2, 1]
    actual = tr.complete((data * scales)[:, order])
    np.testing.assert_allclose(actual.matrix / scales[order], expected.matrix[:, order], atol=2e-3)
    np.testing.assert_allclose(actual.std / scales[order], expected.std[:, order], atol=2e-3)
    with threadpool_limits(1):
        np.testing.assert_array_equal(tr.complete(data).matrix, expected.matrix)


def test_imputation_is_robust_to_outliers(rng):
    truth = generate_sensor_series(rng)
    data = mask_random_runs(rng, truth)
    corrupted = np.where(rng.random(data.shape) < 0.01, data + 1000, data)
    errors = [
        compute_imputation_rmse(tr.complete(array).matrix, truth, data)
        for array in (data, corrupted)
    ]
    assert errors[1] < 1.4 * errors[0]


def test_imputed_values_respect_inferred_bounds(rng):
    levels = generate_sensor_series(rng) - 10
    truth = np.column_stack(
        [rng.poisson(np.exp(levels[:, :4] - 1)), (80 + 30 * levels[:, 4:]).clip(0, 100)]
    )
    filled = tr.complete(mask_random_runs(rng, truth, length=6)).matrix
    assert filled.min() >= 0
    assert filled[:, 4:].max() <= 100


def test_wide_count_matrix_has_nonnegative_imputed_values(rng):
    truth = rng.poisson(rng.gamma(0.5, size=(100, 2)) @ rng.gamma(0.5, size=(2, 700)))
    result = tr.complete(mask_random_runs(rng, truth, 0.5))
    assert result.matrix.min() == result.predict(*np.indices(truth.shape)).min() == 0


def test_empty_rows_are_interpolated_and_determined_entries_stay_exact(rng):
    truth = generate_ar1_series(rng, (500, 2), 0.99) @ rng.normal(size=(2, 10))
    data = mask_random_runs(rng, truth, 0.2)
    data[100:103] = data[300] = np.nan
    result, is_empty = tr.complete(data), np.isnan(data).all(axis=1)
    np.testing.assert_allclose(result.matrix[~is_empty], truth[~is_empty], atol=1e-6)
    errors = [
        np.std((array - truth)[is_empty]) for array in (result.matrix, interpolate_linearly(data))
    ]
    assert errors[0] < 1.1 * errors[1]  # Linear interpolation is nearly optimal for this process.
    assert result.rank == 2
    assert np.isnan(tr.complete(data, ordered=False).matrix[is_empty]).all()


def test_sum_column_is_exact_where_its_terms_determine_it(rng):
    terms = generate_mixture_rows(rng, 500, 5)
    truth = np.column_stack([terms, terms[:, 0] + terms[:, 1]])
    data = mask_random_runs(rng, truth, 0.1)
    filled, is_determined = tr.complete(data).matrix, np.isnan(data[:, [0, 1, 5]]).sum(axis=1) == 1
    np.testing.assert_allclose(
        filled[is_determined][:, [0, 1, 5]], truth[is_determined][:, [0, 1, 5]], atol=1e-5
    )
    assert compute_imputation_rmse(filled, truth, data) < 0.4 * truth.std()


def test_time_axis_is_detected_in_transposed_table(rng):
    data = mask_random_runs(rng, generate_sensor_series(rng, 300))
    by_rows, by_columns = tr.complete(data), tr.complete(data.T)
    np.testing.assert_allclose(by_columns.matrix, by_rows.matrix.T)
    assert by_columns.predict(2, 17) == by_columns.matrix[2, 17]
    left, values, right = by_columns.factors
    assert len(values) == by_columns.rank
    assert np.abs((left * values) @ right - by_columns.matrix).mean() < data[~np.isnan(data)].std()


def test_undetermined_entries_stay_nan(rng):
    data = mask_random_runs(rng, generate_mixture_rows(rng))
    data[:, 2] = data[5] = data[:300, 5:] = data[300:, :5] = np.nan
    expected = np.zeros(data.shape, bool)
    expected[:, 2] = expected[np.isnan(data).all(axis=1)] = expected[:300, 5:] = expected[
        300:, :5
    ] = True
    result = tr.complete(data)
    for mask in result.undetermined, np.isnan(result.matrix), np.isnan(result.std):
        np.testing.assert_array_equal(mask, expected)
    assert not result.reliable


def test_white_noise_is_unreliable(rng):
    result = tr.complete(mask_random_runs(rng, rng.normal(size=(400, 6))))
    assert not result.reliable
    assert 0.8 < result.error_estimate < 1.25


def test_row_sampling_and_column_grouping_increase_error_slightly(rng, monkeypatch):
    truth = generate_sensor_series(rng, 4800, 12)
    data = mask_random_runs(rng, truth)
    full_error = compute_imputation_rmse(tr.complete(data).matrix, truth, data)
    config = dataclasses.replace(
        CONFIG, training_entry_range=(2**14, 2**22), window_entry_count=2**12, max_series_columns=6
    )
    for module in pipeline, model, partitioning:
        monkeypatch.setattr(module, "CONFIG", config)
    assert (
        full_error
        < compute_imputation_rmse(tr.complete(data).matrix, truth, data)
        < 1.25 * full_error
    )


def test_period_option_overrides_detection(rng):
    data = mask_random_runs(rng, generate_sensor_series(rng, 300))
    assert tr.complete(data, period=12).periods == (12,)
    assert tr.complete(data, period=0).periods == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": 1}, "from 2 to half"),
        ({"period": 2.5}, "must be an integer"),
        ({"period": "often"}, "length of time"),
        ({"period": "1D"}, "needs dates"),
        ({"period": 24, "ordered": False}, "not ordered"),
        ({"ordered": "yes"}, "True, False or None"),
        ({"ordered": True, "rank": 2}, "leave out ordered"),
    ],
)
def test_invalid_time_options_raise_input_error(rng, options, message):
    with pytest.raises(tr.InputError, match=message):
        tr.complete(mask_random_runs(rng, generate_sensor_series(rng, 100)), **options)


@given(
    st.integers(1, 40),
    st.integers(1, 6),
    st.floats(0, 0.8),
    st.sampled_from([None, True]),
    st.sampled_from([np.float32, np.float64]),
    st.integers(0, 99),
)
def test_small_table_entries_are_imputed_or_undetermined(
    row_count, column_count, fraction, ordered, dtype, seed
):
    rng = np.random.default_rng(seed)
    data = mask_random_runs(
        rng, rng.poisson(rng.gamma(1, 3, column_count), (row_count, column_count)), fraction
    ).astype(dtype)
    result, observed_mask = tr.complete(data, ordered=ordered), ~np.isnan(data)
    assert result.matrix.dtype == dtype
    np.testing.assert_array_equal(result.matrix[observed_mask], data[observed_mask])
    np.testing.assert_array_equal(~np.isfinite(result.matrix), result.undetermined)
    assert result.summary()
    assert len(result.factors[1]) == result.rank


def test_simultaneous_peaks_are_not_masked_as_outliers(rng):
    is_on = np.isin(np.arange(1200) % 24, (7, 8))[:, None]
    truth = np.where(is_on, [2000, 900], 5) + rng.normal(size=(1200, 2))
    data = mask_random_runs(rng, truth, 0.1)
    assert compute_imputation_rmse(tr.complete(data).matrix, truth, data) < 20


def test_leading_missing_values_follow_trend(rng):
    truth = np.column_stack([50 + 2.0 * np.arange(200), generate_ar1_series(rng, 200, 0.9)])
    data = mask_random_runs(rng, truth + 0.01 * rng.normal(size=truth.shape), 0.05)
    data[:4, 0] = np.nan
    np.testing.assert_allclose(tr.complete(data).matrix[:4, 0], truth[:4, 0], atol=2)


def test_mostly_missing_column_is_regressed_on_others(rng):
    truth = rng.normal(size=(800, 1)) * [1, 2, -1] + 0.05 * rng.normal(size=(800, 3))
    data = truth.copy()
    data[25:, 1] = np.nan
    assert compute_imputation_rmse(tr.complete(data).matrix, truth, data) < 0.15
