"""A pandas DataFrame or Series as a table to complete, and results in its form."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.core.errors import InputError
from thinrank.io.tabular.datetimes import to_seconds
from thinrank.io.tabular.frames import FrameTable
from thinrank.io.tabular.numeric_table import NumericTable
from thinrank.io.tabular.options import ParseOptions
from thinrank.tables.table_input import TableInput
from thinrank.tables.time_index import TimeIndex


class Frame:
    """The input DataFrame. Its numeric columns are in `table`."""

    def __init__(self, data: Any, *, find_times: bool) -> None:
        self._series_name = [data.name] if isinstance(data, pd.Series) else []
        self._frame = frame = pd.DataFrame(data).copy(deep=False)
        frame.attrs = data.attrs
        if any(dtype.kind == "c" for dtype in frame.dtypes):
            self._indices = np.flatnonzero([dtype.kind in "iufc" for dtype in frame.dtypes])
            values = frame.iloc[:, self._indices].to_numpy(complex, na_value=np.nan)
            self.table = TableInput(values, TimeIndex(), [*map(str, frame.columns[self._indices])])
            return
        source = FrameTable(frame, ParseOptions(), include_index=True)
        parsed = NumericTable.from_source(source, find_times=find_times)
        self._indices = parsed.column_indices - len(source.index_columns)
        self.table = TableInput.from_parsed(parsed, has_missing_option=False)
        if parsed.row_times is None and isinstance(frame.columns, pd.DatetimeIndex):
            time_index = TimeIndex(
                to_seconds(frame.columns[self._indices]), is_seconds=True, labels_columns=True
            )
            self.table = self.table._replace(time_index=time_index)

    def fill_missing(self, values: FloatArray) -> Any:
        """Return a copy in which each column that had a missing value is replaced."""
        frame = self._frame.copy()
        for index in np.flatnonzero((np.isnan(self.table.values) & ~np.isnan(values)).any(axis=0)):
            position, column = self._indices[index], values[:, index]
            dtype = frame.dtypes.iloc[position]
            if dtype.kind not in "fc":  # Imputed values are not integers.
                is_nullable = dtype.kind in "iu"
                dtype = (
                    pd.ArrowDtype(pa.float64())
                    if isinstance(dtype, pd.ArrowDtype)
                    else "Float64"
                    if is_nullable
                    else float
                )
            frame.isetitem(
                position,
                pd.array(column, dtype)
                if not isinstance(dtype, np.dtype | type)
                else column.astype(dtype),
            )
        return self._restore_type(frame)

    def _restore_type(self, frame: Any) -> Any:
        return frame.iloc[:, 0].rename(*self._series_name) if self._series_name else frame

    def to_frame(self, entries: FloatArray) -> Any:
        """Label `entries` like the input, with zero or false in its non-numeric columns."""
        padded = np.zeros(self._frame.shape, entries.dtype)
        padded[:, self._indices] = entries
        return self._restore_type(
            pd.DataFrame(padded, self._frame.index, self._frame.columns, copy=False)
        )

    def to_column_series(self, values: FloatArray) -> Any:
        """Label one value for each numeric column."""
        return pd.Series(values, self._frame.columns[self._indices])

    def resolve_labels(self, rows: Any, cols: Any) -> tuple[IndexArray, IndexArray]:
        """Convert to indices into `table.values`. Integers are positions, and all else labels."""
        rows, cols = (
            _find_positions(rows, self._frame.index),
            _find_positions(cols, self._frame.columns),
        )
        column_indices = np.full(self._frame.shape[1], -1)
        column_indices[self._indices] = np.arange(len(self._indices))
        if (
            not np.isin(cols, np.arange(-len(column_indices), len(column_indices))).all()
            or (column_indices[cols] < 0).any()
        ):
            raise InputError(f"Not all of the positions {cols} hold columns of numbers.")
        return rows, column_indices[cols]


def _find_positions(keys: Any, labels: Any) -> Any:
    keys = np.arange(len(labels))[keys] if isinstance(keys, slice) else np.asarray(keys)
    if keys.dtype.kind in "iu" or not keys.size:
        return keys.astype(np.intp)
    positions = labels.get_indexer_for(keys.ravel())
    if len(positions) != keys.size or (positions < 0).any():
        raise InputError(f"Not all of the labels {keys} occur once in the frame.")
    return positions.reshape(keys.shape)
