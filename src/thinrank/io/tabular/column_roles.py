"""The one resolver of column roles: by the user's choice, by name, or by position."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from thinrank.core.errors import InputError, format_list


@functools.lru_cache(maxsize=1024, typed=True)
def normalize_name(name: Any) -> str:
    """Return `name` in snake case, without a bracketed unit: "Time Stamp (s)" is time_stamp."""
    text = re.sub(r"(?<=\w)\s*[(\[].*[)\]]\s*$", "", unicodedata.normalize("NFKC", str(name)))
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", text).strip("_").lower()


@dataclasses.dataclass(frozen=True)
class Role:
    """What a column may hold, and the names that it goes by.

    Attributes
    ----------
    name : str
    patterns : tuple of str
        Regular expressions for normalized names, from the most specific to the least.
    has_option : bool
        Whether a parameter called `name` lets the user choose the column.
    """

    name: str
    patterns: tuple[str, ...]
    has_option: bool = False

    def find_columns(self, labels: Sequence[Any]) -> list[int]:
        """Return the indices of the labels that match the most specific pattern that any does."""
        names = [*map(normalize_name, labels)]
        for pattern in self.patterns:
            if indices := [i for i, name in enumerate(names) if re.fullmatch(pattern, name)]:
                return indices
        return []

    def matches_label(self, label: Any) -> bool:
        """Return whether `label` is a name for this role."""
        return bool(self.find_columns([label]))

    def find_sibling_columns(self, labels: Sequence[Any], siblings: Sequence[str]) -> list[int]:
        """Return a column of this role, and those whose names have `siblings` in place of `name`.

        So x_m goes with y_m. The first sibling is required, and the result is empty without it.
        """
        names, word = [*map(normalize_name, labels)], rf"(?<![a-z]){self.name}(?![a-z])"
        for index in self.find_columns(labels):
            expected = [re.sub(word, sibling, names[index]) for sibling in siblings]
            if expected[0] in names:
                return [index, *(names.index(name) for name in expected if name in names)]
        return []


_USERS = "(user|customer|cust|reviewer|member|person|viewer|rater|profile)"
_ITEMS = "(item|movie|film|product|book|anime|song|track|game|joke|business)"
USER = Role("user", ("user(_?id)?|u_?id", f"{_USERS}_?id", f"{_USERS}(_?name)?|u"), True)
ITEM = Role(
    "item", ("item(_?id)?|i_?id", f"{_ITEMS}_?id|isbn|asin", f"{_ITEMS}(_?name|_?title)?|i"), True
)
RATING = Role("rating", ("ratings?", ".*rating|score|stars?|overall|value|vote|r"), True)
EVENT_TIME = Role(
    "time",
    (".*time_?stamp|date_?time|ts|unix.*time", ".*date|(created|rated)(_?at|_?on)?", "time"),
    True,
)

ROW_TIME = Role(
    "time",
    ("(t|ts|date|date_?time|epoch|(unix|elapsed)?_?time_?(stamp)?)(_(m?s|sec|min|h|utc))?",),
)
IDENTIFIER = Role(
    "id", ("(.*_)?(id|key|code|sku|version|zip|zipcode|post(al)?code|phone)|(user|item)id",)
)
UNNAMED = Role("index", (r"|unnamed_\d+|index_level_\d+",))
ROW_NUMBER = Role("index", (*UNNAMED.patterns, "index|no|nr|row|level_0"))
CALENDAR_FIELDS = "year", "month", "day", "hour", "minute", "second"


def _describe_columns(labels: Sequence[Any]) -> str:
    has_names = any(isinstance(label, str) for label in labels)
    return (
        f"the columns {format_list([*labels])}" if has_names else f"{len(labels)} unnamed columns"
    )


def find_column(choice: Any, labels: Sequence[Any], parameter: str) -> int:
    """Return the index of the column that the user chose with `parameter`.

    `choice` is a label in any letter case, an index from 0, or as on the command line a string of
    digits that counts from 1.
    """
    if not isinstance(choice, bool):
        if choice in labels:
            return list(labels).index(choice)
        if isinstance(choice, str):
            names = [
                normalize_name(label).replace("_", "") for label in labels if isinstance(label, str)
            ]
            name = normalize_name(choice).replace("_", "")
            if len(names) == len(labels) and name in names:
                return names.index(name)
        index = int(choice) - 1 if isinstance(choice, str) and choice.isdecimal() else choice
        if isinstance(index, int) and 0 <= index < len(labels):
            return index
    raise InputError(f"{parameter}={choice!r} is not among {_describe_columns(labels)}.")


def format_role_error(role: Role, labels: Sequence[Any], problem: str) -> InputError:
    """Return the error that asks the user for the column of `role`."""
    hint = f"pass {role.name}=COLUMN" if role.has_option else f"name one column {role.name!r}"
    return InputError(f"{problem} {role.name} column among {_describe_columns(labels)}; {hint}.")


def resolve_roles(
    labels: Sequence[Any],
    required: Sequence[Role],
    optional: Sequence[Role] = (),
    choices: Mapping[str, Any] | None = None,
    blank_columns: Sequence[int] = (),
) -> dict[str, int]:
    """Return the column index of each role that has a column, by the role's name.

    Parameters
    ----------
    labels : sequence
        The columns' names, or their indices if the table has no header.
    required, optional : sequence of Role
        In their conventional order. A table with no header may have optional roles by position.
    choices : mapping, optional
        The user's choice of column by role name, for `find_column`. None is no choice.
    blank_columns : sequence of int
        Columns that cannot take a role by position.
    """
    roles = [*required, *optional]
    indices = {
        name: find_column(choice, labels, name)
        for name, choice in (choices or {}).items()
        if choice is not None
    }
    if len({*indices.values()}) < len(indices):
        chosen = " and ".join(f"{name}={(choices or {})[name]!r}" for name in indices)
        raise InputError(f"One column cannot have two roles, but {chosen} share one.")
    for role in (role for role in roles if role.name not in indices):
        matches = [index for index in role.find_columns(labels) if index not in indices.values()]
        if len(matches) > 1 and role in required:
            raise format_role_error(role, labels, "There is more than one possible")
        if matches:
            indices[role.name] = matches[0]
    unassigned = [
        index
        for index, label in enumerate(labels)
        if index not in (*indices.values(), *blank_columns) and not UNNAMED.matches_label(label)
    ]
    unresolved = [role for role in required if role.name not in indices]
    has_header = any(isinstance(label, str) for label in labels)
    is_conventional = not indices and len(unassigned) <= len(roles) - has_header
    if len(unassigned) < len(unresolved):
        raise format_role_error(unresolved[len(unassigned)], labels, "There is no")
    if unresolved and len(unassigned) > len(unresolved) and not is_conventional:
        raise format_role_error(unresolved[0], labels, "There is no evident")
    by_position = roles if is_conventional and not has_header else unresolved
    indices |= zip((role.name for role in by_position), unassigned, strict=False)
    return {role.name: indices[role.name] for role in roles if role.name in indices}
