"""`error_estimate`, `std` and `noise_std`, against the distances that were withheld."""

import numpy as np
import pytest
import scipy.sparse.csgraph
from scipy.spatial.distance import pdist, squareform

from tests.helpers.calibration import compute_rms
from tests.helpers.distance_calibration import (
    NOISES,
    read_planetlab,
    sample_distance_case,
    sample_measured_mask,
    score_location,
)
from tests.helpers.point_clouds import measure_pairs_within
from thinrank.distances import locate


@pytest.mark.parametrize("noise", NOISES[1:])
@pytest.mark.parametrize(("layout", "mask"), [("square", "radius"), ("cube", "random")])
def test_estimate_and_intervals_match_withheld_distances(rng, layout, mask, noise):
    score, _ = score_location(*sample_distance_case(rng, layout, mask, noise))
    assert 0.8 < score.ratio < 1.25
    assert 0.85 < score.coverage < 0.95


def test_estimate_covers_round_trip_times(data_directory, rng):
    values = read_planetlab(data_directory)
    score, _ = score_location(values, rng.random(len(values)) < 0.1, 3)
    assert 1 / 1.5 < score.ratio < 1.5
    assert 0.85 < score.coverage < 0.95
    assert not score.is_reliable


def test_std_is_larger_at_noisy_point(rng):
    stds = np.full((40, 40), 0.005)
    stds[0] = stds[:, 0] = 0.03
    values = pdist(rng.random((40, 2))) + squareform(stds, checks=False) * rng.normal(size=780)
    _, result = score_location(np.abs(values), rng.random(780) < 0.6, 2)
    actual = np.where(result.std > 0, result.std, np.nan)
    assert np.nanmean(actual[0]) > 2 * np.nanmean(actual[1:, 1:])
    np.testing.assert_array_equal(result.std, result.std.T)


@pytest.mark.parametrize("count", [60, 520], ids=["Cholesky", "conjugate gradients"])
def test_std_matches_least_squares_covariance(rng, count):
    """The oracle inverts the dense normal equations at the true points."""
    points, pairs = rng.random((count, 2)), np.transpose(np.triu_indices(count, 1))
    is_measured = rng.random(len(pairs)) < 14 / count
    _, result = score_location(
        np.abs(pdist(points) + rng.normal(0, 1e-3, len(pairs))), is_measured, 2
    )

    def compute_jacobian(pairs):
        jacobian, differences = np.zeros((len(pairs), count, 2)), np.subtract(*points[pairs.T])
        for endpoints, sign in zip(pairs.T, (1, -1), strict=True):
            jacobian[range(len(pairs)), endpoints] = (
                sign * differences / np.hypot(*differences.T)[:, None]
            )
        return jacobian.reshape(len(pairs), -1)

    unknown = rng.permutation(pairs[~is_measured])[:300]
    fitted, predicted = compute_jacobian(pairs[is_measured]), compute_jacobian(unknown)
    solved = np.linalg.solve(fitted.T @ fitted + 1e-9 * np.eye(2 * count), predicted.T)
    expected = result.noise_std * np.sqrt(1 + np.vecdot(predicted, solved.T))
    assert result.noise_std == pytest.approx(1e-3, rel=0.1)
    assert compute_rms(result.std[*unknown.T] / expected - 1) < 0.09


def test_noise_std_ignores_distances_between_anchors(rng):
    points = rng.random((60, 2))
    pairs = measure_pairs_within(points, 0.5)
    pairs[:, 2] = np.abs(pairs[:, 2] + rng.normal(0, 0.003, len(pairs)))
    result = locate(pairs, 2, dict(enumerate(points[:50])))
    assert result.noise_std == pytest.approx(0.003, rel=0.15)
    assert result.reliable


def test_short_road_distances_around_obstacle_are_not_reliable(rng):
    """The roads join near neighbors in a U shape, so the arms are far apart by road."""
    points = rng.random((400, 2))
    points = points[(np.abs(points[:, 0] - 0.5) > 0.12) | (points[:, 1] < 0.5)][:150]
    lengths = pdist(points)
    values = squareform(
        scipy.sparse.csgraph.dijkstra(squareform(lengths * (lengths < 0.17))), checks=False
    )
    short_score, result = score_location(values, values < 0.45, 2)
    assert "not Euclidean" in result.summary()
    random_score, _ = score_location(values, sample_measured_mask(rng, points, "random"), 2)
    for score in short_score, random_score:
        assert 1 / 1.5 < score.ratio < 1.5


def test_few_redundant_distances_do_not_understate_error(rng):
    """With 4 residual degrees of freedom, the noise is twice its estimate in 9% of draws."""
    values, measured_mask = pdist(rng.random((7, 2))), np.arange(21) % 4 != 0
    cases = [values + rng.normal(0, 1e-4, 21) for _ in range(30)]
    scores = [score_location(case, measured_mask, 2)[0] for case in cases]
    assert sum(score.is_reliable for score in scores) > 20
    assert sum(score.ratio < 0.5 for score in scores) <= 1
