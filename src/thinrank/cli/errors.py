"""Conversion of a user's error into one sentence and exit code 2."""

import logging
from typing import Any

import typer
from typer.core import TyperCommand

from thinrank.cli.flags import command_flags
from thinrank.cli.output import print_message
from thinrank.cli.progress import hide_progress, show_progress
from thinrank.core.errors import ThinrankError


class _MessageHandler(logging.Handler):
    """Prints the library's warnings, such as that on compilation, in place of the live line."""

    def emit(self, record: logging.LogRecord) -> None:
        with hide_progress():
            typer.echo(record.getMessage(), err=True)


class Command(TyperCommand):
    """A command that shows progress, names its flags in messages, and exits 2 on a user's error."""

    def invoke(self, ctx: Any) -> Any:
        """Run the command."""
        command_flags.set(
            {
                str(parameter.name): [max(parameter.opts, key=len), *parameter.secondary_opts]
                for parameter in self.params
                if parameter.opts[0].startswith("-")
            }
        )
        logger, handler = logging.getLogger("thinrank"), _MessageHandler()
        logger.addHandler(handler)
        try:
            with show_progress():
                return super().invoke(ctx)
        except BrokenPipeError:  # Typer exits silently when the reader has closed the pipe.
            raise
        except (ThinrankError, OSError, MemoryError) as error:
            print_message(f"Error: {str(error) or 'There is not enough memory.'}")
            raise typer.Exit(2) from error
        finally:
            logger.removeHandler(handler)
