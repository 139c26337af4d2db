"""Linear shrinkage of a sample covariance towards a factor model.

The target is a factor analysis model, low rank plus diagonal. Its rank is the number of eigenvalues
above the upper edge of the noise spectrum (Marchenko and Pastur, 1967). For shrinkage towards a
factor model, see Ledoit and Wolf (2003); here the caller sets the intensity.
"""

import numpy as np

from thinrank.core.arrays import FloatArray

_JITTER = 1e-6  # Keeps a covariance of standard scores positive definite in single precision.


def view_diagonals(matrices: FloatArray) -> FloatArray:
    """Return the diagonals of a stack of square matrices, as a writable view."""
    diagonals: FloatArray = np.einsum("...ii->...i", matrices)
    return diagonals


def shrink_covariance(
    sample: FloatArray, row_count: float, intensity: float, noise_variances: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the shrunk covariance and the updated noise variance of each column.

    `sample` is the covariance of `row_count` rows, or a stack of them. It is whitened by the
    previous `noise_variances` to find the factors, and moved towards their model by `intensity`,
    from 0 to 1.
    """
    size, noise_std = sample.shape[-1], np.sqrt(noise_variances)[..., None]
    eigenvalues, eigenvectors = np.linalg.eigh(sample / (noise_std * noise_std.mT))
    factors = slice(size - size // 2, None)
    eigenvalues, noise_edge = eigenvalues[..., None, factors], (1 + (size / row_count) ** 0.5) ** 2
    factor_std = np.sqrt((eigenvalues - 1) * (eigenvalues > noise_edge))
    loadings = noise_std * eigenvectors[..., factors] * factor_std
    target, variances = loadings @ loadings.mT, view_diagonals(sample) + _JITTER
    diagonals = view_diagonals(target)
    noise_variances = np.maximum(variances - diagonals, 100 * _JITTER * variances)
    diagonals += noise_variances
    shrunk = target if intensity == 1 else sample + intensity * (target - sample)
    view_diagonals(shrunk)[...] += _JITTER
    return shrunk, noise_variances
