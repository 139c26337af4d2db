"""The columns of a table of ratings, checked against their values where they are only a guess."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from thinrank.core.arrays import FloatArray
from thinrank.core.errors import InputError
from thinrank.io.tabular.cells import (
    CellError,
    Column,
    decode_dictionary,
    format_value,
    match_cells,
    to_arrow,
)
from thinrank.io.tabular.column_roles import (
    EVENT_TIME,
    IDENTIFIER,
    ITEM,
    RATING,
    USER,
    Role,
    format_role_error,
    resolve_roles,
)
from thinrank.io.tabular.table_source import TableSource

RATING_ROLES = USER, ITEM, RATING, EVENT_TIME
# Names that do not make a column the rating, but decide whether it may be so by its position.
_EVENT = Role(
    "event",
    ("(.*_)?(session|visit|order|transaction|invoice|basket|event|year|week|day)(_?(no|number))?",),
)
_QUANTITY = Role(
    "quantity",
    (
        "(.*_)?(plays|(play|view)?count|views|weight|amount|quantity|price|duration|seconds|ms)(_.*)?|.*_per_.*",
    ),
)
_WIDE_HINT = "or layout='wide' if the table is a matrix of users by items"
_MIN_CHECKED_ROWS = 8
_MAX_RATING = 10_000  # Whole numbers that all exceed this are ids or times.
_MIN_UNIX_TIME = 1e8
_MIN_DISTINCT_IDS = 50
_MIN_TIMESTAMP_LENGTH = 8


def _try_parse_numbers(table: TableSource, column: Column) -> FloatArray:
    """Return NaN for a column that does not hold numbers."""
    try:
        return table.parse_numbers(column)
    except CellError:
        return np.full(len(column), np.nan)


def _encode_values(column: Column) -> FloatArray:
    return np.asarray(
        decode_dictionary(to_arrow(column)).dictionary_encode(null_encoding="encode").indices
    )


def _are_ids(ratings: FloatArray, users: FloatArray) -> bool:
    """Return whether supposed ratings are too large, or each belong to one user as sessions do."""
    users, ratings = users[~np.isnan(ratings)], ratings[~np.isnan(ratings)]
    if not len(ratings) or np.any(ratings % 1):
        return False
    distinct_count = len(np.unique(ratings))
    is_private = len(np.unique([users, ratings], axis=1).T) == distinct_count > _MIN_DISTINCT_IDS
    return bool(ratings.min() > _MAX_RATING or (is_private and len(np.unique(users)) > 1))


def _are_items_ratings(
    items: FloatArray, ratings: FloatArray, user_codes: FloatArray, item_codes: FloatArray
) -> bool:
    """Return whether the supposed items are on the ratings' scale, and do not form a list."""
    is_known = ~np.isnan(items) & ~np.isnan(ratings)
    if is_known.sum() < _MIN_CHECKED_ROWS:
        return False
    margin = max(np.ptp(ratings[is_known]) / 2, 1)
    low, high = ratings[is_known].min() - margin, ratings[is_known].max() + margin
    pair_count = len(np.unique([user_codes, item_codes], axis=1).T)
    is_list = len(np.unique(user_codes)) < len(user_codes) and pair_count > 0.9 * len(user_codes)
    is_on_scale = low <= items[is_known].min() and items[is_known].max() <= high
    return bool(is_on_scale and (not is_list or np.any(items[is_known] % 1)))


def _is_row_number(column: Column) -> bool:
    texts = [str(cell).strip() for cell in column.to_pylist()]
    return len(texts) > 5 and any(
        texts == [*map(str, range(start, start + len(texts)))] for start in (0, 1)
    )


def _check_guesses(
    table: TableSource, indices: dict[str, int], guessed: set[str], layout: str | None
) -> None:
    """Refuse columns that were taken by position and cannot have their role."""
    head = dict(zip(indices, table.read_head([*indices.values()]), strict=True))
    if "time" in guessed and table.is_untyped and not match_cells(head["time"], r"\d").any():
        del indices["time"]  # A remark.
    # The first of four columns may be a saved index, unless a timestamp confirms the usual order.
    if (
        {"user", "time"} <= guessed
        and _is_row_number(head["user"])
        and all(len(str(cell)) < _MIN_TIMESTAMP_LENGTH for cell in head["time"].to_pylist())
    ):
        raise format_role_error(USER, table.labels, "There is no evident")
    if "rating" not in indices:
        return
    ratings, user_codes = _try_parse_numbers(table, head["rating"]), _encode_values(head["user"])
    name = table.get_column_name(indices["rating"])
    is_implausible = (
        np.fmin.reduce(ratings, initial=np.inf) > _MIN_UNIX_TIME and not np.isnan(ratings).all()
    )
    if not _QUANTITY.matches_label(name):
        is_implausible |= (
            IDENTIFIER.matches_label(name)
            or _EVENT.matches_label(name)
            or _are_ids(ratings, user_codes)
        )
    if "rating" in guessed and is_implausible:
        raise InputError(
            f"{table.name} has no rating column: {name!r} seems to hold ids or times; pass "
            "rating=COLUMN to name the ratings."
        )
    if "item" in guessed and layout is None:
        items = _try_parse_numbers(table, head["item"])
        if _are_items_ratings(items, ratings, user_codes, _encode_values(head["item"])):
            raise InputError(
                f"The supposed items in {table.name} are on the scale of its ratings; pass "
                f"layout='long' if it has rows of user, item and rating, {_WIDE_HINT}."
            )


def _find_blank_columns(table: TableSource) -> list[int]:
    """Spreadsheets export empty columns, which in a table with no header have no name to tell."""
    if table.has_header or not table.has_annotations:
        return []
    head = table.read_head(range(len(table.labels)))
    return [i for i, column in enumerate(head) if not any(map(format_value, column.to_pylist()))]


def resolve_rating_columns(
    table: TableSource, choices: Mapping[str, Any], *, with_ratings: bool, layout: str | None = None
) -> dict[str, int]:
    """Return the column index of the user, the item and, `with_ratings`, the rating and any time.

    `choices` has the user's choice of column by role. A time of False ignores times.
    """
    required: tuple[Role, ...] = RATING_ROLES[: 2 + with_ratings]
    with_times = with_ratings and choices.get("time") is not False
    names = {role.name for role in RATING_ROLES[: len(required) + with_times]}
    choices = {name: choice for name, choice in choices.items() if name in names}
    optional = RATING_ROLES[len(required) :]
    try:
        indices = resolve_roles(
            table.labels, required, optional, choices, _find_blank_columns(table)
        )
    except InputError as error:
        is_long = choices.get("item") is not None or RATING.find_columns(table.labels)
        if with_ratings and layout is None and len(table.labels) > 3 and not is_long:
            raise InputError(f"{str(error).rstrip('.')}, {_WIDE_HINT}.") from None
        raise
    guessed = {
        role.name
        for role in RATING_ROLES
        if role.name in indices
        and choices.get(role.name) is None
        and not role.matches_label(table.labels[indices[role.name]])
    }
    if not with_ratings:
        indices.pop("rating", None)
    if guessed:
        _check_guesses(table, indices, guessed, layout)
    return {name: index for name, index in indices.items() if name in names}
