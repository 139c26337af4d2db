"""Ratings as a list or as a matrix, and columns that cannot be what their position suggests."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import thinrank as tr
from tests.helpers.ratings import generate_ratings, read_ratings

LONG = generate_ratings(np.random.default_rng(4), (30, 12), 220)[0].round()
NAMED = LONG.assign(user=LONG["user"].map("u{}".format), item=LONG["item"].map("Film {}".format))


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_same_model(source, table, **options):
    actual, expected = tr.factorize(source, "sane", **options), tr.factorize(table, "sane")
    assert (actual.users.tolist(), actual.items.tolist()) == (
        expected.users.tolist(),
        expected.items.tolist(),
    )
    np.testing.assert_array_equal(actual.factors[1], expected.factors[1])


@pytest.mark.parametrize("table", [LONG, NAMED], ids=["integer ids", "text ids"])
def test_matrix_is_read_by_its_labels(table):
    wide = table.pivot(index="user", columns="item", values="rating")
    wide.to_csv("wide.csv")
    wide.rename_axis(index=None).to_csv("unnamed.csv")
    wide.to_excel("wide.xlsx")
    frames = wide, wide.T, wide.reset_index(), wide.rename_axis(index=None, columns=None)
    for source in *frames, table.set_index(["user", "item"]).unstack(), "wide.csv", "unnamed.csv":
        assert_same_model(source, table)
    if table is NAMED:
        assert_same_model("wide.xlsx", table)


@pytest.mark.parametrize("names", [["Alien", "Brazil", "Casablanca"], ["user", "Alien", "Brazil"]])
def test_full_matrix_of_three_columns_needs_layout(rng, names):
    frame = pd.DataFrame(rng.integers(1, 6, (30, 3)), columns=names)
    frame = frame.assign(user=range(30)) if "user" in names else frame
    frame.to_csv("in.csv", index=False)
    for source in frame, "in.csv":
        with pytest.raises(tr.InputError, match="layout='wide'"):
            read_ratings(source)
        assert read_ratings(source, layout="wide").items.values.tolist() == names["user" in names :]
        assert len(read_ratings(source, layout="long").items) == 5


def test_list_with_few_items_is_not_detected_as_matrix():
    table = LONG[LONG["item"].between(1, 5)].set_axis([*"xyz"], axis=1)
    assert len(read_ratings(table)) == len(table)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("session_id", np.arange(220) % 3),
        ("visit", LONG["user"] * 10 + LONG["item"] % 3),
        ("when", 1_700_000_000 + np.arange(220) % 7),
        ("when", 1_700_000_000.25 + np.arange(220)),
        ("time_ms", 1_700_000_000_000 + np.arange(220)),
        ("day", 20240101 + np.arange(220) % 7),
    ],
)
def test_ids_and_times_are_not_detected_as_ratings(name, values):
    clicks = LONG[["user", "item"]].assign(**{name: values})
    with pytest.raises(tr.InputError, match=f"no rating column: '{name}'.*rating=COLUMN"):
        read_ratings(clicks)
    assert len(read_ratings(clicks, rating=name)) == len(clicks)


def test_counts_are_detected_as_ratings(rng):
    plays = LONG[["user", "item"]].assign(plays=rng.zipf(1.5, len(LONG)))
    assert len(read_ratings(plays)) == len(plays)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["318.0", "318", "3.18e+02", "5"], [5, 318]),
        (["Jose\u0301", "Jos\u00e9", "x"], ["Jos\u00e9", "x"]),
        (["1.0", "1.1", "1.10", "1.00"], ["1.0", "1.1", "1.10"]),
        (["007", "7", "7.0"], ["007", "7"]),
    ],
)
def test_spellings_of_one_id_are_one_user(spellings, expected):
    table = pd.DataFrame({"user": spellings, "item": range(len(spellings)), "rating": 3})
    table.to_csv("in.csv", index=False)
    model = tr.factorize("in.csv", "sane")
    assert model.users.tolist() == expected
    assert model.knows_users(spellings).all()


def test_block_padding_is_not_rated():
    matrix = scipy.sparse.csr_array((LONG["rating"], (LONG["user"], LONG["item"])))
    with pytest.raises(tr.InputError, match="BSR"):
        read_ratings(matrix.tobsr((2, 2)))


@pytest.mark.parametrize("index_name", ["respondent", "user_id", ""])
def test_numeric_labels_of_matrix_are_not_ratings(rng, index_name):
    table = LONG.assign(user=LONG["user"] + 500, item=rng.permutation(900)[LONG["item"]])
    wide = table.pivot(index="user", columns="item", values="rating").sample(frac=1, random_state=0)
    wide = wide.sample(frac=1, axis=1, random_state=0).rename_axis(index_name)
    wide.to_csv("wide.csv")
    for source in "wide.csv", tr.read_table("wide.csv"):
        assert len(read_ratings(source)) == len(table)
    assert_same_model("wide.csv", table)


def test_margins_of_pivot_table_are_skipped_but_title_is_not():
    table = NAMED.replace("Film 3", "Total Recall")
    wide = table.pivot_table("rating", "user", "item", margins=True)
    wide.to_csv("wide.csv")
    for source in wide, "wide.csv":
        assert_same_model(source, table)


def test_name_of_third_column_overrides_its_values():
    pairs = LONG[["user", "item"]]
    assert len(read_ratings(pairs.assign(amount=15_000 + 7 * np.arange(220)))) == 220
    with pytest.raises(tr.InputError, match="no rating column: 'session'"):
        read_ratings(pairs.assign(session=np.arange(220) % 9))


@pytest.mark.parametrize(
    ("content", "rating_count"),
    [
        ("id,a,b,c|101,1,3,|102,,2,4|103,5,,1|103,2,2,|,,,", 7),
        ("user,a,b,Key|u1,120,3,1|u2,45,,2|u3,300,1,3|u4,7,,4", 10),
        ("user,a,b,c|1,1,3,|2,,2,4|3,5,,1|4,2,2,|Total,8,7,5", 8),
        ("user,a,Total Recall,Row Total,b|u1,1,3,6,2|u2,2,1,4,1|u3,5,,5,|u4,1,5,6,", 9),
        ("user,a,b,Row Total|u1,1,3,4|u2,2,2,4|u3,5,,5|Column Total,8,5,13", 5),
        ("user,a,b,Row Total|u1,1,3,4|u2,2,2,4|u3,5,,5|Column Total,8,5,", 5),
        ("user,Alien,Heat,Mean Girls,Up,Jaws|u1,4,4,4,1,2|u2,,,1,5,5|u3,,,5,2,1", 11),
        ("user,Alien,Heat,Total Recall,Up,Jaws|u1,1,3,4,1,2|u2,2,,,5,5|u3,,3,,2,1", 11),
        ("user,a,b,Mean Girls,c|u1,1,1,1,1|u2,1,,1,1|u3,,1,1,1", 10),
        (
            "user,Mean Girls,Total Recall,a,b,Row Total|u1,1,3,2,1,7|u2,2,1,1,4,8|u3,5,,1,,6|"
            "u4,1,5,,2,8",
            13,
        ),
        ("user,a,Mean rating,b|u1,1,2,3|u2,2,3.5,5|u3,5,4.5,4|u4,1,1,", 7),
    ],
)
def test_only_ids_and_totals_are_excluded_from_matrix(content, rating_count):
    Path("in.csv").write_text(content.replace("|", "\n"))
    assert len(read_ratings("in.csv", layout="wide")) == rating_count
