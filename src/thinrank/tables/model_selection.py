"""The base learners of the ensemble: which ones a table gets, and their predictions.

Each learner is a stack of models, one for each fold. The time of a small table is in Python's
overhead, which does not grow with the stack.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_rms,
    replace_nan_with_zero,
)
from thinrank.core.threads import map_parallel
from thinrank.tables.autoregression import VectorAutoregression
from thinrank.tables.config import CONFIG
from thinrank.tables.covariance import view_diagonals
from thinrank.tables.mixture_selection import (
    list_component_counts,
    sample_nonempty_rows,
    train_mixtures,
)
from thinrank.tables.power_transform import PowerTransform
from thinrank.tables.seasonality import compute_distances_to_observed
from thinrank.tables.splines import SplineInterpolator
from thinrank.tables.stacking import BasePredictions
from thinrank.tables.student_t_mixture import StudentTMixture

type _Model = StudentTMixture | VectorAutoregression | SplineInterpolator
type _Job = Callable[[np.random.Generator], list[BaseLearner]]


@dataclasses.dataclass(frozen=True)
class BaseLearner:
    """A stack of models of standard scores, with the transform from the data to those scores."""

    transform: PowerTransform
    model: _Model

    @property
    def is_temporal(self) -> bool:
        """Whether the model uses the order of the rows."""
        return not isinstance(self.model, StudentTMixture)

    @property
    def direction(self) -> int:
        """1 for a forward autoregression, -1 for a time-reversed one, and 0 for other models."""
        if not isinstance(self.model, VectorAutoregression):
            return 0
        return -1 if self.model.is_reversed[0] else 1

    def compute_scores(self, tables: FloatArray) -> FloatArray:
        """Return a table of scores for each model, from as many `tables` or from a stack of one."""
        scores = self.transform.compute_scores(tables)
        if isinstance(self.model, SplineInterpolator):
            return scores
        return np.broadcast_to(scores, (len(self.model.noise_variances), *scores.shape[1:]))

    def compute_conditional_variances(self) -> FloatArray:
        """Return the variance of each column's scores given all other entries, under the model."""
        if isinstance(self.model, SplineInterpolator):
            return np.ones(len(self.transform.std))
        if isinstance(self.model, VectorAutoregression):
            precisions = np.add(*self.model.lag_one_precision[:2])
        else:
            precisions = view_diagonals(self.model.precisions)
        return np.asarray((1 / precisions).mean(axis=(0, 1)))

    def estimate_noise_std(self, table: FloatArray) -> FloatArray | None:
        """Return the standard deviation of each column's noise, if the model has such a term."""
        if isinstance(self.model, SplineInterpolator):
            return None
        variances = self.model.noise_variances.mean(axis=0)
        variances = np.minimum(variances, self.compute_conditional_variances())
        scores = self.transform.compute_scores(table[:: len(table) // 1000 + 1])
        _, std = self.transform.invert_scores(
            replace_nan_with_zero(scores),
            np.broadcast_to(variances, scores.shape),
            np.arange(len(variances)),
        )
        return compute_rms(std.T)


def _batch_learners(learners: list[BaseLearner], table_size: int) -> list[list[BaseLearner]]:
    """Split `learners` into parallel jobs. The autoregressions of a small table share one."""
    batches: list[list[BaseLearner]] = []
    is_small = table_size <= CONFIG.max_batched_entries
    for is_joined, group in itertools.groupby(learners, lambda x: is_small and x.direction != 0):
        members = [*group]
        batches += [members] if is_joined else [[learner] for learner in members]
    return batches


def _join_batch(batch: list[BaseLearner], tables: FloatArray) -> tuple[_Model, FloatArray]:
    """Return one stack of the models in `batch`, and its scores."""
    if len(batch) == 1:
        return batch[0].model, batch[0].compute_scores(tables)
    models = [x.model for x in batch if isinstance(x.model, VectorAutoregression)]
    scores = np.concatenate([learner.compute_scores(tables) for learner in batch])
    return VectorAutoregression.concatenate_stacks(models), scores


def _train_batch(
    batch: list[BaseLearner], tables: FloatArray, iterations: int, rng: np.random.Generator
) -> list[BaseLearner]:
    """Run `iterations` more EM iterations on `tables`."""
    model, scores = _join_batch(batch, tables)
    if isinstance(model, SplineInterpolator):
        return batch
    if isinstance(model, VectorAutoregression):
        model = model.run_em(scores, iterations, rng)
    else:
        model = model.run_em(scores[:, sample_nonempty_rows(scores[0])], iterations)
    size = len(scores) // len(batch)
    return [
        BaseLearner(learner.transform, model.select_models(slice(i * size, (i + 1) * size)))
        for i, learner in enumerate(batch)
    ]


def _run_jobs(jobs: list[_Job], rng: np.random.Generator) -> list[BaseLearner]:
    """Run the `jobs` in parallel, each with its own random stream."""
    generators = rng.spawn(len(jobs))
    results = map_parallel(lambda i: jobs[i](generators[i]), range(len(jobs)))
    return [learner for learners in results for learner in learners]


def _count_autoregression_iterations(tables: FloatArray) -> int:
    """Return the EM iterations. EM converges more slowly if there are long runs."""
    is_in_long_run = compute_distances_to_observed(np.isnan(tables)) > CONFIG.long_run_distance
    count = CONFIG.interpolate_iterations(CONFIG.autoregression_iteration_range, tables[0].size)
    count += CONFIG.long_run_iterations * is_in_long_run.mean()
    return min(round(float(count)), CONFIG.max_iterations)


def train_learners(
    table: FloatArray,
    holdout_masks: BoolArray,
    linear: PowerTransform,
    periods: tuple[int, ...] | None,
    rng: np.random.Generator,
) -> list[BaseLearner]:
    """Fit the base learners to each fold of `table`. `periods` is None for independent rows."""
    power, counts = PowerTransform.from_table(table, use_power=True), list_component_counts(table)
    transforms = [linear] if power.is_linear else [power, linear]

    def fit_mixtures(
        transform: PowerTransform, counts: list[int], rng: np.random.Generator
    ) -> list[BaseLearner]:
        models = train_mixtures(transform.compute_scores(table), holdout_masks, counts, rng)
        return [BaseLearner(transform, model) for model in models]

    if periods is None:
        return _run_jobs([functools.partial(fit_mixtures, x, counts) for x in transforms], rng)
    # The errors of forward and time-reversed models differ, so that averaging reduces them.
    tables, autoregressions = np.where(holdout_masks, np.nan, table), []
    for is_reversed, transform in (False, transforms[0]), *((True, x) for x in transforms):
        scores = transform.compute_scores(tables)
        model = VectorAutoregression.from_scores(scores, periods, is_reversed)
        autoregressions.append(BaseLearner(transform, model))
    iterations = _count_autoregression_iterations(tables)
    jobs: list[_Job] = [functools.partial(fit_mixtures, transforms[0], counts[1:2] or counts)]
    for batch in _batch_learners(autoregressions, table.size):
        jobs.append(functools.partial(_train_batch, batch, tables, iterations))
    splines = [BaseLearner(linear, SplineInterpolator(is_cubic)) for is_cubic in (False, True)]
    return _run_jobs(jobs, rng) + splines


def resume_training(
    learners: list[BaseLearner], table: FloatArray, rng: np.random.Generator
) -> list[BaseLearner]:
    """Continue EM on all entries of `table`, for a third as many iterations again."""
    jobs: list[_Job] = []
    for batch in _batch_learners(learners, table.size):
        model = batch[0].model
        iterations = max(model.iterations // 3, 2)
        if isinstance(model, StudentTMixture) and model.component_count > 1:
            iterations = CONFIG.component_iterations // 2
        elif isinstance(model, StudentTMixture):  # The folds' copies would converge to one model.
            batch[0] = BaseLearner(batch[0].transform, model.select_models(slice(1)))
        jobs.append(functools.partial(_train_batch, batch, table[None], iterations))
    return _run_jobs(jobs, rng)


def _predict_batch(
    batch: list[BaseLearner],
    tables: FloatArray,
    entries: tuple[IndexArray, ...],
    first_row: int,
    times: FloatArray | None,
) -> list[FloatArray]:
    """Return each learner's means and standard deviations at `entries`, in data units."""
    model, scores = _join_batch(batch, tables)
    if isinstance(model, SplineInterpolator):
        assert times is not None
        moments = model.predict(scores, times)
    elif isinstance(model, VectorAutoregression):
        moments = model.predict(scores, first_row)
    else:
        chunks = [model.predict(scores[:, i : i + 1024]) for i in range(0, scores.shape[1], 1024)]
        means, variances = (np.concatenate(x, axis=1) for x in zip(*chunks, strict=True))
        moments = means, variances
    # If the models of a stack share one table, their predictions are averaged.
    shape = len(batch), -1, *tables.shape
    folds, rows, columns = entries
    means, variances = (array.reshape(shape)[:, :, folds, rows, columns] for array in moments)
    return [
        np.mean(learner.transform.invert_scores(means[i], variances[i], columns), axis=1)
        for i, learner in enumerate(batch)
    ]


def predict_entries(
    learners: list[BaseLearner],
    tables: FloatArray,
    target_masks: BoolArray,
    bounds: FloatArray,
    first_row: int,
    times: FloatArray | None,
) -> BasePredictions:
    """Return every learner's predictions at `target_masks`, clipped to `bounds`.

    `tables` is a stack with a table for each fold, or with one for all folds. `first_row` is the
    index of its first row in the whole series, and `times` is None for independent rows.
    """
    entries, missing_masks = np.nonzero(target_masks), np.isnan(tables)
    folds, rows, columns = entries
    outputs = map_parallel(
        lambda batch: _predict_batch(batch, tables, entries, first_row, times),
        _batch_learners(learners, tables[0].size),
    )
    means, std = np.swapaxes([*itertools.chain(*outputs)], 0, 1)
    distances, is_extrapolated = np.ones(len(rows)), np.zeros(len(rows), bool)
    if times is not None:
        distances = compute_distances_to_observed(missing_masks)[entries]
        directions = [learner.direction for learner in learners]
        for direction, steps in (1, rows), (-1, tables.shape[1] - 1 - rows):
            # An autoregression cannot predict entries before a column's first observed value, but
            # one in the opposite direction can.
            is_leading = steps < missing_masks[:, ::direction].argmin(axis=1)[folds, columns]
            is_extrapolated |= is_leading
            if -direction in directions and is_leading.any():
                opposite_means = means[directions.index(-direction), is_leading]
                means[np.ix_(np.equal(directions, direction), is_leading)] = opposite_means
    return BasePredictions(
        means.clip(*bounds[:, columns]),
        std,
        columns,
        distances,
        missing_masks.mean(axis=2)[folds, rows],
        is_extrapolated,
    )
