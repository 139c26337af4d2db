"""Exact completion of rows that lie in a known subspace, by Gaussian conditioning."""

import dataclasses
from typing import Self

import numpy as np

from thinrank.core.arrays import FloatArray, compute_rms, replace_nan_with_zero
from thinrank.core.threads import run_parallel, split_range
from thinrank.tables.conditioning import condition_gaussian

_SUBSPACE_PRECISION = 1e-12  # Within the subspace. In its orthogonal complement it is 1.
_MAX_VARIANCE = 1e7  # Of a determined entry: between the reciprocals of those two precisions.
_MAX_RELATIVE_DISTANCE = 1e-5  # Of a row from the subspace.


@dataclasses.dataclass(frozen=True)
class Subspace:
    """A zero-mean Gaussian whose density is nearly constant along the subspace."""

    column_scales: FloatArray
    precision: FloatArray

    @classmethod
    def from_svd(cls, singular_values: FloatArray, right_vectors: FloatArray) -> Self:
        """Create the row space of a matrix from its SVD."""
        loadings = right_vectors.T.astype(float) * singular_values
        scales = compute_rms(loadings)
        scales[is_zero := scales == 0] = 1
        basis = np.linalg.qr(loadings / scales[:, None]).Q
        basis[is_zero] = 0  # Otherwise a zero column would be imputed with rounding errors.
        return cls(scales, np.eye(len(basis)) - (1 - _SUBSPACE_PRECISION) * basis @ basis.T)

    def fill_determined_entries(self, table: FloatArray) -> FloatArray:
        """Return a copy with the uniquely determined entries filled, in rows that fit exactly."""
        completed = table.copy()

        def fill_chunk(chunk: slice) -> None:
            rows = table[chunk] / self.column_scales
            means, variances = condition_gaussian(rows, self.precision)
            squared_distances = np.sum((means @ self.precision) ** 2, axis=1)
            squared_norms = np.sum(replace_nan_with_zero(rows) ** 2, axis=1)
            is_in_subspace = squared_distances <= _MAX_RELATIVE_DISTANCE**2 * squared_norms
            is_determined = np.isnan(rows) & (variances < _MAX_VARIANCE) & is_in_subspace[:, None]
            np.copyto(completed[chunk], means * self.column_scales, "same_kind", is_determined)

        run_parallel(fill_chunk, split_range(len(table), 4096))
        return completed
