"""The small tables of `locate` and `tomography`, as people lay them out."""

import json
from pathlib import Path

import pytest

from tests.helpers.command import run_command

PAIRS = "from,to,distance\n1,2,3\n1,3,4\n2,3,5\n1,4,5\n2,4,4\n3,4,3\n"
LETTER_PAIRS = "A,B,3\nA,C,4\nB,C,5\n"
MATRIX = ",p,q,r\np,0,3,4\nq,3,0,5\nr,4,5,0\n"
SQUARE = "0,3,4,5\n3,0,5,4\n4,5,0,3\n5,4,3,0\n"
NUMBERED = "point,5,3,9,4\n5,0,3,4,5\n3,3,0,5,4\n9,4,5,0,3\n4,5,4,3,0\n"
LOCATE, ANCHOR = "locate {} --dim 2 -o out.json", "locate pairs.csv --anchors {} -o out.json"
ANCHORS = "name,x,y\n1,0,0\n2,3,0\n3,0,4\n"
COUNTS = "basis,outcome,count\nX,0,80\nX,1,20\nZ,0,90\nZ,1,10\n"
STATE = "tomography {} -o out.json"


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pairs.csv").write_text(PAIRS)


def save_text(text):
    Path(name := "in.json" if text.startswith("[") else "in.csv").write_text(text)
    return name


def reverse_columns(text):
    return "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.split())


def convert_to_json(text):
    names, *rows = (line.split(",") for line in text.split())
    return json.dumps(
        [dict(zip(names, map(int, row), strict=True)) for row in rows], sort_keys=True
    )


@pytest.mark.parametrize(
    ("line", "clean", "other"),
    [
        (LOCATE, PAIRS, reverse_columns(PAIRS)),
        (LOCATE, "from,to,distance\n" + LETTER_PAIRS, LETTER_PAIRS),
        (LOCATE, MATRIX, "p,q,r\n0,3,4\n3,0,5\n4,5,0\n"),
        (LOCATE, MATRIX, "p,q,r,name\n0,3,4,p\n3,0,5,q\n4,5,0,r\n"),
        (LOCATE, LETTER_PAIRS, '[["A", "B", 3], [" A ", "C", 4], ["B", "C", 5]]'),
        (ANCHOR, ANCHORS, "name,y_m,x_m,accuracy\n1,0,0,9\n2,0,3,9\n3,4,0,9\n"),
        (ANCHOR, ANCHORS, "name,x,y,sigma_z\n1,0,0,9\n2,3,0,9\n3,0,4,9\n"),
        (ANCHOR, ANCHORS, ",kind,x,y\n1,gps,0,0\n2,rtk,3,0\n3,map,0,4\n"),
        (LOCATE, "0,3,4\n3,0,5\n4,5,0\n", "0,1,2\n0,3,4\n3,-0.0,5\n4,5,0\n"),
        (LOCATE, SQUARE, SQUARE.replace("0", "NA")),
        (LOCATE, NUMBERED, NUMBERED.removeprefix("point")),
        (LOCATE, NUMBERED, "5,3,9,4,point\n0,3,4,5,5\n3,0,5,4,3\n4,5,0,3,9\n5,4,3,0,4\n"),
        (STATE, COUNTS, COUNTS.replace("X,0", "x,0")),
        (LOCATE, PAIRS, PAIRS + "Total,,24\n"),
        (LOCATE, PAIRS, PAIRS.replace("\n1,", "\n1.0,")),
        (LOCATE, PAIRS, "# Survey\n" * 600 + PAIRS.replace("distance", "Distance (m)")),
        (
            LOCATE,
            PAIRS.replace("\n1,", "\nhub,"),
            PAIRS.replace("\n1,", "\nhub,").split("\n", 1)[1],
        ),
        (
            LOCATE,
            MATRIX.replace("p", "1").replace("q", "2").replace("r", "3"),
            "point,1,2,3\n1,0,3,4\n2,3,0,5\n3,4,5,0\n",
        ),
        (STATE, COUNTS, COUNTS.replace(",0,", ",0x0,").replace(",1,", ",0x1,")),
        (LOCATE, PAIRS, convert_to_json(PAIRS)),
        (LOCATE, MATRIX, ",R,P,Q,note\np,4,0,3,ok\nq,5,3,0,\nr,0,4,5,\n"),
        (ANCHOR, ANCHORS, reverse_columns(ANCHORS)),
        (STATE, COUNTS, COUNTS.replace(",0,", ",0.0,").replace(",1,", ",1.0,")),
        (STATE, "label,value\nX,0.6\nZ,0.8\n", "value,label\n0.6,X\n0.8,Z\n"),
    ],
)
def test_result_is_independent_of_layout(line, clean, other):
    run_command(line.format(save_text(clean)))
    expected = Path("out.json").read_text()
    run_command(line.format(save_text(other)))
    assert Path("out.json").read_text() == expected


@pytest.mark.parametrize(
    ("line", "text", "message"),
    [
        (LOCATE, "from,to,distance\n", "has no rows"),
        (LOCATE, PAIRS + "4,,24\n", "line 8, column 'to': the cell has no value"),
        (LOCATE, "A,B,3.O\nA,C,4\nB,C,5\n", "from A to B is not a number: '3.O'"),
        (LOCATE, MATRIX + "s,1,2,3\n", "line 5, column '1': this point has no column"),
        (LOCATE, ",p,q,r,s\np,0,3,4,1\nq,3,0,5,2\nr,4,5,0,3\n", "column for 's', but no row"),
        (ANCHOR, ANCHORS + "1,5,5\n", "line 5, column 'name': this point has other coordinates"),
        (ANCHOR, "x,y\n0,0\n3,0\n", "needs a name"),
        (STATE, COUNTS.replace("X,1,", "X,,"), "line 3, column 'outcome': the cell has no value"),
    ],
)
def test_error_names_cause(line, text, message):
    assert message in run_command(line.format(save_text(text)), 2).stderr


def test_dotted_point_names_keep_their_spelling_and_match_their_anchors():
    names = {"1": "1.0", "2": "1.1", "3": "1.10", "4": "Zu\u0308rich"}
    rows = [line.split(",") for line in PAIRS.split()[1:]]
    Path("pairs.csv").write_text("".join(f"{names[a]},{names[b]},{d}\n" for a, b, d in rows))
    run_command(ANCHOR.format(save_text("name,x,y\n1,0,0\n1.1,3,0\nZ\u00fcrich,3,4\n")))
    points = json.loads(Path("out.json").read_text())
    assert points.keys() == {*names.values()}
    assert points["1.10"] == pytest.approx([0, 4], abs=1e-6)


def test_two_outputs_cannot_share_path():
    result = run_command("locate pairs.csv --dim 2 -o out.npy --distances ./out.npy", 2)
    assert "--output and --distances cannot both be" in result.stderr
    assert not Path("out.npy").exists()


@pytest.mark.parametrize(
    ("content", "has_note"),
    [
        ("id,1,2,3\n1,0,3,4\n2,3,0,5\n3,4,5,0\n", False),
        (NUMBERED, False),
        ("0,1,2,3\n" + SQUARE, True),
    ],
)
def test_numeric_header_has_note_unless_row_labels_match(content, has_note):
    output = run_command(LOCATE.format(save_text(content)))
    assert ("were read as the header" in output.stderr) == has_note
