"""The `Operator` base class, and validation of the arrays that are passed with an operator."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from thinrank.core.arrays import (
    Array,
    BoolArray,
    FloatArray,
    Shape,
    as_complex,
    as_floats,
    conjugate,
    get_namespace,
    replace_nan_with_zero,
)
from thinrank.core.checks import check_finite, create_generator, get_batch_shape
from thinrank.core.dask_arrays import IndexFormatter, create_empty_stack, is_dask_array, map_chunks
from thinrank.core.errors import InputError
from thinrank.core.threads import serial_blas
from thinrank.operators.connectivity import find_disconnected_entries


class LinearMap(Protocol):
    """The part of an operator that an iteration uses. It validates nothing, and keeps the dtype."""

    def measure(self, stack: Array, /) -> Array:
        """Map a stack of shape (count, rows, cols) to (count, m)."""

    def spread(self, values: Array, /) -> Array:
        """Apply the adjoint of `measure`."""


class Operator(ABC):
    """A linear map from matrices of one shape to vectors of m measurements.

    A subclass sets `shape` and `n_measurements`, and defines `measure` and `spread`.

    Attributes
    ----------
    shape : (int, int)
        The shape (rows, cols) of a matrix.
    n_measurements : int
        The number of measurements, m.
    is_complex : bool
        Whether the weights are complex.
    is_mirrored : bool
        Whether the measurements of Xᴴ are always the conjugates of those of X.
    row_norm : float or None
        The norm of every row, if the rows are known to be orthogonal.
    has_gaps : bool
        Whether NaN marks a missing measurement.
    fraction : float
        The expected fraction of the measurements that is observed.
    """

    shape: Shape
    n_measurements: int
    is_complex = False
    is_mirrored = False
    row_norm: float | None = None
    has_gaps = False
    fraction = 1.0
    _random_mask_size = 0  # If positive, `sample_measurements` keeps this many per matrix.

    @abstractmethod
    def measure(self, stack: Array, /) -> Array:
        """Apply the operator along one batch axis, without validation.

        Parameters
        ----------
        stack : array or tensor of shape (count, rows, cols)
            The matrices.

        Returns
        -------
        array or tensor of shape (count, m)
            The measurements, in the dtype and on the device of `stack`.
        """

    @abstractmethod
    def spread(self, values: Array, /) -> Array:
        """Apply the adjoint of `measure` along one batch axis, without validation.

        Parameters
        ----------
        values : array or tensor of shape (count, m)
            The measurements.

        Returns
        -------
        array or tensor of shape (count, rows, cols)
            The back-projections, in the dtype and on the device of `values`.
        """

    def __call__(self, matrices: Any, *, seed: int = 0) -> Array:
        """Measure matrices.

        Parameters
        ----------
        matrices : array, tensor or Dask array of shape (..., rows, cols)
            The matrices.
        seed : int, default 0
            Seeds the masks of `Entries.varying`.

        Returns
        -------
        array, tensor or Dask array of shape (..., m)
            The measurements, in the array library of `matrices`.
        """
        if self.has_gaps and is_dask_array(matrices):
            raise InputError(
                f"Varying masks are drawn for a whole batch at once, so {self!r} cannot measure "
                "a Dask array; call compute() on it first, or set its missing entries to NaN."
            )
        rng = create_generator(seed, "masks") if self.has_gaps else None
        return self._map_batch(
            lambda stack: sample_measurements(self, stack, rng), matrices, self.shape, "matrices"
        )

    def adjoint(self, measurements: Any) -> Array:
        """Apply the adjoint operator.

        Parameters
        ----------
        measurements : array, tensor or Dask array of shape (..., m)
            The measurements.

        Returns
        -------
        array, tensor or Dask array of shape (..., rows, cols)
            The back-projections, in the array library of `measurements`.
        """
        return self._map_batch(self.spread, measurements, (self.n_measurements,), "measurements")

    def _map_batch(
        self, function: Callable[[Array], Array], data: Any, item_shape: tuple[int, ...], name: str
    ) -> Array:
        """Apply `function`, which takes one batch axis, to `data` with any number of them."""
        if is_dask_array(data):
            empty = create_empty_stack(data, item_shape, name)
            prototype = self._map_batch(function, empty, item_shape, name)
            return map_chunks(
                lambda chunk, _: self._map_batch(function, chunk, item_shape, name),
                data,
                len(item_shape),
                prototype.shape[1:],
                prototype.dtype,
                "operator",
            )
        stack, batch_shape = flatten_batch(self, data, item_shape, name)
        output = function(stack)
        return output.reshape(*batch_shape, *output.shape[1:])

    def to_matrix(self) -> FloatArray:
        """Return the operator as a dense matrix.

        Returns
        -------
        ndarray of shape (m, rows * cols)
            It acts on matrices flattened in row-major order.
        """
        adjoint_rows = self.adjoint(np.eye(self.n_measurements))
        return np.asarray(conjugate(adjoint_rows.reshape(self.n_measurements, -1)))

    @functools.cached_property
    def energy(self) -> float:
        """The squared Frobenius norm, which is m if the rows are orthonormal."""
        weights = self.to_matrix().ravel().astype(complex)
        with serial_blas:
            return float(np.linalg.norm(weights)) ** 2

    def support(self) -> BoolArray:
        """Return the mask of the entries that have a nonzero weight in some measurement.

        Returns
        -------
        ndarray of bool, of shape (rows, cols)
        """
        return np.asarray(self.to_matrix().any(axis=0)).reshape(self.shape)

    def undetermined(self) -> BoolArray:
        """Return the mask of the entries that are not identifiable at any rank.

        Returns
        -------
        ndarray of bool, of shape (rows, cols)
            True where the row and the column are in different connected components of the
            bipartite graph of `support()`.
        """
        return np.asarray(find_disconnected_entries(self.support()[None])[0])

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, n_measurements={self.n_measurements})"


def sample_measurements(operator: Operator, stack: Array, rng: Any) -> Array:
    """Measure `stack`. Under `Entries.varying`, draw a mask for each matrix from `rng`."""
    values = operator.measure(stack)
    if not (mask_size := operator._random_mask_size):
        return values
    xp, keys = get_namespace(stack), rng.random(values.shape)
    cutoffs = np.partition(keys, mask_size - 1, axis=1)[:, mask_size - 1, None]
    return xp.where(xp.asarray(keys <= cutoffs, device=stack.device), values, xp.nan)


def flatten_batch(
    operator: Operator, data: Any, item_shape: tuple[int, ...], name: str
) -> tuple[Array, tuple[int, ...]]:
    """Return `data` with shape (count, *item_shape), and its original batch shape.

    The stack is floating-point, and complex if `operator` is. Errors refer to `data` as `name`.
    """
    array = as_floats(data, name)
    batch_shape = get_batch_shape(array, item_shape, name)
    stack = array.reshape(math.prod(batch_shape), *item_shape)
    return as_complex(stack) if operator.is_complex else stack, batch_shape


def validate_measurements(
    operator: Operator, measurements: Any, format_index: IndexFormatter | None = None
) -> tuple[Array, tuple[int, ...]]:
    """Apply `flatten_batch` to measurements, which must be finite unless they are missing.

    For a chunk of a larger array, `format_index` gives a non-finite value's index in that array.
    """
    values = as_floats(measurements, "measurements")
    flattened = flatten_batch(operator, values, (operator.n_measurements,), "measurements")
    check_finite(
        replace_nan_with_zero(values) if operator.has_gaps else values, "measurements", format_index
    )
    return flattened
