"""Files with no header, codes for missing, stray quotes and the like."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from priorwise.errors import FileError
from priorwise.tables import Schema
from priorwise.tables.grid import ReadOptions
from priorwise.tables.labelled import for_fitting
from priorwise.tables.reading import TableFile
from priorwise.tables.writing import write_table


def test_a_file_with_no_header_is_named_as_such_and_read_whole(tmp_path):
    (path := tmp_path / "a.csv").write_text("39, clerk, single, low\n50, cook, married, high\n" * 3)
    with pytest.raises(FileError, match="--no-header"):
        TableFile(path, ["income"])
    frame = TableFile(path, ["column_4"], ReadOptions(no_header=True)).read()
    assert frame["column_1"].tolist() == ["39", "50"] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(("cell", "read"), [('"open', '"open'), ('"a\tb"', "a\tb")])
def test_a_tsv_file_may_quote_or_not(tmp_path, cell, read, encoding):
    (path := tmp_path / "a.tsv").write_text(f"t\ty\n{cell}\t1\nt\ty\nb\t2\n", encoding)
    table = TableFile(path, ["y"])
    assert table.read()["t"].tolist() == [read, "b"]
    assert "repeat the header" in table.notes[0]


def test_a_code_for_missing_is_no_quantity(tmp_path):
    level = np.where(np.arange(100) % 10, np.arange(100.0), -200)
    frame = pd.DataFrame({"level": level, "y": level[::-1], "change": np.arange(100) // 4 - 9})
    for table in (frame, frame.to_numpy()):
        numbers = Schema.from_state(Schema.learn(table).to_state()).encode(table).numbers
        assert np.isnan(numbers).sum(0).tolist() == [10, 10, 0]
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert for_fitting(TableFile(tmp_path / "a.csv"), "y").unlabelled == 10


def test_a_declared_na_is_a_level_and_paid_is_no_id():
    region = pd.Series(["NA", "EU", None] * 10)
    schema = Schema.learn(pd.DataFrame({"region": region.astype("category"), "paid": range(30)}))
    encoded = schema.encode(pd.DataFrame({"region": region, "paid": range(30)}))
    assert len(set(encoded.categories[:, 0])) == 3
    assert encoded.numbers[:, 0].tolist() == [*range(30)]


def test_string_views_unsaved_formulas_and_early_dates(tmp_path):
    pq.write_table(pa.table({"t": pa.array(["a", "b"], pa.string_view())}), tmp_path / "a.pq")
    assert Schema.learn(TableFile(tmp_path / "a.pq").read()).columns[0].parts == ("a", "b")
    book = openpyxl.Workbook()
    for row in (["a", "twice", "y"], [1, "=2*A2", 3], [2, "=2*A3", 4]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert "no saved values" in TableFile(tmp_path / "a.xlsx", ["y"]).notes[0]
    write_table(tmp_path / "b.xlsx", [pd.DataFrame({"day": [datetime.date(1850, 3, 1)]})])
    assert openpyxl.load_workbook(tmp_path / "b.xlsx").active["A2"].value == "1850-03-01"
