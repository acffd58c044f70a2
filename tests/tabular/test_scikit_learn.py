"""The estimators as scikit-learn's users meet them."""

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import priorwise as pw
from priorwise.errors import DataError, ObjectiveError
from priorwise.tabular import Classifier, Regressor

TINY = {"hidden": (4,), "members": 2, "epochs": 1, "random_state": 0}
X = np.random.default_rng(0).normal(size=(40, 2))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [Regressor, Classifier])
def test_check_estimator(kind):
    results = check_estimator(kind(**TINY))
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_dense_data" in passed


def test_pipeline_grid_search_and_joblib(tmp_path):
    x, y = load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), Classifier(**TINY))
    search = GridSearchCV(pipeline, {"classifier__hidden": [(), (4,)]}, cv=2).fit(x, y)
    joblib.dump(search, tmp_path / "search")
    assert search.best_score_ > 0.9
    assert (joblib.load(tmp_path / "search").predict_proba(x) == search.predict_proba(x)).all()


def test_a_seeded_fit_leaves_the_global_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    with torch.no_grad():
        Regressor(**TINY).fit(X, X[:, 0]).predict(X)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    ("estimator", "y", "error", "words"),
    [
        (Regressor(), [np.nan, *X[1:, 0]], DataError, "missing in 1 of 40"),
        (Regressor(), ["a", "b"] * 20, DataError, "use Classifier"),
        (Regressor(), X[1:, 0], DataError, "40 rows but y has 39"),
        (Regressor(hidden=64), X[:, 0], ObjectiveError, "widths"),
        (Regressor(members=1), X[:, 0], ObjectiveError, "2 or more"),
        (Regressor(loss=pw.losses.Categorical()), X[:, 0], ObjectiveError, "Use Classifier"),
        (Regressor(family=pw.Particles(41)), X[:, 0], DataError, "Use fewer"),
        (Classifier(), ["a"] * 40, DataError, "only one class, 'a'"),
        (Classifier(), pd.Series(["a", None] * 20), DataError, "missing in 20"),
        (Classifier(), pd.Series(["a", 1] * 20), DataError, "mixes"),
        (Classifier(), X[:, 0], DataError, "Use Regressor"),
        (Classifier(loss=pw.losses.Gaussian()), [0, 1] * 20, ObjectiveError, "logit"),
    ],
)
def test_refusals(estimator, y, error, words):
    with pytest.raises(error, match=words):
        estimator.fit(X, y)
    assert not hasattr(estimator, "schema_")
