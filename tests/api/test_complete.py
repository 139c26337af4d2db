import numpy as np
import pytest

import thinrank as tr
from tests.helpers.planted import DTYPES, compute_relative_errors, sample_low_rank


def mask_randomly(rng, truth, missing_fraction=0.3):
    return np.where(rng.random(truth.shape) < missing_fraction, np.nan, truth).astype(truth.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_matrix_is_filled_under_its_own_mask(rng, dtype):
    truth = sample_low_rank(rng, 30, (18, 22), 2, dtype)
    incomplete = mask_randomly(rng, truth)
    original, observed_mask = incomplete.copy(), ~np.isnan(incomplete)
    result = tr.complete(incomplete)
    np.testing.assert_array_equal(incomplete, original)
    np.testing.assert_array_equal(result.matrix[observed_mask], truth[observed_mask])
    assert result.matrix.dtype == dtype
    assert compute_relative_errors(result.matrix, truth).max() < 1e-4
    assert (result.rank == 2).all()
    assert result.reliable.all()
    assert not result.std[observed_mask].any()


def test_rank_and_error_are_estimated_under_noise(rng):
    truth = sample_low_rank(rng, 30, (25, 25), 2)
    incomplete = mask_randomly(rng, truth + 0.1 * rng.standard_normal(truth.shape))
    result, missing_mask = tr.complete(incomplete), np.isnan(incomplete)
    error = np.sqrt(np.mean((result.matrix - truth)[missing_mask] ** 2))
    assert (result.rank == 2).all()
    assert error < 0.07
    assert result.error_estimate.mean() == pytest.approx(np.hypot(error, 0.1), rel=0.1)
    assert result.noise_std.mean() == pytest.approx(0.1, rel=0.1)


def test_undetermined_entries_stay_nan(rng):
    truth = sample_low_rank(rng, 4, (10, 10), 1)
    incomplete = truth.copy()
    incomplete[0, :, 4] = incomplete[1] = incomplete[2, :5, 5:] = incomplete[2, 5:, :5] = np.nan
    undetermined = np.isnan(incomplete)
    incomplete[0, 0, 0] = np.nan
    result = tr.complete(incomplete)
    np.testing.assert_array_equal(result.undetermined, undetermined)
    np.testing.assert_array_equal(np.isnan(result.matrix), undetermined)
    np.testing.assert_allclose(result.matrix[~undetermined], truth[~undetermined], rtol=1e-6)
    assert result.reliable.tolist() == [False, False, False, True]
    assert "leaves 160 entries undetermined" in result.summary()


def test_row_with_fewer_entries_than_rank_is_unreliable(rng):
    incomplete = sample_low_rank(rng, 1, (15, 15), 2)[0]
    incomplete[3, 1:] = np.nan
    assert tr.complete(incomplete).reliable is False


@pytest.mark.parametrize(
    "data", [np.arange(12).reshape(3, 4) ** 2, np.eye(3) > 0, np.ones((1, 5)), np.zeros((0, 3, 3))]
)
def test_fully_observed_input_is_returned_unchanged(data):
    np.testing.assert_array_equal(tr.complete(data).matrix, data)


def test_masked_entries_are_missing(rng):
    truth = sample_low_rank(rng, 1, (9, 9), 1)[0]
    masked = np.ma.array(np.where(np.eye(9), 99, truth), mask=np.eye(9))
    np.testing.assert_allclose(tr.complete(masked).matrix, truth, atol=1e-6)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1, np.nan], [np.inf, 2]], {}, r"inf at index \[1, 0\]"),
        ([1, np.nan], {}, r"shape \(2,\)"),
        (np.where(np.eye(4), np.nan, 1), {"rank": 3}, "15 degrees of freedom.* 12 measurements"),
    ],
)
def test_invalid_input_raises_input_error(data, options, message):
    with pytest.raises(tr.InputError, match=message):
        tr.complete(data, **options)


def test_minimal_entry_count_gives_rank_one_fit():
    result = tr.complete([[1, 2, 3], [2, np.nan, np.nan], [3, np.nan, np.nan]])
    np.testing.assert_allclose(result.matrix, np.outer([1, 2, 3], [1, 2, 3]), rtol=1e-6)
    assert result.reliable is False
