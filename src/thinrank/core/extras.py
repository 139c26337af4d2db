"""Optional dependencies and PyTorch devices."""

import contextlib
import importlib
import sys
from typing import Any

import numpy as np

from thinrank.core.arrays import Array, CachedConstant, FloatArray, is_tensor
from thinrank.core.errors import InputError, MissingExtraError

_MAX_REASON_LENGTH = 200  # Characters of PyTorch's message that an error quotes.


def import_optional(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or raise `MissingExtraError`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose}, which comes with the '{extra}' extra: "
            f"run pip install '.[{extra}]' in thinrank's source directory to get thinrank[{extra}]."
        ) from error


def import_torch(purpose: str) -> Any:
    """Import PyTorch, or raise `MissingExtraError`."""
    return import_optional("torch", "train", f"{purpose} needs PyTorch")


def check_device(device: Any) -> Any:
    """Return `device` as a `torch.device`, or raise `InputError` if it is unavailable."""
    torch = import_torch("Choosing a device")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).splitlines()[0].split(". ")[0][:_MAX_REASON_LENGTH]
        raise InputError(
            f"PyTorch cannot use the device {device!r} here ({reason}); 'cpu' always works."
        ) from error


def is_on_gpu(array: Any) -> bool:
    """Return whether `array` is a non-CPU tensor, which the host can read only by synchronizing."""
    return is_tensor(array) and not array.is_cpu


def get_device(data: Any) -> Any:
    """Return the device of a tensor, and None for anything else."""
    return data.device if is_tensor(data) else None


def to_input_device(array: FloatArray, device: Any) -> Array:
    """Return `array` as a tensor on `device`, or unchanged if `device` is None."""
    if device is None:
        return array
    return sys.modules["torch"].from_numpy(np.require(array, None, ["C", "W"])).to(device)


def disable_autocast(device: Any) -> Any:
    """Return a context that disables autocast, since half precision loses small singular values."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    return sys.modules["torch"].autocast("cuda", enabled=False)


class CachedIndices(CachedConstant):
    """Fixed indices, which follow another array's library and device but keep their dtype."""

    def _convert_source(self, other: Array) -> Array:
        return to_input_device(self._source, get_device(other))  # `take` copies read-only indices.
