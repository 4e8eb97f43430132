"""Table files as people save them: each gives the clean file's rows, or a message."""

import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest
from table_logs import DATA, LOG, flags, logged_actions, read, recording_of, write

from canter import UsageError
from canter.demos.fitting import behaviour_of, rows_for
from canter.demos.tables import csv_files
from canter.envs.settings import EnvSettings

HEADER, *LINES = LOG.splitlines()
GERMAN = LOG.replace(",", ";").replace(".", ",")


def lines(*rows):
    return "\n".join(rows) + "\n"


def assert_is_the_log(path, **changes):
    behaviour, rows = read(path, **DATA | changes)
    seen = [[20.5, 1500], [21.25, 1600], [22, 1700], [22, 1700], [18.5, 1200], [19, 1300]]
    assert rows.policy_input.observation["observation"].tolist() == [*seen, [19.5, 1400]]
    assert logged_actions(behaviour, rows)["action"][:, 0].tolist() == [0.25, -0.5, 1, 0.75, -1]
    assert rows.reward.tolist() == [0, 1.5, 2.5, 4, 0, 8, 16]
    assert np.flatnonzero(rows.first).tolist() == [0, 4]
    assert np.flatnonzero(rows.last).tolist() == [3, 6]
    assert np.flatnonzero(rows.terminal).tolist() == [3]


SAVED = {
    "clean": LOG,
    "semicolons": LOG.replace(",", ";"),
    "decimal commas": GERMAN,
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', LOG),
    "points between thousands": re.sub(r";1(\d00);", r";1.\1,0;", GERMAN),
    "spaces between thousands": re.sub(r";1(\d00);", ";1\u00a0\\1;", GERMAN),
    "commas between thousands": re.sub(r",1(\d00),", r',"1,\1.00",', LOG),
    "tabs": LOG.replace(",", "\t"),
    "bars": LOG.replace(",", "|"),
    "byte-order mark": "\ufeff" + LOG,
    "Windows line ends": LOG.replace("\n", "\r\n"),
    "old Mac line ends": LOG.replace("\n", "\r"),
    "no last line end": LOG.rstrip(),
    "header in other case": lines(" Run, Room Temp ,FLOW,Valve,Reward,Done,Note", *LINES),
    "NumPy's header": "# " + LOG,
    "spaces after separators": LOG.replace(",", ", "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', LOG),
    "empty rows": lines("", HEADER, "", *LINES[:2], "  ", ",,,,,,", ",,", *LINES[2:], "", ",,,,,,"),
    "title": lines("Boiler 3, March; reward", "", HEADER, *LINES),
    "title over semicolons": 'sep=;\n"Boiler\n3";;;;;;\n;;;;;;\n' + GERMAN,
    "separator after rows": lines(HEADER, *(line + "," for line in LINES)),
    "separator after header": lines(HEADER + ",", *LINES),
    "line break in a note": LOG.replace(",b\n", ',"two\nlines, here"\n'),
    "exponents and minus signs": LOG.replace("1500", "1.5E+3").replace("-0.5", "\u22120.5"),
    "flags in words": LOG.replace(",0,", ",No,").replace(",1,c", ", YES ,c"),
    "flags of Python": LOG.replace(",0,", ",False,").replace(",1,c", ",True,c"),
    "ids with a point": LOG.replace("\n2,19,", "\n2.0,19,"),
    "text ids": LOG.replace("\n1,", "\nrun-9,").replace("\n2,", "\nrun-10,"),
    "dates as ids": LOG.replace("\n1,", "\n2024-03-01,").replace("\n2,", "\n2024-03-02,"),
    "fractions as ids": LOG.replace("\n1,", "\n1.1,").replace("\n2,", "\n1.10,"),
    "long ids": re.sub(r"\n(\d),", r"\n900719925474099300\1,", LOG),
    "interleaved": lines(HEADER, *(LINES[n] for n in (3, 0, 1, 4, 5, 2))),
    "unused twins": lines(HEADER + ",note", *(line + ",x" for line in LINES)),
}


@pytest.fixture(params=["whole", "in blocks"])
def blocks(request, monkeypatch):
    """Also read each file a row or two at a time, as a long one is."""
    if request.param == "in blocks":
        monkeypatch.setattr(csv_files, "_BLOCK_BYTES", 0)
        monkeypatch.setattr(csv_files, "_CELL_BYTES", 13)


@pytest.mark.parametrize("way", SAVED)
def test_a_saved_table_reads_as_the_clean_one(way, tmp_path, blocks):
    assert_is_the_log(write(tmp_path, SAVED[way]))


def test_each_format_reads_alike(tmp_path):
    table = pa.csv.read_csv(write(tmp_path, LOG))
    pa.parquet.write_table(table, tmp_path / "log.parquet", row_group_size=2)
    pa.feather.write_feather(table, tmp_path / "log.feather", chunksize=4)
    write(tmp_path, gzip.compress(LOG.encode()), "log.csv.gz")
    write(tmp_path, SAVED["tabs"], "LOG.TSV")
    for name in ("log.parquet", "log.feather", "log.csv.gz", "LOG.TSV"):
        assert_is_the_log(tmp_path / name)


TITLED = lines("Boiler 3", "", HEADER, LINES[0], "", " ", *LINES[1:])
BAD = {
    "row 8, column 'flow': the cell is empty": TITLED.replace("1700", ""),
    "row 9, column 'flow': 'n/a' is not a number": TITLED.replace("1200", "n/a"),
    "row 2, column 'flow': 'off' is not a number": LOG.replace("1500", "off"),
    "row 5, column 'flow': 'true' is not a number": LOG.replace("1200", "true"),
    "row 3, column 'room_temp': 'NaN' is not": LOG.replace("21.25", "NaN"),
    "row 7, column 'reward': 'inf' is not": LOG.replace(",32,", ",inf,"),
    "row 7, column 'reward': '1e20' is too large": LOG.replace(",32,", ",1e20,"),
    "row 6, column 'flow': '3e38' is too large": LOG.replace("1300", "3e38"),
    "row 2, column 'flow': '1500 l/h' is not": re.sub(r"(,1\d00),", r"\1 l/h,", LOG),
    "row 4, column 'done': '2' should be true or false": LOG.replace(",1,c", ",2,c"),
    "row 5, column 'run': the cell is empty": LOG.replace("\n2,18.5", "\n,18.5"),
    "row 3, column 'room_temp': the cell is empty": lines(HEADER, LINES[0], ",,,,,,only a note"),
    "row 2, column 'room_temp': 'degC' is not": lines(HEADER, "1,degC,1,1,1,0,-", *LINES),
    "row 8, column 'room_temp': 'room_temp' is not": LOG + LOG,
    "row 8 begins with 'Total'": LOG + "Total,120.75,8700,1,64,1,\n",
    "row 7 has 2 cell(s), and the header has 7": LOG[:-20],
    "row 4 has 9 cell(s), and the header has 7": "Boiler\n"
    + LOG.replace("21.25,1600,-0.5", "21,25,1600,-0,5"),
    "row 6, column 'note': the cell opens a quote": LOG.replace(",e\n", ',"e\n'),
    "row 5, column 'room_temp': '18.5' is not a number": GERMAN.replace("18,5", "18.5"),
    "If '.' separates thousands, add": GERMAN.replace("1600", "1.600"),
    "row 3, column 'flow': '1.600' is not": re.sub(r";1([^5]00);", r";1.\1;", GERMAN),
    "If ',' separates thousands, add": LOG.replace("1600", '"1,600"'),
    "Its columns are: run, room_temp, flux, valve, reward, done, note": LOG.replace("flow", "flux"),
    "are each called 'flow'": LOG.replace("note", "flow"),
    "is not UTF-8 text. Save it again as UTF-8": LOG.replace("note", "°C").encode("cp1252"),
    "is not UTF-8 text": LOG.encode("utf-16"),
    "not UTF-8": (LOG + lines(*LINES * 100, "2,1,1,1,1,0,°C")).encode("cp1252"),
    "is empty": "\n",
    "has a header, but no rows": HEADER,
    "but no rows": lines(HEADER, ",,,,,,"),
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\n",
    "the ids 'b' and 'B' are nearly the same": LOG.replace("\n2,19,", "\nB,19,").replace(
        "\n2,", "\nb,"
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_table_gets_a_message_with_the_rows_number(message, tmp_path, blocks):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(write(tmp_path, BAD[message]), **DATA)


@pytest.mark.parametrize("mark", ".,")
def test_three_digits_after_a_mark_are_not_guessed(mark, tmp_path):
    path = write(tmp_path, lines("x;u", "1_250;0", "2_500;1").replace("_", mark))
    with pytest.raises(UsageError, match=f"data.decimal: .*row 2, column 'x': '1{mark}250' may"):
        read(path, observation="x", action="u")
    for name, own in (("point", "."), ("comma", ",")):
        rows = read(path, observation="x", action="u", decimal=name)[1]
        expected = [[1.25], [2.5]] if own == mark else [[1250], [2500]]
        assert rows.policy_input.observation["observation"].tolist() == expected


def test_a_later_number_settles_the_decimal_mark(tmp_path, blocks):
    path = write(tmp_path, lines("x;u", *["1,250;0"] * 9, "0,5;1"))
    rows = read(path, observation="x", action="u")[1]
    assert rows.policy_input.observation["observation"][:, 0].tolist() == [1.25] * 9 + [0.5]


def test_names_that_differ_only_in_case_are_told_apart(tmp_path):
    path = write(tmp_path, lines("t,T,u", "0,20,0", "1,30,1"))
    rows = read(path, observation=["T", "t"], action="u")[1]
    assert rows.policy_input.observation["observation"].tolist() == [[20, 0], [30, 1]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.parquet", LOG, "cannot be read as Parquet"),
        ("log.arrow", LOG, "cannot be read as Arrow"),
        ("log.csv.gz", gzip.compress(LOG.encode())[:40], "cannot be read as CSV"),
        ("log.xlsx", "PK", "is a spreadsheet. Save it as CSV"),
    ],
    ids=["Parquet", "Arrow", "gzip", "Excel"],
)
def test_a_file_of_another_format_is_refused(name, content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path, content, name), **DATA)


def test_a_log_may_grow_while_it_is_read_but_not_shrink(tmp_path):
    recording = recording_of(write(tmp_path, LOG), **DATA)
    behaviour = behaviour_of(recording, EnvSettings())
    write(tmp_path, LOG + "3,1,1,0,0,0,g\n")
    assert rows_for(behaviour, recording, {}).policy_input.observation["observation"][-1, 1] == 1400
    write(tmp_path, lines(HEADER, *LINES[:2]))
    with pytest.raises(UsageError, match="has changed while it was read"):
        rows_for(behaviour, recording, {})


@pytest.mark.parametrize("way", ["clean", "title", "title over semicolons", "tabs"])
def test_inspect_lists_the_columns(way, cli, tmp_path):
    shown = json.loads(cli("inspect", write(tmp_path, SAVED[way]), "--json").out)
    assert shown["rows"] == 6
    assert list(shown["columns"]) == HEADER.split(",")
    assert shown["columns"]["room_temp"] == "numbers from 18.5 to 22"
    assert shown["columns"]["note"] == "text: a, b, c, d, e, f"


def test_inspect_shows_what_was_understood(cli, tmp_path):
    data = DATA | {"observation": ["room_temp", "note", "flow"]}
    shown = json.loads(cli("inspect", write(tmp_path, LOG), *flags(data), "--json").out)
    counts = [shown[key] for key in ("rows", "episodes", "transitions", "terminations")]
    assert counts == [6, 2, 5, 1]
    assert shown["mean_return"] == (1.5 + 2.5 + 4 + 8 + 16 + 32) / 2
    assert shown["spaces"]["action"] == "box float32[1] from -1 to 1"
    assert shown["columns"]["note"]["words"] == dict(zip("abcdef", range(6), strict=True))
    place = {"entry": "observation.numbers", "index": 1, "least": 1200, "greatest": 1700}
    assert shown["columns"]["flow"] == place


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "log.csv"], "--set data.observation=[A,B]"),
        (["train", "log.csv", "--set=data.observation=flow"], "Its columns are: run, room_temp"),
        (["train", "logs.csv"], "logs.csv does not exist. Did you mean 'log.csv'?"),
        (["inspect", "old.parquet"], "old.parquet does not exist"),
        (["train", "log.csv", "--set=data.actions=valve"], "Did you mean 'data.action'?"),
        (["inspect", "log.csv", "--set=data.actions=valve"], "Did you mean 'action'?"),
        (["inspect", "log.csv", *flags(DATA | {"action": "valve,flow"})], "a list: [valve,flow]"),
    ],
)
def test_a_command_says_what_is_missing(words, message, cli, tmp_path):
    write(tmp_path, LOG)
    result = cli(*words)
    assert result.code == 2
    assert message in result.err
