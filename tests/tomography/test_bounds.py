"""Purity and fidelity from too few Pauli strings to predict the others."""

import itertools
import json

import numpy as np
import pytest

from tests.helpers.command import run_command
from tests.helpers.states import (
    create_ghz_state,
    measure_expectations,
    sample_counts,
    sample_labels,
    sample_state,
)
from thinrank.tomography import estimate_fidelity, estimate_purity, fidelity, purity, reconstruct

GHZ_Z = {"ZZZ": {"000": 500, "111": 500}}
GHZ_X = {"XXX": dict.fromkeys(["000", "011", "101", "110"], 250)}
UNIFORM = {"".join(bits): 100 for bits in itertools.product("01", repeat=3)}


def compute_interval(estimate):
    value, error = estimate
    assert 0 <= value <= 1
    return value - 1.96 * error, value + 1.96 * error


@pytest.mark.parametrize(
    ("arguments", "minimum"),
    [
        ([{"ZZZ": {"000": 1000}}], 1),
        ([{"XX": 0.96, "YY": -0.95, "ZZ": 0.99}, 0.01], (1 + 0.96**2 + 0.95**2 + 0.99**2) / 4),
        ([{"Z": {"0": 500, "1": 500}}], 0.5),
        ([GHZ_Z], 0.5),
        ([{"".join(basis): UNIFORM for basis in itertools.product("XZ", repeat=3)}], 1 / 8),
    ],
)
def test_purity_interval_covers_range_of_consistent_states(arguments, minimum):
    value, error = estimate_purity(reconstruct(*arguments))
    lower, upper = compute_interval((value, error))
    assert lower <= minimum
    assert upper >= 1
    assert value == pytest.approx(minimum, abs=0.01)
    assert error == pytest.approx((1 - minimum) / 1.96, abs=0.01)


@pytest.mark.parametrize(
    ("counts", "target", "minimum", "maximum"),
    [
        (GHZ_Z, create_ghz_state(3), 0, 1),
        (GHZ_Z | GHZ_X, create_ghz_state(3), 1, 1),
        ({"Z": {"0": 100_000}}, [0.8, 0.6], 0.64, 0.64),
        ({"Z": {"0": 80_000, "1": 20_000}}, [1, 1], 0.1, 0.9),
        ({"Z": {"0": 50_000, "1": 50_000}}, np.eye(2) / 2, 0.5, 1),
    ],
)
def test_fidelity_interval_covers_range_of_consistent_states(counts, target, minimum, maximum):
    lower, upper = compute_interval(estimate_fidelity(reconstruct(counts), target))
    assert lower <= minimum
    assert upper >= maximum
    assert upper - lower < 2 * (maximum - minimum) + 0.02


@pytest.mark.parametrize(("qubit_count", "basis_count"), [(1, 2), (2, 2), (3, 2)])
def test_few_bases_give_intervals_that_cover(rng, qubit_count, basis_count):
    for rank in 1, 2, 1, 2:
        truth, target = (sample_state(rng, qubit_count, rank) for _ in range(2))
        counts = sample_counts(rng, truth, 2000)
        result = reconstruct({b: counts[b] for b in rng.permutation([*counts])[:basis_count]})
        for estimate, expected in (
            (estimate_purity(result), min(purity(truth), 1)),
            (estimate_fidelity(result, target), fidelity(truth, target)),
        ):
            lower, upper = compute_interval(estimate)
            assert lower - 0.01 <= expected <= upper + 0.01


def test_impossible_prediction_is_replaced_by_range(rng):
    """The Z strings hold all of a diagonal state's purity, so they do not represent the others."""
    truth = np.diag(np.repeat([0.5, 0], [2, 14]))
    counts = sample_counts(rng, truth, 5000)
    result = reconstruct({basis: counts[basis] for basis in ["ZZZZ", "XXXX", "YYYY", "XYXY"]})
    lower, upper = compute_interval(estimate_purity(result))
    assert lower <= 0.5 <= upper


def test_representative_sample_keeps_precise_fidelity(rng):
    target = sample_state(rng, 6)
    truth = 0.8 * target + 0.2 * np.eye(64) / 64
    data = measure_expectations(rng, truth, sample_labels(rng, 6, 0.035), 10_000)
    value, error = estimate_fidelity(reconstruct(data, 0.01), target)
    assert error < 0.03
    assert value == pytest.approx(fidelity(truth, target), abs=3 * error)


def test_summary_names_errors_parameter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"X": 0.31, "Y": 0.2, "Z": 0.5}
    assert "pass errors=0 if" in reconstruct(data).summary()
    assert reconstruct(data, errors=0).reliable
    assert "noise=" not in reconstruct({"X": 1, "Y": 1, "Z": 1}, 0.01).summary()
    (tmp_path / "in.json").write_text(json.dumps(data))
    assert "pass --errors 0 if" in run_command("tomography in.json").stderr


def test_summary_reports_inferred_shot_count(rng):
    data = measure_expectations(rng, sample_state(rng, 3, 1, 0.2), sample_labels(rng, 3), 300)
    assert "assume 300 shots" in reconstruct(data).summary()
    assert "shots" not in reconstruct(data, 300**-0.5).summary()
