"""reconstruct from few expectations, compared with cvxpy, and on a trapped-ion computer's counts.

Usage: python -m benchmarks.tomography [PYTHON_WITH_CVXPY IONQ_COUNTS.txt]

Without arguments, it measures only the bias and the coverage of fidelity and purity.
"""

import ast
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import measure_median_seconds, print_row
from tests.helpers.state_estimates import Experiment, score_estimates
from tests.helpers.states import measure_expectations, sample_labels, sample_state
from thinrank.operators import Pauli
from thinrank.operators.structure import Structure
from thinrank.tomography import fidelity, purity, reconstruct

rng = np.random.default_rng(2027)
# The run count, and then the fields of an `Experiment`.
COVERAGE_EXPERIMENTS = [
    (500, 1, "counts", 1, 100, "random", "depolarised", 0),
    (500, 1, "1/√shots", 1, 1000, "random", "depolarised", 1),
    (500, 2, "counts", 1, 20, "GHZ", "depolarised", 0.2),
    (500, 2, "no errors", 1, 1000, "random", "depolarised", 0.5),
    (500, 3, "counts", 1, 10, "random", "depolarised", 0),
    (400, 3, "counts", 1, 10_000, "random", "random mixture", 0.5),
    (400, 3, "counts", 1, 200, "random", "depolarised", 1),
    (500, 3, "binomial errors", 1, 100, "GHZ", "depolarised", 0.1),
    (100, 4, "counts", 1, 200, "GHZ", "depolarised", 0),
    (400, 4, "counts", 1, 200, "GHZ", "depolarised", 0.03),
    (400, 4, "no errors", 1, 500, "GHZ", "depolarised", 1),
    (400, 5, "binomial errors", 1, 1000, "random", "depolarised", 0),
    (300, 6, "1/√shots", 1, 100, "GHZ", "depolarised", 0.5),
    (100, 6, "counts", 1, 50, "random", "depolarised", 0.1),
    (300, 2, "counts", 0.67, 500, "random", "depolarised", 0.1),
    (300, 3, "counts", 0.5, 200, "random", "depolarised", 1),
    (300, 3, "no errors", 0.6, 1000, "GHZ", "depolarised", 0.1),
    (300, 4, "counts", 0.3, 500, "GHZ", "dephased", 0.1),
    (300, 4, "counts", 0.3, 30, "random", "depolarised", 0),
    (300, 4, "1/√shots", 0.4, 10_000, "random", "random mixture", 0.3),
    (200, 5, "binomial errors", 0.4, 1000, "random", "depolarised", 0.6),
    (100, 6, "1/√shots", 0.2, 1000, "GHZ", "depolarised", 0.05),
    (200, 2, "counts", 1, 5000, "random", "depolarised", 0.2, 0.05),
    (100, 3, "1/√shots", 0.7, 1000, "GHZ", "depolarised", 0.1, 0.1),
    (100, 3, "1/√shots", 1, 300, "random", "depolarised", 0, 0.1),
]


def benchmark_undersampling():
    print_row("qubits", "expectations", "minimum fidelity of 5", "s", header=True)
    for qubit_count, fraction in (7, 0.06), (10, 0.02):
        runs = []
        for _ in range(5):
            data = measure_expectations(
                rng,
                truth := sample_state(rng, qubit_count),
                sample_labels(rng, qubit_count, fraction),
            )
            start_time = time.perf_counter()
            estimate = reconstruct(data).matrix
            runs.append((time.perf_counter() - start_time, fidelity(estimate, truth)))
        seconds, fidelities = np.transpose(runs)
        print_row(qubit_count, f"{fraction:.0%}", f"{fidelities.min():.7f}", np.median(seconds))


def solve_with_cvxpy(data):
    operator = Pauli(data)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "problem.npz")
        np.savez(path, rows=operator.to_matrix(), values=[*data.values()])
        subprocess.run(
            [sys.argv[1], Path(__file__).with_name("tomography_peer.py"), path], check=True
        )
        output = np.load(path)
        (density,) = Structure.from_name("density", operator).project_matrices(
            output["state"][None]
        )
        return density, output["seconds"]


def compare_with_cvxpy():
    headers = (
        "state",
        "expectations",
        "ms",
        "cvxpy's",
        "ratio",
        "fidelity",
        "cvxpy's",
        "error",
        "cvxpy's",
    )
    print_row(*headers, header=True)
    state_parameters = {
        "pure": (1, 0),
        "10% depolarised": (1, 0.1),
        "rank 3": (3, 0),
        "full rank": (32, 0),
    }
    for fraction, (name, parameters) in itertools.product((1, 0.4), state_parameters.items()):
        runs = []
        for _ in range(3):
            data = measure_expectations(
                rng,
                truth := sample_state(rng, 5, *parameters),
                sample_labels(rng, 5, fraction),
                1000,
            )
            (cvxpy_estimate, cvxpy_time), estimate = (
                solve_with_cvxpy(data),
                reconstruct(data).matrix,
            )
            (thinrank_time,) = measure_median_seconds(
                lambda data=data: reconstruct(data).matrix, rounds=3
            )
            errors = [np.linalg.norm(matrix - truth) for matrix in (estimate, cvxpy_estimate)]
            runs.append(
                [
                    1e3 * thinrank_time,
                    1e3 * cvxpy_time,
                    fidelity(estimate, truth),
                    fidelity(cvxpy_estimate, truth),
                    *errors,
                ]
            )
        thinrank_time, cvxpy_time, *accuracies = np.mean(runs, axis=0)
        print_row(
            name,
            f"{fraction:.0%}",
            thinrank_time,
            cvxpy_time,
            cvxpy_time / thinrank_time,
            *accuracies,
        )


def benchmark_ion_trap():
    bases = map("".join, itertools.product("XYZ", repeat=4))
    lines = Path(sys.argv[2]).read_text().splitlines()
    counts = {basis: ast.literal_eval(line[8:-1]) for basis, line in zip(bases, lines, strict=True)}
    singlet, full_result = np.zeros(16), reconstruct(counts)
    singlet[[3, 12]], singlet[[5, 6, 9, 10]] = 2, -1
    print_row("bases", "fidelity with the ideal", "with the state from all", "purity", header=True)
    subset_results = [
        reconstruct({b: counts[b] for b in rng.permutation([*counts])[:27]}) for _ in range(10)
    ]
    for name, results in ("all 81", [full_result]), ("a random 27, mean of 10", subset_results):
        metrics = [
            (fidelity(result, singlet), fidelity(result, full_result), purity(result))
            for result in results
        ]
        print_row(name, *np.mean(metrics, axis=0))


def benchmark_coverage():
    headers = "qubits", "data", "measured", "shots", "target", "state", "runs"
    scores = "fidelity's bias", "coverage", "purity's bias", "coverage", "error within 1.5×"
    print_row(*headers, *scores, header=True)
    for index, (run_count, *fields) in enumerate(COVERAGE_EXPERIMENTS):
        experiment = Experiment(*fields)
        count, data, fraction, shots, target, channel, strength, depolarization = experiment
        *scores, ratios = score_estimates(
            np.random.default_rng([2027, index]), experiment, run_count
        )
        print_row(
            count,
            data,
            f"{fraction:.0%}",
            f"{shots:,}",
            f"{target}, {depolarization:.0%} depolarised" if depolarization else target,
            f"{strength:.0%} {channel}" if strength else "pure",
            run_count,
            *(text for bias, coverage in scores for text in (f"{bias:+.2f}", f"{coverage:.1%}")),
            f"{np.mean((ratios > 1 / 1.5) & (ratios < 1.5)):.0%}",
        )


if sys.argv[1:]:
    benchmark_undersampling()
    compare_with_cvxpy()
    benchmark_ion_trap()
benchmark_coverage()
