"""A pandas DataFrame as a table."""

__lazy_modules__ = ["pandas"]

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from thinrank.io.tabular.cells import Column, to_arrow
from thinrank.io.tabular.header_detection import SAMPLE_ROW_COUNT
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.table_source import TableSource


def _convert_series(series: Any) -> Column:
    if isinstance(series.dtype, pd.PeriodDtype):
        series = pd.PeriodIndex(series).to_timestamp()
    return to_arrow(np.asarray(series) if isinstance(series.dtype, pd.SparseDtype) else series)


def _get_level_label(level: Any) -> str:
    """An unnamed index of floats is a time. One of integers is a time only if so named."""
    if level.name is None:
        return "time" if level.dtype.kind == "f" else ""
    return str(level.name)


class FrameTable(TableSource):
    """A `TableSource` whose first columns are the levels of the index, if `include_index`."""

    # `complete` takes a frame as it is, so the fix is a conversion and not an option.
    hints = TableSource.hints | {
        "missing or text": "make it NaN, or give the column the dtype 'category' to skip it",
        "unit or text": "convert the column to one unit, or to the dtype 'category' to skip it",
        "decimal": "convert the column to numbers",
        "dayfirst": "convert the column with pandas.to_datetime",
        "date": "correct it, or convert the column with pandas.to_datetime",
    }

    def __init__(self, frame: Any, options: ParseOptions, *, include_index: bool) -> None:
        levels = [*map(frame.index.get_level_values, range(frame.index.nlevels * include_index))]
        labels = ("" if label is pd.NA else label for label in frame.columns)
        super().__init__("The DataFrame", [*map(_get_level_label, levels), *labels], options)
        self.index_columns = [*range(len(levels))]
        self.frame, self._levels = frame, levels

    def _get_series(self, index: int, rows: slice = slice(None)) -> Any:
        if index < len(self._levels):
            return self._levels[index][rows]
        return self.frame.iloc[rows, index - len(self._levels)]

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Convert columns to Arrow."""
        return [_convert_series(self._get_series(index)) for index in indices]

    def read_head(self, indices: Sequence[int]) -> list[Column]:
        """Convert only the first rows."""
        return [_convert_series(self._get_series(i, slice(SAMPLE_ROW_COUNT))) for i in indices]

    def locate_cell(self, row: int, column: int) -> tuple[str, Any]:
        """Return the row's label."""
        return f"row {self.frame.index[row]}", self._get_series(column).array[row]

    def get_column_name(self, index: int) -> str:
        """Return the label as text."""
        return str(self.labels[index]) or ("index" if index < len(self._levels) else "")

    def get_notes(self) -> list[str]:
        """Return the notes that `read_table` attached."""
        notes = self.frame.attrs.get("parse_notes")
        return [*map(str, notes)] if isinstance(notes, list) else []
