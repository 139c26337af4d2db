"""Orthogonal approximate message passing (OAMP; Ma and Ping, 2017), with a spectral denoiser.

This is the turbo network's layer without learned parameters, damped by a line search.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from thinrank.core.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    cast_like,
    compute_real_dots,
    compute_squared_norms,
    get_smallest_normal,
)
from thinrank.core.progress import report_progress
from thinrank.iterations.oamp import (
    DenoisedSpectrum,
    ErrorVariances,
    ShrinkageCurve,
    cap_divergence,
    compute_normalized_spectrum,
    denoise_spectrum,
    estimate_error_variances,
)
from thinrank.linalg.batch_loop import assign_problems, iterate, select_problems
from thinrank.linalg.rows import add_scaled
from thinrank.solvers.measurement_model import (
    BatchFit,
    MeasurementModel,
    WhitenedBatch,
    compute_rank_criterion,
)


@dataclasses.dataclass(frozen=True)
class OampConfig:
    """The stopping rules and safeguards of OAMP. All are heuristic."""

    max_warm_start_iterations: int = 11
    """In single precision, while each leaves less than 60% of the squared residual."""
    max_iterations: int = 1000
    """In one search for an exact fit."""
    max_stalled_iterations: tuple[int, int] = (8, 100)
    """Without a decrease of `min_criterion_decrease`, in the first search and in the second."""
    min_criterion_decrease: float = 0.03
    stationary_tolerance: float = 3e-3
    """Under a costly operator, a search also ends if the residual's relative change is below it."""
    max_damping: float = 0.6
    """The largest weight of the previous iterate in the line search."""
    max_fixed_point_iterations: int = 60
    fixed_point_tolerance: float = 0.03
    """The relative change in the residual and in the noise variance, on noisy data."""
    noisy_log_threshold: float = 0.3
    """The denoiser's threshold on noisy data. It is above the default, since the largest singular
    value of a small noise matrix often exceeds the bulk edge."""
    min_gain: float = 0.25
    """The denoiser's gain below which the final estimate drops a component."""


CONFIG = OampConfig()


class _Iterate(NamedTuple):
    values: FloatArray
    """The whitened measurements."""
    estimate: FloatArray
    residual: FloatArray
    noise_variance: FloatArray
    """That assumed for the least noisy measurement."""


type _SearchState = tuple[FloatArray, FloatArray, IndexArray, _Iterate]
"""The lowest rank criterion, its noise variance, the iterations since then, and the iterate."""


def _denoise_linear_step(
    model: MeasurementModel, state: _Iterate, curve: ShrinkageCurve
) -> tuple[DenoisedSpectrum, ErrorVariances]:
    """Take the linear MMSE step, and evaluate `curve` on the singular values of its output."""
    whitened, noise_variance = model.whitened, state.noise_variance[:, None]
    if whitened.noise_gains is not None:
        noise_variance = (noise_variance + model.rounding_variance) * whitened.noise_gains
    variances = estimate_error_variances(
        state.residual,
        noise_variance if whitened.noise_gains is not None or noise_variance.any() else None,
        whitened.rank,
        math.prod(model.shape),
    )
    noisy = whitened.basis.spread(state.residual * variances.step)
    noisy += state.estimate
    spectrum = compute_normalized_spectrum(noisy, variances.variance + model.rounding_variance)
    return denoise_spectrum(spectrum, curve), variances


def _apply_oamp_step(
    model: MeasurementModel, state: _Iterate, curve: ShrinkageCurve
) -> tuple[_Iterate, Callable[[], FloatArray], FloatArray, FloatArray]:
    """Take a linear step, denoise, apply the Onsager correction, and damp.

    Return the next iterate, a function that computes the denoised estimate's residual, that
    estimate's degrees of freedom, and the Wiener gains.
    """
    denoised, variances = _denoise_linear_step(model, state, curve)
    alpha = cap_divergence(denoised.divergence)
    estimate = denoised.compute_extrinsic(alpha)
    residual = state.values - model.whitened.basis.measure(estimate)

    def compute_denoised_residual() -> FloatArray:
        # The denoised estimate is (1 - α) X + α R, so its residual needs no further product.
        input_term = state.residual * (alpha[:, None] * (1 - variances.step))
        return np.asarray(add_scaled(input_term, 1 - alpha, residual))

    # Minimize the residual on the line through the last two estimates. Without this damping,
    # small problems with few measurements cycle.
    direction = state.residual - residual
    weighted = (
        direction if model.whitened.noise_gains is None else direction * variances.wiener_gain
    )
    damping = (
        -compute_real_dots(residual, weighted)
        / (compute_real_dots(direction, weighted) + get_smallest_normal(direction))
    ).clip(-1, CONFIG.max_damping)
    updated = state._replace(
        estimate=add_scaled(estimate, damping, state.estimate - estimate),
        residual=add_scaled(residual.copy(), damping, direction),
    )
    model_dof = denoised.divergence * math.prod(model.shape)
    return updated, compute_denoised_residual, model_dof, variances.wiener_gain


def _compute_warm_start(
    model: MeasurementModel, values: FloatArray, noise_variance: FloatArray
) -> tuple[_Iterate, IndexArray]:
    """Iterate from zero in single precision, while the residual decreases quickly."""
    target = max(1e-11, model.mse_tolerance) * model.whitened.rank  # Attainable in float32.

    def advance_state(state: _Iterate) -> tuple[_Iterate, BoolArray]:
        updated = _apply_oamp_step(model, state, ShrinkageCurve())[0]
        squared_norm = compute_squared_norms(updated.residual)
        is_slow = ~(squared_norm < 0.6 * compute_squared_norms(state.residual))
        return updated, is_slow | (squared_norm <= target)

    zeros = np.zeros((len(values), *model.shape), values.dtype)
    initial = _Iterate(values, zeros, values, noise_variance)
    if model.whitened.noise_gains is not None:
        return initial, np.zeros(len(values), np.intp)
    single = _Iterate(*(cast_like(field, np.zeros(0, np.float32)) for field in initial))
    single, iterations = iterate(advance_state, single, CONFIG.max_warm_start_iterations)
    estimate = single.estimate.astype(values.dtype)
    residual = values - model.whitened.basis.measure(estimate)
    return initial._replace(estimate=estimate, residual=residual), iterations


def _iterate_to_fixed_point(
    model: MeasurementModel, initial: _Iterate, curve: ShrinkageCurve, updates_noise: bool
) -> tuple[_Iterate, IndexArray]:
    """Iterate on noisy data. With `updates_noise`, each step re-estimates the noise variance."""
    tolerance = CONFIG.fixed_point_tolerance

    def advance_state(state: _Iterate) -> tuple[_Iterate, BoolArray]:
        updated, compute_residual, model_dof, wiener_gain = _apply_oamp_step(model, state, curve)
        if updates_noise:
            # The squared residual per residual degree of freedom, weighted to the measurements
            # in which noise exceeds the estimation error.
            gains = np.broadcast_to(wiener_gain, state.residual.shape)
            leverage = np.minimum(gains * (model_dof / gains.sum(axis=1))[:, None], 0.99)
            weights = 1 - gains + 1e-9
            weighted = compute_residual() * model.noise_weights * np.sqrt(weights)
            variance = compute_squared_norms(weighted) / (weights * (1 - leverage)).sum(axis=1)
            updated = updated._replace(noise_variance=variance)
        change = model.compute_unwhitened_squared_norms(updated.residual - state.residual)
        max_change = tolerance**2 * model.compute_unwhitened_squared_norms(updated.residual)
        noise_change = np.abs(updated.noise_variance - state.noise_variance)
        return updated, (change <= max_change) & (noise_change <= tolerance * state.noise_variance)

    return iterate(advance_state, initial, CONFIG.max_fixed_point_iterations)


def _search_and_denoise(
    model: MeasurementModel,
    batch: WhitenedBatch,
    initial: _SearchState,
    iterations: IndexArray,
    max_stalled_iterations: int,
    curve: ShrinkageCurve,
    is_noise_known: bool,
) -> tuple[BatchFit, _SearchState]:
    """Search for an exact fit until the rank criterion stalls. Denoise the others with `curve`."""
    step_counter = itertools.count(int(iterations.max(initial=0)) + 1)

    def advance_state(search: _SearchState) -> tuple[_SearchState, BoolArray]:
        best_score, best_variance, stalled_count, state = search
        if not is_noise_known:
            state = state._replace(noise_variance=model.estimate_noise_bound(state.residual))
        previous = state.residual
        state, compute_residual, model_dof, _ = _apply_oamp_step(model, state, ShrinkageCurve())
        residual_dof = model.whitened.rank - model_dof
        squared_norm = model.compute_unwhitened_squared_norms(compute_residual())
        variance = squared_norm / np.maximum(residual_dof, 1)
        score = compute_rank_criterion(variance, residual_dof)
        is_better = score < best_score - CONFIG.min_criterion_decrease
        search = (
            np.where(is_better, score, best_score),
            np.where(is_better, variance, best_variance),
            stalled_count := np.where(is_better, 0, stalled_count + 1),
            state,
        )
        is_exact = model.is_exact(state.residual, model.whitened.rank)
        is_stalled = stalled_count >= max_stalled_iterations
        if model.is_costly:
            max_change = CONFIG.stationary_tolerance**2 * compute_squared_norms(previous)
            is_stalled |= compute_squared_norms(state.residual - previous) < max_change
            report_progress("OAMP", next(step_counter))
        return search, is_exact | is_stalled

    search, step_counts = iterate(advance_state, initial, CONFIG.max_iterations)
    (_, best_variance, _, state), iterations = search, iterations + step_counts
    fit = model.truncate_to_numerical_rank(batch, state.estimate, iterations, "oamp")
    if not is_noise_known:
        state = state._replace(noise_variance=best_variance)
    if (is_noisy := ~fit.is_exact & ((not is_noise_known) | (state.noise_variance > 0))).any():
        state, batch, iterations = select_problems((state, batch, iterations), is_noisy)
        for updates_noise in (False,) if is_noise_known else (False, True):
            state, step_counts = _iterate_to_fixed_point(model, state, curve, updates_noise)
            iterations += step_counts
        denoised, _ = _denoise_linear_step(model, state, curve)
        is_kept = denoised.gains > CONFIG.min_gain
        matrices = denoised.spectrum.apply_gains((denoised.gains * is_kept).T)
        noisy_fit = model.evaluate_fit(batch, matrices, is_kept.sum(axis=0), iterations, "oamp")
        assign_problems(fit, is_noisy, noisy_fit)
    return fit, search


def solve_oamp(
    model: MeasurementModel, batch: WhitenedBatch, noise_variance: FloatArray | None
) -> BatchFit:
    """Fit exactly if possible, and otherwise denoise. `noise_variance` is None if unknown."""
    count, is_noise_known = len(batch.values), noise_variance is not None
    state, iterations = _compute_warm_start(
        model, batch.values, np.zeros(count) if noise_variance is None else noise_variance
    )
    search = np.full(count, np.inf), model.compute_signal_power(batch), np.zeros(count, int), state
    curve = ShrinkageCurve(log_threshold=CONFIG.noisy_log_threshold)
    fit, search = _search_and_denoise(
        model, batch, search, iterations, CONFIG.max_stalled_iterations[0], curve, is_noise_known
    )
    # Near the phase transition, the search stalls for many iterations before it converges. In
    # heavy noise, true components are near the bulk edge, so the threshold is the default one.
    if (is_hard := ~(fit.is_exact | model.is_significant(batch, fit))).any():
        search, batch, iterations = select_problems((search, batch, fit.iterations), is_hard)
        retried, _ = _search_and_denoise(
            model,
            batch,
            search,
            iterations,
            CONFIG.max_stalled_iterations[1],
            ShrinkageCurve(),
            is_noise_known,
        )
        assign_problems(fit, is_hard, retried)
    return fit
