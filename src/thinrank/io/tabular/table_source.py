"""The interface that delimited text, Excel, Parquet and DataFrames share."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.errors import InputError, format_list
from thinrank.core.progress import report_progress
from thinrank.io.tabular.cells import (
    CellError,
    Column,
    combine_chunks,
    format_value,
    is_text,
    nullify_missing,
    reject_cells,
    sample_cells,
)
from thinrank.io.tabular.header_detection import SAMPLE_ROW_COUNT
from thinrank.io.tabular.numbers import NumberFormat, NumberParser, infer_decimal_mark, is_number
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.row_types import match_total_labels

MAX_COLUMNS = 2**16
_CHUNK_ROWS = 2**21
_CHUNK_CELLS = 2**20
_DECIMAL_SAMPLE_CELLS = 2**15
_MISSING_HINT = "pass missing={value!r} if it marks a missing value"
_DAYFIRST_HINT = "pass dayfirst=True or dayfirst=False"
_HINTS = {
    "missing": _MISSING_HINT,
    "missing or text": _MISSING_HINT + ", or text={column!r} to skip the column",
    "decimal": "pass decimal=',' or decimal='.'",
    "formula": "paste the formulas' values over them in a copy of the workbook",
    "unit": "convert the column to one unit",
    "unit or text": "convert the column to one unit, or pass text={column!r} to skip it",
    "dayfirst": _DAYFIRST_HINT,
    "dayfirst or time": _DAYFIRST_HINT + ", or time=False to ignore times",
    "date": "correct it, or pass text={column!r} to skip the column",
    "time": "correct it, or pass time=False to ignore times",
}

type ChunkReader = Callable[[], list[Column]]


class Fills(NamedTuple):
    """New values for some columns of a table. The arrays have one row for each of the table's."""

    column_indices: IndexArray
    formats: Sequence[NumberFormat]
    values: FloatArray
    fill_mask: BoolArray

    def iter_rows(self) -> Iterator[tuple[int, list[tuple[int, str]]]]:
        """Yield each changed row, with the index into `column_indices` and digits of its fills."""
        step = max(_CHUNK_CELLS // self.values.shape[1], 1)
        for start in range(0, len(self.values), step):
            report_progress("Rows", start, len(self.values))
            mask = self.fill_mask[start : start + step]
            digits = pa.array(self.values[start : start + step][mask]).cast(pa.string())
            cells = [*zip(np.nonzero(mask)[1].tolist(), digits.to_pylist(), strict=True)]
            offsets = np.cumulative_sum(mask.sum(axis=1), include_initial=True).tolist()
            for row in np.flatnonzero(mask.any(axis=1)).tolist():
                yield start + row, cells[offsets[row] : offsets[row + 1]]

    def merge_column(self, fill_index: int, column: Column) -> Column:
        """Return `column` with its fills. Floats and decimals keep their type and their digits."""
        values = pa.array(self.values[:, fill_index], from_pandas=True)
        mask = self.fill_mask[:, fill_index]
        is_exact = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
        if not mask.any() and (is_exact or pa.types.is_integer(column.type)):
            return column
        if is_exact:
            # A fill may need more digits than a decimal's precision.
            with contextlib.suppress(pa.ArrowInvalid):
                fills = values.filter(mask).cast(column.type)
                return pc.replace_with_mask(combine_chunks(column), pa.array(mask), fills)
        return values


def check_column_count(name: object, column_count: int) -> None:
    """Refuse a table with more than `MAX_COLUMNS` columns."""
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {column_count:,} columns, past the limit of {MAX_COLUMNS:,}; transpose "
            "it, or save it as an array in a .npy file."
        )


class TableSource(abc.ABC):
    """The rows below a table's header, as the source stores them.

    Attributes
    ----------
    name : str
        The path, or a description for messages.
    labels : list
        Each column's name, or its index if there is no header.
    index_columns : list of int
        The columns that label the rows, as the index of a DataFrame does.
    """

    is_untyped = False
    """Whether numbers are stored as text."""
    has_annotations = False
    """Whether the rows may include totals, footnotes and blank rows, as a spreadsheet's do."""
    has_semicolons = False
    hints = _HINTS
    """The fix for each `CellError.option`, as a format string of `value` and `column`."""

    def __init__(self, name: str, labels: Sequence[Any], options: ParseOptions) -> None:
        self.name, self.labels, self.options = name, [*labels], options
        self.index_columns: list[int] = []
        self._skipped_lines: dict[int, list[str]] = {}  # By chunk index, and -1 above the header.

    @abc.abstractmethod
    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Read whole columns."""

    @abc.abstractmethod
    def locate_cell(self, row: int, column: int) -> tuple[str, Any]:
        """Return where a user would look for a cell, such as "line 7", and its value."""

    def write_patched(self, file: BinaryIO, fills: Fills) -> None:
        """Write the source in its own format, changed only in the filled cells."""
        raise NotImplementedError

    def iter_chunks(self, indices: Sequence[int]) -> Iterator[ChunkReader]:
        """Yield functions that each read some rows of the columns, and may run in parallel."""
        columns = self.read_columns(indices)

        for start in range(0, len(columns[0]), _CHUNK_ROWS):
            yield functools.partial(
                list, [column[start : start + _CHUNK_ROWS] for column in columns]
            )

    def read_head(self, indices: Sequence[int]) -> list[Column]:
        """Read the first few hundred rows of the columns."""
        return [column[:SAMPLE_ROW_COUNT] for column in self.read_columns(indices)]

    def find_derived_cells(self, column: int) -> dict[str, BoolArray]:
        """Return masks of the cells that hold no measurement, by "formula" or "merged"."""
        return {}

    def reject_formulas(self, column: int) -> None:
        """Refuse formulas in a column of observations, except in a total."""
        if (is_formula := self.find_derived_cells(column).get("formula")) is None:
            return
        is_checked = ~match_total_labels(self.read_columns([0])[0])
        with self.convert_cell_errors(column):
            reject_cells(
                is_formula & is_checked, "the cell is a formula, and no observation", "formula"
            )

    def _has_matching_row_labels(self) -> bool:
        """Return whether the first column repeats the header, as in a labelled square matrix."""
        corner, *names = self.labels
        if is_number(corner):  # A symmetric matrix without labels repeats its first row too.
            return False
        cells = {(format_value(cell) or "").strip() for cell in self.read_head([0])[0].to_pylist()}
        return len(cells.intersection(names)) >= max(min(len(names), SAMPLE_ROW_COUNT // 2), 2)

    def get_notes(self) -> list[str]:
        """Return a sentence for each guess and omission in reading so far."""
        notes, names = [], self.labels[1:]
        is_numeric = self.has_annotations and self.has_header and all(map(is_number, names))
        if names and is_numeric and not self._has_matching_row_labels():
            notes.append(
                f"The numbers {format_list(names, 3)} were read as the header; if they are data, "
                "pass header=0."
            )
        if texts := [
            text[:60] for _, lines in sorted(self._skipped_lines.items()) for text in lines
        ]:
            notes.append(f"Skipped as titles, units or notes: {format_list(texts, 3)}.")
        return notes

    @property
    def has_header(self) -> bool:
        """Whether the columns have names."""
        return any(isinstance(label, str) for label in self.labels)

    def get_column_name(self, index: int) -> str:
        """Return a column's name for messages and output."""
        label = self.labels[index]
        return f"column {label + 1}" if isinstance(label, int) else str(label)

    def create_number_parser(self, columns: Sequence[Column]) -> NumberParser:
        """Return a parser whose default decimal mark is the one that `columns` show."""
        texts = [*filter(is_text, columns)]
        texts = texts[:: len(texts) // 100 + 1]
        samples = [
            sample_cells(column, _DECIMAL_SAMPLE_CELLS // max(len(texts), 16)).cast(pa.string())
            for column in texts
        ]
        cells = nullify_missing(pa.chunked_array(samples, pa.string()))
        decimal = self.options.decimal or infer_decimal_mark(cells)
        return NumberParser(self.options, decimal, self.has_semicolons)

    def parse_numbers(self, column: Column) -> FloatArray:
        """Parse a column that must hold numbers, in the format that it shows."""
        return self.create_number_parser([column]).infer_and_parse(column)

    def format_error(self, error: CellError, column: int) -> InputError:
        """Return the error that names the cell, its value and the fix."""
        location, value = self.locate_cell(error.row, column)
        text, label = "" if value is None else str(value).strip()[:80], self.labels[column]
        reference = label if isinstance(label, str) and label else str(column + 1)
        hint = (
            f"; {self.hints[error.option]}".format(value=text, column=reference)
            if error.option
            else ""
        )
        return InputError(
            f"{self.name}, {location}, column {reference!r}: {error.reason}: {text!r}{hint}."
        )

    @contextlib.contextmanager
    def convert_cell_errors(self, column: int) -> Iterator[None]:
        """Raise `format_error` for a `CellError` inside the block."""
        try:
            yield
        except CellError as error:
            raise self.format_error(error, column) from None


def get_labels(
    header: Sequence[str] | None, rows: Sequence[Sequence[str]], width: int
) -> list[str] | list[int]:
    """Return each column's name, or its index if there is no header.

    R omits the first name, and spreadsheets omit trailing blank ones.
    """
    if header is None:
        return [*range(width)]
    names = [name.strip() for name in header[:width]]
    lacks_first = len(names) == width - 1 and any(any(row[width - 1 :]) for row in rows)
    return ["", *names] if lacks_first else names + [""] * (width - len(names))
