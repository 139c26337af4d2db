"""Regularized matrix factorization by stochastic gradient descent, on U·Σ·Vᵀ with fixed gains Σ.

See Koren, Bell and Volinsky (2009), "Matrix factorization techniques for recommender systems", and
Funk (2006) for fitting one factor at a time. The gains and the initialization are from the post
"Sane Value Decomposition".
"""

import dataclasses
import math
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.errors import DivergenceError
from thinrank.linalg.padding import pad_rows
from thinrank.ratings.checkpoint import Checkpoint
from thinrank.ratings.config import SGD_CONFIG as CONFIG
from thinrank.ratings.epochs import BlockGrid, BlockSchedule, EpochRunner, SGDState
from thinrank.ratings.parameters import AxisParameters, Parameters, add_cold_start_parameters
from thinrank.ratings.partitions import iterate_chunks
from thinrank.ratings.rating_matrix import RatingMatrix

type ProgressCallback = Callable[[int, int | None, float], None]
type EpochSettings = tuple[float, float]
"""A learning rate and a penalty."""


class Factorization(NamedTuple):
    """U, V and the diagonal of Σ."""

    left: FloatArray
    right: FloatArray
    gains: FloatArray


def select_rank(ratings: RatingMatrix) -> int:
    """Return the default rank."""
    is_dense = len(ratings) > CONFIG.dense_rating_count * sum(ratings.shape)
    return min(CONFIG.ranks[is_dense], *ratings.shape)


def _compute_first_gain(ratings: RatingMatrix) -> float:
    """Return the singular value of the constant matrix of the mean score."""
    return ratings.mean * math.sqrt(math.prod(ratings.shape))


def initialize_factors(ratings: RatingMatrix, rank: int, rng: np.random.Generator) -> Factorization:
    """Start the first factor from the row means, and the rest at random: formulas 1 to 8."""
    first_gain, factors = _compute_first_gain(ratings), []
    gains = np.full(rank, math.sqrt(2 * first_gain), np.float32)
    for sums, counts in zip(ratings.sums, ratings.counts, strict=True):
        factor = (rng.random((len(counts), rank), np.float32) - 0.5) * (ratings.mean / gains)
        factor[:, 0] = np.sqrt(sums / counts / first_gain)
        factors.append(factor)
    gains[0] = first_gain
    return Factorization(factors[0], factors[1], gains)


def _compute_residuals(
    entries: FloatArray, model: Factorization, components: slice = slice(None)
) -> FloatArray:
    left, right, gains = (array[..., components] for array in model)
    predictions = np.einsum("ik,ik,k->i", left[entries["user"]], right[entries["item"]], gains)
    return np.asarray(entries["value"] - predictions)


def _compute_rmse(
    entries: FloatArray, model: Factorization, components: slice = slice(None)
) -> float:
    residuals = _compute_residuals(entries, model, components)
    return math.sqrt(np.mean(np.square(residuals, dtype=float)))


def _build_parameters(ratings: RatingMatrix, model: Factorization, noise_std: float) -> Parameters:
    """Absorb the gains into the factors, and give every row the same noise."""
    users, items = (
        AxisParameters(
            factor[:, : len(model.gains)] * np.sqrt(model.gains),
            np.full(len(factor), noise_std),
            np.zeros(len(factor)),
        )
        for factor in model[:2]
    )
    return add_cold_start_parameters(users, items, ratings.counts)


class _JointOptimizer:
    """Updates all factors together, with a step size for each row and rollback on divergence."""

    STATE = "factors", "rmse", "_training_mse"

    def __init__(
        self, ratings: RatingMatrix, initial: Factorization, runner: EpochRunner, *, shrink: bool
    ) -> None:
        self._runner, self._training_mse = runner, math.inf
        self._factor_settings = pad_rows(np.zeros((3, len(initial.gains)), np.float32))
        gains, rate_multipliers, decay_targets = self._factor_settings
        gains[: len(initial.gains)] = initial.gains
        decay_targets[0] = math.sqrt(ratings.mean / initial.gains[0])
        self.model = Factorization(pad_rows(initial.left), pad_rows(initial.right), gains)
        for factor, counts in zip(self.model[:2], ratings.counts, strict=True):
            shrinkage = shrink * CONFIG.shrinkage_count / (counts + CONFIG.shrinkage_count)
            factor[:, 0] += shrinkage * (decay_targets[0] - factor[:, 0])
        # The other factors scale with the first factor's residual, so their steps must too.
        sample, first = runner.sample_ratings(CONFIG.holdout_count), slice(1)
        self.rmse = self._scale = max(_compute_rmse(sample, self.model, first), CONFIG.min_rmse)
        for factor in self.model[:2]:
            factor[:, 1:] *= min(self._scale / CONFIG.reference_rmse, 1) ** 0.5
        if len(runner.holdout):
            self.rmse = max(_compute_rmse(runner.holdout, self.model, first), CONFIG.min_rmse)
        rate_multipliers[:], rate_multipliers[0] = 1 / self._scale, CONFIG.first_factor_rate
        exponents = -np.array(CONFIG.count_exponents, np.float32)
        self._row_scales = [counts[:, None].astype("f") ** exponents for counts in ratings.counts]

    @property
    def factors(self) -> list[FloatArray]:
        return [self.model.left, self.model.right]

    @factors.setter
    def factors(self, factors: list[FloatArray]) -> None:
        self.model.left[:], self.model.right[:] = factors  # In place, to keep their alignment.

    def _build_state(self, rate: float, penalty: float) -> SGDState:
        limits = np.array([np.inf, self._scale / 2], np.float32)  # Weight decay cannot overshoot.
        rates = np.array([rate, rate * penalty], np.float32)
        by_user, by_item = (np.minimum(scales * rates, limits) for scales in self._row_scales)
        return SGDState(self.model.left, self.model.right, by_user, by_item, self._factor_settings)

    def try_epoch(self, settings: EpochSettings, replay: Sequence[EpochSettings] = ()) -> bool:
        """Run one epoch and return True, or roll it back if it diverges.

        It begins with one pass over the held-out ratings for each element of `replay`.
        """
        holdout, (left, right, _) = self._runner.holdout, self.model
        backup, (mse_ratio, rmse_ratio) = [left.copy(), right.copy()], CONFIG.rollback_ratios
        for earlier in replay:
            self._runner.schedule.run_block(holdout, self._build_state(*earlier))
        mse = self._runner.run_epoch(self._build_state(*settings))
        rmse = _compute_rmse(holdout, self.model) if len(holdout) else math.sqrt(mse)
        is_stable = (
            mse < mse_ratio * min(self._training_mse, 2 * self._scale**2) + 1e-12
            and rmse < rmse_ratio * max(self._scale, self.rmse)
            and bool(np.isfinite(left.sum() + right.sum()))
        )
        if is_stable:
            self._training_mse, self.rmse = mse, rmse
        else:
            self.factors = backup
        return is_stable


@dataclasses.dataclass
class _PlateauScheduler:
    """Reduces the learning rate when the RMSE plateaus, and decides when to stop."""

    rmse: float
    rate: float = CONFIG.initial_rate
    epoch: int = 0
    history: list[EpochSettings] = dataclasses.field(default_factory=list)
    is_converged: bool = False

    def record_epoch(self, settings: EpochSettings, rmse: float, *, has_holdout: bool) -> None:
        self.history.append(settings)
        gain = 1 if has_holdout else CONFIG.training_error_gain
        improvement, self.rmse = gain * (1 - rmse / (self.rmse or math.ulp(1))), rmse
        self.is_converged = (
            improvement < CONFIG.stop_threshold
            and gain * self.rate < CONFIG.final_rate_fraction * CONFIG.initial_rate
        )
        if improvement < CONFIG.decay_threshold and (self.epoch > 1 or has_holdout):
            self.rate *= CONFIG.rate_decay


def fit_jointly(
    ratings: RatingMatrix,
    initial: Factorization,
    penalty: float | None,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
    checkpoint: Checkpoint,
) -> tuple[Parameters, int]:
    """Train all factors at once, with early stopping. Return the parameters and the epoch count."""
    has_holdout = penalty is None and len(ratings) >= CONFIG.min_ratings_for_holdout
    fraction = np.clip(CONFIG.holdout_count / len(ratings), *CONFIG.holdout_fractions) * has_holdout
    runner = ratings.build_epoch_runner(
        BlockSchedule.from_counts(ratings.counts, fraction, rng, allow_repeats=penalty is not None)
    )
    optimizer = _JointOptimizer(ratings, initial, runner, shrink=penalty != 0)
    scheduler = _PlateauScheduler(initial_rmse := optimizer.rmse)
    checkpoint.register_state((scheduler, [*vars(scheduler)]), (optimizer, optimizer.STATE))
    while not scheduler.is_converged and scheduler.epoch < CONFIG.max_epochs:
        scheduler.epoch += 1
        decay = (scheduler.rate / CONFIG.initial_rate) ** CONFIG.penalty_decay_exponent
        noise = scheduler.rmse * decay if has_holdout else initial_rmse
        settings = (
            scheduler.rate,
            CONFIG.penalty_coefficient * noise if penalty is None else penalty,
        )
        if not optimizer.try_epoch(settings):
            scheduler.rate /= 2
            continue
        scheduler.record_epoch(settings, optimizer.rmse, has_holdout=has_holdout)
        checkpoint.save_state(force=scheduler.is_converged)
        report_progress(scheduler.epoch, None, scheduler.rmse)
    if has_holdout and (history := scheduler.history):  # Train on the held-out ratings too.
        optimizer.try_epoch(history[-1], replay=history[len(history) // 3 :])
    # The training RMSE is optimistic, so without a holdout the noise is the scores' own std.
    noise_std = scheduler.rmse if has_holdout else ratings.std
    model = optimizer.model._replace(gains=initial.gains)
    return _build_parameters(ratings, model, noise_std), scheduler.epoch


def _subtract_component(grid: BlockGrid, model: Factorization, index: int) -> None:
    for entries in (grid.ratings[chunk] for chunk in iterate_chunks(len(grid.ratings))):
        entries["value"] = _compute_residuals(entries, model, slice(index, index + 1))


def fit_sequentially(
    ratings: RatingMatrix,
    initial: Factorization,
    learning_rate: float,
    penalty: float | None,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
    checkpoint: Checkpoint,
) -> tuple[Parameters, int]:
    """Train each factor at a fixed rate, on the residual of the earlier ones (deflation)."""
    schedule = BlockSchedule.from_counts(ratings.counts, 0, rng, allow_repeats=True)
    runner, (min_epochs, tolerance) = ratings.build_epoch_runner(schedule), CONFIG.sequential_stop
    state = types.SimpleNamespace(
        rank=0, epoch_count=0, left=initial.left.copy(), right=initial.right.copy()
    )
    checkpoint.register_state((state, [*vars(state)]))
    left, right, gains = model = Factorization(state.left, state.right, initial.gains)
    for index in range(state.rank):
        runner.grids.map_partitions(_subtract_component, model=model, index=index)
    for index in range(state.rank, len(gains)):
        rate, mse = learning_rate if index else 1 / _compute_first_gain(ratings), math.inf
        decay = rate * (CONFIG.sequential_penalty if penalty is None else penalty) * (index > 0)
        component = SGDState(
            pad_rows(left[:, [index]]),
            pad_rows(right[:, [index]]),
            np.full((len(left), 2), [rate, decay], np.float32),
            np.full((len(right), 2), [rate, decay], np.float32),
            pad_rows(np.array([[gains[index]], [1], [0]], np.float32)),
        )
        for epoch in range(CONFIG.max_epochs):
            previous_mse, mse = mse, runner.run_epoch(component)
            if not mse < 1e3:  # Scores are from 1 to 5.
                raise DivergenceError(
                    f"Gradient descent diverged with learning_rate={learning_rate:g}; lower it, or "
                    "omit it to use an adaptive rate."
                )
            state.epoch_count += 1
            report_progress(state.epoch_count, None, math.sqrt(mse))
            if epoch >= min_epochs and abs(previous_mse - mse) <= tolerance * mse:
                break
        left[:, index], right[:, index] = component.left[:, 0], component.right[:, 0]
        state.rank += 1
        checkpoint.save_state(force=state.rank == len(gains))
        runner.grids.map_partitions(_subtract_component, model=model, index=index)
    return _build_parameters(ratings, model, ratings.std), state.epoch_count
