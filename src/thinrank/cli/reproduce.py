"""`thinrank reproduce`."""

import itertools
from pathlib import Path
from typing import Annotated, Any

import typer

from thinrank.cli import files
from thinrank.cli.output import print_json, print_message, print_table
from thinrank.cli.progress import show_state, start_phase
from thinrank.core.errors import InputError
from thinrank.core.extras import import_torch
from thinrank.core.release import VERSION
from thinrank.paper.experiments import ResultCache, get_methods, run_cell
from thinrank.paper.figure import plot_errors
from thinrank.paper.tables import CELLS, Cell

_TURBO_NOTE = (
    "Turbo is not the paper's network. It has as many decompositions as LSVT, and one more pair of "
    "products with the operator."
)
_TITLES = {
    1: "Table I: 10×10 matrices",
    2: "Table II: 20×20 matrices",
    3: "Table III: 20×20, rank 2, 4 layers, from other initial values",
}


def reproduce(
    table: Annotated[int | None, typer.Option(min=1, max=3, help="Only this table.")] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The directory for the results and the plot.")
    ] = Path("reproduction"),
    seed: files.SeedOption = 0,
    as_json: files.JsonOption = False,
) -> None:
    """Reproduce Tables I to III of the Learned SVT paper. Run it again to resume."""
    import_torch("Reproducing the tables")
    if output.is_file():
        raise InputError(f"{output} is a file, but the output must be a directory.")
    output.mkdir(parents=True, exist_ok=True)
    results = ResultCache(output / "results.json", seed, VERSION)
    cells = [cell for cell in CELLS if table in (None, cell.table)]
    for number, cell in enumerate(cells, start=1):
        for method in get_methods(cell):
            if (cell, method) not in results:
                title = f"Cell {number} of {len(cells)}, {method}"
                start_phase(title)
                results[cell, method] = run_cell(cell, method, seed, show_state)
                print_message(f"{title}: MSE {results[cell, method]:.3g}")
    start_phase("")
    if as_json:
        print_json({"cells": [_describe_cell(cell, results) for cell in cells]})
    else:
        for number, group in itertools.groupby(cells, lambda cell: cell.table):
            _print_paper_table(number, list(group), results)
        if table != 3:
            typer.echo(_TURBO_NOTE)
    if plotted_cells := [cell for cell in cells if cell.table < 3]:
        plot_errors(plotted_cells, results, output / "errors.png")
        print_message(f"Wrote the plot of MSE against layers to {output / 'errors.png'}.")


def _describe_cell(cell: Cell, results: ResultCache) -> dict[str, Any]:
    return {
        "table": cell.table,
        **cell.problem._asdict(),
        "layers": cell.layers,
        "tau": cell.tau,
        "delta": cell.delta,
        **{f"{method}_mse": results[cell, method] for method in get_methods(cell)},
        **{f"paper_{method}_mse": mse for method, mse in cell.published_mses.items()},
    }


def _print_paper_table(table: int, cells: list[Cell], results: ResultCache) -> None:
    def format_row(cell: Cell) -> list[object]:
        labels = (cell.problem.rank, cell.layers) if table < 3 else (cell.tau, cell.delta)
        svt, lsvt, *turbo = (results[cell, method] for method in get_methods(cell))
        return [*map(str, labels), svt, f"{cell.svt_mse:.4f}", lsvt, f"{cell.lsvt_mse:.4f}", *turbo]

    labels = ["rank", "layers"] if table < 3 else ["tau", "delta"]
    header = [*labels, "SVT", "paper's", "LSVT", "paper's", *(["turbo"] if table < 3 else [])]
    print_table(f"{_TITLES[table]}; MSE per entry", header, map(format_row, cells))
