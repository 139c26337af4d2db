"""Cooperative cancellation. Python raises `KeyboardInterrupt` in the main thread only.

A thread that delegates work gives it a `CancellationToken` through a context variable. Long loops
call `raise_if_cancelled`; `core.threads.run_interruptibly` covers native calls, which cannot.
"""

import _thread
import contextvars
import dataclasses
import sys
import threading
import time
from typing import Any

_REDELIVERY_POLL_SECONDS = 0.02


class Cancelled(BaseException):
    """Unwinds a worker thread whose result is no longer needed. Callers never receive it."""


@dataclasses.dataclass(slots=True)
class CancellationToken:
    """A cancellation flag, which also applies to the tokens that have this one as `parent`."""

    parent: "CancellationToken | None"
    is_cancelled: bool = False


current_token = contextvars.ContextVar[CancellationToken | None]("current_token", default=None)


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if the current token or one of its ancestors is cancelled."""
    token = current_token.get()
    while token is not None:
        if token.is_cancelled:
            raise Cancelled
        token = token.parent


def is_main_thread() -> bool:
    """Return whether the calling thread is the one that runs signal handlers."""
    return threading.current_thread() is threading.main_thread()


class _RedeliveryHook:
    """A `sys.unraisablehook` that raises a discarded `KeyboardInterrupt` again."""

    def __init__(self) -> None:
        self.previous_hook, self._is_running = sys.unraisablehook, False

    def _redeliver_interrupt(self) -> None:
        while self._is_running:  # An interrupt inside the hook would be discarded for good.
            time.sleep(_REDELIVERY_POLL_SECONDS)
        _thread.interrupt_main()

    def __call__(self, unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt) and is_main_thread():
            try:
                self._is_running = True
                threading.Thread(target=self._redeliver_interrupt).start()
            finally:
                self._is_running = False  # Python checks no signal between this and the return.
        else:
            self.previous_hook(unraisable)


def set_interrupt_redelivery(*, enabled: bool) -> None:
    """Set whether a Ctrl-C that Python discards in a finalizer or ctypes callback is repeated."""
    hook = sys.unraisablehook
    if isinstance(hook, _RedeliveryHook):
        if not enabled:
            sys.unraisablehook = hook.previous_hook
    elif enabled:
        sys.unraisablehook = _RedeliveryHook()


def _push_token(_graph: object) -> None:
    current_token.set(CancellationToken(current_token.get()))


def _pop_token(_graph: object, _state: object, has_failed: bool) -> None:
    if token := current_token.get():
        token.is_cancelled = has_failed
        current_token.set(token.parent)


def register_dask_cancellation() -> None:
    """Make a failed or interrupted `compute` cancel thinrank's tasks. Dask must be imported.

    Dask's threaded scheduler lets running tasks finish, but it copies the caller's context, and so
    the token, to them. Repeated calls register one callback.
    """
    sys.modules["dask.callbacks"].Callback(start=_push_token, finish=_pop_token).register()
