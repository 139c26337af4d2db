"""The error estimates of a low-rank fit to one matrix, against its hidden entries."""

import numpy as np
import pytest
import scipy.sparse

import thinrank as tr
from tests.helpers.calibration import (
    MASKS,
    compute_rms,
    sample_completion_case,
    sample_matrix,
    sample_noise,
    sample_observed_mask,
    score_errors,
)
from tests.helpers.masks import compute_relative_error, create_band_mask, sample_completion_problem
from thinrank.operators import Entries
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.solvers.sparse.validation import sample_holdout


def complete_sparse(values, mask):
    """A sparse matrix always gets the low-rank solver."""
    result = tr.complete(scipy.sparse.coo_array((values[mask], np.nonzero(mask)), mask.shape))
    errors, std = (result.matrix - values)[~mask], result.std[~mask]
    return score_errors(errors, std, result.error_estimate, result.reliable, values.std()), result


def create_entries(mask):
    return ObservedMatrix.from_mask(mask, np.ones(mask.sum())).entries


@pytest.mark.parametrize("kind", MASKS)
def test_mask_spectrum_equals_dense_svd(rng, kind):
    mask = sample_observed_mask(rng, (90, 70), kind)
    spectrum = MaskSpectrum.from_entries(create_entries(mask))
    expected = np.linalg.svdvals(mask / np.sqrt(np.outer(mask.sum(axis=1), mask.sum(axis=0))))[1]
    assert spectrum.values.max() == pytest.approx(expected, rel=0.1 if spectrum.is_random else 0.01)
    assert spectrum.is_random == (kind in ("uniform", "skewed"))


def test_small_disconnected_part_leaves_mask_random(rng):
    mask = np.pad(rng.random((200, 150)) < 0.2, (0, 1))
    mask[-1, -1] = True
    assert MaskSpectrum.from_entries(create_entries(mask)).is_random


def test_holdout_extends_band_and_empties_no_line(rng):
    mask = create_band_mask((200, 200), 0.2)
    entries, (rows, cols) = create_entries(mask), np.nonzero(mask)
    is_held_out = sample_holdout(entries, MaskSpectrum.from_entries(entries), rng)
    assert 0.05 < is_held_out.mean() < 0.2
    assert np.abs(rows - cols)[is_held_out].mean() > 1.25 * np.abs(rows - cols).mean()
    assert len({*rows[~is_held_out]}) == len({*cols[~is_held_out]}) == 200


@pytest.mark.parametrize(("spectrum", "noise"), [("1/k^1.5", "none"), ("rank 3", "heavy-tailed")])
@pytest.mark.parametrize("mask", MASKS)
def test_estimate_and_intervals_hold(rng, spectrum, mask, noise):
    score, _ = complete_sparse(*sample_completion_case(rng, (130, 90), spectrum, mask, noise))
    assert 0.75 < score.ratio < 1.33
    assert 0.85 < score.coverage < 0.95
    assert score.is_reliable


def test_std_follows_noise_of_columns_and_counts_of_rows(rng):
    noise_std, rates = np.geomspace(0.05, 0.5, 60), np.geomspace(0.12, 0.9, 300)[:, None]
    values = sample_matrix(rng, (300, 60), "rank 3") + noise_std * rng.standard_normal((300, 60))
    mask = rng.random(values.shape) < rates
    result = complete_sparse(values, mask)[1]
    is_covered = np.abs(result.matrix - values) < 1.645 * result.std
    for part in np.s_[:60], np.s_[-150:], np.s_[:, :15], np.s_[:, -15:]:
        assert 0.84 < is_covered[part][~mask[part]].mean() < 0.96


def test_high_rank_power_law_is_fitted_beyond_rank_32(rng):
    values, mask = sample_matrix(rng, (300, 320), "1/k"), rng.random((300, 320)) < 0.6
    score, result = complete_sparse(values, mask)
    tail = np.linalg.norm(np.linalg.svdvals(values)[32:]) / np.sqrt(values.size)
    assert result.rank > 32
    assert score.error < 1.3 * tail  # The best matrix of rank 32 has an error of `tail`.
    assert score.ratio == pytest.approx(1, abs=0.07)


def test_dominant_rows_do_not_flatter_estimate_at_high_rank(rng):
    scales = np.where(np.arange(300) % 30 == 0, 12.0, 1.0)
    values = sample_matrix(rng, (300, 300), "1/k") + 0.1 * rng.standard_normal((300, 300))
    values *= np.maximum.outer(scales, scales)
    assert 0.7 < complete_sparse(values, rng.random(values.shape) < 0.4)[0].ratio < 1.4


def test_narrow_band_is_fitted_consistently(rng):
    values = sample_matrix(rng, (150, 120), "1/k^1.5")
    score, _ = complete_sparse(values, create_band_mask(values.shape, 0.08))
    assert score.error < 0.35  # Inconsistent regions give about 1.
    assert 1 / 1.5 < score.ratio < 1.5


def test_band_is_not_overfitted_at_high_rank():
    rng, mask = np.random.default_rng(4321), create_band_mask((120, 100), 0.2)
    for _ in range(3):
        result = complete_sparse(sample_matrix(rng, mask.shape, "1/k^1.5"), mask)[1]
        assert result.rank <= 14
        assert result.noise_std > 0.035  # The singular values beyond rank 14 have an RMS of 0.044.


@pytest.mark.parametrize("kind", ["band", "staircase"])
def test_values_that_vary_with_mask_are_not_reliable(rng, kind):
    distances = np.subtract.outer(np.linspace(0, 1, 90), np.linspace(0, 1, 80))
    values = 1 / (1 + 5 * np.abs(distances)) + 0.03 * rng.standard_normal(distances.shape)
    score, result = complete_sparse(values, sample_observed_mask(rng, values.shape, kind))
    assert score.error > 1
    assert not result.reliable


def test_fit_that_stalls_near_sampling_limit_is_not_reliable():
    rng = np.random.default_rng([0, 10])
    truth, data = sample_completion_problem(rng, (1000, 1000), 5, 1.1, condition=10)
    result = tr.complete(data)
    assert compute_relative_error(result, truth) > 1e-4
    assert not result.reliable


def test_noisy_blocks_that_share_one_row_are_not_reliable(rng):
    values = sample_matrix(rng, (80, 80), "rank 3") + sample_noise(rng, (80, 80), "white")
    mask = np.zeros(values.shape, bool)
    mask[:40, :40] = mask[39:, 40:] = True
    score, result = complete_sparse(values, mask)
    assert "other matrices of rank 3 fit" in result.summary()
    assert score.ratio > 0.5


@pytest.mark.parametrize("fraction", [1, 0.4])
@pytest.mark.parametrize(("spectrum", "noise_std"), [("rank 3", 0.3), ("1/k", 0), ("1/k^1.5", 0.2)])
def test_recover_estimates_error_against_matrix(rng, spectrum, noise_std, fraction):
    truth = sample_matrix(rng, (150, 120), spectrum)
    operator = Entries(mask := rng.random(truth.shape) < fraction)
    result = tr.recover(operator, operator(truth + noise_std * rng.standard_normal(truth.shape)))
    error = compute_rms((result.matrix - truth)[~mask | mask.all()])
    assert 1 / 1.5 < result.error_estimate / error < 1.5
    assert result.reliable
