"""Arrays whose rows are aligned and padded for the SIMD kernels."""

import math
from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray

_VECTOR_BYTES = 128  # Equals `kernels.simd_vector.VECTOR_BYTES`, whose import would load Numba.
_CACHE_LINE_BYTES = 64
_TILE_BYTES, _MIN_TILE_ROWS = 2**15, 16  # Design rows gathered at once, sized for the L1 cache.


def pad_rows(rows: FloatArray, dtype: Any = None) -> FloatArray:
    """Return a copy of `rows` with the layout of `create_padded_zeros`."""
    out = create_padded_zeros(rows.shape, rows.dtype if dtype is None else dtype)
    out[..., : rows.shape[-1]] = rows
    return out


def create_padded_zeros(shape: tuple[int, ...], dtype: Any) -> FloatArray:
    """Return zeros whose rows are cache-line aligned and padded to whole SIMD vectors."""
    vector_length = _VECTOR_BYTES * (1 + (dtype.kind == "c")) // dtype.itemsize
    shape = *shape[:-1], max(-(-shape[-1] // vector_length), 1) * vector_length
    buffer = np.zeros(math.prod(shape) * dtype.itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _CACHE_LINE_BYTES)


def count_row_vectors(rows: FloatArray) -> float:
    """Count the SIMD vectors in each padded row."""
    return float(rows.strides[0] / _VECTOR_BYTES)


def allocate_workspace(rows: FloatArray, rank: int) -> tuple[FloatArray, FloatArray]:
    """Allocate the `tiles` and `workspace` arguments of `kernels.row_solve` for one thread."""
    tile_size = max(_TILE_BYTES // rows.strides[0], _MIN_TILE_ROWS)
    return (
        create_padded_zeros((3, tile_size, rank), rows.dtype),
        create_padded_zeros((rank + 2, rank), rows.dtype),
    )
