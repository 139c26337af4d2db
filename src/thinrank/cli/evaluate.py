"""`thinrank evaluate`."""

import dataclasses
from typing import Annotated, Any

import typer

from thinrank.api.loading import load
from thinrank.cli import files, table_options
from thinrank.cli.output import print_fields, print_message, warn_if_out_of_distribution
from thinrank.cli.progress import start_phase
from thinrank.core.errors import InputError
from thinrank.networks.model import Model


def evaluate(
    model: files.ModelArgument,
    test_data: Annotated[str, typer.Argument(help="Held-out matrices or ratings.")],
    noise: Annotated[
        float | None, typer.Option(help="Noise on each measurement. [default: the training level]")
    ] = None,
    seed: files.SeedOption = 0,
    stack: files.StackOption = None,
    user: table_options.UserColumn = None,
    item: table_options.ItemColumn = None,
    rating: table_options.RatingColumn = None,
    layout: table_options.Layout = None,
    missing: table_options.Missing = None,
    decimal: table_options.Decimal = None,
    header: table_options.Header = None,
    sheet: table_options.Sheet = None,
    as_json: files.JsonOption = False,
) -> None:
    """Print a model's error on known matrices, or on known ratings."""
    start_phase(f"Reading {model}")
    loaded = load(model)
    columns = files.drop_unset(user=user, item=item, rating=rating, layout=layout)
    columns |= files.drop_unset(missing=missing, decimal=decimal, header=header, sheet=sheet)
    is_network = isinstance(loaded, Model)
    for name in columns if is_network else files.drop_unset(noise=noise, stack=stack):
        raise InputError(f"{name} is not an option for the kind of model in {model}.")
    start_phase(f"Evaluating on {test_data}")
    if is_network:
        print_fields(_score_network(loaded, test_data, stack, noise, seed), as_json)
        return
    accuracy = loaded.evaluate(test_data, **columns)
    print_fields(dataclasses.asdict(accuracy), as_json)
    if 2 * accuracy.cold > accuracy.count:
        print_message(
            "Most pairs have an unseen user or item; check that the ids and columns are right."
        )


def _score_network(
    network: Model, source: str, stack: files.Stack | None, noise: float | None, seed: int
) -> dict[str, Any]:
    matrices = files.read_matrices(source, stack, network.operator.shape)
    score = network.evaluate(matrices, noise=noise, seed=seed)
    fields = dataclasses.asdict(score)
    if network.training:
        fields["validation_mse"] = network.training.validation.mse
    fields["poor_fit"] = warn_if_out_of_distribution(
        network, "relative_error", score.relative_error, score.count
    )
    return fields
