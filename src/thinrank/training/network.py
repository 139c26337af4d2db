"""`Network`: a model as a PyTorch module, for custom training loops."""

from typing import Any, Self

import numpy as np
import torch

from thinrank.core.arrays import cast_like, is_complex, to_numpy
from thinrank.core.checks import check_count
from thinrank.networks.architectures import Parameters, map_fields
from thinrank.networks.lsvt import LSVT
from thinrank.networks.model import Model
from thinrank.networks.turbo import Turbo
from thinrank.operators.adjoint_test import check_operator
from thinrank.operators.base import Operator, flatten_batch
from thinrank.training.shards import run_sharded


class Network(torch.nn.Module):
    """A copy of a model whose arrays are parameters and buffers of the same names.

    Parameters
    ----------
    model : Model
        The model to copy.
    dtype : torch.dtype, default torch.float32
        The precision of the parameters. Complex arrays get its complex counterpart.
    device : str or torch.device, optional
        The device of the parameters.

    Attributes
    ----------
    operator : Operator
        The model's operator.
    """

    def __init__(
        self, model: Model, *, dtype: torch.dtype = torch.float32, device: Any = None
    ) -> None:
        super().__init__()
        self.operator, self._structure = model.operator, model.structure
        self._architecture: Any = type(model.parameters)
        for name, array in zip(model.parameters._fields, model.parameters, strict=True):
            field_dtype = dtype.to_complex() if is_complex(array) else dtype
            tensor = torch.tensor(array, dtype=field_dtype, device=device)
            if name in model.parameters.learned() and array.size:
                self.register_parameter(name, torch.nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)

    @classmethod
    def lsvt(
        cls,
        operator: Operator,
        layers: int,
        *,
        tau: float | None = None,
        delta: float | None = None,
        **options: Any,
    ) -> Self:
        """Create an untrained LSVT network, which equals `layers` iterations of SVT.

        Parameters
        ----------
        operator : Operator
            The measurement operator.
        layers : int
            The number of layers.
        tau, delta : float, optional
            The initial threshold and step size. By default, SVT's published values.
        **options
            `dtype` and `device`, as for `Network`.

        Returns
        -------
        Network
            The untrained module.
        """
        check_operator(operator)
        initial = LSVT.from_svt(operator, check_count(layers, "layers"), tau, delta)
        return cls(Model(operator, initial), **options)

    def _get_tensors(self) -> Any:
        return self._architecture(*(getattr(self, name) for name in self._architecture._fields))

    def forward(self, measurements: torch.Tensor) -> torch.Tensor:
        """Recover matrices, differentiably in the parameters and the measurements.

        Parameters
        ----------
        measurements : tensor of shape (..., m)
            The measurements.

        Returns
        -------
        tensor of shape (..., rows, cols)
            The estimates, in the precision of `measurements`.
        """
        operator, measurements = self.operator, torch.as_tensor(measurements)
        stack, batch_shape = flatten_batch(
            operator, measurements, (operator.n_measurements,), "measurements"
        )
        parameters = map_fields(lambda field: cast_like(field, stack), self._get_tensors())
        # Eigenvectors are not differentiable at ties, so only symmetry is imposed, not positivity.
        if structure := self._structure:
            output: torch.Tensor = structure.symmetrize(
                run_sharded(parameters, structure.mirror_measurements(stack), structure.operator)
            )
        else:
            output = run_sharded(parameters, stack, operator)
        return output.reshape(*batch_shape, *operator.shape)

    def to_model(self) -> Model:
        """Copy the current parameters to a model.

        Returns
        -------
        Model
            It can be saved, and runs without PyTorch. Its `training` is None.
        """
        parameters = copy_to_numpy(self._get_tensors())
        if isinstance(parameters, Turbo):  # The limit was validated for the original weights.
            parameters = parameters._replace(misfit_limit=np.zeros(0))
        return Model(
            self.operator, parameters, None, self._structure.name if self._structure else None
        )


def copy_to_numpy[Architecture: Parameters](parameters: Architecture) -> Architecture:
    """Copy a network of tensors to arrays."""
    return map_fields(lambda field: to_numpy(field, "parameters").copy(), parameters)
