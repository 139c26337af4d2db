"""The checks that all dense solvers share: the fit, connectivity and local uniqueness."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_rms,
    replace_nan_with_zero,
)
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.diagnostics.identifiability import check_uniqueness
from thinrank.diagnostics.procedure import Diagnostics
from thinrank.diagnostics.reasons import Check, Reason
from thinrank.linalg.batch_loop import solve_in_chunks
from thinrank.operators.connectivity import find_disconnected_entries
from thinrank.solvers.base import Problem
from thinrank.solvers.dense.tangent_space import DenseTangentSpace
from thinrank.solvers.measurement_model import (
    BatchFit,
    MeasurementModel,
    count_model_dof,
)


@dataclasses.dataclass
class DenseDiagnostics(Diagnostics):
    """The checks of `fit`. A subclass estimates its error."""

    problem: Problem
    """Its data is a private copy of the model's measurements."""
    model: MeasurementModel
    fit: BatchFit
    projection_distance: FloatArray
    """The relative change that imposing the problem's structure caused."""

    needs_projection: ClassVar[bool] = True
    """False if the solver imposes the problem's structure itself."""
    rejection_reason: ClassVar[Reason] = Reason.NOT_SIGNIFICANT
    """Why the solver rejects a fit, where no cause that is common to all solvers applies."""

    def __post_init__(self) -> None:
        self.measurements, self.is_noisy = self.problem.data, ~self.fit.is_exact
        self.undetermined = (
            find_disconnected_entries(~np.isnan(self.measurements).reshape(-1, *self.model.shape))
            if self.model.operator.has_gaps
            else self.model.operator.undetermined()[None]
        )

    def generate_checks(self) -> Iterator[Check]:
        yield from self.generate_fit_checks()
        counts = np.broadcast_to(self.undetermined.sum(axis=(1, 2)), self.is_noisy.shape)
        yield Reason.DISCONNECTED, counts > 0, {"count": counts}
        yield check_uniqueness(self._null_space_fraction, self.fit.rank)

    def generate_fit_checks(self) -> Iterator[Check]:
        """Yield the cause for each fit that its solver did not accept."""
        if self.fit.is_accepted.all():
            return
        fit, model, problem = self.fit, self.model, self.problem
        is_rejected = ~fit.is_accepted
        residuals = replace_nan_with_zero(self.measurements - model.operator.measure(fit.matrices))
        model_dof = count_model_dof(fit.rank, model.shape)
        counts = model.whiten_batch(self.measurements).counts.astype(int)
        values = {
            "structure": problem.structure,
            "tolerance": problem.tolerance,
            "noise": problem.noise,
            "rank": fit.rank,
            "iterations": fit.iterations,
            "count": counts,
            "model_dof": model_dof,
            "residual": compute_rms(residuals)
            / compute_rms(replace_nan_with_zero(self.measurements)),
            "distance": self.projection_distance,
        }
        yield Reason.NO_MEASUREMENTS, is_rejected & (counts == 0), values
        yield (
            Reason.STRUCTURE_VIOLATED,
            self.projection_distance > DIAGNOSTICS_CONFIG.max_projection_distance,
            values,
        )
        is_inverse = (counts == np.prod(model.shape)) & (counts <= model_dof)
        yield Reason.NO_REDUNDANCY, is_rejected & is_inverse & (problem.method == "auto"), values
        yield Reason.NO_RESIDUAL_DOF, is_rejected & (counts <= model_dof), values
        if problem.noise:
            ratio = fit.noise_std / (problem.noise * model.whitened.scale)
            yield (
                Reason.EXCEEDS_NOISE,
                is_rejected & (ratio > DIAGNOSTICS_CONFIG.max_noise_ratio),
                values | {"ratio": ratio},
            )
        yield self.rejection_reason, is_rejected, values

    @functools.cached_property
    def _null_space_fraction(self) -> FloatArray:
        return self._run_probe(self.fit.is_exact, DenseTangentSpace.probe_null_space)

    def _run_probe(
        self, selected: BoolArray, probe: Callable[[DenseTangentSpace, int], FloatArray]
    ) -> FloatArray:
        """Run `probe` on the `selected` problems, in groups of one rank. The others get zero."""
        model, fit, outputs = self.model, self.fit, np.zeros(len(selected))

        def probe_problems(indices: IndexArray) -> FloatArray:
            batch, first = model.whiten_batch(self.measurements[indices]), indices[0]
            matrices = fit.matrices[indices] / batch.scale[:, None, None]
            space = DenseTangentSpace(model, batch, matrices, fit.rank[first], fit.is_exact[first])
            return probe(space, self.problem.seed)

        keys = np.where(selected, 2 * fit.rank + fit.is_exact, 0)
        for key in np.unique(keys[keys > 1]):
            outputs[keys == key] = solve_in_chunks(
                probe_problems, np.flatnonzero(keys == key), model.shape
            )
        return outputs
