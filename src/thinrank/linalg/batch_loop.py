"""Batched iteration, in which each problem leaves the active set when it converges.

A state is a tuple of arrays that are indexed by problem on axis 0. Any field but the first may
itself be a state.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from thinrank.core.arrays import BoolArray, FloatArray, IndexArray, Shape
from thinrank.core.cancellation import raise_if_cancelled
from thinrank.core.progress import Heartbeat, map_batch, report_progress
from thinrank.core.threads import (
    estimate_svd_flops,
    run_interruptibly,
    split_for_cache,
)

type ArrayState = tuple[Any, ...]


def map_nested(function: Callable[..., Any], *states: Any) -> Any:
    """Apply `function` to the matching leaves of nested tuples, which may be named ones."""
    if not isinstance(states[0], tuple):
        return function(*states)
    fields = (map_nested(function, *parts) for parts in zip(*states, strict=True))
    return getattr(states[0], "_make", tuple)(fields)


def select_problems[State: ArrayState](state: State, indices: Any) -> State:
    """Return the state of the problems at `indices`."""
    return cast(State, map_nested(lambda field: field[indices], state))


def assign_problems[State: ArrayState](state: State, indices: Any, source: State) -> None:
    """Overwrite the state of the problems at `indices`."""
    map_nested(lambda field, values: field.__setitem__(indices, values), state, source)


def iterate[State: ArrayState](
    advance_state: Callable[[State], tuple[State, BoolArray]], state: State, max_iterations: int
) -> tuple[State, IndexArray]:
    """Repeat `advance_state`, which marks convergence. Return the states and iteration counts."""
    final: State = map_nested(np.empty_like, state)
    active, heartbeat = np.arange(len(state[0])), Heartbeat()
    iterations = np.full(len(active), max_iterations, np.intp)
    for iteration in range(1, max_iterations + 1):
        if not len(active):
            break
        raise_if_cancelled()
        if heartbeat.is_due():
            report_progress("Iterating", iteration - 1)
        state, is_done = advance_state(state)
        if is_done.any():
            assign_problems(final, active[is_done], select_problems(state, is_done))
            iterations[active[is_done]] = iteration
            state, active = select_problems(state, ~is_done), active[~is_done]
    assign_problems(final, active, state)
    return final, iterations


def solve_in_chunks[State](
    solve: Callable[[FloatArray], State], inputs: FloatArray, shape: Shape
) -> State:
    """Apply `solve` to chunks of `inputs`, one row for each matrix of `shape`, and concatenate."""
    entry_count = math.prod(shape)
    # The SVD of one square matrix is the longest native call.
    flop_count = estimate_svd_flops(math.isqrt(entry_count), math.isqrt(entry_count))
    with np.errstate(all="ignore"):  # Solvers check for overflow themselves.
        outputs = map_batch(
            lambda chunk: run_interruptibly(solve, inputs[chunk], flop_count=flop_count),
            split_for_cache(len(inputs), entry_count),
        )
    return cast(State, map_nested(lambda *parts: np.concatenate(parts), *outputs))
