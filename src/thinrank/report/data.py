"""The data behind the report on one imputed table, with time along axis 0."""

import dataclasses
import functools
from typing import Any

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, compute_rms
from thinrank.core.checks import create_generator
from thinrank.core.errors import ThinrankError
from thinrank.solvers.base import Problem, Solution
from thinrank.solvers.selection import select_solver
from thinrank.solvers.table.solution import TableDiagnostics
from thinrank.tables.holdout import sample_holdout_mask
from thinrank.tables.pipeline import Table
from thinrank.tables.principal_components import PrincipalComponents
from thinrank.tables.time_index import TimeIndex

METHODS = "thinrank", "interpolation", "column mean"


@dataclasses.dataclass(frozen=True)
class ReportData:
    """Attributes are computed on first access. Rows are sorted by time."""

    problem: Problem
    solution: Solution[Any, Any]
    missing_mask: BoolArray
    column_names: list[str] | None

    @property
    def _table_model(self) -> TableDiagnostics | None:
        (diagnostics,) = self.solution.diagnostics
        return diagnostics if isinstance(diagnostics, TableDiagnostics) else None

    @property
    def _time_index(self) -> TimeIndex:
        return self.problem.time_index or TimeIndex()

    @property
    def periods(self) -> tuple[int, ...] | None:
        """See `TableResult`."""
        return self._table_model.filled.periods if self._table_model else None

    @property
    def _is_transposed(self) -> bool:
        return (
            self._table_model.is_transposed
            if self._table_model
            else self._time_index.labels_columns
        )

    def _orient(self, entries: FloatArray) -> FloatArray:
        return entries.T if self._is_transposed else entries

    @functools.cached_property
    def _time_order(self) -> IndexArray:
        times, count = self._time_index.times, len(self._orient(self.missing_mask))
        return np.arange(count) if times is None else np.argsort(times, kind="stable")

    def _sort_by_time(self, entries: FloatArray) -> FloatArray:
        return self._orient(entries)[self._time_order]

    @functools.cached_property
    def sorted_missing_mask(self) -> BoolArray:
        """`missing_mask`, sorted by time."""
        return self._sort_by_time(self.missing_mask)

    @functools.cached_property
    def filled(self) -> FloatArray:
        """The imputed table, with NaN where undetermined."""
        return self._sort_by_time(self.solution.estimate.to_dense()[0])

    @functools.cached_property
    def std(self) -> FloatArray:
        """See `Result`."""
        errors = [self.solution.diagnostics[0].entry_errors]
        return self._sort_by_time(self.solution.estimate.expand_errors(errors)[0])

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of each series."""
        default_names = [
            f"{'row' if self._is_transposed else 'column'} {j}"
            for j in range(self.sorted_missing_mask.shape[1])
        ]
        return default_names if self._is_transposed else self.column_names or default_names

    @functools.cached_property
    def times(self) -> FloatArray:
        """Each row's datetime or numeric time if all have one, and otherwise its index."""
        time_index = self._time_index
        if (
            time_index.times is None
            or not time_index.is_displayable
            or np.isnan(time_index.times).any()
        ):
            return np.arange(len(self._time_order))
        times = time_index.times[self._time_order]
        return (times * 1e3).astype("datetime64[ms]") if time_index.is_seconds else times

    def compute_spectrum(self) -> tuple[FloatArray, int, str]:
        """Return the singular values, the count above the noise, and a name for the matrix."""
        if self._table_model:
            spectrum = PrincipalComponents(self.filled)
            return (
                spectrum.values,
                spectrum.rank,
                "the filled table, with its columns centred and scaled",
            )
        values = np.linalg.svd(np.nan_to_num(self.filled), compute_uv=False)
        return values, int(self.solution.estimate.rank[0]), "the filled matrix"

    @functools.cached_property
    def holdout_errors(self) -> FloatArray:
        """Each method's RMSE in each column, on entries held out of a refit. NaN if none."""
        observed = np.where(self.missing_mask, np.nan, self.solution.estimate.to_dense()[0])
        table = Table(self._orient(observed), self._time_index)
        is_held_out = sample_holdout_mask(
            table.scatter_to_grid(table.missing_mask, False),
            table.scatter_to_grid(~table.missing_mask, False),
            self.periods[0] if self.periods else 1,
            create_generator(self.problem.seed, "report"),
        )
        truth, is_held_out = table.values[self._time_order], is_held_out[table.grid_indices]
        training = np.where(is_held_out, np.nan, table.values)
        problem = dataclasses.replace(self.problem, data=self._orient(training)[None])
        try:
            refit = self._sort_by_time(select_solver(problem)(problem).estimate.to_dense()[0])
        except ThinrankError:  # With fewer entries, a given rank may be too high.
            refit = np.full_like(truth, np.nan)
        training, times = training[self._time_order], self.times.astype(float)
        is_held_out = is_held_out[self._time_order] & ~np.isnan(refit)
        errors = np.full((len(METHODS), truth.shape[1]), np.nan)
        for j in np.flatnonzero(is_held_out.any(axis=0)):
            is_test, is_training = is_held_out[:, j], ~np.isnan(training[:, j])
            predictions = (
                refit[is_test, j],
                np.interp(times[is_test], times[is_training], training[is_training, j]),
                training[is_training, j].mean(),
            )
            errors[:, j] = compute_rms(
                np.array([prediction - truth[is_test, j] for prediction in predictions])
            )
        return errors
