"""Shared benchmark utilities. Run a benchmark from the project root: python -m benchmarks.NAME."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

DATA_DIRECTORY = Path(os.environ.get("THINRANK_DATA", "../shared/data"))


@contextlib.contextmanager
def limit_threads(count):
    """Give thinrank and PyTorch the same number of threads."""
    import torch  # Here, so that it does not count in the memory of the other benchmarks.

    torch.set_num_threads(count)
    with threadpool_limits(count):
        yield


def measure_median_seconds(*runners, rounds=5, seconds=0.1):
    """Return the median seconds per call of each runner, interleaved to cancel drift."""
    times = [[] for _ in runners]
    for runner in runners:
        runner()
    for _ in range(rounds):
        for runner, durations in zip(runners, times, strict=True):
            time.sleep(0.02)  # Lets the other library's threads stop spinning.
            call_count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                runner()
                call_count += 1
            durations.append(elapsed / call_count)
    return [statistics.median(durations) for durations in times]


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run_completion_peer(python, truth, data, rank, *arguments):
    """Run completion_peers.py with the interpreter `python`, and return its seconds and error."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "problem.npz"), truth=truth, data=data, rank=rank)
        command = python, Path(__file__).with_name("completion_peers.py"), path, *arguments
        # cmfrec has threads of its own, and is twice as slow if BLAS competes with them.
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        return tuple(map(float, subprocess.check_output(command, env=environment).split()))


def print_row(*values, header=False):
    """Print one row of a Markdown table."""
    texts = (
        f"{float(f'{value:.3g}'):,g}" if isinstance(value, float) else str(value)
        for value in values
    )
    print("|", " | ".join(texts), "|", flush=True)
    if header:
        print("|---" * len(values) + "|")
