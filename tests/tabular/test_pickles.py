"""Pickling and copying the estimators."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from torch import nn

import priorwise as pw
from priorwise.errors import FileError
from priorwise.tabular import Classifier, Regressor

X = np.random.default_rng(0).normal(size=200)
TABLE = pd.DataFrame({"size": X, "kind": np.resize(["a", "b", "c"], 200)})
SMALL = {"hidden": (8,), "members": 2, "epochs": 20, "random_state": 0}


class Tagged(Regressor):
    def __init__(self, tag=None):
        super().__init__(**SMALL)
        self.tag = tag


@pytest.fixture(scope="module")
def regressor():
    return Regressor(**SMALL).fit(TABLE, abs(X))


def pickled_again(value):
    return pickle.loads(pickle.dumps(value))


def modules_named_by(value):
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(value))).load()
    return modules


def test_a_pickle_names_no_module_of_the_tables_or_the_engine(regressor):
    assert "network" in regressor.summary()
    unfitted = Classifier(factor=pw.Heuristic(1.5))
    for estimator in (regressor, Classifier(**SMALL).fit(TABLE, X > 0), unfitted):
        modules = modules_named_by(estimator)
        assert "priorwise._util.pickling" in modules
        assert not [m for m in modules if m.startswith(("priorwise.tab", "priorwise.engine"))]


@pytest.mark.parametrize("duplicate", [pickled_again, copy.deepcopy, copy.copy])
def test_a_copy_is_the_same(regressor, duplicate):
    copied, new = duplicate(regressor), TABLE.assign(kind="unseen")
    assert vars(copied).keys() == vars(regressor).keys()
    assert (copied.summary(), copied.get_params()) == (regressor.summary(), regressor.get_params())
    assert np.array_equal(copied.predict(new, True), regressor.predict(new, True))


def test_a_pickle_keeps_what_a_file_cannot():
    family = {"*": pw.families.Gaussian(sigma=0.01)}
    model = Regressor(**SMALL, loss=nn.HuberLoss(reduction="none"), family=family).fit(TABLE, X)
    copied = pickled_again(model)
    assert copied.family == family
    assert np.array_equal(copied.predict(TABLE, True), model.predict(TABLE, True))


def test_a_subclass_keeps_its_class_and_attributes():
    model = Tagged("first").fit(TABLE, X)
    model.remark = "checked"
    copied = pickled_again(model)
    assert (type(copied), copied.tag, copied.remark) == (Tagged, "first", "checked")
    assert np.array_equal(copied.predict(TABLE), model.predict(TABLE))
    assert not hasattr(clone(copied), "schema_")


def test_a_pickle_of_a_later_version_is_refused(regressor):
    state = regressor.__getstate__()
    state["_priorwise_state"]["version"] += 1
    with pytest.raises(FileError, match="Upgrade"):
        Regressor().__setstate__(state)
