"""The `Diagnostics` of located points."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np
import scipy.special

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.checks import create_generator
from thinrank.core.errors import format_list
from thinrank.core.progress import report_progress
from thinrank.core.threads import serial_blas
from thinrank.diagnostics.procedure import Diagnostics
from thinrank.diagnostics.reasons import Check, Reason
from thinrank.distances.anchors import (
    AnchorResiduals,
    compute_anchor_residuals,
    estimate_rigid_motion_error,
)
from thinrank.distances.config import CONFIG
from thinrank.distances.graph import DistanceGraph, compute_distances, format_count
from thinrank.distances.initialization import compute_landmark_mds
from thinrank.distances.multistart import MultistartResult
from thinrank.distances.problem import StressProblem
from thinrank.distances.reflections import ReflectionSearch, search_reflections
from thinrank.distances.rigidity import find_non_rigid_points
from thinrank.distances.stress import rotate_to_principal_axes, run_gauss_newton
from thinrank.distances.uncertainty import ErrorModel

_PROBE_PAIR_COUNT, _MAX_PATH_SOURCE_COUNT, _CHUNK_ENTRIES = 4000, 200, 2**18


@dataclasses.dataclass(frozen=True)
class LocateDiagnostics(Diagnostics):
    """Errors are against the distance that would have been measured, so they include its noise."""

    problem: StressProblem
    measured_graph: DistanceGraph
    """In the problem's units. Unlike its graph, it has the measured distances between anchors."""
    result: MultistartResult
    scale: float
    """The problem's unit of length."""
    seed: int

    @functools.cached_property
    def _relative_noise_std(self) -> float:
        return self.problem.estimate_noise_std(self.result.best)

    @functools.cached_property
    def _anchor_residuals(self) -> AnchorResiduals:
        return compute_anchor_residuals(self.problem, self.result.best, self.measured_graph)

    @property
    def _anchor_variance(self) -> float:
        """The mean squared residual between anchors, if the fit's residuals do not represent it."""
        residuals = self._anchor_residuals
        is_omitted = residuals.is_inconsistent or self.problem.residual_dof <= 0
        return residuals.rms**2 if is_omitted else 0.0

    @functools.cached_property
    def _search(self) -> ReflectionSearch:
        """The search around the best fit, with the alternatives from every start."""
        best, search, alternatives = self.result[:3]
        if not search and self.problem.is_exact(best) and self.problem.residual_dof > 0:
            search = search_reflections(self.problem, best)
            alternatives = alternatives + search.alternatives
        return ReflectionSearch(best, alternatives, bool(search and search.is_trilateration))

    @functools.cached_property
    def _error_model(self) -> ErrorModel:
        best, alternatives, _ = self._search
        rng = create_generator(self.seed, "noise")
        return ErrorModel.from_fits(self.problem, best, alternatives, self._is_non_rigid, rng)

    @functools.cached_property
    def _is_non_rigid(self) -> BoolArray:
        if self._search.is_trilateration:
            return np.zeros_like(self.problem.is_free)
        return find_non_rigid_points(
            self.problem.graph,
            self.problem.dim,
            self.problem.anchor_indices[: CONFIG.max_clique_anchor_count],
            create_generator(self.seed, "pinning"),
        )

    @functools.cached_property
    def is_unpinned(self) -> BoolArray:
        """For each point, whether the graph or the geometry leaves it more than one position."""
        with serial_blas:
            if not self._search.alternatives:
                return self._is_non_rigid
            return self._error_model.is_unpinned

    def _fits_lower_dimension(self) -> bool:
        """Return whether noisy distances are fitted about as well without the last axis.

        An offset h from a line or plane changes a length L by only h² / 2L. So noise displaces
        nearly coplanar points by far more than its own magnitude, with no increase in stress.
        """
        graph, dim, best = self.problem.graph, self.problem.dim, self.result.best
        if dim == 1 or self.problem.is_exact(best):
            return False
        initial_ratio, refined_ratio = CONFIG.lower_dimension_ratios
        noise_std, is_free = graph.estimate_noise_std(best.points), np.ones(len(best.points), bool)
        # Shortest paths straighten a chain that is too curved for the projection.
        mds_points = compute_landmark_mds(graph, dim - 1, create_generator(self.seed, "flatness"))
        return any(
            graph.estimate_noise_std(run_gauss_newton(graph, start, is_free)[0])
            < refined_ratio * noise_std
            for start in (rotate_to_principal_axes(best.points)[:, :-1], mds_points)
            if graph.estimate_noise_std(start) < initial_ratio * noise_std
        )

    def _check_points(self, reason: Reason, is_failed: BoolArray) -> Check:
        names = [self.problem.graph.names[index] for index in np.flatnonzero(is_failed)]
        points = format_count(len(names), "point")
        return reason, bool(names), {"points": points, "names": names and format_list(names)}

    def _check_anchor_distances(self) -> Check:
        residuals = self._anchor_residuals
        values = {
            "names": " and ".join(repr(self.problem.graph.names[i]) for i in residuals.worst_pair),
            "measured": self.scale * residuals.measured_length,
            "implied": self.scale * residuals.implied_length,
            "residual": self.scale * residuals.rms,
            "limit": self.scale * residuals.limit,
        }
        return Reason.INCONSISTENT_ANCHORS, residuals.is_inconsistent, values

    def _check_orientation(self) -> Check:
        error = estimate_rigid_motion_error(self.problem, self.result.best, self._error_model.noise)
        noise_std, limit = self._relative_noise_std, CONFIG.max_rigid_motion_ratio
        values = {"error": self.scale * error, "noise": self.scale * noise_std, "limit": limit}
        return Reason.UNCERTAIN_ORIENTATION, error > limit * noise_std, values

    def generate_checks(self) -> Iterator[Check]:
        dim, noise_std = self.problem.dim, self._relative_noise_std
        yield self._check_anchor_distances()
        yield Reason.HIGH_STRESS, noise_std > CONFIG.max_relative_residual, {"residual": noise_std}
        yield self._check_points(Reason.NOT_RIGID, self._is_non_rigid)
        if len(self.problem.anchor_indices):
            rank = self.problem.compute_anchor_rank(noise_std)
            yield Reason.DEGENERATE_ANCHORS, rank < dim, {"rank": rank, "dim": dim}
        yield Reason.EXCESS_DIMENSION, self._fits_lower_dimension(), {"dim": dim - 1}
        yield Reason.NOT_EUCLIDEAN, self._extrapolates_non_euclidean, {}
        yield self._check_points(Reason.FLIP_AMBIGUITY, self.is_unpinned)
        yield Reason.LOCAL_MINIMUM, not self.result.is_reproduced, {"residual": noise_std}
        if len(self.problem.anchor_indices) and not self.problem.is_exact(self.result.best):
            yield self._check_orientation()

    @functools.cached_property
    def _unknown_pairs(self) -> tuple[IndexArray, IndexArray]:
        """A sample of the unmeasured pairs of pinned points, or any pairs if there are none."""
        graph, rng = self.problem.graph, create_generator(self.seed, "pairs")
        count, pinned = len(graph.names), np.flatnonzero(~self.is_unpinned)
        if len(pinned) ** 2 <= 4 * len(graph.edges) + 2 * _PROBE_PAIR_COUNT:
            pairs = pinned[np.transpose(np.triu_indices(len(pinned), 1))]
        else:  # At least half of these are unmeasured.
            pairs = np.sort(rng.choice(pinned, (2 * _PROBE_PAIR_COUNT, 2)))
        is_measured = np.isin(pairs @ [count, 1], graph.edges @ [count, 1])
        if not len(pairs := pairs[~is_measured & (pairs[:, 0] != pairs[:, 1])]):
            pairs = graph.edges
        rows, cols = pairs[rng.permutation(len(pairs))[:_PROBE_PAIR_COUNT]].T
        return rows, cols

    @functools.cached_property
    def _extrapolates_non_euclidean(self) -> bool:
        """Whether distances that are systematically not Euclidean are extended to longer ones.

        Roads go around an obstacle that no short distance spans, so the residuals miss that error.
        The shortest measured path is then a second prediction, whose difference counts as error.
        """
        # A local minimum also has correlated residuals, but they are small or not reproduced.
        is_high_stress = self._relative_noise_std > CONFIG.max_relative_residual
        if not (self.result.is_reproduced or is_high_stress):
            return False
        if not self._error_model.noise.is_correlated:
            return False
        lengths = compute_distances(*self.result.best.points[np.array(self._unknown_pairs)])
        return bool(np.mean(lengths**2) > CONFIG.extrapolation_ratio**2)

    def _bound_mse(self, mse: float, changes: FloatArray) -> float:
        """Compute an upper confidence bound on the mean squared error whose expectation is `mse`.

        It is far above `mse` if one bending mode dominates, or if few distances are redundant.
        """
        dof, tail = max(self.problem.residual_dof, CONFIG.min_test_dof), CONFIG.tail_probability
        dominant_variance = np.linalg.eigvalsh(changes.T @ changes)[-1] / changes.size
        mode_bound = mse + (scipy.special.chdtri(1, tail) - 1) * dominant_variance
        return float(max(mode_bound, mse * dof / scipy.special.chdtri(dof, 1 - tail)))

    def estimate_noise_error(self, selected: BoolArray) -> FloatArray:
        """Average the predicted variance over the unmeasured pairs."""
        model, (rows, cols) = self._error_model, self._unknown_pairs
        noise, fit, changes = model.compute_components(rows, cols)
        mse = np.mean(noise + fit)
        if self._extrapolates_non_euclidean:
            sources = np.unique(rows)
            is_kept = np.isin(rows, sources[:: -(-len(sources) // _MAX_PATH_SOURCE_COUNT)])
            excesses = model.compute_path_excesses(self.problem.graph, rows[is_kept], cols[is_kept])
            mse += np.mean(excesses**2)
        if not self.problem.is_exact(self.result.best):
            mse = max(mse, self._bound_mse(mse, changes) / 4)
        return np.array([self.scale * np.sqrt(mse + self._anchor_variance)])

    @property
    def noise_std(self) -> FloatArray:
        if self.problem.residual_dof <= 0 < self._anchor_residuals.rms:
            return np.array([self.scale * self._anchor_residuals.rms])
        return np.array([self.scale * self._relative_noise_std])

    @property
    def entry_errors(self) -> FloatArray:
        count = len(self.problem.graph.names)
        stds, indices = np.empty((count, count)), np.arange(count)
        with serial_blas:
            model = self._error_model
        chunk_length = max(_CHUNK_ENTRIES // model.displacements.size, 1)
        for start in range(0, count, chunk_length):
            report_progress("Computing standard deviations", start, count)
            rows = slice(start, start + chunk_length)
            pairs = indices[rows, None], indices[start:]
            noise, fit, _ = model.compute_components(*pairs)
            variances = model.noise.interval_factor * noise + fit + self._anchor_variance
            if self._extrapolates_non_euclidean:
                variances += model.compute_path_excesses(self.problem.graph, *pairs) ** 2
            stds[rows, start:] = self.scale * np.sqrt(variances)
            stds[start:, rows] = stds[rows, start:].T
        return stds
