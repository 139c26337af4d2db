"""The one header detector: where a table starts, below any titles, its header and its units."""

import collections
import enum
import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from thinrank.io.tabular.cells import is_missing_token
from thinrank.io.tabular.column_roles import IDENTIFIER, ITEM, USER, Role, normalize_name
from thinrank.io.tabular.datetimes import DATE_PATTERN, TIME_OF_DAY_PATTERN
from thinrank.io.tabular.numbers import QUANTITY, is_number

SAMPLE_ROW_COUNT = 500
_MAX_TITLE_ROWS = 100
_MAX_METADATA_ROWS = 3  # Rows above the header that resemble data.
_MIN_COMPARED_ROWS = 5
_MAX_CLASSIFIED_CELLS = 10_000
_FAULT_CODE = re.compile(r"(?i)err|fail|fault|off|bad|invalid")

type Row = Sequence[str]


class HeaderPosition(NamedTuple):
    """Indices into the sampled rows."""

    header: int | None
    first_data_row: int


class HeaderHints(NamedTuple):
    """What the caller knows about a list of records, whose columns have roles."""

    roles: Sequence[Role]
    chosen_names: Collection[str] = ()
    may_be_square: bool = False
    """Whether the table may instead be a matrix of distances, with the same labels on both axes."""


class _CellType(enum.IntEnum):
    BLANK = 0
    NUMBER = 1
    TIME = 2
    WORD = 3


def _classify_cell(cell: str, missing_tokens: Collection[str]) -> _CellType:
    cell = cell.strip()
    if is_number(cell):
        return _CellType.NUMBER
    if is_missing_token(cell) or cell.lower() in missing_tokens:
        return _CellType.BLANK
    if re.match(DATE_PATTERN, cell) or re.match(TIME_OF_DAY_PATTERN, cell):
        return _CellType.TIME
    return _CellType.NUMBER if QUANTITY.fullmatch(cell) else _CellType.WORD


def _is_arithmetic_sequence(cells: Row) -> bool:
    """Return whether `cells` increase in equal steps, as indices, years and wavelengths do."""
    if len(cells) < 2 or not all(re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", cell) for cell in cells):
        return False
    steps = {round(float(b) - float(a), 9) for a, b in itertools.pairwise(cells)}
    return len(steps) == 1 and min(steps) > 0 and (len(cells) > 2 or cells == ["0", "1"])


def _is_id_name(cell: str) -> bool:
    is_role = any(role.matches_label(cell) for role in (USER, ITEM, IDENTIFIER))
    return (is_role and len(cell) > 1) or normalize_name(cell) in ("name", "title", "label")


def _are_unlike_columns(labels: Row, rows: Sequence[Row]) -> bool:
    """Return whether distinct integer `labels` lie far outside the values of the `rows` below."""
    cells = [cell.replace(",", ".") for row in rows for cell in row if is_number(cell)]
    values = {
        float(cell) for cell in cells if re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?([eE].*)?", cell)
    }
    if len(rows) < _MIN_COMPARED_ROWS or not values:
        return False
    low, high = min(values), max(values)
    outside_count = sum(not 2 * low - high <= int(label) <= 2 * high - low for label in labels)
    is_more_varied = len(labels) >= _MIN_COMPARED_ROWS + 3 and len({*map(int, values)}) < len(
        labels
    )
    return 3 * outside_count > 2 * len(labels) or is_more_varied


class _RowSample:
    """The first rows of a file, and the predominant cell type of each column."""

    def __init__(self, rows: Sequence[Row], width: int, missing_tokens: Collection[str]) -> None:
        self.rows, self.width = rows, width
        column_count = max(_MAX_CLASSIFIED_CELLS // max(len(rows), 1), 40)
        self._types = [
            [_classify_cell(cell, missing_tokens) for cell in row[:column_count]] for row in rows
        ]
        full = [types for types, row in zip(self._types, rows, strict=True) if len(row) == width]
        body = [types for types in full[len(full) // 4 or len(full) > 1 :] if any(types)]
        columns = [*zip(*body, strict=True)]
        counters = [collections.Counter(filter(None, column)) for column in columns]
        modes = [max(counter, key=counter.__getitem__, default=None) for counter in counters]
        self.numeric = [j for j, mode in enumerate(modes) if mode is _CellType.NUMBER]
        self.dated = [
            j for j, counter in enumerate(counters) if counter[_CellType.TIME] > 0.8 * len(body)
        ][:1]
        self.typed = self.numeric + self.dated
        self._used_count = sum(map(bool, modes))
        number_counts = sorted(types.count(_CellType.NUMBER) for types in body)
        self._median_number_count = number_counts[len(body) // 2] if body else 0

    def _select_cells(self, index: int, columns: list[int], cell_type: _CellType) -> list[str]:
        types = self._types[index]
        return [self.rows[index][j] for j in columns if j < len(types) and types[j] is cell_type]

    def count_numbers(self, index: int) -> int:
        """Count the numbers that row `index` has in the numeric columns."""
        return len(self._select_cells(index, self.numeric, _CellType.NUMBER))

    def _get_words(self, index: int) -> list[str]:
        return self._select_cells(index, self.numeric, _CellType.WORD)

    def _has_date(self, index: int) -> bool:
        return bool(self._select_cells(index, self.dated, _CellType.TIME))

    def _is_data(self, index: int) -> bool:
        number_count = self.count_numbers(index)
        return (
            len(self.rows[index]) == self.width
            and self._has_date(index) == bool(self.dated)
            and 2 * number_count >= max(self._median_number_count, 1)
            and number_count >= len(self._get_words(index))
        )

    def can_be_first_row(self, index: int) -> bool:
        """Return whether a row of a table with no header is data, rather than a title."""
        if len(self.rows[index]) != self.width:
            return False
        if self.dated:
            return self._has_date(index)
        return bool(self.count_numbers(index)) or not self._get_words(index)

    def count_names(self, index: int) -> int:
        """Count the names in a row, or return 0 if it cannot be the header."""
        row = self.rows[index]
        name_count = sum(map(bool, map(str.strip, row)))
        has_labels = (
            self._select_cells(index, self.typed, _CellType.WORD)
            or self._select_cells(index, self.numeric, _CellType.TIME)
            or (self.dated and self.count_numbers(index))
        )
        fits = len(row) >= self._used_count - 1 and not any(map(str.strip, row[self.width :]))
        is_header = fits and has_labels and not self._has_date(index)
        return name_count if is_header and 2 * name_count >= self._used_count else 0

    def is_unit_row(self, index: int) -> bool:
        """Return whether a row below the header holds units, rather than data with a stray word."""
        words = self._get_words(index)
        has_brackets = any(word.strip()[0] in "([" for word in words)
        return (
            (len(words) > 1 - len(self.dated) or has_brackets)
            and not any(map(_FAULT_CODE.search, words))
            and not self._has_date(index)
            and len(words) > self.count_numbers(index)
        )

    def find_first_data_row(self) -> int | None:
        """Find the first row of data, skipping metadata that a later header follows."""
        data_rows = filter(self._is_data, range(len(self.rows)))
        candidates = [*itertools.islice(data_rows, _MAX_METADATA_ROWS + 1)]
        for previous, candidate in reversed([*itertools.pairwise(candidates)]):
            for index in range(previous + 1, candidate):
                words = {*self._select_cells(index, self.typed, _CellType.WORD)}
                is_repeat = self.rows[index] in self.rows[:index]
                if len(words) == len(self.typed) > 1 and self.count_names(index) and not is_repeat:
                    return candidate
        return candidates[0] if candidates else None

    def has_numeric_names(self, index: int) -> bool:
        """Return whether the numbers in a row are column labels, such as years or ids."""
        rows = [
            [row[j].strip() for j in self.numeric]
            for row in self.rows[index : index + 30]
            if len(row) == self.width
        ]
        has_corner = not is_number(self.rows[index][0])
        if has_corner and self.numeric[:1] == [0] and len(self.numeric) > 1:  # Above an index.
            rows = [row[1:] for row in rows]
        labels, *others = rows
        is_integral = [all(cell.isdecimal() for cell in row) for row in rows]
        is_distinct = is_integral[0] and len({*labels}) == len(labels) > 2
        # A word above other words, such as China above Chile, may as well label a row of data.
        corner = self.rows[index][0]
        is_corner = self.numeric[:1] == [0] or not corner or _is_id_name(corner)
        is_unlike = is_distinct and is_corner and _are_unlike_columns(labels, others)
        if is_unlike and has_corner:
            return True
        if not (labels and any(is_integral[1:])):
            is_sorted = is_distinct and len(labels) > 3 and sorted(labels, key=int) == labels
            return is_sorted or is_unlike or _is_arithmetic_sequence(labels)
        is_short = labels[0] != "0" and len(labels) < 6 and len(labels[0]) < 4
        is_unique = not any(map(_is_arithmetic_sequence, others))
        return _is_arithmetic_sequence(labels) and not is_short and is_unique


def has_zero_diagonal(rows: Sequence[Row]) -> bool:
    """Return whether each cell on the diagonal is zero or missing, as distances are."""
    diagonal = (row[index].strip() for index, row in enumerate(rows))
    return all(
        is_missing_token(cell) or re.fullmatch(r"-?[0.,]+(e\S*)?", cell) for cell in diagonal
    )


def _labels_square_matrix(top: Row, rows: Sequence[Row]) -> bool:
    """Return whether `top` repeats the first or last column, or counts from 0 as pandas does."""

    def is_sample_of(labels: Row) -> bool:
        return min(len(labels), _MIN_COMPARED_ROWS) <= len(rows) <= len(labels)

    return (
        any(
            len(labels) > 2
            and is_sample_of(labels)
            # A symmetric matrix repeats its first row too, but its corner is on the diagonal.
            and not (is_number(top[corner]) or top[corner] == rows[0][1 + corner])
            and len({row[corner] for row in rows}.intersection(labels)) == len(rows)
            for corner, labels in ((0, top[1:]), (-1, top[:-1]))
        )
        or (top == [*map(str, range(len(top)))] and is_sample_of(top) and has_zero_diagonal(rows))
    )


def _find_header_of_square_matrix(sample: _RowSample) -> int | None:
    """Find a header of numbers, which its cell types do not distinguish from the data."""
    full = {i: row for i, row in enumerate(sample.rows) if len(row) == sample.width and any(row)}
    columns = [column for column in zip(*full.values(), strict=True) if any(column)]
    rows = [[*map(str.strip, row)] for row in zip(*columns, strict=True)]
    return min(full) if rows and _labels_square_matrix(rows[0], rows[1:]) else None


def _find_header_by_roles(sample: _RowSample, hints: HeaderHints) -> int | None:
    """Find a row that names two roles, or a column that the user chose."""
    chosen_names = {normalize_name(name) for name in hints.chosen_names if not name.isdecimal()}
    for index, row in enumerate(sample.rows[:_MAX_TITLE_ROWS]):
        has_numbers = any(map(is_number, row))
        if len(row) >= sample.width and not (index and has_numbers):
            # Beside a number, single letters such as A and B are data.
            cells = [cell for cell in row[: sample.width] if len(cell.strip()) > has_numbers]
            role_count = sum(bool(role.find_columns(cells)) for role in hints.roles)
            if role_count > 1 or chosen_names.intersection(map(normalize_name, cells)):
                return index
    return None


def _find_header_by_types(sample: _RowSample, hints: HeaderHints | None) -> int | None:
    """Find a row with names where the rows below it have numbers or dates."""
    first_data_row = sample.find_first_data_row()
    above = range(min(1 if first_data_row is None else first_data_row, _MAX_TITLE_ROWS))
    candidates = [index for index in above if sample.count_names(index)]
    if hints:
        candidates = [index for index in candidates if not sample.count_numbers(index)]
    last_metadata = max(filter(sample.count_numbers, above), default=-1)
    if candidates := [index for index in candidates if index > last_metadata] or candidates:
        return max(candidates, key=sample.count_names)
    if first_data_row is None:  # Text alone: by convention the first full row is the header.
        full_rows = (
            i for i, row in enumerate(sample.rows) if len(row) == sample.width and all(row)
        )
        return None if hints or sample.typed else next(full_rows, None)
    corner, *labels = sample.rows[first_data_row]
    if hints is None:
        is_named = _is_id_name(corner) and 0 in sample.numeric
        is_header = is_named or sample.has_numeric_names(first_data_row)
    elif not corner:  # Records have numeric labels only above a saved index, or as a matrix.
        is_header = sample.has_numeric_names(first_data_row) or _is_arithmetic_sequence(labels)
    else:
        is_role = len(corner) > 1 and any(role.matches_label(corner) for role in hints.roles[:2])
        is_header = (
            len(labels) > 3 and sample.has_numeric_names(first_data_row) and not is_number(corner)
        )
        is_header |= is_role and len(labels) > 2
    return first_data_row if is_header else None


def detect_header(
    rows: Sequence[Row],
    width: int,
    missing_tokens: Collection[str] = (),
    hints: HeaderHints | None = None,
    header: int | None = None,
) -> HeaderPosition:
    """Find the header and the first row of data among the first `rows` of a table.

    Parameters
    ----------
    rows : sequence of sequence of str
    width : int
        The number of fields in a row of data.
    missing_tokens : collection of str
        The user's markers of a missing value, in lower case.
    hints : HeaderHints, optional
    header : int, optional
        The header's index if the user gave it, or -1 if they said that there is none.
    """
    sample = _RowSample(rows, width, missing_tokens)
    if header is None and hints:
        header = _find_header_by_roles(sample, hints)
    if header is None:
        header = _find_header_by_types(sample, hints)
    if header is None and hints and hints.may_be_square:
        header = _find_header_of_square_matrix(sample)

    def is_record(index: int) -> bool:
        """A malformed record must be reported, and not skipped as a title or as units."""
        row = rows[index]
        return bool(hints) and any(map(is_number, row)) and sum(map(bool, row)) > 1

    if header is None or header < 0:
        first_rows = (i for i in range(len(rows)) if sample.can_be_first_row(i) or is_record(i))
        return HeaderPosition(None, next(first_rows, 0))
    first = header + 1
    while first < len(rows) and sample.is_unit_row(first) and not is_record(first):
        first += 1
    return HeaderPosition(header, first)
