import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.point_clouds import (
    compute_rmsd,
    measure_pairs,
    measure_pairs_within,
    measure_random_pairs,
    read_atoms,
)
from thinrank.distances import locate


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("scale", [1e-10, 1e8])
def test_exact_distances_recover_points(rng, dim, scale):
    truth = rng.normal(size=(80, dim))
    result = locate(measure_random_pairs(scale * truth, 0.25, rng), dim)
    assert compute_rmsd(result.points / scale, truth) < 1e-7
    np.testing.assert_allclose(result.matrix / scale, cdist(truth, truth), atol=1e-6)
    np.testing.assert_allclose(result.predict([0, 5], [9, 5]), result.matrix[[0, 5], [9, 5]])
    assert result.reliable


def test_input_formats_give_identical_points(rng):
    truth = rng.normal(size=(30, 2))
    pairs = measure_random_pairs(truth, 0.5, rng)
    endpoints, matrix = pairs[:, :2].T.astype(int), np.full((30, 30), np.nan)
    matrix[*endpoints] = pairs[:, 2]
    for data in [
        matrix,
        np.fmin(matrix, matrix.T).tolist(),
        pd.DataFrame(matrix),
        scipy.sparse.coo_array((pairs[:, 2], endpoints), (30, 30)),
        pairs[::-1].tolist(),
        pd.DataFrame(pairs),
        {(int(b), int(a)): length for a, b, length in pairs},
    ]:
        np.testing.assert_array_equal(locate(data, 2).points, locate(pairs, 2).points)


def test_noisy_short_distances_with_anchors_recover_coordinates(rng):
    truth = rng.uniform(0, 10, (200, 2))
    result = locate(measure_pairs_within(truth, 2.5, 0.02, rng), 2, dict(enumerate(truth[:6])))
    np.testing.assert_array_equal(result.points[:6], truth[:6])
    assert np.abs(result.points - truth).max() < 0.2
    measurable = cdist(truth, truth) * rng.normal(1, 0.02, (200, 200))
    assert result.error_estimate == pytest.approx(np.std(result.matrix - measurable), rel=0.3)
    assert result.reliable


def test_non_rigid_points_are_listed(rng):
    truth = rng.normal(size=(26, 2))
    clique = [(a, b) for a in range(20) for b in range(a)]
    hinged_clique = [(a, b) for a in range(22, 26) for b in (0, 1, *range(22, a))]
    result = locate(
        measure_pairs(truth, np.array([*clique, *hinged_clique, (20, 3), (21, 4), (21, 5)])), 2
    )
    assert result.unpinned == [*range(20, 26)]
    assert not result.reliable
    assert result.undetermined.sum() == result.n_undetermined > 0
    assert compute_rmsd(result.points[:20], truth[:20]) < 1e-6


def test_too_few_dimensions_or_anchors_are_unreliable(rng):
    pairs = measure_random_pairs(truth := rng.normal(size=(40, 3)), 0.6, rng)
    assert "more dimensions" in locate(pairs, 2).summary()
    assert "about the anchors" in locate(pairs, 3, dict(enumerate(truth[:3]))).summary()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([("a", "b", 1), ("b", "c", -2)], {}, "'b' to 'c' is -2"),
        (
            [("a", "b", 1), ("c", "d", 2), ("d", "e", 1)],
            {},
            "2 connected components.*'a', 'b'; 'c'",
        ),
        (np.ones((4, 4)), {}, "0 to 0 is 1.0, but must be zero"),
        (np.ones((4, 5)), {}, "square matrix"),
        ([("a", "b", 1), ("b", None, 2)], {}, "index 1 has None"),
        ([(0, 1, 1), (1, np.nan, 2)], {}, "index 1 has nan"),
        ([("a", "b", 1)], {"anchors": np.zeros((3, 3))}, "2 points, not 3 rows"),
        ([("a", "b", 1)], {"anchors": {"z": [0, 0, 0]}}, "anchor 'z'"),
        ([("a", "b", 1)], {"anchors": {"a": [0, 0]}}, "2 coordinates"),
    ],
)
def test_invalid_input_error_names_value(data, options, message):
    with pytest.raises(tr.InputError, match=message):
        locate(data, **options)


def test_command_reads_edge_lists_and_matrices(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, names = rng.normal(size=(12, 2)), [f"p{i}" for i in range(12)]
    rows = [
        (names[int(a)], names[int(b)], length)
        for a, b, length in measure_random_pairs(truth, 0.8, rng).tolist()
    ]
    pd.DataFrame(rows, columns=["from", "to", "m"]).to_csv(
        "a.csv", sep=";", decimal=",", index=False
    )
    pd.DataFrame(cdist(truth, truth), names, names).to_csv("b.csv")
    (tmp_path / "c.json").write_text(json.dumps(rows))
    pd.DataFrame(truth[:3], names[:3], ["x", "y"]).to_csv("anchors.csv")
    for name in "a.csv", "b.csv", "c.json":
        run_command(f"locate {name} --anchors anchors.csv -o out.csv --distances all.npy")
        actual = pd.read_csv("out.csv", index_col="point").loc[names]
        np.testing.assert_allclose(actual[["x", "y"]], truth, atol=1e-6)
        assert actual.pinned.all()


def test_ubiquitin_is_recovered(data_directory, rng):
    truth = read_atoms(data_directory / "proteins/1ubq.pdb")
    assert compute_rmsd(locate(measure_random_pairs(truth, 0.05, rng)).points, truth) < 1e-6


def test_thin_arc_avoids_local_minimum(rng):
    angles = np.sort(rng.uniform(0, 5, 120))
    truth = np.column_stack([np.cos(angles), np.sin(angles)]) + 0.02 * rng.normal(size=(120, 2))
    assert compute_rmsd(locate(measure_pairs_within(truth, 0.5), 2).points, truth) < 1e-6


def test_zero_padding_of_triangular_matrix_is_ignored(rng):
    distances = cdist(truth := rng.normal(size=(12, 2)), truth)
    assert compute_rmsd(locate(np.triu(distances), 2).points, truth) < 1e-6
    with pytest.raises(tr.InputError, match="make them NaN"):
        locate(np.where(distances < 1, distances, 0), 2)


def test_path_graph_is_not_rigid():
    result = locate([("a", "b", 1), ("b", "c", 1)], 2)
    assert len(result.unpinned) == 1
    assert "1 point not uniquely determined" in result.summary()


def test_summary_uses_singular_for_count_of_one():
    assert "in 1 dimension from 1 distance (" in locate([("a", "b", 1)], 1).summary()


@pytest.mark.parametrize(("dim", "radius"), [(2, 0.35), (3, 0.35), (3, 2)])
@pytest.mark.parametrize("width", [0, 0.01])
def test_nearly_collinear_points_are_reliable_only_in_one_dimension(rng, dim, radius, width):
    truth = rng.random((30, dim)) * [1, width, width][:dim]
    pairs = measure_pairs_within(truth, radius, 0.02, rng)
    embedded, collinear = locate(pairs, dim), locate(pairs, 1)
    assert not embedded.reliable
    assert f"dim={dim - 1} fits about as well" in embedded.summary()
    assert collinear.reliable
    assert (
        compute_rmsd(collinear.points, truth[:, :1]) < 0.005 < compute_rmsd(embedded.points, truth)
    )


def test_strip_wider_than_noise_distortion_is_reliable(rng):
    truth = rng.random((30, 2)) * [1, 0.1]
    result = locate(measure_pairs_within(truth, 0.4, 0.002, rng), 2)
    assert result.reliable
    assert compute_rmsd(result.points, truth) < 0.002


COMPOSED, DECOMPOSED = "Z\u00fcrich", "Zu\u0308rich"


@pytest.mark.parametrize(("first", "second"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
@pytest.mark.parametrize("layout", ["pairs", "matrix"])
def test_unicode_normalization_forms_name_one_point(rng, first, second, layout):
    truth = rng.normal(size=(6, 2))
    names, respelled = [first, *"ABCDE"], [second, *"ABCDE"]
    data = pd.DataFrame(cdist(truth, truth), names, respelled)
    data = data.iloc[:, ::-1] if layout == "matrix" else data.stack().to_dict()
    result = locate(data, 2, dict(zip(respelled[:3], truth, strict=False)))
    assert result.names == names
    np.testing.assert_allclose(result.points, truth, atol=1e-6)


def test_anchor_in_two_normalization_forms_must_have_equal_coordinates():
    pairs = [(COMPOSED, "A", 1.0)]
    assert locate(pairs, 1, {COMPOSED: [2], DECOMPOSED: [2]}).points[0] == 2
    with pytest.raises(tr.InputError, match="different coordinates"):
        locate(pairs, 1, {COMPOSED: [2], DECOMPOSED: [3]})


@pytest.mark.parametrize("shape", [(4, 3), (4,)])
def test_sparse_matrix_must_be_square(shape):
    with pytest.raises(tr.InputError, match="must be square"):
        locate(scipy.sparse.coo_array(np.ones(shape)))


def test_few_disconnected_points_are_unpinned_without_coordinates(rng, tmp_path, monkeypatch):
    distances = cdist(truth := rng.random((60, 2)), truth)
    distances[:2, 2:] = distances[2:, :2] = distances[2] = distances[:, 2] = np.nan
    result = locate(distances, 2)
    assert result.unpinned == [0, 1, 2]
    assert not result.reliable
    assert np.isnan(result.points[:3]).all()
    assert compute_rmsd(result.points[3:], truth[3:]) < 1e-6
    np.testing.assert_array_equal(np.isnan(result.matrix), result.undetermined)
    assert np.isfinite(result.factors[1]).all()
    with pytest.raises(tr.InputError, match="3 connected components"):
        locate(distances, 2, {0: truth[0]})
    monkeypatch.chdir(tmp_path)
    np.save("distances.npy", distances)
    run_command("locate distances.npy --dim 2 -o out.json")
    assert json.loads((tmp_path / "out.json").read_text())["2"] is None
