"""Files of distances between points, and of the anchors' coordinates."""

__lazy_modules__ = ["pandas"]

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from thinrank.core.errors import InputError, format_list
from thinrank.io.arrays.files import is_array_file, read_stored_array
from thinrank.io.data_checks import describe_sentinels
from thinrank.io.json_files import is_json, read_json
from thinrank.io.tabular.cells import CellError, format_value
from thinrank.io.tabular.column_roles import Role, normalize_name, resolve_roles
from thinrank.io.tabular.header_detection import has_zero_diagonal
from thinrank.io.tabular.identifiers import describe_similar_ids, normalize_ids, unify_names
from thinrank.io.tabular.numbers import is_number
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.records import Records

_PAIR_ROLES = (
    Role("from", ("from|source|a|i",)),
    Role("to", ("to|target|b|j",)),
    Role("distance", ("dist(ance)?", "dist(ance)?_.*|length|range")),
)
_AXIS_ROLES = tuple(Role(axis, (axis, f"{axis}_.*|.*_{axis}")) for axis in "xyz")


def _is_flat_list(row: Any) -> bool:
    return isinstance(row, list) and not any(isinstance(cell, list | dict) for cell in row)


@functools.cache
def _order_pair_keys(keys: tuple[str, ...]) -> list[str]:
    return [keys[index] for index in resolve_roles(keys, _PAIR_ROLES).values()]


def _read_json_distances(path: Path) -> list[Any]:
    rows = read_json(path)
    if isinstance(rows, list):
        rows = [
            [row[key] for key in _order_pair_keys(tuple(row))] if isinstance(row, dict) else row
            for row in rows
        ]
    if not (isinstance(rows, list) and all(map(_is_flat_list, rows))):
        raise InputError(f"{path} must hold a list: of a matrix's rows, or of [a, b, distance].")
    is_pairs = all(len(row) == 3 for row in rows) and any(isinstance(row[0], str) for row in rows)
    for index, row in enumerate(rows):
        if is_pairs:
            row[:2] = [(format_value(name) or "").strip() for name in row[:2]]
            if "" in row[:2]:
                raise InputError(f"{path}: pair {index + 1} lacks the name of a point.")
        if len(row) > 2 and isinstance(row[2], str):
            raise InputError(
                f"{path}: the distance {row[2]!r} in item {index + 1} is not a number."
            )
    return rows


def _get_keys(names: list[str]) -> list[str]:
    return list(normalize_ids(pa.array(names, pa.string())).to_pylist())


def _read_labelled_matrix(records: Records, first: int) -> Any:
    """Read a matrix with a column for each name in column `first`, or else return None."""
    others = [index for index in records.column_indices if index != first]
    names = records.get_texts(first, allow_missing=True)

    if not records.table.has_header:
        return None
    # A point whose distances are all in its row has a blank column.
    labelled = [
        i for i, label in enumerate(records.labels) if i != first and (label or i in others)
    ]
    keys = _get_keys([records.labels[index] for index in labelled])
    exact = dict(zip(keys, labelled, strict=True))
    folded = dict(zip(map(str.casefold, keys), labelled, strict=True))
    matches = [exact.get(key, folded.get(key.casefold())) for key in _get_keys(names)]
    columns = [index for index in matches if index is not None]
    if len({*columns}) < len(columns) or len(columns) < (2 if columns == matches == others else 3):
        return None
    if None in matches:
        error = CellError(matches.index(None), "this point has no column of distances")
        raise records.format_error(error, first)
    for index in sorted({*others} - {*columns}):  # Only a column of remarks may be skipped.
        if any(map(is_number, records.get_texts(index, allow_missing=True))):
            raise InputError(
                f"{records.table.name} has a column for {records.labels[index]!r}, but no row."
            )
    values = np.transpose([records.parse_numbers(index, allow_missing=True) for index in columns])
    return pd.DataFrame(values, points := unify_names(names), points)


def _read_pairs(records: Records) -> list[tuple[Any, ...]]:
    indices = records.resolve_roles(_PAIR_ROLES)
    names = records.get_texts(indices["from"]) + records.get_texts(indices["to"])
    first, second, distance = (str(records.labels[index]) for index in indices.values())
    is_mistyped = re.match(r"\W*\d", distance) and not distance.isdecimal()
    if is_mistyped and {first, second} <= {*names}:  # The first pair was taken for a header.
        raise InputError(
            f"In {records.table.name}, the distance from {first} to {second} is not a number: "
            f"{distance!r}."
        )
    points = unify_names(names)
    distances = records.parse_numbers(indices["distance"], allow_missing=True).tolist()
    records.notes += describe_sentinels(np.array([distances]).T, None, has_option=True)
    return [*zip(points[: len(records)], points[len(records) :], distances, strict=True)]


def _read_table_distances(records: Records) -> Any:
    columns = records.column_indices
    cells = [records.get_texts(index, allow_missing=True) for index in columns]
    starts_with_matrix = len(cells) >= len(records) and has_zero_diagonal(cells[: len(records)])
    for index in columns[0], columns[-1]:
        # Distances may equal numeric labels by chance, so they are not tried as labels.
        is_distance = starts_with_matrix and is_number(str(records.labels[index]))
        if not is_distance and (matrix := _read_labelled_matrix(records, index)) is not None:
            return matrix
    is_list = _PAIR_ROLES[2].find_columns(records.labels) or records.labels[columns[0]] == ""
    if len(columns) == len(records) and not is_list and (len(columns) != 3 or starts_with_matrix):
        matrix = np.transpose([records.parse_numbers(i, allow_missing=True) for i in columns])
        points = unify_names([str(records.labels[index]) for index in columns])
        return pd.DataFrame(matrix, points, points) if records.table.has_header else matrix
    if len(columns) == 3 or (len(columns) > 3 and records.table.has_header):
        return _read_pairs(records)
    raise InputError(
        f"{records.table.name} must have three columns, two points and a distance, or be square, "
        "with any names of points in its header and its first column."
    )


def _read_json_anchors(path: Path) -> dict[str, Any]:
    anchors = read_json(path)
    if not isinstance(anchors, dict) or not all(
        _is_flat_list(point) or isinstance(point, int | float) for point in anchors.values()
    ):
        raise InputError(f"{path} must map the names of points to their coordinates.")
    for name, point in anchors.items():
        if np.asarray(point).dtype.kind not in "iuf":
            raise InputError(f"{path}: the coordinates {point!r} of {name!r} are not all numbers.")
    return {name.strip(): point for name, point in anchors.items()}


def _read_table_anchors(records: Records) -> dict[str, Any]:
    # Beside x_m and y_m, height_m is the third axis. Beside x and y, a height may be anything.
    siblings = [
        "y",
        "z",
        *["height", "elevation"] * ("x" not in map(normalize_name, records.labels)),
    ]
    axes, columns = (
        _AXIS_ROLES[0].find_sibling_columns(records.labels, siblings)[:3],
        records.column_indices,
    )
    row_numbers = [*map(str, range(len(records)))]
    is_saved_index = (
        records.labels[columns[0]] == ""
        and records.get_texts(columns[0], allow_missing=True) == row_numbers
    )
    if is_saved_index and not all(
        map(is_number, records.get_texts(columns[:2][-1], allow_missing=True))
    ):
        columns = columns[1:]
    if len(axes) < 2:
        axes = columns[1:]
        if records.table.has_header:
            names = format_list([records.labels[index] for index in axes])
            records.notes.append(f"The anchors' coordinates are {names}, in that order.")
    label = next((index for index in columns if index not in axes), None)
    records.note_unused_columns([*axes, label or 0])
    if label is None or not axes:
        raise InputError(f"{records.table.name} needs a name and its coordinates in each row.")
    points = np.transpose([*map(records.parse_numbers, axes)])
    anchors: dict[str, Any] = {}
    for row, (name, point) in enumerate(
        zip(_get_keys(records.get_texts(label)), points, strict=True)
    ):
        if not np.array_equal(anchors.setdefault(name, point), point):
            error = CellError(row, "this point has other coordinates above")
            raise records.format_error(error, label)
    return anchors


def _list_point_names(distances: Any) -> list[Any]:
    if isinstance(distances, list):
        return [*{name for row in distances if len(row) == 3 for name in row[:2]}]
    return [*distances.index] if hasattr(distances, "iloc") else []


def read_distance_input(
    path: Path, anchor_path: Path | None, options: ParseOptions
) -> tuple[Any, dict[Any, Any] | None, list[str]]:
    """Return the distances and anchors for `locate`, and a sentence for each guess and omission.

    Only `options.decimal` applies to the anchors' file.
    """
    notes: list[str] = []
    anchors = None
    if anchor_path and is_json(anchor_path):
        anchors = _read_json_anchors(anchor_path)
    elif anchor_path:
        records = Records(anchor_path, ParseOptions(decimal=options.decimal), _AXIS_ROLES)
        anchors = _read_table_anchors(records)
        notes += records.notes
    if is_array_file(path) or is_json(path):
        options.check_unused(path)
        distances = read_stored_array(path) if is_array_file(path) else _read_json_distances(path)
    else:
        records = Records(path, options, _PAIR_ROLES, may_be_square=True)
        distances = _read_table_distances(records)
        notes += records.notes
    names = _list_point_names(distances)
    texts = sorted({format_value(name) or "" for name in names})
    notes += describe_similar_ids(pa.array(texts, pa.string()), "points")
    if anchors:
        # An anchor takes the type and the spelling that its point has among the distances.
        points = dict(
            zip(_get_keys([format_value(name) or "" for name in names]), names, strict=True)
        )
        keys = _get_keys([*anchors])
        anchors = {
            points.get(key, int(key) if key.isdecimal() else key): point
            for key, point in zip(keys, anchors.values(), strict=True)
        }
    return distances, anchors, notes
