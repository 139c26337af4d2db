"""Variable projection from a close fit, to tell slow convergence from noise."""

from thinrank.linalg.factored import compute_thin_svd
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.measurement_model import count_model_dof
from thinrank.solvers.sparse.config import AUTO_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit
from thinrank.solvers.sparse.variable_projection import fit_variable_projection


def _refine_fit(
    entries: SparseObservations, start: FactoredFit, mse_tolerance: float, tightening: float = 1
) -> FactoredFit:
    """Continue by variable projection, and keep its result only if that is exact."""
    # Convergence to an exact fit is fast, so a slow descent is abandoned early.
    fit = fit_variable_projection(
        entries, start, mse_tolerance * tightening, stall_tolerance=0.2, max_cg_iterations=2000
    )
    is_exact = fit.mse <= mse_tolerance
    kept = fit._replace(is_exact=True, termination_reason=None) if is_exact else start
    return kept._replace(iterations=start.iterations + fit.iterations)


def _reduce_rank(
    entries: SparseObservations, fit: FactoredFit, mse_tolerance: float
) -> FactoredFit:
    """Drop the smallest component of an exact fit while the others can still fit exactly."""
    while fit.is_exact and fit.rank > 1:
        left, values, right = compute_thin_svd(fit.left, fit.right)
        start = FactoredFit((left * values)[:, :-1], right[:-1].T, fit.iterations)
        if not (reduced := _refine_fit(entries, start, mse_tolerance)).is_exact:
            break
        fit = reduced
    return fit


def refine_to_exact(entries: SparseObservations, fit: FactoredFit, tolerance: float) -> FactoredFit:
    """Return an exact fit of the lowest rank near `fit`, or else `fit` itself."""
    if not 0 < count_model_dof(fit.rank, entries.shape) <= len(entries):
        return fit
    # A small residual may be slow convergence rather than noise. A few unconverged rows add less to
    # the MSE of a large matrix, where a failed refinement also costs more.
    max_mse = min(CONFIG.max_refinement_mse, CONFIG.max_refinement_squared_error / len(entries))
    if not fit.is_exact and fit.compute_mse(entries) < max_mse:
        fit = _reduce_rank(entries, _refine_fit(entries, fit, tolerance), tolerance)
    if fit.is_exact and 0 <= entries.min_entry_count - fit.rank < 2:
        # The error of a barely determined row can be far larger than its residual.
        fit = _refine_fit(entries, fit, tolerance, tightening=1e-4)
    return fit
