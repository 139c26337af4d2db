"""Rank growth by Gauss-Newton, for masks whose short cycles can mislead belief propagation."""

import math

import numpy as np

from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.operators import Entries
from thinrank.solvers.dense.gauss_newton import grow_rank
from thinrank.solvers.dense.jacobian import compute_balanced_factors
from thinrank.solvers.measurement_model import (
    MeasurementModel,
    compute_rank_criterion,
    count_model_dof,
    is_large,
)
from thinrank.solvers.sparse.belief_propagation import fit_belief_propagation
from thinrank.solvers.sparse.config import AUTO_CONFIG as CONFIG
from thinrank.solvers.sparse.continuation import fit_by_continuation, needs_continuation
from thinrank.solvers.sparse.fit import FactoredFit
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.multistart import Multistart
from thinrank.solvers.sparse.refinement import refine_to_exact

_STALL_TOLERANCE = 3e-3  # Loose, since belief propagation refines an inexact candidate.


def _grow_rank_dense(
    entries: SparseObservations, rank: int | None, mse_tolerance: float
) -> FactoredFit:
    """Run the greedy rank growth of the dense solver."""
    rows, dense = entries.rows, np.full(entries.shape, np.nan, entries.values.dtype)
    dense[entries.compute_coordinates()] = entries.values
    model = MeasurementModel(Entries.varying(entries.shape, 1.0), 0.0, math.sqrt(mse_tolerance))
    batch = model.whiten_batch(dense.reshape(1, -1))
    fit = grow_rank(model, batch, rank)
    factors = compute_balanced_factors(fit.matrices * batch.scale, fit.rank[0])[0]
    # The dense solver calls no fit exact without residual degrees of freedom, but at the lowest
    # rank such a fit is still the best estimate.
    is_interpolating = fit.rank[0] == (rank or 1) and fit.noise_variance[0] < mse_tolerance * len(
        entries
    )
    return FactoredFit(
        factors[: len(rows)],
        factors[len(rows) :].conj(),
        int(fit.iterations[0]),
        is_exact=bool(fit.is_exact[0] or is_interpolating),
        solver="gauss_newton",
    )


def _grow_rank_multistart(multistart: Multistart, ranks: range) -> FactoredFit:
    """Increase the rank until a fit is exact, or the rank criterion stops improving."""
    entries, candidates = multistart.entries, []
    for rank in ranks:
        fit = multistart.run_descent(multistart.draw_start(rank), _STALL_TOLERANCE)
        fit = multistart.find_best_minimum(fit, _STALL_TOLERANCE, CONFIG.start_count_range)
        dof = np.array(len(entries) - count_model_dof(rank, entries.shape))
        criterion = compute_rank_criterion(fit.mse * len(entries) / np.maximum(dof, 1), dof)
        candidates.append((-math.inf if fit.is_exact else float(criterion), fit))
        _, best = min(candidates, key=lambda candidate: candidate[0])
        if best.is_exact or best.rank < rank or multistart.budget < 0:
            break
    return best._replace(iterations=multistart.iterations)


def _is_overfitted(fit: FactoredFit, initial: FactoredFit, entries: SparseObservations) -> bool:
    """Test whether `fit` grew to a band's rank limit, with an implausibly low holdout error."""
    max_dof = CONFIG.max_band_dof_fraction * len(entries)
    is_at_limit = fit.rank > initial.rank and count_model_dof(fit.rank + 1, entries.shape) > max_dof
    is_low = CONFIG.band_penalty * fit.compute_holdout_mse() < initial.compute_holdout_mse()
    return is_at_limit and is_low and not fit.is_exact


def run_fallback_solvers(
    entries: SparseObservations,
    initial: FactoredFit,
    rank: int | None,
    mse_tolerance: float,
    rng: np.random.Generator,
) -> FactoredFit:
    """Refit a small matrix or a poorly connected mask, and return the best of all fits."""
    fits, spectrum = [initial], MaskSpectrum.from_entries(entries)

    def select_best() -> FactoredFit:
        if exact_fits := [fit for fit in fits if fit.is_exact]:
            return min(exact_fits, key=lambda fit: fit.rank)
        # The holdout MSE misses spurious components under a band, so rank is penalized.
        scores = [fit.compute_holdout_mse() * CONFIG.rank_penalty**fit.rank for fit in fits]
        scores[0] *= CONFIG.band_penalty if spectrum.has_small_gap else 1 / CONFIG.fallback_penalty
        max_dof = CONFIG.max_band_dof_fraction * len(entries)
        if (
            spectrum.has_small_gap
            and not rank
            and count_model_dof(initial.rank - 1, entries.shape) > max_dof
        ):
            scores[0] = math.inf
        return fits[int(np.argmin(scores))]

    def add_least_squares_fit(fit: FactoredFit) -> None:
        """Least squares overfits, so an inexact fit only initializes belief propagation."""
        fits.append(fit)
        if fit.rank and not select_best().is_exact:
            fits.append(fit_belief_propagation(entries, fit.rank, mse_tolerance, rng, start=fit))

    if not initial.is_exact and not is_large(entries.shape):
        add_least_squares_fit(_grow_rank_dense(entries, rank, mse_tolerance))
    if needs_continuation(initial, spectrum) and not any(fit.is_exact for fit in fits[1:]):
        fit = fit_by_continuation(entries, spectrum, rank, mse_tolerance, rng)
        fit = refine_to_exact(entries, fit, mse_tolerance)
        if not _is_overfitted(fit, initial, entries):
            fits.append(fit)
        # Inconsistent regions can each be fitted closely by their own components.
        best = select_best()
        ranks = range(rank or 1, min(best.rank - best.is_exact, entries.low_entry_count - 1) + 1)
        is_close = best.is_exact or best.compute_holdout_mse() < CONFIG.max_multistart_mse
        if ranks and is_close:
            multistart = Multistart(entries, mse_tolerance, rng)
            add_least_squares_fit(_grow_rank_multistart(multistart, ranks))
    return select_best()._replace(iterations=sum(fit.iterations for fit in fits))
