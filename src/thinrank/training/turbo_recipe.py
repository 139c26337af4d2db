"""The turbo recipe: select an initial network, train the MLPs, then learn the back-projections."""

import math

import numpy as np
import torch
from torch import Tensor

from thinrank.core.arrays import Array, FloatArray, cast_like, compute_row_scales, to_numpy
from thinrank.core.checks import create_generator
from thinrank.networks.turbo import Controls, Turbo
from thinrank.operators.base import Operator
from thinrank.training.config import TURBO_CONFIG as CONFIG
from thinrank.training.dataset import Dataset
from thinrank.training.linear_prior import LinearPriorRegression
from thinrank.training.optimizers import Adam
from thinrank.training.trainer import Stage, Trainer, compute_weight_rms


def run_turbo_recipe(
    trainer: Trainer[Turbo], seed: int, learning_rate: float | None, batch_size: int | None
) -> None:
    """Train from the untrained network in `trainer.best`."""
    dataset = trainer.dataset
    rate_factor = (learning_rate or CONFIG.learning_rate) / CONFIG.learning_rate
    initial, fold_overrides = _select_initial_network(trainer, seed)
    stage = _create_mlp_stage(initial, dataset.matrices, batch_size or CONFIG.batch_size)
    trainer.run_cosine_schedule(
        stage._replace(fold_overrides=fold_overrides),
        rate_factor * (CONFIG.learning_rate * min(math.sqrt(4 / initial.layers), 1)),
        int(np.clip(CONFIG.steps_per_layer * initial.layers, *CONFIG.step_count_range)),
    )
    if _can_learn_dense_maps(dataset.operator):
        basis = cast_like(_get_basis_matrix(initial, dataset.operator), dataset.matrices)
        trainer.run_weight_rounds(
            lambda best, size: _create_map_stage(best, basis, size)._replace(
                fold_overrides=fold_overrides
            ),
            lambda: rate_factor * CONFIG.map_learning_rate,
            batch_size,
        )


def _create_mlp_stage(initial: Turbo, matrices: Tensor, batch_size: int) -> Stage[Turbo]:
    standard_error = math.sqrt(float(matrices.var(0).mean()) / len(matrices))
    hidden, output, mean = updates = [
        torch.zeros_like(field, requires_grad=True)
        for field in (initial.hidden, initial.output, initial.mean)
    ]
    return Stage(
        "layers",
        lambda: initial._replace(
            hidden=initial.hidden + hidden,
            output=initial.output + CONFIG.output_rate_factor * output,
            mean=initial.mean + CONFIG.mean_rate_factor * standard_error * mean,
        ),
        Adam(updates, clip_gradients=True),
        batch_size,
    )


def _create_map_stage(initial: Turbo, basis: Tensor, batch_size: int) -> Stage[Turbo]:
    maps = initial.maps if len(initial.maps) else basis.repeat(initial.layers + 1, 1, 1)
    update, weight_rms = torch.zeros_like(maps, requires_grad=True), compute_weight_rms(basis)
    return Stage(
        "weights",
        lambda: initial._replace(maps=torch.add(maps, update, alpha=weight_rms)),
        Adam([update], clip_gradients=True),
        batch_size,
        max_stalled_validations=CONFIG.map_max_stalled_validations,
        min_improvement=CONFIG.map_min_improvement,
    )


def _can_learn_dense_maps(operator: Operator) -> bool:
    """Return whether the operator is fixed, and small enough for a dense back-projection."""
    weight_count = operator.n_measurements * math.prod(operator.shape)
    return weight_count <= CONFIG.max_dense_weights and not operator.has_gaps


def _get_basis_matrix(network: Turbo, operator: Operator) -> FloatArray:
    """Return the orthonormal rows of the whitened operator."""
    return to_numpy(network.basis, "basis") if len(network.basis) else operator.to_matrix()


def _select_initial_network(
    trainer: Trainer[Turbo], seed: int
) -> tuple[Turbo, list[dict[str, Tensor]]]:
    """Select by validation among OAMP with and without a prior mean and a linear prior.

    Return the network, and the `Stage.fold_overrides` for training it.
    """
    dataset, oamp = trainer.dataset, trainer.best
    mean = dataset.matrices.mean(0).reshape(1, -1)
    # The entries have an RMS of 1, so this compares the mean with two standard errors.
    has_mean = float(mean.abs().square().mean()) * len(dataset.matrices) > 4
    candidates: list[tuple[Turbo, LinearPriorRegression | None]] = []
    for network in [oamp, oamp._replace(mean=mean)] if has_mean else [oamp]:
        candidates.append((network, None))
        if regression := _fit_linear_prior(network, dataset, seed):
            fields = {
                name: cast_like(array, oamp.output)
                for name, array in regression.best.fields.items()
            }
            with_prior = network._replace(**fields)
            # Mild shrinkage with a unit step suits data that is only approximately low rank.
            log_rate = math.log(with_prior.estimators.shape[1] / with_prior.estimators.shape[2])
            damped = _set_biases(
                with_prior, threshold=-1.5, shrink=-0.3, onsager=-1, log_step_factor=log_rate
            )
            candidates += [(with_prior, regression), (damped, regression)]
            # These layers are the identity, so the model is never worse than the linear estimator.
            trainer.update_best(
                _set_biases(with_prior, threshold=-10, shrink=-10, onsager=-1, log_step_factor=-20)
            )
    network, regression = min(
        candidates,
        key=lambda pair: (
            trainer.compute_validation_mse(pair[0]) * CONFIG.mean_penalty ** len(pair[0].mean)
        ),
    )
    trainer.update_best(network)
    if regression is None:
        return network, []
    # Cross-fitting: in-sample errors of the estimators are too small to train the layers on.
    fold_masks = (
        _subsample_stack(
            dataset.create_fold_mask(fold, CONFIG.fold_count), CONFIG.prior_sample_sizes[0]
        )
        for fold in range(CONFIG.fold_count)
    )
    return network, [
        {"estimators": cast_like(regression.refit_estimators(~mask), oamp.output)}
        for mask in fold_masks
    ]


def _subsample_stack(stack: Array, max_count: int) -> Array:
    """Return at most `max_count` evenly spaced items."""
    return stack[:: math.ceil(len(stack) / max_count)]


def _fit_linear_prior(network: Turbo, dataset: Dataset, seed: int) -> LinearPriorRegression | None:
    """Return the fitted regression, or None if it is infeasible or no better than the adjoint."""
    operator, (training_size, validation_size) = dataset.operator, CONFIG.prior_sample_sizes
    if not _can_learn_dense_maps(operator):
        return None

    def whiten_examples(measurements: Tensor, matrices: Tensor) -> list[FloatArray]:
        _, values = network.whiten_problem(measurements, operator)
        centered = matrices.flatten(1) - (network.mean if len(network.mean) else 0)
        tensors = values, centered, compute_row_scales(values, network.noise_gains)
        return [to_numpy(tensor, "examples") * np.float64(1) for tensor in tensors]

    matrices = _subsample_stack(dataset.matrices, training_size)
    training = whiten_examples(operator.measure(matrices), matrices)
    validation = whiten_examples(
        *(_subsample_stack(tensor, validation_size) for tensor in dataset.validation)
    )
    basis = _get_basis_matrix(network, operator)
    noise = np.full(len(basis), (float(network.noise.sum()) + torch.finfo(torch.float32).eps) ** 2)
    if len(network.noise_gains):
        noise *= to_numpy(network.noise_gains, "gains")
    regression = LinearPriorRegression(
        basis, noise, training, validation, create_generator(seed, "kinds")
    )
    return regression if regression.improves_on_adjoint else None


def _set_biases(network: Turbo, **biases: float) -> Turbo:
    """Return a copy of `network` with the biases of these `Controls` set in every layer."""
    output = network.output.clone()
    for name, bias in biases.items():
        output[:, Controls._fields.index(name), -1] = bias
    return network._replace(output=output)
