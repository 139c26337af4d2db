"""`Model`: inference with a trained network and its operator. It does not need PyTorch."""

import cmath
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from thinrank.core.arrays import (
    Array,
    CachedConstant,
    FloatArray,
    as_complex,
    is_complex,
    is_tensor,
    replace_nan_with_zero,
    to_numpy,
)
from thinrank.core.cancellation import register_dask_cancellation
from thinrank.core.checks import check_finite, check_positive, create_generator
from thinrank.core.dask_arrays import IndexFormatter, create_empty_stack, is_dask_array, map_chunks
from thinrank.core.errors import DivergenceError, InputError
from thinrank.core.extras import check_device, get_device, import_torch, to_input_device
from thinrank.core.noise import add_noise
from thinrank.core.progress import map_batch
from thinrank.core.threads import split_for_cache
from thinrank.networks.architectures import Parameters, get_architecture_name, map_fields
from thinrank.networks.scores import (
    Score,
    TrainingRecord,
    compute_overall_rms,
)
from thinrank.networks.serialization import save_network
from thinrank.operators.base import (
    Operator,
    flatten_batch,
    validate_measurements,
)
from thinrank.operators.connectivity import find_disconnected_entries
from thinrank.operators.entries import Entries, VaryingEntries
from thinrank.operators.structure import Structure

_MIN_CHUNK_SIZE = 128  # In smaller chunks, reading the weights dominates the time.


def _create_overflow_error(stack: FloatArray) -> DivergenceError:
    return DivergenceError(
        f"The network overflowed {stack.dtype} on measurements as large as "
        f"{np.nanmax(np.abs(stack)):.3g}; scale them down, or pass them in double precision."
    )


class Model:
    """A network that recovers matrices from one operator's measurements.

    `thinrank.train` and `thinrank.load` return one.

    Parameters
    ----------
    operator : Operator
        The measurement operator.
    parameters : named tuple of arrays
        The network, which implements `thinrank.networks.architectures.Parameters`.
    training : TrainingRecord, optional
        None for a network from a custom training loop.
    structure : {"symmetric", "hermitian", "psd", "density"}, optional
        The constraint onto which each estimate is projected.

    Attributes
    ----------
    operator, parameters, training
        As passed.
    structure : Structure or None
        Its `name` is the string that was passed.
    """

    def __init__(
        self,
        operator: Operator,
        parameters: Parameters,
        training: TrainingRecord | None = None,
        structure: str | None = None,
    ) -> None:
        self.operator, self.parameters, self.training = operator, parameters, training
        self.structure = None if structure is None else Structure.from_name(structure, operator)
        self._lifted_operator = self.structure.operator if self.structure else operator
        self._constants = map_fields(CachedConstant, parameters)
        self._is_complex = any(map(is_complex, parameters))

    @property
    def architecture(self) -> str:
        """The name of the architecture, as passed to `train`."""
        return get_architecture_name(self.parameters)

    @property
    def layers(self) -> int:
        """The number of layers."""
        return self.parameters.layers

    def __call__(self, measurements: Any, *, device: Any = None) -> Array:
        """Recover matrices, without gradients.

        Parameters
        ----------
        measurements : array, tensor or Dask array of shape (..., m)
            A Dask array is processed lazily.
        device : str or torch.device, optional
            The device to compute on. By default, that of `measurements`.

        Returns
        -------
        array, tensor or Dask array of shape (..., rows, cols)
            The estimates, in the array library, precision and device of `measurements`.
        """
        if is_dask_array(measurements):
            return self._map_dask_chunks(functools.partial(self, device=device), measurements)
        stack, batch_shape = self._prepare_input(measurements)
        if device is None and not is_tensor(stack):
            return self._finalize_output(self._run_on_cpu(stack)[0], batch_shape)
        return self._finalize_output(self._run_with_torch(stack, device), batch_shape)

    def with_misfits(
        self, measurements: FloatArray, *, device: Any = None
    ) -> tuple[FloatArray, FloatArray]:
        """Recover matrices and compute their `misfits`, for a NumPy array in one forward pass.

        Parameters
        ----------
        measurements : array, tensor or Dask array of shape (..., m)
            The measurements.
        device : str or torch.device, optional
            The device to compute the estimates on. By default, that of `measurements`.

        Returns
        -------
        matrices : array, tensor or Dask array of shape (..., rows, cols)
            The estimates.
        misfits : array of shape (...)
            The relative residuals.
        """
        if device is not None or is_dask_array(measurements) or is_tensor(measurements):
            return self(measurements, device=device), self.misfits(measurements)
        stack, batch_shape = self._prepare_input(measurements)
        estimates, misfits = self._run_on_cpu(stack, with_misfits=True)
        return self._finalize_output(estimates, batch_shape), misfits.reshape(batch_shape)

    def misfits(self, measurements: Any) -> Array:
        """Compute the relative residual ‖A(X) - b‖ / ‖b‖ of each estimate of the last layer.

        Parameters
        ----------
        measurements : array, tensor or Dask array of shape (..., m)
            The measurements.

        Returns
        -------
        ndarray or Dask array of shape (...)
            Values far above `training.validation.misfit` indicate out-of-distribution data.
        """
        if is_dask_array(measurements):
            return self._map_dask_chunks(self.misfits, measurements)
        stack, batch_shape = self._prepare_input(to_numpy(measurements, "measurements"))
        return self._run_on_cpu(stack, with_estimates=False, with_misfits=True)[1].reshape(
            batch_shape
        )

    def evaluate(self, matrices: Any, *, noise: float | None = None, seed: int = 0) -> Score:
        """Measure known matrices, recover them, and compute the errors.

        Parameters
        ----------
        matrices : array or tensor of shape (..., rows, cols)
            The true matrices.
        noise : float, optional
            The standard deviation of the noise on each measurement. By default, as in training.
        seed : int, default 0
            Seeds the noise, and the masks of `Entries.varying`.

        Returns
        -------
        Score
            The errors over all matrices.
        """
        operator, matrices = self.operator, to_numpy(matrices, "matrices")
        truth, _ = flatten_batch(operator, matrices, operator.shape, "matrices")
        check_finite(matrices, "matrices")
        if not len(truth):
            raise InputError(f"There are no matrices to evaluate: their shape is {truth.shape}.")
        if noise is None:
            noise = self.training.noise if self.training else 0.0
        noise = check_positive(noise, "noise", allow_zero=True)
        measurements = add_noise(operator(truth, seed=seed), noise, create_generator(seed, "noise"))
        estimates, misfits = self.with_misfits(measurements)
        rmse, truth_rms = compute_overall_rms(estimates - truth), compute_overall_rms(truth)
        relative_error = rmse / truth_rms if truth_rms else math.inf if rmse else 0.0
        return Score(len(truth), rmse * rmse, relative_error, float(misfits.mean()))

    def complete(self, matrices: Any) -> Array:
        """Fill in missing entries, with a model that was trained on `Entries`.

        Parameters
        ----------
        matrices : array or tensor of shape (..., rows, cols)
            NaN marks a missing entry. A tensor is processed on the CPU.

        Returns
        -------
        array or tensor of shape (..., rows, cols)
            A copy on the same device. Observed entries are unchanged, and unidentifiable ones NaN.
        """
        operator, data = self.operator, to_numpy(matrices, "matrices")
        if not isinstance(operator, Entries | VaryingEntries):
            raise InputError(
                f"Only a model trained on Entries can complete, and this one has {operator!r}."
            )
        stack, _ = flatten_batch(operator, data, operator.shape, "matrices")
        check_finite(replace_nan_with_zero(data), "matrices")
        if (
            isinstance(operator, Entries)
            and (missing_indices := np.argwhere(np.isnan(data) & operator.mask)).size
        ):
            raise InputError(
                f"The entry at index {missing_indices[0].tolist()} is NaN, but this model needs "
                "every entry of its mask; train on Entries.varying for masks that differ."
            )
        is_undetermined = find_disconnected_entries(~np.isnan(stack) & operator.support())
        estimates = np.where(is_undetermined, np.nan, self(operator.measure(stack)))
        completed = np.where(np.isnan(stack), estimates, stack).reshape(data.shape)
        return to_input_device(completed, get_device(matrices))

    def save(self, path: str | Path) -> None:
        """Write the network and its operator to one safetensors file, atomically.

        Parameters
        ----------
        path : str or Path
            The file to create or replace. `thinrank.load` reads it.
        """
        structure = self.structure.name if self.structure else None
        save_network(Path(path), self.operator, self.parameters, self.training, structure)

    def __repr__(self) -> str:
        return f"Model({self.architecture!r}, layers={self.layers}, operator={self.operator!r})"

    def _map_dask_chunks(self, function: Callable[[Array], Array], measurements: Array) -> Array:
        """Map `function` lazily. A call on an empty batch gives its errors, shape and dtype."""
        item_shape = (self.operator.n_measurements,)
        prototype = function(create_empty_stack(measurements, item_shape, "measurements"))
        register_dask_cancellation()

        def run_chunk(chunk: FloatArray, format_index: IndexFormatter) -> Array:
            validate_measurements(self.operator, chunk, format_index)
            return function(chunk)

        return map_chunks(run_chunk, measurements, 1, prototype.shape[1:], prototype.dtype, "model")

    def _prepare_input(self, measurements: Any) -> tuple[Array, tuple[int, ...]]:
        """Return the validated input of the network, and the original batch shape."""
        stack, batch_shape = validate_measurements(self.operator, measurements)
        stack = as_complex(stack) if self._is_complex else stack
        return self.structure.mirror_measurements(stack) if self.structure else stack, batch_shape

    def _finalize_output(self, estimates: Array, batch_shape: tuple[int, ...]) -> Array:
        projected = self.structure.project_matrices(estimates) if self.structure else estimates
        return projected.reshape(*batch_shape, *self.operator.shape)

    def _cast_parameters(self, stack: Array) -> Parameters:
        return map_fields(lambda constant: constant.cast_like(stack), self._constants)

    def _run_on_cpu(
        self, stack: FloatArray, *, with_estimates: bool = True, with_misfits: bool = False
    ) -> tuple[FloatArray, FloatArray]:
        """Return the estimates and the relative residuals. Either is empty unless requested."""
        operator, network = self._lifted_operator, self._cast_parameters(stack)
        estimates = np.empty((len(stack) * with_estimates, *operator.shape), stack.dtype)
        misfits = np.empty(len(stack) * with_misfits)

        def run_chunk(chunk: slice) -> None:
            attempt = network.attempt(values := stack[chunk], operator)
            if with_misfits:
                misfits[chunk] = network.misfits(attempt, values, operator)
            if with_estimates:
                estimates[chunk] = network.safeguard(attempt, values, operator)
            if not np.isfinite(estimates[chunk]).all():
                raise _create_overflow_error(values)

        if len(stack):
            with np.errstate(all="ignore"):
                map_batch(
                    run_chunk,
                    split_for_cache(len(stack), math.prod(operator.shape), _MIN_CHUNK_SIZE),
                )
        return estimates, misfits

    def _run_with_torch(self, stack: Array, device: Any) -> Array:
        torch = import_torch("Running on a device")
        source = stack.detach() if is_tensor(stack) else torch.tensor(np.ascontiguousarray(stack))
        device = check_device(source.device if device is None else device)
        if device.type == "cpu" or not len(source):
            output = to_input_device(
                self._run_on_cpu(to_numpy(source, "measurements"))[0], source.device
            )
        else:
            from thinrank.networks.on_device import run_on_device

            output = run_on_device(
                self, self._cast_parameters, self._lifted_operator, source, device
            )
            # A finite sum is the cheapest proof of finiteness, but the sum itself can overflow.
            if not cmath.isfinite(output.sum().item()) and not output.isfinite().all():
                raise _create_overflow_error(to_numpy(source, "measurements"))
        return output if is_tensor(stack) else output.numpy()
