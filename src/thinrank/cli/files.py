"""The options and files that several commands share."""

__lazy_modules__ = ["thinrank.io.tabular.writer", "thinrank.ratings.model"]

import contextlib
import enum
import itertools
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from thinrank.api.loading import load
from thinrank.cli.progress import hide_progress, start_phase
from thinrank.core.arrays import FloatArray
from thinrank.core.checks import get_batch_shape
from thinrank.core.errors import InputError
from thinrank.io.arrays.files import read_array, split_source, write_array
from thinrank.io.arrays.npy import FlatArray
from thinrank.io.arrays.streaming import VectorReader
from thinrank.io.tabular.writer import check_table_target, write_table
from thinrank.networks.model import Model
from thinrank.operators import Dense, Entries, Operator
from thinrank.ratings.model import RatingsModel


class Stack(enum.StrEnum):
    """The position of the batch axis in a file's array."""

    FIRST = "first"
    LAST = "last"


StackOption = Annotated[
    Stack | None,
    typer.Option(
        help="The axis that counts the items in each file, often last in MATLAB. [default: first]"
    ),
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.")]
ModelOption = Annotated[Path | None, typer.Option("--model", help="A model file.")]
OperatorOption = Annotated[
    str | None,
    typer.Option(
        "--operator",
        metavar="FILE",
        help="Weights of shape (m, rows, cols), or a mask of (rows, cols).",
    ),
]
ArrayOutput = Annotated[
    Path, typer.Option("--output", "-o", help="A .npy, .npz, .mat or .mtx file.")
]
TableOutput = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", help="A .csv, .tsv, .xlsx or .parquet file. [default: print CSV]"
    ),
]
RankOption = Annotated[
    int | None, typer.Option(help="The rank. [default: estimated for each matrix]")
]
NoiseOption = Annotated[
    float | None, typer.Option(help="The noise on each measurement. [default: estimated]")
]
StructureOption = Annotated[
    str | None, typer.Option(help="A constraint: symmetric, hermitian, psd or density.")
]
TauOption = Annotated[float | None, typer.Option(help="SVT's threshold.")]
DeltaOption = Annotated[float | None, typer.Option(help="SVT's step size.")]
IterationsOption = Annotated[int | None, typer.Option(help="The exact number of SVT iterations.")]
SeedOption = Annotated[int, typer.Option(help="The random seed, which determines the result.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")]


def drop_unset(**options: Any) -> dict[str, Any]:
    """Return the `options` that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def check_exactly_one(**options: object) -> None:
    """Require exactly one of the options."""
    if len(drop_unset(**options)) != 1:
        raise InputError(f"Give exactly one of --{', --'.join(options)}.")


def check_outputs(*inputs: str | Path | None, **outputs: Path | None) -> None:
    """Reject `outputs`, by option name, that would replace one of the `inputs` or each other."""
    for output, source in itertools.product(filter(None, outputs.values()), filter(None, inputs)):
        path = split_source(source)[0]
        if output.exists() and path.exists() and output.samefile(path):
            raise InputError(f"The output {output} is also an input; choose another name.")
    for (first, path), (second, other) in itertools.combinations(drop_unset(**outputs).items(), 2):
        is_link = path.exists() and other.exists() and path.samefile(other)
        if is_link or path.resolve() == other.resolve():
            raise InputError(f"--{first} and --{second} cannot both be {path}.")


def read_matrices(
    source: str, stack: Stack | None, shape: tuple[int, int] | None = None
) -> FloatArray:
    """Read a matrix or a stack of matrices, with the batch axis first."""
    return move_stack_axis_first(read_array(source), source, stack, shape)


def move_stack_axis_first(
    array: FloatArray, source: str, stack: Stack | None, shape: tuple[int, int] | None
) -> FloatArray:
    """Move the batch axis first. Raise `InputError` if `stack` is None and it may be last."""
    if array.ndim != 3 or (array.shape[1:] == shape != array.shape[:2]):
        return array
    first, rows, last = array.shape
    is_matlab = split_source(source)[0].suffix.lower() == ".mat"
    # A heuristic: square leading axes, a long last axis, or MATLAB's convention.
    is_probably_last = (
        first == rows != last or last > 2 * max(first, rows) or (is_matlab and first < 4 * last)
    )
    if (
        stack is None
        and array.shape[1:] != shape
        and (array.shape[:2] == shape or (is_probably_last and not shape))
    ):
        raise InputError(
            f"{source} has shape {array.shape}: give --stack last if that is {last} matrices "
            f"of {first}×{rows}, or --stack first if it is {first} of {rows}×{last}."
        )
    return np.moveaxis(array, -1, 0) if stack is Stack.LAST else array


def open_measurements(
    array: FlatArray, source: str, stack: Stack | None, length: int
) -> VectorReader:
    """Return a reader of vectors of `length`. Raise `InputError` if they may be columns."""
    shape = array.shape
    if shape in ((1, length), (length, 1)):  # MATLAB has no vectors.
        return VectorReader(array, is_transposed=shape[1] != length)
    if stack is None and len(shape) == 2 and shape[0] == length != shape[1]:
        raise InputError(
            f"{source} has shape {shape}, but each problem has {length} measurements; "
            "give --stack last if the problems are its columns."
        )
    vectors = VectorReader(array, is_transposed=stack is Stack.LAST and len(shape) == 2)
    get_batch_shape(vectors, (length,), "measurements")
    return vectors


def write_stack(
    path: Path, array: FloatArray, name: str, stack: Stack | None, item_ndim: int
) -> None:
    """Write `array` with its batch axis in the position that `stack` gives."""
    is_last = stack is Stack.LAST and array.ndim == item_ndim + 1
    write_array(path, np.moveaxis(array, 0, -1) if is_last else array, name)


def read_operator(
    source: str, stack: Stack | None, shape: tuple[int, int] | None = None
) -> Operator:
    """Read dense weights or a mask."""
    array = read_matrices(source, stack, shape)
    if array.ndim == 2 and not np.isin(array, (0, 1)).all():
        raise InputError(
            f"{source} has shape {array.shape} and is not a mask of 0 and 1; "
            "dense weights need shape (m, rows, cols)."
        )
    return Entries(array) if array.ndim == 2 else Dense(array)


def load_network(path: Path) -> Model:
    """Open a model file that `train` wrote."""
    if not isinstance(model := load(path), Model):
        raise InputError(f"{path} is a model of ratings; this command needs a trained network.")
    return model


def load_model_or_operator(
    model: Path | None, operator: str | None, stack: Stack | None
) -> tuple[Model | None, Operator]:
    """Open whichever of --model and --operator was given."""
    check_exactly_one(model=model, operator=operator)
    if model is None:
        return None, read_operator(str(operator), stack)
    loaded = load_network(model)
    return loaded, loaded.operator


def load_ratings_model(path: Path) -> RatingsModel:
    """Open a model file that `factorize` wrote."""
    start_phase(f"Reading {path}")
    model: Model | RatingsModel = load(path)
    if isinstance(model, Model):
        raise InputError(f"{path} is a trained network; this command needs a model of ratings.")
    return model


def check_table_output(output: Path | None, *inputs: Path) -> None:
    """Refuse an output that cannot be written, or that is an input."""
    if output:
        check_outputs(*inputs, output=output)
        check_table_target(output)


def write_table_output(table: Any, output: Path | None) -> None:
    """Write a DataFrame to `output` or standard output, in the model's single precision."""
    dtypes = dict.fromkeys(table.select_dtypes(float), np.float32)
    start_phase(f"Writing {output or 'the table'}")
    with hide_progress() if output is None and sys.stdout.isatty() else contextlib.nullcontext():
        write_table(output or sys.stdout.buffer, table.astype(dtypes))
        sys.stdout.flush()
