"""The time of approximately low-rank problems, with `summary()`, on two threads.

Usage: python -m benchmarks.power_law [PYTHON_WITH_CMFREC]. IterativeImputer takes minutes, and so
runs only when cmfrec does.
"""

import sys
import time
import warnings

import numpy as np
from sklearn.impute import IterativeImputer

import thinrank as tr
from benchmarks.timing import limit_threads, measure_median_seconds, print_row, run_completion_peer
from tests.helpers.calibration import compute_rms, sample_matrix, sample_noise
from tests.helpers.masks import sample_with_spectrum

rng = np.random.default_rng(2028)


def hide_entries(values, observed_fraction):
    return np.where(rng.random(values.shape) < observed_fraction, values, np.nan)


def complete_with_summary(data):
    result = tr.complete(data)
    result.summary()
    return result.matrix


def measure_imputation(impute, truth, data):
    (seconds,) = measure_median_seconds(lambda: impute(data), rounds=3)
    return seconds, compute_rms((impute(data) - truth)[np.isnan(data)])


def run_iterative_imputer(truth, data):
    started = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        filled = IterativeImputer(random_state=0).fit_transform(data)
    return time.perf_counter() - started, compute_rms((filled - truth)[np.isnan(data)])


def run_case(name, truth, observed_fraction, impute=complete_with_summary, run_peer=None):
    data = hide_entries(truth, observed_fraction)
    seconds, error = measure_imputation(impute, truth, data)
    peer = run_peer(truth, data) if run_peer and len(sys.argv) > 1 else None
    print_row(name, seconds, error, *((*peer, peer[0] / seconds) if peer else [""] * 3))


def sample_series(length, count):
    walks = rng.standard_normal((length, 6)).cumsum(axis=0) / np.sqrt(length)
    return walks @ rng.standard_normal((6, count)) + 0.1 * rng.standard_normal((length, count))


def main():
    print_row("problem", "s", "RMSE", "peer's s", "its RMSE", "ratio", header=True)
    run_case(
        "1/k, 900×1100, 20% observed; cmfrec",
        sample_matrix(rng, (900, 1100), "1/k"),
        0.2,
        run_peer=lambda truth, data: run_completion_peer(sys.argv[1], truth, data, 0),
    )
    run_case(
        "`Imputer`, 1/k, 1800×160, 80% observed; IterativeImputer",
        sample_matrix(rng, (1800, 160), "1/k"),
        0.8,
        lambda data: tr.Imputer().fit_transform(data),
        run_iterative_imputer,
    )
    run_case("1/k, 2000×200, 80% observed", sample_matrix(rng, (2000, 200), "1/k"), 0.8)
    for noise in "heavy-tailed", "unequal":
        truth = sample_with_spectrum(rng, (130, 90), 4) + sample_noise(rng, (130, 90), noise)
        run_case(f"rank 4, {noise} noise, 130×90, 50% observed", truth, 0.5)
    run_case("records, 61×5", rng.standard_normal((61, 5)) @ rng.standard_normal((5, 5)), 0.85)
    for shape in (61, 5), (2000, 100), (2000, 1000):
        run_case("series, {:,}×{:,}".format(*shape), sample_series(*shape), 0.85)


if __name__ == "__main__":
    with limit_threads(2):
        main()
