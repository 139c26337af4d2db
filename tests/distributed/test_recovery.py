import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from distributed.protocol.pickle import dumps

import thinrank as tr
from tests.helpers.clusters import start_local_cluster
from tests.helpers.planted import OPERATORS, sample_low_rank, sample_planted_matrices
from thinrank.api import recovery
from thinrank.operators import Dense, Entries, Pauli
from thinrank.solvers.dense.solution import DenseDiagnostics

OPERATOR = Dense.random((6, 8), 36)
VALUES = OPERATOR(sample_low_rank(np.random.default_rng(3), 12, (6, 8), 1))
FIELDS = (
    "matrix",
    "rank",
    "n_measurements",
    "reliable",
    "error_estimate",
    "noise_std",
    "std",
    "undetermined",
)
LAYOUTS = {
    "rows": lambda: da.from_array(VALUES, (5, -1)),
    "split last axis": lambda: da.from_array(VALUES, (5, 10)),
    "no batch axis": lambda: da.from_array(VALUES[0], 10),
    "two batch axes": lambda: da.from_array(VALUES.reshape(3, 4, 36), (2, 3, 20)),
    "empty chunks": lambda: da.from_array(VALUES, ((0, 7, 0, 5), (30, 0, 6))),
    "no problems": lambda: da.from_array(VALUES[:0]),
    "unknown sizes": lambda: da.from_array(VALUES, (4, 20))[da.arange(12, chunks=4) > 4],
}


def create_uncomputable_array(shape, dtype=float):
    return da.from_delayed(dask.delayed(pytest.fail)("It was computed."), shape, dtype)


def assert_matches_metadata(lazy, expected, tolerance=1e-6):
    """Assert that `lazy` equals `expected`, and each block has its declared shape and dtype."""
    assert isinstance(lazy, da.Array)
    blocks = lazy.to_delayed()
    actual, *computed = dask.compute(lazy, *blocks.flat, scheduler="sync")
    for block_index, block in zip(np.ndindex(blocks.shape), computed, strict=True):
        declared = [lengths[index] for lengths, index in zip(lazy.chunks, block_index, strict=True)]
        assert block.dtype == lazy.dtype == np.asarray(expected).dtype
        assert all(np.isnan(n) or n == m for n, m in zip(declared, block.shape, strict=True))
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def assert_same_result(operator, values, tolerance=1e-6, **options):
    lazy = tr.recover(operator, values, **options)
    eager = tr.recover(operator, values.compute(), **options)
    assert isinstance(lazy, tr.Result)
    indices = [[0], [2]], [1, -1, 3]
    *fields, entries, undetermined_count, left, singular_values, right = dask.persist(
        *(getattr(lazy, name) for name in FIELDS),
        lazy.predict(*indices),
        lazy.n_undetermined,
        *lazy.factors,
    )
    for name, field in zip(FIELDS, fields, strict=True):
        assert_matches_metadata(field, getattr(eager, name), tolerance)
    assert_matches_metadata(entries, eager.predict(*indices), tolerance)
    assert_matches_metadata(undetermined_count, eager.n_undetermined)
    for factor, eager_factor in zip((left, singular_values, right), eager.factors, strict=True):
        assert_matches_metadata(factor, factor.compute().astype(eager_factor.dtype))
    left, singular_values, right = dask.compute(left, singular_values, right)
    np.testing.assert_allclose(
        left * singular_values[..., None, :] @ right, eager.matrix, atol=10 * tolerance
    )
    return lazy, eager


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lazy_result_equals_eager_for_any_chunking(layout):
    lazy, eager = assert_same_result(OPERATOR, LAYOUTS[layout](), method="svt", iterations=9)
    assert lazy.summary() == eager.summary()
    assert_matches_metadata(lazy.iterations, eager.iterations)
    assert_matches_metadata(lazy.predict(1, 2), eager.predict(1, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lazy_model_output_equals_eager_for_any_chunking(model, layout):
    values = LAYOUTS[layout]()
    assert_matches_metadata(model(values), model(values.compute()), 1e-10)
    assert_matches_metadata(model.misfits(values), model.misfits(values.compute()), 1e-10)


@pytest.mark.parametrize("dtype", [np.int16, np.float16, np.float32, np.complex64])
def test_lazy_model_output_has_eager_dtype(model, dtype):
    values = VALUES.astype(dtype)
    for device in None, "cpu":
        assert_matches_metadata(model(da.from_array(values, 7), device=device), model(values), 1e-3)


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_pickles_and_works_lazily(name, rng):
    operator = pickle.loads(pickle.dumps(OPERATORS[name]()))
    truth = sample_planted_matrices(operator, rng, 6)
    values = operator(da.from_array(truth, (4, 3, 3)))
    assert_matches_metadata(values, operator(truth))
    assert_matches_metadata(operator.adjoint(values), operator.adjoint(operator(truth)))
    assert_same_result(operator, values)


def test_float32_and_integer_measurements(rng):
    assert_same_result(OPERATOR, da.from_array(VALUES.astype(np.float32), 7), 1e-3)
    assert_same_result(OPERATOR, da.from_array((20 * VALUES).astype(int), 7), 1e-3, rank=1)


def test_structure_and_weights(rng):
    operator = Pauli([first + second for first in "IXYZ" for second in "IXYZ"])
    vectors = np.linalg.qr(sample_low_rank(rng, 4, (4, 1), 1, complex)).Q
    values = da.from_array(operator(vectors @ vectors.conj().mT), (3, -1))
    assert_same_result(operator, values, structure="density", weights=rng.uniform(1, 2, 16))


def test_undersampled_chunk_does_not_reject_rank(rng):
    operator = Entries.varying((6, 8), 0.8)
    values = operator(sample_low_rank(rng, 4, (6, 8), 1))
    values[3, 5:] = np.nan
    lazy, eager = assert_same_result(operator, da.from_array(values, (3, -1)), rank=1)
    assert eager.n_undetermined
    assert lazy.summary().split("1 of them")[1] == eager.summary().split("1 of them")[1]


def test_large_masks_use_sparse_solver(rng):
    operator = Entries(rng.random((70, 60)) < 0.4)
    assert_same_result(
        operator, da.from_array(operator(sample_low_rank(rng, 2, (70, 60), 1)), (1, -1))
    )
    with pytest.raises(tr.InputError, match="degrees of freedom"):
        tr.recover(operator, create_uncomputable_array((2, operator.n_measurements)), rank=30)


def test_graph_construction_computes_nothing(model):
    values = create_uncomputable_array((9, 36))
    result = tr.recover(OPERATOR, values, rank=2)
    assert all(getattr(result, name).shape[0] == 9 for name in FIELDS)
    assert [factor.shape for factor in result.factors] == [(9, 6, 2), (9, 2), (9, 2, 8)]
    assert "(9, 6, 8)" in repr(result)
    assert model(values).shape == (9, 6, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 35))), r"\(9, 35\)"),
        (lambda: tr.recover(OPERATOR, create_uncomputable_array(())), r"shape \(\)"),
        (
            lambda: tr.recover(OPERATOR, create_uncomputable_array((9, np.nan))),
            "compute_chunk_sizes",
        ),
        (lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 36), "U3")), "must be numbers"),
        (
            lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 36)), rank=5),
            "degrees of freedom",
        ),
        (
            lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 36)), structure="psd"),
            "square",
        ),
        (
            lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 36)), weights=[1]),
            "36 real numbers",
        ),
        (
            lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 36))).predict(6, 0),
            "Invalid indices",
        ),
        (
            lambda: tr.recover(OPERATOR, create_uncomputable_array((9, 36))).plot(),
            "cannot be plotted",
        ),
        (
            lambda: Entries.varying((6, 8), 0.5)(create_uncomputable_array((9, 6, 8))),
            "Varying masks",
        ),
    ],
)
def test_invalid_input_raises_eagerly(call, message):
    with pytest.raises(tr.InputError, match=message):
        call()


def test_invalid_model_input_raises_eagerly(model):
    with pytest.raises(tr.InputError, match=r"\(9, 35\)"):
        model(create_uncomputable_array((9, 35)))
    with pytest.raises(tr.InputError, match="device 'abacus'"):
        model(create_uncomputable_array((9, 36)), device="abacus")


def test_nan_error_names_global_index(model):
    values = VALUES.reshape(3, 4, 36).copy()
    values[2, 3, 25] = np.nan
    chunked = da.from_array(values, (2, 3, 20))
    for lazy in model(chunked), tr.recover(OPERATOR, chunked).matrix:
        with pytest.raises(tr.InputError, match=r"nan at index \[2, 3, 25\]"):
            lazy.compute()
    with pytest.raises(tr.InputError, match=r"index \[0, 0, 25\] of chunk \[1, 1\]"):
        model(chunked[da.arange(3, chunks=2) > 0]).compute()


def test_each_chunk_is_solved_once_and_diagnosed_on_demand(monkeypatch):
    result = tr.recover(OPERATOR, LAYOUTS["split last axis"]())
    solved, probed, solve, probe = [], [], recovery.select_solver, DenseDiagnostics._run_probe
    monkeypatch.setattr(
        recovery, "select_solver", lambda *a, **k: solved.append(1) or solve(*a, **k)
    )
    monkeypatch.setattr(DenseDiagnostics, "_run_probe", lambda *a: probed.append(1) or probe(*a))
    result.matrix.compute()
    assert (len(solved), len(probed)) == (3, 0)
    dask.compute(*(getattr(result, name) for name in FIELDS), result.factors)
    assert len(solved) == 6
    assert probed
    result.summary()
    assert len(solved) == 9


def test_weights_are_serialized_in_one_task(model):
    values = da.ones((20, 36), chunks=(1, -1))
    for lazy in model(values), tr.recover(model.operator, values).matrix:
        sizes = [len(dumps(task)) for task in dict(dask.optimize(lazy)[0].dask).values()]
        assert sum(size > model.operator.A.nbytes for size in sizes) == 1


def test_computation_runs_on_current_client(model, monkeypatch):
    values, eager = LAYOUTS["split last axis"](), tr.recover(OPERATOR, VALUES)
    result, expected = tr.recover(OPERATOR, values), model(VALUES)
    monkeypatch.setattr(recovery, "select_solver", None)  # Only other processes can solve now.
    with start_local_cluster():
        matrices, reliable, outputs = dask.compute(result.matrix, result.reliable, model(values))
        assert "12 matrices of 6×8" in result.summary()
    np.testing.assert_allclose(matrices, eager.matrix, atol=1e-6)
    np.testing.assert_array_equal(reliable, eager.reliable)
    np.testing.assert_allclose(outputs, expected, atol=1e-10)


def test_import_does_not_load_dask():
    script = "import sys, thinrank.cli, thinrank.api.recovery; sys.exit('dask' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_lazy_noise_std_equals_eager(rng):
    values = VALUES[:6] + 0.01 * rng.standard_normal(VALUES[:6].shape)
    lazy = tr.recover(OPERATOR, da.from_array(values, chunks=3)).noise_std
    np.testing.assert_allclose(lazy.compute(), tr.recover(OPERATOR, values).noise_std, rtol=1e-4)
