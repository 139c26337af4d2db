"""The model of one group of columns: a stacked ensemble, calibrated on held-out entries."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray
from thinrank.core.checks import create_generator
from thinrank.core.progress import report_progress
from thinrank.core.threads import map_parallel
from thinrank.tables.calibration import Calibration
from thinrank.tables.config import CONFIG
from thinrank.tables.extrapolation import (
    ImputedEntries,
    OverlapExtrapolation,
    RunExtrapolation,
    find_validated_distances,
)
from thinrank.tables.holdout import sample_folds
from thinrank.tables.model_selection import (
    BaseLearner,
    predict_entries,
    resume_training,
    train_learners,
)
from thinrank.tables.power_transform import PowerTransform
from thinrank.tables.stacking import fit_stacking_weights


class Holdout(NamedTuple):
    """The ensemble's validation, on which another model can be compared with it."""

    table: FloatArray
    errors: FloatArray
    """Of shape (folds, rows, columns), divided by `scales`. NaN where not held out."""
    scales: FloatArray


@dataclasses.dataclass(frozen=True)
class TableModel:
    """The ensemble of the selected learners."""

    learners: list[BaseLearner]
    weights: FloatArray
    """Of shape (learners, strata, columns)."""
    mean_log_ratios: FloatArray | None
    """The held-out mean of `compute_log_std_ratios`, of shape (learners, strata).

    None if temporal learners have little weight: among mixtures, a smaller `std` does not indicate
    a smaller error.
    """
    bounds: FloatArray
    wide_bounds: FloatArray
    """The lower and upper bounds on the stacked and on the final means, of shape (2, columns)."""
    column_std: FloatArray
    noise_std: FloatArray
    """Of each column, in data units. NaN if no learner models noise."""
    std_factors: FloatArray
    """For each learner, the factor that restores the level of `std` that was calibrated."""
    calibration: Calibration
    extrapolation: OverlapExtrapolation | RunExtrapolation

    @classmethod
    def from_table(
        cls,
        table: FloatArray,
        target_mask: BoolArray,
        bounds: FloatArray,
        periods: tuple[int, ...] | None,
        times: FloatArray,
        seed: int,
    ) -> tuple[Self, Holdout]:
        """Fit the ensemble to a table in which every column has an observed value.

        The holdout imitates `target_mask`, the entries to impute. `bounds` is the result of
        `infer_bounds`, and `periods` is None for independent rows.
        """
        rng, column_count = create_generator(seed, "table"), table.shape[1]
        linear, (narrow_bounds, wide_bounds) = (
            PowerTransform.from_table(table, use_power=False),
            bounds,
        )
        column_means, column_std = linear.mean * linear.scale, linear.std * linear.scale
        scales = np.where(linear.std > 0, column_std, 1)

        # Train the base learners on each fold, and predict its held-out entries.
        masks = sample_folds(target_mask, ~np.isnan(table), periods, rng)
        learners = train_learners(table, masks, linear, periods, rng)
        tables = np.where(masks, np.nan, table)
        row_times = None if periods is None else times
        held_out = predict_entries(learners, tables, masks, narrow_bounds, 0, row_times)
        actual = np.broadcast_to(table, masks.shape)[masks]
        columns, strata = held_out.columns, held_out.compute_strata()

        # Stack them, and drop those without weight.
        errors = (held_out.means - actual) / scales[columns]
        weights = fit_stacking_weights(errors, strata, columns, column_count)
        is_kept = weights.sum(axis=(1, 2)) > 0
        held_out = held_out._replace(means=held_out.means[is_kept], std=held_out.std[is_kept])
        is_temporal = is_kept & [learner.is_temporal for learner in learners]
        temporal_weight = weights[is_temporal].sum(axis=0).mean(axis=1) @ strata.sum(axis=1)
        log_ratios = None
        if temporal_weight > CONFIG.min_temporal_weight * len(columns):
            log_ratios = held_out.compute_log_std_ratios() @ strata.T / (strata.sum(axis=1) + 1e-9)

        # Calibrate on the errors of the stack, and decide which columns may extrapolate.
        extrapolation = (
            OverlapExtrapolation.from_masks(~np.isnan(table), masks)
            if periods is None
            else RunExtrapolation(linear, table, periods, find_validated_distances(held_out))
        )
        means, features = held_out.combine_learners(
            weights[is_kept], log_ratios, scales, extrapolation.max_distances
        )
        errors, is_varying = (means - actual) / scales[columns], linear.std[columns] > 0
        calibration = Calibration.from_errors(
            features[is_varying], columns[is_varying], errors[is_varying], column_count
        )
        holdout = Holdout(table, np.full(masks.shape, np.nan, np.float32), scales)
        holdout.errors[masks] = errors
        scores = (actual - column_means[columns]) / scales[columns]
        may_extrapolate = _find_predictable_columns(errors, scores, columns, column_count) | (
            np.isnan(table).mean(axis=0) > 1 - CONFIG.extrapolation_observed_fraction
        )

        # Continue EM on all entries. That reduces a learner's variance more than its error.
        kept, weights = [*itertools.compress(learners, is_kept)], weights[is_kept]
        learners = resume_training(kept, table, rng)
        before, after = (
            np.log([x.compute_conditional_variances() for x in stage]) for stage in (kept, learners)
        )
        model = cls(
            learners,
            weights,
            log_ratios,
            np.where(may_extrapolate, wide_bounds, narrow_bounds),
            wide_bounds,
            column_std,
            _estimate_noise_std(learners, weights[:, 0], table),
            np.exp((before - after).mean(axis=1) / 2).clip(1, CONFIG.max_std_factor),
            calibration,
            extrapolation,
        )
        return model, holdout

    @property
    def is_temporal(self) -> bool:
        """Whether any selected learner uses the order of the rows."""
        return any(learner.is_temporal for learner in self.learners)

    def impute_entries(
        self, table: FloatArray, target_mask: BoolArray, times: FloatArray
    ) -> Iterator[ImputedEntries]:
        """Yield the entries at `target_mask` by windows of rows, which bounds the memory."""
        is_ordered = isinstance(self.extrapolation, RunExtrapolation)
        overlap = CONFIG.window_overlap if is_ordered else 0
        max_length = max(CONFIG.window_entry_count / table.shape[1], 8 * overlap, 1)
        length = math.ceil(len(table) / max(math.ceil(len(table) / max_length), 1))
        scales = np.where(self.column_std > 0, self.column_std, 1)

        def impute_window(start: int) -> ImputedEntries:
            window = slice(first_row := max(start - overlap, 0), start + length + overlap)
            mask = np.zeros(table[window].shape, bool)
            mask[start - first_row :][:length] = target_mask[start : start + length]
            row_times = times[window] if is_ordered else None
            predictions = predict_entries(
                self.learners, table[None, window], mask[None], self.bounds, first_row, row_times
            )
            rows, columns = np.nonzero(mask)
            means, features = predictions._replace(
                std=predictions.std * self.std_factors[:, None]
            ).combine_learners(
                self.weights, self.mean_log_ratios, scales, self.extrapolation.max_distances
            )
            std = self.calibration.predict_std(features, columns)
            lower, upper = self.bounds[:, columns]
            std = np.minimum(std, (upper - lower) / (2 * scales[columns]) + 1e-30)
            means = means.clip(lower, upper)
            entries = ImputedEntries(first_row + rows, columns, means, std, std, std)
            entries = self.extrapolation.adjust_entries(
                entries, table[window], first_row, predictions
            )
            return entries._replace(means=entries.means.clip(*self.wide_bounds[:, columns]))

        starts = [i for i in range(0, len(table), length or 1) if target_mask[i : i + length].any()]
        for step, batch in enumerate(itertools.batched(starts, 16)):
            report_progress("Imputing windows of rows", 16 * step, len(starts))
            yield from map_parallel(impute_window, batch)


def _estimate_noise_std(
    learners: list[BaseLearner], weights: FloatArray, table: FloatArray
) -> FloatArray:
    """Average the noise of the `learners` that model it, with `weights` for each column."""
    sums, totals = np.zeros((2, table.shape[1]))
    for learner, column_weights in zip(learners, weights + 1e-9, strict=True):
        if (noise_std := learner.estimate_noise_std(table)) is not None:
            sums, totals = sums + column_weights * noise_std, totals + column_weights
    return np.asarray(sums / totals)


def _find_predictable_columns(
    errors: FloatArray, scores: FloatArray, columns: IndexArray, column_count: int
) -> BoolArray:
    """Return where the held-out `errors` are small, and the held-out `scores` are not."""
    counts = np.bincount(columns, minlength=column_count)
    residual, total = (np.bincount(columns, x**2, column_count) for x in (errors, scores))
    reference = np.minimum(total - counts / 4, counts)
    return np.asarray(residual <= CONFIG.extrapolation_error**2 * reference)
