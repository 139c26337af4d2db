"""`thinrank tomography`."""

__lazy_modules__ = ["thinrank", "thinrank.io.tomography_files"]

import math
from pathlib import Path
from typing import Annotated

import typer

from thinrank import tomography as states
from thinrank.cli import files, table_options
from thinrank.cli.output import print_fields, print_message, report_notes, report_result
from thinrank.cli.progress import start_phase
from thinrank.io.arrays.files import check_array_target, write_array
from thinrank.io.atomic import check_writable
from thinrank.io.json_files import is_json, write_json
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tomography_files import read_pauli_data, read_state


def tomography(
    source: Annotated[
        Path, typer.Argument(metavar="DATA", help="Pauli expectations or counts, in CSV or JSON.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="For the density matrix: .npy, .npz, .mat or .json."),
    ] = None,
    bit_order: Annotated[
        str,
        typer.Option(help="big: an outcome's first bit is the first letter's. qiskit: its last."),
    ] = "big",
    target: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A target state for the fidelity, as an array."),
    ] = None,
    errors: Annotated[
        float | None, typer.Option(help="One standard error for all expectations or probabilities.")
    ] = None,
    decimal: table_options.Decimal = None,
    header: table_options.Header = None,
    sheet: table_options.Sheet = None,
    seed: files.SeedOption = 0,
    as_json: files.JsonOption = False,
) -> None:
    """Estimate a quantum state from Pauli measurements."""
    if output:
        files.check_outputs(source, target, output=output)
        (check_writable if is_json(output) else check_array_target)(output)
    start_phase(f"Reading {source}")
    target_state = read_state(target) if target else None
    options = ParseOptions.from_arguments(decimal=decimal, header=header, sheet=sheet)
    data, notes = read_pauli_data(source, options)
    report_notes(notes)
    start_phase("Reconstructing")
    result = states.reconstruct(data, errors, bit_order=bit_order, seed=seed)
    matrix = result.matrix
    estimates = {"purity": states.estimate_purity(result)}
    if target_state is not None:
        estimates["fidelity"] = states.estimate_fidelity(result, target_state)
    metrics: dict[str, float] = {"qubits": len(matrix).bit_length() - 1}
    for name, (value, standard_error) in estimates.items():
        metrics |= {name: value, f"{name}_standard_error": standard_error}
    if math.isnan(metrics["purity_standard_error"]):
        print_message("The standard errors are unknown, since the noise is; pass errors=NUMBER.")
    print_fields(metrics | report_result(result), as_json)
    if output:
        if is_json(output):
            write_json(output, {"real": matrix.real.tolist(), "imag": matrix.imag.tolist()})
        else:
            write_array(output, matrix, "state")
        print_message(f"Wrote {output}.")
