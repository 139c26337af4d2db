"""`thinrank recommend`."""

from typing import Annotated

import numpy as np
import typer

from thinrank.cli import files
from thinrank.cli.output import print_message
from thinrank.cli.progress import start_phase
from thinrank.core.errors import InputError


def recommend(
    model: files.ModelArgument,
    user: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Repeat for several. [default: all]")
    ] = None,
    rated: Annotated[
        list[str] | None,
        typer.Option(metavar="ITEM=RATING", help="Recommend for a new user. Repeat for each item."),
    ] = None,
    similar_to: Annotated[
        str | None, typer.Option(metavar="ITEM", help="List the items most like this one.")
    ] = None,
    n: Annotated[int, typer.Option("-n", help="The number of items in each list.")] = 10,
    min_ratings: Annotated[
        int | None, typer.Option(help="Exclude items with fewer ratings. [default: up to 10]")
    ] = None,
    output: files.TableOutput = None,
) -> None:
    """List the best items that each user has not rated."""
    if len(files.drop_unset(user=user, rated=rated, similar_to=similar_to)) > 1:
        raise InputError("Give only one of --user, --rated and --similar-to.")
    files.check_table_output(output, model)
    ratings_model = files.load_ratings_model(model)
    start_phase("Recommending")
    if similar_to is not None:
        table = ratings_model.similar_items(similar_to, n, min_ratings=min_ratings)
    elif rated:
        table = ratings_model.recommend_for(
            dict(map(_parse_item_rating, rated)), n, min_ratings=min_ratings
        )
    else:
        table = ratings_model.recommend(user, n, min_ratings=min_ratings)
        if user and (unseen_count := np.count_nonzero(~ratings_model.knows_users(user))):
            table["unseen"] = np.where(ratings_model.knows_users(table["user"]), "", "user")
            table["user"] = table["user"].astype(str)
            print_message(
                f"{unseen_count:,} of {len(user):,} users are unseen, and get the cold-start "
                "recommendations."
            )
    files.write_table_output(table, output)


def _parse_item_rating(text: str) -> tuple[str, float]:
    try:
        item, rating = text.rsplit("=", 1)
        return item, float(rating)
    except ValueError:
        raise InputError(f"--rated needs ITEM=RATING, such as 260=4.5, not {text!r}.") from None
