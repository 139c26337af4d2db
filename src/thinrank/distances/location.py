"""`locate`: argument validation, scaling and the result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray, compute_rms, to_numpy
from thinrank.core.checks import check_count, check_finite, create_generator
from thinrank.core.errors import InputError, format_list
from thinrank.core.progress import ProgressCallback, accepts_progress
from thinrank.core.threads import serial_blas
from thinrank.distances.config import CONFIG
from thinrank.distances.diagnostics import LocateDiagnostics
from thinrank.distances.estimates import Embedding
from thinrank.distances.graph import (
    DistanceGraph,
    compute_distances,
    format_count,
    normalize_point_name,
)
from thinrank.distances.multistart import minimize_stress
from thinrank.distances.problem import StressProblem
from thinrank.results.result import Result
from thinrank.solvers.base import Solution


class Located(Result):
    """A `Result` whose `matrix` is all the distances, and whose `factors` are of the Gram matrix.

    Parameters
    ----------
    embedding : Embedding
        The fitted points and their graph. `locate` constructs it.
    iterations : int
        The Gauss-Newton iteration count over all starts.

    Attributes
    ----------
    points : ndarray of shape (point_count, dim)
        The coordinates. NaN for points that no path of distances connects to the others.
    names : list
        The name of each row of `points`.
    """

    def __init__(self, embedding: Embedding, iterations: int) -> None:
        counts = np.array([iterations]), np.array([len(embedding.graph.edges)])
        solution = Solution(
            frozenset({"stress_minimization"}), *counts, embedding, [embedding.diagnostics]
        )
        super().__init__("locate", solution, ())
        self.points, self.names = embedding.points.copy(), embedding.graph.names

    @property
    def unpinned(self) -> list[Any]:
        """The names of the points that the distances do not determine, given their noise."""
        is_unpinned = self._solution.estimate.diagnostics.is_unpinned
        return [self.names[index] for index in np.flatnonzero(is_unpinned)]

    def _describe(self) -> str:
        count, dim = self.points.shape
        return (
            f"Located {count:,} points in {format_count(dim, 'dimension')} from "
            f"{format_count(self.n_measurements, 'distance')} (solver '{self.solver}'). "
            f"The estimated error of an unmeasured distance is {self.error_estimate:.2g}."
        )


def _parse_anchors(anchors: Any, names: list[Any], dim: int) -> tuple[IndexArray, FloatArray]:
    """Return the anchors' indices in `names`, and their coordinates."""
    if anchors is None:
        return np.zeros(0, np.intp), np.zeros((0, dim))
    if hasattr(anchors, "iloc"):
        anchors = dict(zip(anchors.index, anchors.to_numpy(), strict=True))
    if not isinstance(anchors, Mapping):
        if len(rows := np.atleast_2d(to_numpy(anchors, "anchors"))) != len(names):
            raise InputError(
                "The anchors must map names to coordinates, or have a row for each of the "
                f"{len(names):,} points, not {format_count(len(rows), 'row')}."
            )
        anchors = {
            name: row for name, row in zip(names, rows, strict=True) if not np.isnan(row).all()
        }
    indices = {normalize_point_name(name): index for index, name in enumerate(names)}
    coordinates: dict[int, Any] = {}
    for name, point in anchors.items():
        if (index := indices.get(normalize_point_name(name))) is None:
            raise InputError(f"The anchor {name!r} is not among the points {format_list(names)}.")
        if np.size(point) != dim:
            raise InputError(
                f"The anchor {name!r} has {format_count(np.size(point), 'coordinate')}, but "
                f"dim is {dim}."
            )
        if index in coordinates and not np.array_equal(coordinates[index], point):
            raise InputError(
                f"The anchor {name!r} is given in two Unicode normalization forms with different "
                "coordinates; remove one from anchors."
            )
        coordinates[index] = point
    check_finite(points := to_numpy([*coordinates.values()], "anchors").reshape(-1, dim), "anchors")
    return np.array([*coordinates], np.intp), points.astype(float)


@accepts_progress
def locate(
    distances: Any,
    dim: int = 3,
    anchors: Any = None,
    seed: int = 0,
    *,
    progress: ProgressCallback | None = None,
) -> Located:
    """Estimate coordinates from incomplete pairwise distances, by stress minimization.

    Parameters
    ----------
    distances : square array, DataFrame or sparse matrix; or pairs
        A matrix has NaN for missing distances, and one triangle suffices. Pairs are rows of two
        points' names and their distance, or a mapping from pairs of names. Distances are not
        squared, and a pair that is given twice gets its mean.
    dim : int, default=3
        The number of coordinates of a point.
    anchors : mapping, DataFrame, or array of shape (count, dim), optional
        The known positions, by name. An array has NaN for the other points. Without anchors,
        the points are determined up to translation, rotation and reflection.
    seed : int, default=0
        For the random starts, and the probes behind `reliable` and `error_estimate`.
    progress : callable, optional
        Called with a `SolverProgress` during the solve, and when the result computes diagnostics.

    Returns
    -------
    Located
        The coordinates in `points`, and the points that are not uniquely determined in `unpinned`.
    """
    graph, rng = DistanceGraph.from_distances(distances), create_generator(seed, "locate")
    anchor_indices, anchor_points = _parse_anchors(
        anchors, graph.names, check_count(dim, "dim", maximum=50)
    )
    clique = np.array(np.triu_indices(min(len(anchor_indices), CONFIG.max_clique_anchor_count), 1))
    augmented = graph.add_edges(anchor_indices[clique.T], compute_distances(*anchor_points[clique]))
    augmented, is_disconnected = augmented.connect_components(anchor_indices)
    scale = float(compute_rms(augmented.lengths[None])[0]) or 1.0
    scaled_graph = DistanceGraph(graph.names, augmented.edges, augmented.lengths / scale)
    problem = StressProblem(scaled_graph, dim, anchor_indices, anchor_points / scale)
    with serial_blas:
        result = minimize_stress(problem, rng)
    points = scale * result.best.points
    points[anchor_indices], points[is_disconnected] = anchor_points, np.nan
    measured_graph = DistanceGraph(graph.names, graph.edges, graph.lengths / scale)
    diagnostics = LocateDiagnostics(problem, measured_graph, result, scale, seed)
    return Located(Embedding(graph, points, diagnostics), result.iterations)
