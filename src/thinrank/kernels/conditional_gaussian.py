"""The conditional Gaussian distribution of each row's missing entries.

With missing indices m and observed indices o, it follows from the block P[m, m] of the precision
matrix, or from the block C[o, o] of the covariance matrix. Either is factored as L D Lᵀ by the
left-looking algorithm (Golub and Van Loan, Matrix Computations, 2013), which accumulates each chunk
of a row in registers. This is the E-step of EM (Dempster, Laird and Rubin, 1977).

In `condition_rows`, `workspace[0]` holds the rows of D Lᵀ and `workspace[1]` those of L⁻¹, and the
three rows of `vectors` are named below. `solve_component_blocks` instead factors the blocks of a
mixture's components together, since they share their indices.
"""

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.kernels.compiler import inline_subroutine, kernel
from thinrank.kernels.simd_rows import get_chunk_length, load_chunk, store_chunk, sum_lanes
from thinrank.kernels.simd_vector import Vector, sqrt, zeros_like

_INVERSE_PIVOTS, _MULTIPLIERS, _OUTPUT = range(3)


@inline_subroutine
def _partition_indices(missing_mask: BoolArray, is_covariance: bool, indices: IndexArray) -> int:
    """Set `indices` to the block's, ascending, and then the others. Return the block's size."""
    size, last = 0, len(missing_mask) - 1
    for j in range(len(missing_mask)):  # Branches would be mispredicted.
        is_in_block = missing_mask[j] != is_covariance
        indices[size] = indices[last] = j
        size, last = size + is_in_block, last - (not is_in_block)
    return size


@inline_subroutine
def _combine_rows(
    vectors: FloatArray, rows: FloatArray, start: int, stop: int, offset: int
) -> Vector:
    """Return the chunk at `offset` of the multipliers times `rows[start:stop]`."""
    sums = zeros_like(rows)
    for j in range(start, stop):
        sums += vectors[_MULTIPLIERS, j] * load_chunk(rows, j, offset)
    return sums


@inline_subroutine
def _factor_block(
    matrix: FloatArray,
    rhs: FloatArray,
    indices: IndexArray,
    size: int,
    width: int,
    compute_inverse: bool,
    upper: FloatArray,
    lower: FloatArray,
    vectors: FloatArray,
) -> float:
    """Factor the block at `indices[:size]`, and return its log determinant.

    The columns `indices[size:width]` are eliminated with it, and so is `rhs`, as column `width`.
    """
    length, log_determinant, pivot_product = get_chunk_length(upper), 0.0, 1.0
    for k in range(size):
        first = k - k % length
        store_chunk(upper, k, first, zeros_like(upper))
        store_chunk(upper, k, width - width % length, zeros_like(upper))
        for j in range(k, width):
            upper[k, j] = matrix[indices[k], indices[j]]
        upper[k, width] = rhs[indices[k]]
        for j in range(k):
            vectors[_MULTIPLIERS, j] = -upper[j, k] * vectors[_INVERSE_PIVOTS, j]
        for offset in range(first, width + 1, length):
            update = _combine_rows(vectors, upper, 0, k, offset)
            store_chunk(upper, k, offset, load_chunk(upper, k, offset) + update)
        if compute_inverse:
            for offset in range(0, k + 1, length):
                store_chunk(lower, k, offset, _combine_rows(vectors, lower, offset, k, offset))
            lower[k, k] = 1
        vectors[_INVERSE_PIVOTS, k] = 1 / upper[k, k]
        pivot_product *= upper[k, k]
        if k % 8 == 7:  # One logarithm per eight pivots, whose product cannot overflow.
            log_determinant, pivot_product = log_determinant + np.log(pivot_product), 1.0
    return float(log_determinant + np.log(pivot_product))


@inline_subroutine
def _substitute_backward(upper: FloatArray, size: int, width: int, vectors: FloatArray) -> None:
    """Set the output to the negated solution for the right-hand side in column `width`."""
    length = get_chunk_length(upper)
    for offset in range(0, size, length):
        store_chunk(vectors, _OUTPUT, offset, zeros_like(upper))
    for k in range(size - 1, -1, -1):
        sums = zeros_like(upper)
        for offset in range(k - k % length, size, length):
            sums += load_chunk(upper, k, offset) * load_chunk(vectors, _OUTPUT, offset)
        vectors[_OUTPUT, k] = -(upper[k, width] + sum_lanes(sums)) * vectors[_INVERSE_PIVOTS, k]


@inline_subroutine
def _add_inverse(
    lower: FloatArray,
    indices: IndexArray,
    size: int,
    weight: float,
    vectors: FloatArray,
    out: FloatArray,
) -> None:
    """Add the lower triangle of `weight` L⁻ᵀ D⁻¹ L⁻¹ to `out`, with half of its diagonal."""
    for k in range(size):
        for j in range(k, size):
            vectors[_MULTIPLIERS, j] = weight * lower[j, k] * vectors[_INVERSE_PIVOTS, j]
        for offset in range(0, k + 1, get_chunk_length(lower)):
            store_chunk(vectors, _OUTPUT, offset, _combine_rows(vectors, lower, k, size, offset))
        for j in range(k):
            out[indices[k], indices[j]] += vectors[_OUTPUT, j]
        out[indices[k], indices[k]] += vectors[_OUTPUT, k] / 2


@inline_subroutine
def _sum_scaled_squares(rows: FloatArray, size: int, width: int, vectors: FloatArray) -> None:
    """Set the output to the diagonal of Rᵀ D⁻¹ R, for R = `rows[:size, :width]`.

    R is L⁻¹ if it is square, and its chunks above the diagonal are not read.
    """
    for offset in range(0, width, get_chunk_length(rows)):
        sums = zeros_like(rows)
        for k in range(offset if width == size else 0, size):
            chunk = load_chunk(rows, k, offset)
            sums += vectors[_INVERSE_PIVOTS, k] * chunk * chunk
        store_chunk(vectors, _OUTPUT, offset, sums)


@kernel
def condition_rows(
    missing_masks: BoolArray,
    matrices: FloatArray,
    is_covariance: bool,
    rhs: FloatArray,
    solutions: FloatArray,
    log_determinants: FloatArray,
    weights: FloatArray,
    inverse_sums: FloatArray,
    variances: FloatArray,
    indices: IndexArray,
    workspace: FloatArray,
    vectors: FloatArray,
) -> None:
    """Factor a block of `matrices[table, component]` for each row of `missing_masks[table]`.

    The block is of the observed indices if `is_covariance`, and otherwise of the missing ones. An
    output is skipped if it is empty. `solutions` receives the negated solution for `rhs` at the
    block's indices, and `log_determinants` the block's; without them, a row of zero weight is
    skipped. The weighted inverses are added to `inverse_sums[table, component]` as in
    `_add_inverse`, or the weighted conditional variances to `variances[table]`. The other
    arguments are scratch arrays.
    """
    upper, lower, column_count = workspace[0], workspace[1], matrices.shape[2]
    needs_complement = is_covariance and len(variances) > 0
    needs_inverse = len(inverse_sums) > 0 or (len(variances) > 0 and not is_covariance)
    for t in range(len(matrices)):
        for c in range(matrices.shape[1]):
            matrix = matrices[t, c]
            for i in range(missing_masks.shape[1]):
                weight = weights[t, c, i]
                if weight == 0 and not len(solutions):
                    continue
                size = _partition_indices(missing_masks[t, i], is_covariance, indices)
                width = column_count if needs_complement else size
                row = rhs[t, c, i] if len(solutions) else matrix[0]
                log_determinant = _factor_block(
                    matrix, row, indices, size, width, needs_inverse, upper, lower, vectors
                )
                if len(solutions):
                    log_determinants[t, c, i] = log_determinant
                    _substitute_backward(upper, size, width, vectors)
                    for k in range(size):
                        solutions[t, c, i, indices[k]] = vectors[_OUTPUT, k]
                if len(inverse_sums):
                    _add_inverse(lower, indices, size, weight, vectors, inverse_sums[t, c])
                elif len(variances):
                    _sum_scaled_squares(upper if is_covariance else lower, size, width, vectors)
                    for k in range(size if is_covariance else 0, width):
                        j, variance = indices[k], vectors[_OUTPUT, k]
                        if is_covariance:  # The Schur complement.
                            variance = matrix[j, j] - variance
                        variances[t, i, j] += weight * variance


@inline_subroutine
def _subtract_products(
    value: Vector, factor: FloatArray, first: int, second: int, count: int
) -> Vector:
    """Subtract the products of `count` consecutive entries of `factor` from each of two indices."""
    for j in range(count):
        value -= load_chunk(factor, first + j, 0) * load_chunk(factor, second + j, 0)
    return value


@kernel
def solve_component_blocks(
    missing_masks: BoolArray,
    matrices: FloatArray,
    is_covariance: bool,
    rhs: FloatArray,
    solutions: FloatArray,
    log_determinants: FloatArray,
    indices: IndexArray,
    factor: FloatArray,
) -> None:
    """Compute the first two outputs of `condition_rows`, with one component in each SIMD lane.

    `matrices` has the axes (table, row × column, component). `factor` is scratch space for the
    packed rows of the Cholesky factor with reciprocal pivots, the right-hand side, and a product.
    """
    length, (_, component_count, row_count, column_count) = get_chunk_length(factor), rhs.shape
    for t in range(len(matrices)):
        matrix = matrices[t]
        for offset in range(0, component_count, length):
            lane_count = min(length, component_count - offset)
            for i in range(row_count):
                size = _partition_indices(missing_masks[t, i], is_covariance, indices)
                last = size * (size + 1) // 2
                for c in range(lane_count):
                    log_determinants[t, offset + c, i] = 0
                    for k in range(size):
                        factor[last + k, c] = rhs[t, offset + c, i, indices[k]]
                product = zeros_like(factor) + 1.0
                for a in range(size):
                    start = a * (a + 1) // 2
                    for b in range(a + 1):
                        other = b * (b + 1) // 2
                        value = load_chunk(matrix, indices[a] * column_count + indices[b], offset)
                        value = _subtract_products(value, factor, start, other, b)
                        if b < a:
                            value *= load_chunk(factor, other + b, 0)
                        else:
                            value = 1.0 / sqrt(value)
                            product *= value
                        store_chunk(factor, start + b, 0, value)
                    value = _subtract_products(
                        load_chunk(factor, last + a, 0), factor, last, start, a
                    )
                    store_chunk(factor, last + a, 0, value * load_chunk(factor, start + a, 0))
                    if a % 16 == 15 or a == size - 1:  # The product of 16 cannot overflow.
                        store_chunk(factor, last + size, 0, product)
                        product = zeros_like(factor) + 1.0
                        for c in range(lane_count):
                            log_determinants[t, offset + c, i] -= 2 * np.log(factor[last + size, c])
                for a in range(size - 1, -1, -1):
                    start = a * (a + 1) // 2
                    value = load_chunk(factor, last + a, 0) * load_chunk(factor, start + a, 0)
                    store_chunk(factor, last + a, 0, value)
                    for b in range(a):
                        update = value * load_chunk(factor, start + b, 0)
                        store_chunk(factor, last + b, 0, load_chunk(factor, last + b, 0) - update)
                for c in range(lane_count):
                    for k in range(size):
                        solutions[t, offset + c, i, indices[k]] = -factor[last + k, c]
