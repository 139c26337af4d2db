"""Subspace iteration for the leading singular vectors of a matrix given by its products.

From a Gaussian start, this is the randomized SVD of Halko, Martinsson and Tropp (2011), "Finding
structure with randomness", Algorithm 4.4.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from thinrank.core.arrays import FloatArray


def iterate_subspace(
    apply_matrix: Callable[[FloatArray], FloatArray],
    apply_adjoint: Callable[[FloatArray], FloatArray],
    start: FloatArray,
    *,
    normalize_left: Callable[[FloatArray], FloatArray],
    decompose: Callable[[FloatArray], Sequence[FloatArray]],
    power: int = 1,
) -> Iterator[tuple[FloatArray, Sequence[FloatArray], FloatArray]]:
    """Yield the iterates of subspace iteration on a matrix A, until the caller stops.

    Parameters
    ----------
    apply_matrix, apply_adjoint : callable
        Multiply a block of column vectors by A, and by its adjoint.
    start : ndarray of shape (column_count, block_size)
        The initial right vectors: random, or a warm start.
    normalize_left : callable
        Maps `apply_matrix(right)` to the left vectors: an orthonormalization, or a row weighting.
    decompose : callable
        Factorizes `apply_adjoint(left)`, like a thin QR or SVD. Its first factor, an orthonormal
        basis, becomes the right vectors.
    power : int
        The number of multiplications by AᴴA for each call of `decompose`.

    Yields
    ------
    left : ndarray of shape (row_count, block_size)
    factors : sequence of ndarray
        The result of `decompose`.
    image : ndarray of shape (row_count, block_size)
        `apply_matrix(factors[0])`, for a Rayleigh-Ritz step or a residual.
    """
    image = apply_matrix(start)
    while True:
        for _ in range(power - 1):
            image = apply_matrix(apply_adjoint(normalize_left(image)))
        left = normalize_left(image)
        factors = decompose(apply_adjoint(left))
        image = apply_matrix(factors[0])
        yield left, factors, image


def compute_gram_svd(matrix: FloatArray, min_ratio: float) -> tuple[FloatArray, FloatArray]:
    """Return the right singular vectors and singular values of a tall real matrix, ascending.

    They come from the Gram matrix, without its eigenvalues up to `min_ratio` times the largest.
    """
    eigenvalues, vectors = np.linalg.eigh((matrix.T @ matrix).astype(float))
    is_kept = eigenvalues > min_ratio * eigenvalues[-1]
    singular_values = np.sqrt(eigenvalues[is_kept])
    return vectors[:, is_kept].astype(matrix.dtype), singular_values.astype(matrix.dtype)
