import functools
import html.parser
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from priorwise import tabular
from priorwise.cli import main
from priorwise.tables import reading, writing

LINEAR = ("--hidden", "none", "--members", "3")
MARKUP = "<img src=x onerror=alert(1)>"


def shop(rows, seed):
    random = np.random.default_rng(seed)
    size, city = random.uniform(0, 10, rows).round(2), random.choice(["Oslo", MARKUP], rows)
    price = 100 + 3 * size + 5 * (city == "Oslo") + random.normal(size=rows)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, rows), "D")
    columns = {"id": [f"{i:04}" for i in range(rows)], "size": size, "city": city, "day": day}
    return pd.DataFrame(columns | {"price": price.round(2)})


NEW = shop(200, seed=1)
read_sheet = functools.partial(pd.read_excel, engine="openpyxl")


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop(150, seed=0).to_csv(folder / "train.csv", index=False)
    NEW.to_csv(folder / "new.csv", index=False)
    fit = ["fit", str(folder / "train.csv"), "--target", "price", "--holdout", "0", *LINEAR]
    with pytest.raises(SystemExit, match="0"):
        main([*fit, "--out", str(folder / "model")])
    return folder


@pytest.fixture
def run(prepared, tmp_path, monkeypatch, capsys):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def invoke(command, *more, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([*command.split(), *more])
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return out, err

    return invoke


def predicted(run, command):
    return pd.read_csv(io.StringIO(run(command)[0]), dtype={"id": str})


def test_fit_reports_columns_scores_and_calibration(run):
    out, err = run("fit train.csv --target PRICE --json --hidden 8 --members 2 --epochs 3")
    found = json.loads(out)
    roles = {column["column"]: column["read_as"] for column in found["columns"]}
    assert roles == {"id": "ignored", "size": "number", "city": "category", "day": "date"}
    assert (found["task"], found["rows"], found["held_out_rows"]) == ("regression", 150, 30)
    assert found["baseline"]["rmse"] == pytest.approx(1, abs=0.35)
    assert found["scores"]["nll"] < 2
    assert [row["promised"] for row in found["calibration"]] == [0.5, 0.8, 0.9, 0.95]
    assert "Fitting the model on 120 rows" in err


def test_held_out_copies_of_training_rows_are_said_aloud(run):
    pd.concat([NEW] * 3).assign(id=range(600), tags=[["a"], ["b"]] * 300).to_parquet("thrice.pq")
    assert (
        "held-out rows have a copy" in run("fit thrice.pq --target price --independent", *LINEAR)[0]
    )
    assert (
        "held-out rows have a copy"
        not in run("fit new.csv --target price --independent", *LINEAR)[0]
    )


def test_predict_agrees_with_the_estimator_and_keeps_the_rows(run, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_ROWS", 64)
    found, model = predicted(run, "predict model new.csv --level 0.5"), tabular.load("model")
    assert found["id"].tolist() == NEW["id"].tolist()
    expected = [*model.predict(NEW, return_std=True), *model.predict_interval(NEW, 0.5)]
    np.testing.assert_allclose(found[["prediction", "std", "lower", "upper"]].T, expected)


def test_a_new_file_may_be_saved_in_another_style(run):
    other = NEW.iloc[:, ::-1].rename(columns=str.title).assign(City=NEW["city"].str.upper())
    other.to_csv("other.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    NEW.to_excel("other.xlsx", index=False)
    NEW.astype({"city": "category"}).to_parquet("other.parquet")
    expected = predicted(run, "predict model new.csv")["prediction"]
    for name in ("other.csv", "other.xlsx", "other.parquet"):
        for out, reader in (("p.parquet", pd.read_parquet), ("p.xlsx", read_sheet)):
            run(f"predict model {name} --out {out}")
            np.testing.assert_allclose(reader(out)["prediction"], expected)


def test_a_long_id_keeps_its_digits_in_a_sheet(run):
    ids = [10**18 + row for row in range(3)]
    NEW[:3].assign(id=ids).to_parquet("long.parquet")
    run("predict model long.parquet --out p.xlsx")
    assert read_sheet("p.xlsx", dtype={"id": str})["id"].tolist() == list(map(str, ids))


def test_odd_rows_are_predicted_and_said_aloud(run, tmp_path):
    rows = "size,city,day,prediction\n1,Lima,2024-01-01,a\n,,,\nbig,Oslo,?,b\n2,Oslo,2024-01-01,c\n"
    (tmp_path / "odd.csv").write_text(rows)
    out, err = run("predict model odd.csv --json")
    found = pd.DataFrame(json.loads(out))
    assert found["prediction"].tolist() == ["a", "", "b", "c"]
    assert np.isfinite(found["new_prediction"]).all()
    assert "'size': 1 unreadable" in err and "'city': 1 of a category" in err


def test_a_first_row_of_dashes_is_kept_and_new_gaps_are_said_aloud(run, tmp_path):
    (tmp_path / "gaps.csv").write_text("size,city,day\n-,,-\n" + "1,,2024-01-01\n" * 3)
    out, err = run("predict model gaps.csv --json")
    assert len(json.loads(out)) == 4
    assert "'size': 1 missing, though" in err and "'city': 4 missing, though" in err


def test_percentages_are_not_taken_for_plain_numbers(run):
    table = NEW.rename(columns={"price": "pipe_id"}).round({"pipe_id": 0})
    table.assign(size=[f"{size}%" for size in NEW["size"]]).to_csv("shares.csv", index=False)
    table.assign(size=NEW["size"] / 100).to_parquet("shares.parquet")
    run("fit shares.csv --target pipe_id --out shares", *LINEAR)
    assert json.loads(run("evaluate shares shares.csv --json")[0])["scores"]["rmse"] < 1.2
    errors = predicted(run, "predict shares shares.csv").eval("prediction - pipe_id")
    assert errors.std() < 1.2
    assert "same unit" in run("predict shares shares.parquet", code=2)[1]


@pytest.mark.parametrize(
    ("trained", "scored", "code"),
    [
        (" kg", " kg", 0),
        (" kg", "", 0),
        ("", " kg", 0),
        (" kg", " g", 2),
        ("%", "", 2),
        ("", "%", 2),
    ],
)
def test_evaluate_checks_the_targets_unit(run, trained, scored, code):
    for name, unit in (("a.csv", trained), ("b.csv", scored)):
        NEW.assign(price=[f"{price}{unit}" for price in NEW["price"]]).to_csv(name, index=False)
    run("fit a.csv --target price --holdout 0 --out units", *LINEAR)
    assert ("same unit" in run("evaluate units b.csv", code=code)[1]) == bool(code)


def test_evaluate_agrees_with_the_true_noise(run):
    scores = json.loads(run("evaluate model new.csv --json")[0])["scores"]
    errors = tabular.load("model").predict(NEW) - NEW["price"]
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert scores["nll"] == pytest.approx(stats.norm.entropy(), abs=0.15)


def test_classes_keep_their_labels(run):
    labelled = NEW.assign(price=np.where(NEW["price"] > 117, "dear", "cheap"))
    labelled.loc[0, "price"] = "free"  # a class of one row must not be held out
    labelled.to_csv("classes.csv", index=False)
    assert "3 classes" in run("fit classes.csv --target price --out classes", *LINEAR)[0]
    found = predicted(run, "predict classes classes.csv --keep price")
    np.testing.assert_allclose(found.filter(like="probability_").sum(axis=1), 1)
    labelled.assign(price=labelled["price"].str.upper().replace("FREE", "odd")).to_csv("test.csv")
    scored = json.loads(run("evaluate classes test.csv --json")[0])
    accuracy = (found["prediction"] == found["price"])[1:].mean()
    assert scored["scores"]["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.9
    assert "never saw ('odd')" in scored["notes"][0]


def test_sweep_saves_the_best_factor_and_its_page_holds_text_as_text(run, tmp_path):
    command = "sweep train.csv --target price --factors 1000,1 100 --out best --report r.html"
    found = json.loads(run(command, "--json", "--epochs", "30", *LINEAR)[0])
    assert [row["factor"] for row in found["sweep"]] == [1, 100, 1000]
    best = min(found["sweep"], key=lambda row: row["nll"])["factor"]
    assert found["best_factor"] == tabular.load("best").factor == best
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "r.html").read_text())
    assert [a["src"][:14] for _, a in tags if "src" in a] == ["data:image/png"] * 3
    assert MARKUP[:20] in "".join(texts)


MISTAKES = {
    "fit train.csv --target prize --out model --force": "Did you mean 'price'",
    "fit train.csv --target price --out train.csv --force": "a file that this command reads",
    "fit train.csv --target price --out ./link --force": "a file that this command reads",
    "fit train.csv --target price --out new.csv": "is not a model of 'price'",
    "fit train.csv --target size --out model": "is not a model of 'size'",
    "fit train.csv --target price --report model": "is not an earlier report",
    "fit train.csv --target price --out a --report a": "also writes",
    "fit train.csv --target price --out no/model": "there is no folder",
    "fit train.csv --target price --out model --family odd": "not a family",
    "fit train.csv --target price --holdout 2": "--holdout",
    "fit train.csv --target price --ignore size --ignore city --ignore day": "no column to learn",
    "fit absent.csv --target price": "There is no file absent.csv",
    "sweep train.csv --target price --factors 1,x": "--factors takes numbers",
    "predict model new.csv --out model --force": "a file that this command reads",
    "predict model new.csv --out train.csv": "is not a table of predictions",
    "predict model new.csv --out p.doc": "Cannot tell the format",
    "predict model new.csv --out p.xlsx": "A sheet holds 100 rows",
    "predict model new.csv --level 90": "--level",
    "predict new.csv model": "not a saved table model",
    "evaluate model new.csv --target city": "is also an input",
}


@pytest.mark.parametrize("command", MISTAKES)
def test_a_mistake_is_named_and_loses_nothing(run, tmp_path, monkeypatch, command):
    monkeypatch.setattr(writing, "MOST_SHEET_ROWS", 100)
    (tmp_path / "link").symlink_to("train.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    out, err = run(command, code=2)
    assert MISTAKES[command] in err and not out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_class_named_like_a_missing_value_is_named_as_the_cause(run):
    NEW.assign(price=["EU", "NA"] * 100).to_csv("regions.csv")
    assert "In 100 more rows it is empty" in run("fit regions.csv --target price", code=2)[1]


def test_a_command_may_be_run_again(run):
    for _ in range(2):
        run("fit train.csv --target price --holdout 0 --out model --report r.html", *LINEAR)
        assert json.loads(run("predict model new.csv --out p.csv --json")[0])["rows"] == len(NEW)


def test_help_and_reading_load_nothing_heavy():
    code = """
import contextlib, sys
from priorwise.cli import main
with contextlib.suppress(SystemExit):
    main(["fit", "--help"])
assert not {"torch", "pandas", "numpy", "sympy"} & set(sys.modules)
import priorwise.cli.scoring
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "--target" in result.stdout and not result.returncode, result.stderr


def test_the_held_out_rows_are_of_the_kind_that_the_model_will_face(run):
    NEW.assign(shop=np.arange(200) // 5).to_csv("shops.csv", index=False)
    for options, kind in [("", "future"), ("--group shop --ignore shop", "groups")]:
        found = json.loads(run(f"fit shops.csv --target price --json {options}", *LINEAR)[0])
        assert found["held_out"] == kind
        assert found["importances"][0]["column"] == "size"


def test_several_targets_share_one_file(run):
    run("fit new.csv --target price --target size --independent --holdout 0 --out both", *LINEAR)
    for _ in range(2):
        run("predict both new.csv --out both.csv")
    assert {"prediction [price]", "upper [size]"} <= set(pd.read_csv("both.csv"))
    found = json.loads(run("evaluate both new.csv --json")[0])
    assert [each["target"] for each in found] == ["price", "size"]
    assert found[0]["scores"]["rmse"] > 5  # it was not told the size
