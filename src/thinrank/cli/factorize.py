"""`thinrank factorize`."""

import contextlib
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

import typer

from thinrank.api import factorization
from thinrank.cli import files, table_options
from thinrank.cli.info import describe_ratings
from thinrank.cli.output import print_json, print_message
from thinrank.cli.progress import show_state, start_phase
from thinrank.core.errors import ClusterError
from thinrank.core.extras import import_optional
from thinrank.io.atomic import check_writable

_CONNECT_TIMEOUT = 10  # In seconds.


def _open_client(address: str | None) -> Any:
    """Return a context manager of the `client` argument of `factorize`."""
    if address is None:
        return contextlib.nullcontext(False)
    distributed = import_optional("distributed", "dask", "--scheduler needs Dask")
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(f"No Dask scheduler answers at {address!r} ({error}).") from None


def factorize(
    ratings: Annotated[
        Path, typer.Argument(help="Delimited text, Excel, Parquet, or Netflix Prize files.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    method: Annotated[str, typer.Option(help="bayes, or sane for gradient descent.")] = "bayes",
    rank: Annotated[int | None, typer.Option(help="[default: chosen from the data]")] = None,
    effort: Annotated[
        float | None, typer.Option(help="For bayes: more is slower and more accurate. [default: 1]")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="For sane: one factor at a time, at this fixed rate.")
    ] = None,
    penalty: Annotated[
        float | None, typer.Option(help="For sane. [default: chosen from the data]")
    ] = None,
    user: table_options.UserColumn = None,
    item: table_options.ItemColumn = None,
    rating: table_options.RatingColumn = None,
    time: Annotated[
        str | None,
        typer.Option("--time-column", help="A name, a position from 1, or none to ignore times."),
    ] = None,
    layout: table_options.Layout = None,
    missing: table_options.Missing = None,
    decimal: table_options.Decimal = None,
    dayfirst: table_options.Dayfirst = None,
    header: table_options.Header = None,
    sheet: table_options.Sheet = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Fit Parquet files on this Dask cluster.")
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="Keep the fit's state here until it is saved. Run again to resume."),
    ] = None,
    seed: files.SeedOption = 0,
    as_json: files.JsonOption = False,
) -> None:
    """Fit a model to ratings."""
    files.check_outputs(ratings, output=output, checkpoint=checkpoint)
    factorization.check_source_path(ratings, output)
    check_writable(output)
    start_time = perf_counter()
    start_phase(f"Factorizing {ratings}")
    with _open_client(scheduler) as client:
        model = factorization.factorize(
            ratings,
            method,
            rank,
            seed,
            effort=effort,
            learning_rate=learning_rate,
            penalty=penalty,
            client=client,
            checkpoint=checkpoint,
            progress=show_state,
            user=user,
            item=item,
            rating=rating,
            time=False if time and time.lower() == "none" else time,
            layout=layout,
            missing=missing,
            decimal=decimal,
            dayfirst=dayfirst,
            header=header,
            sheet=sheet,
        )
    start_phase(f"Writing {output}")
    model.save(output)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    print_message(f"{model.summary()} Saved to {output} after {perf_counter() - start_time:.1f} s.")
    if as_json:
        print_json(describe_ratings(model))
