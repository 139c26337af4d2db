"""cmfrec or GNMR on one matrix, tuned on its true answer. It runs in an environment of its own.

Usage: python completion_peers.py PROBLEM.npz [GNMR_DIRECTORY]. It prints the seconds and the error
of the fastest setting that reaches 1e-6, or of the most accurate if none does. A rank of 0
means an approximately low-rank matrix, for which cmfrec's penalty is tuned at rank 50.
"""

import itertools
import sys
import time

import numpy as np
import scipy.sparse

problem = np.load(sys.argv[1])
truth, data, rank = problem["truth"], problem["data"], int(problem["rank"])
observed_mask = ~np.isnan(data)
entries = scipy.sparse.coo_matrix((data[observed_mask], np.nonzero(observed_mask)), data.shape)


def measure_solver(solve, *settings):
    started = time.perf_counter()
    estimate = solve(*settings)
    seconds = time.perf_counter() - started
    return seconds, np.linalg.norm(estimate - truth) / np.linalg.norm(truth)


def fit_cmfrec(steps, is_single, sweeps):
    import cmfrec

    model = cmfrec.CMF(
        k=rank,
        lambda_=1e-9,
        use_cg=steps > 0,
        max_cg_steps=max(steps, 1),
        finalize_chol=False,
        user_bias=False,
        item_bias=False,
        center=False,
        niter=sweeps,
        use_float=is_single,
        nthreads=2,
        precompute_for_predictions=False,
        verbose=False,
    ).fit(entries)
    return model.A_ @ model.B_.T


def fit_gnmr(variant):
    from GNMR_completion import GNMR_completion

    options = {"alpha": variant, "stop_relRes": 1e-8, "verbose": False}
    return GNMR_completion(np.nan_to_num(data), observed_mask, rank, **options)[0]


def fit_regularized_cmfrec(penalty):
    import cmfrec

    options = {"user_bias": False, "item_bias": False, "center": False, "verbose": False}
    model = cmfrec.CMF(50, penalty, nthreads=2, precompute_for_predictions=False, **options)
    model.fit(entries)
    return np.where(observed_mask, truth, model.A_ @ model.B_.T)


if not rank:
    penalties = 0.25, 0.5, 1.0, 2.0, 4.0, 8.0
    penalty = min(penalties, key=lambda penalty: measure_solver(fit_regularized_cmfrec, penalty)[1])
    seconds, error = sorted(measure_solver(fit_regularized_cmfrec, penalty) for _ in range(5))[2]
    runs = [(seconds, error * np.linalg.norm(truth) / np.sqrt(np.sum(~observed_mask)))]
elif len(sys.argv) > 2:
    sys.path.append(sys.argv[2])
    runs = [measure_solver(fit_gnmr, variant) for variant in (1, 0)]
else:
    runs = []
    for settings in itertools.product((0, 2, 3), (False, True)):
        converged_sweeps = (
            n for n in range(10, 30) if measure_solver(fit_cmfrec, *settings, n)[1] < 1e-6
        )
        sweeps = next(converged_sweeps, 30)
        runs.append(sorted(measure_solver(fit_cmfrec, *settings, sweeps) for _ in range(5))[2])
print(*min(runs, key=lambda run: (max(run[1], 1e-6), run[0])))
