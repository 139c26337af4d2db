"""Tables of results, as delimited text, Excel or Parquet."""

import collections
import contextlib
import csv
import datetime
import decimal
import errno
import io
import math
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from thinrank.core.arrays import FloatArray
from thinrank.core.errors import InputError
from thinrank.core.progress import report_progress
from thinrank.io.atomic import check_writable, open_atomic
from thinrank.io.tabular.cells import Column, decode_dictionary, is_text, match_cells
from thinrank.io.tabular.numbers import match_numbers
from thinrank.io.tabular.numeric_table import NumericTable
from thinrank.io.tabular.parquet import PARQUET_SUFFIXES
from thinrank.io.text import get_format_suffix

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t"}
_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARACTERS = 2**20, 2**14, 2**15 - 1


def escape_formulas(texts: Column) -> Column:
    """Put an apostrophe before each string that a spreadsheet would evaluate as a formula.

    Those start with =, @, + or -, but a signed number and a row of dashes are not evaluated.
    """
    is_formula = match_cells(texts, r"^\s*(=|[@+-].*[^\s+-])|^\s*[@+-][^\n]*\n")
    if not is_formula.any():
        return texts
    digits = pc.replace_substring_regex(pc.utf8_trim_whitespace(texts), "%$", "")
    # A spreadsheet evaluates -inf as a name, and +1 234 as an intersection of ranges.
    is_formula &= ~(match_numbers(digits) & match_cells(digits, r"^[^\si']*\d\.?$"))
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def check_table_target(path: Path) -> None:
    """Refuse a path that `write_table` cannot write, before any work is spent."""
    if path.suffix.lower() not in (*_SEPARATORS, ".xlsx", ".parquet"):
        raise InputError(f"The name {path} must end in .csv, .tsv, .xlsx or .parquet.")
    check_writable(path)


def _to_printable(column: Column) -> Column:
    column = decode_dictionary(column)
    if pa.types.is_timestamp(column.type) and column.type.unit != "s":
        whole = column.cast(pa.timestamp("s", column.type.tz), safe=False)
        column = whole if whole.cast(column.type).equals(column) else column
    if column.type in (pa.float16(), pa.float32()):  # 0.1, and not 0.10000000149011612.
        column = column.cast(pa.string()).cast(pa.float64())
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        column = pa.array(
            [cell if cell is None else str(cell) for cell in column.to_pylist()], "str"
        )
    return column


def _write_text(
    file: BinaryIO, names: Sequence[str], columns: Sequence[Column], separator: str
) -> None:
    columns = [
        escape_formulas(column) if is_text(column) else column
        for column in map(_to_printable, columns)
    ]
    needs_quotes = any(
        pc.any(pc.match_substring_regex(column, f'["\r\n{separator}]')).as_py()
        for column in filter(is_text, columns)
    )
    if names:
        writer = csv.writer(line := io.StringIO(), delimiter=separator, lineterminator="\r\n")
        writer.writerow(escape_formulas(pa.array(names)).to_pylist())
        file.write(f"{line.getvalue()[:-2]}\n".encode())
    options = pyarrow.csv.WriteOptions(
        include_header=False,
        delimiter=separator,
        quoting_style="needed" if needs_quotes else "none",
    )
    pyarrow.csv.write_csv(pa.table(columns, [""] * len(columns)), file, options)


def _create_excel_cell(sheet: Any, value: Any) -> Any:
    from openpyxl.cell import WriteOnlyCell

    if isinstance(value, datetime.datetime) and value.tzinfo:  # Excel has no time zones.
        value = value.isoformat()
    is_number = type(value) in (int, float, decimal.Decimal)
    if is_number and not math.isfinite(value):
        return None
    if not (is_number or isinstance(value, str)):
        return value
    # openpyxl would cut a double to 16 digits, and take "=A1" for a formula.
    cell = WriteOnlyCell(sheet, str(value))
    is_exact = is_number and (type(value) is float or decimal.Decimal(repr(float(value))) == value)
    cell.data_type = "n" if is_exact else "s"  # Excel holds only doubles.
    return cell


def _create_workbook(rows: Sequence[Sequence[Any]]) -> io.BytesIO:
    """In memory, though openpyxl takes the sheet through a temporary file."""
    import openpyxl
    from lxml.etree import SerialisationError

    book, packed = openpyxl.Workbook(write_only=True), io.BytesIO()
    sheet = book.create_sheet("Sheet1")
    disk_full_error = OSError(errno.ENOSPC, f"no space left in {tempfile.gettempdir()}")
    try:
        for index, row in enumerate(rows):
            report_progress("Rows", index, len(rows))
            sheet.append(
                [_create_excel_cell(sheet, None if value == "" else value) for value in row]
            )
        sheet.close()
    except SerialisationError as error:
        with contextlib.suppress(SerialisationError):  # Or it fails again when it is collected.
            sheet._writer.close()
        raise disk_full_error from error
    book.save(packed)
    # lxml reports no error if the disk fills during its last write.
    if not zipfile.ZipFile(packed).read(sheet.path[1:]).endswith(b"</worksheet>"):
        raise disk_full_error
    return packed


def _write_excel(file: BinaryIO, names: Sequence[str], columns: Sequence[Column]) -> None:
    columns = [*map(_to_printable, columns)]
    if len(columns[0]) >= _EXCEL_ROWS or len(columns) > _EXCEL_COLUMNS:
        raise InputError(
            "The table has more rows or columns than Excel holds; use .csv or .parquet."
        )
    for texts in filter(is_text, [pa.array(names, pa.string()), *columns]):
        is_long = np.asarray(pc.utf8_length(texts).fill_null(0)) > _EXCEL_CHARACTERS
        has_control = match_cells(texts, r"[\x00-\x08\x0b\x0c\x0e-\x1f\x{fffe}\x{ffff}]")
        if len(invalid := texts.filter(is_long | has_control)):
            raise InputError(
                f"Excel cannot hold the text {invalid[0].as_py()[:50]!r}, which is too long or has "
                "a control character; use .csv or .parquet."
            )
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    file.write(_create_workbook([*[names] * bool(names), *rows]).getbuffer())


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Parquet's readers need each name once."""
    seen: collections.Counter[str] = collections.Counter()
    return [seen.update([name]) or name + f".{seen[name] - 1}" * (seen[name] > 1) for name in names]


def write_columns(
    path: Path, names: Sequence[str], columns: Sequence[Column], *, has_header: bool = True
) -> None:
    """Write Arrow arrays atomically, in the format that the suffix names."""
    check_table_target(path)
    with open_atomic(path) as file:
        if separator := _SEPARATORS.get(path.suffix.lower()):
            _write_text(file, names if has_header else (), columns, separator)
        elif path.suffix.lower() == ".xlsx":
            _write_excel(file, names if has_header else (), columns)
        else:
            pyarrow.parquet.write_table(pa.table([*columns], _deduplicate_names(names)), file)


def write_table(target: Path | BinaryIO, frame: Any) -> None:
    """`write_columns` for a DataFrame. An open file gets CSV in UTF-8."""
    table = pa.Table.from_pandas(frame, preserve_index=False)
    if isinstance(target, Path):
        write_columns(target, table.column_names, table.columns)
    else:
        _write_text(target, table.column_names, table.columns, ",")


def _keeps_format(source: Path, target: Path) -> bool:
    suffixes = {".parquet" if source.is_dir() else get_format_suffix(source), target.suffix.lower()}
    return len(suffixes) == 1 or suffixes <= {*PARQUET_SUFFIXES}


def check_filled_target(source: Path, target: Path) -> None:
    """Refuse a path that `write_filled_table` cannot write, before any work is spent."""
    (check_writable if _keeps_format(source, target) else check_table_target)(target)


def write_filled_table(path: Path, table: NumericTable, filled: FloatArray) -> None:
    """Write `table` atomically, with `filled` in its missing cells.

    In the source's format only those cells change. Another format gets the header, the data rows
    and the totals.
    """
    source, fills = table.source, table.create_fills(filled)
    if _keeps_format(Path(source.name), path):
        with open_atomic(path) as file:
            source.write_patched(file, fills)
        return
    columns = [*table.columns]
    for fill_index, index in enumerate(fills.column_indices.tolist()):
        columns[index] = fills.merge_column(fill_index, columns[index])
    rows = np.union1d(table.row_indices, table.total_row_indices)
    indices = [
        i for i, column in enumerate(columns) if source.labels[i] != "" or any(column.to_pylist())
    ]
    names = [*map(source.get_column_name, indices)]
    write_columns(
        path, names, [columns[i].take(rows) for i in indices], has_header=source.has_header
    )
