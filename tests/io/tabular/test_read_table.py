"""`read_table`, and the rules of parsing that every command shares with it."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinrank as tr
from tests.helpers.command import run_command
from tests.helpers.sensors import generate_sensor_series, mask_random_runs, to_hourly_frame
from thinrank.io import text
from thinrank.io.tabular.table_source import MAX_COLUMNS


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_text(content, **options):
    Path("in.csv").write_text(content, "utf-8")
    return tr.read_table("in.csv", **options)


def read_column(cells, name="x", **options):
    rows = (f'"{cell}",{index}.5\n' for index, cell in enumerate(cells))
    return read_text(f"{name},value\n{''.join(rows)}", **options)[name]


def test_columns_get_their_types():
    frame = read_text(
        "Site report\n\nday;sensor_id;zip;note;level\n;;;;(m)\n13.01.2024;7;01234;NA;1.234,5\n"
        "14.01.2024;;98765;;#WERT!\n15.01.2024;9;55555;ok;-2,5\nTotal;;;;1.232\n"
    )
    expected = pd.DataFrame(
        {
            "day": pd.date_range("2024-01-13", periods=3, unit="us"),
            "sensor_id": pd.array([7, None, 9], "Int64"),
            "zip": ["01234", "98765", "55555"],
            "note": ["NA", None, "ok"],
            "level": [1234.5, np.nan, -2.5],
        }
    )
    pd.testing.assert_frame_equal(frame, expected)
    assert "'Site report'" in frame.attrs["parse_notes"][0]


@given(
    st.lists(st.floats(-1e9, 1e9) | st.just(np.nan), min_size=3, max_size=12),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Title\n\n", "# note, with; marks\n" * 600]),
)
def test_pandas_csv_round_trip(values, dialect, encoding, preamble):
    expected = pd.DataFrame({"café": [0.5, *values], "name": "x y", "other": 1.25})
    content = preamble + expected.to_csv(sep=dialect[0], decimal=dialect[1], index=False)
    Path("in.csv").write_text(content, encoding)
    pd.testing.assert_frame_equal(tr.read_table("in.csv"), expected, check_exact=True)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_cli_output_equals_library_output(rng, suffix):
    frame = to_hourly_frame(
        mask_random_runs(rng, generate_sensor_series(rng, 120, 3)).round(2)
    ).sample(frac=1, random_state=0)
    getattr(frame, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(path := f"in.{suffix}")
    run_command(f"complete {path} -o out.npy")
    actual = tr.complete(tr.read_table(path)).matrix[frame.columns]
    np.testing.assert_array_equal(actual, np.load("out.npy"))


def test_commented_header_names_columns():
    np.savetxt("in.txt", [[1, 2.5], [2, 3.5], [3, 5.5]], header="A title\nx y")
    assert tr.read_table("in.txt").to_dict("list") == {"x": [1, 2, 3], "y": [2.5, 3.5, 5.5]}


def test_value_may_start_with_comment_marker():
    frame = read_text("#,x\n#1,1.5\n# 2,2.5\n# checked,twice\n#3,3.5\n")
    assert frame.to_dict("list") == {"#": ["#1", "# 2", "#3"], "x": [1.5, 2.5, 3.5]}


MONTHS = pd.date_range("1998", periods=60, freq="MS", unit="us")
DAYS = pd.date_range("2024-01-01", periods=70, unit="us")
HOURS = pd.date_range("2024-01-01", periods=70, freq="h", unit="us")


@pytest.mark.parametrize(
    ("dates", "pattern"),
    [
        *[(MONTHS, each) for each in ("%b-%y", "%B %y", "%y-%b", "%b %Y", "%m/%Y", "%YM%m")],
        (MONTHS[:12], "%b-%y"),
        *[(DAYS, each) for each in ("%d/%m/%Y", "%m/%d/%y", "%y-%m-%d", "%d %b %Y", "%d.%m.%y")],
        *[(HOURS, each) for each in ("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p")],
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_dates_are_read_in_any_spelling(dates, pattern):
    assert read_column(dates.strftime(pattern)).tolist() == dates.tolist()


def test_quarters_and_utc_offsets_are_read():
    assert read_column(["Q4 2023", "Q1 2024"]).tolist() == [*pd.to_datetime(["2023-10", "2024-01"])]
    assert read_column(["2024-01-01T02:00+02:00"] * 2)[0] == pd.Timestamp("2024-01-01", tz="UTC")


def test_days_without_year_stay_text():
    labels = pd.date_range("2023-12-01", periods=60).strftime("%b-%d").tolist()
    assert read_column(labels).tolist() == labels


def test_ambiguous_order_of_day_and_month_needs_option():
    cells = MONTHS[:12].strftime("%d/%m/%Y")
    with pytest.raises(tr.InputError, match=r"line 3, .*'01/02/1998'; pass dayfirst=True or"):
        read_column(cells)
    assert read_column(cells, dayfirst=True).tolist() == MONTHS[:12].tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["850 W", "1.2 kW", "900 W"], "line 3.* unit 'kW', but other cells have 'W'"),
        (["1 g", "2 kg", "3 mg", "4 g", "5 kg", "6 mg"], "unit 'kg', but other cells have 'g'"),
        (["$5", "$6", "€7"], "unit '€', but other cells have '\\$'"),
        (["20", "21", "70 °F"], "unit '°F', but other cells have none"),
    ],
)
def test_mixed_units_are_both_named(cells, message):
    with pytest.raises(tr.InputError, match=message):
        read_column(cells)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("id", ["1.1", "1.2", "", "2.10"]),
        ("Part ID", ["1.1", "1.1.2", "", "2.1"]),
        ("section", ["1.8", "1.9", "1.10", "", "2.1"]),
        ("address", ["12 Main", "5 Oak", "", "7 Elm", "9 High", "1 Mill"]),
    ],
)
def test_identifiers_are_not_numbers(name, cells):
    assert read_column(cells, name).fillna("").tolist() == cells


def test_total_without_label_or_under_numbers_is_skipped():
    rows = "".join(f"{2000 + i},{i},{i * i}\n" for i in range(1, 7))
    assert len(read_text(f"year,a,b\n{rows},21,91\n")) == 6
    assert len(read_text(f"year,a,b\n{rows}Total,21,91\n")) == 6
    assert len(read_text(f"year,a,b\n{rows},21,90\n")) == 7


def test_options_take_one_value_or_several():
    frame = read_text("a,b\n-99.9,1\nERR,2\n3,-1\n", missing=[-99.9, "err"], text="B")
    np.testing.assert_array_equal(frame["a"], [np.nan, np.nan, 3])
    assert frame["b"].tolist() == ["1", "2", "-1"]
    assert tr.read_table("in.csv", header=0, text=[0, 1]).columns.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "flags"),
    [({"decimal": "x"}, "--decimal x"), ({"sheet": "a"}, "--sheet a"), ({"text": "z"}, "--text z")],
)
def test_messages_name_parameters_in_library_and_flags_in_cli(options, flags):
    (name,) = options
    with pytest.raises(tr.InputError, match=f"^{name}") as caught:
        read_text("a,b\n1,2\n", **options)
    assert "--" not in str(caught.value)
    assert run_command(f"complete in.csv -o out.csv {flags}", 2).stderr.startswith(
        f"Error: --{name} "
    )


def test_user_text_and_paths_are_not_rewritten_as_flags():
    Path("rank=3").mkdir()
    Path("rank=3/in.csv").write_text("a,b\n1,2\n3,seed=1\n5,6\n7,8\n")
    message = run_command("complete rank=3/in.csv -o out.csv", 2).stderr
    assert "rank=3/in.csv" in message
    assert "'seed=1'; pass --missing seed=1 if" in message


def test_implausible_compression_ratio_is_refused(monkeypatch):
    monkeypatch.setattr(text, "_MIN_CHECKED_BYTES", 10_000)
    Path("in.csv.gz").write_bytes(gzip.compress(b"user,item,rating\n" + b"1,2,3\n" * 4 * 10**6))
    for read in tr.read_table, tr.factorize:
        with pytest.raises(tr.InputError, match="limit of 100 times its size"):
            read("in.csv.gz")


def test_too_many_columns_are_refused():
    with pytest.raises(tr.InputError, match=f"100,000 columns, past the limit of {MAX_COLUMNS:,}"):
        read_text(("1," * 99_999 + "1\n") * 3)


@pytest.mark.parametrize("cells", ["1012,,", "1012,1013,1009", "5063,,"])
def test_interior_row_that_mentions_total_needs_strict_evidence(cells):
    content = (
        f"station,p,q,r|Oslo,1010,1011,1004|Mean Creek,{cells}|Bern,1015,1001,1012|"
        "Rome,1011,1009,1018|Lyon,1013,1020,1015|Nice,1014,1003,1016"
    )
    assert len(read_text(content.replace("|", "\n"))) == 6


def test_total_label_requires_aggregate_values():
    rows = "".join(f"food {i},{i},{i * i}\n" for i in range(1, 13))
    assert len(read_text(f"name,a,b\n{rows}Total fat,9,\nsalt,1,2\n")) == 14
    assert len(read_text(f"name,a,b\n{rows}Total foods,78,650\nsalt,1,2\n")) == 13
    assert len(read_text(f"name,a,b\n{rows}Summe,78,650\n")) == 12
    assert len(read_text(f"name,a,b\n{rows}Min,1,1\nStd. dev.,3.6,48\n")) == 12


def test_words_at_ends_of_column_of_dates_label_no_data():
    rows = "".join(f"2024-01-{day},{day % 3},{day % 4}\n" for day in range(10, 31))
    assert len(read_text(f",a,b\ndate,,\n{rows}Höchstwert,2,3\n")) == 21


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("% fat,b,c\n(g),(kg),(m)\n", ["% fat", "b", "c"]),
        ("# of rooms,b,c\n", ["# of rooms", "b", "c"]),
        ("#YY WSPD ATMP\n#yr m/s degC\n", ["YY", "WSPD", "ATMP"]),
        ("id,2020,2021\n", ["id", "2020", "2021"]),
        (",5012,1003,7044\n", ["", "5012", "1003", "7044"]),
    ],
)
def test_headers_that_resemble_comments_or_data_are_found(header, names):
    separator = "," if "," in header else " "
    rows = [[str(i), *[f"{i % 4}.5"] * (len(names) - 1)] for i in range(8)]
    frame = read_text(header + "".join(separator.join(row) + "\n" for row in rows))
    assert ([*frame.columns], len(frame)) == (names, 8)


@pytest.mark.parametrize(
    "cells",
    [
        ["1980-81", "1981-82", "1982-83"],
        ["2009/10", "2010/11", "2011/12"],
        ["1 year", "2 years", "6 months"] * 4,
        ["MARCH1", "SEPT2", "DEC1"],
        ["12345678901234567", "12345678901234568"],
    ],
)
def test_labels_that_resemble_dates_or_quantities_stay_text(cells):
    assert read_column(cells).tolist() == cells


def test_measurement_may_have_name_of_id(rng):
    values = rng.normal(50, 5, 20).round(2)
    assert read_column(values, "ID").tolist() == values.tolist()
    assert read_column([31, 7, 12], "NO").dtype == float
    assert read_column(["20.10", "3.5", "20.1"], "item").tolist() == ["20.10", "3.5", "20.1"]


def test_zero_padded_calendar_fields_are_times():
    frame = read_text("year,month,day,x\n" + "".join(f"2024,01,0{d},{d}\n" for d in range(1, 9)))
    assert tr.complete(frame).notes == ["The times come from 'year', 'month', 'day'."]


@pytest.mark.parametrize("first_row", ["China,1400,1412,1409", "2024-01-01,900,950,870"])
def test_large_values_in_first_row_are_not_header(first_row):
    labels = [f"2024-01-1{i}" if first_row[0] == "2" else f"Land {'abcdefg'[i]}" for i in range(7)]
    rows = "".join(f"{label},1{i},,1{i % 3}\n" for i, label in enumerate(labels))
    assert len(read_text(f"{first_row}\n{rows}")) == 8


@pytest.mark.parametrize(
    ("rows", "is_kept"),
    [
        ("{}Class average,2.2,2.8\n", False),
        ("US total,13,14\n{}", False),
        ("{}Total sales,13,18\n", False),
        ("{}Max,3,3\n", True),
    ],
)
def test_summary_rows_are_told_from_data(rows, is_kept):
    body = "a,1,2\nb,2,\nc,2,3\nd,4,5\ne,1,2\nf,3,2\n"
    assert len(read_text("name,x,y\n" + rows.format(body))) == 6 + is_kept
