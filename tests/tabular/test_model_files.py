"""Saving and loading the estimators."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from torch import nn

import priorwise as pw
from priorwise._util.archive import Archive, Format
from priorwise.errors import FileError
from priorwise.tabular import Regressor, load

X = np.random.default_rng(0).normal(size=200)
TABLE = pd.DataFrame(
    {
        "size": X,
        "gaps": np.where(X > 1, np.nan, X[::-1]),
        "kind": np.resize(["a", "b", "c"], 200),
        "day": pd.date_range("2020-01-01", periods=200),
    }
)
Y = pd.Series(abs(X), name="cost")


@pytest.fixture(scope="module")
def model():
    return Regressor(hidden=(8,), members=3, epochs=30, random_state=0).fit(TABLE, Y)


def test_a_loaded_model_is_the_same(model, tmp_path):
    model.save(tmp_path / "model")
    loaded, new = load(tmp_path / "model"), TABLE.assign(kind="unseen")
    assert "network" in loaded.summary()
    assert (loaded.summary(), loaded.get_params()) == (model.summary(), model.get_params())
    assert loaded.target_name_ == "cost"
    assert np.array_equal(loaded.predict(new, return_std=True), model.predict(new, return_std=True))


def test_a_file_of_version_1_predicts_as_it_did():
    model = load(Path(__file__).with_name("version_1.model"))
    new = pd.DataFrame({"size": [0.0, 1.0], "kind": ["a", "unseen"]})
    found = [*model.predict(new, return_std=True), *model.predict_interval(new, 0.999)]
    then = [[0.208581772, 1.113241295], [0.152341037, 0.543171693]]
    then += [[-0.117316058, -0.054991635], [0.817662402, 3.274835283]]
    np.testing.assert_allclose(found, then, atol=1e-8)


def test_the_choices_return_and_own_code_is_asked_for(tmp_path):
    huber, family = nn.HuberLoss(reduction="none"), pw.families.Gaussian(sigma=0.01)
    model = Regressor(loss=huber, family=family, hidden=(), members=2, epochs=1).fit(TABLE, Y)
    model.save(tmp_path / "model")
    with pytest.raises(FileError, match="your own HuberLoss"):
        load(tmp_path / "model")
    loaded = load(tmp_path / "model", loss=huber)
    assert loaded.family == family
    assert (loaded.predict(TABLE) == model.predict(TABLE)).all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 4}, "Upgrade"),
        ({"features": {}}, "damaged"),
        ({"calibration": {}}, "damaged"),
        (
            {"ensembles": [{"kind": "smooth", "hidden": [10**9], "outputs": 2, "gated": True}]},
            "larger than its weights",
        ),
    ],
)
def test_a_changed_header_is_refused(model, tmp_path, change, words):
    model.save(path := tmp_path / "model")
    header, tensors = Format("priorwise-table", 3, 3, "").decode(path.read_bytes(), path)
    header |= change
    Format("priorwise-table", header["version"], 3, "").write(path, Archive(header, tensors))
    with pytest.raises(FileError, match=words):
        load(path)


def test_an_edited_file_is_refused(model, tmp_path):
    model.save(path := tmp_path / "model")
    path.write_bytes(path.read_bytes().replace(b"hidden", b"hiddem", 1))
    with pytest.raises(FileError, match="checksum"):
        load(path)


def test_other_files_are_refused(model, tmp_path):
    with pytest.raises(FileError, match="Check the path"):
        load(path := tmp_path / "model")
    model.posterior_.save(path)
    with pytest.raises(FileError, match="no table model"):
        load(path)
    model.save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FileError, match="truncated"):
        load(path)


def test_reading_tables_does_not_import_torch():
    program = "import sys, priorwise.tables; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
