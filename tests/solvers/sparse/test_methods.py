"""The accuracy and diagnostics of each method of `complete`, on one matrix."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from threadpoolctl import threadpool_limits

import thinrank as tr
from tests.helpers.ill_conditioned import sample_gaussian
from tests.helpers.masks import (
    apply_mask,
    compute_relative_error,
    create_band_mask,
    expand_factors,
    sample_completion_problem,
    sample_with_spectrum,
)
from tests.helpers.planted import DTYPES
from thinrank.operators import Entries


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(150, 110), (14, 900)])
@pytest.mark.parametrize("options", [{}, {"rank": 3}, {"rank": 3, "method": "gauss-newton"}])
def test_exact_data_is_completed_exactly(rng, dtype, shape, options):
    truth, data = sample_completion_problem(rng, shape, 3, 3, condition=10, dtype=dtype)
    result = tr.complete(data, **options)
    assert (result.rank, result.reliable, result.matrix.dtype) == (3, True, dtype)
    assert compute_relative_error(result, truth) < max(1e-6, 300 * np.finfo(dtype).eps)
    left, values, right = result.factors
    np.testing.assert_allclose(values, np.linalg.svd(truth, compute_uv=False)[:3], rtol=1e-4)
    for gram in left.conj().T @ left, right @ right.conj().T:
        np.testing.assert_allclose(gram, np.eye(3), atol=1e-5)


@pytest.mark.parametrize(
    ("condition", "oversampling", "rank"), [(1e3, 2, None), (10, 1.4, 5), (1e5, 1.5, 5)]
)
def test_low_oversampling_suffices_at_any_condition_number(rng, condition, oversampling, rank):
    truth, data = sample_completion_problem(rng, (600, 600), 5, oversampling, condition)
    result = tr.complete(data, rank)
    assert compute_relative_error(result, truth) < 1e-6
    assert (result.rank, result.reliable) == (5, True)


def test_high_rank_is_estimated(rng):
    truth, data = sample_completion_problem(rng, (200, 200), 37, 2)
    result = tr.complete(data)
    assert result.rank == 37
    assert compute_relative_error(result, truth) < 1e-6


@pytest.mark.parametrize("method", ["auto", "gauss-newton"])
def test_lower_rank_that_fits_exactly_is_preferred(rng, method):
    truth, data = sample_completion_problem(rng, (100, 120), 2, 8)
    result = tr.complete(data, 5, method)
    assert result.rank == 2
    assert compute_relative_error(result, truth) < 1e-6


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("oversampling", [2.5, 6])
def test_with_noise_auto_is_as_good_as_least_squares_at_true_rank(rng, dtype, oversampling):
    truth, data = sample_completion_problem(
        rng, (300, 250), 4, oversampling, condition=3, noise=0.1, dtype=dtype
    )
    auto, least_squares = tr.complete(data), tr.complete(data, 4, "gauss-newton")
    assert auto.rank == 4
    assert compute_relative_error(auto, truth) < 1.02 * compute_relative_error(least_squares, truth)
    noise_std = 0.1 * np.sqrt(np.mean(np.abs(sample_gaussian(rng, (10**4,), dtype)) ** 2))
    for result in auto, least_squares:
        expected = np.hypot(compute_relative_error(result, truth), noise_std)
        assert result.error_estimate == pytest.approx(expected, rel=0.15)
        assert result.noise_std == pytest.approx(noise_std, rel=0.1)


def test_auto_shrinks_where_least_squares_overfits(rng):
    truth, data = sample_completion_problem(rng, (70, 70), 6, 2.5, condition=30, noise=0.3)
    least_squares = tr.complete(data, 6, "gauss-newton")
    assert compute_relative_error(tr.complete(data, 6), truth) < 0.7 * compute_relative_error(
        least_squares, truth
    )


def test_gauss_newton_reaches_minimum_that_scipy_finds_from_truth(rng):
    truth, data = sample_completion_problem(rng, (25, 15), 2, 3, noise=0.2)
    observed_mask, (left, values, right) = ~np.isnan(data), np.linalg.svd(truth)

    def compute_residuals(flat):
        factors = flat.reshape(-1, 2)
        return (factors[:25] @ factors[25:].T - data)[observed_mask]

    start = np.vstack([left[:, :2] * values[:2], right[:2].T]).ravel()
    with threadpool_limits(1):
        best = scipy.optimize.least_squares(compute_residuals, start, ftol=1e-14, xtol=1e-14)
    residuals = (expand_factors(tr.complete(data, 2, "gauss-newton")) - data)[observed_mask]
    assert np.sum(residuals**2) / 2 == pytest.approx(best.cost, rel=1e-7)


@pytest.mark.parametrize("options", [{}, {"rank": 2}, {"rank": 2, "method": "gauss-newton"}])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_band_mask_is_completed(rng, options, noise):
    truth = sample_with_spectrum(rng, (100, 130), 2)
    result = tr.complete(
        apply_mask(truth, create_band_mask(truth.shape, 0.1), noise, rng), **options
    )
    assert compute_relative_error(result, truth) < max(1e-5, 5 * noise)
    assert result.reliable


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_svt_is_published_algorithm(rng, dtype):
    truth = sample_gaussian(rng, (120, 3), dtype) @ sample_gaussian(rng, (3, 100), dtype)
    mask = rng.random(truth.shape) < 0.45
    tau, delta, data = 5 * np.sqrt(truth.size), 1.2 / mask.mean(), truth * mask
    dual = np.ceil(tau / (delta * np.linalg.norm(data, 2))) * delta * data
    iterates = []
    with threadpool_limits(1):  # On a busy machine, BLAS's threads only wait for each other.
        while not iterates or np.linalg.norm(iterates[-1] * mask - data) > 1e-4 * np.linalg.norm(
            data
        ):
            left, values, right = np.linalg.svd(dual, full_matrices=False)
            iterates.append((left * np.maximum(values - tau, 0)) @ right)
            dual += delta * (data - iterates[-1] * mask)
    result = tr.complete(apply_mask(truth, mask), method="svt")
    assert result.iterations == pytest.approx(len(iterates), abs=2)
    assert compute_relative_error(result, iterates[-1]) < 2e-5
    assert (result.rank, result.reliable) == (3, True)
    assert (
        compute_relative_error(
            tr.complete(apply_mask(truth, mask), method="svt", iterations=5), iterates[4]
        )
        < 0.02
    )


def test_svt_reports_divergence_and_early_termination(rng):
    truth, data = sample_completion_problem(rng, (80, 80), 2, 6)
    with pytest.raises(tr.DivergenceError, match="delta=90"):
        tr.complete(data, method="svt", delta=90)
    noisy = tr.complete(data + rng.standard_normal(truth.shape), method="svt")
    assert not noisy.reliable
    assert "SVT" in noisy.summary()


@pytest.mark.parametrize("scale", [1e-30, 1e-200, 1e-310])
def test_svt_reports_threshold_too_large_for_data(rng, scale):
    truth, data = sample_completion_problem(rng, (20, 15), 1, 5)
    result = tr.complete(scale * data, method="svt")
    assert (result.rank, result.reliable) == (0, False)
    assert "far too large for data this small" in result.summary()
    rescaled = tr.complete(scale * data, method="svt", tau=100 * scale)
    np.testing.assert_allclose(rescaled.matrix / scale, truth, atol=0.01)


def test_recover_solves_large_mask_near_sampling_limit(rng):
    truth, data = sample_completion_problem(rng, (300, 300), 4, 1.6, condition=1e3)
    operator = Entries(~np.isnan(data))
    result = tr.recover(operator, operator(np.stack([truth, -2 * truth])))
    np.testing.assert_allclose(result.matrix, [truth, -2 * truth], atol=1e-5)
    assert result.reliable.all()


def sample_weakly_connected_blocks(rng):
    """Two blocks that fraction one row, which determines rank 1 but not rank 2."""
    mask = np.zeros((120, 120), bool)
    mask[:60, :60] = mask[59:, 60:] = True
    return apply_mask(sample_with_spectrum(rng, (120, 120), 2), mask)


def sample_uniformly_masked(rng, rank, fraction):
    return apply_mask(sample_with_spectrum(rng, (90, 90), rank), rng.random((90, 90)) < fraction)


def sample_with_undersampled_row(rng):
    data = sample_completion_problem(rng, (100, 100), 3, 6)[1]
    data[7, np.flatnonzero(~np.isnan(data[7]))[2:]] = np.nan
    return data


@pytest.mark.parametrize(
    ("create_data", "options", "reason"),
    [
        (lambda rng: sample_uniformly_masked(rng, 90, 0.5), {}, "of the data's standard deviation"),
        (lambda rng: sample_uniformly_masked(rng, 20, 0.2), {}, "of the data's standard deviation"),
        (
            lambda rng: sample_completion_problem(rng, (90, 90), 6, 4)[1],
            {"rank": 2},
            "of the data's standard deviation",
        ),
        (
            lambda rng: sample_completion_problem(rng, (90, 90), 2, 9, noise=0.05)[1],
            {"noise": 1e-3},
            "given noise",
        ),
        (sample_with_undersampled_row, {}, "1 of the rows and 0 of the columns have fewer entries"),
        (sample_weakly_connected_blocks, {"rank": 2}, "other matrices of rank 2 fit"),
    ],
)
def test_unreliable_result_reports_reason(rng, create_data, options, reason):
    result = tr.complete(create_data(rng), **options)
    assert result.reliable is False
    assert reason in result.summary()
    assert result.error_estimate > 1e-3


@pytest.mark.parametrize(("offset", "dtype"), [(1e7, "f8"), (1.7e9, "f8"), (1e5, "f4")])
def test_large_offset_preserves_all_components(rng, offset, dtype):
    truth, data = sample_completion_problem(rng, (200, 100), 3, 6)
    size = truth.std()
    result = tr.complete((data / size + offset).astype(dtype))
    assert result.rank == 4
    assert np.std(result.matrix - offset - truth / size) < 0.01


def test_columns_with_large_offsets_are_completed_accurately(rng):
    truth, data = sample_completion_problem(rng, (300, 40), 3, 7)
    offsets = 1000 * truth.std() * (np.arange(40) < 5)
    noisy = data + 0.3 * truth.std() * rng.standard_normal(data.shape)
    result = tr.complete(scipy.sparse.coo_array(np.nan_to_num(noisy + offsets)))
    errors = (result.matrix - offsets - truth)[np.isnan(data)]
    assert result.rank == 4
    assert np.std(errors) < 0.2 * truth.std()


def test_large_mean_does_not_make_insufficient_rank_reliable(rng):
    truth, data = sample_completion_problem(rng, (200, 100), 3, 6)
    shifted = data + 100 * truth.std()
    assert not tr.complete(shifted, rank=2).reliable
    assert tr.complete(shifted, rank=4).reliable


def test_very_sparse_data_is_filled_near_its_mean(rng):
    data = np.where(rng.random((200, 100)) < 0.01, rng.normal(50, 1, (200, 100)), np.nan)
    filled = tr.complete(data).matrix[np.isnan(data)]
    assert np.count_nonzero(np.isfinite(filled)) > 1000
    assert np.nanmax(np.abs(filled - 50)) < 5


def test_repeated_rows_are_not_treated_as_constant_columns(rng):
    reliable_count = 0
    for fraction in [0.2] * 5 + [0.5] * 2:
        truth = rng.standard_normal((2, 300))[(rng.random(100) < 0.2) * 1]
        result = tr.complete(np.where(rng.random(truth.shape) < fraction, truth, np.nan))
        if result.reliable:
            np.testing.assert_allclose(result.matrix, truth, atol=1e-5)
            reliable_count += 1
    # At the lower fraction, some columns have no entry in the rarer row and are undetermined.
    assert reliable_count >= 2


def test_fully_observed_matrix_takes_one_svd(rng):
    result = tr.complete(rng.standard_normal((300, 150)) @ rng.standard_normal((150, 200)))
    assert (result.rank, result.iterations) == (150, 1)
