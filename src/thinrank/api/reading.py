"""`read_table`."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from thinrank.core.errors import InputError
from thinrank.io.tabular.numeric_table import NumericTable
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.reader import open_table
from thinrank.io.tabular.to_frame import create_frame


def read_table(
    path: str | os.PathLike[str],
    *,
    missing: Any = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    header: int | None = None,
    sheet: str | None = None,
    text: Any = None,
) -> pd.DataFrame:
    """Read delimited text, an Excel workbook or Parquet as the commands do.

    The encoding, separator, decimal mark, header and date format are detected. Titles, units,
    comments, blank rows, footnotes and totals are skipped.

    Parameters
    ----------
    path : str or path
    missing : str, float or list of them, optional
        Further markers of a missing value, such as -9999 or "ERR".
    decimal : {".", ","}, optional
        The decimal mark of a column whose numbers show none, as with 1,234.
    dayfirst : bool, optional
        Whether 01/02/2024 is in February.
    header : int, optional
        The line or row number of the header, from 1, or 0 for none.
    sheet : str, optional
        The worksheet, in a workbook that has several tables.
    text : str, int or list of them, optional
        Columns to keep as typed, by name or by index from 0. They get the dtype "category".

    Returns
    -------
    DataFrame
        Measurements are float64, with NaN for missing values and formulas. Dates are datetime64.
        Ids and other text are strings, or integers if all are plain whole numbers.
        `attrs["parse_notes"]` has a sentence for each guess and omission.

    Raises
    ------
    InputError
        If a cell is unreadable or ambiguous. The message names it, and the option that decides.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be a string or a path, not {type(path)}.")
    options = ParseOptions.from_arguments(
        missing=missing, decimal=decimal, dayfirst=dayfirst, header=header, sheet=sheet, text=text
    )
    return create_frame(NumericTable.from_source(open_table(Path(path), options)))
