"""The records passed to `progress` callbacks, and their delivery. The library never prints them.

A public function makes its `progress` argument the current callback, in a context variable, and
loops at any depth call `report_progress`. So no solver passes a callback on.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, cast

from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.errors import InputError
from thinrank.core.threads import map_parallel


class Progress(NamedTuple):
    """The state of `train` after a validation. `progress=print` prints one line for each.

    Parameters
    ----------
    stage : str
        The name of the current training stage.
    step : int
        The number of optimizer steps taken.
    mse : float
        The lowest validation mean squared error so far, per entry, in squared data units.
    """

    stage: str
    step: int
    mse: float

    def __str__(self) -> str:
        return f"{self.stage}: step {self.step}, validation MSE {self.mse:.4g}"


class SolverProgress(NamedTuple):
    """The state of a solver, or of its diagnostics. `progress=print` prints one line for each.

    Parameters
    ----------
    stage : str
        What is being computed.
    step : int
        The number of that stage's steps that are complete.
    total : int or None
        The stage's total number of steps, or None if it is not known in advance.
    """

    stage: str
    step: int
    total: int | None = None

    def __str__(self) -> str:
        return f"{self.stage}: step {self.step:,}{f' of {self.total:,}' if self.total else ''}"


class FitProgress(NamedTuple):
    """The state of `factorize` after a pass over the ratings.

    Parameters
    ----------
    step : int
        The number of passes completed.
    total : int or None
        The total number of passes, or None if it is not known in advance.
    error : float
        The inferred noise standard deviation for `method="bayes"`, or the root mean square error
        that controls the learning rate for `method="sane"`.
    """

    step: int
    total: int | None
    error: float

    def __str__(self) -> str:
        return (
            f"pass {self.step}{f' of {self.total}' if self.total else ''}, error {self.error:.4g}"
        )


type ProgressCallback = Callable[[SolverProgress], object]

_HEARTBEAT_SECONDS = 1.0

_batch_stage = contextvars.ContextVar[str | None]("batch_stage", default="Solving problems")
"""The stage under which a batch is counted, or None inside a batch that already is."""
_current_callback = contextvars.ContextVar[ProgressCallback | None]("progress", default=None)


@contextlib.contextmanager
def _set_variable[Value](variable: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def send_progress_to(callback: ProgressCallback | None) -> contextlib.AbstractContextManager[None]:
    """Make `report_progress` call `callback`, in this thread and in those that it delegates to."""
    return _set_variable(_current_callback, callback)


def report_progress(stage: str, step: int, total: int | None = None) -> None:
    """Pass a `SolverProgress` to the current callback, if there is one."""
    if (callback := _current_callback.get()) is not None:
        callback(SolverProgress(stage, step, total))


def check_progress(progress: Any) -> None:
    """Raise unless `progress` is callable or None."""
    if not (progress is None or callable(progress)):
        raise InputError(f"progress must be a callable, such as print, or None, not {progress!r}.")


class _SerialCallback:
    """Calls `callback` from one thread at a time. It is pickled and copied as None."""

    def __init__(self, callback: ProgressCallback) -> None:
        self._callback, self._lock = callback, threading.RLock()

    def __call__(self, state: SolverProgress) -> None:
        # The callback may itself call the library, which must not report to it.
        with self._lock, send_progress_to(None):
            raise_if_cancelled()  # An abandoned background thread must not report.
            self._callback(state)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def use_progress(progress: Any) -> contextlib.AbstractContextManager[None]:
    """Send reports to a user's `progress` argument. With None, the current callback stays."""
    check_progress(progress)
    if progress is None:
        return contextlib.nullcontext()
    return send_progress_to(_SerialCallback(progress))


def accepts_progress[Function: Callable[..., Any]](function: Function) -> Function:
    """Run `function` under `use_progress` of its keyword argument `progress`."""

    @functools.wraps(function)
    def run_function(*arguments: Any, **keywords: Any) -> Any:
        with use_progress(keywords.get("progress")):
            return function(*arguments, **keywords)

    return cast(Function, run_function)


def _resume_progress(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run_method(self: "DeferredProgress", *arguments: Any, **keywords: Any) -> Any:
        with resume_progress(self):
            return method(self, *arguments, **keywords)

    return run_method


class DeferredProgress:
    """Makes the public members of subclasses report to the callback that was current at creation.

    A result computes its diagnostics on first access, after the call that took `progress` returned.
    """

    _progress: _SerialCallback | None

    def __new__(cls, *_arguments: Any, **_keywords: Any) -> Self:
        """Capture the current callback, whether or not a subclass calls `__init__`."""
        instance, callback = super().__new__(cls), _current_callback.get()
        instance._progress = None if callback is None else _SerialCallback(callback)
        return instance

    def __init_subclass__(cls) -> None:
        public_members = {name: member for name, member in vars(cls).items() if name[0] != "_"}
        for name, member in public_members.items():
            if isinstance(member, functools.cached_property):
                member.func = _resume_progress(member.func)
            elif isinstance(member, property) and member.fget:
                setattr(cls, name, member.getter(_resume_progress(member.fget)))
            elif inspect.isfunction(member):
                setattr(cls, name, _resume_progress(member))


@contextlib.contextmanager
def resume_progress(result: DeferredProgress) -> Iterator[None]:
    """Send reports to the callback of the call that created `result`, if it had one."""
    stage = _batch_stage.get() and "Diagnosing problems"
    with (
        send_progress_to(result._progress or _current_callback.get()),
        _set_variable(_batch_stage, stage),
    ):
        yield


class Heartbeat:
    """Limits the reports of a fast loop to one a second, and to none in its first second."""

    def __init__(self) -> None:
        self._last_time = time.monotonic()

    def is_due(self) -> bool:
        """Return whether to report now."""
        if is_due := (now := time.monotonic()) - self._last_time >= _HEARTBEAT_SECONDS:
            self._last_time = now
        return is_due


def map_batch[Output](
    function: Callable[[slice], Output], chunks: Sequence[slice], stage: str | None = None
) -> list[Output]:
    """Run `map_parallel` over the `chunks` of a batch, and report how many problems are done.

    Only the outermost batch is counted. If it has several chunks, the reports from inside them
    would interleave, so they only make the count be reported again.
    """
    callback, total = _current_callback.get(), chunks[-1].stop
    if callback is None or not total or not (default_stage := _batch_stage.get()):
        return map_parallel(function, chunks)
    done_count, lock, heartbeat = 0, threading.Lock(), Heartbeat()

    def add_problems(count: int) -> None:
        nonlocal done_count
        with lock:  # The counts are reported in order.
            done_count += count
            callback(SolverProgress(stage or default_stage, done_count, total))

    def repeat_count(_: SolverProgress) -> None:
        if heartbeat.is_due():
            add_problems(0)

    def run_chunk(chunk: slice) -> Output:
        with (
            _set_variable(_batch_stage, None),
            send_progress_to(callback if len(chunks) == 1 else repeat_count),
        ):
            output = function(chunk)
        add_problems(chunk.stop - chunk.start)
        return output

    add_problems(0)
    return map_parallel(run_chunk, chunks)
