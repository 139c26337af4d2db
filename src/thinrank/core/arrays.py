"""Array types, input conversion, and operations common to NumPy arrays and PyTorch tensors."""

import math
import sys
from typing import Any

import array_api_compat
import numpy as np
import numpy.typing as npt

from thinrank.core.errors import InputError
from thinrank.core.sparse import densify_matrix

type Array = Any  # A NumPy array or a PyTorch tensor.
type FloatArray = npt.NDArray[Any]  # A real or complex NumPy array.
type BoolArray = npt.NDArray[np.bool_]
type IndexArray = npt.NDArray[np.intp]
type Shape = tuple[int, int]


def get_namespace(array: Array) -> Any:
    """Return the array API functions for `array`."""
    return np if isinstance(array, np.ndarray) else array_api_compat.array_namespace(array)


def is_tensor(array: Any) -> bool:
    """Return whether `array` is a PyTorch tensor. It does not import PyTorch."""
    return not isinstance(array, np.ndarray) and array_api_compat.is_torch_array(array)


def is_sparse(array: Any) -> bool:
    """Return whether `array` is one of SciPy's sparse arrays. It does not import SciPy."""
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(array))


def is_complex(array: Array) -> bool:
    """Return whether `array` has a complex dtype."""
    return bool(array.dtype.kind == "c" if isinstance(array, np.ndarray) else array.is_complex())


def to_numpy(data: Any, name: str) -> FloatArray:
    """Convert `data` to a single-precision array if it has at most that, and otherwise to double.

    Masked entries become NaN. A sparse array is densified, unless it has a duplicate entry or
    would not fit in memory. Errors refer to `data` as "the `name`".
    """
    if is_tensor(data):
        data = as_floats(data, name).numpy(force=True)
    if isinstance(data, np.ma.MaskedArray):
        data = np.where(np.ma.getmaskarray(data), np.nan, data.data)
    if is_sparse(data):
        data = densify_matrix(data, f"the {name}", "pass fewer rows at a time")
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError(f"The {name} must form a rectangular array, but are ragged.") from None
    kind, item_size = array.dtype.kind, array.dtype.itemsize
    if kind == "c":
        return array.astype(np.complex64 if item_size <= 8 else np.complex128, copy=False)
    if kind not in "fiub":
        raise InputError(f"The {name} must be numbers, but their dtype is {array.dtype}.")
    return array.astype(np.float32 if kind == "f" and item_size <= 4 else np.float64, copy=False)


def as_floats(data: Any, name: str) -> Array:
    """Like `to_numpy`, but a tensor stays a tensor, on its device."""
    if not is_tensor(data):
        return to_numpy(data, name)
    if data.is_complex():
        return data
    return data.float() if data.is_floating_point() and data.itemsize <= 4 else data.double()


def as_complex(array: Array) -> Array:
    """Cast `array` to the complex dtype of the same precision."""
    xp = get_namespace(array)
    return xp.astype(array, xp.result_type(array.dtype, xp.complex64), copy=False)


def cast_like(array: Array, like: Array) -> Array:
    """Cast `array` to `like`'s library, device and precision. It stays real or complex."""
    xp = get_namespace(like)
    dtype = xp.result_type(like.dtype, xp.complex64) if is_complex(array) else like.real.dtype
    if is_tensor(like) and not is_tensor(array):
        return sys.modules["torch"].tensor(array, dtype=dtype, device=like.device)
    return xp.astype(array, dtype, copy=False)


def get_smallest_normal(array: Array) -> float:
    """Return `finfo.smallest_normal` for `array`'s dtype, without the cost of a `finfo` call."""
    return 2.0**-126 if array.real.itemsize == 4 else 2.0**-1022


def compute_real_dots(first: Array, second: Array) -> Array:
    """Return the real inner product of `first[i]` and `second[i]` for each i."""
    flat_shape = len(first), math.prod(first.shape[1:])
    return get_namespace(first).vecdot(first.reshape(flat_shape), second.reshape(flat_shape)).real


def compute_squared_norms(stack: Array) -> Array:
    """Return the squared Frobenius norm of each item of `stack`."""
    return compute_real_dots(stack, stack)


def compute_row_scales(values: Array, noise_gains: Array) -> Array:
    """Return each row's mean magnitude, weighted by `1 / noise_gains`, with shape (count, 1)."""
    xp = get_namespace(values)
    magnitudes = xp.abs(values)
    weights = (
        1 / noise_gains
        if len(noise_gains)
        else xp.ones(magnitudes.shape[1], dtype=magnitudes.dtype, device=magnitudes.device)
    )
    scales = magnitudes @ (weights / xp.sum(weights))[:, None]
    return xp.where(scales > get_smallest_normal(values), scales, 1)


def compute_rms(stack: FloatArray) -> FloatArray:
    """Return the root mean square of each item of `stack`, without overflow or underflow."""
    magnitudes = np.abs(stack.reshape(len(stack), math.prod(stack.shape[1:])))
    scale = np.maximum(magnitudes.max(axis=1, initial=0), get_smallest_normal(magnitudes))
    mean_squares = compute_squared_norms(magnitudes / scale[:, None]) / max(magnitudes.shape[1], 1)
    return np.asarray(scale * np.sqrt(mean_squares))


def replace_nan_with_zero(array: Array) -> Array:
    """Return `array` with NaN replaced by zero."""
    xp = get_namespace(array)
    return xp.where(xp.isnan(array), 0, array)


def conjugate_transpose(stack: Array) -> Array:
    """Return the conjugate transpose of each matrix."""
    return conjugate(stack.mT)


def conjugate(array: Array) -> Array:
    """Return the complex conjugate, with no copy of a real array."""
    return array.conj() if is_complex(array) else array


class CachedConstant:
    """A read-only array that caches its cast to each device and dtype."""

    def __init__(self, array: FloatArray) -> None:
        self._source, self.array = array, array.view()
        self.array.flags.writeable = False  # A write would leave the cached casts stale.
        self._casts: dict[tuple[Any, ...], Array] = {}

    def cast_like(self, other: Array) -> Array:
        """Return the array in `other`'s library, device and precision."""
        # A tensor made in PyTorch's inference mode cannot later be used by autograd.
        key = (
            other.dtype,
            other.device,
            is_tensor(other) and sys.modules["torch"].is_inference_mode_enabled(),
        )
        if key not in self._casts:
            # A thread that lost the race must not replace a cast that a CUDA graph reads.
            self._casts.setdefault(key, self._convert_source(other))
        return self._casts[key]

    def _convert_source(self, other: Array) -> Array:
        return cast_like(self.array, other)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)  # Without the casts, which may need PyTorch.
