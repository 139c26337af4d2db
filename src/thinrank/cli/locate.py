"""`thinrank locate`."""

__lazy_modules__ = [
    "pandas",
    "thinrank",
    "thinrank.io.distance_files",
    "thinrank.io.tabular.writer",
]

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from thinrank import distances as geometry
from thinrank.cli import files, table_options
from thinrank.cli.output import print_json, print_message, report_notes, report_result
from thinrank.cli.progress import start_phase
from thinrank.io.arrays.files import check_array_target, is_array_file, write_array
from thinrank.io.atomic import check_writable
from thinrank.io.distance_files import read_distance_input
from thinrank.io.json_files import is_json, write_json
from thinrank.io.tabular.options import ParseOptions
from thinrank.io.tabular.writer import check_table_target, write_table


def locate(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DISTANCES", help="Pairs or a matrix: in CSV, JSON or a file of arrays."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="For the points. Its suffix picks the format.")
    ],
    dim: Annotated[
        int | None, typer.Option(help="The dimension. [default: the anchors', or 3]")
    ] = None,
    anchors: Annotated[
        Path | None, typer.Option(help="Known points: a name and its coordinates in each row.")
    ] = None,
    distances: Annotated[
        Path | None, typer.Option(help="Also write all the distances, to a file of arrays.")
    ] = None,
    missing: table_options.Missing = None,
    decimal: table_options.Decimal = None,
    header: table_options.Header = None,
    sheet: table_options.Sheet = None,
    seed: files.SeedOption = 0,
    as_json: files.JsonOption = False,
) -> None:
    """Find points from some of the distances between them."""
    files.check_outputs(source, anchors, output=output, distances=distances)
    if distances:
        check_array_target(distances)
    (check_writable if is_json(output) or is_array_file(output) else check_table_target)(output)
    options = ParseOptions.from_arguments(
        missing=missing, decimal=decimal, header=header, sheet=sheet
    )
    start_phase(f"Reading {source}")
    measured, known, notes = read_distance_input(source, anchors, options)
    summary = report_notes(notes)
    if dim is None:
        dim = int(np.size(next(iter(known.values())))) if known else 3
    start_phase("Locating")
    result = geometry.locate(measured, dim, known, seed)
    summary, points = report_result(result) | summary, result.points
    start_phase(f"Writing {output}")
    if is_json(output):
        rows = [None if np.isnan(row).any() else row.tolist() for row in points]
        write_json(output, dict(zip(map(str, result.names), rows, strict=True)))
    elif is_array_file(output):
        write_array(output, points, "points")
    else:
        table = pd.DataFrame(
            points, columns=[*"xyz"[:dim]] if dim <= 3 else [f"x{j + 1}" for j in range(dim)]
        )
        table.insert(0, "point", [*map(str, result.names)])
        write_table(output, table.assign(pinned=~table.point.isin(map(str, result.unpinned))))
    if distances:
        start_phase(f"Writing {distances}")
        write_array(distances, result.matrix, "distances")
    print_message(f"Wrote {output}.")
    if as_json:
        print_json({"points": len(points), "unpinned": result.unpinned, **summary})
