"""`thinrank predict`."""

from pathlib import Path
from typing import Annotated

import typer

from thinrank.cli import files, table_options
from thinrank.cli.output import print_json, print_message, report_notes
from thinrank.cli.progress import start_phase
from thinrank.core.errors import InputError


def predict(
    model: files.ModelArgument,
    pairs: Annotated[Path, typer.Argument(help="Rows of user and item, in any form of ratings.")],
    output: files.TableOutput = None,
    user: table_options.UserColumn = None,
    item: table_options.ItemColumn = None,
    header: table_options.Header = None,
    sheet: table_options.Sheet = None,
    as_json: files.JsonOption = False,
) -> None:
    """Predict the rating of each pair, and mark the ids that the model has not seen."""
    if as_json and not output:
        raise InputError("With --json the summary is printed, so the table needs -o.")
    files.check_table_output(output, model, pairs)
    ratings_model = files.load_ratings_model(model)
    start_phase(f"Predicting for {pairs}")
    table = ratings_model.predict_table(pairs, user=user, item=item, header=header, sheet=sheet)
    files.write_table_output(table, output)
    report_notes(table.attrs["parse_notes"])
    cold_count = int((table["unseen"] != "").sum())
    print_message(f"Predicted {len(table):,} pairs; {cold_count:,} had an unseen user or item.")
    if as_json:
        print_json({"count": len(table), "cold": cold_count})
