"""Opening a table in the format that its suffix names."""

from pathlib import Path

from thinrank.core.errors import InputError
from thinrank.io.parsing import check_file, convert_parse_errors
from thinrank.io.tabular.csv_file import TEXT_FORMAT, CsvFile
from thinrank.io.tabular.header_detection import HeaderHints
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.parquet import ParquetTable, is_parquet, open_dataset
from thinrank.io.tabular.table_source import TableSource
from thinrank.io.text import get_format_suffix

_EXCEL_SUFFIXES = ".xlsx", ".xlsm"
_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".json", ".zip", ".h5", ".feather"),
    *(".safetensors", ".npy", ".npz", ".mat"),
)


def open_table(path: Path, options: ParseOptions, hints: HeaderHints | None = None) -> TableSource:
    """Open delimited text, an Excel workbook or Parquet, and find its header."""
    suffix = get_format_suffix(path)
    if not (path.is_dir() and is_parquet(path)):
        check_file(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(f"A table cannot be read from {path}; save it as .xlsx, .csv or .parquet.")
    if suffix in _EXCEL_SUFFIXES:
        from thinrank.io.tabular.excel import ExcelFile

        with convert_parse_errors(path, f"a {suffix} file"):
            return ExcelFile(path, options, hints)
    if options.sheet is not None:
        raise InputError(f"sheet={options.sheet!r} does not apply to {path}, which is no workbook.")
    if is_parquet(path):
        if options.header is not None:
            raise InputError(f"header={options.header} does not apply to the Parquet in {path}.")
        return ParquetTable(open_dataset(path), str(path), options)
    with convert_parse_errors(path, TEXT_FORMAT):
        return CsvFile.from_path(path, options, hints)
