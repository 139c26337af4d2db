"""Belief propagation with a growing rank: the schedule of `message_passing`'s sweeps.

The priors shrink redundant components to zero, so rank growth continues until one is redundant.
"""

import contextlib
import math

import numpy as np

from thinrank.core.arrays import BoolArray
from thinrank.core.progress import report_progress
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.measurement_model import count_model_dof
from thinrank.solvers.sparse.config import BELIEF_PROPAGATION_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit, create_zero_fit
from thinrank.solvers.sparse.message_passing import MessagePassingState


class _Schedule:
    """Decides after each sweep whether to add components, to continue, or to stop."""

    def __init__(
        self,
        entries: SparseObservations,
        rank: int | None,
        mse_tolerance: float,
        max_dof_fraction: float,
    ) -> None:
        self._entries, self._mse_tolerance = entries, mse_tolerance
        # One more than the highest rank that has fewer degrees of freedom than the limit.
        dofs = count_model_dof(np.arange(1, min(*entries.shape, CONFIG.max_rank)), entries.shape)
        self.max_rank = rank or 1 + int(np.count_nonzero(dofs < max_dof_fraction * len(entries)))
        self.max_direct_rank = max(
            CONFIG.max_direct_rank, math.sqrt(CONFIG.max_direct_work / len(entries))
        )
        self._reset_progress()

    def _reset_progress(self) -> None:
        self._sweep_count, self._stalled_sweep_count = 0, 0
        self._min_mse, self._previous_mse, self._min_count = math.inf, math.inf, self.max_rank

    def _has_stalled(self, mse: float, significant_count: int) -> bool:
        """Record a sweep. It is progress if the MSE falls, or a spurious component vanishes."""
        min_mse = self._mse_tolerance / CONFIG.min_component_ratio
        has_progress = min_mse < mse < CONFIG.progress_ratio * self._min_mse
        has_progress |= significant_count < self._min_count
        self._stalled_sweep_count = 0 if has_progress else self._stalled_sweep_count + 1
        self._sweep_count, self._min_mse = self._sweep_count + 1, min(self._min_mse, mse)
        if self._sweep_count > CONFIG.warmup_sweeps:
            self._min_count = min(self._min_count, significant_count)
        next_dof = count_model_dof(significant_count + 1, self._entries.shape)
        is_undersampled = len(self._entries) < CONFIG.low_oversampling * next_dof
        return self._stalled_sweep_count >= CONFIG.max_stalled_sweeps[int(is_undersampled)]

    def advance_state(self, state: MessagePassingState, is_significant: BoolArray) -> bool:
        """Add components to `state` if it needs them. Return whether to sweep again."""
        mse, snrs = state.typical_holdout_mse, state.component_snrs
        has_stalled = self._has_stalled(mse, int(is_significant.sum()))
        is_warm = self._sweep_count >= CONFIG.warmup_sweeps
        is_saturated = is_significant.all() and (has_stalled or (is_warm and snrs.min() > 1))
        if state.is_iterative and is_warm:
            is_saturated |= np.quantile(snrs, 0.25) > CONFIG.iterative_growth_snr
            has_stalled |= CONFIG.iterative_progress_ratio < mse / self._previous_mse < 1
        self._previous_mse = mse
        if state.rank >= self.max_rank or not is_saturated:
            return not has_stalled
        # An iterative sweep costs the same at any rank within one SIMD vector of 32 components.
        step = 32 - state.rank % 32 if self.max_direct_rank < 32 else min(state.rank, 32)
        state.add_components(min(step, self.max_rank - state.rank))
        self._reset_progress()
        return True


def fit_belief_propagation(
    entries: SparseObservations,
    rank: int | None,
    mse_tolerance: float,
    rng: np.random.Generator,
    *,
    min_noise_variance: float = 0,
    start: FactoredFit | None = None,
    max_sweeps: int | None = None,
    max_dof_fraction: float = 1,
) -> FactoredFit:
    """Fit entries of unit mean square, until the MSE is `mse_tolerance` or the holdout MSE stalls.

    If `rank` is None, it grows while all components are significant, until its degrees of freedom
    exceed `max_dof_fraction` of the entries.
    A `start` must not have a higher rank than a given `rank`.
    """
    schedule = _Schedule(entries, rank, mse_tolerance, max_dof_fraction)
    state = MessagePassingState(entries, min_noise_variance, rng)
    if start is not None:
        state.initialize_from_fit(start)
    if (count := rank or state.rank or min(CONFIG.initial_rank, schedule.max_rank)) > state.rank:
        state.add_components(count - state.rank)
    best = latest = create_zero_fit(entries, "belief_propagation")
    score = best_score = math.inf
    for sweeps in range(1, (max_sweeps or CONFIG.max_sweeps) + 1):
        report_progress(f"Belief propagation at rank {state.rank}", sweeps)
        is_inexact = state.typical_holdout_mse > CONFIG.min_iterative_mse
        try:
            state.run_sweep(is_iterative=state.rank > schedule.max_direct_rank and is_inexact)
        except np.linalg.LinAlgError:  # The components have become linearly dependent.
            return best._replace(iterations=sweeps)
        is_significant = state.find_significant_components(mse_tolerance)
        if state.training_mse <= 2 * mse_tolerance:
            fit = state.extract_fit(is_significant)
            if fit.compute_mse(entries) <= mse_tolerance:
                return fit._replace(iterations=sweeps, is_exact=True)
        latest = state.extract_fit(is_significant | (rank is not None))
        if start is not None and sweeps <= 2 * CONFIG.warmup_sweeps:
            continue  # `start` was fitted to every entry, so the holdout errors are still biased.
        if (score := state.typical_holdout_mse * state.holdout_mse) < best_score:
            best, best_score = latest, score
        if not schedule.advance_state(state, is_significant):
            break
    if not score <= CONFIG.max_score_ratio * best_score:
        latest = best
    if latest.is_approximate and state.is_coherent():
        # Diagonal covariances understate the holdout errors of the entries that dominate.
        with contextlib.suppress(np.linalg.LinAlgError):
            for _ in range(CONFIG.final_direct_sweeps):
                state.run_sweep(is_iterative=False)
            is_significant = state.find_significant_components(mse_tolerance)
            latest = state.extract_fit(is_significant | (rank is not None))
    return latest._replace(iterations=sweeps)
