"""The progress of a command on standard error: one live line on a terminal, and lines in a log.

A timer thread draws it, so that phases which report nothing, such as compilation or one long native
call, still show their title and the elapsed time.
"""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Iterator

import typer
from rich.cells import set_cell_size
from rich.console import Console

from thinrank.core.errors import InputError
from thinrank.core.progress import send_progress_to

_DELAY_VARIABLE, _DEFAULT_DELAY_SECONDS = "THINRANK_PROGRESS_DELAY", 3.0
_REFRESH_SECONDS = 0.2


class _Display:
    """Shows nothing for the first `delay` seconds. A log then gets a line every `delay` seconds."""

    def __init__(self, delay: float) -> None:
        self._console, self._lock = Console(stderr=True), threading.RLock()
        self._is_live = self._console.is_interactive
        self._interval = _REFRESH_SECONDS if self._is_live else delay
        self._start_time = time.monotonic()
        self._next_time, self._is_drawn = self._start_time + delay, False
        self._title, self._state = "", ""

    def set_phase(self, title: str) -> None:
        with self._lock:
            self._title, self._state = title, ""
            self.draw_if_due()

    def set_state(self, state: object) -> None:
        with self._lock:
            self._state = str(state)
            self.draw_if_due()

    def draw_if_due(self) -> None:
        with self._lock:
            if not self._title or (now := time.monotonic()) < self._next_time:
                return
            self._next_time = now + self._interval
            line = f"[{now - self._start_time:,.0f} s] {self._title}. {self._state}".rstrip()
            if self._is_live:
                self._overwrite_line(line)
            else:
                typer.echo(line, err=True)

    def _overwrite_line(self, line: str) -> None:
        """Leave the cursor at the start of the line, since a signal exits without cleaning up."""
        typer.echo(f"{set_cell_size(line, self._console.width - 1)}\r", nl=False, err=True)
        self._is_drawn = bool(line)

    @contextlib.contextmanager
    def hide_line(self) -> Iterator[None]:
        with self._lock:
            if self._is_drawn:
                self._overwrite_line("")
            yield


_current_display = contextvars.ContextVar[_Display]("display")


def _read_delay() -> float:
    text = os.environ.get(_DELAY_VARIABLE) or _DEFAULT_DELAY_SECONDS
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise InputError(f"{_DELAY_VARIABLE} must be a number of seconds or inf, not {text!r}.")


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Show the phases of a command, and the library's reports, until the block exits."""
    display, is_finished = _Display(_read_delay()), threading.Event()

    def run_timer() -> None:
        while not is_finished.wait(_REFRESH_SECONDS):
            display.draw_if_due()

    _current_display.set(display)
    with contextlib.suppress(RuntimeError):  # Without a thread, each report still draws.
        threading.Thread(target=run_timer, daemon=True).start()
    try:
        with send_progress_to(display.set_state):
            yield
    finally:
        is_finished.set()
        with display.hide_line():
            display.set_phase("")


def start_phase(title: str) -> None:
    """Name what the command does from now on."""
    _current_display.get().set_phase(title)


def show_state(state: object) -> None:
    """Show `state` after the title. It serves as `progress` for `train` and `factorize`."""
    _current_display.get().set_state(state)


@contextlib.contextmanager
def hide_progress() -> Iterator[None]:
    """Erase the live line and draw none during the block, which must not wait for other threads."""
    display = _current_display.get(None)
    with display.hide_line() if display else contextlib.nullcontext():
        yield
