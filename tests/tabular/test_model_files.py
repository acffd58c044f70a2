"""Saving and loading the estimators."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors
import safetensors.numpy
from torch import nn

import priorwise as pw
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
        ({"version": 2}, "Upgrade"),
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
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["priorwise-table"]) | change
    tensors = safetensors.numpy.load(path.read_bytes())
    path.write_bytes(safetensors.numpy.save(tensors, {"priorwise-table": json.dumps(header)}))
    with pytest.raises(FileError, match=words):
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
    program = "import sys, priorwise.tabular.tables; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
