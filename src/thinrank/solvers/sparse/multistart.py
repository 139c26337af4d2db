"""Multistart variable projection, for masks that give least squares many local minima.

Stopping when the best minimum recurs follows Hong and Fitzgibbon (2015).
"""

import numpy as np

from thinrank.core.noise import add_noise
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.sparse.belief_propagation import fit_belief_propagation
from thinrank.solvers.sparse.config import VARIABLE_PROJECTION_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit
from thinrank.solvers.sparse.variable_projection import fit_variable_projection

# A heuristic cost model: Python's overhead per CG iteration in entries, and a step in iterations.
_CALL_COST, _STEP_COST = 15_000, 10


class Multistart:
    """Descents on entries of unit mean square. None should begin once `budget` is negative."""

    def __init__(
        self, entries: SparseObservations, mse_tolerance: float, rng: np.random.Generator
    ) -> None:
        self.entries, self.mse_tolerance, self.rng = entries, mse_tolerance, rng
        self.budget, self.iterations = CONFIG.work_budget, 0

    def run_descent(self, start: FactoredFit, stall_tolerance: float) -> FactoredFit:
        """Run variable projection from `start`, and charge both to the budget."""
        fit = fit_variable_projection(self.entries, start, self.mse_tolerance, stall_tolerance)
        steps = start.iterations + fit.iterations
        self.iterations += steps
        iteration_cost = len(self.entries) * (1 + start.rank // 16) + _CALL_COST
        self.budget -= (fit.cg_iterations + _STEP_COST * steps) * iteration_cost
        return fit

    def draw_start(self, rank: int) -> FactoredFit:
        """Draw Gaussian factors whose product has unit mean square."""
        left, right = (
            add_noise(np.zeros((length, rank), self.entries.values.dtype), rank**-0.25, self.rng)
            for length in self.entries.shape
        )
        return FactoredFit(left, right)

    def find_best_minimum(
        self, first: FactoredFit, stall_tolerance: float, start_count_range: tuple[int, int]
    ) -> FactoredFit:
        """Restart after the descent `first`, until a fit is exact or the best minimum recurs."""
        best, mses, (min_count, max_count) = first, [first.mse], start_count_range
        for count in range(1, max_count):
            has_recurred = sum(mse < CONFIG.same_minimum_ratio * best.mse for mse in mses) > 1
            if best.is_exact or (has_recurred and count >= min_count) or self.budget < 0:
                break
            # Belief propagation starts closer, but tends to reach the same minimum every time.
            start = (
                self.draw_start(first.rank)
                if count % 2
                else fit_belief_propagation(self.entries, first.rank, self.mse_tolerance, self.rng)
            )
            latest = self.run_descent(
                start if start.rank else self.draw_start(first.rank), stall_tolerance
            )
            best = min(best, latest, key=lambda fit: fit.mse)
            mses.append(latest.mse)
        return best
