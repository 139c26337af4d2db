"""The kernels over observed entries, against dense linear algebra."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers.ill_conditioned import sample_gaussian
from thinrank.linalg.sparse_observations import Prior
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.solvers.sparse.variable_projection import SparseTangentSpace

for_each_problem = given(
    st.integers(0, 99),
    st.sampled_from([(1, 1), (7, 5), (3, 700), (90, 60)]),
    st.sampled_from([1, 3, 16, 17, 35]),
    st.sampled_from([np.float64, np.complex128]),
)


def create_problem(seed, shape, rank, dtype):
    rng = np.random.default_rng(seed)
    mask = rng.random(shape) < 0.6
    mask[0] = mask[:, 0] = True
    values = sample_gaussian(rng, shape, dtype) * mask
    observations = ObservedMatrix.from_mask(mask, values[mask]).entries
    return (
        rng,
        mask,
        values,
        observations,
        *(sample_gaussian(rng, (length, rank), dtype) for length in shape),
    )


def compute_posterior(design, values, weights, prior):
    gram = (design.T * weights) @ design.conj() + prior.precision
    covariance = np.linalg.inv(gram)
    rhs = (values * weights) @ design.conj() + prior.mean @ prior.precision
    return rhs @ covariance, covariance


def create_prior(rng, rank, dtype):
    root = sample_gaussian(rng, (rank, 2 * rank), dtype)
    return Prior(sample_gaussian(rng, (rank,), dtype), root @ root.conj().T + np.eye(rank))


@for_each_problem
def test_products_equal_dense_products(seed, shape, rank, dtype):
    _, mask, values, observations, left, right = create_problem(seed, shape, rank, dtype)
    for actual, expected in [
        (observations.rows.sample_product(left, right), (left @ right.T)[mask]),
        (observations.cols.sample_product(right, left), (left @ right.T)[mask]),
        (observations.rows.multiply_dense(observations.values, right), values @ right.conj()),
        (observations.cols.multiply_dense(observations.values, left), values.T @ left.conj()),
    ]:
        np.testing.assert_allclose(actual, expected, atol=1e-11)


@for_each_problem
def test_row_posterior_equals_dense_solution(seed, shape, rank, dtype):
    rng, mask, values, observations, left, right = create_problem(seed, shape, rank, dtype)
    prior = create_prior(rng, rank, dtype)
    means, covariances, _ = observations.rows.solve_rows(
        left, right, observations.values, prior, noise_variance=0.5, damping=0.0
    )
    for i, row_mask in enumerate(mask):
        mean, covariance = compute_posterior(right[row_mask], values[i, row_mask], 2.0, prior)
        np.testing.assert_allclose(means[i], mean, atol=1e-10)
        np.testing.assert_allclose(covariances[i], covariance, atol=1e-10)


@for_each_problem
def test_cavity_message_equals_leave_one_out_prediction(seed, shape, rank, dtype):
    rng, _, values, observations, left, right = create_problem(seed, shape, rank, dtype)
    prior, records = create_prior(rng, rank, dtype), np.zeros((len(observations), 4), dtype)
    records[:, 0], records[:, 2] = observations.values, (variances := rng.random(len(observations)))
    means, _, _ = observations.rows.solve_rows(
        left,
        right,
        records,
        prior,
        noise_variance=0.5,
        damping=0.0,
        other_covariance=np.eye(rank, dtype=dtype),
    )
    entry = rng.integers(shape[1])  # The first row is full.
    weights = (np.arange(shape[1]) != entry) / (0.5 + variances[: shape[1]])
    mean, covariance = compute_posterior(right, values[0], weights, prior)
    expected = (
        (means[0] - mean) @ right[entry],
        right[entry].conj() @ covariance @ right[entry],
        values[0, entry] - mean @ right[entry],
    )
    np.testing.assert_allclose(records[entry, 1:], expected, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_iterative_rows_converge_to_direct_solution(dtype):
    rng, _, _, observations, left, right = create_problem(0, (5, 900), 40, dtype)
    prior, messages = create_prior(rng, 40, dtype), np.zeros((len(observations), 4), dtype)
    messages[:, 0], messages[:, 2] = observations.values, rng.random(len(observations))
    messages[:, 1] = 0.1 * sample_gaussian(rng, (len(observations),), dtype)

    def solve_rows(start, is_iterative):
        records, identity = messages.copy(), np.eye(40, dtype=dtype)
        options = {"damping": 0.0, "other_covariance": identity, "is_iterative": is_iterative}
        return *observations.rows.solve_rows(start, right, records, prior, **options)[:2], records

    for _ in range(15):
        left, variances, records = solve_rows(left, True)
    means, covariance, expected_records = solve_rows(left, False)
    assert np.linalg.norm(left - means) < 1e-3 * np.linalg.norm(means)
    np.testing.assert_allclose(variances.diagonal(), covariance.diagonal(), rtol=0.05)
    errors = records[:, 3] - expected_records[:, 3]
    assert np.linalg.norm(errors) < 0.02 * np.linalg.norm(expected_records[:, 3])


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_gauss_newton_step_is_least_squares_on_tangent_space(dtype):
    _, mask, _, observations, left, right = create_problem(0, (30, 20), 2, dtype)
    tangent = SparseTangentSpace(observations, left, right := np.linalg.qr(right).Q)
    left_step, right_step, _ = tangent.solve_step(observations.values.copy(), 0, 1e-10, 500)
    change = left_step @ right.T + left @ right_step.T
    span = np.hstack([np.kron(np.eye(30), right), np.kron(left, np.eye(20))])
    expected = span @ np.linalg.lstsq(span[mask.ravel()], observations.values)[0]
    np.testing.assert_allclose(change.ravel(), expected, atol=1e-7)
    squared_norms = tangent.compute_squared_norms(np.concatenate([left_step, right_step]))
    assert squared_norms.sum() == pytest.approx(np.linalg.norm(change) ** 2)


@given(st.integers(0, 99), st.sampled_from([1, 5, 32, 40]))
def test_samples_have_posterior_mean_and_covariance(seed, rank):
    rng, mask, values, observations, left, right = create_problem(seed, (4, 300), rank, np.float32)
    precision = create_prior(rng, rank, np.float32).precision.astype(np.float32)
    noise_variances, column_precisions = (
        0.5 + rng.random(length, np.float32) for length in mask.shape
    )
    problem = right, values[mask], Prior(left, precision), noise_variances, column_precisions
    outputs = [
        observations.rows.sample_rows(*problem, 0 * left + basis_vector)
        for basis_vector in np.eye(rank, dtype="f")
    ]
    for i, row_mask in enumerate(mask):
        prior, root = Prior(left[i], precision), np.array([output[1][i] for output in outputs])
        mean, covariance = compute_posterior(
            right[row_mask],
            values[i, row_mask],
            column_precisions[row_mask] / noise_variances[i],
            prior,
        )
        np.testing.assert_allclose(outputs[0][0][i], mean, atol=2e-4)
        np.testing.assert_allclose(root.T @ root, covariance, atol=2e-6)
