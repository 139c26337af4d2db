"""Progress on standard error, in a log and on a terminal."""

import logging
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.planted import sample_low_rank
from tests.helpers.ratings import generate_ratings
from thinrank.api import completion
from thinrank.cli import progress

PROGRESS_LINE = re.compile(r"^\[\d+ s\] .*\n", re.M)
COMPLETE = "complete table.csv -o out.csv --rank 1"


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", "0")
    Path("table.csv").write_text("a,b,c\n1,2,3\n2,,6\n3,6,9\n4,8,12\n")
    Path("pairs.csv").write_text("A,B,3\nA,C,4\nB,C,5\n")
    Path("state.csv").write_text("X,0.6\nY,0\nZ,0.8\n")
    np.save("mask.npy", mask := rng.random((6, 8)) < 0.8)
    np.save("b.npy", sample_low_rank(rng, 3, (6, 8), 1)[:, mask])
    generate_ratings(rng, (30, 20), 400)[0].to_csv("ratings.csv", index=False)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (COMPLETE, "Reading table.csv|Completing|diagnostics|Writing out.csv. Rows: step 0 of 4"),
        ("recover b.npy --operator mask.npy -o x.npy", "Reading b.npy|step 3 of 3|Writing x.npy"),
        ("locate pairs.csv --dim 2 -o x.json", "Reading pairs.csv|Locating|Writing x.json"),
        ("tomography state.csv", "Reading state.csv|Reconstructing|diagnostics"),
        ("factorize ratings.csv --method sane -o other", "ratings.csv. pass 1|Writing other"),
        ("evaluate model ratings.csv", "Reading model|Evaluating on ratings.csv. Millions"),
        ("predict model ratings.csv", "Reading model|Predicting for ratings.csv|Writing"),
        ("recommend model -n 2", "Recommending. Users: step 30 of 30|Writing"),
    ],
)
def test_log_has_each_phase_and_results_are_unchanged(line, expected, monkeypatch):
    tr.factorize("ratings.csv", "sane").save("model")
    shown = run_command(line)
    assert re.search(
        expected.replace("|", ".*"), "".join(PROGRESS_LINE.findall(shown.stderr)), re.S
    )
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", "1000")
    quiet = run_command(line)
    assert not PROGRESS_LINE.search(quiet.stderr)
    assert quiet.stdout == shown.stdout


def test_timer_shows_phase_that_reports_nothing(monkeypatch):
    complete, draw_if_due, is_drawn = (
        completion.complete,
        progress._Display.draw_if_due,
        threading.Event(),
    )

    def draw_and_signal(display):
        draw_if_due(display)
        is_drawn.set()

    def wait_and_complete(*arguments, **options):
        monkeypatch.setattr(progress._Display, "draw_if_due", draw_and_signal)
        assert is_drawn.wait(60)
        return complete(*arguments, **options)

    monkeypatch.setattr(completion, "complete", wait_and_complete)
    assert run_command(COMPLETE).stderr.count("Completing.\n") >= 2


def render_terminal(text):
    """Return the lines that a terminal shows after `text`."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return lines


@pytest.mark.parametrize(("options", "code"), [("--json", 0), ("--method unknown", 2)])
def test_terminal_line_is_erased_before_messages_and_at_exit(monkeypatch, options, code):
    complete = completion.complete

    def warn_and_complete(*arguments, **options):
        logging.getLogger("thinrank").warning("Warning.")
        return complete(*arguments, **options)

    monkeypatch.setattr(completion, "complete", warn_and_complete)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 1e-4)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "20")
    run_command(f"{COMPLETE} {options}", code)  # Any compilation is reported now.
    output = run_command(f"{COMPLETE} {options}", code).output_bytes.decode()
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", "inf")
    expected = run_command(f"{COMPLETE} {options}", code).output
    assert {*map(len, re.findall(r"(\[\d+ s\].*?)\r", output))} == {19}
    assert "Warning.\n" in expected
    assert render_terminal(output) == expected.split("\n")


@pytest.mark.parametrize("delay", ["soon", "-1", "nan"])
def test_invalid_delay_is_user_error(monkeypatch, delay):
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", delay)
    assert "THINRANK_PROGRESS_DELAY must be" in run_command(COMPLETE, 2).stderr
