"""The two training recipes for LSVT: the published one, and a faster staged one.

References
----------
Shanmugam and Kalyani (2021), "Deep learned SVT: Unrolling singular value thresholding to obtain
better MSE".
"""

import itertools

import torch
from torch import Tensor

from thinrank.iterations.svt import apply_svt_step
from thinrank.linalg.spectrum import compute_spectrum
from thinrank.networks.architectures import map_fields
from thinrank.networks.lsvt import LSVT
from thinrank.training.config import LSVT_CONFIG as CONFIG
from thinrank.training.dataset import Dataset
from thinrank.training.optimizers import Adam, FullMatrixAdam
from thinrank.training.trainer import Stage, Trainer, compute_mean_square, compute_weight_rms


def run_paper_recipe(
    trainer: Trainer[LSVT], learning_rate: float | None, batch_size: int | None
) -> None:
    """Run Adam at a constant rate on the raw parameters and the plain MSE."""
    network = map_fields(lambda field: field.clone().requires_grad_(), trainer.best)
    stage = Stage(
        "all parameters",
        lambda: network,
        Adam(list(network)),
        batch_size or CONFIG.paper_batch_size,
        log_loss=False,
        max_stalled_validations=CONFIG.paper_max_stalled_validations,
    )
    trainer.run_stage(stage, itertools.repeat(learning_rate or CONFIG.paper_learning_rate))


def run_fast_recipe(
    trainer: Trainer[LSVT], learning_rate: float | None, batch_size: int | None
) -> None:
    """Train three scalars per layer on a log scale, and then the weights as well."""
    rate = learning_rate or CONFIG.learning_rate
    initial = _stabilize_layers(trainer.best, trainer.dataset)
    trainer.update_best(initial)
    log_factors = initial.steps.new_zeros(3, initial.layers, requires_grad=True)
    stage = Stage(
        "scalars",
        lambda: _scale_parameters(initial, initial.weights, log_factors),
        FullMatrixAdam(log_factors),
        batch_size or CONFIG.scalar_batch_size,
    )
    trainer.run_cosine_schedule(stage, rate, CONFIG.scalar_steps)
    # A weight update adds noise to the output, which must stay below the remaining error.
    trainer.run_weight_rounds(
        _create_weight_stage, lambda: rate * trainer.relative_error, batch_size
    )


@torch.no_grad()
def _stabilize_layers(network: LSVT, dataset: Dataset) -> LSVT:
    """Lower, layer by layer, any τ that zeroes the output and any δ that increases the residual.

    A layer whose threshold exceeds every singular value has zero gradient, and would never train.
    """
    operator, (measurements, _) = dataset.operator, dataset.sample_batch(CONFIG.init_batch_size)
    dual, residual = torch.zeros_like(measurements), measurements
    thresholds, steps = network.thresholds.clone(), network.steps.clone()
    for layer, tau in enumerate(network.thresholds.tolist()):
        for _ in range(CONFIG.max_step_halvings):
            norms = compute_spectrum(operator.spread(dual + steps[layer] * residual)).values.amax(1)
            median_norm = float(norms[norms > 0].median()) if norms.any() else tau
            thresholds[layer] = min(tau, median_norm / 2)
            next_dual, estimate = apply_svt_step(
                operator, dual, residual, thresholds[layer], steps[layer]
            )
            next_residual = measurements - operator.measure(estimate)
            limit = CONFIG.max_residual_growth * compute_mean_square(residual)
            if compute_mean_square(next_residual) <= limit:
                break
            steps[layer] /= 2
        dual, residual = next_dual, next_residual
    return network._replace(thresholds=thresholds, steps=steps)


def _scale_parameters(network: LSVT, weights: Tensor, log_factors: Tensor) -> LSVT:
    """Multiply `weights`, τ and δ by the exponentials of the three rows of `log_factors`."""
    gain, tau, delta = log_factors.exp()
    return LSVT(weights * gain[:, None, None], network.thresholds * tau, network.steps * delta)


def _create_weight_stage(initial: LSVT, batch_size: int) -> Stage[LSVT]:
    log_factors = initial.steps.new_zeros(3, initial.layers, requires_grad=True)
    update = torch.zeros_like(initial.weights, requires_grad=True)
    weight_rms = compute_weight_rms(initial.weights)
    return Stage(
        "weights",
        lambda: _scale_parameters(
            initial,
            torch.add(initial.weights, update, alpha=weight_rms),
            log_factors * CONFIG.scalar_rate_factor,
        ),
        Adam([log_factors, update]),
        batch_size,
        max_stalled_validations=CONFIG.weight_max_stalled_validations,
    )
