"""`recover` where no low rank fits exactly: CPU time with `summary()`, and the error."""

import time

import numpy as np

import thinrank as tr
from benchmarks.timing import print_row
from tests.helpers.calibration import compute_rms, sample_matrix
from thinrank.operators import Dense

SHAPE, MEASUREMENT_COUNT, SEED = (60, 60), 2000, 2027

rng = np.random.default_rng(SEED)
matrices = {"1/k": sample_matrix(rng, SHAPE, "1/k"), "pure noise": rng.standard_normal(SHAPE)}
operators = {
    "orthonormal": Dense.random(SHAPE, MEASUREMENT_COUNT, SEED),
    "raw": Dense(rng.standard_normal((MEASUREMENT_COUNT, *SHAPE))),
}
tr.recover(Dense.random((8, 8), 40), rng.standard_normal(40)).summary()  # Loads the kernels.

print_row("Gaussian rows", "spectrum", "CPU, s", "RMSE", "estimate", "reliable", header=True)
for operator_name, operator in operators.items():
    for spectrum, truth in matrices.items():
        values, start = operator(truth), time.process_time()
        result = tr.recover(operator, values)
        result.summary()
        seconds, error = time.process_time() - start, compute_rms(result.matrix - truth)
        reliable = "yes" if result.reliable else "no"
        print_row(operator_name, spectrum, seconds, error, result.error_estimate, reliable)
