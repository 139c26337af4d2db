"""The commands for ratings."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.ratings import generate_ratings

TABLE = generate_ratings(np.random.default_rng(7), (60, 40), 1500)[0]


@pytest.fixture(autouse=True)
def _fit_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE[:1300].to_csv("train.csv", index=False)
    TABLE[1300:].to_csv("test.tsv", index=False, header=False, sep="\t")
    run_command("factorize train.csv --method sane -o m")


def run_and_read_csv(line):
    return pd.read_csv(io.StringIO(run_command(line).stdout), keep_default_na=False)


def test_factorize_evaluate_and_info_match_library(monkeypatch):
    monkeypatch.setenv("THINRANK_PROGRESS_DELAY", "0")
    result = run_command("factorize train.csv --effort 0.2 --seed 3 -o m --json")
    assert "pass 1 of 40" in result.stderr
    assert json.loads(result.stdout) == json.loads(run_command("info m --json").stdout)
    expected = tr.factorize("train.csv", seed=3, effort=0.2).evaluate("test.tsv")
    assert json.loads(run_command("evaluate m test.tsv --json").stdout) == vars(expected)
    assert "baseline rmse" in run_command("evaluate m test.tsv").stdout


@pytest.mark.parametrize(
    ("suffix", "reader"),
    [("csv", pd.read_csv), ("TSV", pd.read_table), ("parquet", pd.read_parquet)],
)
def test_predict_preserves_order_and_marks_unseen_ids(suffix, reader):
    Path("pairs.csv").write_text("item,user\n2,5\n999,5\n2,999\n999,999\n2,5\n")
    result = run_command(f"predict m pairs.csv -o out.{suffix} --json")
    assert json.loads(result.stdout) == {"count": 5, "cold": 3}
    table = reader(f"out.{suffix}").fillna("")
    assert table["unseen"].tolist() == ["", "item", "user", "both", ""]
    expected = tr.load("m").predict([5, 5, 999, 999, 5], [2, 999, 2, 999, 2], return_std=True)
    np.testing.assert_allclose(table[["prediction", "std"]].T, expected, 1e-6)


def test_recommend_matches_library_in_each_mode():
    model = tr.load("m")
    for options, expected in {
        "-n 3": model.recommend(n=3),
        "--user 5 --user 2": model.recommend([5, 2]),
        "--rated 3=5 --rated 4=1": model.recommend_for({3: 5, 4: 1}),
        "--similar-to 3": model.similar_items(3),
    }.items():
        pd.testing.assert_frame_equal(
            run_and_read_csv(f"recommend m {options}"), expected, rtol=1e-6
        )
    assert run_and_read_csv("recommend m --user 5 --user new -n 1")["unseen"].tolist() == [
        "",
        "user",
    ]


def test_formula_like_ids_are_escaped_and_round_trip():
    users = ["=1+1", "@SUM(A1)", "-2+3", "-5", "a,b"]
    pd.DataFrame({"user": users, "item": 1, "rating": range(5)}).to_csv("formulas.csv", index=False)
    run_command("factorize formulas.csv --method sane -o m")
    run_command("predict m formulas.csv -o out.csv")
    assert pd.read_csv("out.csv")["user"].tolist() == ["'=1+1", "'@SUM(A1)", "'-2+3", "-5", "a,b"]
    assert not run_and_read_csv("predict m out.csv")["unseen"].any()


def test_column_positions_are_one_based():
    TABLE[:1300][["rating", "item", "user"]].to_csv("reordered.csv", index=False, header=False)
    run_command("factorize reordered.csv --method sane -o n --user-column 3 --item-column 2")
    assert run_and_read_csv("recommend n").equals(run_and_read_csv("recommend m"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("factorize train.csv -o train.csv", "also an input"),
        ("factorize train.csv -o absent/m", "does not exist"),
        ("factorize train.csv -o n --user-column 0", "--user-column 0 is not among"),
        ("predict m test.tsv -o out.doc", "must end in .csv"),
        ("predict m test.tsv -o test.tsv", "also an input"),
        ("predict m test.tsv --json", "needs -o"),
        ("predict network test.tsv", "needs a model of ratings"),
        ("recover test.tsv --model m -o x.npy", "needs a trained network"),
        ("evaluate m test.tsv --noise 1", "--noise is not an option"),
        ("recommend m --rated 5", "ITEM=RATING"),
        ("recommend m --user 1 --similar-to 2", "only one of"),
        ("recommend m -n 0", "n must be at least 1"),
    ],
)
def test_user_error_exits_2_with_message(line, message):
    network = next((Path(__file__).parents[1] / "models").glob("lsvt*.safetensors"))
    assert message in run_command(line.replace("network", str(network)), 2).stderr
