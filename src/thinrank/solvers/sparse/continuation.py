"""Continuation along the mask: fit one end of it, and extend the fit in small steps.

From a random start, distant regions of a band converge to inconsistent factors. In the order of
the mask's Fiedler vector (Fiedler, 1975), each new row or column is fitted to existing ones.
"""

import functools
import math

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.progress import report_progress, send_progress_to
from thinrank.linalg.sparse_observations import SparseObservations
from thinrank.solvers.sparse.belief_propagation import fit_belief_propagation
from thinrank.solvers.sparse.config import AUTO_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix


def _scatter_rows(factor: FloatArray, indices: FloatArray, length: int) -> FloatArray:
    out = np.zeros((length, factor.shape[1]), factor.dtype)
    out[indices] = factor
    return out


def needs_continuation(fit: FactoredFit, spectrum: MaskSpectrum) -> bool:
    """Test whether `fit` has found a signal, under a mask that can leave it inconsistent."""
    has_signal = fit.is_exact or fit.compute_holdout_mse() < CONFIG.max_continuation_mse
    return has_signal and spectrum.has_small_gap


def fit_by_continuation(
    entries: SparseObservations,
    spectrum: MaskSpectrum,
    rank: int | None,
    mse_tolerance: float,
    rng: np.random.Generator,
) -> FactoredFit:
    """Run belief propagation on a growing part of the entries, and then on all of them."""
    (rows, cols), (row_indices, column_indices) = entries.shape, entries.compute_coordinates()
    whole = ObservedMatrix(
        entries.shape, np.arange(rows), entries.rows.indptr, column_indices, entries.values
    )
    positions = np.maximum(
        spectrum.row_vectors[row_indices, -1], spectrum.column_vectors[column_indices, -1]
    )
    # A band of this half width, as a fraction of its length, has the mask's spectral gap.
    half_width = math.sqrt(6 * (1 - spectrum.values[-1])) / math.pi
    step = max(CONFIG.continuation_step * half_width, 1 / CONFIG.max_continuation_steps)
    limits = np.quantile(positions, np.arange(min(CONFIG.continuation_start * step, 0.5), 1, step))
    fit_part = functools.partial(
        fit_belief_propagation, max_dof_fraction=CONFIG.max_band_dof_fraction
    )
    fit, iterations = None, 0
    for index, limit in enumerate(limits):
        report_progress("Continuation along the mask", index, len(limits))
        part = whole.select_entries(positions <= limit)
        if not part.values.any() or min(part.entries.shape) < (rank or 1):
            continue
        if fit is not None:
            fit = FactoredFit(fit.left[part.used_rows], fit.right[part.used_columns])
        with send_progress_to(None):
            fit = fit_part(
                part.entries,
                fit.rank if fit else rank,
                mse_tolerance,
                rng,
                start=fit,
                max_sweeps=CONFIG.continuation_sweeps if fit else None,
            )
        iterations += fit.iterations
        left = _scatter_rows(fit.left, part.used_rows, rows)
        right = _scatter_rows(fit.right, part.used_columns, cols)
        fit = FactoredFit(left, right) if fit.rank else None
    fit = fit_part(entries, rank, mse_tolerance, rng, start=fit)
    return fit._replace(iterations=iterations + fit.iterations)
