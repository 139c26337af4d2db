"""The order and laziness of the checks, and the message for each cause."""

import numpy as np
import pytest

import thinrank as tr
from tests.helpers.planted import sample_low_rank
from thinrank.diagnostics.procedure import Diagnostics
from thinrank.diagnostics.reasons import Reason
from thinrank.operators import Dense


class FixedDiagnostics(Diagnostics):
    is_noisy = np.array([False, True, True, True])

    def __init__(self):
        self.selections = []

    def generate_checks(self):
        counts = np.array([0, 0, 0, 7])
        yield Reason.DISCONNECTED, counts > 0, {"count": counts}

    def estimate_noise_error(self, selected):
        self.selections.append(selected.tolist())
        return selected * np.array([0.01, 0.1, 0.5, 0.9])

    def estimate_holdout_error(self, selected):
        return np.full(selected.sum(), 2.0)


def test_errors_are_estimated_once_and_only_where_needed():
    diagnostics = FixedDiagnostics()
    assert diagnostics.reliable.tolist() == [True, True, False, False]
    assert "the estimated error is 50%" in diagnostics.unreliable_reason
    assert diagnostics.selections == [[False, True, True, False]]
    assert diagnostics.error.tolist() == [0.01, 0.1, 2, 2]
    assert diagnostics.selections[1:] == [[True, False, False, False]]


@pytest.mark.parametrize(
    ("rank", "noise_std", "options", "expected"),
    [
        (1, 0, {"method": "svt", "iterations": 5}, "after 5 iterations (tolerance=0.0001)"),
        (1, 0.05, {"noise": 1e-3, "rank": 1}, "times the given noise (noise=0.001)"),
        (8, 0, {"rank": 1}, "of the data's standard deviation (limit 50%)"),
        (3, 0.5, {}, "leaves a relative residual"),
    ],
)
def test_dense_summary_names_cause_and_values(rng, rank, noise_std, options, expected):
    operator = Dense.random((8, 8), 50)
    measurements = operator(
        sample_low_rank(rng, 1, (8, 8), rank)[0]
    ) + noise_std * rng.standard_normal(50)
    result = tr.recover(operator, measurements, **options)
    assert not result.reliable
    assert expected in result.summary()


def test_summary_of_fit_without_residual_dof(rng):
    operator = Dense.random((4, 4), 16)
    matrices = np.stack([np.ones((4, 4)), rng.standard_normal((4, 4))])
    assert (
        "1 of them is not reliable: the 16 measurements determine every entry, but none is"
        in tr.recover(operator, operator(matrices)).summary()
    )
    summary = tr.complete(np.array([[1.0, 2.0], [3.0, np.nan]]), rank=1).summary()
    assert "rank 1 has 3 degrees of freedom, so it needs more than the 3" in summary
