import json

import numpy as np
import pandas as pd
import pytest

import thinrank as tr
from tests.helpers.calibration import INTERVAL_STDS, compute_rms, sample_completion_case
from tests.helpers.command import run_command
from tests.helpers.sensors import generate_sensor_series, mask_random_runs, to_hourly_frame
from thinrank.core.progress import send_progress_to
from thinrank.solvers.table.solution import TableDiagnostics
from thinrank.tables.pipeline import Table
from thinrank.tables.time_index import TimeIndex


def run_table_model(data, is_transposed=False):
    table = Table(data, TimeIndex())
    return TableDiagnostics(table.missing_mask, table.impute_missing(0), is_transposed, None, "")


def compute_coverage(diagnostics, truth):
    filled, missing_mask = diagnostics.filled, diagnostics.missing_mask
    return np.mean((np.abs(filled.values - truth) <= INTERVAL_STDS * filled.std)[missing_mask])


def compute_error(diagnostics, truth):
    return compute_rms((diagnostics.filled.values - truth)[diagnostics.missing_mask])


def generate_mixed_frame(rng):
    """Three correlated columns in different units, one of pure noise, and one that is complete."""
    factors = rng.normal(size=(500, 1))
    values = (factors + 0.1 * rng.normal(size=(500, 5))) * [1, 10, 100, 1, 1]
    values[:, 3] = rng.normal(size=500)
    truth = pd.DataFrame(values, columns=["a", "b", "c", "noise", "complete"])
    frame = truth.mask(rng.random(truth.shape) < [0.2, 0.2, 0.2, 0.2, 0])
    return truth, frame.assign(label="text")


@pytest.mark.parametrize(
    ("shape", "mask", "noise"),
    [
        ((150, 70), "uniform", "heavy-tailed"),
        ((150, 70), "skewed", "unequal"),
        ((150, 70), "staircase", "none"),
        ((150, 70), "band", "white"),
        ((400, 24), "band", "white"),
    ],
)
def test_error_estimate_and_intervals_are_calibrated(rng, shape, mask, noise):
    truth, observed_mask = sample_completion_case(rng, shape, "1/k^1.5", mask, noise)
    diagnostics = run_table_model(np.where(observed_mask, truth, np.nan))
    assert 1 / 1.5 < diagnostics.error[0] / compute_error(diagnostics, truth) < 1.5
    assert 0.85 < compute_coverage(diagnostics, truth) < 0.95
    assert diagnostics.reliable[0]


def test_narrow_band_is_not_reliable(rng):
    truth = rng.normal(size=(100, 3)) @ rng.normal(size=(3, 70)) + 0.05 * rng.normal(size=(100, 70))
    rows, columns = np.indices(truth.shape)
    diagnostics = run_table_model(np.where(abs(rows / 100 - columns / 70) < 0.13, truth, np.nan))
    assert not diagnostics.reliable[0]
    assert compute_error(diagnostics, truth) < 2 * diagnostics.error[0]


def test_intervals_cover_random_walk_beyond_its_observations(rng):
    coverages = []
    for _ in range(8):
        steps = rng.normal(size=(300, 1)) + 0.5 * rng.normal(size=(300, 8))
        truth = steps.cumsum(axis=0)
        data = truth.copy()
        data[:100, :2] = data[-100:, 2:4] = np.nan
        diagnostics = run_table_model(data)
        assert not diagnostics.reliable[0]
        coverages.append(compute_coverage(diagnostics, truth))
    assert 0.8 < np.mean(coverages) < 0.98  # Its standard error is 0.04.


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_noise_std_matches_planted_noise(rng, missing_fraction):
    truth = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 12)) + 0.1 * rng.normal(size=(300, 12))
    diagnostics = run_table_model(mask_random_runs(rng, truth, missing_fraction))
    assert diagnostics.noise_std[0] == pytest.approx(0.1, rel=0.15)


def test_signal_scale_is_error_of_column_means(rng):
    truth, frame = generate_mixed_frame(rng)
    data = frame[truth.columns].to_numpy()
    expected = compute_rms((truth.to_numpy() - np.nanmean(data, axis=0))[np.isnan(data)])
    assert run_table_model(data).compute_signal_scale() == pytest.approx(expected, rel=0.15)


def test_columns_have_own_errors_and_reliability(rng):
    truth, frame = generate_mixed_frame(rng)
    result = tr.complete(frame)
    errors = (result.matrix[truth.columns] - truth).where(frame.isna())
    expected = np.sqrt((errors**2).mean())
    pd.testing.assert_series_equal(result.column_error_estimates, expected, rtol=0.3)
    assert result.column_reliable.to_dict() == {name: name != "noise" for name in truth}
    assert result.reliable
    assert "It is reliable." in result.summary()
    assert "1 column is not reliable: 'noise'." in result.summary()


def test_empty_row_leaves_columns_reliable(rng):
    _, frame = generate_mixed_frame(rng)
    frame.iloc[7, :5] = np.nan
    assert tr.complete(frame[:120]).column_reliable.tolist() == [True, True, True, False, True]


def test_column_errors_of_transposed_series_follow_input_columns(rng):
    data = mask_random_runs(rng, generate_sensor_series(rng, 200))
    data[50] = np.nan
    result, counts = tr.complete(data.T), np.isnan(data).sum(axis=1)
    errors = result.column_error_estimates
    np.testing.assert_array_equal(np.isnan(errors), counts == 0)
    pooled = np.sqrt(np.nansum(counts * errors**2) / counts.sum())
    assert pooled == pytest.approx(result.error_estimate)
    assert errors[50] > np.nanmedian(errors)
    assert result.column_reliable.mean() > 0.9


def test_sparse_column_is_unreliable_in_reliable_table(rng):
    truth = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40)) + 0.1 * rng.normal(size=(60, 40))
    data = mask_random_runs(rng, truth, 0.3)
    data[:, 0] = np.where(np.arange(60) < 12, truth[:, 0], np.nan)
    diagnostics = run_table_model(data)
    assert diagnostics.reliable[0]
    assert np.flatnonzero(~diagnostics._validated_columns).tolist() == [0]
    assert not diagnostics.column_reliable[0]


def test_summary_of_wide_low_rank_matrix_is_short(rng):
    truth = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 1000))
    truth[:, 0] = 0
    data = mask_random_runs(rng, truth, 0.3)
    data[:, 500:520] = np.nan
    result = tr.complete(data, rank=2)
    assert np.isnan(result.column_error_estimates[500:520]).all()
    assert not result.column_reliable[500:520].any()
    assert len(result.summary()) < 600


def test_exact_fit_has_reliable_columns(rng):
    truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    truth[:, 0] = 0
    assert tr.complete(mask_random_runs(rng, truth, 0.3)).column_reliable.all()


def test_json_has_noise_and_columns(rng, tmp_path):
    _, frame = generate_mixed_frame(rng)
    frame.to_csv(tmp_path / "in.csv", index=False)
    output = run_command(f"complete {tmp_path}/in.csv -o {tmp_path}/out.csv --json")
    document = json.loads(output.stdout)
    assert document["column_names"] == ["a", "b", "c", "noise", "complete"]
    assert document["column_reliable"] == [True, True, True, False, True]
    assert document["column_error_estimates"][4] is None
    assert 0 < document["noise_std"] < document["error_estimate"]


def test_long_loops_report_progress(rng):
    frame, records = to_hourly_frame(mask_random_runs(rng, generate_sensor_series(rng, 80))), []
    with send_progress_to(records.append):
        tr.complete(frame)
    stages = {record.stage for record in records}
    assert {"Fitting groups of columns", "Fitting an autoregression"} <= stages
    assert {"Fitting a mixture model", "Imputing windows of rows"} <= stages
