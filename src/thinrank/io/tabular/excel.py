"""A table in an Excel workbook."""

import collections
import datetime
import functools
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import openpyxl
from openpyxl.utils.cell import get_column_letter
from openpyxl.utils.datetime import from_excel

from thinrank.core.arrays import BoolArray
from thinrank.core.errors import InputError, format_list
from thinrank.core.progress import report_progress
from thinrank.core.warning_filters import suppress_warnings
from thinrank.io.parsing import convert_parse_errors
from thinrank.io.tabular.cells import Column, to_arrow
from thinrank.io.tabular.excel_xml import iter_derived_ranges, write_patched_workbook
from thinrank.io.tabular.header_detection import (
    SAMPLE_ROW_COUNT,
    HeaderHints,
    detect_header,
)
from thinrank.io.tabular.numbers import is_number
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.table_source import Fills, TableSource, get_labels

_MAX_UNPACKED_BYTES, _MAX_ROWS, _MAX_CELLS = 2**30, 2**20, 2 * 10**7

_ROWS_PER_REPORT = 1000

type _Rows = list[tuple[Any, ...]]


def _read_rows(worksheet: Any, path: Path) -> _Rows:
    """Return the values in the used range, as rows of equal length."""
    worksheet.reset_dimensions()  # Many programs declare them wrongly.
    rows, width = list[tuple[Any, ...]](), 0
    for row in worksheet.iter_rows(values_only=True):
        if not len(rows) % _ROWS_PER_REPORT:
            report_progress("Rows", len(rows))
        if len(rows) == _MAX_ROWS:  # openpyxl would generate every row before an invalid number.
            raise ValueError(f"it has a row past Excel's last, {_MAX_ROWS:,}")
        length = next((len(row) - i for i, cell in enumerate(row[::-1]) if cell is not None), 0)
        rows.append(tuple(row[:length]))
        if length and len(rows) * (width := max(width, length)) > _MAX_CELLS:
            raise InputError(f"{path} has over {_MAX_CELLS:,} cells; save it as CSV or Parquet.")
    while rows and not rows[-1]:
        rows.pop()
    return [row + (None,) * (width - len(row)) for row in rows]


def _select_worksheet(workbook: Any, path: Path, title: str | None) -> tuple[str, _Rows]:
    """Read the worksheet with this `title`, or else the only one that holds a table."""
    titles = [worksheet.title for worksheet in workbook.worksheets]
    if title is not None:
        if not (matches := [each for each in titles if each.casefold() == title.casefold()]):
            raise InputError(f"sheet={title!r} is not in {path}, which has {format_list(titles)}.")
        return matches[0], _read_rows(workbook[matches[0]], path)
    rows = {title: _read_rows(workbook[title], path) for title in titles}
    tables = [
        title
        for title in titles
        if sum(any(map(is_number, map(str, row))) for row in rows[title][:SAMPLE_ROW_COUNT]) > 2
    ] or [max(titles, key=lambda title: len(rows[title]))]
    if len(tables) > 1:
        raise InputError(f"{path} has the tables {format_list(tables)}; pass sheet=NAME.")
    return tables[0], rows[tables[0]]


def _convert_column(values: list[Any], epoch: datetime.datetime) -> Column:
    """Convert to Arrow. Among dates, a serial number is a date that has lost its number format."""
    counts = collections.Counter(map(type, values))
    if counts[datetime.datetime] > counts[int] + counts[float] > 0:
        dates = [value for value in values if type(value) is datetime.datetime]
        low, high = ((date - epoch).days for date in (min(dates), max(dates)))
        margin = high - low + 366
        values = [
            from_excel(value, epoch)
            if type(value) in (int, float) and max(low - margin, 1) < value < high + margin
            else value
            for value in values
        ]
    return to_arrow(values)


class ExcelFile(TableSource):
    """A `TableSource` for one worksheet. A formula reads as the value that was saved with it."""

    has_annotations = True

    def __init__(self, path: Path, options: ParseOptions, hints: HeaderHints | None) -> None:
        with path.open("rb") as file, suppress_warnings():
            members = zipfile.ZipFile(file).infolist()
            if sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over 1 GB; save it as CSV or Parquet.")
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            self._title, rows = _select_worksheet(workbook, path, options.sheet)
        if not rows:
            raise InputError(f"The sheet {self._title!r} of {path} has no rows.")
        texts = [
            ["" if cell is None else str(cell) for cell in row] for row in rows[:SAMPLE_ROW_COUNT]
        ]
        if (options.header or 0) > len(texts):
            raise InputError(f"header={options.header} is too far down in {path}.")
        width, given = len(rows[0]), None if options.header is None else options.header - 1
        header, first = detect_header(texts, width, options.missing_tokens, hints, given)
        labels = get_labels(None if header is None else texts[header], (), width)
        super().__init__(str(path), labels, options)
        self._path, self._skipped_count, self._row_count = path, first, len(rows) - first
        self._skipped_lines[-1] = [
            " ".join(filter(None, row))
            for i, row in enumerate(texts[:first])
            if i != header and any(row)
        ]
        self._columns = [
            _convert_column([row[j] for row in rows[first:]], workbook.epoch) for j in range(width)
        ]

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Return columns that are already in memory."""
        return [self._columns[index] for index in indices]

    def locate_cell(self, row: int, column: int) -> tuple[str, Any]:
        """Return the A1 reference."""
        reference = f"{get_column_letter(column + 1)}{self._skipped_count + row + 1}"
        return f"cell {reference}", self._columns[column][row].as_py()

    @functools.cached_property
    def _derived_cells(self) -> dict[int, dict[str, BoolArray]]:
        masks: dict[int, dict[str, BoolArray]] = collections.defaultdict(dict)
        with convert_parse_errors(self._path, "an .xlsx file"):
            for kind, (left, top, right, bottom) in iter_derived_ranges(self._path, self._title):
                for column in range(left, min(right, len(self.labels)) + 1):
                    # The first cell of a merged range holds its value.
                    first = top + (kind == "merged" and column == left)
                    start, stop = (max(n - self._skipped_count, 0) for n in (first - 1, bottom))
                    if kind not in masks[column - 1]:
                        masks[column - 1][kind] = np.zeros(self._row_count, bool)
                    masks[column - 1][kind][start:stop] = True
        return masks

    def find_derived_cells(self, column: int) -> dict[str, BoolArray]:
        """Return the formulas and the hidden cells of merged ranges."""
        return {kind: mask for kind, mask in self._derived_cells[column].items() if mask.any()}

    def write_patched(self, file: BinaryIO, fills: Fills) -> None:
        """Keep styles, charts, formulas and the other worksheets."""
        columns = (fills.column_indices + 1).tolist()
        changes = (
            (self._skipped_count + row + 1, [(columns[index], digits) for index, digits in cells])
            for row, cells in fills.iter_rows()
        )
        write_patched_workbook(self._path, self._title, file, changes)
