"""Ratings as a matrix of users by items: an array, a sparse matrix, or a table in wide layout."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from thinrank.core.arrays import BoolArray, FloatArray, is_sparse, to_numpy
from thinrank.core.errors import InputError, format_list
from thinrank.core.sparse import extract_stored_entries
from thinrank.io.tabular.cells import (
    CellError,
    Column,
    decode_dictionary,
    find_missing,
    is_text,
    to_arrow,
)
from thinrank.io.tabular.column_roles import IDENTIFIER, ITEM, RATING, ROW_NUMBER, USER
from thinrank.io.tabular.interactions import Interactions, parse_interactions
from thinrank.io.tabular.numbers import NumberParser
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.row_types import (
    find_totals,
    match_total_labels,
    match_total_mentions,
)
from thinrank.io.tabular.table_source import TableSource

_MIN_EVIDENT_COLUMNS = 4
_MIN_COUNTER_LENGTH = 8
_ENTRY_COLUMNS = {"user": 0, "item": 1, "rating": 2}


class _MatrixEntries(TableSource):
    """The entries of a matrix, as rows of user, item and rating."""

    def __init__(
        self, users: Column, items: Column, ratings: FloatArray, options: ParseOptions
    ) -> None:
        super().__init__("The matrix", [*range(3)], options)
        self._columns = users, items, pa.array(ratings)

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        return [self._columns[index] for index in indices]

    def locate_cell(self, row: int, column: int) -> tuple[str, Any]:
        user, item = (ids[row].as_py() for ids in self._columns[:2])
        return f"user {user!r} and item {item!r}", self._columns[column][row].as_py()


def read_matrix(matrix: Any, options: ParseOptions, layout: str | None) -> Interactions:
    """Read the stored entries of a sparse matrix, or the entries of an array that are not NaN."""
    if not is_sparse(matrix):
        matrix = to_numpy(matrix, "ratings")
    if matrix.ndim != 2:
        raise InputError(f"A matrix of ratings needs shape (users, items), not {matrix.shape}.")
    if is_sparse(matrix):
        users, items, ratings = extract_stored_entries(matrix)
    else:
        is_rated = ~np.isnan(matrix)
        if layout == "long" or (not layout and matrix.shape[1] in (3, 4) and is_rated.all()):
            raise InputError(
                f"An array of shape {matrix.shape} could be rows of user, item and rating; pass "
                "those as a DataFrame, or pass layout='wide' for a matrix of users by items."
            )
        (users, items), ratings = np.nonzero(is_rated), matrix[is_rated]
    return parse_interactions(
        _MatrixEntries(pa.array(users), pa.array(items), to_numpy(ratings, "ratings"), options),
        _ENTRY_COLUMNS,
    )


def is_wide_table(table: TableSource, column_axis_name: Any = None) -> bool:
    """Return whether a table is evidently a matrix of users by items.

    `pivot` and `unstack` name the column axis. And a list has two columns of ids, in which no value
    is missing.
    """
    labels = table.labels
    if sum(bool(role.find_columns(labels)) for role in (USER, ITEM, RATING)) > 1:
        return False
    if column_axis_name is not None or len(labels) < _MIN_EVIDENT_COLUMNS:
        return column_axis_name is not None
    is_missing = np.array([*map(find_missing, table.read_head(range(len(labels))))])
    is_missing = is_missing[~is_missing.all(axis=1)][:, ~is_missing.all(axis=0)]
    if len(is_missing) < _MIN_EVIDENT_COLUMNS:
        return False
    full_count = np.count_nonzero(is_missing.mean(axis=1) < 0.02)
    return bool(
        full_count <= max(len(is_missing) // 10, 1 + (labels[-1] == "All"))
        and is_missing.mean() > 0.1
    )


def _find_label_column(
    table: TableSource, columns: list[Column], parser: NumberParser
) -> int | None:
    """Return the column that has the rows' ids, if any has."""
    indices = [i for i in range(len(columns)) if i not in table.index_columns]
    indices = [i for i in indices if table.labels[i] != "" or not find_missing(columns[i]).all()]
    index = next(iter(table.index_columns), None)
    if index is not None and not columns[index].equals(pa.array(np.arange(len(columns[0])))):
        return index
    for candidate in indices:  # A single letter such as i, or a word such as Key, may be an item.
        roles = (USER, ITEM, IDENTIFIER, ROW_NUMBER) if candidate == indices[0] else (USER,)
        label = table.labels[candidate]
        if len(str(label)) != 1 and any(role.matches_label(label) for role in roles):
            return candidate
    for candidate in indices[:1] + indices[-1:]:
        column = columns[candidate]
        if is_text(column) and not parser.infer_format(parser.sample_present(column)):
            return candidate
    if len(indices) > 1 and not (index is not None and table.labels[index]):
        with contextlib.suppress(CellError):
            ids, ratings = (parser.infer_and_parse(columns[i]) for i in indices[:2])
            if _are_row_ids(ids[~np.isnan(ids) | ~np.isnan(ratings)], ratings):
                return indices[0]
    return index


def _are_row_ids(values: FloatArray, ratings: FloatArray) -> bool:
    """Return whether `values` are distinct integers that increase, or are far above `ratings`."""
    if np.any(values % 1) or not 0 < len(np.unique(values)) == len(values):
        return False
    is_counter = len(values) >= _MIN_COUNTER_LENGTH and (np.diff(values) > 0).all()
    return bool(is_counter or values.min() > 2 * np.fmax.reduce(ratings) + _MIN_COUNTER_LENGTH)


def _find_margins(ratings: FloatArray, ids: Column, other_ids: Column) -> BoolArray:
    """Return the rows of `ratings` that hold totals. `pivot_table` labels both margins "All"."""
    is_named = match_total_labels(ids)
    is_named[-1:] |= ids[-1:].to_pylist() == other_ids[-1:].to_pylist() == ["All"]
    return find_totals(ratings, is_named, match_total_mentions(ids))


def read_wide_table(table: TableSource, column_axis_name: Any = None) -> Interactions:
    """Read a row for each user and a column for each item, or the reverse if so labelled."""
    columns = table.read_columns(range(len(table.labels)))
    columns = [decode_dictionary(to_arrow(column)) for column in columns]
    parser = table.create_number_parser(columns)
    label_column = _find_label_column(table, columns, parser)
    row_ids = (
        pa.array(np.arange(len(columns[0]))) if label_column is None else columns[label_column]
    )
    indices = [i for i in range(len(columns)) if i != label_column and i not in table.index_columns]
    labels = (table.labels[index] for index in indices)
    column_ids = to_arrow([label[-1] if isinstance(label, tuple) else label for label in labels])
    ratings, formula_names = np.empty((len(row_ids), len(indices)), order="F"), []
    for position, index in enumerate(indices):
        with table.convert_cell_errors(index):
            ratings[:, position] = parser.infer_and_parse(columns[index])
        if (is_formula := table.find_derived_cells(index).get("formula")) is not None:
            ratings[is_formula, position] = np.nan
            formula_names.append(table.get_column_name(index))
    is_total_row = _find_margins(ratings, row_ids, column_ids)
    is_total_column = _find_margins(ratings.T, column_ids, row_ids)
    ratings[is_total_row] = ratings[:, is_total_column] = np.nan
    totals = (
        row_ids.filter(is_total_row).to_pylist() + column_ids.filter(is_total_column).to_pylist()
    )
    notes = table.get_notes()
    notes += [f"Skipped as totals: {format_list(totals)}."] * bool(totals)
    notes += [f"Skipped the formulas in {format_list(formula_names)}."] * bool(formula_names)
    rows, cols = np.nonzero(~np.isnan(ratings))
    ids = row_ids.take(rows), column_ids.take(cols)
    row_name = None if label_column is None else table.get_column_name(label_column)
    is_transposed = ITEM.matches_label(row_name) or USER.matches_label(column_axis_name)
    users, items = ids[::-1] if is_transposed else ids
    interactions = parse_interactions(
        _MatrixEntries(users, items, ratings[rows, cols], table.options), _ENTRY_COLUMNS
    )
    row_role, column_role = ("an item", "a user") if is_transposed else ("a user", "an item")
    origin = "its position" if row_name is None else repr(row_name or "column 1")
    notes.append(f"Each row is {row_role}, identified by {origin}, and each column {column_role}.")
    # A label of a margin turns integer ids into text.
    is_untyped = table.is_untyped or bool(totals)
    return dataclasses.replace(interactions, is_untyped=is_untyped, notes=notes)
