"""The general spectrum backend: LAPACK for arrays, and `torch.linalg` on a GPU.

The gradient is the Daleckii-Krein formula for a matrix function (Higham, Functions of Matrices,
2008).
"""

import contextlib

import numpy as np

from thinrank.core.arrays import Array, conjugate_transpose, get_namespace, get_smallest_normal
from thinrank.core.threads import (
    estimate_svd_flops,
    run_interruptibly,
    run_parallel,
    serial_blas,
    split_range,
)

_CHUNK_ENTRIES = 2**14  # About 1 ms of work.
_MIN_QR_ASPECT_RATIO = 1.5  # Above it, a QR decomposition precedes the SVD; heuristic.


class LibrarySpectrum:
    """A `Spectrum` of any stack that follows the array API."""

    def __init__(self, stack: Array) -> None:
        self._is_tall = stack.shape[1] > stack.shape[2]
        self._wide = self._transpose_if_tall(stack)
        self._blas = serial_blas if isinstance(stack, np.ndarray) else contextlib.nullcontext()
        self._basis, self.values = self._factorize_stack()

    def _transpose_if_tall(self, stack: Array) -> Array:
        return stack.mT if self._is_tall else stack

    def _factorize_stack(self) -> tuple[Array, Array]:
        """Return U and s."""
        wide, xp = self._wide, get_namespace(self._wide)
        count, min_dim, max_dim = wide.shape
        bases = xp.empty((count, min_dim, min_dim), dtype=wide.dtype, device=wide.device)
        values = xp.empty((count, min_dim), dtype=wide.real.dtype, device=wide.device)

        # Tensors stay in the calling thread, since PyTorch's modes and streams are thread-local.
        flop_count = estimate_svd_flops(min_dim, max_dim) if xp is np else 0

        def factorize_chunk(chunk: slice) -> None:
            bases[chunk], values[chunk] = run_interruptibly(
                _compute_left_svd_or_nan, wide[chunk], flop_count=flop_count
            )

        chunk_length = _CHUNK_ENTRIES // (min_dim * min_dim) if xp is np else count
        run_parallel(factorize_chunk, split_range(count, chunk_length, multiple=1))
        return bases, values

    def apply_gains(self, gains: Array, _slopes: object = None) -> Array:
        """See `Spectrum`."""
        with self._blas:
            return self._transpose_if_tall(
                (self._basis * gains[:, None]) @ (conjugate_transpose(self._basis) @ self._wide)
            )

    def compute_vjp(self, upstream: Array, gains: Array, slopes: Array) -> tuple[Array, Array]:
        """Return the vector-Jacobian products of `apply_gains` for Y (at fixed gains) and `gains`.

        Notes
        -----
        With B = UᴴY, H = Uᴴ upstream and C = HBᴴ, the gradient for the gains is diag(C), and that
        for Y is U (diag(g) H + (D ∘ (C + Cᴴ)) B). Off its zero diagonal, D holds the divided
        differences (gᵢ - gⱼ) / (sᵢ² - sⱼ²), whose limit at a tie is slope / 2s².
        """
        xp = get_namespace(upstream)
        scale = xp.max(self.values, axis=1, keepdims=True) + get_smallest_normal(upstream)
        differences = compute_divided_differences((self.values / scale) ** 2, gains, slopes)
        with self._blas:
            projected = conjugate_transpose(self._basis) @ (self._wide / scale[:, :, None])
            projected_upstream = conjugate_transpose(self._basis) @ self._transpose_if_tall(
                upstream
            )
            product = projected_upstream @ conjugate_transpose(projected)
            coupling = differences * (product + conjugate_transpose(product))
            gradient = self._basis @ (gains[:, :, None] * projected_upstream + coupling @ projected)
        return self._transpose_if_tall(gradient), xp.linalg.diagonal(product).real * scale


def _compute_left_svd_or_nan(wide: Array) -> tuple[Array, Array]:
    """Return U and s, with NaN in s for a non-finite matrix, on which LAPACK would raise."""
    xp = get_namespace(wide)
    if xp is np and np.isfinite(wide).all():
        return _compute_left_svd(wide)
    is_finite = xp.all(xp.isfinite(wide), axis=(1, 2))[:, None]
    bases, values = _compute_left_svd(xp.where(is_finite[:, None], wide, 0))
    return bases, xp.where(is_finite, values, xp.nan)


def _compute_left_svd(wide: Array) -> tuple[Array, Array]:
    xp = get_namespace(wide)
    if wide.real.dtype == xp.float64:
        if xp is np and wide.shape[2] > _MIN_QR_ASPECT_RATIO * wide.shape[1]:  # V is not needed.
            wide = xp.linalg.qr(wide.mT, "r").mT
        basis, values, _ = xp.linalg.svd(wide, full_matrices=False)
        return basis, values
    # The Gram matrix squares the condition number, so it is formed in double precision.
    promoted = xp.astype(wide, xp.result_type(wide.dtype, xp.float64))
    squares, basis = xp.linalg.eigh(promoted @ conjugate_transpose(promoted))
    return basis, xp.sqrt(xp.abs(squares))


def compute_divided_differences(squares: Array, gains: Array, slopes: Array) -> Array:
    """Return (gᵢ - gⱼ) / (sᵢ² - sⱼ²) for i ≠ j. Squares below eps² count as zero."""
    xp = get_namespace(squares)
    eps = float(xp.finfo(squares.dtype).eps)
    difference, square_sum = (
        squares[:, :, None] - squares[:, None],
        squares[:, :, None] + squares[:, None],
    )
    is_distinct = xp.abs(difference) > eps**0.5 * square_sum + eps**2
    numerator = xp.where(
        is_distinct, gains[:, :, None] - gains[:, None], slopes[:, :, None] + slopes[:, None]
    )
    denominator = xp.where(is_distinct, difference, 2 * (square_sum + eps**2))
    return (
        numerator
        / denominator
        * (1 - xp.eye(squares.shape[1], dtype=squares.dtype, device=squares.device))
    )
