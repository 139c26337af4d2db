"""`thinrank recover`."""

import functools
import math
from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import typer

from thinrank.api import recovery
from thinrank.cli import files
from thinrank.cli.output import (
    PER_PROBLEM_FIELDS,
    print_json,
    print_message,
    report_residuals,
)
from thinrank.cli.progress import start_phase
from thinrank.core.arrays import FloatArray, IndexArray
from thinrank.core.errors import InputError
from thinrank.io.arrays.files import check_array_target
from thinrank.io.arrays.streaming import VectorReader, Writer, open_array, open_matrix_writer
from thinrank.networks.model import Model
from thinrank.operators.base import Operator, validate_measurements
from thinrank.results.result import compute_statistics
from thinrank.results.summary import SummaryStatistics

type _Chunks = Iterator[tuple[IndexArray, FloatArray]]

# Of measurements and matrices together. It is fixed, so that no answer depends on the machine.
_CHUNK_ENTRIES = 2**22


def recover(
    measurements: Annotated[str, typer.Argument(help="Measurements of shape (count, m).")],
    output: files.ArrayOutput,
    model: files.ModelOption = None,
    operator: files.OperatorOption = None,
    method: Annotated[
        str | None, typer.Option(help="With --operator: auto, the default, or svt.")
    ] = None,
    rank: files.RankOption = None,
    noise: files.NoiseOption = None,
    structure: files.StructureOption = None,
    tau: files.TauOption = None,
    delta: files.DeltaOption = None,
    iterations: files.IterationsOption = None,
    device: Annotated[str | None, typer.Option(help="With --model: a PyTorch device.")] = None,
    seed: files.SeedOption = 0,
    stack: files.StackOption = None,
    as_json: files.JsonOption = False,
) -> None:
    """Recover matrices with a trained model, or from the operator alone.

    A .npy file is read and written in chunks, so it may be larger than memory.
    """
    files.check_outputs(measurements, model, operator, output=output)
    check_array_target(output)
    start_phase(f"Reading {model or operator}")
    network, measurement_operator = files.load_model_or_operator(model, operator, stack)
    options = files.drop_unset(
        method=method,
        rank=rank,
        noise=noise,
        structure=structure,
        tau=tau,
        delta=delta,
        iterations=iterations,
    )
    if network and options:
        raise InputError(
            f"--{next(iter(options))} requires --operator; a model has its own settings."
        )
    if device and not network:
        raise InputError("--device requires --model.")
    shape, length = measurement_operator.shape, measurement_operator.n_measurements
    start_phase(f"Reading {measurements}")
    with open_array(measurements) as array:
        vectors = files.open_measurements(array, measurements, stack, length)
        batch_shape, empty = vectors.shape[:-1], np.empty((0, length), array.dtype)
        prototype = (
            network(empty, device=device) if network else measurement_operator.adjoint(empty)
        )
        is_last = stack is files.Stack.LAST and len(batch_shape) == 1
        with open_matrix_writer(
            output, batch_shape, shape, prototype.dtype, is_batch_axis_last=is_last
        ) as write:
            chunks = _read_chunks(vectors, measurement_operator)
            if network:
                residual_sum = _run_network(chunks, write, network, device)
            else:
                message, fields = _run_solver(
                    chunks,
                    write,
                    measurement_operator,
                    {"seed": seed, **options},
                    batch_shape=batch_shape if as_json else None,
                )
            start_phase(f"Writing {output}")
    if network:
        fields = report_residuals(network, residual_sum, vectors.count)
    else:
        print_message(message)
    print_message(f"Wrote {output}.")
    if as_json:
        print_json({"count": vectors.count, **fields})


def _read_chunks(vectors: VectorReader, operator: Operator) -> _Chunks:
    """Yield flat batch indices and their validated measurements. There is at least one chunk."""
    chunk_length = max(_CHUNK_ENTRIES // (operator.n_measurements + math.prod(operator.shape)), 1)
    solved_count, count = 0, vectors.count
    for indices, chunk in vectors.iter_chunks(chunk_length):
        validate_measurements(operator, chunk, functools.partial(vectors.format_index, indices))
        start_phase(
            "Recovering"
            if count <= chunk_length
            else f"Recovering a chunk, with {solved_count:,} of {count:,} problems done"
        )
        yield indices, chunk
        solved_count += len(indices)


def _run_network(chunks: _Chunks, write: Writer, network: Model, device: str | None) -> float:
    """Recover and write each chunk, and return the sum of the misfits."""
    residual_sum = 0.0
    for indices, values in chunks:
        matrices, misfits = network.with_misfits(values, device=device)
        write(indices, matrices)
        residual_sum += float(misfits.sum())
        del matrices  # Frees them before the next chunk's are allocated.
    return residual_sum


def _run_solver(
    chunks: _Chunks,
    write: Writer,
    operator: Operator,
    options: dict[str, Any],
    batch_shape: tuple[int, ...] | None,
) -> tuple[str, dict[str, Any]]:
    """Recover and write each chunk. Return the summary, and per-problem fields of `batch_shape`."""
    statistics, fields = [], dict[str, FloatArray]()
    for indices, values in chunks:
        result = recovery.recover(operator, values, **options)
        write(indices, result.matrix)
        statistics.append(compute_statistics(result))
        for name in () if batch_shape is None else PER_PROBLEM_FIELDS:
            if name not in fields:
                fields[name] = np.empty(batch_shape or (), getattr(result, name).dtype)
            fields[name].flat[indices] = getattr(result, name)
        del result  # Frees it before the next chunk is solved.
    return functools.reduce(SummaryStatistics.merge_next, statistics).format_summary(), fields
