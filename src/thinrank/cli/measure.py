"""`thinrank measure`."""

from typing import Annotated

import typer

from thinrank.cli import files
from thinrank.cli.output import print_json, print_message
from thinrank.cli.progress import start_phase
from thinrank.core.checks import check_finite, check_positive, create_generator
from thinrank.core.noise import add_noise
from thinrank.io.arrays.files import check_array_target


def measure(
    matrices: Annotated[str, typer.Argument(help="Matrices of shape (count, rows, cols).")],
    output: files.ArrayOutput,
    model: files.ModelOption = None,
    operator: files.OperatorOption = None,
    noise: Annotated[float, typer.Option(help="Add noise of this standard deviation.")] = 0.0,
    seed: files.SeedOption = 0,
    stack: files.StackOption = None,
    as_json: files.JsonOption = False,
) -> None:
    """Apply an operator, or a model's, to matrices."""
    files.check_outputs(matrices, model, operator, output=output)
    check_array_target(output)
    noise_std = check_positive(noise, "noise", allow_zero=True)
    start_phase(f"Reading {matrices}")
    _, measurement_operator = files.load_model_or_operator(model, operator, stack)
    data = files.read_matrices(matrices, stack, measurement_operator.shape)
    check_finite(data, "matrices")
    start_phase("Measuring")
    values = add_noise(
        measurement_operator(data, seed=seed), noise_std, create_generator(seed, "noise")
    )
    start_phase(f"Writing {output}")
    files.write_stack(output, values, "measurements", stack, item_ndim=1)
    count, length = values.reshape(-1, values.shape[-1]).shape
    print_message(f"Wrote {count:,} × {length:,} measurements to {output}.")
    if as_json:
        print_json({"count": count, "measurements": length})
