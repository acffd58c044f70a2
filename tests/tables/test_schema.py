import datetime
import decimal
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from priorwise.errors import DataError
from priorwise.tables import Schema

ROWS = 60


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "PassengerId": np.arange(ROWS),
            "year": 1950 + np.arange(ROWS),
            "shop_id": np.arange(ROWS) % 3 + 100,
            "size": np.where(np.arange(ROWS) == 3, "?", random.normal(size=ROWS).round(2)),
            "city": np.resize(["Oslo", "Oslo", "Rome", None], ROWS),
            "sold": pd.date_range("2020-01-01", periods=ROWS, freq="11D").strftime("%d/%m/%Y"),
            "remark": [f"remark number {row}" for row in range(ROWS)],
            "planet": "Earth",
            "nothing": None,
        }
    )


@pytest.fixture(scope="module")
def schema(table):
    return Schema.learn(table)


def levels(schema):
    return [len(column.parts) for column in schema.columns if column.role == "category"]


def assert_same(one, other):
    np.testing.assert_array_equal(one.numbers, other.numbers)
    np.testing.assert_array_equal(one.categories, other.categories)


def test_each_column_gets_its_role(schema):
    roles = "ignored number category number category date ignored ignored ignored"
    assert list(schema.describe()["read_as"]) == roles.split()
    assert list(schema.describe()["missing"][3:5]) == [1, ROWS / 4]
    assert levels(schema) == [3, 2]


def test_a_date_gives_its_days_and_its_season(table):
    days, sine, cosine = Schema.learn(table[["sold"]]).encode(table).numbers[0, :3]
    assert days == (datetime.date(2020, 1, 1) - datetime.date(1970, 1, 1)).days
    assert (sine, cosine) == pytest.approx((0, 1), abs=0.01)


def test_numbers_under_a_dates_name_are_dates_if_they_can_be():
    days = pd.Series(pd.date_range("2020-01-01", periods=ROWS, freq="11D"))
    serials = (days - pd.Timestamp("1899-12-30")).dt.days

    def encoded(name, values):
        return Schema.learn(values.to_frame(name)).encode(values.to_frame(name)).numbers

    for same in (serials, days.dt.strftime("%Y%m%d"), (serials - 25_569) * 86_400):
        np.testing.assert_array_equal(encoded("SaleDate", same), encoded("SaleDate", days))
    for name, values in (("updates", serials), ("sales to date", serials - 43_000)):
        np.testing.assert_array_equal(encoded(name, values).ravel(), values)


def test_a_row_of_zeros_is_read_whatever_the_columns_held(table):
    schema = Schema.learn(table[["sold"]].assign(share=[f"{row}%" for row in range(ROWS)]))
    days, *_, share = schema.encode(np.zeros((1, 2))).numbers[0]
    assert np.isnan(days) and share == 0
    with pytest.raises(DataError, match="held dates in training"):
        schema.encode(np.ones((1, 2)))


def test_columns_are_found_by_name_and_ignored_ones_may_be_absent(schema, table):
    other = table.drop(columns="remark").iloc[:, ::-1].rename(columns=str.upper).assign(extra=1)
    assert_same(schema.encode(other), schema.encode(table))
    with pytest.raises(DataError, match=r"no column 'city'.*Did you mean 'cty'"):
        schema.encode(table.rename(columns={"city": "cty"}))
    with pytest.raises(DataError, match="2 columns are named 'city'"):
        schema.encode(pd.concat([table, table["city"]], axis=1))


def test_a_row_alone_is_read_as_in_training(schema, table):
    assert table["sold"][1] == "12/01/2020"
    np.testing.assert_array_equal(schema.encode(table[1:2]).numbers, schema.encode(table)[0][1:2])


def test_new_rows_may_be_written_in_another_style(schema, table):
    dates = pd.to_datetime(table["sold"], dayfirst=True)
    other = table.assign(size=table["size"].str.replace(".", ","), shop_id=table["shop_id"] * 1.0)
    for sold in (dates, dates.dt.strftime("%m/%d/%Y")):
        assert_same(schema.encode(other.assign(sold=sold)), schema.encode(table))


def test_unseen_and_missing_categories_differ(schema, table):
    new = table[:4].assign(city=[" ROME ", "Lima", "N/A", "oslo."])
    assert schema.encode(new).categories[:, 1].tolist() == [1, -1, 2, 0]


def test_short_codes_that_differ_by_case_stay_apart():
    table = pd.DataFrame({"gene": ["AA", "Aa", "aa"] * 10, "sex": ["male", "Male", "female"] * 10})
    assert levels(Schema.learn(table)) == [3, 2]


def test_an_unparsed_word_among_numbers_is_missing_and_said_aloud():
    table = pd.DataFrame({"a": [*map(str, range(30)), "ask Bob"]})
    with pytest.warns(UserWarning, match="1 unreadable, taken as missing .'ask Bob'"):
        schema = Schema.learn(table)
    np.testing.assert_array_equal(schema.encode(table).numbers[:, 0], [*range(30), np.nan])
    with pytest.raises(DataError, match="held numbers in training, but here holds 'red'"):
        schema.encode(pd.DataFrame({"a": ["red", "blue", "3"]}))


def test_numbers_among_many_words_are_not_silently_categories():
    table = pd.DataFrame({"children": ["0", "1", "2", "3+"] * 5})
    assert "mostly numbers, but for '3+'" in Schema.learn(table).describe()["note"][0]


def test_every_dtype_is_read():
    table = pd.DataFrame(
        {
            "flag": pd.array([True, None, False]),
            "count": pd.array([1, None, 3]),
            "price": [decimal.Decimal("1.234"), None, decimal.Decimal(2)],
            "wait": pd.to_timedelta([1, None, 2], unit="min"),
            "zoned": pd.to_datetime(["1970-01-02 01:00", None, "1970-01-03 01:00"]).tz_localize(
                "CET"
            ),
            "day": [datetime.date(1970, 1, 2), None, datetime.date(1970, 1, 3)],
            "month": pd.PeriodIndex(["1970-01", None, "1970-02"], freq="M"),
            "grade": pd.Categorical([2, None, 1]),
            "tags": [["a"], None, ["b"]],
        }
    )
    arrow = pa.Table.from_pandas(table.drop(columns=["month", "grade"])).to_pandas(
        types_mapper=pd.ArrowDtype
    )
    numbers, categories = Schema.learn(table).encode(table)
    expected = [[1, 1, 1.234, 60, 1, 1, 0], [np.nan] * 7, [0, 3, 2, 120, 2, 2, 31]]
    np.testing.assert_array_equal(numbers, expected)
    assert categories.tolist() == [[1, 0], [2, 2], [0, 1]]
    np.testing.assert_array_equal(Schema.learn(arrow).encode(arrow).numbers, numbers[:, :-1])


def test_arrays_go_by_position():
    x = np.arange(6.0).reshape(3, 2)
    schema = Schema.learn(x)
    for same in (x, x.astype(object), x.tolist(), pd.DataFrame(x, columns=["b", "a"])):
        np.testing.assert_array_equal(schema.encode(same).numbers, x)
    with pytest.raises(DataError, match=r"X has 1 features, but .* expecting 2"):
        schema.encode(x[:, :1])


def test_json_holds_everything(schema):
    assert Schema.from_state(json.loads(json.dumps(schema.to_state()))) == schema


@pytest.mark.parametrize("labels", [[0, 1], [2019, 2020], [("a", "x"), ("a", "y")]])
def test_labels_that_are_not_text_are_matched_too(labels):
    x = np.arange(6.0).reshape(3, 2)
    table = pd.DataFrame(x, columns=pd.Index(labels))
    schema = Schema.learn(table)
    for same in (table.iloc[:, ::-1], x, pd.DataFrame(x, columns=[1, 2])):
        np.testing.assert_array_equal(schema.encode(same).numbers, x)


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("shop_id", [10**18, 10**18 + 1, 10**18 + 2]),
        ("shopId", ["1,001", "1,002", "1,003"]),
        ("zip", [2134, 10001, 94110]),
        ("Postal Code", ["02134", "10001", "94110"]),
    ],
)
def test_repeated_ids_and_postcodes_are_categories(name, codes):
    schema = Schema.learn(pd.DataFrame({name: codes * 10}))
    for same in (codes, [int(str(code).replace(",", "")) for code in codes]):
        found = schema.encode(pd.DataFrame({name: same})).categories.ravel()
        assert [schema.columns[0].parts[code] for code in found] == list(map(str, codes))


def test_other_numbers_under_such_names_are_not_categories():
    rows = np.arange(ROWS)
    table = pd.DataFrame(
        {"id": 10**18 + rows, "zip": 1000 + 7 * rows, "has_id": rows > 9, "pipe_id": rows % 3 + 0.5}
    )
    assert list(Schema.learn(table).describe()["read_as"]) == ["ignored"] + ["number"] * 3


def test_common_levels_count_among_many_rare_ones():
    table = pd.DataFrame({"town": ["London"] * 20 + [f"v{row:02}" for row in range(40)]})
    assert Schema.learn(table).encode(table).categories.ravel().tolist() == [0] * 20 + [
        *range(1, 41)
    ]


def test_yes_and_no_match_however_they_are_spelt():
    schema = Schema.learn(pd.DataFrame({"a": ["Y", "Y", "N"]}))
    new = pd.DataFrame({"a": ["yes", "No", True, False]})
    assert schema.encode(new).categories.ravel().tolist() == [0, 1, 0, 1]


def test_values_past_a_laboratorys_range_do_not_lose_the_column():
    table = pd.DataFrame({"a": [*map(str, range(30)), *(f"<0.{digit}" for digit in range(9))]})
    with pytest.warns(UserWarning, match="9 unreadable"):
        assert Schema.learn(table).columns[0].role == "number"


def test_lists_that_recur_give_both_their_levels_and_their_words():
    dishes = [f"{'pizza' if i % 2 else 'curry'}, dish{i // 2}" for i in range(60)] * 2
    (column,) = Schema.learn(pd.DataFrame({"menu": dishes})).columns
    assert (column.role, len(column.parts), column.words) == ("category", 60, ("curry", "pizza"))


@pytest.mark.parametrize(
    ("others", "code", "is_missing"),
    [
        (np.geomspace(100, 41_000, 200).round(), 99_999, False),
        (-np.geomspace(100, 41_000, 200).round(), -99_999, False),
        (np.geomspace(100, 41_000, 200).round(), 9_999_999, True),
        (np.arange(300), 999, True),
    ],
)
def test_nines_at_the_end_of_a_long_tail_are_a_cap_and_no_gap(others, code, is_missing):
    x = np.append(others, [code] * 5)[:, None]
    assert np.isnan(Schema.learn(x).encode(x).numbers[-1, 0]) == is_missing


def test_free_text_and_lists_give_their_common_words():
    notes = [f"Order {i} came {'LATE, broken' if i % 4 else 'early'}" for i in range(60)]
    tags = [[f"t{i}", "red" if i % 2 else "blue"] for i in range(60)]
    schema = Schema.learn(pd.DataFrame({"note": notes, "tags": tags}))
    assert [c.words for c in schema.columns] == [("broken", "late", "early"), ("blue", "red")]
    new = pd.DataFrame({"note": ["late!", None], "tags": [None, None]})
    assert schema.encode(new).numbers.tolist() == [[0, 1, 0, 0, 0], [0, 0, 0, 0, 0]]
