"""The rigidity matrix, and a randomized test of generic global rigidity (Connelly, 2005).

For generic points, uniqueness depends on the graph alone. The test draws a random configuration and
a random equilibrium stress. On a globally rigid subgraph, every null vector of the stress matrix is
an affine function of the configuration.
"""

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.progress import report_progress
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph
from thinrank.linalg.conjugate_gradients import solve_conjugate_gradients

_EQUILIBRIUM_TOLERANCE, _INVERSE_ITERATION_SHIFT, _AFFINE_TOLERANCE = 1e-11, 1e-8, 1e-4
_TRIAL_COUNT, _MAX_EXPECTED_DEGREE = 50, 40  # Heuristic. More edges at a point only cost time.
_MAX_SPARSE_DENSITY = 0.03  # Above it, fill-in makes sparse LU factorization slower than dense.


class RigidityMatrix:
    """The Jacobian of the edge lengths with respect to the points for which `is_free` is true."""

    def __init__(self, graph: DistanceGraph, points: FloatArray, is_free: BoolArray) -> None:
        differences, dim = graph.incidence @ points, points.shape[1]
        lengths = np.sqrt(np.einsum("ij,ij->i", differences, differences)) + 1e-300
        coefficients = is_free[graph.edges] * [1.0, -1.0] / lengths[:, None]
        blocks = (coefficients[:, :, None] * differences[:, None]).reshape(-1, 1, dim)
        arrays = blocks, graph.incidence.indices, graph.incidence.indptr
        self._matrix = scipy.sparse.bsr_array(arrays, (len(lengths), points.size)).tocsr()
        self._adjoint, self._shape = self._matrix.T, points.shape
        self._degrees = np.repeat(graph.degrees, dim)

    def apply(self, displacements: FloatArray) -> FloatArray:
        """Return the first-order change in each edge length."""
        return np.asarray(self._matrix @ displacements.ravel())

    def apply_adjoint(self, edge_stresses: FloatArray) -> FloatArray:
        """Return the net force on each free point, given the tension in each edge."""
        return np.reshape(self._adjoint @ edge_stresses, self._shape)

    def solve_least_squares(
        self, length_changes: FloatArray, tolerance: float, max_iterations: int, ridge: float = 0
    ) -> FloatArray:
        """Fit displacements to each row of `length_changes`, by conjugate gradients."""
        displacements, _ = solve_conjugate_gradients(
            lambda stack: (self._adjoint @ (self._matrix @ stack.T)).T + ridge * stack,
            lambda forces: forces / self._degrees,
            np.ascontiguousarray((self._adjoint @ length_changes.T).T),
            tolerance,
            max_iterations,
        )
        return displacements.reshape(-1, *self._shape)

    def solve_normal_equations(self, length_changes: FloatArray, ridge: float) -> FloatArray:
        """Fit displacements to each row of `length_changes`, by dense Cholesky factorization."""
        normal = (self._adjoint @ self._matrix).toarray()
        normal[np.diag_indices_from(normal)] += ridge
        factorization = scipy.linalg.cho_factor(normal, overwrite_a=True, check_finite=False)
        displacements = scipy.linalg.cho_solve(factorization, self._adjoint @ length_changes.T)
        return np.reshape(displacements.T, (-1, *self._shape))


def _sample_stress_null_vector(
    graph: DistanceGraph, points: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Draw an equilibrium stress, and a null vector of its stress matrix by inverse iteration."""
    rigidity = RigidityMatrix(graph, points, np.ones(len(points), bool))
    edge_stresses = rng.standard_normal(len(graph.edges))
    for _ in range(2):
        # At rounding level, the solve would only amplify the rigidity matrix's null space.
        if (
            max_force := np.abs(rigidity.apply_adjoint(edge_stresses)).max()
        ) > _EQUILIBRIUM_TOLERANCE:
            tolerance = max(_EQUILIBRIUM_TOLERANCE / max_force, 1e-7)
            edge_stresses -= rigidity.apply(
                rigidity.solve_least_squares(edge_stresses[None], tolerance, 3000, 1e-12)
            )
    lengths = np.linalg.norm(graph.incidence @ points, axis=1)
    stress = graph.incidence.T @ scipy.sparse.diags_array(edge_stresses / lengths) @ graph.incidence
    shifted = (stress + _INVERSE_ITERATION_SHIFT * scipy.sparse.eye_array(len(points))).tocsc()
    solve: Callable[[FloatArray], FloatArray]
    if (
        len(points) <= CONFIG.max_direct_size
        and shifted.nnz > _MAX_SPARSE_DENSITY * len(points) ** 2
    ):
        solve = functools.partial(scipy.linalg.lu_solve, scipy.linalg.lu_factor(shifted.toarray()))
    else:
        options = {"SymmetricMode": True}
        solve = scipy.sparse.linalg.splu(shifted, "MMD_AT_PLUS_A", 1e-3, options=options).solve
    vector = rng.standard_normal(len(points)) * len(points) ** 0.5
    for _ in range(3):
        vector = _INVERSE_ITERATION_SHIFT * solve(vector)
    return np.asarray(vector / np.std(vector))


def find_non_rigid_points(
    graph: DistanceGraph, dim: int, anchor_indices: IndexArray, rng: np.random.Generator
) -> BoolArray:
    """Mark the points outside the anchors' globally rigid component, or else the largest one."""
    count = len(graph.names)
    if len(graph.edges) == count * (count - 1) // 2:
        return np.zeros(count, bool)
    min_degrees = graph.degrees[graph.edges].min(axis=1)
    is_kept = rng.random(len(graph.edges)) * min_degrees < _MAX_EXPECTED_DEGREE
    graph = DistanceGraph(graph.names, graph.edges[is_kept], graph.lengths[is_kept])
    points = rng.standard_normal((count, dim))
    report_progress("Testing rigidity", 0, 1)
    null_vector = _sample_stress_null_vector(graph, points, rng)
    design = np.column_stack([points, np.ones(count)])

    def find_affine_outliers(basis: IndexArray) -> BoolArray:
        coefficients = np.linalg.lstsq(design[basis], null_vector[basis])[0]
        return np.asarray(np.abs(design @ coefficients - null_vector) > _AFFINE_TOLERANCE)

    if len(anchor_indices) > dim:
        return find_affine_outliers(anchor_indices)
    bases = (
        np.append(center, rng.permutation(graph.adjacency[[center]].indices)[:dim])
        for center in rng.choice(graph.edges.ravel(), _TRIAL_COUNT)
    )
    is_non_rigid = min(map(find_affine_outliers, bases), key=np.count_nonzero)
    # Any dim + 1 points pass the affine test, but only a clique is rigid, so build one greedily.
    if np.count_nonzero(~is_non_rigid) <= dim + 1:
        is_non_rigid[:], candidates = True, np.argsort(-graph.degrees, kind="stable")
        while len(candidates):
            is_non_rigid[candidates[0]] = False
            candidates = candidates[np.isin(candidates, graph.adjacency[candidates[:1]].indices)]
    return is_non_rigid
