"""The normal equations of one factor row, given the other factor and a Gaussian prior.

Entries are indexed as in `kernels.sparse_products`. Each has a row of `records`: its VALUE and,
in belief propagation, a cavity (leave-one-out) message from the other factor. SHIFT is the change
in the entry's prediction that is due to the entry itself, and VARIANCE is the variance of the
prediction without it. RESIDUAL, that prediction's error, is an output only.
"""

from typing import Any

from thinrank.core.arrays import FloatArray
from thinrank.kernels.compiler import inline_subroutine
from thinrank.kernels.simd_rows import (
    add_product,
    dot_rows,
    get_chunk_offsets,
    load_chunk,
    multiply_row_chunk,
    store_chunk,
)
from thinrank.kernels.simd_vector import conj, zeros_like
from thinrank.kernels.sparse_products import prefetch_operands

VALUE, SHIFT, VARIANCE, RESIDUAL = range(4)


@inline_subroutine
def compute_squared_magnitude(number: Any) -> Any:
    """Return |number|²."""
    return number.real**2 + number.imag**2


@inline_subroutine
def gather_design_rows(
    first: int,
    count: int,
    entries: Any,
    noise_variance: float,
    tiles: FloatArray,
    direction: FloatArray,
) -> None:
    """Set `tiles[0]` to the other factor's cavity rows, and `tiles[1]` to weighted conjugates.

    `entries` is `(indices, data_indices, other_factor, records, column_precisions)`, where
    `column_precisions` is empty or has one weight per column. `direction[0]` is the cavity
    direction, along which each SHIFT is removed.
    """
    indices, data_indices, other_factor, records, column_precisions = entries
    design, weighted, noise_precision = tiles[0], tiles[1], 1 / noise_variance
    for n in range(count):
        prefetch_operands(first + n, indices, data_indices, other_factor, records, 0)
        data_index, column = data_indices[first + n], indices[first + n]
        shift, weight = records.dtype.type(0), noise_precision
        if records.shape[1] > 1:
            shift, weight = (
                records[data_index, SHIFT],
                1 / (noise_variance + records[data_index, VARIANCE].real),
            )
        if len(column_precisions):
            weight *= column_precisions[column]
        for offset in get_chunk_offsets(other_factor):
            chunk = load_chunk(other_factor, column, offset) - shift * load_chunk(
                direction, 0, offset
            )
            store_chunk(design, n, offset, chunk)
            store_chunk(weighted, n, offset, conj(chunk) * weight)


@inline_subroutine
def assemble_system(
    begin: int,
    end: int,
    entries: Any,
    noise_variance: float,
    row: FloatArray,
    prior_mean: FloatArray,
    prior_precision: FloatArray,
    tiles: FloatArray,
    direction: FloatArray,
    system: FloatArray,
) -> None:
    """Set `system` to the Gram matrix above the right-hand side, for the update of `row[0]`.

    Solving for the update from the residuals, as in iterative refinement, keeps full precision.
    """
    data_indices, records, rank = entries[1], entries[3], len(prior_precision)
    design, weighted, tile_size = tiles[0], tiles[1], tiles.shape[1]
    for offset in get_chunk_offsets(row):
        store_chunk(
            design, 0, offset, load_chunk(prior_mean, 0, offset) - load_chunk(row, 0, offset)
        )
    for offset in get_chunk_offsets(row):
        store_chunk(system, rank, offset, multiply_row_chunk(design, 0, prior_precision, offset))
        for k in range(rank):
            store_chunk(system, k, offset, load_chunk(prior_precision, k, offset))
    for first in range(begin, end, tile_size):
        count = min(tile_size, end - first)
        gather_design_rows(first, count, entries, noise_variance, tiles, direction)
        add_product(system, rank, design.T, weighted, count)
        for offset in get_chunk_offsets(row):
            sums = load_chunk(system, rank, offset)
            for n in range(count):
                residual = records[data_indices[first + n], VALUE] - dot_rows(row, 0, design, n)
                sums += residual * load_chunk(weighted, n, offset)
            store_chunk(system, rank, offset, sums)


@inline_subroutine
def assemble_unweighted_system(begin: int, end: int, entries: Any, system: FloatArray) -> None:
    """Like `assemble_system`, for a zero row and without prior, weights or messages.

    `entries` is `(indices, data_indices, other_factor, values)`. Four rows of `system` at a time
    are accumulated in registers; index -1 denotes the right-hand side.
    """
    (indices, data_indices, other_factor, values), rank = entries, len(system) - 1
    for offset in get_chunk_offsets(system):
        for i in range(-1, rank, 4):
            j, k, m = min(i + 1, rank - 1), min(i + 2, rank - 1), min(i + 3, rank - 1)
            first = second = third = fourth = zeros_like(system)
            for entry in range(begin, end):
                column = indices[entry]
                chunk = conj(load_chunk(other_factor, column, offset))
                if i < 0:
                    prefetch_operands(entry, indices, data_indices, other_factor, values, offset)
                    first += values[data_indices[entry], 0] * chunk
                else:
                    first += other_factor[column, i] * chunk
                second += other_factor[column, j] * chunk
                third += other_factor[column, k] * chunk
                fourth += other_factor[column, m] * chunk
            store_chunk(system, rank if i < 0 else i, offset, first)
            store_chunk(system, j, offset, second)
            store_chunk(system, k, offset, third)
            store_chunk(system, m, offset, fourth)


@inline_subroutine
def eliminate_system(system: FloatArray, compute_inverse: bool) -> None:
    """Replace the last row of `system` by the negated solution, by elimination without pivoting.

    With `compute_inverse` (Gauss-Jordan), the Gram matrix G in the other rows becomes its inverse.
    Otherwise, at half the cost, its lower triangle becomes D⁻¹ L⁻¹, where G = L D Lᴴ.
    """
    for k in range(len(system) - 1):
        inverse_pivot = 1 / system[k, k].real
        for offset in get_chunk_offsets(system):
            store_chunk(system, k, offset, load_chunk(system, k, offset) * inverse_pivot)
        for i in range(0 if compute_inverse else k + 1, len(system)):
            if i != k:
                multiplier = system[i, k]
                for offset in get_chunk_offsets(system):
                    store_chunk(
                        system,
                        i,
                        offset,
                        load_chunk(system, i, offset) - multiplier * load_chunk(system, k, offset),
                    )
                system[i, k] = -multiplier * inverse_pivot
        system[k, k] = inverse_pivot
