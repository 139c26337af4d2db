"""complete beside cmfrec and GNMR, from a NaN array to the filled matrix, on two threads.

Usage: python -m benchmarks.completion_speed PEERS_PYTHON GNMR_DIRECTORY
"""

import sys

import numpy as np

import thinrank as tr
from benchmarks.timing import limit_threads, measure_median_seconds, print_row, run_completion_peer
from tests.helpers.masks import compute_relative_error, sample_completion_problem

SHAPE = 1000, 1000


def compare_with_peer(name, truth, data, true_rank, ranks, *arguments):
    peer_seconds, peer_error = run_completion_peer(sys.argv[1], truth, data, true_rank, *arguments)
    for rank in ranks:
        with limit_threads(2):
            (seconds,) = measure_median_seconds(lambda rank=rank: tr.complete(data, rank).matrix)
        errors = (
            f"{compute_relative_error(tr.complete(data, rank), truth):.0e}",
            f"{peer_error:.0e}",
        )
        ratio = peer_seconds / seconds
        print_row(name, "yes" if rank else "no", 1e3 * seconds, 1e3 * peer_seconds, ratio, *errors)


print_row("peer", "rank given", "ms", "peer's ms", "ratio", "error", "peer's error", header=True)
rng = np.random.default_rng(2027)
compare_with_peer(
    "cmfrec", *sample_completion_problem(rng, SHAPE, 10, 120_000 / 19_900), 10, (10, None)
)
for _ in range(2):
    compare_with_peer(
        "GNMR", *sample_completion_problem(rng, SHAPE, 5, 2, condition=1e3), 5, (None,), sys.argv[2]
    )
