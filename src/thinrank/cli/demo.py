"""`thinrank demo`."""

import functools
import timeit
from collections.abc import Callable

import numpy as np

from thinrank.api.recovery import recover
from thinrank.api.training import train
from thinrank.cli import files
from thinrank.cli.output import print_json, print_message, print_table
from thinrank.cli.progress import show_state, start_phase
from thinrank.core.arrays import Array
from thinrank.core.errors import MissingExtraError
from thinrank.paper.tables import Experiment

_PROBLEM = Experiment(size=10, rank=2, measurements=90)
_LAYERS = 4
_EXAMPLE_COUNT = 10_000
_TEST_COUNT = 5_000


def demo(seed: files.SeedOption = 0, as_json: files.JsonOption = False) -> None:
    """Train on a problem from the Learned SVT paper, and compare with SVT."""
    operator = _PROBLEM.create_operator(seed)
    truth = _PROBLEM.sample_matrices(_TEST_COUNT, seed, "test")
    values = operator(truth)

    def run_solver(method: str, iterations: int | None = None) -> Array:
        return recover(operator, values, method=method, iterations=iterations).matrix

    methods: dict[str, Callable[[], Array]] = {
        f"SVT, {count} iterations": functools.partial(run_solver, "svt", count)
        for count in (_LAYERS, 5 * _LAYERS)
    }
    try:
        examples = _PROBLEM.sample_matrices(_EXAMPLE_COUNT, seed, "examples")
        for name in "LSVT", "turbo":
            start_phase(f"Training {name}")
            model = train(operator, examples, _LAYERS, name.lower(), seed=seed, progress=show_state)
            methods[f"{name}, {_LAYERS} layers"] = functools.partial(model, values)
    except MissingExtraError as error:
        print_message(f"Skipping the trained networks. {error}")

    methods["auto, no training"] = functools.partial(run_solver, "auto")

    start_phase("Timing the methods")
    rows = [
        (
            name,
            float(np.mean(np.square(run() - truth), dtype=float)),
            min(timeit.repeat(run, number=1, repeat=3)) * 1e6 / _TEST_COUNT,
        )
        for name, run in methods.items()
    ]
    if as_json:
        print_json(
            {name: {"mse": mse, "microseconds": microseconds} for name, mse, microseconds in rows}
        )
        return
    size, rank, count = _PROBLEM
    title = (
        f"{_TEST_COUNT:,} new {size}×{size} matrices of rank {rank}, from {count} measurements each"
    )
    print_table(title, ["method", "MSE per entry", "µs per matrix"], rows)
