"""The spectrum backend for small CUDA matrices: one-sided Jacobi, without host synchronization."""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor

from thinrank.core.arrays import Shape, get_smallest_normal
from thinrank.linalg.library_spectrum import LibrarySpectrum

_WARP_SIZE = 32  # A thread holds one row, and reads only from its own warp.
_MAX_ROW_LENGTH = 128
_MIN_TRITON_VERSION = 3, 6


class JacobiSpectrum(LibrarySpectrum):
    """A `Spectrum` of a stack that `is_jacobi_supported`. Only the decomposition differs."""

    def _factorize_stack(self) -> tuple[Tensor, Tensor]:
        return _launch_jacobi_kernel(self._wide)


def is_jacobi_supported(shape: Shape, device: torch.device) -> bool:
    """Return whether the kernel can decompose matrices of this shape on this device."""
    fits = min(shape) <= _WARP_SIZE and max(shape) <= _MAX_ROW_LENGTH
    return fits and device.type == "cuda" and _is_triton_usable(device)


@functools.cache
def _is_triton_usable(device: torch.device) -> bool:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return False
    if torch.version.hip or tuple(map(int, version.split(".")[:2])) < _MIN_TRITON_VERSION:
        return False
    probe = torch.ones(1, 1, 1, dtype=torch.float32, device=device)
    try:
        _launch_jacobi_kernel(probe)
    except Exception as error:  # A missing C compiler and an old GPU raise different types.
        warnings.warn(
            f"Triton cannot run on {device} ({error}), so PyTorch's slower SVD is used.",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def _view_as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _launch_jacobi_kernel(wide: Tensor) -> tuple[Tensor, Tensor]:
    from thinrank.linalg.jacobi_kernel import compute_left_svd

    count, min_dim, max_dim = wide.shape
    source = _view_as_real(wide.resolve_conj().resolve_neg())
    bases, values = wide.new_empty(count, min_dim, min_dim), source.new_empty(count, min_dim)
    height, width = (1 << (dim - 1).bit_length() for dim in (min_dim, max_dim))
    matrices = _WARP_SIZE // height
    launch: Any = compute_left_svd[(-(-count // matrices),)]
    with torch.cuda.device(wide.device):
        launch(
            *(source, _view_as_real(bases), values, count, min_dim, max_dim, *source.stride()[:3]),
            matrices=matrices,
            height=height,
            width=width,
            parts=1 + wide.is_complex(),
            eps=torch.finfo(source.dtype).eps,
            tiny=get_smallest_normal(source),
            num_warps=1,
            enable_fp_fusion=True,
        )
    return bases, values
