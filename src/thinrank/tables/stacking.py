"""Stacked regression (Breiman, 1996): convex weights that minimize the held-out error.

The weights depend on the column and on the stratum of a missing entry, which describes the
observed entries around it. Their estimates are partially pooled across columns and strata, and
reweighted to approximate the loss of Huber (1964).
"""

from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.tables.config import CONFIG
from thinrank.tables.covariance import view_diagonals


def _compute_medians(array: FloatArray) -> FloatArray:
    """Return the medians along a short axis 0, with a fraction of `np.median`'s overhead."""
    ordered = np.sort(array, axis=0)
    return np.asarray((ordered[len(array) // 2] + ordered[(len(array) - 1) // 2]) / 2)


def compute_huber_factors(errors: FloatArray) -> FloatArray:
    """Return the factors on `errors` under which their squares approximate the Huber loss."""
    magnitudes, rank = np.abs(errors), int(CONFIG.huber_quantile * len(errors))
    threshold = np.partition(magnitudes, rank)[rank] + 1e-30
    return np.asarray(np.maximum(magnitudes / threshold, 1) ** -0.5)


class BasePredictions(NamedTuple):
    """The base learners' predictions of some entries, which are on the last axis of each field."""

    means: FloatArray
    std: FloatArray
    """Like `means`, of shape (learners, entries) and in data units."""
    columns: IndexArray
    distances: FloatArray
    """In rows, to the nearest observed entry of the same column."""
    row_missing_fractions: FloatArray
    is_extrapolated: BoolArray
    """Whether the entry is before its column's first observed value, or after the last."""

    def compute_strata(self) -> FloatArray:
        """Return the soft memberships, of shape (strata, entries).

        There is a stratum for each distance knot in partly observed rows, one for each in empty
        rows, and one for extrapolation.
        """
        logs, log_knots = np.log(self.distances.clip(1)), np.log(CONFIG.distance_knots)
        basis = np.array([np.interp(logs, log_knots, hat) for hat in np.eye(len(log_knots))])
        basis, is_empty_row = basis * ~self.is_extrapolated, self.row_missing_fractions == 1
        return np.vstack([basis * ~is_empty_row, basis * is_empty_row, self.is_extrapolated])

    def select_limits(self, limits: tuple[float, float]) -> FloatArray:
        """Return the first of the `limits` for interior entries, and the second for the others."""
        return np.where(self.is_extrapolated, limits[1], limits[0])

    def compute_log_std_ratios(self) -> FloatArray:
        """Return the log of each learner's `std`, minus the median over the learners."""
        logs = np.log(self.std + 1e-300)
        return np.asarray(logs - _compute_medians(logs))

    def combine_learners(
        self,
        weights: FloatArray,
        mean_log_ratios: FloatArray | None,
        column_scales: FloatArray,
        max_distances: tuple[float, float],
    ) -> tuple[FloatArray, FloatArray]:
        """Return the stacked means, and the features from which `Calibration` predicts their error.

        `weights` and `mean_log_ratios` are those of `TableModel`. The features stop growing at
        `max_distances`, beyond which they could not be fitted.
        """
        strata, scales = self.compute_strata(), column_scales[self.columns]
        weights = np.einsum("ikj,kj->ij", weights[:, :, self.columns], strata)
        if mean_log_ratios is not None:  # Downweight a learner whose `std` is unusually large.
            excess = self.compute_log_std_ratios() - mean_log_ratios @ strata
            tilts = excess.clip(-CONFIG.max_log_tilt, CONFIG.max_log_tilt)
            weights *= np.exp(-CONFIG.tilt_exponent * tilts)
        weights /= weights.sum(axis=0)
        means = np.einsum("ij,ij->j", weights, self.means)
        std = np.einsum("ij,ij->j", weights, self.std) / scales + 1e-9
        disagreements = np.einsum("ij,ij->j", weights, np.abs(self.means - means)) / scales
        log_distances = np.log(
            self.distances.clip(1, self.select_limits(max_distances).clip(max=300))
        )
        features = [
            np.log(std),
            np.log1p(disagreements / std),
            log_distances,
            np.minimum(log_distances, 1.5),
            self.row_missing_fractions,
            self.row_missing_fractions**8,
            self.is_extrapolated * (1 + log_distances),
        ]
        return means, np.column_stack(features)


def solve_simplex_weights(moments: FloatArray) -> FloatArray:
    """Minimize w @ moments[i] @ w over the simplex, for each of a stack of definite matrices.

    Up to scale this is a linear complementarity problem, which is solved by block principal
    pivoting, with single pivots to ensure termination (Júdice and Pires, 1994).
    """
    count, size, _ = moments.shape
    weights, is_free, active = (
        np.ones((count, size)),
        np.ones((count, size), bool),
        np.arange(count),
    )
    for iteration in range(10 * size):
        free, matrices = is_free[active], moments[active]
        systems = np.where(free[:, None] & free[..., None], matrices, np.eye(size))
        weights[active] = solutions = np.linalg.solve(systems, free[..., None] * 1.0)[..., 0]
        is_violated = np.where(free, solutions < 0, np.matvec(matrices, solutions) < 1 - 1e-9)
        if iteration >= size:
            is_violated &= is_violated.cumsum(axis=1) == 1
        is_free[active] ^= is_violated
        if not len(active := active[is_violated.any(axis=1)]):
            break
    weights = np.maximum(weights, 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _shrink_moments(scatters: FloatArray, counts: FloatArray, priors: FloatArray) -> FloatArray:
    """Return the second moments of groups of errors, shrunk towards rescaled `priors`.

    Each learner's scale has a weaker prior than the correlations, so a large difference in accuracy
    takes effect with few entries.
    """
    counts, threshold = counts[:, None], CONFIG.log_error_threshold
    expected = np.maximum(counts, 1e-9) * view_diagonals(priors)
    logs = np.log((view_diagonals(scatters) + 1e-30) / (expected + 1e-30)) / 2
    excess = logs - (medians := _compute_medians(logs.T)[:, None])
    excess -= excess.clip(-threshold, threshold)
    scales = np.exp(medians + excess * counts / (counts + CONFIG.scale_prior_count))
    prior_scatters = CONFIG.moment_prior_count * priors * scales[:, None] * scales[..., None]
    return np.asarray((scatters + prior_scatters) / (counts[..., None] + CONFIG.moment_prior_count))


class _EntryGroups:
    """The held-out entries, grouped by stratum and column. An entry may be in two strata."""

    def __init__(self, strata: FloatArray, columns: IndexArray, column_count: int) -> None:
        self._shape = len(strata), column_count
        order = np.argsort(columns, kind="stable")
        stratum_indices, positions = np.nonzero(strata[:, order])
        self._entries = order[positions]
        # Errors within a long run are correlated, which reduces the effective sample size.
        run_lengths = np.array([*CONFIG.distance_knots * 2, CONFIG.distance_knots[1]])
        self._weights = strata[stratum_indices, self._entries] / run_lengths[stratum_indices]
        keys = stratum_indices * column_count + columns[self._entries]
        self._starts = np.flatnonzero(np.diff(keys, prepend=-1))
        self._strata, self._columns = np.divmod(keys[self._starts], column_count)
        self._counts = np.add.reduceat(self._weights, self._starts)

    def fit_weights(self, errors: FloatArray) -> FloatArray:
        """Pool the moments hierarchically: all entries, each stratum, and each column within it."""
        (size, count), (stratum_count, column_count) = errors.shape, self._shape
        weighted = errors[:, self._entries] * np.sqrt(self._weights)
        scatters = np.array(
            [np.add.reduceat(weighted * row, self._starts, 1) for row in weighted]
        ).T
        one_hot = (self._strata == np.arange(stratum_count)[:, None]).astype(float)
        pooled = _shrink_moments(
            (one_hot @ scatters.reshape(len(scatters), -1)).reshape(-1, size, size),
            one_hot @ self._counts,
            errors @ errors.T / count,
        )
        by_column = _shrink_moments(scatters, self._counts, pooled[self._strata])
        diagonals = view_diagonals(moments := np.concatenate([pooled, by_column]))
        diagonals *= 1 + CONFIG.stacking_ridge / count + 1e-6
        moments /= diagonals.min(axis=1)[:, None, None] + 1e-20
        diagonals += 1e-9
        solutions = solve_simplex_weights(moments).T
        weights = solutions[:, :stratum_count, None].repeat(column_count, axis=2)
        weights[:, self._strata, self._columns] = solutions[:, stratum_count:]
        return weights


def fit_stacking_weights(
    errors: FloatArray, strata: FloatArray, columns: IndexArray, column_count: int
) -> FloatArray:
    """Return weights of shape (learners, strata, columns), from standardized held-out `errors`.

    A learner that contributes too little to justify its cost gets zero weight everywhere.
    """
    weights, robust_errors = np.zeros((len(errors), len(strata), column_count)), errors
    if not len(columns) or len(errors) == 1:
        return weights + 1 / len(errors)
    groups = _EntryGroups(strata, columns, column_count)
    for _ in range(2):  # Iteratively reweighted least squares.
        current = groups.fit_weights(robust_errors)
        entry_weights = np.einsum("ikj,kj->ij", current[..., columns], strata)
        robust_errors = errors * compute_huber_factors(np.einsum("ij,ij->j", entry_weights, errors))
    counts = np.bincount(columns) + CONFIG.scale_prior_count
    column_weights = np.max([np.bincount(columns, row) / counts for row in entry_weights], axis=1)
    min_overall, min_in_column = CONFIG.min_learner_weights
    importance = np.maximum(
        entry_weights.mean(axis=1) / min_overall, column_weights / min_in_column
    )
    is_kept = importance >= min(1, importance.max())
    weights[is_kept] = groups.fit_weights(robust_errors[is_kept])
    return weights
