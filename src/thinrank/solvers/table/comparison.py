"""The comparison of a low-rank fit with the table model, on the latter's held-out entries.

The statistic is that of Diebold and Mariano (1995): the mean paired difference of the squared
errors, over its standard error.
"""

from collections.abc import Callable

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, compute_rms, replace_nan_with_zero
from thinrank.core.checks import create_generator
from thinrank.core.progress import report_progress
from thinrank.core.threads import serial_blas
from thinrank.diagnostics.config import DIAGNOSTICS_CONFIG
from thinrank.linalg.factored import compute_entries
from thinrank.solvers.base import Problem
from thinrank.solvers.sparse.belief_propagation import fit_belief_propagation
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.solvers.sparse.scaling import estimate_offsets, list_scalings
from thinrank.solvers.sparse.solution import SparseSolution
from thinrank.solvers.table.solution import TableDiagnostics
from thinrank.tables.config import CONFIG
from thinrank.tables.model import Holdout


def count_sample_rows(column_count: int) -> int:
    """Count the rows that suffice to judge a low-rank fit."""
    return max(CONFIG.min_sample_rows, CONFIG.sample_rows_per_column * column_count)


def _predict_low_rank(table: FloatArray, mask: BoolArray, problem: Problem) -> FloatArray:
    """Predict the entries at `mask` by a short fit to the others; NaN in an empty row or column."""
    observed, (rows, cols) = (
        ObservedMatrix.from_dense(np.where(mask, np.nan, table)),
        mask.nonzero(),
    )
    rows, cols = observed.compact_rows(rows), observed.compact_columns(cols)
    if not observed.values.any():
        return np.full(len(rows), np.nan)
    offsets, _ = estimate_offsets(observed.entries)
    scaling = list_scalings(observed.entries, offsets, 1, is_noise_common=False)[0]
    fit = fit_belief_propagation(
        scaling.scale_entries(),
        None,
        problem.mse_tolerance,
        create_generator(problem.seed, "start"),
        max_sweeps=CONFIG.comparison_sweeps,
    )
    predictions = compute_entries(fit.left, fit.right, rows, cols) * scaling.scales[cols]
    predictions += 0 if offsets is None else offsets[cols]
    return np.where((rows < 0) | (cols < 0), np.nan, predictions)


def _compute_score(holdout: Holdout, problem: Problem) -> float:
    """Compute the z-score by which a low-rank fit predicts the held-out entries better."""
    step = max(len(holdout.table) // count_sample_rows(holdout.table.shape[1]), 1)
    table, differences = holdout.table[::step], np.zeros(0)
    with serial_blas, np.errstate(all="ignore"):
        # Held-out entries next to a band cannot show that its distant parts are inconsistent, and
        # only the low-rank solver guards against that.
        spectrum = MaskSpectrum.from_entries(ObservedMatrix.from_dense(holdout.table).entries)
        penalty = CONFIG.band_penalty if spectrum.has_small_gap else 1
        for fold_index, errors in enumerate(holdout.errors[:, ::step]):
            report_progress("Comparing with a low-rank fit", fold_index, len(holdout.errors))
            mask = ~np.isnan(errors)
            residuals = _predict_low_rank(table, mask, problem) - table[mask]
            gains = (
                penalty * errors[mask] ** 2 - (residuals / holdout.scales[mask.nonzero()[1]]) ** 2
            )
            differences = np.append(differences, gains[np.isfinite(gains)])
            score = differences.sum() / np.linalg.norm(differences)
            if abs(score) > CONFIG.decisive_score:
                break
    return float(score)


def is_low_rank_better(
    table: TableDiagnostics, solve_low_rank: Callable[[], SparseSolution], problem: Problem
) -> bool:
    """Compare on the holdout, and if that is inconclusive, on the missing entries themselves.

    The holdout can miss the few rows or the region where the table model fails. The two fits then
    differ by more than the low-rank fit's error, which all observed entries validate, can explain.
    """
    if table.filled.holdout is None:
        return False
    score = _compute_score(table.filled.holdout, problem)
    if not score > -CONFIG.decisive_score:
        return False
    low_rank, filled = solve_low_rank(), table.to_stack(table.filled.values)
    if low_rank.estimate.undetermined_count > np.count_nonzero(np.isnan(filled)):
        return False  # Only the table model can impute an empty row, by interpolation in time.
    if score > CONFIG.winning_score:
        return True
    differences = (low_rank.estimate.to_dense() - filled)[table.to_stack(table.missing_mask)]
    (diagnostics,), rms = (
        low_rank.diagnostics,
        compute_rms(replace_nan_with_zero(differences)[None]),
    )
    # A fit that explains little is no evidence against the table model.
    max_error = DIAGNOSTICS_CONFIG.max_error_fraction * diagnostics.compute_signal_scale()
    return bool(diagnostics.error < np.minimum(rms / CONFIG.max_disagreement, max_error))
