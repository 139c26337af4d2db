"""Flip ambiguities and folds. The oracle is a construction whose mirror image is known."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from tests.helpers.point_clouds import (
    compute_rmsd,
    measure_pairs,
    measure_pairs_within,
    read_atoms,
)
from thinrank.core.progress import send_progress_to
from thinrank.distances import locate
from thinrank.distances.graph import DistanceGraph
from thinrank.distances.problem import StressProblem
from thinrank.distances.reflections import search_reflections
from thinrank.distances.stress import run_gauss_newton

MAIN_COUNT, SEPARATOR_COUNT = 20, 5


def create_separated_layout(rng, dim, cluster_count, thickness, noise):
    """Two cliques that share only a separator, within `thickness` of a hyperplane.

    Return the points, the measured pairs, and the indices of the smaller clique's own points.
    """
    cluster = np.arange(cluster_count) + MAIN_COUNT + SEPARATOR_COUNT
    points = rng.random((cluster[-1] + 1, dim)) + 0.2
    points[MAIN_COUNT : cluster[0], -1] = thickness * np.array([1, -1, 1, -1, 1])
    points[MAIN_COUNT : cluster[0], 0] = np.linspace(0, 1.4, SEPARATOR_COUNT)
    points[cluster, -1] *= -1
    pairs = np.transpose(np.triu_indices(len(points), 1))
    pairs = pairs[(pairs[:, 0] >= MAIN_COUNT) | (pairs[:, 1] < cluster[0])]
    return points, measure_pairs(points, pairs, noise, rng), cluster


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("cluster_count", [1, 8])
@pytest.mark.parametrize(("thickness", "noise"), [(0, 0), (0.001, 0.01)])
def test_points_beyond_flat_separator_are_unpinned(rng, dim, cluster_count, thickness, noise):
    _, pairs, cluster = create_separated_layout(rng, dim, cluster_count, thickness, noise)
    result = locate(pairs, dim)
    assert result.unpinned == cluster.tolist()
    assert "mirror image" in result.summary()
    assert np.isnan(result.std[0, cluster]).all()


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("cluster_count", [1, 8])
@pytest.mark.parametrize(("thickness", "noise"), [(0.001, 0), (0.001, 1e-5), (0.1, 0.01)])
def test_separator_thicker_than_noise_is_reliable(rng, dim, cluster_count, thickness, noise):
    points, pairs, _ = create_separated_layout(rng, dim, cluster_count, thickness, noise)
    result = locate(pairs, dim)
    assert result.reliable
    assert compute_rmsd(result.points, points) < 3 * noise + 1e-7


def test_side_without_anchors_is_unpinned(rng):
    points, pairs, cluster = create_separated_layout(rng, 2, 8, 0.001, 0.01)
    result = locate(pairs, 2, {index: points[index] for index in cluster[:4].tolist()})
    assert result.unpinned == [*range(MAIN_COUNT)]


def test_point_on_collinear_neighbors_in_three_dimensions_is_unpinned(rng):
    points, pairs, cluster = create_separated_layout(rng, 3, 1, 0, 0)
    points[MAIN_COUNT : cluster[0], 1] = 0
    assert locate(measure_pairs(points, pairs[:, :2].astype(int))).unpinned == cluster.tolist()


def test_collinear_anchors_in_range_leave_mirror_image(rng):
    """The anchors span both axes, but the one off the line has no distance to a free point."""
    anchors = np.array([[0, 0], [0.1, 0], [0.2, 0], [3, 4]])
    points = np.r_[anchors, rng.random((12, 2)) * 0.3 + [0, 0.1]]
    pairs = np.transpose(np.triu_indices(len(points), 1))
    pairs = measure_pairs(points, pairs[(pairs != 3).all(axis=1)], 0.01, rng)
    pairs = np.r_[pairs, [[0, 3, 5]]]
    assert locate(pairs, 2, dict(enumerate(anchors))).unpinned == [*range(4, 16)]


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("cluster_count", [1, 8])
def test_search_repairs_fold(rng, dim, cluster_count):
    points, pairs, cluster = create_separated_layout(rng, dim, cluster_count, 0.05, 0.003)
    graph, folded = DistanceGraph.from_distances(pairs), points.copy()
    problem = StressProblem(graph, dim, np.zeros(0, int), np.zeros((0, dim)))
    folded[cluster, -1] *= -1
    folded, _ = run_gauss_newton(graph, folded, problem.is_free)
    assert compute_rmsd(folded, points) > 0.1
    search = search_reflections(problem, problem.evaluate_fit(folded))
    assert compute_rmsd(search.best.points, points) < 0.01


def test_pinned_points_of_sparse_network_are_accurate():
    """This draw has a point whose wrong reflection fits better than the true position."""
    rng = np.random.default_rng(5)
    points = rng.uniform(0, 100, (100, 2))
    pairs = np.transpose(np.triu_indices(100, 1))
    measured = np.column_stack([pairs, np.abs(pdist(points) + rng.normal(0, 0.3, 4950))])
    result = locate(measured[pdist(points) <= 22], 2)
    pinned = np.setdiff1d(range(100), result.unpinned)
    assert 95 <= len(pinned) < 100
    assert compute_rmsd(result.points[pinned], points[pinned]) < 0.5


def test_reflected_terminal_atom_of_ubiquitin_is_unpinned(data_directory):
    truth = read_atoms(data_directory / "proteins/1ubq.pdb")
    result = locate(measure_pairs_within(truth, 6, 0.01, np.random.default_rng(4)))
    pinned = np.setdiff1d(range(len(truth)), result.unpinned)
    assert 600 in result.unpinned
    assert len(result.unpinned) <= 4
    assert compute_rmsd(result.points[pinned], truth[pinned]) < 0.05


def test_random_distances_end_search_early(rng):
    records, pairs = [], np.transpose(np.triu_indices(40, 1))
    with send_progress_to(records.append):
        assert not locate(np.column_stack([pairs, rng.random(len(pairs))]), 2).reliable
    stages = [record.stage for record in records]
    assert 2 <= stages.count("Minimizing the stress") <= 4
    assert "Testing reflections" not in stages


@pytest.mark.parametrize(("rank", "dim"), [(2, 3), (1, 2), (1, 3), (3, 5)])
@pytest.mark.parametrize("quantile", [1, 0.6])
def test_exact_points_in_subspace_are_reliable(rng, rank, dim, quantile):
    points = rng.random((40, rank))
    radius = np.quantile(pdist(points), quantile) + 1e-9
    result = locate(measure_pairs_within(points, radius), dim)
    assert result.unpinned == []
    assert result.reliable
    np.testing.assert_allclose(pdist(result.points), pdist(points), atol=1e-5)


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize(("height", "expected"), [(0, []), (0.002, [25])])
def test_exact_point_has_mirror_image_only_off_its_separator(rng, dim, height, expected):
    points, pairs, _ = create_separated_layout(rng, dim, 1, 0, 0)
    points[-1, -1] = height
    assert locate(measure_pairs(points, pairs[:, :2].astype(int)), dim).unpinned == expected


def test_mirror_image_in_planar_layout_unpins_only_its_point(rng):
    _, pairs, cluster = create_separated_layout(rng, 2, 1, 0, 0)
    result = locate(pairs, 3)
    assert result.unpinned == cluster.tolist()
    assert "1 point " in result.summary()


def test_small_mirror_image_in_wide_single_precision_layout_is_unpinned(rng):
    points = np.argwhere(np.ones((60, 3))).astype(float)
    pairs = measure_pairs_within(points, 2.3)[:, :2].astype(int)
    points = np.r_[points, [[30.5, -0.02]]]
    pairs = np.r_[pairs, [[index, 180] for index in (87, 90, 93)]]
    assert locate(measure_pairs(points, pairs).astype(np.float32), 2).unpinned == [180]
