"""A small table whose columns have roles, such as a list of distances or of counts."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from thinrank.core.arrays import FloatArray
from thinrank.core.errors import InputError, format_list
from thinrank.io.tabular.cells import CellError, format_value, reject_cells
from thinrank.io.tabular.column_roles import Role, resolve_roles
from thinrank.io.tabular.header_detection import HeaderHints
from thinrank.io.tabular.numbers import is_number
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.reader import open_table
from thinrank.io.tabular.row_types import match_total_labels

_BLANK_REASON = "the cell has no value"


class Records:
    """A table's cells as text, without its blank rows and its totals.

    Attributes
    ----------
    labels : list
        Each column's name, or its index if there is no header.
    column_indices : list of int
        The columns that are not blank.
    notes : list of str
        A sentence for each guess and omission in parsing.
    """

    def __init__(
        self,
        path: Path,
        options: ParseOptions,
        roles: Sequence[Role],
        *,
        may_be_square: bool = False,
    ) -> None:
        self.table = table = open_table(path, options, HeaderHints(roles, (), may_be_square))
        self.labels = table.labels
        self._cells = [
            [(format_value(cell) or "").strip() for cell in column.to_pylist()]
            for column in table.read_columns(range(len(table.labels)))
        ]
        self.column_indices = [index for index, column in enumerate(self._cells) if any(column)]
        texts = [pa.array(self._cells[index], pa.string()) for index in self.column_indices]
        is_blank = np.array([[not cell for cell in self._cells[i]] for i in self.column_indices])
        is_total = match_total_labels(texts[0]) & is_blank.any(axis=0) if texts else np.False_
        self._rows = np.flatnonzero(~is_blank.all(axis=0) & ~is_total).tolist()
        if not self._rows:
            raise InputError(f"{path} has no rows.")
        self._parser = table.create_number_parser(texts)
        self.notes = table.get_notes()
        if is_total.any():
            self.notes.append(
                f"Skipped as totals: {format_list(texts[0].filter(is_total).to_pylist())}."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def resolve_roles(
        self, required: Sequence[Role], optional: Sequence[Role] = ()
    ) -> dict[str, int]:
        """Return the column index of each role, by its name."""
        labels = [self.labels[index] for index in self.column_indices]
        try:
            positions = resolve_roles(labels, required, optional)
        except InputError as error:
            raise InputError(f"{self.table.name}: {error}") from None
        indices = {name: self.column_indices[position] for name, position in positions.items()}
        self.note_unused_columns(indices.values())
        return indices

    def note_unused_columns(self, used: Collection[int]) -> None:
        """Add a note on the named columns of numbers that are not among the `used` ones."""
        names = [
            self.labels[index]
            for index in self.column_indices
            if index not in used
            and self.labels[index]
            and is_number(self._cells[index][self._rows[0]])
        ]
        if names:
            self.notes.append(f"These columns were not used: {format_list(names)}.")

    def format_error(self, error: CellError, column: int) -> InputError:
        """Return the error for a cell, whose row counts among the records."""
        error.row = self._rows[error.row]
        return self.table.format_error(error, column)

    def get_texts(self, column: int, *, allow_missing: bool = False) -> list[str]:
        """Return a column as it was typed."""
        texts = [self._cells[column][row] for row in self._rows]
        if not allow_missing and "" in texts:
            raise self.format_error(CellError(texts.index(""), _BLANK_REASON), column)
        return texts

    def parse_numbers(self, column: int, *, allow_missing: bool = False) -> FloatArray:
        """Return a column's numbers, with NaN for missing ones if `allow_missing`."""
        self.table.reject_formulas(column)
        texts = pa.array(self.get_texts(column, allow_missing=True), pa.string())
        try:
            values = self._parser.infer_and_parse(texts)
            reject_cells(np.isnan(values) & (not allow_missing), _BLANK_REASON)
        except CellError as error:
            if error.option == "missing" and not allow_missing:
                error.option = None
            raise self.format_error(error, column) from None
        return values
