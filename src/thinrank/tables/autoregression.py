"""A vector autoregression (VAR) on exponential moving averages, with seasonal means.

With x[t] the row at time t minus its seasonal mean, and m[t] the moving averages of the earlier
rows at several decay rates,

    x[t] = m[t] @ coefficients + e[t],    e[t] ~ N(0, inverse(precision) / weights[t]).

The whole series is therefore one Gaussian, and preconditioned conjugate gradients give the
conditional mean of its missing entries. The parameters are fitted by stochastic EM (Celeux and
Diebolt, 1985), which samples the missing entries by perturbing the right-hand side of the same
linear system (Papandreou and Yuille, 2010).

Every array has a leading axis, along which independent models are fitted to a stack of series.
"""

__lazy_modules__ = ["thinrank.kernels.autoregression"]

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, replace_nan_with_zero
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import report_progress
from thinrank.kernels.autoregression import (
    compute_moving_averages,
    factor_tridiagonal,
    solve_tridiagonal,
    subtract_moving_average_adjoint,
)
from thinrank.linalg.conjugate_gradients import solve_conjugate_gradients
from thinrank.tables.config import CONFIG
from thinrank.tables.covariance import shrink_covariance, view_diagonals
from thinrank.tables.outliers import shrink_outliers
from thinrank.tables.seasonality import (
    compute_distances_to_observed,
    fit_seasonal_means,
    interpolate_with_taper,
    smooth_series,
)

_DECAY_RATES = np.array(CONFIG.decay_rates, np.float32)


@functools.cache
def _build_unit_penalty() -> FloatArray:
    """Return the ridge penalty matrix on the coefficients of one column's moving averages."""
    sum_weight, single_weight, time_constant_weight = CONFIG.ridge_weights
    # Sums of coefficients determine the low-frequency response, so they are penalized most.
    identity = np.eye(len(_DECAY_RATES))
    sums = np.triu(np.ones_like(identity))
    penalty = sum_weight * sums.T @ sums + single_weight * identity
    # A slowly decaying average has a small effective sample size.
    return np.asarray(penalty + np.diag((time_constant_weight / (1 - _DECAY_RATES)) ** 2))


@dataclasses.dataclass(frozen=True)
class VectorAutoregression:
    """The parameters, in standard scores and single precision."""

    periods: tuple[int, ...]
    is_reversed: BoolArray
    """Whether each model is of the time-reversed series."""
    seasonal_means: FloatArray
    """One row for each phase of the longest period."""
    coefficients: FloatArray
    """Of shape (series, decay rates × columns, columns)."""
    precision: FloatArray
    mean_variance: FloatArray
    """Of the innovations."""
    noise_variances: FloatArray
    """The diagonal term of the innovations' factor model."""
    iterations: int = 0
    """The EM iterations so far."""

    @classmethod
    def from_scores(cls, scores: FloatArray, periods: tuple[int, ...], is_reversed: bool) -> Self:
        """Create the initial model: the seasonal means of `scores`, plus white noise."""
        count, _, size = scores.shape
        return cls(
            periods,
            np.full(count, is_reversed),
            fit_seasonal_means(scores, periods),
            coefficients=np.zeros((count, len(_DECAY_RATES) * size, size), np.float32),
            precision=np.tile(np.eye(size, dtype=np.float32), (count, 1, 1)),
            mean_variance=np.full(count, 0.05),
            noise_variances=np.ones((count, size)),
        )

    def _get_arrays(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    @classmethod
    def concatenate_stacks(cls, models: Sequence[Self]) -> Self:
        """Join stacks that have the same periods and iteration count."""
        names = models[0]._get_arrays()
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(x, name) for x in models]) for name in names
        }
        return dataclasses.replace(models[0], **arrays)

    def select_models(self, index: slice) -> Self:
        """Return the models at `index` of the stack."""
        return dataclasses.replace(self, **{k: x[index] for k, x in self._get_arrays().items()})

    def _orient_series(self, stack: FloatArray) -> FloatArray:
        """Reverse time for the models of reversed series. This is its own inverse."""
        return np.where(self.is_reversed[:, None, None], stack[:, ::-1], stack)

    def run_em(self, scores: FloatArray, iterations: int, rng: np.random.Generator) -> Self:
        """Return the model after `iterations` more iterations of stochastic EM."""
        model, phases = self, np.arange(scores.shape[1]) % self.seasonal_means.shape[1]
        means = self.seasonal_means
        series = _LatentSeries(self, self._orient_series(scores - means[:, phases]))
        if self.iterations:
            series.solve_missing(rng)
        for iteration in range(1, iterations + 1):
            raise_if_cancelled()
            model = series.model = model._run_m_step(series)
            report_progress("Fitting an autoregression", iteration, iterations)
            if iteration < iterations:
                series.update_weights(is_robust=model.iterations > 1)
                series.solve_missing(rng)
                completed = self._orient_series(series.values) + means[:, phases]
                previous, means = means, fit_seasonal_means(completed, self.periods)
                series.add_offset(self._orient_series((previous - means)[:, phases]))
        return dataclasses.replace(model, seasonal_means=means)

    def _run_m_step(self, series: "_LatentSeries") -> Self:
        """Fit the coefficients by weighted ridge regression, and then the innovation covariance."""
        (count, row_count, size), root_weights = series.values.shape, np.sqrt(series.weights)
        inputs, targets = series.compute_regressors() * root_weights, series.values * root_weights
        strength = CONFIG.ridge_penalty * size * self.mean_variance[:, None, None]
        penalty = strength * _build_unit_penalty()
        view_diagonals(penalty)[...] += 1e-6 * row_count  # Exceeds float32 rounding.
        gram, blocks = (inputs.mT @ inputs).astype(float), (len(_DECAY_RATES), size)
        np.einsum("sajbj->sjab", gram.reshape(count, *blocks, *blocks))[...] += penalty[:, None]
        inverse = np.linalg.inv(gram)
        coefficients = inverse @ (inputs.mT @ targets).astype(float)
        # The Woodbury identity removes most of the penalty on each column's own moving averages.
        inverse_update = np.linalg.inv(penalty * (1 - CONFIG.own_lag_penalty_fraction))
        corrections = np.linalg.solve(
            inverse_update[:, None]
            - np.einsum("sajbj->sjab", inverse.reshape(count, *blocks, *blocks)),
            np.einsum("sajj->sja", coefficients.reshape(count, *blocks, size))[..., None],
        )
        coefficients += np.einsum(
            "siaj,sja->sij", inverse.reshape(count, -1, *blocks), corrections[..., 0]
        )
        innovations = targets - inputs @ (coefficients := coefficients.astype(np.float32))
        sample = (innovations.mT @ innovations).astype(float) / row_count
        prior_rows = CONFIG.innovation_prior_rows * size
        covariance, noise_variances = shrink_covariance(
            sample,
            row_count,
            prior_rows / (prior_rows + row_count),
            self.noise_variances if self.iterations else view_diagonals(sample) / 2 + 1e-6,
        )
        return type(self)(
            self.periods,
            self.is_reversed,
            self.seasonal_means,
            coefficients,
            np.linalg.inv(covariance).astype(np.float32),
            view_diagonals(covariance).sum(axis=1) / size,
            noise_variances,
            self.iterations + 1,
        )

    def predict(self, scores: FloatArray, first_row: int) -> tuple[FloatArray, FloatArray]:
        """Return each missing entry's mean, and its variance given all other entries.

        `first_row` is the index of the first row in the whole series, which determines the phase.
        """
        phases = np.arange(first_row, first_row + scores.shape[1]) % self.seasonal_means.shape[1]
        seasonal = self.seasonal_means[:, phases]
        series = _LatentSeries(self, self._orient_series(scores - seasonal))
        for _ in range(2):
            series.solve_missing(None)
            series.update_weights(is_robust=True)
        # The previous solution is close, except in long runs, whose errors have small residuals.
        has_long_runs = (
            compute_distances_to_observed(np.isnan(scores)).max() > CONFIG.long_run_distance
        )
        series.solve_missing(
            None, CONFIG.cg_final_tolerance if has_long_runs else CONFIG.cg_tolerance
        )
        current, lagged, _ = self.lag_one_precision
        variances = self._orient_series(series.variance_scales) / (current + lagged)
        return self._orient_series(series.values) + seasonal, variances

    @functools.cached_property
    def lag_one_precision(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Each column's terms in the joint precision, with the model truncated to lag 1.

        The diagonal is the sum of the first two, from the innovations of the entry's own row and
        of the next row. The third is the negated coupling of consecutive entries. Each has the
        shape (series, 1, columns).
        """
        blocks = self.coefficients.reshape(len(self.precision), len(_DECAY_RATES), -1)
        transition = ((1 - _DECAY_RATES) @ blocks).reshape(self.precision.shape)
        lagged = np.vecdot(transition @ self.precision, transition)
        coupling = np.vecdot(transition, self.precision)
        return view_diagonals(self.precision)[:, None], lagged[:, None], coupling[:, None]


class _LatentSeries:
    """The state of the E-step: deseasonalized `values`, imputed and with outliers shrunk."""

    def __init__(self, model: VectorAutoregression, observed: FloatArray) -> None:
        count, row_count, size = observed.shape
        self.model, self._observed = model, observed.astype(np.float32, order="C")
        self._missing = np.isnan(observed).astype(np.float32, order="C")
        self._present = 1 - self._missing
        self._local_counts = smooth_series(self._present.sum(axis=2), 1)
        self.values = interpolate_with_taper(self._observed)
        self.weights, self.variance_scales = np.ones((2, count, row_count, 1), np.float32)
        # The moving averages start at each column's first observed value.
        first_rows = self._missing.argmin(axis=1, keepdims=True)
        self._initial = replace_nan_with_zero(np.take_along_axis(self._observed, first_rows, 1))
        self._workspace = np.empty((count, row_count, len(_DECAY_RATES), size), np.float32)
        self._regressors = self._workspace.reshape(count, row_count, -1)

    def add_offset(self, offset: FloatArray) -> None:
        """Add `offset` to the series, after a change in the seasonal means."""
        self.values += offset
        self._observed += offset
        self._initial += offset[:, :1]

    def compute_regressors(self, step: FloatArray | None = None) -> FloatArray:
        """Return the moving averages of `values`, or of a `step` in them, in a reused buffer."""
        self._workspace[:, 0] = self._initial if step is None else 0
        rows = self.values if step is None else step
        compute_moving_averages(rows, _DECAY_RATES, self._workspace)
        return self._regressors

    def _compute_innovations(self, step: FloatArray | None = None) -> FloatArray:
        predicted = self.compute_regressors(step) @ self.model.coefficients
        return np.asarray(np.subtract(self.values if step is None else step, predicted, predicted))

    def _apply_adjoint(self, rows: FloatArray) -> FloatArray:
        """Apply the adjoint of `_compute_innovations` to `rows`, in place."""
        np.matmul(rows, self.model.coefficients.mT, out=self._regressors)
        subtract_moving_average_adjoint(self._workspace, _DECAY_RATES, rows)
        return rows

    def apply_precision(self, step: FloatArray) -> FloatArray:
        """Multiply a `step` in `values` by the joint precision of the whole series."""
        weighted = self._compute_innovations(step) @ self.model.precision
        weighted *= self.weights
        return self._apply_adjoint(weighted)

    def update_weights(self, *, is_robust: bool) -> None:
        """Downweight rows in volatile intervals, after shrinking outliers if `is_robust`."""
        current, lagged, _ = self.model.lag_one_precision
        diagonal = current + lagged
        for _ in range(2 if is_robust else 0):
            gradient = self._apply_adjoint(self._compute_innovations() @ self.model.precision)
            # The local mean of the squared leave-one-out residuals, with a prior of 3 entries at 1.
            squares = np.minimum(gradient**2 / diagonal, CONFIG.shrinkage_threshold**2)
            local_sums = smooth_series(np.vecdot(squares, self._present), 1)
            self.variance_scales = (local_sums + 3) / (self._local_counts + 3)
            scales = 2 * np.maximum(self.variance_scales, 0.5)
            self.values = shrink_outliers(self._observed, self.values, gradient, diagonal, scales)
        innovations = self._compute_innovations()
        mahalanobis = np.vecdot(innovations @ self.model.precision, innovations)
        volatility = smooth_series(mahalanobis, CONFIG.volatility_bandwidth)
        self.weights = np.reciprocal(CONFIG.innovation_dof + np.maximum(volatility, 0))
        self.weights /= np.exp(np.log(self.weights).mean(axis=1, keepdims=True))

    def solve_missing(
        self, rng: np.random.Generator | None, tolerance: float = CONFIG.cg_tolerance
    ) -> None:
        """Set the missing entries to their conditional mean or, with `rng`, to a sample."""
        missing, weights, precision = self._missing, self.weights, self.model.precision
        weighted = self._compute_innovations() @ precision * -weights
        if rng:
            cholesky = np.linalg.cholesky(precision.astype(float)).astype(np.float32)
            noise = rng.standard_normal(missing.shape, np.float32) * np.sqrt(weights)
            weighted += noise @ cholesky.mT
        if not (right_side := self._apply_adjoint(weighted) * missing).any():
            return
        # The preconditioner is tridiagonal: independent columns, truncated to lag 1.
        current, lagged, coupling = self.model.lag_one_precision
        following_weights = np.concatenate([weights[:, 1:], weights[:, :1]], axis=1)
        diagonal = current * weights + 1.01 * lagged * following_weights
        subdiagonal = -coupling * weights * missing
        subdiagonal[:, 0] = 0
        subdiagonal[:, 1:] *= missing[:, :-1]
        shape = -1, missing.shape[2]
        factor_tridiagonal(*(factors := (diagonal.reshape(shape), subdiagonal.reshape(shape))))

        def apply_preconditioner(residuals: FloatArray) -> FloatArray:
            solutions = np.empty_like(residuals)
            solve_tridiagonal(*factors, residuals.reshape(shape), solutions.reshape(shape))
            return solutions

        (step,), _ = solve_conjugate_gradients(  # The stack is one block diagonal system.
            lambda steps: (self.apply_precision(steps[0]) * missing)[None],
            apply_preconditioner,
            right_side[None],
            tolerance,
            CONFIG.cg_max_iterations,
        )
        self.values += step
