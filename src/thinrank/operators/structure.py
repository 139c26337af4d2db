"""Symmetry, positivity and trace constraints on square matrices, and the operators for them."""

import dataclasses
from typing import Any, Self

import numpy as np

from thinrank.core.arrays import (
    Array,
    BoolArray,
    CachedConstant,
    FloatArray,
    conjugate,
    conjugate_transpose,
    get_namespace,
)
from thinrank.core.checks import check_choice
from thinrank.core.errors import InputError
from thinrank.core.threads import serial_blas
from thinrank.operators.base import Operator

STRUCTURE_NAMES = "symmetric", "hermitian", "psd", "density"


class Weighted(Operator):
    """The measurements of `inner`, each multiplied by its element of `factors`."""

    def __init__(self, inner: Operator, factors: FloatArray) -> None:
        self.inner, self.factors, self._factors = inner, factors, CachedConstant(factors)
        self.shape, self.n_measurements = inner.shape, inner.n_measurements
        self.is_complex, self.is_mirrored = inner.is_complex, inner.is_mirrored
        self.energy = inner.energy * float(np.mean(factors**2))

    def measure(self, stack: Array) -> Array:
        """See `Operator.measure`."""
        return self.inner.measure(stack) * self._factors.cast_like(stack)

    def spread(self, values: Array) -> Array:
        """See `Operator.spread`."""
        return self.inner.spread(values * self._factors.cast_like(values))

    def support(self) -> BoolArray:
        """See `Operator.support`."""
        return self.inner.support()


class Mirrored(Operator):
    """The measurements of X, followed by those of its (conjugate) transpose.

    For a symmetric or Hermitian X the second half is determined by the first. Appending it imposes
    the symmetry on any solver, and doubles the measurement count.
    """

    def __init__(self, inner: Operator, *, is_hermitian: bool) -> None:
        self._inner, self._is_hermitian = inner, is_hermitian
        self.shape, self.n_measurements = inner.shape, 2 * inner.n_measurements
        self.is_complex, self.energy = inner.is_complex, 2 * inner.energy

    def _conjugate_if_hermitian(self, array: Array) -> Array:
        return conjugate(array) if self._is_hermitian else array

    def measure(self, stack: Array) -> Array:
        """See `Operator.measure`."""
        mirrored = self._conjugate_if_hermitian(
            self._inner.measure(self._conjugate_if_hermitian(stack.mT))
        )
        return get_namespace(stack).concat([self._inner.measure(stack), mirrored], axis=1)

    def spread(self, values: Array) -> Array:
        """See `Operator.spread`."""
        half = self._inner.n_measurements
        mirrored = self._conjugate_if_hermitian(
            self._inner.spread(self._conjugate_if_hermitian(values[:, half:])).mT
        )
        return self._inner.spread(values[:, :half]) + mirrored

    def support(self) -> BoolArray:
        """See `Operator.support`."""
        return np.asarray((mask := self._inner.support()) | mask.T)


def _compute_simplex_threshold(values: Array) -> Array:
    """Return θ such that max(values - θ, 0) sums to 1, for `values` in ascending order.

    This is the sort-based Euclidean projection onto the simplex (Duchi et al., 2008).
    """
    xp, size = get_namespace(values), values.shape[-1]
    counts = xp.arange(1, size + 1, dtype=values.dtype, device=values.device)
    sums = xp.cumulative_sum(xp.flip(values, axis=-1), axis=-1)
    return xp.max((sums - 1) / counts, axis=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class Structure:
    """A constraint on the matrices of one operator. "density" implies "psd", and so "hermitian"."""

    name: str
    operator: Operator
    """The operator that solvers and networks work with."""

    @classmethod
    def from_name(cls, name: Any, operator: Operator) -> Self:
        """Create the structure `name`, after validating that `operator` supports it."""
        check_choice(name, "structure", STRUCTURE_NAMES)
        if operator.shape[0] != operator.shape[1]:
            raise InputError(
                f"Structure {name!r} needs square matrices, not shape {operator.shape}."
            )
        if operator.has_gaps:
            raise InputError(f"Structure {name!r} needs a fixed operator, not {operator!r}.")
        if operator.is_mirrored and name != "symmetric":
            return cls(name, operator)
        return cls(name, Mirrored(operator, is_hermitian=name != "symmetric"))

    def mirror_measurements(self, values: Array) -> Array:
        """Convert measurements of the original operator to those of `self.operator`."""
        if not isinstance(self.operator, Mirrored):
            return values
        mirrored = values if self.name == "symmetric" else conjugate(values)
        return get_namespace(values).concat([values, mirrored], axis=1)

    def project_eigenvalues(self, values: Array) -> Array:
        """Project eigenvalues onto the nonnegative orthant, or for "density" onto the simplex."""
        return (
            values - _compute_simplex_threshold(values) if self.name == "density" else values
        ).clip(min=0)

    def symmetrize(self, stack: Array) -> Array:
        """Return the symmetric or Hermitian part of each matrix."""
        return (stack + (stack.mT if self.name == "symmetric" else conjugate_transpose(stack))) / 2

    def project_matrices(self, stack: Array) -> Array:
        """Return the nearest matrices, in Frobenius norm, that satisfy the constraint."""
        if self.name in ("psd", "density"):
            with serial_blas:
                values, vectors = get_namespace(stack).linalg.eigh(self.symmetrize(stack))
                stack = (vectors * self.project_eigenvalues(values)[:, None]) @ conjugate_transpose(
                    vectors
                )
        return self.symmetrize(stack)
