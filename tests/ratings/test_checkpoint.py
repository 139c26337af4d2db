"""An interrupted fit resumes from its checkpoint to the same model."""

import numpy as np
import pytest

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.ratings import assert_same_model, generate_ratings, interrupt_at
from thinrank.io.model_file import read_model_file, write_model_file
from thinrank.ratings import checkpoint

SOLVER_OPTIONS = {
    "bayes": {"effort": 0.1},
    "sane": {"method": "sane"},
    "penalty": {"method": "sane", "penalty": 0.5},
    "sequential": {"method": "sane", "learning_rate": 0.001, "rank": 3},
}


@pytest.fixture(autouse=True)
def save_after_every_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "_SAVE_INTERVAL_RATIO", 0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(rng):
    return generate_ratings(rng)[0]


@pytest.mark.parametrize("solver", SOLVER_OPTIONS)
@pytest.mark.parametrize("fraction", [0.1, 0.45, 0.8, 1])
def test_interrupted_fit_resumes_to_same_model(table, solver, fraction):
    all_steps, resumed_steps = [], []
    expected = tr.factorize(table, **SOLVER_OPTIONS[solver], progress=all_steps.append)
    stop = all_steps[round(fraction * (len(all_steps) - 1))].step
    with pytest.raises(KeyboardInterrupt):
        tr.factorize(
            table, **SOLVER_OPTIONS[solver], checkpoint="state", progress=interrupt_at(stop)
        )
    assert_same_model(
        tr.factorize(
            table, **SOLVER_OPTIONS[solver], checkpoint="state", progress=resumed_steps.append
        ),
        expected,
    )
    assert resumed_steps == all_steps[len(all_steps) - len(resumed_steps) :]
    if solver != "sequential":  # That solver saves once for each factor.
        assert all(state.step > stop for state in resumed_steps)
    elif fraction == 1:
        assert len(resumed_steps) < len(all_steps)


def test_fit_with_dominant_rating_resumes_to_same_model(table):
    table["rating"] = np.where(table["rating"] > 1.6, 5, 1)
    with pytest.raises(KeyboardInterrupt):
        tr.factorize(table, effort=0.1, checkpoint="state", progress=interrupt_at(9))
    resumed = tr.factorize(table, effort=0.1, checkpoint="state")
    assert_same_model(resumed, tr.factorize(table, effort=0.1))


@pytest.mark.parametrize(
    ("change", "name"),
    [({"seed": 1}, "seed"), ({"rank": 5}, "rank"), ({"effort": 0.2}, "effort"), ({}, "ratings")],
)
def test_checkpoint_of_different_fit_is_rejected_and_preserved(table, tmp_path, change, name):
    tr.factorize(table, effort=0.1, checkpoint="state")
    before = (tmp_path / "state").read_bytes()
    table.loc[7, "rating"] += 0.01 * (name == "ratings")
    with pytest.raises(tr.InputError, match=f"differs in its {name}; delete it"):
        tr.factorize(table, **{"effort": 0.1, **change}, checkpoint="state")
    assert (tmp_path / "state").read_bytes() == before


def test_other_files_are_rejected_as_checkpoints(table, tmp_path):
    tr.factorize(table, "sane", checkpoint="state").save("model")
    (tmp_path / "notes").write_text("mine")
    for name, message in ("model", "is a model"), ("notes", "not a thinrank"):
        with pytest.raises(tr.InputError, match=message):
            tr.factorize(table, "sane", checkpoint=name)
    assert (tmp_path / "notes").read_text() == "mine"
    with pytest.raises(tr.ModelFileError, match="checkpoint of a fit"):
        tr.load("state")


def test_checkpoint_with_wrong_array_shapes_is_rejected(table, tmp_path):
    tr.factorize(table, effort=0.1, checkpoint="state")
    arrays, metadata = read_model_file(tmp_path / "state")
    write_model_file(tmp_path / "state", {k: v[:3] for k, v in arrays.items()}, metadata)
    with pytest.raises(tr.InputError, match="is corrupt"):
        tr.factorize(table, effort=0.1, checkpoint="state")


def test_command_resumes_and_deletes_checkpoint(table, tmp_path, monkeypatch):
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", "0")
    table.to_parquet("ratings.parquet")
    with pytest.raises(KeyboardInterrupt):
        tr.factorize("ratings.parquet", effort=0.1, checkpoint="state", progress=interrupt_at(12))
    command = "factorize ratings.parquet --effort 0.1 -o model --checkpoint"
    assert "pass 13 of" in run_command(f"{command} state").stderr
    assert_same_model(tr.load("model"), tr.factorize(table, effort=0.1))
    assert not (tmp_path / "state").exists()
    assert "cannot both" in run_command(f"{command} model", 2).stderr


def test_checksum_distinguishes_ratings_with_equal_marginals(tmp_path):
    blocks = np.where(np.equal.outer(*[np.arange(40) < 20] * 2), 5.0, 1.0)
    tr.factorize(blocks, "sane", checkpoint=tmp_path / "state")
    with pytest.raises(tr.InputError, match="differs in its ratings"):
        tr.factorize(6 - blocks, "sane", checkpoint=tmp_path / "state")
