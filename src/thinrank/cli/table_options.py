"""The options that resolve an ambiguous table, in every command that reads one."""

from typing import Annotated

import typer

Missing = Annotated[
    list[str] | None,
    typer.Option(help="A number or a word that also marks a missing value. Repeatable."),
]
Decimal = Annotated[str | None, typer.Option(help="The decimal mark, where 1,234 is ambiguous.")]
Dayfirst = Annotated[
    bool | None, typer.Option("--dayfirst/--monthfirst", help="How to read 01/02/2024.")
]
Header = Annotated[
    int | None,
    typer.Option(min=0, metavar="LINE", help="The header's line; 0 for none. [default: detected]"),
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook that has several tables.")]
Layout = Annotated[
    str | None,
    typer.Option(help="long: a row for each rating. wide: users by items. [default: detected]"),
]


_COLUMN_HELP = "A name, or a position from 1. [default: detected by name or order]"
UserColumn = Annotated[str | None, typer.Option("--user-column", help=_COLUMN_HELP)]
ItemColumn = Annotated[str | None, typer.Option("--item-column", help=_COLUMN_HELP)]
RatingColumn = Annotated[str | None, typer.Option("--rating-column", help=_COLUMN_HELP)]
