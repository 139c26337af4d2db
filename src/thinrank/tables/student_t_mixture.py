"""A mixture of multivariate Student-t distributions for independent rows, fitted by EM.

This is the EM algorithm of Peel and McLachlan (2000) with fixed degrees of freedom, and with
missing values as further latent variables (Ghahramani and Jordan, 1994). Component covariances are
shrunk towards the pooled covariance, and that towards a factor model.

Every array may have leading axes, along which independent models are fitted to a stack of tables.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import report_progress
from thinrank.tables.conditioning import Moments, RowConditioner
from thinrank.tables.config import CONFIG
from thinrank.tables.covariance import shrink_covariance, view_diagonals
from thinrank.tables.outliers import shrink_outliers


def _fit_ridge(inputs: FloatArray, targets: FloatArray) -> tuple[FloatArray, float]:
    """Return ridge coefficients and their MSE, by GCV (Golub, Heath and Wahba, 1979)."""
    left, values, right = np.linalg.svd(inputs, full_matrices=False)
    penalties = len(inputs) * np.geomspace(1e-5, 100, 15)[:, None]
    gains, projections = values**2 / (values**2 + penalties), targets @ left
    residual_squares = targets @ targets - (projections**2 * gains * (2 - gains)).sum(axis=1)
    # The factor 1.4 counters the tendency of GCV to underpenalize.
    residual_dof = np.maximum(len(inputs) - 1 - 1.4 * gains.sum(axis=1), 1e-3)
    gcv_scores = residual_squares * len(inputs) / residual_dof**2
    coefficients = projections * values / (values**2 + penalties[gcv_scores.argmin()]) @ right
    return coefficients, float(gcv_scores.min().clip(1e-4, 1))


class _Expectations(NamedTuple):
    """The result of an E-step. The first three have the leading axes (..., components, rows)."""

    deviations: FloatArray
    """The rows, completed by conditional means, minus the component's mean."""
    responsibilities: FloatArray
    scales: FloatArray
    """The variance scales, which are the reciprocals of the expected latent Gamma weights."""
    moments: FloatArray


@dataclasses.dataclass(frozen=True)
class StudentTMixture:
    """The parameters, in standard scores. The first four have an axis of components."""

    log_weights: FloatArray
    """Unnormalized log mixing weights."""
    means: FloatArray
    covariances: FloatArray
    precisions: FloatArray
    noise_variances: FloatArray
    """The diagonal term of the factor model."""
    shrinkage: float = 1
    """The weight of the factor model in the pooled covariance."""
    is_robust: bool = False
    """Whether outlying entries are shrunk, which requires a single component."""
    iterations: int = 0
    """The EM iterations so far."""

    @classmethod
    def from_precision(cls, precision: FloatArray) -> Self:
        """Create a single component with zero mean."""
        precisions = precision[..., None, :, :]
        log_weights, means = np.zeros(precisions.shape[:-2]), np.zeros(precisions.shape[:-1])
        return cls(
            log_weights, means, np.linalg.inv(precisions), precisions, np.ones(precision.shape[:-1])
        )

    @property
    def component_count(self) -> int:
        """The number of components."""
        return int(self.means.shape[-2])

    def select_models(self, index: slice) -> Self:
        """Return the models at `index` of the first axis of the stack."""
        arrays: dict[str, Any] = {
            name: x[index] for name, x in vars(self).items() if isinstance(x, np.ndarray)
        }
        return dataclasses.replace(self, **arrays)

    def _run_e_step(
        self, rows: FloatArray, conditioner: RowConditioner, moments: Moments | None = None
    ) -> _Expectations:
        """Compute the expectations. Variances, but not covariance sums, include the scales."""
        dof, is_single = CONFIG.mixture_dof, self.component_count == 1
        matrices = self.covariances if conditioner.uses_covariance else self.precisions
        # The weights of a single component are known, so one factorization gives its moments too.
        deviations, distances, log_determinants, sums = conditioner.compute_conditionals(
            rows, self.means, matrices, moments if is_single else None
        )
        total_dof = dof + conditioner.observed_counts[..., None, :]
        scales = (dof + distances) / total_dof
        if is_single:
            sums = sums * scales.mT if moments == "variances" else sums
            return _Expectations(deviations, np.ones_like(scales), scales, sums)
        if not conditioner.uses_covariance:  # det C[o, o] = det C × det P[m, m]
            log_determinants += np.linalg.slogdet(self.covariances).logabsdet[..., None]
        log_joint = (
            self.log_weights[..., None] - (log_determinants + total_dof * np.log(scales)) / 2
        )
        densities = np.exp(log_joint - log_joint.max(axis=-2, keepdims=True))
        densities *= densities > CONFIG.min_responsibility
        responsibilities = densities / densities.sum(axis=-2, keepdims=True)
        if moments:
            weights = responsibilities * scales if moments == "variances" else responsibilities
            sums = conditioner.sum_moments(matrices, weights, moments)
        return _Expectations(deviations, responsibilities, scales, sums)

    def _shrink_outliers(self, rows: FloatArray, conditioner: RowConditioner) -> FloatArray:
        """Return `rows` with outlying entries shrunk, if `is_robust`. Rows stay independent."""
        if not self.is_robust:
            return rows
        current, observed = rows, rows - self.means
        precision, diagonal = self.precisions[..., 0, :, :], view_diagonals(self.precisions)
        for _ in range(2):
            deviations = self._run_e_step(current, conditioner).deviations[..., 0, :, :]
            shrunk = shrink_outliers(observed, deviations, deviations @ precision, diagonal, 2.0)
            current = shrunk + self.means
        return current

    def predict_means(self, rows: FloatArray) -> FloatArray:
        """Return the first result of `predict`, at about half of its cost."""
        return self._predict_moments(rows, None)[0]

    def predict(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return each missing entry's mean, and its variance within plus between components."""
        return self._predict_moments(rows, "variances")

    def _predict_moments(
        self, rows: FloatArray, moments: Moments | None
    ) -> tuple[FloatArray, FloatArray]:
        conditioner = RowConditioner(np.isnan(rows))
        completed, responsibilities, _, variances = self._run_e_step(
            self._shrink_outliers(rows, conditioner), conditioner, moments
        )
        completed += self.means[..., None, :]
        means = np.einsum("...ki,...kij->...ij", responsibilities, completed)
        if moments and self.component_count > 1:
            completed -= means[..., None, :, :]
            completed *= completed
            variances += np.einsum("...ki,...kij->...ij", responsibilities, completed)
        return means, variances

    def run_em(self, rows: FloatArray, iterations: int) -> Self:
        """Return the model after `iterations` more EM iterations, or fewer if it converges."""
        model, conditioner = self, RowConditioner(np.isnan(rows))
        # The remaining error is about a step over the observed fraction. It need only be a small
        # part of the sampling error, whose square is about the column count over the row count.
        tolerance = CONFIG.mixture_tolerance * rows.shape[-1] / rows.shape[-2]
        tolerance *= (1 - conditioner.missing_fraction) ** 2
        for iteration in range(iterations):
            raise_if_cancelled()
            shrunk, previous = model._shrink_outliers(rows, conditioner), model
            model = model._run_m_step(model._run_e_step(shrunk, conditioner, "covariance_sums"))
            report_progress("Fitting a mixture model", iteration + 1, iterations)
            change = previous.precisions @ (model.covariances - previous.covariances)
            if (change * change.mT).sum() < tolerance * model.means.size:
                break
        return model

    def _run_m_step(self, expectations: _Expectations) -> Self:
        """Update the parameters. This modifies the moments of `expectations`."""
        deviations, responsibilities, scales, scatters = expectations
        (component_count, row_count, column_count) = deviations.shape[-3:]
        weights = responsibilities / scales
        weight_sums = weights.sum(axis=-1, keepdims=True) + 1e-9
        shifts = np.vecmat(weights, deviations) / weight_sums
        if component_count == 1 or deviations.size <= CONFIG.max_dense_scatter_entries:
            centered = (deviations - shifts[..., None, :]) * np.sqrt(weights[..., None])
            scatters += centered.mT @ centered
        else:  # Most responsibilities are zero.
            for index in np.ndindex(weights.shape[:-1]):
                members = np.flatnonzero(weights[index])
                centered = deviations[index][members] - shifts[index]
                centered *= np.sqrt(weights[index][members, None])
                scatters[index] += centered.T @ centered
        counts, means = responsibilities.sum(axis=-1, keepdims=True), self.means + shifts
        pooled, noise_variances = shrink_covariance(
            scatters.sum(axis=-3) / row_count, row_count, self.shrinkage, self.noise_variances
        )
        ridge = noise_variances.sum(axis=-1, keepdims=True) / (column_count * row_count)
        view_diagonals(pooled)[...] += ridge
        covariances = pooled[..., None, :, :]
        if component_count > 1:
            centered = means - counts.mT @ means / row_count
            between = (centered * counts).mT @ centered / row_count
            pooled += CONFIG.between_component_fraction * between
            prior_rows = max(column_count, CONFIG.min_component_rows)
            covariances = (scatters + prior_rows * covariances) / (counts[..., None] + prior_rows)
        return type(self)(
            np.log1p(counts[..., 0]),
            means,
            covariances,
            np.linalg.inv(covariances),
            noise_variances,
            self.shrinkage,
            self.is_robust,
            self.iterations + 1,
        )

    def regress_sparse_columns(self, rows: FloatArray) -> Self:
        """Refit mostly missing columns by ridge regression, since EM converges slowly for them."""
        missing_fractions = (missing_mask := np.isnan(rows)).mean(axis=-2)
        is_dense = missing_fractions < CONFIG.ridge_missing_fraction
        is_sparse = ~is_dense & (missing_fractions < 1) & is_dense.any(axis=-1, keepdims=True)
        if not is_sparse.any():
            return self
        # The inputs must not be imputed from the targets, which they would then seem to determine.
        conditioner = RowConditioner(missing_mask | is_sparse[..., None, :])
        deviations = self._run_e_step(rows, conditioner).deviations
        covariances, means = self.covariances.copy(), self.means.copy()
        for *indices, j in np.argwhere(is_sparse):
            index = tuple(indices)
            is_input, is_observed = is_dense[index], ~missing_mask[index][:, j]
            inputs = deviations[index][0][np.ix_(is_observed, is_input)]
            targets, covariance = rows[index][is_observed, j], covariances[index][0]
            slopes, mse = _fit_ridge(inputs - inputs.mean(axis=0), targets - targets.mean())
            means[index][0, j] = targets.mean() - inputs.mean(axis=0) @ slopes
            covariance[j] = covariance[:, j] = slopes @ covariance[is_input]
            covariance[j, j] = slopes @ covariance[is_input, j] + mse
        return dataclasses.replace(
            self, means=means, covariances=covariances, precisions=np.linalg.inv(covariances)
        )

    def split_component(self, rows: FloatArray, count: int, rng: np.random.Generator) -> Self:
        """Replace the single component by `count` components, initialized by k-means."""
        conditioner = RowConditioner(np.isnan(rows))
        deviations, _, _, sums = self._run_e_step(rows, conditioner, "covariance_sums")
        points = deviations[..., 0, :, :]
        indices = rng.random(points.shape[:-1]).argsort(axis=-1)[..., :count, None]
        centers = np.take_along_axis(points, indices, axis=-2)
        for _ in range(5):
            distances = np.vecdot(centers, centers)[..., None] - 2 * centers @ points.mT
            labels = distances.argmin(axis=-2, keepdims=True)
            one_hot = (labels == np.arange(count)[:, None]).astype(float)
            centers = one_hot @ points / (one_hot.sum(axis=-1, keepdims=True) + 1e-9)
        expectations = _Expectations(
            np.broadcast_to(deviations, (*one_hot.shape, rows.shape[-1])),
            one_hot,
            np.ones(1),
            sums * one_hot.mean(axis=-1)[..., None, None],
        )
        return dataclasses.replace(self, is_robust=False)._run_m_step(expectations)
