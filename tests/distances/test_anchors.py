"""The checks of the anchors: against the measured distances, and of the orientation they give."""

import re

import numpy as np
import pytest
from scipy.spatial.distance import pdist, squareform

from thinrank.distances import locate


def measure_distances(rng, points, noise_std):
    lengths = pdist(points)
    return squareform(np.abs(lengths + rng.normal(0, noise_std, len(lengths))))


def create_corner_layout(rng, dim, spacing):
    """Return 30 points in the unit cube, and anchors at a corner and `spacing` along each axis."""
    points = rng.random((30, dim))
    points[: dim + 1] = spacing * np.eye(dim + 1, dim, -1)
    return points, dict(enumerate(points[: dim + 1]))


@pytest.mark.parametrize("dim", [2, 3])
def test_reported_rotation_error_matches_repeated_measurements(rng, dim):
    points, anchors = create_corner_layout(rng, dim, 0.04)
    results = [locate(measure_distances(rng, points, 0.002), dim, anchors) for _ in range(16)]
    errors = np.array([result.points - points for result in results])
    expected = np.sqrt(np.mean(np.sum(errors**2, axis=2), axis=0).max())
    assert not any(result.reliable for result in results)
    pattern = r"rotation about the anchors is uncertain and moves a point by about ([\d.]+)"
    actual = [float(re.search(pattern, result.summary())[1]) for result in results]
    assert np.mean(actual) == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize(("spacing", "noise_std"), [(1, 0.01), (0.04, 0)])
def test_distant_anchors_or_exact_distances_are_reliable(rng, dim, spacing, noise_std):
    points, anchors = create_corner_layout(rng, dim, spacing)
    result = locate(measure_distances(rng, points, noise_std), dim, anchors)
    assert result.reliable
    np.testing.assert_allclose(result.points, points, atol=4 * noise_std + 1e-7)


@pytest.mark.parametrize("anchor_count", [5, 29, 30])
@pytest.mark.parametrize("noise_std", [0, 0.001])
@pytest.mark.parametrize("factor", [1e-3, 1, 1.09, 1.5])
def test_distances_in_another_unit_are_unreliable(rng, anchor_count, noise_std, factor):
    points = rng.random((30, 2))
    distances = factor * measure_distances(rng, points, noise_std)
    result = locate(distances, 2, dict(enumerate(points[:anchor_count])))
    assert result.reliable == (factor == 1)
    assert ("contradict the anchors" in result.summary()) == (factor != 1)


def test_contradiction_message_gives_pair_and_lengths():
    anchors = {"a": [0, 0], "b": [3, 0], "c": [0, 4]}
    result = locate([("a", "b", 4.5), ("a", "c", 6), ("b", "c", 7.5)], 2, anchors)
    assert "'b' and 'c' are 5 apart but measured as 7.5" in result.summary()
    assert result.error_estimate == pytest.approx(np.sqrt(np.mean(np.square([1.5, 2, 2.5]))))


@pytest.mark.parametrize("anchor_count", [3, 30])
def test_one_wrong_distance_between_anchors_is_unreliable(rng, anchor_count):
    points, _ = create_corner_layout(rng, 2, 1)
    distances = measure_distances(rng, points, 0.001)
    distances[0, 1] = distances[1, 0] = 1.3
    summary = locate(distances, 2, dict(enumerate(points[:anchor_count]))).summary()
    assert "0 and 1 are 1 apart but measured as 1.3" in summary


def test_noise_is_estimated_between_anchors_if_no_point_is_free(rng):
    points = rng.random((30, 2))
    result = locate(measure_distances(rng, points, 0.01), 2, points)
    assert result.reliable
    assert result.noise_std == pytest.approx(0.01, rel=0.15)
    assert result.error_estimate == pytest.approx(0.01, rel=0.15)
