"""Numbers and dates as people write them, against Python's own formatting."""

import datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from priorwise.errors import DataError
from priorwise.tables.parser import ColumnFormat, TableParser

nan = np.nan


def parse(cells, **more):
    return TableParser(**more).parse(pd.DataFrame({"a": cells}))["a"]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.5", "?", " 2 ", "N/A", "-", "", "#DIV/0!"], [1.5, nan, 2, nan, nan, nan, nan]),
        (["1,5", "1.234", "2.000,25"], [1.5, 1234, 2000.25]),
        (["1.5", "1,234", "12,34,567"], [1.5, 1234, 1234567]),
        (["1.234", "5.678"], [1.234, 5.678]),
        (["1\N{NO-BREAK SPACE}234,5", "1'000"], [1234.5, 1000]),
        (["$1,200.50", "($3)", "-$4", "5"], [1200.5, -3, -4, 5]),
        (["12 kg", "3kg", "4-"], [12, 3, -4]),
        (["\N{MINUS SIGN}2", "+1E3", ".5", "\N{FULLWIDTH DIGIT SEVEN}"], [-2, 1000, 0.5, 7]),
        (["1 year", "2 years", "3 years"], [1, 2, 3]),
        (pd.Series([datetime.timedelta(hours=30), None], dtype=object), [108_000, nan]),
        (["Yes", "no", "TRUE"], [1, 0, 1]),
        ([1.234, "2,5", None], [1.234, 2.5, nan]),
        (["1", "2", "3", "2 million"], [1, 2, 3, nan]),
    ],
)
def test_numbers(cells, values):
    np.testing.assert_array_equal(parse(cells), values)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.booleans(),
)
def test_any_amount_reads_back_in_any_locale(cents, marks, grouped):
    amounts = [amount / 100 for amount in cents]
    local = str.maketrans(",.", marks)
    cells = [format(amount, ",.2f" if grouped else ".2f").translate(local) for amount in amounts]
    assert list(parse(cells)) == amounts


FORMS = "%Y-%m-%d|%Y/%m/%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%d.%m.%y|%m-%d-%y|%d %b %Y|%d-%b-%y|%B %d, %Y"


@pytest.mark.parametrize("form", FORMS.split("|"))
@settings(max_examples=4, deadline=None, derandomize=True)
@given(
    st.lists(
        st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2060, 1, 1)), max_size=4
    ),
    st.sampled_from([" %H:%M:%S", " %I:%M:%S %p"]),
)
def test_any_date_reads_back_in_any_spelling(form, times, clock):
    times = [datetime.datetime(2024, 1, 31), *(time.replace(microsecond=0) for time in times)]
    assert list(parse([time.strftime(form + clock) for time in times])) == times
    assert list(parse([t.strftime(form) for t in times]).dt.date) == [t.date() for t in times]


def test_offsets_count_in_utc():
    times = parse(["2024-03-01T12:00:00+05:30", "2024-03-01 06:30Z", "2024-02-29T22:30:00-0800"])
    assert set(times) == {pd.Timestamp("2024-03-01 06:30")}


@pytest.mark.parametrize("cells", [["1.2.10", "1.3.11"], ["12A", "14A"], ["0", "1", "3+", "3+"]])
def test_codes_stay_text(cells):
    assert list(parse(cells)) == cells


@pytest.mark.parametrize(
    ("cells", "remedy"),
    [
        (["1,234", "5"], "no other cell tells. Give --decimal"),
        (["01/02/2024"], "no other cell tells. Give --date-order"),
        (["01/02/2024", "13/02/2024", "02/13/2024"], "other cells disagree"),
    ],
)
def test_two_meanings_are_never_guessed(cells, remedy):
    with pytest.raises(DataError, match=f"'{cells[0]}' \\(row 0\\).*{remedy}"):
        parse(cells)


def test_other_columns_or_the_user_settle_an_ambiguity():
    table = pd.DataFrame({"a": ["1.234"], "b": ["0,5"], "c": ["01/02/2024"], "d": ["12/31/2024"]})
    row = TableParser().parse(table).iloc[0]
    assert (row["a"], row["c"].month) == (1234, 1)
    assert parse(["01/02/2024"], given={"date": "dmy"})[0].month == 2


def test_the_users_missing_words_match_numbers_by_value():
    assert parse(["-999.0", "1", "x"], missing=("-999", "X")).isna().tolist() == [True, False, True]
    assert parse([-999, 1], missing=("-999",)).isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("was", "now"), [("kg", "3 lb"), ("%", "0.5"), ("%", 0.5), ("", "50%"), ("", "2 million")]
)
def test_another_unit_than_in_training_is_refused(was, now):
    with pytest.raises(DataError, match="same unit"):
        parse([now], expected={"a": ColumnFormat("number", unit=was)})


def test_the_unit_of_training_counts_however_few_cells_have_it():
    expected = {"a": ColumnFormat("number", unit="years")}
    assert list(parse(["1 year", "3", "4"], expected=expected)) == [1, 3, 4]


@pytest.mark.parametrize("cells", [["1", "inf"], [1, -np.inf], ["1", "1e999"]])
def test_infinity_is_refused(cells):
    with pytest.raises(DataError, match=r"infinity \(row 1\)"):
        parse(cells)
