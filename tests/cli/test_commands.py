import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.masks import sample_completion_problem
from tests.helpers.planted import compute_relative_errors, sample_low_rank
from thinrank.cli import reproduce
from thinrank.io.arrays.files import read_array, write_array
from thinrank.paper import experiments
from thinrank.paper.tables import CELLS

DEMO_TEST_COUNT = 500  # The demo solves them four times with each method, for its timings.
TRUTH = sample_low_rank(np.random.default_rng(4), 40, (6, 8), 1)


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("truth.npy", TRUTH)


def run_without_torch(line):
    script = (
        "import sys; sys.modules['torch'] = None; from thinrank.cli import demo, main; "
        f"demo._TEST_COUNT = {DEMO_TEST_COUNT}; main()"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *line.split()], capture_output=True, text=True
    )


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat", ".MAT"])
def test_train_measure_recover_and_evaluate_in_each_format(rng, suffix):
    write_array(Path(f"examples{suffix}"), sample_low_rank(rng, 300, (6, 8), 1), "X")
    trained = run_command(
        f"train examples{suffix} --measurements 40 --layers 3 --steps 200 -o m --json"
    )
    assert "validation MSE" in trained.stderr
    assert json.loads(trained.stdout) == json.loads(run_command("info m --json").stdout)
    run_command(f"measure truth.npy --model m -o b{suffix}")
    assert not json.loads(run_command(f"recover b{suffix} --model m -o x{suffix} --json").stdout)[
        "poor_fit"
    ]
    actual = read_array(f"x{suffix}")
    assert np.median(compute_relative_errors(actual, TRUTH)) < 0.1
    scores = json.loads(run_command("evaluate m truth.npy --json").stdout)
    assert scores["mse"] == pytest.approx(np.mean((actual - TRUTH) ** 2))


def test_svt_from_mask_file(rng):
    mask = rng.random((6, 8)) < 0.9
    np.save("mask.npy", mask)
    run_command("measure truth.npy --operator mask.npy -o b.npy")
    np.testing.assert_array_equal(np.load("b.npy"), TRUTH[:, mask])
    run_command("recover b.npy --operator mask.npy --method svt --tau 9 --iterations 5 -o x.npy")
    expected = tr.recover(
        tr.operators.Entries(mask), TRUTH[:, mask], method="svt", tau=9, iterations=5
    )
    np.testing.assert_array_equal(np.load("x.npy"), expected.matrix)


def test_matlab_layout_requires_stack_option_and_is_preserved(model):
    model.save("m")
    scipy.io.savemat("all.mat", {"X": np.moveaxis(TRUTH, 0, -1), "note": "hello", "Y": [1, 2]})
    assert "all.mat:X" in run_command("measure all.mat --model m -o b.mat", 2).stderr
    assert "--stack last" in run_command("measure all.mat:X --model m -o b.mat", 2).stderr
    assert "--stack last" in run_command("train all.mat:X --measurements 9 -o new", 2).stderr
    run_command("measure all.mat:X --model m -o b.mat --stack last")
    assert "--stack last" in run_command("recover b.mat --model m -o x.mat", 2).stderr
    run_command("recover b.mat --model m -o x.mat --stack last")
    actual = np.moveaxis(scipy.io.loadmat("x.mat", spmatrix=False)["matrices"], -1, 0)
    np.testing.assert_allclose(actual, model(model.operator(TRUTH)), atol=1e-9)


def test_out_of_distribution_data_warns_of_poor_fit(model, rng):
    model.save("m")
    np.save("other.npy", rng.standard_normal((30, 6, 8)))
    assert "Poor fit" in run_command("evaluate m other.npy").stderr
    run_command("measure other.npy --model m -o b.npy")
    assert "Poor fit" in run_command("recover b.npy --model m -o x.npy").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train truth.npy -o kept", "exactly one of --operator, --measurements"),
        ("train truth.npy --measurements 49 -o kept", "from 1 to 48, not 49"),
        ("train truth.npy --measurements 30 --learning-rate 1e6 -o kept", "diverged"),
        ("train truth.npy --measurements 30 -o absent/m", "absent does not exist"),
        ("train few.npy --measurements 30 -o kept", "only 2"),
        ("train nan.npy --measurements 30 -o kept", "shape (2, 36)"),
        ("measure truth.npy --model m -o truth.npy", "also an input"),
        ("measure truth.npy --model m -o b.csv", "must end in .npy, .npz, .mat or .mtx"),
        ("measure absent.npy --model m -o b.npy", "no file at absent.npy"),
        ("measure cut.npy --model m -o b.npy", "truncated"),
        ("measure text.mat --model m -o b.npy", "not a .mat file"),
        ("measure objects.npy --model m -o b.npy", "file of numbers"),
        ("recover nan.npy --model m -o x.npy", "nan at index [0, 0]"),
        ("recover truth.npy --model m -o x.npy", "(40, 6, 8)"),
        ("recover nan.npy --model m --tau 1 -o x.npy", "--tau requires --operator"),
        ("info truth.npy", "not a thinrank model"),
    ],
)
def test_user_error_exits_2_with_message_and_writes_nothing(model, line, message):
    model.save("m")
    Path("kept").write_text("an older model")
    Path("cut.npy").write_bytes(Path("truth.npy").read_bytes()[:999])
    Path("text.mat").write_text("1 2 3\n" * 99)
    np.save("few.npy", TRUTH[:2])
    np.save("nan.npy", np.full((2, 36), np.nan))
    np.save("objects.npy", np.array([{}]))
    before = {file: file.read_bytes() for file in Path().iterdir()}
    result = run_command(line, 2)
    assert message in result.stderr.splitlines()[-1]
    assert not result.stdout
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_examples_with_empty_axis_are_rejected():
    np.save("empty.npy", np.zeros((30, 0, 8)))
    np.save("mask.npy", np.ones((6, 8)))
    assert "(30, 0, 8)" in run_command("train empty.npy --operator mask.npy -o m", 2).stderr


def test_sigint_saves_best_model():
    line = "-m thinrank train truth.npy --measurements 40 --layers 60 --architecture lsvt -o m"
    with subprocess.Popen(
        [sys.executable, *line.split()], stderr=subprocess.PIPE, text=True
    ) as child:
        next(line for line in child.stderr if "validation MSE" in line)
        child.send_signal(signal.SIGINT)
        assert "saved the best model so far" in child.stderr.read()
    assert child.returncode == 130
    assert tr.load("m").training.interrupted


def test_saved_model_runs_without_pytorch_and_training_names_extra(model):
    model.save("m")
    np.save("b.npy", model.operator(TRUTH))
    assert run_without_torch("recover b.npy --model m -o x.npy").returncode == 0
    np.testing.assert_array_equal(np.load("x.npy"), model(np.load("b.npy")))
    failure = run_without_torch("train truth.npy --measurements 9 -o new")
    assert (failure.returncode, "thinrank[train]" in failure.stderr) == (2, True)


def test_demo_with_and_without_pytorch(monkeypatch):
    monkeypatch.setattr("thinrank.cli.demo._TEST_COUNT", DEMO_TEST_COUNT)
    errors = json.loads(run_command("demo --json").stdout)
    assert errors["LSVT, 4 layers"]["mse"] < errors["SVT, 4 iterations"]["mse"] / 20
    assert errors["turbo, 4 layers"]["mse"] < errors["LSVT, 4 layers"]["mse"] / 20
    plain = run_without_torch("demo")
    assert (plain.returncode, "SVT, 4" in plain.stdout, "LSVT" in plain.stdout) == (0, True, False)


def test_help_loads_neither_numba_nor_pytorch():
    script = "import sys, thinrank.cli; print(sorted({'numba', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_reproduce_resumes_where_it_stopped(monkeypatch):
    started = []

    def run_cell(cell, method, seed, progress):
        started.append((cell, method))
        if len(started) == 4:
            raise KeyboardInterrupt
        return experiments.run_cell(cell, method, seed, progress)

    monkeypatch.setattr(reproduce, "CELLS", CELLS[0:15:5])
    monkeypatch.setattr(reproduce, "run_cell", run_cell)
    monkeypatch.setattr(experiments, "TRAINING_EXAMPLES", 2000)
    monkeypatch.setattr(experiments, "TEST_EXAMPLES", 500)
    monkeypatch.setattr(experiments, "train", functools.partial(tr.train, steps=150))
    run_command("reproduce --table 1", 130)
    assert "2.3166" in run_command("reproduce --table 1").stdout
    cells = json.loads(run_command("reproduce --table 1 --json").stdout)["cells"]
    assert len(started) == 3 * 3 + 1
    assert all(cell["lsvt_mse"] < cell["svt_mse"] / 5 for cell in cells)
    assert all(cell["turbo_mse"] < cell["lsvt_mse"] / 2 for cell in cells)
    assert Path("reproduction/errors.png").read_bytes().startswith(b"\x89PNG")


def test_model_trained_on_noise_warns_of_poor_fit(rng):
    np.save("noise.npy", rng.standard_normal((200, 6, 8)))
    assert "Poor fit" in run_command("train noise.npy --measurements 6 --steps 20 -o m").stderr
    assert json.loads(run_command("evaluate m noise.npy --json").stdout)["poor_fit"]


def test_single_matlab_matrix_among_other_variables_round_trips(model):
    model.save("m")
    scipy.io.savemat("one.mat", {"X": TRUTH[0], "rank": 1, "note": "hello"})
    run_command("measure one.mat --model m --stack last -o b.mat")
    run_command("recover b.mat --model m --stack last -o x.mat")
    np.testing.assert_allclose(
        read_array("x.mat").squeeze(), model(model.operator(TRUTH[0])), atol=1e-9
    )


def test_recovery_from_operator_file_needs_nothing_else(rng):
    np.save("A.npy", rng.standard_normal((30, 6, 8)) + 1j * rng.standard_normal((30, 6, 8)))
    run_command("measure truth.npy --operator A.npy -o b.npz")
    result = run_command("recover b.npz --operator A.npy -o x.npy --json")
    assert "All are reliable" in result.stderr
    assert json.loads(result.stdout)["rank"] == [1] * 40
    np.testing.assert_allclose(np.load("x.npy"), TRUTH, atol=1e-6)


def test_completing_stack_with_and_without_model(rng):
    np.save("examples.npy", sample_low_rank(rng, 500, (6, 8), 1))
    np.save("missing.npy", np.where(rng.random(TRUTH.shape) < 0.2, -200, TRUTH))
    run_command("train examples.npy --observed 0.8 --steps 100 -o m")
    for model, tolerance in ("--model m", 0.02), ("", 1e-6):
        summary = json.loads(
            run_command(f"complete missing.npy --missing -200 {model} -o x.npy --json").stdout
        )
        assert summary["gaps"] == np.sum(np.load("missing.npy") == -200)
        assert np.median(compute_relative_errors(np.load("x.npy"), TRUTH)) < tolerance


@pytest.mark.parametrize("suffix", [".npz", ".mat", ".mtx"])
def test_unstored_entries_of_sparse_file_are_missing(rng, suffix):
    truth, data = sample_completion_problem(rng, (70, 60), 2, 5)
    matrix = scipy.sparse.csc_array(np.nan_to_num(data))
    matrix.data[0] = -200
    {
        ".npz": scipy.sparse.save_npz,
        ".mat": lambda name, matrix: scipy.io.savemat(name, {"S": matrix}),
        ".mtx": scipy.io.mmwrite,
    }[suffix](f"in{suffix}", matrix)
    line = f"complete in{suffix} --missing -200"
    summary = json.loads(run_command(f"{line} -o out{suffix} --json").stdout)
    assert (summary["rank"], summary["gaps"]) == (2, np.isnan(data).sum() + 1)
    np.testing.assert_allclose(read_array(f"out{suffix}"), truth, atol=1e-6)
    run_command(f"{line} --method gauss-newton --rank 2 --factors -o svd.npz")
    with np.load("svd.npz") as svd:
        np.testing.assert_allclose(svd["U"] * svd["s"] @ svd["Vh"], truth, atol=1e-6)


def test_unwritable_result_is_rejected_before_solving():
    Path("huge.mtx").write_text(
        "%%MatrixMarket matrix coordinate real general\n3000000 3000000 1\n1 1 2\n"
    )
    assert "72,000.0 GB" in run_command("complete huge.mtx -o out.npy", 2).stderr
    assert "use .npz or .mat" in run_command("complete huge.mtx --factors -o out.npy", 2).stderr
    assert "only one matrix" in run_command("complete truth.npy -o out.mtx", 2).stderr
    assert not list(Path().glob("out*"))


def test_sparse_file_with_out_of_range_indices_is_rejected():
    parts = {"data": [1.0], "indices": [10**6], "indptr": [0, 1, 1], "shape": [2, 2]}
    np.savez("bad.npz", format="csc", **parts)
    assert "indices must be" in run_command("complete bad.npz -o out.npy", 2).stderr
