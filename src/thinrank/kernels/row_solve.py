"""The Gaussian posterior of each factor row, from `kernels.normal_equations`.

- `solve_rows`: regularized alternating least squares (ALS), or belief propagation with cavity
  messages, which follow from the leave-one-out identity r = e / (1 - leverage) (Allen, 1974).
- `sample_rows`: the Gibbs step of Bayesian matrix factorization (Salakhutdinov and Mnih, 2008).
- `relax_rows`: unregularized ALS with successive over-relaxation.
"""

from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.kernels.compiler import inline_subroutine, kernel
from thinrank.kernels.normal_equations import (
    RESIDUAL,
    SHIFT,
    VALUE,
    VARIANCE,
    assemble_system,
    assemble_unweighted_system,
    compute_squared_magnitude,
    eliminate_system,
    gather_design_rows,
)
from thinrank.kernels.simd_rows import (
    add_product,
    dot_rows,
    get_chunk_offsets,
    load_chunk,
    store_chunk,
)
from thinrank.kernels.simd_vector import conj, get_smallest_normal, zeros_like

_DIAGONAL_INFLATION = 1 + 1e-5  # Keeps the Gram matrix positive definite in single precision.
_MIN_LEVERAGE_COMPLEMENT = 1e-12  # Lower bound on 1 - leverage, which can round below zero.


@inline_subroutine
def compute_cavity_direction(
    row: FloatArray, other_covariance: FloatArray, direction: FloatArray
) -> None:
    """Set `direction` to the most probable change in the other factor's row per unit prediction."""
    for offset in get_chunk_offsets(row):
        sums = zeros_like(row)
        for k in range(len(other_covariance)):
            sums += np.conj(row[0, k]) * load_chunk(other_covariance, k, offset)
        store_chunk(direction, 0, offset, sums)
    scale = 1 / (dot_rows(direction, 0, row, 0).real + get_smallest_normal(row))  # For a zero row.
    for offset in get_chunk_offsets(row):
        store_chunk(direction, 0, offset, load_chunk(direction, 0, offset) * scale)


@inline_subroutine
def _apply_row_update(row: FloatArray, system: FloatArray) -> None:
    for offset in get_chunk_offsets(row):
        store_chunk(
            row, 0, offset, load_chunk(row, 0, offset) - load_chunk(system, len(system) - 1, offset)
        )


@inline_subroutine
def send_cavity_message(
    record: FloatArray,
    residual: Any,
    leverage: float,
    noise_variance: float,
    statistics: FloatArray,
) -> None:
    """Replace the incoming message in `record` with the outgoing one, and add to `statistics`."""
    inflation = 1 / max(1 - leverage, _MIN_LEVERAGE_COMPLEMENT)
    variance = (noise_variance + record[VARIANCE].real) * inflation
    record[RESIDUAL] = cavity_residual = residual * inflation
    record[SHIFT], record[VARIANCE] = leverage * cavity_residual, leverage * variance
    squared_residual, weight = compute_squared_magnitude(cavity_residual), 1 / variance
    statistics[0] += squared_residual
    statistics[1] += squared_residual * weight**2
    statistics[2] += weight
    statistics[3] += compute_squared_magnitude(residual)


@inline_subroutine
def _update_cavity_messages(
    first: int,
    count: int,
    entries: Any,
    noise_variance: float,
    row: FloatArray,
    covariance: FloatArray,
    tiles: FloatArray,
    statistics: FloatArray,
) -> None:
    """Replace the incoming cavity messages of the gathered entries with the outgoing ones."""
    data_indices, records, design, gains = entries[1], entries[3], tiles[0], tiles[2]
    for n in range(count):
        for offset in get_chunk_offsets(row):
            store_chunk(gains, n, offset, zeros_like(gains))
    add_product(gains, count, tiles[1], covariance, len(covariance))
    for n in range(count):
        record = records[data_indices[first + n]]
        leverage = max(dot_rows(gains, n, design, n).real, 0.0)
        residual = record[VALUE] - dot_rows(row, 0, design, n)
        send_cavity_message(record, residual, leverage, noise_variance, statistics)


@kernel
def solve_rows(
    indptr: IndexArray,
    entries: Any,
    factor: FloatArray,
    noise_variance: float,
    prior_mean: FloatArray,
    prior_precision: FloatArray,
    other_covariance: FloatArray,
    damping: float,
    covariances: FloatArray,
    statistics: FloatArray,
    tiles: FloatArray,
    workspace: FloatArray,
) -> None:
    """Set each row of `factor` to its posterior mean.

    Row i's covariance is added to `covariances[i]`, or to `covariances[0]` if there is only one.
    `other_covariance` is the mean covariance of the other factor's rows. With messages,
    `statistics[i]` receives the sums of r², r²/s², 1/s and e², where e is a residual, r the
    leave-one-out residual, and s the variance of r.
    """
    direction, system, covariance, tile_size = (
        workspace[:1],
        workspace[1:],
        workspace[1:-1],
        tiles.shape[1],
    )
    for i in range(len(factor)):
        row, begin, end = factor[i : i + 1], indptr[i], indptr[i + 1]
        compute_cavity_direction(row, other_covariance, direction)
        assemble_system(
            begin,
            end,
            entries,
            noise_variance,
            row,
            prior_mean,
            prior_precision,
            tiles,
            direction,
            system,
        )
        for k in range(len(covariance)):
            system[k, k] *= 1 + damping
        eliminate_system(system, True)
        _apply_row_update(row, system)
        covariance_sum = covariances[i if len(covariances) > 1 else 0]
        for offset in get_chunk_offsets(row):
            for k in range(len(covariance)):
                store_chunk(
                    covariance_sum,
                    k,
                    offset,
                    load_chunk(covariance_sum, k, offset) + load_chunk(covariance, k, offset),
                )
        if entries[3].shape[1] > 1:
            for first in range(begin, end, tile_size):
                count = min(tile_size, end - first)
                if end - begin > tile_size:
                    gather_design_rows(first, count, entries, noise_variance, tiles, direction)
                _update_cavity_messages(
                    first, count, entries, noise_variance, row, covariance, tiles, statistics[i]
                )


@kernel
def sample_rows(
    indptr: IndexArray,
    entries: Any,
    factor: FloatArray,
    noise_variances: FloatArray,
    prior_means: FloatArray,
    prior_precision: FloatArray,
    normal_samples: FloatArray,
    tiles: FloatArray,
    workspace: FloatArray,
) -> None:
    """Set each real row of `factor` to its posterior mean, and sample a deviation from it.

    `normal_samples` holds standard normal values on entry, and the deviations on return.
    """
    direction, system = workspace[:1], workspace[1:]
    for i in range(len(factor)):
        row, prior_mean, deviation = factor[i : i + 1], prior_means[i : i + 1], normal_samples[i]
        assemble_system(
            indptr[i],
            indptr[i + 1],
            entries,
            noise_variances[i],
            row,
            prior_mean,
            prior_precision,
            tiles,
            direction,
            system,
        )
        for k in range(len(prior_precision)):
            system[k, k] *= _DIAGONAL_INFLATION
        eliminate_system(system, False)
        _apply_row_update(row, system)
        for k in range(len(prior_precision)):
            coefficient = deviation[k] / np.sqrt(system[k, k])
            deviation[k] = 0
            for j in range(k + 1):
                deviation[j] += coefficient * system[k, j]


@kernel
def relax_rows(
    indptr: IndexArray,
    entries: Any,
    factor: FloatArray,
    relaxation_factor: float,
    expected_pivots: FloatArray,
    statistics: FloatArray,
    workspace: FloatArray,
) -> None:
    """Step each row of `factor` toward its least-squares solution by `relaxation_factor`.

    `statistics[i]` receives the explained sum of squares, and the maximum ratio of an expected
    pivot (`expected_pivots` times the row's entry count) to the actual one.
    """
    rank, system = len(expected_pivots), workspace[1:]
    for i in range(len(factor)):
        assemble_unweighted_system(indptr[i], indptr[i + 1], entries, system)
        for offset in get_chunk_offsets(factor):
            store_chunk(workspace, 0, offset, conj(load_chunk(system, rank, offset)))
        eliminate_system(system, False)
        for offset in get_chunk_offsets(factor):
            previous = load_chunk(factor, i, offset)
            store_chunk(
                factor,
                i,
                offset,
                previous - (previous + load_chunk(system, rank, offset)) * relaxation_factor,
            )
        statistics[i, 0] = -dot_rows(workspace, 0, system, rank).real
        for k in range(rank):
            pivot_ratio = abs(system[k, k].real) * expected_pivots[k] * (indptr[i + 1] - indptr[i])
            statistics[i, 1] = max(statistics[i, 1], pivot_ratio)
