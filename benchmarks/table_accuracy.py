"""Accuracy of complete with its defaults: on published protocols, and against baselines.

Usage: python -m benchmarks.table_accuracy DIRECTORY, with the AQI-36 and UCI Air Quality files.
"""

import sys
import time

import numpy as np

import thinrank as tr
from benchmarks.table_baselines import BASELINES
from benchmarks.table_sets import (
    TEST_MONTHS,
    load_aqi,
    load_hangzhou,
    load_tables,
    sample_holdout_runs,
)
from benchmarks.timing import print_row

HOLDOUT_FRACTION = 0.2


def compute_rmse(errors):
    return float(np.sqrt(np.mean(errors**2)))


def evaluate_completion(data, truth, holdout_mask):
    """Return the errors, the seconds, estimated over actual RMSE, and the interval coverage.

    `holdout_mask` may be only part of the missing entries, so each column's estimate is distributed
    over its entries in proportion to their `std`.
    """
    start_time = time.perf_counter()
    result = tr.complete(data)
    filled, seconds = np.asarray(result.matrix), time.perf_counter() - start_time
    errors = (filled - truth)[holdout_mask]
    std, columns = np.nan_to_num(np.asarray(result.std)), np.nonzero(holdout_mask)[1]
    coverage = np.mean(np.abs(errors) <= 1.645 * std[holdout_mask])
    rms_std = np.sqrt(np.sum(std**2, axis=0) / np.count_nonzero(std, axis=0).clip(1))
    factors = np.nan_to_num(np.asarray(result.column_error_estimates)) / rms_std.clip(1e-300)
    estimate = compute_rmse(std[holdout_mask] * factors[columns])
    return errors, seconds, estimate / compute_rmse(errors), f"{coverage:.1%}"


def run_published_protocols(directory):
    print_row("data", "MAE", "RMSE", "s", "estimate ÷ error", "in 90% interval", header=True)
    data, truth = load_aqi(directory)
    is_test_month = data.index.month.isin(TEST_MONTHS)
    test_mask = (data.isna() & truth.notna()).to_numpy() & is_test_month[:, None]
    cases = {"AQI-36": (data, truth.to_numpy(), test_mask)}
    truth = load_hangzhou().reshape(80, -1).T
    for name, shape in ("random entries", (80, 25, 108)), ("whole days", (80, 25, 1)):
        keep_mask = np.round(np.random.RandomState(1000).rand(*shape) + 0.1)
        holdout_mask = np.broadcast_to(keep_mask == 0, (80, 25, 108)).reshape(80, -1).T
        holdout_mask = holdout_mask & ~np.isnan(truth)
        cases[f"Hangzhou, {name}"] = np.where(holdout_mask, np.nan, truth), truth, holdout_mask
    for name, case in cases.items():
        errors, *rest = evaluate_completion(*case)
        print_row(name, f"{np.abs(errors).mean():.2f}", f"{compute_rmse(errors):.2f}", *rest)


def compare_with_baselines(directory):
    """Errors are in column standard deviations, so that all columns have equal weight."""
    names = "data", "held out", "RMSE", "best baseline", "its RMSE", "ratio", "s", "its s"
    print_row(*names, "estimate ÷ error", "in 90% interval", header=True)
    rng, gains = np.random.default_rng(2027), []
    for name, (truth, outage) in load_tables(directory).items():
        for kind, length in ("entries", 1), ("outages", outage or len(truth) // 20):
            holdout_mask = sample_holdout_runs(truth, length, HOLDOUT_FRACTION, rng)
            data = np.where(holdout_mask, np.nan, truth)
            scales = np.nanstd(truth, axis=0)[np.nonzero(holdout_mask)[1]]
            scales[scales == 0] = 1
            baselines = []
            for baseline, impute in BASELINES.items():
                start_time = time.perf_counter()
                error = compute_rmse((impute(data) - truth)[holdout_mask] / scales)
                baselines.append((error, baseline, time.perf_counter() - start_time))
            best, baseline, baseline_seconds = min(baselines)
            errors, seconds, *rest = evaluate_completion(data, truth, holdout_mask)
            error = compute_rmse(errors / scales)
            gains += [1 - error / best] if outage else []
            print_row(
                name, kind, error, baseline, best, error / best, seconds, baseline_seconds, *rest
            )
    print(f"On the time series, {np.mean(gains):.0%} below the best baseline on average.")


if __name__ == "__main__":
    tr.complete(load_hangzhou()[:5, :9].reshape(5, -1).T)  # Loads the kernels.
    run_published_protocols(sys.argv[1])
    compare_with_baselines(sys.argv[1])
