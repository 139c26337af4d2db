import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.planted import sample_low_rank
from thinrank.cli import recover
from thinrank.core import memory
from thinrank.io.arrays.files import read_array
from thinrank.operators import Dense

OPERATOR = Dense.random((6, 8), 36)
VALUES = OPERATOR(sample_low_rank(np.random.default_rng(3), 12, (6, 8), 1))
SVT = "--operator A.npy --method svt --iterations 9"


@pytest.fixture(autouse=True)
def _use_chunks_of_five(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recover, "_CHUNK_ENTRIES", 5 * (36 + 48))
    np.save("A.npy", OPERATOR.A)
    np.save("b.npy", VALUES)


def recover_with_svt(values):
    return tr.recover(OPERATOR, values, method="svt", iterations=9)


def read_directory():
    return {file: file.read_bytes() for file in Path().iterdir()}


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("axes", [(), (0,), (4,), (12,), (3, 4), (2, 0), (2, 3, 2)])
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_streamed_result_equals_in_memory_result_for_any_layout(order, axes, suffix):
    values = VALUES[: np.prod(axes, dtype=int)].reshape(*axes, 36)
    np.save("b.npy", np.asarray(values, order=order))
    result, expected = (
        run_command(f"recover b.npy {SVT} -o x{suffix} --json"),
        recover_with_svt(values),
    )
    np.testing.assert_allclose(read_array(f"x{suffix}"), expected.matrix, atol=1e-9, strict=True)
    assert expected.summary() in result.stderr
    summary = json.loads(result.stdout)
    assert summary["count"] == values.size // 36
    assert summary["rank"] == np.asarray(expected.rank).tolist()
    np.testing.assert_allclose(summary["error_estimate"], expected.error_estimate)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [">f8", "<f4", "f2", ">i2", "?", ">c8", np.longdouble])
def test_any_dtype_with_batch_axis_last(order, dtype):
    values = (3 * VALUES).astype(dtype)
    np.save("b.npy", np.asarray(values.T, order=order))
    np.save("A.npy", np.moveaxis(OPERATOR.A, 0, -1))
    run_command(f"recover b.npy {SVT} --stack last -o x.npy")
    expected = np.moveaxis(recover_with_svt(values).matrix, 0, -1)
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-3, strict=True)


def test_model_runs_once_over_data(model, monkeypatch):
    model.save("m")
    expected, relative_residual = model(VALUES), model.misfits(VALUES).mean()
    network_type, sizes = type(model.parameters), []
    attempt = network_type.attempt
    monkeypatch.setattr(network_type, "safeguard", lambda self, attempt, *_: attempt[0])
    monkeypatch.setattr(network_type, "attempt", lambda *a: sizes.append(len(a[1])) or attempt(*a))
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", "0")
    result = run_command("recover b.npy --model m -o x.npy --json")
    assert sizes == [5, 5, 2]
    assert "5 of 12" in result.stderr
    assert json.loads(result.stdout)["misfit"] == pytest.approx(relative_residual)
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-10)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("shape", "index", "stack"),
    [((12, 36), [11, 7], "first"), ((36, 12), [7, 11], "last"), ((3, 4, 36), [1, 3, 7], "first")],
)
def test_nan_in_later_chunk_is_located_and_existing_output_is_preserved(
    model, order, shape, index, stack
):
    model.save("m")
    values = np.ones(shape, order=order)
    values[tuple(index)] = np.nan
    np.save("b.npy", values)
    Path("x.npy").write_text("older")
    before = read_directory()
    result = run_command(f"recover b.npy --model m --stack {stack} -o x.npy", 2)
    assert f"nan at index {index}" in result.stderr
    assert read_directory() == before


@pytest.mark.parametrize(
    ("error", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2)]
)
def test_interrupted_run_preserves_existing_output(monkeypatch, error, code):
    def fail_after_first_chunk(chunks, write, *_, batch_shape):
        indices, values = next(chunks)
        write(indices, np.zeros((len(values), 6, 8)))
        raise error

    monkeypatch.setattr(recover, "_run_solver", fail_after_first_chunk)
    Path("x.npy").write_text("older")
    before = read_directory()
    run_command(f"recover b.npy {SVT} -o x.npy", code)
    assert read_directory() == before


def test_oversized_output_is_rejected_before_solving(monkeypatch):
    monkeypatch.setattr(recover, "_run_solver", None)
    monkeypatch.setattr(memory, "_MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4000))
    for suffix in ".mat", ".npz":
        assert "write a .npy file" in run_command(f"recover b.npy {SVT} -o x{suffix}", 2).stderr
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=9000, free=4000))
    assert "another disk" in run_command(f"recover b.npy {SVT} -o x.npy", 2).stderr


def test_corrupt_file_is_rejected():
    Path("cut.npy").write_bytes(Path("b.npy").read_bytes()[:-1])
    Path("text.npy").write_text("1 2 3")
    np.save("objects.npy", np.array([{}]))
    np.save("words.npy", np.full((2, 36), "a"))
    for name in "cut", "text", "objects", "words":
        assert "numbers" in run_command(f"recover {name}.npy {SVT} -o x.npy", 2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_file_larger_than_free_address_space_is_recovered():
    # The solver is a stub, for speed; the reading and writing are real.
    script = """if True:
        import resource, numpy as np, psutil
        from thinrank.cli import main, recover
        recover._CHUNK_ENTRIES = 2**18
        def write_resized(chunks, write, *_, batch_shape):
            for indices, values in chunks:
                write(indices, np.resize(values, (len(indices), 6, 8)))
            return "", {}
        recover._run_solver = write_resized
        limit = psutil.Process().memory_info().vms + 3 * 2**24  # Threads reserve 8 MB each.
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        main()
    """
    count = 3 * 2**25 // (8 * 36)
    np.lib.format.open_memmap("b.npy", "w+", float, (count, 36)).flush()
    line = [sys.executable, "-c", script, *f"recover b.npy {SVT} -o x.npy".split()]
    subprocess.run(line, check=True)
    assert np.load("x.npy", mmap_mode="r").shape == (count, 6, 8)
    Path("x.npy").unlink()
