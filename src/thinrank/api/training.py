"""`train`: argument validation for `thinrank.training.fit`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from thinrank.core.arrays import Array, FloatArray, compute_rms, to_numpy
from thinrank.core.checks import check_choice, check_count, check_finite, check_positive
from thinrank.core.errors import InputError
from thinrank.core.extras import check_device, get_device, import_torch
from thinrank.core.progress import Progress, check_progress
from thinrank.networks.architectures import ARCHITECTURES
from thinrank.networks.model import Model
from thinrank.operators.adjoint_test import check_operator
from thinrank.operators.base import Operator, flatten_batch
from thinrank.operators.structure import Structure

MIN_EXAMPLES = 10
MAX_LAYERS = 200
MAX_STEPS = 100_000
MAX_LSVT_WEIGHTS = 2**29


def train(
    operator: Operator,
    examples: Any,
    layers: int = 6,
    architecture: str = "turbo",
    noise: float = 0.0,
    seed: int = 0,
    *,
    structure: str | None = None,
    recipe: str = "fast",
    tau: float | None = None,
    delta: float | None = None,
    steps: int = MAX_STEPS,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    device: Any = None,
    progress: Callable[[Progress], object] | None = None,
) -> Model:
    """Train a network to recover matrices like `examples` from `operator`'s measurements.

    Some examples are held out for early stopping, and the network with the lowest error on them is
    returned. Ctrl-C returns the best network so far, with `model.training.interrupted` set.

    Parameters
    ----------
    operator : Operator
        The measurement operator.
    examples : array or tensor of shape (count, rows, cols)
        At least 10 matrices, in any units.
    layers : int, default 6
        Each costs one decomposition and one product with the operator and its adjoint.
    architecture : {"turbo", "lsvt"}, default "turbo"
        "turbo" is unrolled orthogonal AMP. "lsvt" is Learned SVT, which is far less accurate at
        about the same cost.
    noise : float, default 0
        The standard deviation of the noise on each measurement.
    seed : int, default 0
        Seeds the initial weights, the batches and the noise.
    structure : {"symmetric", "hermitian", "psd", "density"}, optional
        A constraint that the examples satisfy, and onto which the estimates are projected.
    recipe : {"fast", "paper"}, default "fast"
        For LSVT. "paper" is Adam at 1e-4 on the raw parameters, in batches of 1,000.
    tau, delta : float, optional
        LSVT's initial threshold and step size, by default SVT's. The fast recipe lowers a
        threshold that zeroes a layer's output, and a step size that increases the residual.
    steps : int, default 100000
        The maximum number of gradient steps. With 0, LSVT is SVT.
    learning_rate : float, optional
        Overrides the recipe's learning rate.
    batch_size : int, optional
        Overrides the recipe's batch sizes.
    device : str or torch.device, optional
        The device to train on. By default, that of `examples`.
    progress : callable, optional
        Called with a `Progress` after each validation, for example `print`.

    Returns
    -------
    Model
        The trained model. Its `training` holds the validation score.

    Raises
    ------
    InputError
        If an argument is invalid.
    DivergenceError
        If the loss diverges.
    MissingExtraError
        If PyTorch is not installed.
    """
    check_operator(operator)
    check_progress(progress)
    check_choice(architecture, "architecture", ARCHITECTURES)
    check_choice(recipe, "recipe", ["fast", "paper"])
    if architecture != "lsvt" and (recipe != "fast" or tau is not None or delta is not None):
        raise InputError(
            f"tau, delta and recipe apply only to LSVT, not to {architecture!r}; "
            "pass architecture='lsvt'."
        )
    matrices = _validate_examples(operator, examples)
    layers = check_count(layers, "layers", maximum=MAX_LAYERS)
    weight_count = layers * operator.n_measurements * matrices[0].size
    if architecture == "lsvt" and weight_count > MAX_LSVT_WEIGHTS:
        raise InputError(
            f"{layers} layers for this operator need {weight_count:,} weights, "
            f"and the limit is {MAX_LSVT_WEIGHTS:,}."
        )
    import_torch("Training")
    from thinrank.training.fit import Settings, train_model

    if device is None:
        device = get_device(examples) or "cpu"
    settings = Settings(
        layers=layers,
        architecture=architecture,
        noise=check_positive(noise, "noise", allow_zero=True),
        seed=check_count(seed, "seed", minimum=0),
        recipe=recipe,
        tau=tau,
        delta=delta,
        steps=check_count(steps, "steps", minimum=0),
        learning_rate=None
        if learning_rate is None
        else check_positive(learning_rate, "learning_rate"),
        batch_size=None if batch_size is None else check_count(batch_size, "batch_size"),
        device=check_device(device),
    )
    progress = progress or (lambda _: None)
    if structure is None:
        return train_model(operator, matrices, settings, progress)
    constraint = Structure.from_name(structure, operator)
    _check_structure(constraint, matrices)
    # At inference a measurement and its mirror image have the same noise, so it does not average.
    lifted_settings = dataclasses.replace(settings, noise=settings.noise * 2**0.5)
    model = train_model(constraint.operator, matrices, lifted_settings, progress)
    record = model.training and dataclasses.replace(model.training, noise=settings.noise)
    return Model(operator, model.parameters, record, structure)


def _check_structure(structure: Structure, matrices: FloatArray, tolerance: float = 1e-3) -> None:
    """Require that projection barely changes each of up to 100 evenly spaced examples."""
    stride = -(-len(matrices) // 100)
    sample = matrices[::stride]
    is_violated = compute_rms(
        structure.project_matrices(sample) - sample
    ) > tolerance * compute_rms(sample)
    if is_violated.any():
        raise InputError(
            f"Not all of the examples have the structure {structure.name!r}: example "
            f"{is_violated.argmax() * stride} violates it by more than {tolerance:g} of its norm."
        )


def _validate_examples(operator: Operator, examples: Any) -> Array:
    matrices, batch_shape = flatten_batch(
        operator, to_numpy(examples, "examples"), operator.shape, "examples"
    )
    if len(matrices) < MIN_EXAMPLES:
        raise InputError(
            f"Training needs at least {MIN_EXAMPLES} examples, and preferably thousands, but "
            f"shape {(*batch_shape, *operator.shape)} has only {len(matrices)}."
        )
    check_finite(matrices.reshape(*batch_shape, *operator.shape), "examples")
    if not matrices.any():
        raise InputError(f"All {len(matrices)} examples are zero, so there is nothing to learn.")
    return matrices
