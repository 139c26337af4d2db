"""`kernels.row_solve.solve_rows` for belief propagation, at a cost linear in the rank.

Each row's mean takes a few steps of conjugate gradients from its previous value, as in Takács,
Pilászy and Tikk (2011). Its covariance is approximated by a diagonal matrix, as in approximate
message passing. That is accurate if the components are uncorrelated over the row's entries.
"""

from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.kernels.compiler import inline_subroutine, kernel
from thinrank.kernels.normal_equations import SHIFT, VALUE, VARIANCE, compute_squared_magnitude
from thinrank.kernels.row_solve import compute_cavity_direction, send_cavity_message
from thinrank.kernels.simd_rows import (
    dot_rows,
    get_chunk_offsets,
    load_chunk,
    multiply_row_chunk,
    store_chunk,
    sum_lanes,
)
from thinrank.kernels.simd_vector import conj, zeros_like
from thinrank.kernels.sparse_products import prefetch_operands

# The rows of the workspace.
_DIRECTION, _GRADIENT, _SEARCH, _PRODUCT, _VARIANCES = range(5)
_CG_STEP_COUNT, _FIXED_POINT_STEP_COUNT = 2, 3


@inline_subroutine
def _add_scaled_row(out: FloatArray, i: int, scale: Any, rows: FloatArray, j: int) -> None:
    """Add `scale * conj(rows[j])` to `out[i]`."""
    for offset in get_chunk_offsets(out):
        chunk = load_chunk(out, i, offset) + scale * conj(load_chunk(rows, j, offset))
        store_chunk(out, i, offset, chunk)


@inline_subroutine
def _compute_weighted_norm(rows: FloatArray, i: int, workspace: FloatArray) -> Any:
    """Return the sum of |rows[i]|², weighted by the variances."""
    sums = zeros_like(rows)
    for offset in get_chunk_offsets(rows):
        chunk = load_chunk(rows, i, offset)
        sums += chunk * conj(chunk) * load_chunk(workspace, _VARIANCES, offset)
    return sum_lanes(sums).real


@inline_subroutine
def _accumulate_products(
    begin: int,
    end: int,
    entries: Any,
    noise_variance: float,
    vector: FloatArray,
    step: int,
    workspace: FloatArray,
) -> float:
    """Add `vector` times the cavity rows' Gram matrix to the product. Return the quadratic form.

    Step 0 subtracts the entries' values first, and adds the Gram matrix's diagonal to the row of
    the variances. The last step needs only the quadratic form.
    """
    indices, data_indices, other_factor, records, _ = entries
    along_direction = dot_rows(vector, 0, workspace, _DIRECTION)
    direction_sum, squared_norm = 0 * along_direction, 0.0
    for entry in range(begin, end):
        index, column = data_indices[entry], indices[entry]
        shift, weight = records[index, SHIFT], 1 / (noise_variance + records[index, VARIANCE].real)
        term = dot_rows(vector, 0, other_factor, column) - shift * along_direction
        squared_norm += weight * compute_squared_magnitude(term)
        if step == 0:
            prefetch_operands(entry, indices, data_indices, other_factor, records, 0)
            term -= records[index, VALUE]
            for offset in get_chunk_offsets(vector):
                chunk = load_chunk(other_factor, column, offset)
                diagonal = load_chunk(workspace, _VARIANCES, offset) + weight * chunk * conj(chunk)
                store_chunk(workspace, _VARIANCES, offset, diagonal)
        if step < _CG_STEP_COUNT:
            _add_scaled_row(workspace, _PRODUCT, weight * term, other_factor, column)
            direction_sum -= weight * term * np.conj(shift)
    _add_scaled_row(workspace, _PRODUCT, direction_sum, workspace, _DIRECTION)
    return squared_norm


@inline_subroutine
def _invert_diagonal(count: int, prior_precision: FloatArray, workspace: FloatArray) -> None:
    """Replace the Gram matrix's diagonal by the posterior variances.

    Chance correlation among the components reduces the information in the row's `count` entries
    by the complement of their mean leverage.
    """
    complement, diagonal = 1.0, workspace[_VARIANCES]
    for _ in range(_FIXED_POINT_STEP_COUNT):
        dof = 0.0
        for k in range(len(prior_precision)):
            dof += diagonal[k].real / (prior_precision[k, k].real + complement * diagonal[k].real)
        complement = 1 / (1 + dof / count)
    for k in range(len(prior_precision)):
        diagonal[k] = 1 / (prior_precision[k, k].real + complement * diagonal[k].real)


@kernel
def update_rows(
    indptr: IndexArray,
    entries: Any,
    factor: FloatArray,
    noise_variance: float,
    prior_mean: FloatArray,
    prior_precision: FloatArray,
    other_covariance: FloatArray,
    covariance_sum: FloatArray,
    statistics: FloatArray,
    workspace: FloatArray,
) -> None:
    """Move each row of `factor` toward its posterior mean. See `kernels.row_solve.solve_rows`."""
    indices, data_indices, other_factor, records, _ = entries
    search = workspace[_SEARCH : _SEARCH + 1]
    for i in range(len(factor)):
        row, begin, end = factor[i : i + 1], indptr[i], indptr[i + 1]
        compute_cavity_direction(row, other_covariance, workspace)
        for offset in get_chunk_offsets(row):
            deviation = load_chunk(row, 0, offset) - load_chunk(prior_mean, 0, offset)
            store_chunk(search, 0, offset, deviation)
            store_chunk(workspace, _VARIANCES, offset, zeros_like(row))
            store_chunk(workspace, _GRADIENT, offset, zeros_like(row))

        # Step 0 computes the gradient. Each later one minimizes along the search direction.
        squared_norm, step_size = np.inf, 1.0
        for step in range(_CG_STEP_COUNT + 1):
            for offset in get_chunk_offsets(row):
                prior_term = multiply_row_chunk(search, 0, prior_precision, offset)
                store_chunk(workspace, _PRODUCT, offset, prior_term)
            if step == 0:
                _accumulate_products(begin, end, entries, noise_variance, row, 0, workspace)
                _invert_diagonal(end - begin, prior_precision, workspace)
            else:
                curvature = 1e-300
                for k in range(len(prior_precision)):
                    curvature += (search[0, k] * np.conj(workspace[_PRODUCT, k])).real
                curvature += _accumulate_products(
                    begin, end, entries, noise_variance, search, step, workspace
                )
                step_size = squared_norm / curvature
                for k in range(len(prior_precision)):
                    row[0, k] += step_size * search[0, k]
            for k in range(len(prior_precision)):
                workspace[_GRADIENT, k] += step_size * workspace[_PRODUCT, k]
            previous_norm = squared_norm + 1e-300
            squared_norm = _compute_weighted_norm(workspace, _GRADIENT, workspace)
            for k in range(len(prior_precision)):
                search[0, k] *= squared_norm / previous_norm
                search[0, k] -= workspace[_VARIANCES, k] * workspace[_GRADIENT, k]

        for k in range(len(prior_precision)):
            covariance_sum[k, k] += workspace[_VARIANCES, k]
        along_direction = dot_rows(row, 0, workspace, _DIRECTION)
        for entry in range(begin, end):
            index, column = data_indices[entry], indices[entry]
            residual = records[index, VALUE] - dot_rows(row, 0, other_factor, column)
            residual += records[index, SHIFT] * along_direction
            variance = _compute_weighted_norm(other_factor, column, workspace)
            leverage = variance / (variance + noise_variance + records[index, VARIANCE].real)
            send_cavity_message(records[index], residual, leverage, noise_variance, statistics[i])
