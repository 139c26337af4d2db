"""Ratings on a cluster of two worker processes, against the fit on one machine."""

import dataclasses
import functools
import gc
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import thinrank as tr
from tests.helpers.clusters import start_local_cluster
from tests.helpers.command import run_command
from tests.helpers.ratings import assert_same_model, generate_ratings
from thinrank.distributed import cluster, reading
from thinrank.distributed import ratings as distributed_ratings
from thinrank.io.tabular.rating_sources import RatingOptions
from thinrank.ratings import epochs, preprocessing

FAST_OPTIONS = {"bayes": {"effort": 0.04}, "sane": {"method": "sane"}}
for_each_method = pytest.mark.parametrize("method", FAST_OPTIONS)


@pytest.fixture(scope="module")
def client():
    with start_local_cluster() as client:
        yield client


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(rng):
    table, _ = generate_ratings(rng)
    return table.assign(time=rng.integers(10**9, size=len(table)))


def write_parquet_directory(table, file_count=3):
    Path("parts").mkdir()
    for k, rows in enumerate(np.array_split(np.arange(len(table)), file_count)):
        table.iloc[rows].to_parquet(f"parts/{k}.parquet", row_group_size=1000)
    return "parts"


def set_block_size(monkeypatch, block_size):
    config = dataclasses.replace(epochs.SGD_CONFIG, block_size=block_size)
    monkeypatch.setattr(epochs, "SGD_CONFIG", config)


def fit_locally(source, method):
    return tr.factorize(source, **FAST_OPTIONS[method], client=False)


@for_each_method
@pytest.mark.parametrize("kind", ["frame", "directory"])
def test_cluster_model_equals_local_model(client, table, method, kind, monkeypatch):
    set_block_size(monkeypatch, 150)
    # Repeats that tie or differ in time, missing ratings, and a user who has only those.
    duplicates = table[:600].assign(rating=1.0, time=table["time"][:600] + np.arange(600) % 3 - 1)
    table = pd.concat(
        [table, duplicates, table[:50].assign(user=-1, rating=np.nan)], ignore_index=True
    )
    expected = fit_locally(table, method)
    monkeypatch.setattr(
        preprocessing, "build_rating_matrix", None
    )  # The driver must not read them itself.
    source = dd.from_pandas(table, 11) if kind == "frame" else write_parquet_directory(table)
    model = tr.factorize(source, **FAST_OPTIONS[method])
    assert_same_model(model, expected)
    assert model.evaluate(table).baseline_rmse == pytest.approx(
        expected.evaluate(table).baseline_rmse, rel=1e-5
    )
    model.save("model")
    assert_same_model(tr.load("model"), expected)


@for_each_method
def test_more_partitions_than_threads(client, table, method, monkeypatch):
    set_block_size(monkeypatch, 500)
    monkeypatch.setattr(distributed_ratings, "_MAX_PARTITION_SIZE", 1600)
    model = tr.factorize(dd.from_pandas(table, 2), **FAST_OPTIONS[method])
    assert_same_model(model, fit_locally(table, method))


def test_text_ids_dates_and_empty_partitions(client, table):
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(table.pop("time") % 28, "D")
    table = table.assign(user=table["user"].map("{:03}".format), date=days.dt.strftime("%d/%m/%Y"))
    table = table.sort_values("date", ignore_index=True)  # Some single partitions are ambiguous.
    table.loc[:2, "user"] = ["7", "NA", "9007199254740993"]
    frame = dd.from_pandas(table, 6)
    frame = dd.concat([frame, frame[frame["item"] < 0]])
    model = tr.factorize(frame, **FAST_OPTIONS["bayes"])
    assert {"007", "7", "NA", "9007199254740993"} <= {*model.users}
    assert_same_model(model, fit_locally(table, "bayes"))


def test_files_with_different_dtypes_form_one_table(client, table):
    table = table.assign(user=table["user"].astype(str), rating=table["rating"].round())
    later = table[:300].assign(rating=9.5, time=table["time"][:300] + 1)
    table = pd.concat([table, later], ignore_index=True)
    table.loc[8000:8100, "user"] = "007"
    table["time"] = pd.to_datetime(table["time"], unit="s")
    Path("parts").mkdir()
    pd.DataFrame().to_parquet("parts/0.parquet")
    table[:5000].astype({"user": int, "rating": int, "time": "M8[ns]"}).to_parquet(
        "parts/9.parquet"
    )
    table[5000:].astype({"item": "category", "time": "M8[ms]"}).to_parquet("parts/10.parquet")
    expected = fit_locally(table, "sane")
    assert_same_model(fit_locally("parts", "sane"), expected)
    assert_same_model(tr.factorize("parts", "sane"), expected)
    timed = [table[:5000].astype({"time": "M8[ns]"}), table[5000:].astype({"time": "M8[ms]"})]
    frame = dd.from_delayed([*map(dask.delayed, timed)], table, verify_meta=False)
    assert_same_model(tr.factorize(frame, "sane"), expected)
    table.drop(columns="time").to_parquet("parts/11.parquet")
    with pytest.raises(tr.InputError, match=r"11\.parquet lacks the column 'time'"):
        tr.factorize("parts")
    assert tr.factorize("parts", "sane", time=False, client=False).n_ratings == expected.n_ratings


def test_files_are_read_in_natural_order(client, table):
    table = pd.concat([table, table.assign(rating=table["rating"] + 1)]).drop(columns="time")
    assert_same_model(
        tr.factorize(write_parquet_directory(table, 12), "sane"), fit_locally(table, "sane")
    )


def test_hive_partition_columns_are_read(client, table):
    (table := table[table["item"] < 4]).to_parquet("parts", partition_cols=["item"])
    assert_same_model(tr.factorize("parts", "sane"), fit_locally(table, "sane"))


def test_single_rating(client, table):
    model = tr.factorize(dd.from_pandas(table[:1], 1), **FAST_OPTIONS["bayes"])
    assert_same_model(model, fit_locally(table[:1], "bayes"))


def test_partitions_are_balanced_and_stay_on_workers(client, rng):
    table, _ = generate_ratings(rng, (600, 400), 100_000)
    matrix = reading.distribute_ratings(
        client, dd.from_pandas(table, 5), RatingOptions.from_arguments()
    )
    locations = client.who_has(matrix.partitions.futures) if matrix.sums else {}
    assert sorted(address for (address,) in locations.values()) == sorted(client.nthreads())
    sizes = matrix.partitions.map_partitions(lambda partition: len(partition.values))
    assert sum(sizes) == len(table) < 2.02 * min(sizes)
    driver_sizes = [
        np.size(value) for value in vars(matrix).values() if isinstance(value, np.ndarray)
    ]
    assert max(driver_sizes) <= 601


@for_each_method
def test_fit_survives_killed_worker(client, table, method, monkeypatch):
    set_block_size(monkeypatch, 500)
    client.wait_for_workers(2, 30)
    worker_pid = min(client.run(os.getpid).values())

    def kill_worker(state):
        if state.step == 3:
            os.kill(worker_pid, signal.SIGKILL)

    model = tr.factorize(
        write_parquet_directory(table), **FAST_OPTIONS[method], progress=kill_worker
    )
    assert_same_model(model, fit_locally(table, method))
    client.wait_for_workers(2, 30)
    assert worker_pid not in client.run(os.getpid).values()


def test_ratings_modified_during_fit_are_rejected(client, table):
    directory, worker_pid = write_parquet_directory(table), min(client.run(os.getpid).values())

    def kill_worker(state):
        if state.step == 2:
            table[:3000].assign(item=table["item"] + 500).to_parquet(
                f"{directory}/0.parquet", row_group_size=1000
            )
            os.kill(worker_pid, signal.SIGKILL)

    with pytest.raises(tr.InputError, match=r"changed between the first read|not Parquet"):
        tr.factorize(directory, **FAST_OPTIONS["bayes"], progress=kill_worker)
    client.wait_for_workers(2, 30)


def test_fit_resumes_after_driver_is_killed(client, table, tmp_path):
    line = f"factorize {write_parquet_directory(table)} --effort 0.15 -o model --checkpoint state"
    line += f" --scheduler {client.scheduler.address}"
    with subprocess.Popen([sys.executable, "-m", "thinrank", *line.split()]) as driver:
        while not (tmp_path / "state").exists() and driver.poll() is None:
            time.sleep(0.005)
        driver.kill()
    assert not (tmp_path / "model").exists()
    expected, passes = tr.factorize(table, effort=0.15), []
    (tmp_path / "copy").write_bytes((tmp_path / "state").read_bytes())
    assert "pass 1 of" not in run_command(line).stderr
    assert_same_model(tr.load("model"), expected)
    local_model = tr.factorize(table, effort=0.15, checkpoint="copy", progress=passes.append)
    assert_same_model(local_model, expected)
    assert passes[0].step > 1


def test_invalid_input_is_named_in_error(client, table, tmp_path):
    frame = functools.partial(dd.from_pandas, npartitions=3)
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad" / "0.parquet").write_text("user,item")
    pa.parquet.write_table(pa.table({"user": [1, None], "item": [1, 2], "rating": [1, 2]}), "a.pq")
    cases = [
        (frame(table[["user", "item"]]), {}, "no rating column"),
        (frame(table.assign(rating=np.nan)), {}, "All 9,000 ratings are missing"),
        (frame(table[:0]), {}, "no rows"),
        (frame(table.assign(rating=np.where(table.index == 8000, np.inf, 1))), {}, "row 8000,"),
        (frame(table), {"method": "sane", "learning_rate": 0.1}, "without a cluster"),
        (table, {"client": client}, "Dask DataFrame or Parquet"),
        (frame(table)["user"], {"client": client}, "Dask DataFrame or Parquet"),
        (table, {"client": "localhost"}, "must be a distributed.Client"),
        ("bad", {}, "not a Parquet file"),
        ("nope.parquet", {"client": client}, "no file or directory"),
        ("bad", {"checkpoint": "bad/state"}, "put it elsewhere"),
        ("bad", {"checkpoint": True}, "must be a path"),
        ("a.pq", {"client": client}, r"a\.pq.*row 2, .*the user is missing"),
    ]
    for source, options, message in cases:
        with pytest.raises(tr.InputError, match=message):
            tr.factorize(source, **options)
    gc.collect()
    deadline = time.monotonic() + 10
    while client.futures and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not client.futures  # A refused fit leaves nothing on the workers.


def test_file_missing_on_workers_is_named_in_error(client, table, tmp_path):
    table.to_csv(tmp_path / "0.csv")
    frame = dd.read_csv(tmp_path / "0.csv")
    (tmp_path / "0.csv").unlink()
    with pytest.raises(tr.ClusterError, match=r"cannot read the ratings.*0\.csv"):
        tr.factorize(frame)


def test_cluster_without_workers_times_out(client, table, monkeypatch):
    monkeypatch.setattr(client, "nthreads", dict)
    monkeypatch.setattr(cluster, "_get_running_thread_counts", lambda _: {})
    monkeypatch.setattr(cluster, "_WORKER_TIMEOUT", 0.05)
    with pytest.raises(tr.ClusterError, match="No worker joined"):
        tr.factorize(dd.from_pandas(table, 2))


def set_paused(client, addresses, is_paused):
    """Move the memory threshold, so that Dask's own monitor pauses or resumes the workers."""

    def set_threshold(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if is_paused else 1e9

    client.run(set_threshold, workers=addresses)
    deadline, expected = time.monotonic() + 30, "paused" if is_paused else "running"
    while any(client.scheduler_info()["workers"][key]["status"] != expected for key in addresses):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def worker_addresses(client):
    addresses = list(client.nthreads())
    yield addresses
    set_paused(client, addresses, False)


@for_each_method
def test_fit_avoids_paused_worker(client, table, worker_addresses, method):
    set_paused(client, worker_addresses[:1], True)
    actual = tr.factorize(dd.from_pandas(table, 2), **FAST_OPTIONS[method])
    assert_same_model(actual, fit_locally(table, method))


def test_fit_waits_while_all_workers_are_paused(client, table, worker_addresses, monkeypatch):
    wait_for_running_workers = cluster._wait_for_running_workers

    def resume_and_wait(client):
        set_paused(client, worker_addresses[1:], False)
        return wait_for_running_workers(client)

    def pause_all_workers(progress):
        if progress.step == 1:
            set_paused(client, worker_addresses, True)

    monkeypatch.setattr(cluster, "_wait_for_running_workers", resume_and_wait)
    actual = tr.factorize(
        dd.from_pandas(table, 2), **FAST_OPTIONS["bayes"], progress=pause_all_workers
    )
    assert_same_model(actual, fit_locally(table, "bayes"))


def test_timeout_with_all_workers_paused_names_memory_limit(
    client, table, worker_addresses, monkeypatch
):
    monkeypatch.setattr(cluster, "_WORKER_TIMEOUT", 0.05)
    set_paused(client, worker_addresses, True)
    with pytest.raises(tr.ClusterError, match=r"All workers were paused.*memory_limit"):
        tr.factorize(dd.from_pandas(table, 2))


@pytest.mark.parametrize("is_direct", [False, True])
def test_data_for_paused_worker_goes_to_running_worker(
    client, worker_addresses, monkeypatch, is_direct
):
    monkeypatch.setattr(client, "direct_to_workers", is_direct)
    set_paused(client, worker_addresses[:1], True)
    future = cluster.scatter_arguments(client, worker_addresses[0], cluster.TaskArguments())
    assert list(client.who_has([future])[future.key]) == worker_addresses[1:]


def test_cluster_with_different_version_is_rejected(client, table, monkeypatch):
    monkeypatch.setattr(cluster, "VERSION", "99")
    with pytest.raises(tr.ClusterError, match="install thinrank 99"):
        tr.factorize(dd.from_pandas(table, 2))


def test_unreachable_scheduler_is_named_in_error(table, monkeypatch):
    monkeypatch.setattr("thinrank.cli.factorize._CONNECT_TIMEOUT", 0.2)
    with socket.socket() as unused:  # Bound by this test, but not listening.
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run_command(
            f"factorize {write_parquet_directory(table)} -o model --scheduler {address}", 2
        )
    assert f"No Dask scheduler answers at '{address}'" in result.stderr


def test_dask_frame_without_client_is_fitted_locally(table):
    script = (
        "import dask.dataframe as dd, thinrank as tr, multiprocessing;"
        "tr.factorize(dd.read_parquet('parts'), 'sane').save('model');"
        "assert not multiprocessing.active_children()"
    )
    write_parquet_directory(table)
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_same_model(tr.load("model"), fit_locally(table, "sane"))
