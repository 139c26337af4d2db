"""The solver interface: a `Solver` maps a `Problem` to a `Solution`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray, Shape
from thinrank.core.checks import check_count
from thinrank.core.errors import InputError
from thinrank.diagnostics.procedure import Diagnostics
from thinrank.operators import Entries, Operator
from thinrank.operators.structure import Structure
from thinrank.solvers.estimates import Estimate
from thinrank.solvers.losses import SquaredLoss
from thinrank.solvers.measurement_model import (
    MeasurementModel,
    compute_mse_tolerance,
    count_model_dof,
)
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.tables.time_index import TimeIndex


@dataclasses.dataclass(frozen=True)
class Problem:
    """A batch of matrices to estimate, with the validated options of `recover` or `complete`.

    Attributes
    ----------
    data : ndarray or ObservedMatrix
        For recovery, measurements of shape (count, m). For completion, matrices of shape
        (count, rows, cols) with NaN where entries are missing, or one sparse matrix.
    operator : Operator or None
        None for completion, whose estimate keeps the observed entries.
    time_index : TimeIndex or None
        Set if `data` is a single dense matrix, which may be a table.
    is_chunk : bool
        Whether `data` is part of a larger batch, whose other masks may have more entries.
    """

    data: Any
    operator: Operator | None = None
    loss: SquaredLoss = dataclasses.field(default_factory=SquaredLoss)
    structure: str | None = None
    time_index: TimeIndex | None = None
    is_chunk: bool = False
    method: str = "auto"
    seed: int = 0
    tolerance: float = 1e-8
    rank: int | None = None
    noise: float | None = None
    tau: float | None = None
    delta: float | None = None
    iterations: int | None = None

    @property
    def is_completion(self) -> bool:
        """Whether `data` holds the matrices' own entries."""
        return self.operator is None

    @property
    def shape(self) -> Shape:
        """The shape of each matrix."""
        rows, cols = (self.operator or self.data).shape[-2:]
        return rows, cols

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the data and of the estimate."""
        values = self.data.values if isinstance(self.data, ObservedMatrix) else self.data
        return np.result_type(values)

    @property
    def mse_tolerance(self) -> float:
        """The mean squared residual that counts as exact, relative to that of the data."""
        return compute_mse_tolerance(float(np.finfo(self.dtype).eps), self.tolerance)

    @functools.cached_property
    def dense_form(self) -> tuple[MeasurementModel, FloatArray, Structure | None]:
        """The model and the measurements of shape (count, m), with loss and structure applied."""
        operator = self.operator or Entries.varying(self.shape, 1.0)
        values = operator.measure(self.data) if self.is_completion else self.data
        operator, values = self.loss.apply_weights(operator, values)
        structure = (
            None if self.structure is None else Structure.from_name(self.structure, operator)
        )
        if structure:
            operator, values = structure.operator, structure.mirror_measurements(values)
        precision = float(np.finfo(self.dtype).eps)
        return MeasurementModel(operator, precision, self.tolerance), values, structure

    def to_observed_matrices(self) -> list[ObservedMatrix]:
        """Copy each matrix's observed entries. `operator` must be None or `Entries`."""
        if isinstance(self.operator, Entries):
            return [ObservedMatrix.from_mask(self.operator.mask, row.copy()) for row in self.data]
        if isinstance(self.data, ObservedMatrix):
            return [self.data]
        return [ObservedMatrix.from_dense(matrix) for matrix in self.data]

    def check_rank(self, shape: Shape, measurement_count: int | None) -> None:
        """Raise `InputError` if `rank` exceeds what `shape` or `measurement_count` allows."""
        if self.rank is None:
            return
        model_dof = count_model_dof(check_count(self.rank, "rank", maximum=min(shape)), shape)
        if measurement_count is not None and measurement_count < model_dof and not self.is_chunk:
            raise InputError(
                f"A matrix of shape {shape} and rank {self.rank} has {model_dof:,} degrees of "
                f"freedom, but there are only {measurement_count:,} measurements."
            )


@dataclasses.dataclass(frozen=True)
class Solution[E: Estimate, D: Diagnostics]:
    """What every solver returns. Arrays have one entry for each matrix of the batch."""

    solver_names: frozenset[str]
    """The algorithms that produced the estimates, after any fallback."""
    iterations: IndexArray
    measurement_counts: IndexArray
    estimate: E
    diagnostics: Sequence[D]
    """For consecutive parts of the batch. Nothing is computed until it is read."""


type Solver = Callable[[Problem], Solution[Any, Any]]
"""A function, or an object with state. It must not modify the problem's data."""
