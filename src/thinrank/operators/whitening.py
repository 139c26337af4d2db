"""Row whitening: any operator as one with orthonormal rows and heteroscedastic noise."""

import dataclasses
import math

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray, conjugate
from thinrank.core.checks import create_generator
from thinrank.core.threads import serial_blas
from thinrank.linalg.products import multiply_matrices
from thinrank.operators.base import LinearMap, Operator
from thinrank.operators.dense import MatrixMap
from thinrank.operators.structure import Weighted

MAX_WHITENED_ENTRIES = 2**25
ROUNDING_ULPS = 8  # The assumed rounding error of a measurement, in units in the last place.
_ORTHOGONALITY_TOLERANCE = 1e-5  # Heuristic. It admits weights stored in single precision.
_MIN_GRAM_ENTRIES = 2**20
_MAX_GRAM_ASPECT = 0.9  # Nearer to square, even Gaussian weights are ill-conditioned.
_MAX_GRAM_CONDITION = 1e4  # The rows are then orthonormal to about 1e-12.


class _ScaledMap:
    """`operator` times `factor`, with the measurements permuted by `order` if that is given."""

    def __init__(self, operator: LinearMap, factor: float, order: IndexArray | None = None) -> None:
        self._operator, self._factor, self._order = operator, factor, order
        self._inverse_order = None if order is None else np.argsort(order)

    def measure(self, stack: FloatArray) -> FloatArray:
        values = np.asarray(self._operator.measure(stack) * self._factor)
        return values if self._order is None else np.take(values, self._order, axis=1)

    def spread(self, values: FloatArray) -> FloatArray:
        if self._inverse_order is not None:
            values = np.take(values, self._inverse_order, axis=1)
        return np.asarray(self._operator.spread(values * self._factor))


@dataclasses.dataclass(frozen=True)
class WhitenedOperator:
    """A whitened operator: `basis.measure(X)` equals `whiten_measurements(operator(X))`."""

    basis: LinearMap
    rank: int
    """The number of independent measurements, k."""
    scale: float
    """The noise standard deviation of the least noisy whitened measurement over a raw one's."""
    noise_gains: FloatArray | None = None
    """The noise variance of each whitened measurement over the smallest, in ascending order."""
    matrix: FloatArray | None = None
    """The whitening matrix, of shape (k, m), unless whitening is only a scaling."""
    is_orthonormal: bool = True
    """False if the operator was too large to whiten, and was only scaled."""
    order: IndexArray | None = None
    """For weighted orthogonal rows: the measurement indices in ascending order of noise."""

    def whiten_measurements(self, measurements: FloatArray) -> FloatArray:
        """Whiten double-precision measurements of shape (count, m)."""
        if self.order is not None and self.noise_gains is not None:
            return np.asarray(measurements[:, self.order] * self.scale * np.sqrt(self.noise_gains))
        if self.matrix is None:
            return measurements * self.scale
        return np.asarray(multiply_matrices(measurements, self.matrix.T))


def _estimate_row_norm(operator: Operator) -> float | None:
    """Return c if A Aᴴ = c² I, as declared or as tested on one random vector, and else None."""
    if operator.row_norm:
        return operator.row_norm
    probe = create_generator(0, "probes").standard_normal(operator.n_measurements)
    image = operator.adjoint(probe)
    with serial_blas:
        norm = float(np.linalg.norm(image) / np.linalg.norm(probe))
    if not norm:
        return None
    mismatch = np.linalg.norm(operator.measure(image[None] / norm)[0] / norm - probe)
    return norm if mismatch <= _ORTHOGONALITY_TOLERANCE * np.linalg.norm(probe) else None


def _compute_rank_tolerance(weights: FloatArray) -> float:
    """Return the relative size below which a singular value of `weights` is rounding error.

    The SVD runs in float64, and its error grows with the larger dimension. LAPACK's
    divide-and-conquer driver raises null singular values to 32 eps from 26 columns on, so NumPy's
    `max(shape) * eps` is too low. Storing the weights adds a random error in their own precision.
    """
    decomposition_error = ROUNDING_ULPS * max(weights.shape) * np.finfo(np.float64).eps
    storage_error = math.sqrt(sum(weights.shape)) * np.finfo(weights.dtype).eps
    return float(max(decomposition_error, storage_error))


def _compute_svd(weights: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Compute the thin SVD. Large, wide and well-conditioned `weights` use their Gram matrix.

    That is three times as fast, and loses a factor of the squared condition number in accuracy.
    """
    row_count, entry_count = weights.shape
    if weights.size > _MIN_GRAM_ENTRIES and row_count <= _MAX_GRAM_ASPECT * entry_count:
        scale = np.abs(weights).max()
        scaled = weights / scale
        squares, vectors = np.linalg.eigh(scaled @ conjugate(scaled).T)
        if squares[0] * _MAX_GRAM_CONDITION > squares[-1]:
            values, left = np.sqrt(squares[::-1]), vectors[:, ::-1]
            return left, values * scale, conjugate(left / values).T @ scaled
    left, values, right = np.linalg.svd(weights, full_matrices=False)
    return left, values, right


def whiten_operator(operator: Operator, *, as_matrix: bool = False) -> WhitenedOperator:
    """Whiten by one SVD, unless the rows are orthogonal already. Dependent rows are merged.

    With `as_matrix`, orthogonal rows that need only scaling get a whitening matrix too.
    """
    row_count = operator.n_measurements
    if isinstance(operator, Weighted) and (norm := _estimate_row_norm(operator.inner)):
        order = np.argsort(-operator.factors, kind="stable")
        basis, factors = _ScaledMap(operator.inner, 1 / norm, order), operator.factors[order]
        return WhitenedOperator(
            basis, row_count, 1 / norm / factors[0], (factors[0] / factors) ** 2, order=order
        )
    norm = _estimate_row_norm(operator)
    if norm is not None and abs(norm - 1) <= _ORTHOGONALITY_TOLERANCE:
        return WhitenedOperator(operator, row_count, 1.0)
    is_large = row_count * math.prod(operator.shape) > MAX_WHITENED_ENTRIES
    if is_large or (norm is not None and not as_matrix):
        scale = 1 / (norm or math.sqrt(operator.energy / row_count))
        return WhitenedOperator(
            _ScaledMap(operator, scale), row_count, scale, is_orthonormal=norm is not None
        )
    weights = operator.to_matrix()
    with serial_blas:
        left, values, right = _compute_svd(weights.astype(np.result_type(weights, np.float64)))
    values = values[values > _compute_rank_tolerance(weights) * values[0]]
    rank = len(values)
    return WhitenedOperator(
        MatrixMap(right[:rank], operator.shape),
        rank,
        float(1 / values[0]),
        (values[0] / values) ** 2,
        conjugate(left[:, :rank] / values).T,
    )
