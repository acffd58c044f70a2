import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from priorwise.errors import DataError, FileError
from priorwise.tables import reading, writing
from priorwise.tables.grid import ReadOptions
from priorwise.tables.labelled import for_fitting
from priorwise.tables.parser import ColumnFormat
from priorwise.tables.reading import TableFile

TRUTH = pd.DataFrame(
    {
        "mass": np.arange(12) * 250.5 + 1000,
        "city": ["Oslo", "Bern, BE", "Köln"] * 4,
        "day": pd.date_range("2024-01-05", periods=12).as_unit("ms"),
        "y": np.arange(12) / 8,
    }
)
CLEAN = TRUTH.to_csv(index=False, lineterminator="\n")
HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)


def styled(**style):
    return TRUTH.to_csv(index=False, **style)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def read(path, **options):
    return for_fitting(TableFile(path, ["y"], ReadOptions(**options)), "y")


def assert_true_to_life(data):
    found = data.x.assign(y=data.y).rename(columns=str.lower)
    found["city"] = found["city"].str.strip()
    assert found.to_dict("list") == TRUTH.to_dict("list")


STYLES = {
    "clean": CLEAN,
    "german": styled(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "american": styled(sep="\t", date_format="%m/%d/%Y"),
    "quoted decimal commas": styled(decimal=","),
    "bars": styled(sep="|", quoting=csv.QUOTE_ALL),
    "spaces": styled(sep=" "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "capitals": HEADER.upper() + BODY,
    "padded": styled(sep=";").replace(";", " ; "),
    "title": "Sales, by y\n\nExported,today,,\n" + CLEAN,
    "settings": "Target,y,,\n" + CLEAN,
    "separator line": "sep=;\n" + styled(sep=";"),
    "units": HEADER + "kg,,,m/s\n" + BODY,
    "empty rows": HEADER + "\n  \n".join(LINES) + ",,,\n,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "joined files": HEADER + "".join(LINES[:5]) + HEADER + "".join(LINES[5:]),
    "totals": CLEAN + "Total,,,8.25\n",
    "footer": CLEAN + "\nSource: our shop\n",
}


@pytest.mark.parametrize("style", STYLES)
def test_a_file_gives_the_same_rows_however_it_was_saved(saved, style):
    assert_true_to_life(read(saved(STYLES[style])))


def test_other_formats_give_the_same_rows(saved, tmp_path):
    TRUTH.set_axis(np.arange(12) ** 2).to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"Read me": ["See the next sheet"]}).to_excel(book, sheet_name="Cover")
        TRUTH.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=2)
    saved(gzip.compress(CLEAN.encode()), "t.csv.gz")
    for name in ("t.parquet", "t.xlsx", "t.csv.gz"):
        assert_true_to_life(read(tmp_path / name))
    with pytest.raises(FileError, match=r"no sheet 'Sums'\. It has 'Cover', 'Data'"):
        read(tmp_path / "t.xlsx", sheet="Sums")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_must_be_named(saved, encoding):
    path = saved(CLEAN.encode(encoding))
    with pytest.raises(FileError, match="--encoding"):
        read(path)
    assert_true_to_life(read(path, encoding=encoding))


FAULTS = {
    "is empty": "\n\n",
    "header but no rows": HEADER,
    "has no header": "1,2,3\n4,5,6\n",
    "line 3: 5 cells, but the header has 4": CLEAN.replace('"', ""),
    "line 14: 2 cells": CLEAN + "5,Os",
    "line 2: a quote is not closed": CLEAN.replace("Oslo", '"Oslo', 1),
    "Did you mean 'yy'": CLEAN.replace(",y", ",yy"),
    "no column 'y'": TRUTH.rename(columns={"y": "z"}).assign(city="Y").to_csv(),
    "2 columns are named 'mass'": CLEAN.replace("city", "mass"),
    "single class or value, 'a'": TRUTH.assign(y="a").to_csv(),
    "empty in every row": TRUTH.assign(y="?").to_csv(),
    "too many for classes": TRUTH.assign(y=list("abcdefghijkl")).to_csv(),
    "not numbers": TRUTH.assign(y=TRUTH["day"]).to_csv(),
    "Only 3 rows": HEADER + "".join(LINES[:3]),
    "'1.250' .line 2.*--decimal": "x;y\n1.250;3\n",
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(saved, message):
    with pytest.raises((DataError, FileError), match=message):
        read(saved(FAULTS[message]))


@pytest.mark.parametrize("name", ["t.parquet", "t.xlsx", "t.csv.gz", "t.xls"])
def test_a_file_that_is_not_what_it_claims_is_refused(saved, name):
    with pytest.raises(FileError, match=name):
        read(saved(CLEAN, name))


def test_limits(saved, monkeypatch):
    with pytest.raises(FileError, match="limit is 10,000"):
        read(saved(",".join(["y", *(f"x{i}" for i in range(10_000))]) + "\n"))
    monkeypatch.setattr(reading, "MOST_CELLS", 40)
    with pytest.raises(FileError, match="limit of 40 cells"):
        read(saved(CLEAN))


def test_rows_without_a_target_are_counted(saved):
    data = read(saved(CLEAN + "1,Oslo,2024-01-01,\n2,Oslo,2024-01-01,?\n"))
    assert (len(data.y), data.unlabelled) == (12, 2)
    assert "2 rows have no target and are left out (the first: line 14)." in data.notes


@pytest.mark.parametrize(
    ("values", "task", "distinct"),
    [
        (["cat", "Cat ", "dog"], "classification", {"cat", "dog"}),
        (["yes", "no", "YES"], "classification", {"no", "YES"}),
        (["yes", "no", "unknown"], "classification", {"no", "yes", "unknown"}),
        (["0", "1.0", "2"], "classification", {"0", "1", "2"}),
        (["3", "5", "6"], "regression", {3, 5, 6}),
    ],
)
def test_the_target_decides_the_task(saved, values, task, distinct):
    data = read(saved(pd.DataFrame({"y": values * 5}).to_csv()))
    assert data.task == task
    assert {str(value).lower() for value in data.y} == {
        str(float(v) if task == "regression" else v).lower() for v in distinct
    }


def test_a_later_chunk_settles_how_the_first_is_read(saved, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_ROWS", 2)
    table = TableFile(saved("n;d\n" + "1.250;01/02/2024\n" * 4 + "0,5;31/01/2024\n"))
    trained = {"n": ColumnFormat("number", "."), "d": ColumnFormat("date", "mdy")}
    parser = table.parser(trained, {"n": 0, "d": 1})
    rows = pd.concat(map(parser.parse, table.chunks()))
    assert rows["n"].tolist() == [1250] * 4 + [0.5]
    assert rows["d"].dt.month.tolist() == [2] * 4 + [1]


FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "\t=1", " =1", "=1\n=2"]
HARMLESS = ["-1.5", "+3", "-", "a=b", "007", "#N/A"]


def test_text_is_never_a_formula_in_csv():
    file = io.StringIO()
    writing.write_text(file, [pd.DataFrame({"=name": [*FORMULAS, *HARMLESS, "a\r=1"], "n": -1})])
    rows = list(csv.reader(io.StringIO(file.getvalue(), newline="")))
    defused = [f"'{text}" for text in ("=name", *FORMULAS)]
    assert [row[0] for row in rows] == [*defused, *HARMLESS, "a\n=1"]
    assert {row[1] for row in rows[1:]} == {"-1"}


def test_text_is_never_a_formula_in_a_workbook(tmp_path):
    texts = [*FORMULAS, *HARMLESS[1:]]
    writing.write_table(tmp_path / "t.xlsx", [pd.DataFrame({"=name": [*texts, "bell\a"]})])
    cells = [row[0] for row in openpyxl.load_workbook(tmp_path / "t.xlsx").active]
    assert [cell.value for cell in cells] == ["=name", *texts, "bell"]
    assert {cell.data_type for cell in cells} == {"s"}


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx"])
def test_a_failed_write_leaves_the_earlier_file(saved, tmp_path, name):
    def chunks():
        yield TRUTH
        raise DataError("a bad row")

    with pytest.raises(DataError):
        writing.write_table(saved("earlier", name), chunks())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
