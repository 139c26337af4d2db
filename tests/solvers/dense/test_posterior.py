"""Shrinkage, error estimates and noise estimates of dense fits that are not exact."""

import numpy as np
import pytest

import thinrank as tr
from tests.helpers.calibration import compute_rms, sample_matrix
from tests.helpers.ill_conditioned import sample_gaussian
from tests.helpers.operator_calibration import (
    OPERATORS,
    sample_recovery_case,
    sample_stack_case,
    score_recovery_case,
    score_stack_case,
)
from tests.helpers.planted import compute_relative_errors, sample_low_rank
from thinrank.operators import Dense, Entries, whitening
from thinrank.solvers.dense import linearization
from thinrank.solvers.measurement_model import MeasurementModel


def assert_calibrated(scores):
    ratios = np.array([score.ratio for score in scores])
    assert np.mean((ratios > 1 / 1.5) & (ratios < 1.5)) >= 0.75
    assert 0.82 < np.mean([score.coverage for score in scores]) < 0.97
    assert not any(score.is_reliable and score.ratio < 0.5 for score in scores)


@pytest.mark.parametrize("operator", OPERATORS)
def test_recovery_error_is_calibrated(rng, operator):
    assert_calibrated(score_recovery_case(rng, (14, 12), "1/k", operator, "white", 8))


@pytest.mark.parametrize(("mask", "noise"), [("uniform", "heavy-tailed"), ("band", "unequal")])
def test_stack_error_is_calibrated(rng, mask, noise):
    assert_calibrated(score_stack_case(rng, (24, 16), "1/k^1.5", mask, noise, 8))


def test_non_unique_exact_fit_has_error_of_null_space(rng):
    scores = score_recovery_case(rng, (14, 12), "rank 3", "Kronecker", "none", 8)
    assert_calibrated(scores)
    assert not any(score.is_reliable for score in scores)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("is_direct", [True, False])
def test_normal_equations_match_explicit_jacobian(rng, monkeypatch, dtype, is_direct):
    config = linearization.LinearizationConfig(
        max_direct_sizes=(10**6 * is_direct, 400), cg_tolerances=(1e-12, 1e-12)
    )
    monkeypatch.setattr(linearization, "CONFIG", config)
    operator = Dense.random((5, 4), 15, complex=dtype is complex)
    factors, target = sample_gaussian(rng, (2, 9, 2), dtype)
    precision, ridge = rng.uniform(1, 2, 15), np.tile([0.5, 2.0], (9, 1))
    system = linearization.Linearization(
        MeasurementModel(operator, 0.0, 1e-8), factors[None], precision[None], ridge[None]
    )
    step = system.solve(target[None, None])[0, 0]
    (left, right), (left_step, right_step) = np.split(factors, [5]), np.split(step, [5])
    change = left_step @ right.conj().T + left @ right_step.conj().T
    image = operator.adjoint(precision * operator(change))
    actual = np.concatenate([image @ right, image.conj().T @ left]) + ridge * step
    np.testing.assert_allclose(actual, target, atol=1e-8)


@pytest.mark.parametrize("noise_std", [0.01, 0.4])
def test_denoising_is_reliable_and_near_optimal_shrinkage(rng, noise_std):
    truth = sample_low_rank(rng, 2, (50, 50), 3) / 3**0.5
    noisy = truth + noise_std * rng.standard_normal(truth.shape)
    left, values, right = np.linalg.svd(noisy)
    shrunk = np.sqrt((values**2 - 4 * 50 * noise_std**2).clip(0))  # Gavish and Donoho (2017).
    operator = Entries(np.ones((50, 50), bool))
    result = tr.recover(operator, operator(noisy))
    error = compute_rms(result.matrix - truth)
    assert error < 1.03 * compute_rms(left * shrunk[:, None] @ right - truth)
    assert result.reliable.all()
    np.testing.assert_array_equal(result.rank, 3)
    np.testing.assert_allclose(result.error_estimate, error, rtol=0.2)
    np.testing.assert_allclose(result.noise_std, noise_std, rtol=0.06)


def test_default_is_no_worse_than_best_fixed_rank(rng):
    operator, truth, values = sample_recovery_case(rng, (14, 12), "1/k^1.5", "Gaussian", "none", 4)
    default, *fixed = (
        compute_rms(tr.recover(operator, values, rank).matrix - truth) for rank in (None, 2, 3)
    )
    assert default < min(fixed)


def test_stack_std_predicts_errors_of_entries(rng):
    values, observed_mask = sample_stack_case(rng, (24, 16), "1/k^1.5", "skewed", "white", 8)
    result = tr.complete(np.where(observed_mask, values, np.nan))
    is_imputed = ~observed_mask & ~result.undetermined
    errors, std = (result.matrix - values)[is_imputed], result.std[is_imputed]
    is_high = std > np.median(std)
    assert compute_rms(errors[is_high]) > 1.4 * compute_rms(errors[~is_high])
    assert not result.std[observed_mask].any()


def test_noise_std_is_in_measurement_units_for_unit_weight(rng):
    operator, weights = Dense(30 * sample_gaussian(rng, (120, 12, 12))), rng.uniform(1, 9, 120)
    clean = operator(sample_low_rank(rng, 8, (12, 12), 1))
    noisy = clean + 5 * rng.standard_normal(clean.shape) / np.sqrt(weights)
    actual = tr.recover(operator, noisy, weights=weights).noise_std
    assert actual.mean() == pytest.approx(5, rel=0.1)
    np.testing.assert_array_equal(tr.recover(operator, clean).noise_std, 0)
    assert tr.recover(operator, noisy[0], weights=weights, noise=4).noise_std == 4


def test_noiseless_blur_is_inverted_but_needs_noise_to_be_reliable(rng):
    operator, truth, values = sample_recovery_case(rng, (12, 12), "1/k", "blur", "none", 1)
    result = tr.recover(operator, values)
    assert compute_relative_errors(result.matrix, truth) < 1e-6
    assert "pass noise=0" in result.summary()
    assert tr.recover(operator, values, noise=0).reliable.all()


def test_costly_operator_ends_early_without_exact_fit(rng):
    operator = Dense.random((40, 40), 700)
    truth = np.stack([sample_matrix(rng, (40, 40), "1/k"), rng.standard_normal((40, 40))])
    result = tr.recover(operator, operator(truth))
    assert result.iterations.max() < 100
    assert not result.reliable[1]
    errors = np.sqrt(np.mean((result.matrix - truth) ** 2, axis=(1, 2)))
    np.testing.assert_allclose(result.error_estimate, errors, rtol=0.2)


@pytest.mark.parametrize("dtype", [float, complex])
def test_whitening_by_gram_matrix_matches_svd(rng, monkeypatch, dtype):
    operator = Dense(sample_gaussian(rng, (20, 6, 6), dtype))
    expected = whitening.whiten_operator(operator)
    monkeypatch.setattr(whitening, "_MIN_GRAM_ENTRIES", 0)
    actual, truth = whitening.whiten_operator(operator), sample_gaussian(rng, (1, 6, 6), dtype)
    np.testing.assert_allclose(actual.noise_gains, expected.noise_gains)
    assert actual.scale == pytest.approx(expected.scale)
    whitened = actual.whiten_measurements(operator(truth))
    np.testing.assert_allclose(whitened, actual.basis.measure(truth))
