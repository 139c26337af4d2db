import itertools
import json
import math

import numpy as np
import pytest

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.state_estimates import Experiment, score_estimates
from tests.helpers.states import (
    compute_probabilities,
    create_ghz_state,
    draw_counts,
    measure_expectations,
    sample_counts,
    sample_labels,
    sample_state,
)
from thinrank.core.progress import send_progress_to
from thinrank.operators import Dense, Pauli
from thinrank.tomography import estimate_fidelity, estimate_purity, fidelity, purity, reconstruct
from thinrank.tomography.design import PauliDesign, apply_weight_operator
from thinrank.tomography.spiked_model import TangentModel


def test_reconstructed_state_has_unbiased_fidelity(rng):
    target, truth = create_ghz_state(4), create_ghz_state(4, 0.03)
    probabilities = compute_probabilities(truth)
    results = [reconstruct(draw_counts(rng, probabilities, 200)) for _ in range(12)]
    actual = np.mean([fidelity(result, target) for result in results])
    assert actual == pytest.approx(fidelity(truth, target), abs=0.003)


@pytest.mark.parametrize(
    "experiment",
    [
        Experiment(2, "counts", 1, 100, "random", "depolarised", 0),
        Experiment(3, "no errors", 1, 300, "GHZ", "depolarised", 0.5),
        Experiment(3, "counts", 0.5, 500, "GHZ", "dephased", 0.1),
        Experiment(4, "1/√shots", 0.5, 1000, "random", "depolarised", 0.1),
    ],
    ids=str,
)
def test_estimates_are_unbiased_and_intervals_cover(rng, experiment):
    *scores, error_ratios = score_estimates(rng, experiment, 40)
    for bias, coverage in scores:
        assert abs(bias) < 0.5
        assert coverage >= 0.85
    assert 2 / 3 < np.median(error_ratios) < 1.5


def test_standard_error_includes_correlations_within_basis():
    """ZI, IZ and ZZ come from the same shots, and the fidelity with |00⟩ is one frequency."""
    counts = {"ZZ": {"00": 60_000, "01": 5_000, "10": 5_000, "11": 30_000}}
    value, error = estimate_fidelity(reconstruct(counts), [1, 0, 0, 0])
    assert (value, error) == pytest.approx((0.6, math.sqrt(0.6 * 0.4 / 1e5)), rel=1e-3)


@pytest.mark.parametrize("form", ["counts", "1/√shots", "binomial", "sample"])
def test_one_qubit_estimates_match_binomial_formulas(form):
    ones, shots = {"X": 4013, "Y": 5120, "Z": 1001}, 10_000
    values = {label: 1 - 2 * count / shots for label, count in ones.items()}
    variances = {label: (1 - value**2) / shots for label, value in values.items()}
    arguments = {
        "counts": [{label: {"0": shots - count, "1": count} for label, count in ones.items()}],
        "1/√shots": [values, shots**-0.5],
        "binomial": [values, {label: variance**0.5 for label, variance in variances.items()}],
        "sample": [values, {k: (v * shots / (shots - 1)) ** 0.5 for k, v in variances.items()}],
    }[form]
    result = reconstruct(*arguments)
    expected = (1 + values["Z"]) / 2, variances["Z"] ** 0.5 / 2
    assert estimate_fidelity(result, [1, 0]) == pytest.approx(expected, rel=2e-3)
    value, error = estimate_purity(result)
    assert value == pytest.approx((1 + sum(values[k] ** 2 - variances[k] for k in ones)) / 2)
    assert error**2 == pytest.approx(sum(values[k] ** 2 * variances[k] for k in ones), rel=5e-3)


def test_errors_of_rounded_expectations_are_taken_literally():
    result = reconstruct({"X": 0.1, "Y": 0.02, "Z": 0.97}, 0.01)
    assert estimate_fidelity(result, [1, 0]) == pytest.approx((0.985, 0.005))


def test_values_are_not_clipped_and_errors_stay_positive_at_bounds():
    result = reconstruct({"X": {"0": 60, "1": 40}, "Y": {"0": 50, "1": 50}, "Z": {"0": 100}})
    for target, expected in ([1, 0], 1), ([0, 1], 0):
        value, error = estimate_fidelity(result, target)
        assert value == pytest.approx(expected, abs=1e-12)
        assert 0.01 < error < 0.02
    assert estimate_fidelity(result, [1, 0.1])[0] > 1
    assert estimate_purity(result)[0] > 1


def test_mixed_target_error_matches_spread(rng):
    truth, target = sample_state(rng, 1, 1, 0.5), sample_state(rng, 1, 1, 0.3)
    results = [reconstruct(sample_counts(rng, truth, 2000)) for _ in range(100)]
    spread = np.std([fidelity(result, target) for result in results])
    values, errors = np.transpose([estimate_fidelity(result, target) for result in results[:5]])
    assert errors.mean() == pytest.approx(spread, rel=0.35)
    assert values.mean() == pytest.approx(fidelity(truth, target), abs=1.5 * spread)


@pytest.mark.parametrize(("fraction", "rank", "errors"), [(1, 8, 0), (0.6, 1, 0), (1, 1, None)])
def test_exact_data_has_zero_error(rng, fraction, rank, errors):
    truth, target = sample_state(rng, 3, rank), sample_state(rng, 3, 2)
    result = reconstruct(measure_expectations(rng, truth, sample_labels(rng, 3, fraction)), errors)
    assert estimate_fidelity(result, target) == pytest.approx(
        (fidelity(truth, target), 0), abs=1e-4
    )
    assert estimate_purity(result) == pytest.approx((purity(truth), 0), abs=1e-6)


def test_unknown_noise_gives_nan_error():
    result = reconstruct({"X": 0.31, "Y": 0.2, "Z": 0.5})
    assert estimate_fidelity(result, [1, 0]) == pytest.approx((0.75, math.nan), nan_ok=True)
    assert estimate_purity(result) == pytest.approx((purity(result), math.nan), nan_ok=True)
    assert math.isnan(result.noise_std)


def test_indistinguishable_stabilizer_states_widen_errors(rng):
    """Only strings of X and Y alone tell the GHZ state from its phase-flipped copy."""
    truth = create_ghz_state(3, 0.02)
    counts = sample_counts(rng, truth, 2000)
    result = reconstruct({basis: counts[basis] for basis in counts if "Z" in basis})
    value, error = estimate_fidelity(result, create_ghz_state(3))
    assert error > 0.25
    assert abs(value - 0.9825) < 2 * error
    assert not result.reliable
    rmse = np.sqrt(np.mean(np.abs(result.matrix - truth) ** 2))
    assert result.error_estimate == pytest.approx(rmse, rel=0.3)


@pytest.mark.parametrize(
    "arguments",
    [
        [{"Z": 0.2}],
        [{"ZI": 0.2}, 0],
        [{"ZZ": 1}, 0.1],
        [{"II": 1}],
        [{"XX": (0.9, 0), "YY": (-0.9, 0.1), "ZZ": (1.1, 0.1)}],
        [{"XZ": {"00": 1}, "ZZ": {"01": 1}, "YI": {"10": 3}, "XX": {"00": 0}}],
        [{"XX": {"00": 0.5, "11": 0.5}, "ZZ": {"00": 0.5, "11": 0.5}}, 0],
    ],
    ids=str,
)
def test_degenerate_data_gives_finite_values(arguments):
    result = reconstruct(*arguments)
    size = len(result.matrix)
    targets = np.ones(size), np.eye(size) / size
    for value, error in estimate_purity(result), *(estimate_fidelity(result, t) for t in targets):
        assert math.isfinite(value)
        assert 0 <= error <= 0.5 or (math.isnan(error) and len(arguments) == 1)


def test_invalid_arguments_raise_input_error():
    result = reconstruct({"X": 0.1, "Y": 0.1, "Z": 0.1}, 0.01)
    with pytest.raises(tr.InputError, match="dimensions 2 and 4"):
        estimate_fidelity(result, [1, 0, 0, 1])
    with pytest.raises(tr.InputError, match=r"tomography\.reconstruct.*ndarray"):
        estimate_purity(result.matrix)


def test_weight_operator_scales_each_string_by_its_weight(rng):
    operator, state = Pauli(labels := sample_labels(rng, 3)), sample_state(rng, 3)
    weights = [3 - label.count("I") for label in labels]
    np.testing.assert_allclose(operator(apply_weight_operator(state)), weights * operator(state))


def test_tangent_model_matches_explicit_prediction_matrix(rng):
    labels = sample_labels(rng, 3, 0.7)
    unmeasured = Pauli({*map("".join, itertools.product("IXYZ", repeat=3))} - {*labels})
    design, factor = PauliDesign(Pauli([*labels, "III"])), sample_state(rng, 3, 2)[:, :2]
    model = TangentModel(design, factor, rng.uniform(100, 900, len(labels)))
    coordinates = rng.standard_normal(model.jacobian.shape[1])
    np.testing.assert_allclose(
        model.jacobian @ coordinates, design.measure(model.expand(coordinates))
    )
    identity = np.eye(len(labels))
    transposed = unmeasured(np.array([*map(model.predict_unmeasured, identity)])).real
    np.testing.assert_allclose(
        model.apply_prediction_gram(identity), transposed @ transposed.T, atol=1e-6
    )
    assert model.compute_prediction_gain() == pytest.approx(np.sum(transposed**2))


@pytest.mark.parametrize("is_dense", [False, True])
def test_noise_std_and_error_estimate_match_truth(rng, is_dense):
    pauli, truth = Pauli([*sample_labels(rng, 4, 0.7), "IIII"]), sample_state(rng, 4, 2)
    operator = Dense(pauli.to_matrix().reshape(-1, 16, 16)) if is_dense else pauli
    values = pauli(truth) + 0.02 * rng.standard_normal(pauli.n_measurements)
    result = tr.recover(operator, values, structure="density")
    assert result.noise_std == pytest.approx(0.02, rel=0.2)
    rmse = np.sqrt(np.mean(np.abs(result.matrix - truth) ** 2))
    assert result.error_estimate == pytest.approx(rmse, rel=0.3)
    np.testing.assert_array_equal(result.std, result.error_estimate)
    assert tr.recover(operator, values, structure="density", noise=0.02).noise_std == 0.02


def test_admm_reports_progress(rng):
    data, states = sample_counts(rng, sample_state(rng, 2), 100), []
    with send_progress_to(states.append):
        result = reconstruct(data)
    assert [state.step for state in states if state.stage == "ADMM"] == [*range(result.iterations)]


def test_command_prints_standard_errors(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = sample_counts(rng, truth := sample_state(rng, 2), 500)
    np.save("target.npy", truth)
    (tmp_path / "in.json").write_text(json.dumps(data))
    fields = json.loads(run_command("tomography in.json --target target.npy --json").stdout)
    result = reconstruct(data)
    for name, expected in (
        ("purity", estimate_purity(result)),
        ("fidelity", estimate_fidelity(result, truth)),
    ):
        assert (fields[name], fields[f"{name}_standard_error"]) == pytest.approx(expected)
    assert "purity standard error" in run_command("tomography in.json").stdout

    (tmp_path / "in.json").write_text(json.dumps({"X": 0.31, "Y": 0.2, "Z": 0.5}))
    output = run_command("tomography in.json --json")
    assert json.loads(output.stdout)["purity_standard_error"] is None
    assert "--errors" in output.stderr
