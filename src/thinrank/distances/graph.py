"""Measured distances as a graph, from a matrix or an edge list."""

import dataclasses
import functools
import unicodedata
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import scipy.sparse.csgraph

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, is_sparse, to_numpy
from thinrank.core.errors import InputError, format_list
from thinrank.core.sparse import extract_stored_entries

_MAX_POINT_COUNT, _MAX_LISTED_COMPONENTS, _MAX_ZERO_FRACTION = 20_000, 5, 0.2
_MAX_DISCONNECTED_FRACTION = 0.05  # Heuristic. More points suggest separate data sets.


def compute_distances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the distances between matching rows, without overflow or underflow."""
    return np.asarray(np.hypot.reduce(np.abs(first - second), axis=1))


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or the regular plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def normalize_point_name(name: Any) -> Any:
    """Return the key under which point names compare equal: the NFC form of a string."""
    return unicodedata.normalize("NFC", name) if isinstance(name, str) else name


def _merge_equivalent_names(names: list[Any], edges: IndexArray) -> tuple[list[Any], IndexArray]:
    """Merge the points whose names differ only by Unicode normalization into the first."""
    first_indices: dict[Any, int] = {}
    targets = []
    for index, name in enumerate(names):
        first_index = first_indices.setdefault(normalize_point_name(name), index)
        is_respelled = isinstance(name, str) and name != names[first_index]
        targets.append(first_index if is_respelled else index)
    kept_indices, new_indices = np.unique(np.array(targets, np.intp), return_inverse=True)
    return [names[index] for index in kept_indices], new_indices[edges]


def _check_point_count(count: int) -> None:
    if not 2 <= count <= _MAX_POINT_COUNT:
        raise InputError(f"There must be from 2 to {_MAX_POINT_COUNT:,} points, not {count:,}.")


def _is_matrix(data: Any) -> bool:
    """Distinguish a matrix from an edge list. If 3×3, a matrix has a zero or missing diagonal."""
    if is_sparse(data):
        if data.shape != (data.shape[0],) * 2:
            raise InputError(f"A sparse distance matrix must be square, not of shape {data.shape}.")
        return True
    table = np.array(data, object) if isinstance(data, list | tuple) else np.asarray(data)
    if table.ndim != 2 or table.shape[0] != table.shape[1]:
        return False
    return len(table) != 3 or not any(entry and entry == entry for entry in table.diagonal())


def _parse_matrix(data: Any) -> tuple[IndexArray, FloatArray]:
    """Return the edges and lengths. A DataFrame's columns are matched to its rows by label."""
    if is_sparse(data):
        rows, cols, values = extract_stored_entries(data)
        return np.column_stack([rows, cols]), to_numpy(values, "distances")
    if hasattr(data, "iloc") and data.index.is_unique:
        normalized = data.rename(index=normalize_point_name, columns=normalize_point_name)
        if set(data.columns) == set(data.index):
            data = data[data.index]
        elif normalized.index.is_unique and set(normalized.columns) == set(normalized.index):
            data = normalized[normalized.index]
    try:  # In a list, None (JSON's null) becomes NaN.
        matrix = (
            np.array(data, float) if isinstance(data, list | tuple) else to_numpy(data, "distances")
        )
    except (TypeError, ValueError):
        raise InputError("A matrix of distances must hold only numbers.") from None
    is_measured = ~np.isnan(matrix) & ~((matrix == 0) & (matrix.T.real > 0))  # Skip zero padding.
    return np.argwhere(is_measured), matrix[is_measured]


def _parse_edge_list(rows: Any) -> tuple[IndexArray, FloatArray, list[Any]]:
    """Return the edges, lengths and point names of rows of two names and a distance."""
    if hasattr(rows, "iloc"):  # Integer names from 2**53 would collide in float64.
        is_numeric = all(isinstance(kind, np.dtype) and kind.kind in "iuf" for kind in rows.dtypes)
        rows = rows.to_numpy(
            float if is_numeric and (rows.abs() < 2**53).all(axis=None) else object
        )
    elif isinstance(rows, Mapping):
        rows = [(*pair, length) for pair, length in rows.items()]
    table = rows if type(rows) is np.ndarray else np.array(rows, object)
    if table.ndim != 2 or table.shape[1] != 3:
        raise InputError(
            "The distances must be a square matrix, or rows of two points and a distance, not of "
            f"shape {table.shape}."
        )
    if table.dtype.kind in "iuf" and (np.abs(table[:, :2]) < 2**53).all():
        ids, edges = np.unique(table[:, :2], return_inverse=True)
        if not np.any(ids % 1):
            return edges, to_numpy(table[:, 2], "distances"), ids.astype(int).tolist()
    endpoints = [
        int(name) if isinstance(name, float) and name.is_integer() else name
        for name in table[:, :2].ravel().tolist()
    ]
    names = [*dict.fromkeys(endpoints)]
    if missing := [name for name in names if name is None or name != name]:
        raise InputError(
            f"The pair at index {endpoints.index(missing[0]) // 2} has {missing[0]} in place of a "
            "point's name."
        )
    if all(isinstance(name, int | np.integer) for name in names):
        names = sorted(map(int, names))
    indices = {name: index for index, name in enumerate(names)}
    lengths = [np.nan if length is None else length for length in table[:, 2].tolist()]
    return (
        np.reshape([*map(indices.get, endpoints)], (-1, 2)),
        to_numpy(lengths, "distances"),
        names,
    )


@dataclasses.dataclass(frozen=True)
class DistanceGraph:
    """An undirected graph with edge lengths. Each edge occurs once, with its lower index first."""

    names: list[Any]
    edges: IndexArray
    lengths: FloatArray

    @classmethod
    def from_distances(cls, data: Any) -> Self:
        """Parse and validate the `distances` argument of `locate`."""
        if _is_matrix(data):
            _check_point_count(np.shape(data)[0])
            names = [*data.index] if hasattr(data, "iloc") else [*range(np.shape(data)[0])]
            edges, lengths = _parse_matrix(data)
        else:
            edges, lengths, names = _parse_edge_list(data)
        if any(isinstance(name, str) and not name.isascii() for name in names):
            names, edges = _merge_equivalent_names(names, edges)
        _check_point_count(len(names))
        if lengths.dtype.kind == "c":
            raise InputError(f"The distances must be real numbers, not {lengths.dtype}.")
        is_loop = edges[:, 0] == edges[:, 1]
        if (is_invalid := (lengths < 0) | np.isinf(lengths) | (is_loop & (lengths > 0))).any():
            first, second = (names[index] for index in edges[is_invalid.argmax()])
            raise InputError(
                f"The distance from {first!r} to {second!r} is {lengths[is_invalid.argmax()]}, but "
                f"must be {'zero' if first == second else 'finite and nonnegative'}."
            )
        is_kept = ~is_loop & ~np.isnan(lengths)
        if (zero_count := np.sum(lengths[is_kept] == 0)) > max(
            _MAX_ZERO_FRACTION * is_kept.sum(), 4
        ):
            raise InputError(
                f"{zero_count:,} of {is_kept.sum():,} distances are zero; if those were not "
                "measured, make them NaN."
            )
        return cls(names, np.zeros((0, 2), np.intp), np.zeros(0)).add_edges(
            edges[is_kept], lengths[is_kept]
        )

    def add_edges(self, edges: IndexArray, lengths: FloatArray) -> Self:
        """Return a copy with `edges`, which replace existing ones. Duplicates are averaged."""
        count = len(self.names)
        keys, inverse = np.unique(np.sort(edges) @ [count, 1], return_inverse=True)
        is_kept = ~np.isin(self.edges @ [count, 1], keys)
        return type(self)(
            self.names,
            np.vstack([self.edges[is_kept], np.transpose(np.divmod(keys, count))]),
            np.append(self.lengths[is_kept], np.bincount(inverse, lengths) / np.bincount(inverse)),
        )

    @functools.cached_property
    def incidence(self) -> Any:
        """The signed sparse incidence matrix, which maps points to edge vectors."""
        count = len(self.edges)
        arrays = np.tile([1.0, -1.0], count), self.edges.ravel(), 2 * np.arange(count + 1)
        return scipy.sparse.csr_array(arrays, (count, len(self.names)))

    @functools.cached_property
    def degrees(self) -> IndexArray:
        """The number of edges at each point."""
        return np.bincount(self.edges.ravel(), minlength=len(self.names))

    @functools.cached_property
    def adjacency(self) -> Any:
        """The lengths as a symmetric CSR matrix. A tiny offset keeps zero lengths stored."""
        upper = scipy.sparse.csr_array(
            (self.lengths + 1e-300, self.edges.T), (len(self.names),) * 2
        )
        return upper + upper.T

    def compute_residuals(self, points: FloatArray) -> FloatArray:
        """Return each edge's length minus the distance between its `points`."""
        return np.asarray(self.lengths - np.linalg.norm(self.incidence @ points, axis=1))

    def estimate_noise_std(self, points: FloatArray) -> float:
        """Estimate the noise from the stress at `points`, per residual degree of freedom."""
        (count, dim), residuals = points.shape, self.compute_residuals(points)
        residual_dof = len(residuals) - count * dim + dim * (dim + 1) / 2
        return float(np.sqrt(residuals @ residuals / max(residual_dof, 1)))

    def connect_components(self, anchor_indices: IndexArray) -> tuple[Self, BoolArray]:
        """Join small components to the largest by one edge each, and mark their points.

        Such an edge is a bridge, so it constrains nothing, and leaves its component not rigid.
        Raise `InputError` if those components hold an anchor or too many of the points.
        """
        count, labels = scipy.sparse.csgraph.connected_components(self.adjacency, directed=False)
        sizes = np.bincount(labels)
        is_disconnected = labels != sizes.argmax()
        if count == 1:
            return self, is_disconnected
        is_too_large = is_disconnected.mean() > _MAX_DISCONNECTED_FRACTION
        if is_too_large or is_disconnected[anchor_indices].any():
            components = "; ".join(
                format_list([self.names[index] for index in np.flatnonzero(labels == label)])
                for label in np.argsort(sizes)[:_MAX_LISTED_COMPONENTS]
            )
            raise InputError(
                f"The distance graph has {count:,} connected components, so locate each "
                f"separately. The smallest contain the points {components}."
            )
        _, roots = np.unique(labels, return_index=True)
        targets = np.flatnonzero(~is_disconnected)[: count - 1]
        bridges = np.column_stack([roots[is_disconnected[roots]], targets])
        return self.add_edges(bridges, np.full(count - 1, np.median(self.lengths))), is_disconnected
