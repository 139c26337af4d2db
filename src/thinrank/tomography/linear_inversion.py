"""An unbiased estimate of a state, which need not be positive, and the errors of its functionals.

Measured Pauli strings keep their observed expectations, and `spiked_model` predicts the others. A
linear functional of this estimate is the regression estimator of survey sampling.
"""

__lazy_modules__ = ["scipy.special"]

import functools
import math
from typing import NamedTuple

import numpy as np
import scipy.special

from thinrank.core.arrays import FloatArray
from thinrank.core.checks import create_generator
from thinrank.solvers.dense.density_diagnostics import DensityDiagnostics
from thinrank.tomography.design import PauliDesign, remove_trace
from thinrank.tomography.noise_estimation import NoiseEstimate
from thinrank.tomography.spiked_model import TangentModel, select_factor
from thinrank.tomography.state_result import StateResult

_MIN_VARIANCE = 1e-10  # Keeps the weights of exact expectations finite.
# Heuristic. Random probes of a trace average over at least this many squared errors.
_PROBE_ENTRIES, _MIN_PROBES, _MAX_PROBES = 4096, 4, 256
# Heuristic. The model error is its estimate less this many of its standard deviations.
_MODEL_ERROR_MARGIN = 0.5


class VarianceTerm(NamedTuple):
    """One independent part of a variance, and the degrees of freedom of its estimate."""

    variance: float
    dof: float = math.inf


class ModelEstimate(NamedTuple):
    """An estimate that may include predictions of unmeasured strings."""

    value: float
    error: float
    noise_error: float
    """The standard error from the noise alone, without the error of the model."""


def combine_variances(*terms: VarianceTerm) -> float:
    """Return a standard error that is widened, by Satterthwaite's t, to give normal 95% limits."""
    total = sum(term.variance for term in terms)
    if not (spread := sum(term.variance**2 / term.dof for term in terms)):
        return math.sqrt(total)
    ratio = scipy.special.stdtrit(total**2 / spread, 0.975) / scipy.special.ndtri(0.975)
    return math.sqrt(total) * float(ratio)


class LinearInversion:
    """The estimate for one result. `target`, if given, is one more regressor of the model."""

    def __init__(
        self, result: StateResult, noise: NoiseEstimate, target: FloatArray | None = None
    ) -> None:
        self.result, self.noise, self.noise_estimate = result, noise.noise, noise
        self.values, self.design = result.pauli_data.values, PauliDesign(result.pauli_data.operator)
        self._direction = None if target is None else remove_trace(target)
        self.is_complete = not self.design.unmeasured_count

    @functools.cached_property
    def model(self) -> TangentModel:
        """The model of the unmeasured strings."""
        design, values, direction = self.design, self.values, self._direction
        nominal = self.noise.nominal_variances.clip(_MIN_VARIANCE)
        noise_level = float(np.mean(self.noise.variances / nominal))
        factor = select_factor(
            design, values, 1 / nominal, self.result.matrix, direction, noise_level
        )
        model = TangentModel(design, factor, 1 / nominal, direction)
        signal = design.measure(model.center if direction is None else direction)
        excess = max(
            self._estimate_model_variance(model, error_weights).variance
            for error_weights in (model.weights, signal**2 + 1e-12)
        )
        if nominal.min() < 10 * excess:  # The most precise strings would get too much weight.
            return TangentModel(design, factor, 1 / (nominal + excess), direction)
        return model

    def _center_values(self, model: TangentModel) -> FloatArray:
        return self.values - self.design.measure(model.center)

    def _estimate_model_variance(self, model: TangentModel, weights: FloatArray) -> VarianceTerm:
        """Estimate the variance of what `model` leaves out of a string, as a weighted mean."""
        residual, residual_fractions = (
            model.compute_residuals(self._center_values(model)),
            1 - model.leverages,
        )
        if (total := float(weights @ residual_fractions)) <= 1e-3 * weights.sum():
            return VarianceTerm(1 / self.design.size)  # The mean square of a pure state's strings.
        noise_terms = weights * residual_fractions * self.noise.variances
        excess = float(weights @ residual**2 - noise_terms.sum())
        margin = _MODEL_ERROR_MARGIN * math.sqrt(
            2 * float(noise_terms**2 @ (1 / residual_fractions.clip(1e-9)))
        )
        dof = total**2 / float(weights**2 @ residual_fractions)
        return VarianceTerm(max(excess - margin, 0) / total, max(dof, 1))

    @functools.cached_property
    def model_variance(self) -> float:
        """The variance of what the model leaves out of an average string."""
        return self._estimate_model_variance(self.model, self.model.weights).variance

    def _estimate_prediction_error(
        self, unmeasured: FloatArray
    ) -> tuple[FloatArray, list[VarianceTerm]]:
        """Return the influence of the values on Tr(`unmeasured` ρ), and its errors beside noise."""
        norm = float(np.vdot(unmeasured, unmeasured).real) / self.design.size
        if norm < 1e-20:
            return np.zeros(len(self.values)), []
        influence, prior_variance = self.model.compute_influence(unmeasured)
        # Errors of the model may concentrate on the strings that matter, as dephasing does.
        error_weights = influence**2 if influence @ influence > 1e-20 else self.model.weights
        variance, dof = self._estimate_model_variance(self.model, error_weights)
        model_term = VarianceTerm(variance * (float(influence @ influence) + norm), dof)
        return influence, [model_term, VarianceTerm(prior_variance)]

    @functools.cached_property
    def unmeasured(self) -> FloatArray:
        """The part of `matrix` on the unmeasured strings."""
        if self.is_complete:
            return np.zeros(self.design.operator.shape, complex)
        correction = self.model.expand(self.model.solve(self._center_values(self.model)))
        return self.design.remove_measured(self.model.center + correction)

    @functools.cached_property
    def matrix(self) -> FloatArray:
        """The estimate, which is Hermitian with trace 1."""
        measured, size = self.design.invert(self.values[None])[0], self.design.size
        return np.asarray(np.eye(size) / size + measured + self.unmeasured)

    @functools.cached_property
    def mixing_errors(self) -> FloatArray:
        """Changes to the state that the data cannot detect, although the model rules them out."""
        (diagnostics,) = self.result._solution.diagnostics
        assert isinstance(diagnostics, DensityDiagnostics)
        return diagnostics.find_mixing_errors(0)

    def estimate_overlap(self, observable: FloatArray) -> ModelEstimate:
        """Estimate Tr(`observable` ρ)."""
        size, dof = self.design.size, self.noise_estimate.dof
        value = float(np.vdot(observable, self.matrix).real)
        coefficients = self.design.measure(observable) / size
        influence, terms = self._estimate_prediction_error(self.design.remove_measured(observable))
        noise_variance = float(self.noise.compute_variance((coefficients + influence)[None])[0])
        overlaps = np.abs(np.tensordot(self.mixing_errors, observable.conj(), 2))
        terms += [VarianceTerm(noise_variance, dof), VarianceTerm(float(overlaps @ overlaps))]
        return ModelEstimate(value, combine_variances(*terms), math.sqrt(noise_variance))

    def _sample_probes(self) -> tuple[FloatArray, FloatArray]:
        """Draw rows of noise, and as many of unit variance."""
        rng = create_generator(self.result.seed, "purity probes")
        count = min(max(_PROBE_ENTRIES // len(self.values), _MIN_PROBES), _MAX_PROBES)
        noise = self.noise.sample_errors(rng, count if self.is_complete else 4 * count)
        return noise, rng.standard_normal(noise.shape)

    def estimate_purity(self) -> ModelEstimate:
        """Estimate Tr ρ², as a quadratic form less its bias."""
        values, variances, size = self.values, self.noise.variances, self.design.size
        probes, unit_probes = self._sample_probes()
        # All sums are over strings, whose squares add up to `size` times the purity.
        total = 1 + float(np.sum(values**2 - variances))
        # Half the gradient of the quadratic form by the values: at them, and then at each probe.
        gradients = np.r_[values[None], probes]
        model_variances = np.zeros(len(gradients))
        terms: list[VarianceTerm] = []
        if not self.is_complete:
            inputs = probes + self.model_variance**0.5 * unit_probes
            gradients[1:] = inputs
            inputs = np.r_[self._center_values(self.model)[None], inputs]
            extra, prediction_gradients, residual_gradients = self._estimate_unmeasured_squares(
                inputs, probes
            )
            total += extra
            gradients += prediction_gradients + residual_gradients
            model_variances = self.model_variance * np.sum(residual_gradients**2, axis=1)
            _, terms = self._estimate_prediction_error(2 * size * self.unmeasured)
            omitted = 2 * self.design.unmeasured_count * self.model_variance**2
            terms.append(VarianceTerm(omitted, max(float(np.sum(1 - self.model.leverages)), 1)))
        gradients[0] += values * (self.noise.jackknife_factors - 1)
        noise_variances = self.noise.compute_variance(gradients)
        first_order = 4 * (noise_variances + model_variances)
        # At the observed values, the first-order variance counts the second-order one twice.
        second_order = float(first_order[1:].mean()) / 2
        variance = max(float(first_order[0]) - second_order, second_order)
        _, dof, ambiguous_variance = self.noise_estimate
        mixing = size * float(np.sum(np.abs(self.mixing_errors) ** 2))
        ambiguity = (size**2 - 1) * ambiguous_variance + mixing
        terms += [VarianceTerm(variance, dof), VarianceTerm((ambiguity / 1.96) ** 2)]
        noise_error = 2 * math.sqrt(max(noise_variances[0], noise_variances[1:].mean() / 2))
        return ModelEstimate(total / size, combine_variances(*terms) / size, noise_error / size)

    def _estimate_unmeasured_squares(
        self, inputs: FloatArray, noise_probes: FloatArray
    ) -> tuple[float, FloatArray, FloatArray]:
        """Sum the squares of the unmeasured strings, from the first row of `inputs`.

        The sum is that of the predictions, less their variance, plus what the model leaves out.
        Also return half the gradient of the first and of the last part, at each row.
        """
        model, size, weights = self.model, self.design.size, self.model.weights
        gradients = model.apply_prediction_gram(inputs)
        gradients[0] = size * model.compute_influence(self.unmeasured)[0]
        residuals = model.compute_residuals(inputs)
        noise_fits = noise_probes - model.compute_residuals(noise_probes)
        noise_in_prediction = np.vdot(noise_probes, model.apply_prediction_gram(noise_probes))
        noise_in_fit = np.vdot(noise_probes, weights * noise_fits)
        gain = (self.design.unmeasured_count - model.compute_prediction_gain()) / max(
            float(weights @ (1 - model.leverages)), 1e-300
        )
        excess = weights @ (residuals[0] ** 2 - self.noise.variances)
        total = size * np.vdot(self.unmeasured, self.unmeasured).real + gain * excess
        total += (gain * noise_in_fit - noise_in_prediction) / len(noise_probes)
        return float(total), gradients, gain * weights * residuals
