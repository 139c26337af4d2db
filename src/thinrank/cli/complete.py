"""`thinrank complete`."""

__lazy_modules__ = [
    "thinrank.io.tabular.cells",
    "thinrank.io.tabular.numeric_table",
    "thinrank.io.tabular.reader",
    "thinrank.io.tabular.writer",
]

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from thinrank.api import completion
from thinrank.cli import files, table_options
from thinrank.cli.flags import name_flags
from thinrank.cli.output import (
    print_json,
    print_message,
    report_notes,
    report_residuals,
    report_result,
)
from thinrank.cli.progress import start_phase
from thinrank.core.arrays import FloatArray, is_sparse
from thinrank.core.errors import InputError
from thinrank.core.memory import check_memory_fits
from thinrank.io.arrays.files import (
    check_array_target,
    is_array_file,
    read_stored_array,
    write_arrays,
)
from thinrank.io.atomic import check_writable
from thinrank.io.data_checks import describe_sentinels
from thinrank.io.tabular.cells import to_arrow
from thinrank.io.tabular.numeric_table import NumericTable
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.reader import open_table
from thinrank.io.tabular.writer import (
    check_filled_target,
    check_table_target,
    write_columns,
    write_filled_table,
)
from thinrank.networks.model import Model
from thinrank.results.result import write_report
from thinrank.results.table import TableResult
from thinrank.solvers.sparse.observed_matrix import ObservedMatrix
from thinrank.tables.table_input import TableInput
from thinrank.tables.time_index import TimeIndex


def complete(
    source: Annotated[
        str,
        typer.Argument(
            metavar="TABLE",
            help="A table in CSV, TSV, Excel or Parquet; an array with NaN; or a sparse matrix.",
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="Its suffix picks the format.")],
    missing: table_options.Missing = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write a page of figures, in HTML.")
    ] = None,
    ordered: Annotated[
        bool | None,
        typer.Option(
            "--ordered/--unordered", help="Whether rows are a time series. [default: detected]"
        ),
    ] = None,
    period: Annotated[
        str | None, typer.Option(help="In steps, or as in 1D; 0 for none. [default: detected]")
    ] = None,
    decimal: table_options.Decimal = None,
    dayfirst: table_options.Dayfirst = None,
    text: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Pass a column through. Repeatable.")
    ] = None,
    header: table_options.Header = None,
    sheet: table_options.Sheet = None,
    model: files.ModelOption = None,
    method: Annotated[
        str | None, typer.Option(help="auto, the default; gauss-newton, with --rank; or svt.")
    ] = None,
    rank: files.RankOption = None,
    noise: files.NoiseOption = None,
    tau: files.TauOption = None,
    delta: files.DeltaOption = None,
    iterations: files.IterationsOption = None,
    factors: Annotated[
        bool, typer.Option("--factors", help="Write the SVD U, s and Vh instead of the matrix.")
    ] = False,
    seed: files.SeedOption = 0,
    stack: files.StackOption = None,
    as_json: files.JsonOption = False,
) -> None:
    """Fill the missing entries of a table or of matrices."""
    options = files.drop_unset(
        method=method,
        rank=rank,
        noise=noise,
        tau=tau,
        delta=delta,
        iterations=iterations,
        ordered=ordered,
        period=period,
    )
    files.check_outputs(source, model, output=output, report=report)
    if model:
        _reject_options(
            "--model, which has its own settings", factors=factors or None, report=report, **options
        )
    if report:
        if report.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"The name of the report, {report}, must end in .html.")
        check_writable(report)
    if factors or is_array_file(output):
        check_array_target(output, has_multiple_arrays=factors)

    start_phase(f"Reading {source}")
    network = files.load_network(model) if model else None
    parse_options = ParseOptions.from_arguments(
        missing=missing, decimal=decimal, dayfirst=dayfirst, header=header, sheet=sheet, text=text
    )
    if is_array_file(source):
        parse_options.check_unused(source, "missing")
        table, data = None, _read_array(source, stack, missing or [], network)
        parsed = TableInput(data, TimeIndex(), has_missing_option=True)
    else:
        _reject_options("a table", stack=stack)
        table = _read_table(Path(source), parse_options, find_times=ordered is not False)
        data, parsed = table.values, TableInput.from_parsed(table, has_missing_option=True)
    if not factors:
        _check_target(output, data, table)

    start_phase("Completing")
    if network:
        filled = network.complete(data)
        misfits = network.misfits(network.operator.measure(data.reshape(-1, *data.shape[-2:])))
        summary = report_residuals(network, float(misfits.sum()), misfits.size)
        summary |= _report_input_notes(parsed)
        counts = int(np.isnan(data).sum()), int(np.isnan(filled).sum())
    else:
        result = completion.complete(parsed, seed=seed, **options)
        summary = report_result(result)
        if isinstance(result, TableResult):  # Its summary has already printed the notes.
            summary["notes"] = [*map(name_flags, result.notes)]
            summary["column_names"] = parsed.names
            summary["column_error_estimates"] = result.column_error_estimates
            summary["column_reliable"] = result.column_reliable.tolist()
        else:
            summary |= _report_input_notes(parsed)
        counts = math.prod(data.shape) - int(np.sum(result.n_measurements)), result.n_undetermined

    start_phase(f"Writing {output}")
    if factors:
        _write_factors(output, result.factors, stack)
    else:
        filled = filled if network else result.matrix
        _write_filled(output, filled, table, stack)
        if table and table.fixed_cells:  # Derived cells are NaN, but not missing.
            is_missing = table.get_missing_mask()
            counts = int(is_missing.sum()), int(np.isnan(filled[is_missing]).sum())
    missing_count, undetermined_count = counts
    print_message(
        f"Filled {missing_count - undetermined_count:,} of {missing_count:,} missing entries and "
        f"wrote {output}."
    )
    if report:
        start_phase(f"Writing {report}")
        write_report(report, result, Path(source).name)
        print_message(f"Wrote the report {report}.")
    if as_json:
        print_json({"gaps": missing_count, "undetermined": undetermined_count, **summary})


def _report_input_notes(parsed: TableInput) -> dict[str, list[str]]:
    values: Any = parsed.values.data if is_sparse(parsed.values) else parsed.values
    sentinels = describe_sentinels(values.reshape(-1, 1), None, has_option=True)
    return report_notes([*parsed.notes, *sentinels])


def _read_table(path: Path, options: ParseOptions, *, find_times: bool) -> "NumericTable":
    table = NumericTable.from_source(open_table(path, options), find_times=find_times)
    if np.isnan(table.values).all():
        raise InputError(f"{path} has no rows of numbers; if it has, give its --header line.")
    return table


def _reject_options(context: str, **options: Any) -> None:
    for name in files.drop_unset(**options):
        raise InputError(f"--{name} does not go with {context}.")


def _read_array(
    source: str, stack: files.Stack | None, missing: list[str], model: Model | None
) -> Any:
    """Read with NaN for the `missing` values. A sparse matrix is made dense only for a `model`."""
    try:
        sentinels = [*map(float, missing)]
    except ValueError:
        raise InputError(f"An array holds only numbers, but --missing is {missing}.") from None

    data = read_stored_array(source)
    values = data.data if is_sparse(data) else data
    if sentinels:
        values = np.where(np.isin(values, np.array(sentinels, values.dtype)), np.nan, values)
    if not is_sparse(data):
        return files.move_stack_axis_first(
            values, source, stack, model.operator.shape if model else None
        )
    data.data = values
    return ObservedMatrix.from_sparse(data).to_dense() if model else data


def _check_target(output: Path, data: Any, table: "NumericTable | None") -> None:
    if is_array_file(output) or (not table and (data.ndim != 2 or data.dtype.kind == "c")):
        check_array_target(output, data.shape, data.dtype)
    elif table:
        check_filled_target(Path(table.source.name), output)
    else:
        check_table_target(output)
    check_memory_fits(data.shape, data.dtype, "The filled matrix", "write its --factors instead")


def _write_filled(
    path: Path, filled: FloatArray, table: "NumericTable | None", stack: files.Stack | None
) -> None:
    if is_array_file(path):
        values = table.create_fills(filled).values[table.row_indices] if table else filled
        files.write_stack(path, values, "matrices", stack, item_ndim=2)
    elif table:
        write_filled_table(path, table, filled)
    else:
        names = [*map(str, range(filled.shape[1]))]
        write_columns(path, names, [*map(to_arrow, filled.T)], has_header=False)


def _write_factors(path: Path, factors: tuple[FloatArray, ...], stack: files.Stack | None) -> None:
    is_last = stack is files.Stack.LAST and factors[0].ndim == 3
    parts = (np.moveaxis(part, 0, -1) if is_last else part for part in factors)
    write_arrays(path, dict(zip(("U", "s", "Vh"), parts, strict=True)))
