"""The mixture models of a table, from the simplest to the most flexible.

Each is initialized by the previous one. As in successive halving (Jamieson and Talwalkar, 2016), it
gets its full budget of iterations only if the first few reduce the held-out error of the ensemble.
"""

import dataclasses

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.tables.config import CONFIG
from thinrank.tables.stacking import compute_huber_factors
from thinrank.tables.student_t_mixture import StudentTMixture


def sample_nonempty_rows(table: FloatArray) -> IndexArray:
    """Return the indices of at most `max_mixture_rows` nonempty rows, evenly spaced."""
    rows = np.flatnonzero(~np.isnan(table).all(axis=1))
    count = min(len(rows), CONFIG.max_mixture_rows)
    return np.asarray(rows[np.arange(count) * len(rows) // count])


def list_component_counts(table: FloatArray) -> list[int]:
    """Return the mixture sizes that `table` has enough rows for, within the limit on work."""
    row_count = len(sample_nonempty_rows(table))
    max_count = min(
        row_count / CONFIG.min_component_rows,
        CONFIG.max_mixture_work / row_count / table.shape[1] ** 2,
    )
    return [count for count in CONFIG.component_counts if count <= max_count]


class _Ensemble:
    """The accepted models, and the held-out errors of their greedy convex combination."""

    def __init__(
        self, model: StudentTMixture, scores: FloatArray, holdout_masks: BoolArray, rows: FloatArray
    ) -> None:
        self.models, self._rows, self._holdout_masks = [model], rows, holdout_masks
        self._actual = np.broadcast_to(scores, rows.shape)[holdout_masks]
        self._is_screening = len(self._actual) >= CONFIG.min_screening_count
        self._errors = self._compute_errors(model) if self._is_screening else self._actual

    def _compute_errors(self, model: StudentTMixture) -> FloatArray:
        return np.asarray(model.predict_means(self._rows)[self._holdout_masks] - self._actual)

    def _blend_errors(self, model: StudentTMixture) -> float:
        """Add `model` to the combination, and return the relative reduction of the Huber loss."""
        step = self._compute_errors(model) - self._errors
        factors = compute_huber_factors(self._errors + step / 2)
        errors, direction = self._errors * factors, step * factors
        weight = np.clip(-(errors @ direction) / (direction @ direction + 1e-30), 0, 1)
        self._errors = self._errors + weight * step
        return float(1 - np.sum((errors + weight * direction) ** 2) / (errors @ errors + 1e-30))

    def train_candidate(self, model: StudentTMixture, iterations: int) -> StudentTMixture | None:
        """Run EM, unless the first iterations show that `model` would add nothing."""
        if self._is_screening:
            model = model.run_em(self._rows, count := min(CONFIG.screening_iterations, iterations))
            # The gain of an irrelevant model times the entry count is about χ² with one dof.
            if self._blend_errors(model) < max(CONFIG.min_screening_gain, 4 / len(self._actual)):
                return None
            iterations -= count
        return model.run_em(self._rows, iterations)


def _count_iterations(rows: FloatArray) -> int:
    """Return the EM iterations for a stack of tables, within the limit on work."""
    min_iterations = CONFIG.interpolate_iterations(CONFIG.mixture_iteration_range, rows[0].size)
    missing_counts, column_count = np.isnan(rows[0]).sum(axis=1), rows.shape[2]
    observed_counts = column_count - missing_counts
    required = min_iterations / (observed_counts.mean() / column_count) ** 1.5
    work = min(np.sum(missing_counts**3.0), np.sum(observed_counts**3.0))
    budget = CONFIG.max_conditioning_work / (work + 1)
    return round(min(required, CONFIG.max_iterations, max(budget, min_iterations / 2)))


def train_mixtures(
    scores: FloatArray,
    holdout_masks: BoolArray,
    component_counts: list[int],
    rng: np.random.Generator,
) -> list[StudentTMixture]:
    """Fit a robust factor model, a full-covariance model and mixtures, to each fold of `scores`."""
    indices, column_count = sample_nonempty_rows(scores), scores.shape[1]
    scores, holdout_masks = scores[indices], holdout_masks[:, indices]
    rows = np.where(holdout_masks, np.nan, scores)
    iterations, prior_rows = _count_iterations(rows), CONFIG.mixture_prior_rows * column_count
    identity = np.tile(np.eye(column_count), (len(rows), 1, 1))
    model = StudentTMixture.from_precision(identity).run_em(rows, iterations)
    robust_model = dataclasses.replace(model, is_robust=True).run_em(rows, min(iterations // 3, 4))
    ensemble = _Ensemble(robust_model, scores, holdout_masks, rows)

    model = dataclasses.replace(model, shrinkage=prior_rows / (prior_rows + len(scores)))
    full_model = ensemble.train_candidate(model, iterations // 2)
    # Screening precedes the ridge regressions, so it says nothing about them.
    regressed = (full_model or model).regress_sparse_columns(rows)
    if regressed is not model:
        ensemble.models.append(regressed)
    for count in component_counts:
        initial = regressed.split_component(rows, count, rng)
        if not (mixture := ensemble.train_candidate(initial, CONFIG.component_iterations)):
            break
        ensemble.models.append(mixture)
    return ensemble.models
