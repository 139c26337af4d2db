"""The choice of solver, and the name that a result reports."""

import numpy as np
import pytest
import scipy.sparse

import thinrank as tr
from tests.helpers.calibration import sample_completion_case, score_completion
from tests.helpers.planted import sample_low_rank
from tests.helpers.states import sample_labels, sample_state
from thinrank.operators import Dense, Entries, Pauli
from thinrank.solvers import selection
from thinrank.solvers.dense.solution import solve_batch


@pytest.mark.parametrize(
    ("options", "noise_std", "shape", "expected"),
    [
        ({}, 0, (140, 90), "als"),
        ({"rank": 2}, 0.1, (140, 90), "belief_propagation"),
        ({"rank": 2, "method": "gauss-newton"}, 0.1, (140, 90), "variable_projection"),
        ({"method": "svt", "iterations": 3}, 0, (140, 90), "svt"),
        ({}, 0.1, (200, 5), "table_model"),
    ],
)
def test_complete_reports_its_solver(rng, options, noise_std, shape, expected):
    data = sample_low_rank(rng, 1, shape, 2)[0] + noise_std * rng.standard_normal(shape)
    result = tr.complete(np.where(rng.random(shape) < 0.7, data, np.nan), **options)
    assert (result.solver, result.method) == (expected, options.get("method", "auto"))
    assert f"solver '{expected}'" in result.summary()


def test_recover_reports_its_solver(rng):
    matrices, dense = sample_low_rank(rng, 2, (8, 8), 1), Dense.random((8, 8), 50)
    entries = Entries(rng.random((8, 8)) < 0.8)
    pauli = Pauli([first + second for first in "IXYZ" for second in "IXYZ"])
    assert tr.recover(dense, dense(matrices)).solver == "oamp"
    assert tr.recover(dense, dense(matrices), method="svt", iterations=3).solver == "svt"
    assert tr.recover(entries, entries(matrices)).solver == "gauss_newton"
    assert tr.recover(pauli, pauli(np.eye(4) / 4), structure="density").solver == "density_admm"
    assert tr.recover(dense, np.zeros((0, 50))).solver == "none"
    assert tr.complete(scipy.sparse.csr_array(matrices[0])).solver == "svd"


def test_one_rule_adds_solver_with_diagnostics(rng, monkeypatch):
    def fit_adjoint(model, measurements):
        batch = model.whiten_batch(measurements)
        matrices = model.whitened.basis.spread(batch.values)
        fit = model.truncate_to_numerical_rank(
            batch, matrices, np.ones(len(matrices), int), "adjoint"
        )
        return fit._replace(matrices=fit.matrices * batch.scale[:, None, None])

    rule = (
        lambda problem: problem.shape == (4, 4),
        lambda problem: solve_batch(problem, fit_adjoint),
    )
    monkeypatch.setattr(selection, "RULES", [rule, *selection.RULES])
    operator, expected = Dense.random((4, 4), 16), sample_low_rank(rng, 1, (4, 4), 1)[0]
    result = tr.recover(operator, operator(expected))
    assert (result.solver, result.rank, result.reliable) == ("adjoint", 1, True)
    np.testing.assert_allclose(result.matrix, expected, atol=1e-10)


def test_exact_low_rank_density_fit_names_gauss_newton(rng):
    pauli = tr.operators.Pauli(sample_labels(rng, 6, 0.15))
    result = tr.recover(pauli, pauli(sample_state(rng, 6)), structure="density")
    assert result.solver == "gauss_newton"


def test_invertible_operator_without_redundancy_asks_for_noise(rng):
    operator, matrix = tr.operators.Dense.random((6, 6), 36), rng.normal(size=(6, 6))
    assert "pass noise=0 if they are exact" in tr.recover(operator, operator(matrix)).summary()
    result = tr.recover(operator, operator(matrix), noise=0)
    assert result.reliable
    np.testing.assert_allclose(result.matrix, matrix, atol=1e-9)


@pytest.mark.parametrize("shape", [(5, 5), (3, 5, 5)])
def test_matrix_without_observations_says_so(shape):
    assert "no value is observed" in tr.complete(np.full(shape, np.nan)).summary()


@pytest.mark.parametrize("empty", [np.s_[0], np.s_[:, 0]])
def test_empty_line_leaves_other_columns_of_low_rank_fit_reliable(rng, empty):
    data = np.where(rng.random((40, 30)) < 0.6, sample_low_rank(rng, 1, (40, 30), 2)[0], np.nan)
    data[empty] = np.nan
    assert tr.complete(data).column_reliable[1:].all()


def test_validation_picks_low_rank_fit_under_band_with_unequal_noise(rng):
    values, mask = sample_completion_case(rng, (90, 60), "1/k^1.5", "band", "unequal")
    score, result = score_completion(values, mask)
    assert result.solver == "belief_propagation"
    assert score.error < 1.15 * score_completion(values, mask, rank=6)[0].error


def test_validation_picks_table_model_for_nonlinear_records(rng):
    angles = rng.uniform(0, 6, (300, 1))
    values = np.sin(angles * rng.uniform(0.5, 2, 12)) + 0.03 * rng.standard_normal((300, 12))
    mask = rng.random(values.shape) < 0.5
    score, result = score_completion(values, mask)
    assert result.solver == "table_model"
    assert score.error < 0.9 * score_completion(values, mask, rank=5)[0].error


def test_error_estimate_does_not_depend_on_shape_or_solver(rng):
    values = sample_low_rank(rng, 1, (80, 20), 2)[0] + 0.1 * rng.standard_normal((80, 20))
    data = np.where(rng.random(values.shape) < 0.7, values, np.nan)
    results = [tr.complete(each) for each in (data[:79], data, data[None])]
    results.append(tr.complete(data, 2, "gauss-newton"))
    for result in results:
        assert result.noise_std == pytest.approx(0.1, rel=0.15)
        assert result.error_estimate == pytest.approx(0.11, rel=0.15)


def test_rows_of_unequal_scale_are_not_left_to_table_model(rng):
    for _ in range(3):
        values = sample_completion_case(rng, (100, 70), "rank 3", "uniform", "white")[0]
        values, mask = values * rng.lognormal(0, 1, (100, 1)), rng.random(values.shape) < 0.35
        errors = [score_completion(values, mask, rank=rank)[0].error for rank in (None, 3)]
        assert errors[0] < 1.3 * errors[1]


def test_stack_with_large_offset_is_not_taken_for_exact(rng):
    values = sample_low_rank(rng, 2, (30, 24), 2) + 0.1 * rng.standard_normal((2, 30, 24)) + 1e7
    result = tr.complete(np.where(rng.random(values.shape) < 0.6, values, np.nan))
    assert np.std(result.matrix - values) < 0.15
    np.testing.assert_allclose(result.noise_std, 0.1, rtol=0.3)


def test_diagnostics_of_degenerate_input():
    assert np.isnan(tr.complete(np.full((5, 4), np.nan)).noise_std)
    assert tr.complete(np.array([[1, 2], [3, np.nan]])).error_estimate > 1
