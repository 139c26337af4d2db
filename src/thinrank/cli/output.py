"""Results on standard output, and messages on standard error."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from thinrank.cli.flags import name_flags
from thinrank.cli.progress import hide_progress, start_phase
from thinrank.core.arrays import FloatArray
from thinrank.networks.model import Model
from thinrank.results.result import Result

_MAX_RELATIVE_ERROR = 0.7  # A relative error at which half of the data's energy is missed.

_TOKENS_PER_WRITE = 2**14
PER_PROBLEM_FIELDS = "rank", "iterations", "reliable", "error_estimate", "noise_std"


@hide_progress()
def print_message(message: str) -> None:
    """Print a message, with flags in place of the library's parameters."""
    typer.echo(name_flags(message), err=True)


@hide_progress()
def report_notes(notes: Iterable[str]) -> dict[str, list[str]]:
    """Print the notes on an input, and return them for `print_json`."""
    messages = [*map(name_flags, notes)]
    for message in messages:
        typer.echo(message, err=True)
    return {"notes": messages}


@hide_progress()
def print_json(document: Mapping[str, Any]) -> None:
    """Print a summary for scripts. JSON has no infinity or NaN, so those become null."""
    plain = {
        name: value
        if isinstance(value, np.ndarray)
        else json.loads(json.dumps(value), parse_constant=lambda _: None)
        for name, value in document.items()
    }
    # An array may have a value for each of millions of problems, so the text is streamed.
    tokens = json.JSONEncoder(indent=2, default=_convert_array).iterencode(plain)
    while text := "".join(itertools.islice(tokens, _TOKENS_PER_WRITE)):
        typer.echo(text, nl=False)
    typer.echo()


def _convert_array(array: FloatArray) -> Any:
    values = array.astype(object)
    values[~np.isfinite(array)] = None
    return values.tolist()


@hide_progress()
def print_fields(fields: Mapping[str, Any], as_json: bool) -> None:
    """Print names and values."""
    if as_json:
        print_json(fields)
        return
    width = max(map(len, fields))
    for name, value in fields.items():
        text = f"{value:.4g}" if isinstance(value, float) else value
        typer.echo(f"{name.replace('_', ' '):{width}}  {text}")


@hide_progress()
def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table whose floats have three digits."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(name, justify="right")
    for row in rows:
        table.add_row(
            *(f"{cell:#.3g}".rstrip(".") if isinstance(cell, float) else str(cell) for cell in row)
        )
    typer.echo(title)
    Console(highlight=False).print(table)


def warn_if_validation_error_high(model: Model) -> bool:
    """Warn of undetermined entries and of a high validation error. Return whether it is high."""
    if entry_count := int(model.operator.undetermined().sum()):
        print_message(
            f"The measurements do not determine {entry_count:,} entries, so their estimates are "
            "unreliable."
        )
    error = model.training.validation.relative_error if model.training else 0
    if error > _MAX_RELATIVE_ERROR:
        print_message(
            f"Poor fit: the model's relative error was {error:.3g} even in validation; it needs "
            "more measurements, more layers, or examples nearer to low rank."
        )
    return error > _MAX_RELATIVE_ERROR


def warn_if_out_of_distribution(model: Model, metric: str, value: float, count: int) -> bool:
    """Compare one field of a `Score` with the model's own in validation. Return if it is poor."""
    is_weak = warn_if_validation_error_high(model)
    if is_weak or model.training is None:
        return is_weak
    validation_value = getattr(model.training.validation, metric)
    sampling_error = 3 / math.sqrt(max(min(count, model.training.validation.count), 1))
    # The offset 1e-5 allows for single-precision rounding.
    is_poor = bool(value > (1.5 + sampling_error) * validation_value + 1e-5)
    if is_poor:
        print_message(
            f"Poor fit: the {metric.replace('_', ' ')} is {value:.3g} here and was "
            f"{validation_value:.3g} in validation, so these data are unlike the model's examples; "
            "train on some like them."
        )
    return is_poor


def report_residuals(model: Model, total: float, count: int) -> dict[str, Any]:
    """Print and return the mean misfit of `count` problems, whose misfits sum to `total`."""
    fit = total / max(count, 1)
    print_message(f"Recovered {count:,} matrices, with a relative residual of {fit:.2g}.")
    return {"misfit": fit, "poor_fit": warn_if_out_of_distribution(model, "misfit", fit, count)}


def report_result(result: Result) -> dict[str, Any]:
    """Print a result's summary, and return its fields for each problem."""
    start_phase("Running the diagnostics")
    print_message(result.summary())
    return {name: np.asarray(getattr(result, name)).tolist() for name in PER_PROBLEM_FIELDS}
