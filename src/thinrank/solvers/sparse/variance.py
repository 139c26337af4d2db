"""The predictive variance of every entry of a low-rank fit, in factored form.

It is the noise, plus the posterior variance of the row's factor and of the column's, plus the drift
of the factors between distant regions of the mask. Each row's covariance is that of a ridge
regression on the other factor. Only the leading components are modeled; the rest count as noise.
"""

import math
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.linalg.factored import compute_entries, compute_thin_svd
from thinrank.linalg.sparse_observations import CompressedAxis, Prior, SparseObservations
from thinrank.solvers.sparse.config import VALIDATION_CONFIG as CONFIG
from thinrank.solvers.sparse.fit import FactoredFit
from thinrank.solvers.sparse.mask_spectrum import MaskSpectrum


class EntryVariances(NamedTuple):
    """The variances `left @ right.T`, by compact index. The first term is the noise."""

    left: FloatArray
    right: FloatArray

    def add_term(self, other: "EntryVariances") -> "EntryVariances":
        """Return the sum of both variances."""
        return EntryVariances(*map(np.hstack, zip(self, other, strict=True)))

    def compute_entries(self, rows: IndexArray, cols: IndexArray) -> FloatArray:
        """Compute the variances at the given indices."""
        return compute_entries(*self, rows, cols)

    def sum_columns(self, observed: SparseObservations | None) -> FloatArray:
        """Sum the variances in each column, except those at the `observed` entries."""
        sums = self.right @ self.left.sum(axis=0)
        if observed is not None:
            ones = np.ones(len(observed))
            sums -= np.vecdot(observed.cols.multiply_dense(ones, self.left), self.right)
        return np.asarray(sums.clip(0))


def _compute_row_terms(
    axis: CompressedAxis,
    other_factor: FloatArray,
    powers: FloatArray,
    noise_variance: float,
    is_diagonal: bool,
) -> tuple[FloatArray, FloatArray]:
    """Return the factors of the variance that is due to each row's uncertain coefficients.

    `other_factor` has unit mean squares, and `powers` are the coefficients' prior variances.
    """
    rank, dtype = len(powers), other_factor.dtype
    zeros, prior = (
        np.zeros(len(axis.indices), dtype),
        Prior(0 * other_factor[0], np.diag(1 / powers)),
    )
    _, covariances, _ = axis.solve_rows(
        np.zeros((len(axis), rank), dtype),
        other_factor,
        zeros,
        prior,
        noise_variance=noise_variance,
        damping=1e-12,
    )
    first, second = np.diag_indices(rank) if is_diagonal else np.triu_indices(rank)
    left = covariances[:, first, second] * np.where(first == second, 1, 2)
    right = other_factor[:, first] * other_factor[:, second].conj()
    # As real arrays, their product is the real part of `left @ right.conj().T`.
    return np.ascontiguousarray(left).view(float), np.ascontiguousarray(right).view(float)


def _compute_drift(
    spectrum: MaskSpectrum,
    squares: tuple[FloatArray, FloatArray],
    powers: FloatArray,
    precision: float,
) -> EntryVariances:
    """Return the variance that accumulates along the mask's slow modes.

    Each pair of components can mix by an amount that varies over the graph. The entries resist
    that as a Laplacian with total `precision`, so the variance is an effective resistance.
    """
    prior = len(squares[0]) / powers + len(squares[1]) / powers[:, None]
    gaps = 1 - spectrum.values[:, None, None]
    # The mean-field variances already have the term of a mode whose gap is 1.
    excess = 1 / (2 * precision * gaps + prior) - 1 / (2 * precision + prior)
    mixing = excess.sum(axis=0) / excess.sum()
    left, right = spectrum.factor_distances(excess.sum(axis=(1, 2)))
    return EntryVariances(
        left * (squares[0] @ mixing.sum(axis=1))[:, None],
        right * (squares[1] @ mixing.sum(axis=0))[:, None],
    )


def _compute_dependent_power(
    positions: FloatArray, factor: FloatArray, other_factor: FloatArray
) -> float:
    """Compute the covariance of rows that are adjacent in `positions`, or 0 if it may be chance."""
    scores = factor @ np.linalg.qr(other_factor, mode="r").T / math.sqrt(len(other_factor))
    scores = (scores - scores.mean(axis=0))[np.argsort(positions, kind="stable")]
    products = np.vecdot(scores[1:], scores[:-1]).real
    is_significant = products.sum() > CONFIG.min_dependence_score * np.linalg.norm(products)
    return float(products.mean()) if is_significant else 0.0


def _estimate_variance_ratios(
    indices: IndexArray, counts: IndexArray, squares: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Shrink each group's mean of `squares` towards their mean, as in a random-effects model.

    Return the ratio of each group to that mean, and for each entry the same without the entry.
    """
    squares = squares / (squares.mean() + 1e-300)
    sums = np.bincount(indices, squares, len(counts))
    # Logarithms keep a few large residuals from passing for a difference between the groups.
    logs = np.log(squares + 0.05)
    logs -= logs.mean()
    between = np.sum(np.bincount(indices, logs) ** 2 / counts)
    within = (logs @ logs - between) / max(len(logs) - len(counts), 1)
    effect = max(between - within * (len(counts) - 1), 0) / len(logs)
    prior_count = min(max(within / (effect + 1e-12), 2), 1e12)
    ratios = (sums + prior_count) / (counts + prior_count)
    return ratios, ((sums + prior_count)[indices] - squares) / (counts + prior_count - 1)[indices]


def _linearize_fit(
    entries: SparseObservations, fit: FactoredFit, spectrum: MaskSpectrum
) -> tuple[EntryVariances, FloatArray]:
    """Model the variances under equal noise. Also return each entry's leave-one-out variance."""
    (rows, cols), noise_variance = entries.shape, fit.estimate_noise_variance(entries)
    left, values, right = compute_thin_svd(fit.left, fit.right)
    rank = min(
        CONFIG.max_variance_rank, math.isqrt(CONFIG.max_covariance_size // (rows + cols)) + 1
    )
    powers = values**2 / (rows * cols) + 1e-100
    powers, noise_variance = powers[:rank], noise_variance + powers[rank:].sum()
    left, right = math.sqrt(rows) * left[:, :rank], math.sqrt(cols) * right[:rank].T
    model = EntryVariances(np.full((rows, 1), noise_variance), np.ones((cols, 1)))
    variances = np.full(len(entries), noise_variance)
    if not fit.rank:
        return model, variances

    # Under a random mask and incoherent factors, no entry lies along a row's weak directions.
    is_diagonal = spectrum.is_random and fit.is_approximate
    for term in (
        _compute_row_terms(entries.rows, right, powers, noise_variance, is_diagonal),
        _compute_row_terms(entries.cols, left, powers, noise_variance, is_diagonal)[::-1],
    ):
        model = model.add_term(EntryVariances(*term))
        leverages = entries.rows.sample_product(*term) / noise_variance
        leverages = leverages.clip(0, 0.8 if is_diagonal else 1 - 1e-9)
        variances += noise_variance * leverages / (1 - leverages)
    if not spectrum.is_random:
        precision = len(entries) / float(np.median(variances))
        squares = np.abs(left) ** 2, np.abs(right) ** 2
        model = model.add_term(_compute_drift(spectrum, squares, powers, precision))
    return model, variances


def fit_variances(
    entries: SparseObservations, fit: FactoredFit, spectrum: MaskSpectrum
) -> tuple[EntryVariances, FloatArray]:
    """Linearize at `fit`, and scale each column and then each row to the size of its residuals.

    Also return the variance of each observed entry, in which its own residual has no part.
    """
    model, variances = _linearize_fit(entries, fit, spectrum)
    residuals = fit.holdout_residuals
    if residuals is None:
        residuals = entries.compute_residuals(fit.left, fit.right)
    squares, (rows, cols) = np.abs(residuals) ** 2 / variances, entries.compute_coordinates()
    by_column, first = _estimate_variance_ratios(cols, entries.cols.entry_counts, squares)
    by_row, second = _estimate_variance_ratios(rows, entries.rows.entry_counts, squares / first)
    model = EntryVariances(model.left * by_row[:, None], model.right * by_column[:, None])
    return model, variances * first * second


def estimate_dependence_variances(fit: FactoredFit, spectrum: MaskSpectrum) -> EntryVariances:
    """Model the error that no holdout can show, if the factors vary along the mask's modes.

    Rows and columns that are far apart in the mask are then of kinds never observed together,
    as in a smooth kernel under a band. That part of the signal counts as unknown there.
    """
    power = 0.0
    if not spectrum.is_random:
        by_row = _compute_dependent_power(spectrum.row_vectors[:, -1], fit.left, fit.right)
        by_column = _compute_dependent_power(spectrum.column_vectors[:, -1], fit.right, fit.left)
        power = math.sqrt(by_row * by_column)
    weights = CONFIG.dependence_weight * power * spectrum.values**3
    return EntryVariances(*spectrum.factor_distances(weights))
