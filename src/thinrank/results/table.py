"""The `Result` for one dense matrix or DataFrame."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from thinrank.core.arrays import Array, FloatArray
from thinrank.core.errors import format_list
from thinrank.io.data_checks import describe_sentinels
from thinrank.report.data import ReportData
from thinrank.results.columns import ColumnDiagnostics
from thinrank.results.result import Result
from thinrank.solvers.base import Problem, Solution
from thinrank.solvers.table.solution import TableDiagnostics
from thinrank.tables.table_input import TableInput
from thinrank.tables.time_index import format_period

if TYPE_CHECKING:
    from thinrank.tables.frames import Frame


class TableResult(Result):
    """See `Result`. For a DataFrame, the attributes shaped like `matrix` are DataFrames."""

    def __init__(
        self,
        problem: Problem,
        solution: Solution[Any, Any],
        table: TableInput,
        frame: "Frame | None",
        device: Any,
    ) -> None:
        super().__init__(problem.method, solution, (), device)
        self._table, self._frame = table, frame
        self._report_data: ReportData = ReportData(
            problem, solution, np.isnan(table.values), table.names
        )

    def _format_entries(self, stack: FloatArray) -> Array:
        return self._frame.to_frame(stack[0]) if self._frame else super()._format_entries(stack)

    @functools.cached_property
    def matrix(self) -> Array:
        """The input with its missing entries filled. Undetermined entries stay NaN."""
        stack = self._estimate.to_dense()
        return self._frame.fill_missing(stack[0]) if self._frame else self._format_entries(stack)

    @property
    def periods(self) -> tuple[int, ...] | None:
        """The periods that were used, in steps. None if time order was not used."""
        return self._report_data.periods

    def predict(self, rows: Any, cols: Any) -> FloatArray:
        """See `Result.predict`. For a DataFrame, `rows` and `cols` may also be labels."""
        return super().predict(
            *(self._frame.resolve_labels(rows, cols) if self._frame else (rows, cols))
        )

    @functools.cached_property
    def _filled(self) -> FloatArray:
        """A private copy of the filled numbers, since the caller may modify `matrix`."""
        return np.asarray(self._estimate.to_dense()[0])

    @functools.cached_property
    def notes(self) -> list[str]:
        """A sentence for each guess, omission and probable sentinel in the input."""
        table, filled = self._table, self._filled
        notes = [*table.notes]
        if table.names and len(indices := np.flatnonzero(np.isnan(filled).any(axis=0))):
            notes.append(
                f"Missing values remain in {format_list([table.names[j] for j in indices])}."
            )
        observed = np.where(self._report_data.missing_mask, np.nan, filled)
        return notes + describe_sentinels(
            observed, table.names, has_option=table.has_missing_option
        )

    @functools.cached_property
    def _columns(self) -> ColumnDiagnostics:
        (diagnostics,) = self._solution.diagnostics
        missing_mask, filled = self._report_data.missing_mask, self._filled
        return ColumnDiagnostics.from_diagnostics(diagnostics, filled, missing_mask)

    @functools.cached_property
    def column_error_estimates(self) -> Any:
        """Each column's `error_estimate`, or NaN if none of its entries is imputed.

        For a DataFrame, it is a Series over the columns of numbers.
        """
        return self._format_columns(self._columns.errors)

    @functools.cached_property
    def column_reliable(self) -> Any:
        """Whether each column's error is validated, and under half of its standard deviation.

        It is true for a column without missing entries, and false for one in which some remain
        outside empty rows. For a DataFrame, it is a Series over the columns of numbers.
        """
        return self._format_columns(self._columns.is_reliable)

    def _format_columns(self, values: FloatArray) -> Any:
        return self._frame.to_column_series(values) if self._frame else values.copy()

    def summary(self) -> str:
        """See `Result.summary`. It ends with the errors of the columns, and the `notes`."""
        sentences = self._columns.format_sentences(self._table.names)
        return " ".join([super().summary(), *sentences, *self.notes])

    def _describe(self) -> str | None:
        if not isinstance(diagnostics := self._solution.diagnostics[0], TableDiagnostics):
            return None
        shape, filled = self._estimate.shape, diagnostics.filled
        size = "{:,}×{:,}".format(*shape)
        if not (missing_count := np.count_nonzero(diagnostics.missing_mask)):
            return f"The {size} table has no missing entries."
        predictors = "the other columns"
        if self.periods is not None:
            periods = " and ".join(format_period(period, filled.spacing) for period in self.periods)
            predictors = "the other series and time order" if min(shape) > 1 else "time order"
            predictors += f", with a pattern that repeats every {periods}" if periods else ""
        description = (
            f"Filled {missing_count - self.n_undetermined:,} missing entries of a {size} table "
            f"(solver '{self.solver}') from {predictors}."
        )
        if diagnostics.exact_svd:
            return (
                f"{description} Its rank is exactly {self.rank}, which determines all but "
                f"{np.count_nonzero(filled.std > 0):,} of them. The estimated error over all is "
                f"{self.error_estimate:.3g}."
            )
        fraction = self.error_estimate / (diagnostics.compute_signal_scale() or np.inf)
        return (
            f"{description} On entries held out in the pattern of the missing ones, the error is "
            f"{self.error_estimate:.3g}, or {fraction:.0%} of the data's standard deviation."
        )
