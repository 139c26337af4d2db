"""Gaussian conditioning of each row on its observed entries, for the components of a mixture.

With precision P, covariance C, missing indices m and observed indices o, the conditional mean is
-P[m, m]⁻¹ P[m, o] x[o] = C[m, o] C[o, o]⁻¹ x[o], and the conditional covariance is P[m, m]⁻¹, the
Schur complement of C[o, o]. The cost is cubic in the size of the block, so the smaller one is used.
"""

__lazy_modules__ = ["thinrank.kernels.conditional_gaussian"]

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray
from thinrank.kernels.conditional_gaussian import condition_rows, solve_component_blocks
from thinrank.linalg.padding import create_padded_zeros, pad_rows

type Moments = Literal["covariance_sums", "variances"]
"""Conditional covariances summed over the rows, or variances summed over the components."""
type _System = tuple[FloatArray, FloatArray, FloatArray]
"""The kernels' rhs, solutions and log_determinants."""

_CHUNK_ENTRY_COUNT = 2**16
_MAX_SERIAL_COMPONENTS = 3  # More fill enough of the 16 SIMD lanes to be solved together.
_EMPTY_3D, _EMPTY_4D = np.empty((0, 0, 0)), np.empty((0, 0, 0, 0))


class Conditionals(NamedTuple):
    """The first three fields have the leading axes (..., components, rows)."""

    deviations: FloatArray
    """The rows minus the component's mean, completed by their conditional means."""
    squared_distances: FloatArray
    """The squared Mahalanobis distances of the observed entries."""
    log_determinants: FloatArray
    """Of the block that was factored."""
    moments: FloatArray
    """The requested `Moments`, with unit weights. Empty if none was requested."""


class RowConditioner:
    """The missing entries of a stack of tables, of shape (..., rows, columns), with buffers.

    Each method takes `matrices` of shape (..., components, columns, columns): covariances if
    `uses_covariance`, which by default is the cheaper form, and otherwise precisions.
    """

    def __init__(self, missing_mask: BoolArray, uses_covariance: bool | None = None) -> None:
        *batch_shape, row_count, column_count = missing_mask.shape
        self.missing_mask, self._table_count = missing_mask, math.prod(batch_shape)
        self._masks = np.ascontiguousarray(missing_mask).reshape(
            self._table_count, row_count, column_count
        )
        missing_counts = missing_mask.sum(axis=-1, dtype=float)
        self.observed_counts = column_count - missing_counts
        self.missing_fraction = float(missing_counts.sum()) / max(missing_mask.size, 1)
        if uses_covariance is None:
            uses_covariance = bool((self.observed_counts**3 - missing_counts**3).sum() < 0)
        self.uses_covariance = uses_covariance
        size = int((self.observed_counts if uses_covariance else missing_counts).max(initial=0))
        width, dtype = 1 + (column_count if uses_covariance else size), np.dtype(float)
        self._buffers = (
            np.zeros(column_count, np.intp),
            create_padded_zeros((2, size, width), dtype),
            create_padded_zeros((3, width), dtype),
        )

    def _flatten_batch(self, array: FloatArray) -> FloatArray:
        return array.reshape(self._table_count, *array.shape[self.missing_mask.ndim - 2 :])

    def _run_kernel(
        self,
        matrices: FloatArray,
        weights: FloatArray,
        moments: Moments | None,
        system: _System | None = None,
    ) -> FloatArray:
        """Return the `moments`, and solve the `system` from the same factorization."""
        is_summed = moments == "covariance_sums"
        shape = matrices.shape if is_summed else self.missing_mask.shape
        out = np.zeros(shape) if moments else _EMPTY_3D
        rhs, solutions, log_determinants = system or (_EMPTY_4D, _EMPTY_4D, _EMPTY_3D)
        condition_rows(
            self._masks,
            self._flatten_batch(np.ascontiguousarray(matrices)),
            self.uses_covariance,
            rhs,
            solutions,
            log_determinants,
            self._flatten_batch(np.ascontiguousarray(weights)),
            self._flatten_batch(out) if is_summed else _EMPTY_4D,
            self._flatten_batch(out) if moments == "variances" else _EMPTY_3D,
            *self._buffers,
        )
        if not is_summed:
            return out.clip(0) if moments and self.uses_covariance else out
        out = out + out.mT
        if self.uses_covariance:
            out = weights.sum(axis=-1)[..., None, None] * matrices - matrices @ out @ matrices
        return out

    def _center_rows(self, rows: FloatArray, means: FloatArray, chunk: slice) -> FloatArray:
        """Return a `chunk` of `rows` minus each of the `means`, with zero where missing."""
        missing_mask = self.missing_mask[..., None, chunk, :]
        deviations = np.where(missing_mask, 0, rows[..., None, chunk, :]) - means[..., None, :]
        deviations *= ~missing_mask
        return np.ascontiguousarray(deviations)

    def _solve_rows(
        self, deviations: FloatArray, matrices: FloatArray, solve: Callable[[_System], FloatArray]
    ) -> Conditionals:
        """Complete `deviations` by a kernel, which `solve` calls. They may be overwritten."""
        log_determinants = np.empty(deviations.shape[:-1])
        if self.uses_covariance:
            rhs, solutions = deviations, np.zeros_like(deviations)
        else:
            rhs, solutions = deviations @ matrices, deviations
        flatten = self._flatten_batch
        moments = solve((flatten(rhs), flatten(solutions), flatten(log_determinants)))
        distances = np.vecdot(solutions, rhs)
        if self.uses_covariance:  # The kernels negate their solutions.
            deviations, distances = solutions @ -matrices, -distances
        return Conditionals(deviations, np.maximum(distances, 0), log_determinants, moments)

    def _solve_components(
        self, rows: FloatArray, means: FloatArray, matrices: FloatArray
    ) -> Conditionals:
        """Solve all components at once, for chunks of rows that fit the cache."""
        indices, workspace, _ = self._buffers
        interleaved = pad_rows(matrices.reshape(self._table_count, means.shape[-2], -1).mT)
        size, shape = workspace.shape[1], (*means.shape[:-1], rows.shape[-2])
        factor = create_padded_zeros(((size + 1) * (size + 2) // 2, 1), workspace.dtype)
        deviations, (distances, logs) = np.empty((*shape, means.shape[-1])), np.empty((2, *shape))

        def solve(chunk: slice, system: _System) -> FloatArray:
            masks = np.ascontiguousarray(self._masks[:, chunk])
            solve_component_blocks(
                masks, interleaved, self.uses_covariance, *system, indices, factor
            )
            return _EMPTY_3D

        length = max(_CHUNK_ENTRY_COUNT // means.size, 32)
        for chunk in (slice(start, start + length) for start in range(0, shape[-1], length)):
            deviations[..., chunk, :], distances[..., chunk], logs[..., chunk], _ = (
                self._solve_rows(
                    self._center_rows(rows, means, chunk), matrices, functools.partial(solve, chunk)
                )
            )
        return Conditionals(deviations, distances, logs, _EMPTY_3D)

    def compute_conditionals(
        self, rows: FloatArray, means: FloatArray, matrices: FloatArray, moments: Moments | None
    ) -> Conditionals:
        """Condition the Gaussians with `means` of shape (..., components, columns) on `rows`."""
        if not moments and means.shape[-2] > _MAX_SERIAL_COMPONENTS:
            return self._solve_components(rows, means, matrices)
        deviations = self._center_rows(rows, means, slice(None))
        weights = np.ones(deviations.shape[:-1])
        solve = functools.partial(self._run_kernel, matrices, weights, moments)
        return self._solve_rows(deviations, matrices, solve)

    def sum_moments(
        self, matrices: FloatArray, weights: FloatArray, moments: Moments
    ) -> FloatArray:
        """Return the `moments`, with `weights` of shape (..., components, rows)."""
        return self._run_kernel(matrices, weights, moments)


def condition_gaussian(rows: FloatArray, precision: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each entry's mean and variance given its row's observed entries, at zero mean."""
    conditionals = RowConditioner(np.isnan(rows), uses_covariance=False).compute_conditionals(
        rows, np.zeros((1, len(precision))), precision[None], "variances"
    )
    return conditionals.deviations[0], conditionals.moments
