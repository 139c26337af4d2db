"""`progress` callbacks: their delivery, the count of a batch, and results that report later."""

import pickle
import threading
import time

import dask.array as da
import numpy as np
import pytest
from sklearn.base import clone
from threadpoolctl import threadpool_limits

import thinrank as tr
from tests.helpers.jobs import OPERATOR
from tests.helpers.masks import sample_completion_problem
from tests.helpers.planted import sample_low_rank
from tests.helpers.point_clouds import measure_pairs_within
from thinrank.core import progress, threads
from thinrank.core.progress import SolverProgress, report_progress, use_progress
from thinrank.linalg.batch_loop import iterate, solve_in_chunks

RNG = np.random.default_rng(0)
VALUES = OPERATOR(sample_low_rank(RNG, 4, (6, 8), 1))
INCOMPLETE = sample_completion_problem(RNG, (30, 20), 2, 4)[1]
PAIRS = measure_pairs_within(RNG.random((12, 2)), 0.8)
CALLS = {
    "recover": lambda **options: tr.recover(OPERATOR, VALUES, **options),
    "complete": lambda **options: tr.complete(INCOMPLETE, 2, **options),
    "locate": lambda **options: tr.distances.locate(PAIRS, 2, **options),
    "reconstruct": lambda **options: tr.tomography.reconstruct({"X": 0.6, "Z": 0.8}, **options),
}
TABLE = INCOMPLETE[:, :3]


@pytest.fixture
def probed_stages(monkeypatch):
    """Make every section of numerical work report "probe", whatever its solver reports itself."""
    monkeypatch.setattr(threads, "raise_if_cancelled", lambda: report_progress("probe", 0))
    return []


@pytest.mark.parametrize("name", CALLS)
def test_callback_receives_solve_and_later_diagnostics(name, probed_stages):
    result = CALLS[name](progress=lambda state: probed_stages.append(state.stage))
    assert "probe" in probed_stages
    probed_stages.clear()
    unrelated, copy = CALLS[name](), pickle.loads(pickle.dumps(result))
    assert copy.summary() == unrelated.summary()
    assert not probed_stages
    assert result.summary() == unrelated.summary()
    assert "probe" in probed_stages
    np.testing.assert_array_equal(result.matrix, unrelated.matrix)


@pytest.mark.parametrize("member", ["reliable", "error_estimate", "std"])
def test_lazy_attribute_reports(member, probed_stages):
    result = CALLS["recover"](progress=probed_stages.append)
    probed_stages.clear()
    getattr(result, member)
    assert probed_stages


@pytest.mark.parametrize(
    "call",
    [
        *CALLS.values(),
        lambda **options: tr.Imputer(**options).fit(TABLE),
        lambda **options: tr.train(OPERATOR, None, **options),
        lambda **options: tr.factorize(None, **options),
    ],
)
def test_progress_must_be_callable(call):
    with pytest.raises(tr.InputError, match=r"progress must be a callable.*not True"):
        call(progress=True)


def test_dask_array_rejects_progress():
    with pytest.raises(tr.InputError, match="ProgressBar"):
        tr.recover(OPERATOR, da.from_array(VALUES), progress=print)


def test_imputer_reports_and_can_be_cloned_and_pickled(probed_stages):
    imputer = clone(tr.Imputer(progress=lambda state: probed_stages.append(state))).fit(TABLE)
    fit_count, filled = len(probed_stages), imputer.transform(TABLE)
    assert len(probed_stages) > fit_count > 0
    copy = pickle.loads(pickle.dumps(imputer))
    assert copy.progress is None is not imputer.progress
    np.testing.assert_array_equal(copy.transform(TABLE), filled)
    assert pickle.loads(pickle.dumps(tr.Imputer(progress=print))).progress is print


def solve_with_nested_batch(rows):
    report_progress("inner", 0)
    solve_in_chunks(np.negative, rows[:3], (6, 8))
    return rows


@pytest.mark.parametrize("heartbeat_seconds", [0, np.inf])
def test_batch_count_rises_to_total_despite_nested_solves(monkeypatch, heartbeat_seconds):
    monkeypatch.setattr(progress, "_HEARTBEAT_SECONDS", heartbeat_seconds)
    reports = []
    with threadpool_limits(2), use_progress(reports.append):
        solve_in_chunks(solve_with_nested_batch, np.zeros((200, 1)), (200, 200))
    steps = [state.step for state in reports]
    assert {(state.stage, state.total) for state in reports} == {("Solving problems", 200)}
    assert steps == sorted(steps)
    assert (steps[0], steps[-1]) == (0, 200)
    assert len({*steps}) > 3
    assert (len({*steps}) < len(steps)) == (heartbeat_seconds == 0)


def test_single_chunk_passes_on_its_solver_reports():
    reports = []
    with use_progress(reports.append):
        solve_in_chunks(solve_with_nested_batch, np.zeros((5, 1)), (6, 8))
    assert reports == [
        ("Solving problems", 0, 5),
        ("inner", 0, None),
        ("Solving problems", 5, 5),
    ]


@pytest.mark.parametrize(("heartbeat_seconds", "expected"), [(0, [0, 1, 2]), (np.inf, [])])
def test_only_slow_iterations_report(monkeypatch, heartbeat_seconds, expected):
    monkeypatch.setattr(progress, "_HEARTBEAT_SECONDS", heartbeat_seconds)
    steps = []
    with use_progress(lambda state: steps.append(state.step)):
        iterate(lambda state: (state, np.zeros(1, bool)), (np.zeros(1),), 3)
    assert steps == expected


def test_callback_never_runs_in_two_threads_at_once():
    lock, barrier, thread_ids = threading.Lock(), threading.Barrier(2, timeout=60), set()

    def record_thread(_):
        assert lock.acquire(blocking=False)
        thread_ids.add(threading.get_ident())
        time.sleep(0.01)
        lock.release()

    def report_together(step):
        barrier.wait()
        report_progress("stage", step)

    with threadpool_limits(2), use_progress(record_thread):
        threads.run_parallel(report_together, [*range(6)])
    assert len(thread_ids) == 2


def test_callback_may_call_library_and_its_exception_stops_solve():
    def solve_and_raise(state):
        assert isinstance(state, SolverProgress)
        CALLS["recover"]()
        raise TimeoutError

    with pytest.raises(TimeoutError):
        CALLS["recover"](progress=solve_and_raise)
