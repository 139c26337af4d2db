"""Least squares for a state of low rank plus a multiple of the identity, by Gauss-Newton.

The model predicts the Pauli strings that were not measured, and its residual bounds the noise. What
it leaves out of the state counts as independent errors of one variance on all strings, so that its
predictions are those of a linear mixed model in the tangent space of the fit.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import report_progress
from thinrank.solvers.measurement_model import compute_rank_criterion
from thinrank.tomography.design import PauliDesign, apply_weight_operator, remove_trace, to_real


@dataclasses.dataclass(frozen=True)
class SpikedModelConfig:
    """All are heuristic, from simulated states of 2 to 6 qubits."""

    max_rank: int = 4
    max_jacobian_entries: int = 2**25
    """Ranks whose Jacobian is larger are not tried."""
    min_residual_dof: int = 3
    max_dof_ratio: float = 0.75
    """Of the model, per measurement."""
    prior_weight: float = 0.1
    """The ridge penalty over the precision of the prior, which is small to avoid bias."""
    max_iterations: int = 12
    tolerance: float = 0.5
    """The decrease of the squared residual at convergence, in residual variances."""
    trend_std: float = 0.1
    """The prior's standard deviation for each term of the trend with a string's weight."""
    min_screened_dimension: int = 32
    """From here a rank is tried only if the residual has an eigenvalue beyond the semicircle."""


CONFIG = SpikedModelConfig()


def _create_trends(matrix: FloatArray) -> list[FloatArray]:
    """Scale the strings of `matrix` by a linear and by a quadratic function of their weight."""
    qubit_count, trends = len(matrix).bit_length() - 1, [remove_trace(matrix)]
    for _ in range(2):
        trends.append(2 * apply_weight_operator(trends[-1]) / qubit_count - 1.5 * trends[-1])
    return trends[1:]


class TangentModel:
    """Generalized least squares about `center`, in its tangent space and along `direction`.

    A subset of the bases measures strings of low weight more often, and local noise damps those
    less. So two more regressors let `direction`, or else `center`, vary with the weight. A weak
    Gaussian prior on the coordinates bounds the variance of those that are not measured.
    """

    def __init__(
        self,
        design: PauliDesign,
        factor: FloatArray,
        weights: FloatArray,
        direction: FloatArray | None = None,
    ) -> None:
        self.design, self.weights = design, weights
        self.center, self._vectors = factor @ factor.conj().T, np.linalg.qr(factor).Q
        directions = _create_trends(self.center if direction is None else direction)
        precisions = [4.0 * design.size] * (2 * factor.size) + [CONFIG.trend_std**-2] * 2
        if direction is not None:
            directions, precisions = [*directions, direction], [*precisions, 1.0]
        self._directions, self._prior_precisions = np.array(directions), np.array(precisions)
        self.jacobian = np.column_stack(
            [design.compute_jacobian(self._vectors), *map(design.measure, directions)]
        )
        self._weighted = self.jacobian.T * weights
        gram = self._weighted @ self.jacobian
        # The prior must also outweigh rounding in the null space that the parameters always have.
        self._ridge = CONFIG.prior_weight * self._prior_precisions
        self._ridge += 1e-9 * gram.diagonal().max(initial=0)
        self._covariance = np.linalg.inv(gram + np.diag(self._ridge))

    @functools.cached_property
    def _solution_operator(self) -> FloatArray:
        return np.asarray(self._covariance @ self._weighted)

    @functools.cached_property
    def leverages(self) -> FloatArray:
        """The derivative of each fitted expectation with respect to its own value."""
        return np.asarray(np.einsum("mp,pm->m", self.jacobian, self._solution_operator))

    def solve(self, values: FloatArray) -> FloatArray:
        """Fit coordinates to rows of `values`."""
        return np.asarray(values @ self._solution_operator.T)

    def compute_residuals(self, values: FloatArray) -> FloatArray:
        """Subtract their fit from rows of `values`."""
        return np.asarray(values - self.solve(values) @ self.jacobian.T)

    def expand(self, coordinates: FloatArray) -> FloatArray:
        """Convert one vector of coordinates to a Hermitian matrix."""
        count = self._vectors.size
        block = (coordinates[:count] + 1j * coordinates[count : 2 * count]).reshape(
            self._vectors.T.shape
        )
        half = self._vectors @ block.conj()
        shift = np.tensordot(coordinates[2 * count :], self._directions, 1)
        return np.asarray(half + half.conj().T + shift)

    def _compute_gradient(self, matrix: FloatArray) -> FloatArray:
        """Apply the adjoint of `expand` to a Hermitian matrix."""
        overlaps = np.tensordot(self._directions, matrix.conj(), 2).real
        return np.concatenate([2 * to_real((matrix @ self._vectors).T.ravel()), overlaps])

    def predict_unmeasured(self, values: FloatArray) -> FloatArray:
        """Return the unmeasured part of the linear fit to one vector of `values`."""
        return self.design.remove_measured(self.expand(self.solve(values)))

    def compute_influence(self, unmeasured: FloatArray) -> tuple[FloatArray, float]:
        """Differentiate the inner product of `unmeasured` with the prediction, by the values.

        Also return the variance of the part of that product which only the prior determines.
        """
        solved = self._covariance @ self._compute_gradient(unmeasured)
        prior_variance = np.sum((self._ridge * solved) ** 2 / self._prior_precisions)
        return np.asarray(solved @ self._weighted), float(prior_variance)

    @functools.cached_property
    def _unmeasured_gram(self) -> FloatArray:
        """The Gram matrix of the Jacobian of the unmeasured strings."""
        vectors, count = self._vectors, self._vectors.size
        basis = np.concatenate([np.eye(count), 1j * np.eye(count)]).reshape(
            2 * count, *vectors.T.shape
        )
        # (X U)ᵀ for X = U Bᴴ + B Uᴴ, with each Bᵀ of the basis.
        products = basis + (basis.conj() @ vectors).mT @ vectors.T
        traces = 2 * to_real(vectors.T.ravel())
        size, rows = self.design.size, np.array([*map(self._compute_gradient, self._directions)])
        tangent = 2 * size * to_real(products.reshape(2 * count, count)) - np.outer(traces, traces)
        total = np.r_[np.c_[tangent, size * rows.T[: 2 * count]], size * rows]
        return np.asarray(total - self.jacobian.T @ self.jacobian)

    def apply_prediction_gram(self, values: FloatArray) -> FloatArray:
        """Apply Kᵀ K to rows of `values`, where K maps them to the unmeasured expectations."""
        return np.asarray(self.solve(values) @ self._unmeasured_gram @ self._solution_operator)

    def compute_prediction_gain(self) -> float:
        """Compute the trace of Kᵀ K."""
        operator = self._solution_operator
        return float(np.vdot(operator @ operator.T, self._unmeasured_gram))


def count_spiked_dof(rank: int, size: int) -> int:
    """Count the real parameters of a Hermitian matrix of this rank."""
    return rank * (2 * size - rank)


def can_fit_rank(rank: int, size: int, count: int) -> bool:
    """Return whether `count` measurements leave enough residual degrees of freedom at `rank`."""
    max_dof = min(CONFIG.max_dof_ratio * count, count - CONFIG.min_residual_dof)
    return count_spiked_dof(rank, size) <= max_dof


def _refine_factor(
    design: PauliDesign, values: FloatArray, weights: FloatArray, factor: FloatArray
) -> FloatArray:
    """Minimize the weighted residual of `factor` times its adjoint, by Levenberg-Marquardt."""
    size, rank = factor.shape
    residual = values - design.measure(factor @ factor.conj().T)
    loss, damping = float(weights @ residual**2), 1e-4
    residual_dof = len(values) - count_spiked_dof(rank, size)
    for iteration in range(CONFIG.max_iterations):
        raise_if_cancelled()
        report_progress(f"Fitting rank {rank} for standard errors", iteration)
        scaled = design.compute_jacobian(factor) * weights[:, None] ** 0.5
        gram, gradient = scaled.T @ scaled, (weights**0.5 * residual) @ scaled
        identity = np.eye(len(gram)) * (gram.trace() / len(gram) + 1e-300)
        while damping < 100:
            step = np.linalg.solve(gram + damping * identity, gradient).reshape(2, rank, size)
            trial = factor + (step[0] + 1j * step[1]).T
            trial_residual = values - design.measure(trial @ trial.conj().T)
            if (decrease := loss - float(weights @ trial_residual**2)) >= 0:
                break
            damping *= 30
        else:
            break
        factor, residual, loss = trial, trial_residual, loss - decrease
        damping = max(damping / 10, 1e-9)
        if decrease <= CONFIG.tolerance * loss / residual_dof:
            break
    return factor


def generate_factors(
    design: PauliDesign, values: FloatArray, weights: FloatArray, start: FloatArray
) -> Iterator[FloatArray]:
    """Yield least-squares factors of rank 0, 1, …, from the eigenvectors of the state `start`."""
    size, count = design.size, len(values)
    yield (factor := np.zeros((size, 0), complex))
    eigenvalues, vectors = np.linalg.eigh(start)
    for rank in range(1, min(CONFIG.max_rank, size - 1) + 1):
        is_large = 2 * rank * size * count > CONFIG.max_jacobian_entries
        if is_large or not can_fit_rank(rank, size, count):
            return
        if size >= CONFIG.min_screened_dimension:
            residual = values - design.measure(factor @ factor.conj().T)
            spectrum = np.linalg.eigvalsh(design.invert((weights**0.5 * residual)[None])[0])
            if spectrum[-1] <= 2 * spectrum.std():
                return
        spikes = (eigenvalues[-rank:] - eigenvalues[:-rank].mean()).clip(1e-3)
        yield (factor := _refine_factor(design, values, weights, vectors[:, -rank:] * spikes**0.5))


def select_factor(
    design: PauliDesign,
    values: FloatArray,
    weights: FloatArray,
    start: FloatArray,
    direction: FloatArray | None,
    noise_level: float,
) -> FloatArray:
    """Select the rank by generalized cross-validation, with `direction` as one more regressor.

    `noise_level` is the weighted mean square of the noise, or 0 if it is unknown.
    """
    best_factor, best_score = start[:, :0], np.inf
    image = np.zeros(len(values)) if direction is None else design.measure(direction)
    for factor in generate_factors(design, values, weights, start):
        residual = values - design.measure(factor @ factor.conj().T)
        explained = (weights * image @ residual) ** 2 / (weights @ image**2 + 1e-300)
        dof = max(len(values) - count_spiked_dof(factor.shape[1], design.size), 1)
        variance = max((weights @ residual**2 - explained) / dof, noise_level, 1e-24)
        score = float(compute_rank_criterion(np.array(variance), np.array(dof)))
        if score < best_score:
            best_factor, best_score = factor, score
        elif factor.shape[1] > best_factor.shape[1] + 1:
            break
        if variance <= max(noise_level * (1 + 2 * (2 / dof) ** 0.5), 1e-24):
            break
    return best_factor
