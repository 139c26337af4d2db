"""The input formats of `complete` for one matrix, and the members of its result."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from threadpoolctl import threadpool_limits

import thinrank as tr
from tests.helpers.masks import apply_mask, sample_completion_problem, sample_with_spectrum

METHODS = [{}, {"rank": 2, "method": "gauss-newton"}]


def to_sparse(data):
    observed_mask = ~np.isnan(data)
    return scipy.sparse.coo_array((data[observed_mask], np.nonzero(observed_mask)), data.shape)


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("scale", [1e-8, 1e8, 1e-200, 1e200])
def test_result_is_scale_invariant(rng, options, scale):
    data = sample_completion_problem(rng, (90, 70), 2, 6, noise=0.05)[1]
    unscaled, scaled = tr.complete(data, **options), tr.complete(scale * data, **options)
    np.testing.assert_allclose(scaled.matrix / scale, unscaled.matrix, atol=1e-9)
    assert scaled.error_estimate / scale == pytest.approx(unscaled.error_estimate)


@pytest.mark.parametrize("options", METHODS)
@pytest.mark.parametrize("axes", [(), (3,)])
def test_columns_may_have_very_different_scales(rng, options, axes):
    (truth, data), scales = (
        sample_completion_problem(rng, (60, 20), 2, 5),
        np.geomspace(1e-9, 1e9, 20),
    )
    result = tr.complete(np.broadcast_to(data * scales, axes + data.shape), **options)
    np.testing.assert_allclose(result.matrix / scales - truth, 0, atol=1e-6)
    assert np.all(result.reliable)


def test_noise_is_estimated_in_each_column_scale(rng):
    (truth, data), scales = (
        sample_completion_problem(rng, (400, 30), 4, 4, noise=0.1),
        np.geomspace(1e-6, 1e6, 30),
    )
    missing_mask = np.isnan(data)
    unscaled, scaled = (
        tr.complete(
            scipy.sparse.coo_array((each[~missing_mask], np.nonzero(~missing_mask)), data.shape)
        )
        for each in (data, data * scales)
    )
    error = np.std((scaled.matrix / scales - truth)[missing_mask])
    assert error < 1.2 * np.std((unscaled.matrix - truth)[missing_mask])
    assert np.mean((scaled.std / scales)[missing_mask]) == pytest.approx(
        np.hypot(error, 0.1), rel=0.2
    )


@pytest.mark.parametrize("constant", [0.0, 7.5, -3e9])
@pytest.mark.parametrize("axes", [(), (2,)])
def test_constant_column_gives_constant(rng, constant, axes):
    truth = sample_with_spectrum(rng, (80, 30), 2)
    truth[:, 4] = constant
    truth = np.broadcast_to(truth, axes + truth.shape)
    result = tr.complete(data := apply_mask(truth, rng.random(truth.shape) < 0.7))
    np.testing.assert_allclose(result.matrix, truth, rtol=1e-6, atol=1e-6)
    assert np.all(result.reliable)
    assert np.sum(result.n_measurements) == np.count_nonzero(~np.isnan(data))


def test_entries_equal_by_chance_are_not_constant_column(rng):
    truth = np.outer(1.0 + (rng.random(100) < 0.15), np.ones(100))
    result = tr.complete(apply_mask(truth, rng.random(truth.shape) < 0.12))
    np.testing.assert_allclose(result.matrix, truth, atol=1e-6)


@pytest.mark.parametrize("container", [np.asarray, to_sparse])
@pytest.mark.parametrize("options", [*METHODS, {"method": "svt"}])
def test_disconnected_entries_are_undetermined(rng, container, options):
    truth = 2 * sample_with_spectrum(rng, (90, 80), 2)
    is_connected = np.equal.outer(np.arange(90) < 40, np.arange(80) < 40)
    is_connected[:, 3] = is_connected[60] = False
    result = tr.complete(
        container(apply_mask(truth, is_connected & (rng.random((90, 80)) < 0.9))), **options
    )
    for actual in result.undetermined, np.isnan(result.matrix), np.isnan(result.std):
        np.testing.assert_array_equal(actual, ~is_connected)
    assert result.n_undetermined == (~is_connected).sum()
    assert not result.reliable
    if options.get("method") != "svt":
        np.testing.assert_allclose(result.matrix[is_connected], truth[is_connected], atol=1e-5)


def make_read_only(data):
    data.flags.writeable = False
    return data


FORMS = {
    "big-endian": lambda data: data.astype(">f8"),
    "read-only": make_read_only,
    "strided": lambda data: np.repeat(data, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray,
    "masked integers": lambda data: np.ma.array(
        np.nan_to_num(data).astype(int), mask=np.isnan(data)
    ),
    "sparse integers": lambda data: to_sparse(data).astype(np.int16),
    "sparse with NaN": lambda data: scipy.sparse.csr_array(
        (data.ravel(), np.indices(data.shape).reshape(2, -1))
    ),
    "old sparse": lambda data: scipy.sparse.csc_matrix(to_sparse(data)),
    **{
        name: lambda data, name=name: to_sparse(data).asformat(name)
        for name in ("csr", "lil", "dok")
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_result_is_independent_of_container_and_counts_stored_zeros(rng, form):
    truth = 1.0 * rng.integers(-2, 3, (70, 2)) @ rng.integers(-2, 3, (2, 60))
    data = apply_mask(truth, rng.random(truth.shape) < 0.5)
    result = tr.complete(FORMS[form](data.copy()))
    np.testing.assert_array_equal(result.matrix, tr.complete(data).matrix)
    assert result.n_measurements == np.count_nonzero(~np.isnan(data))


def test_out_of_bounds_diagonal_values_are_not_observations():
    matrix = scipy.sparse.dia_array(([[1.0, 2, 3], [0, 4, 5]], [0, 1]), (3, 3))
    assert tr.complete(matrix).n_measurements == 5


def test_booleans_are_numbers(rng):
    truth, mask = np.outer(*rng.random((2, 70)) < 0.6), rng.random((70, 70)) < 0.4
    np.testing.assert_allclose(tr.complete(np.ma.array(truth, mask=mask)).matrix, truth, atol=1e-6)


def test_sparse_input_is_neither_modified_nor_aliased(rng):
    data = sample_completion_problem(rng, (70, 70), 2, 5)[1]
    matrix = to_sparse(data).tocsr()
    original, result = matrix.copy(), tr.complete(matrix)
    np.testing.assert_array_equal(matrix.data, original.data)
    matrix.data[:], matrix.indices[:] = 0, 0
    np.testing.assert_array_equal(result.matrix, tr.complete(data).matrix)


@pytest.mark.parametrize("options", [{}, {"rank": 1, "method": "gauss-newton"}, {"method": "svt"}])
def test_zero_single_row_and_empty_inputs(options):
    zeros = tr.complete(np.where(np.eye(5), np.nan, 0), **options)
    assert (zeros.rank, zeros.matrix.any(), zeros.factors[0].shape) == (0, False, (5, 0))
    np.testing.assert_array_equal(tr.complete([[1, np.nan, 3]], **options).matrix, [[1, np.nan, 3]])
    assert tr.complete(np.zeros((0, 99, 99)), **options).matrix.shape == (0, 99, 99)


def test_matrix_without_entries_is_undetermined():
    result = tr.complete(scipy.sparse.csr_array((4, 3)))
    assert np.isnan(result.matrix).all()
    assert "leaves 12 entries undetermined" in result.summary()


def test_predict_equals_indexed_matrix(rng):
    data = sample_completion_problem(rng, (70, 80), 2, 6, noise=0.1)[1]
    data[:, 5] = np.nan
    result = tr.complete(data)
    indices = rng.integers(70, size=(2, 500))
    for index in (
        (3, -1),
        (slice(None), 5),
        tuple(indices),
        np.ix_([1, 2], [5, 6, 7]),
        (slice(0), 1),
    ):
        np.testing.assert_allclose(result.predict(*index), result.matrix[index], atol=1e-12)
    with pytest.raises(tr.InputError, match=r"Invalid indices for shape \(70, 80\)"):
        result.predict(70, 0)


@pytest.mark.parametrize(
    "index",
    [
        (slice(None, None, -2), slice(1, 99)),
        (slice(1, 3), [[0, 1], [-1, 2]]),
        ([[0], [-4]], slice(2)),
        (np.arange(4) % 2 == 0, np.uint8(3)),
        (..., 2),
        ([], []),
    ],
)
def test_predict_follows_numpy_indexing(index):
    data = np.arange(20.0).reshape(4, 5)
    actual = tr.complete(to_sparse(data)).predict(*index)
    np.testing.assert_array_equal(actual, data[index], strict=True)


@pytest.mark.parametrize("rows", [-5, 10**30, 1.0, "a", [True], [0, 1, 2], slice(0.5)])
def test_predict_rejects_invalid_indices(rows):
    with pytest.raises(tr.InputError, match=r"shape \(4, 5\)"):
        tr.complete(to_sparse(np.ones((4, 5)))).predict(rows, [0, 1])


def test_constant_column_is_filled_whatever_empty_row_count(rng):
    truth = sample_with_spectrum(rng, (80, 30), 2)
    truth[:, 4] = 7.5
    small = to_sparse(apply_mask(truth, rng.random(truth.shape) < 0.7))
    coords = 10**5 * small.row, 10**5 * small.col
    result = tr.complete(scipy.sparse.coo_array((small.data, coords), (10**7, 10**7)))
    np.testing.assert_array_equal(result.predict(10**5 * np.arange(80), 4 * 10**5), 7.5)


def test_huge_sparse_matrix_never_becomes_dense(rng):
    size, (truth, data) = 2_000_000, sample_completion_problem(rng, (100, 100), 2, 6)
    small, indices = to_sparse(data), np.sort(rng.choice(size, 100, replace=False))
    huge = scipy.sparse.coo_array(
        (small.data, (indices[small.row], indices[small.col])), (size, size)
    )
    tracemalloc.start()
    result = tr.complete(huge)
    np.testing.assert_allclose(result.predict(indices[:, None], indices), truth, atol=1e-6)
    assert result.factors[0].shape == (size, 2)
    assert "2,000,000×2,000,000" in result.summary()
    assert tracemalloc.get_traced_memory()[1] < 5e8
    tracemalloc.stop()
    for name in "matrix", "std":
        with pytest.raises(tr.InputError, match=r"2,000,000×2,000,000 and take 32,000\.0 GB"):
            getattr(result, name)


@pytest.mark.parametrize("options", [*METHODS, {"method": "svt", "iterations": 5}])
def test_result_is_independent_of_thread_count(rng, options):
    data, matrices = sample_completion_problem(rng, (700, 600), 2, 60, noise=0.1)[1], []
    for threads in 1, 2:
        with threadpool_limits(threads):
            matrices.append(tr.complete(data, **options).matrix)
    np.testing.assert_array_equal(*matrices)


def create_coo(values, rows, cols, shape=(3, 3)):
    return scipy.sparse.coo_array((values, (rows, cols)), shape)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (create_coo([1, -np.inf], [0, 2], [0, 1]), {}, r"-inf at index \[2, 1\]"),
        (create_coo([1, 2, 3], [2, 0, 2], [1, 0, 1]), {}, r"Entry \[2, 1\].* more than once"),
        (scipy.sparse.eye_array(100), {"rank": 2}, "396 degrees of freedom.* 100 measurements"),
        (np.eye(3), {"method": "gauss-newton"}, "needs a rank"),
        (np.eye(3), {"method": "svt", "rank": 1}, "rank=1 does not apply to method"),
        (np.eye(3), {"tau": 1}, "only to 'svt'"),
        (np.eye(3), {"rank": 4}, "from 1 to 3"),
    ],
)
def test_invalid_input_raises_input_error(data, options, message):
    with pytest.raises(tr.InputError, match=message):
        tr.complete(data, **options)
