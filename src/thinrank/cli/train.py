"""`thinrank train`."""

import math
import time
from pathlib import Path
from typing import Annotated

import typer

from thinrank.api import training
from thinrank.cli import files
from thinrank.cli.info import describe_network
from thinrank.cli.output import (
    print_fields,
    print_message,
    warn_if_validation_error_high,
)
from thinrank.cli.progress import show_state, start_phase
from thinrank.cli.signals import defer_interrupts
from thinrank.core.errors import InputError
from thinrank.core.progress import Progress
from thinrank.io.atomic import check_writable
from thinrank.operators import Dense, Entries, Operator

_SIGINT_EXIT_CODE = 130


def _report_training(state: Progress) -> None:
    defer_interrupts()  # From the first report on, there is a model to save.
    if not state.step:
        print_message(f"Training, {state}")
    show_state(state)


def train(
    examples: Annotated[str, typer.Argument(help="Matrices of shape (count, rows, cols).")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    operator: files.OperatorOption = None,
    measurements: Annotated[
        int | None, typer.Option(help="Draw a random operator with this many measurements.")
    ] = None,
    observed: Annotated[
        float | None, typer.Option(help="Observe this fraction of each matrix's entries.")
    ] = None,
    layers: Annotated[int, typer.Option(help="More are slower and more accurate.")] = 6,
    architecture: Annotated[str, typer.Option(help="turbo, or lsvt for the paper's.")] = "turbo",
    structure: files.StructureOption = None,
    noise: Annotated[
        float, typer.Option(help="The standard deviation of the noise on a measurement.")
    ] = 0.0,
    recipe: Annotated[str, typer.Option(help="fast, or paper for LSVT's published one.")] = "fast",
    tau: Annotated[float | None, typer.Option(help="LSVT's initial threshold.")] = None,
    delta: Annotated[float | None, typer.Option(help="LSVT's initial step size.")] = None,
    steps: Annotated[
        int, typer.Option(help="The maximum number of gradient steps.")
    ] = training.MAX_STEPS,
    learning_rate: Annotated[float | None, typer.Option(help="Override the recipe's rate.")] = None,
    device: Annotated[str, typer.Option(help="A PyTorch device, such as cuda.")] = "cpu",
    seed: files.SeedOption = 0,
    stack: files.StackOption = None,
    as_json: files.JsonOption = False,
) -> None:
    """Train a network on example matrices. Ctrl-C saves the best so far."""
    files.check_exactly_one(operator=operator, measurements=measurements, observed=observed)
    files.check_outputs(examples, operator, output=output)
    check_writable(output)
    start_phase(f"Reading {examples}")
    matrices = files.read_matrices(examples, stack)
    if matrices.ndim < 3:
        raise InputError(
            f"{examples} has shape {matrices.shape}, but examples need shape (count, rows, cols)."
        )
    shape = matrices.shape[-2], matrices.shape[-1]
    if measurements is not None:
        measurement_operator: Operator = Dense.random(shape, measurements, seed)
    elif observed is not None:
        measurement_operator = Entries.varying(shape, observed)
    else:
        measurement_operator = files.read_operator(str(operator), stack, shape)
    print_message(f"Read {math.prod(matrices.shape[:-2]):,} examples of {shape[0]}×{shape[1]}.")
    start_time = time.perf_counter()
    start_phase("Training")
    model = training.train(
        measurement_operator,
        matrices,
        layers,
        architecture,
        noise,
        seed,
        structure=structure,
        recipe=recipe,
        tau=tau,
        delta=delta,
        steps=steps,
        learning_rate=learning_rate,
        device=device,
        progress=_report_training,
    )
    model.save(output)
    print_fields(describe_network(model), as_json)
    warn_if_validation_error_high(model)
    if model.training and model.training.interrupted:
        print_message(f"Interrupted; saved the best model so far to {output}.")
        raise typer.Exit(_SIGINT_EXIT_CODE)
    print_message(f"Trained in {time.perf_counter() - start_time:.1f} s and saved to {output}.")
