"""The columns' importances, and several targets at once."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import permutation_importance

from priorwise.tabular import Classifier, Regressor, load

LINEAR = {"hidden": (), "members": 3, "random_state": 0}
RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(1_000, 3)), columns=["a", "b", "useless"])
Y = pd.DataFrame({"p": 2 * X["a"] + X["b"], "q": -X["b"]}) + RANDOM.normal(0, 0.3, (1_000, 2))


def test_importances_are_the_shares_of_the_variance_and_scikit_learn_agrees():
    x = X.assign(day=pd.date_range("2020-01-01", periods=len(X)), constant=1)
    model = Regressor(**LINEAR).fit(x, Y["p"])
    errors = model.feature_importances_std_
    assert (abs(model.feature_importances_ - [0.8, 0.2, 0, 0, 0]) < 3 * errors + 0.001).all()
    assert 0.005 < errors[0] < 0.03
    theirs = permutation_importance(model, x, Y["p"], n_repeats=1, random_state=0).importances_mean
    np.testing.assert_allclose(theirs / theirs.sum(), model.feature_importances_, atol=0.04)
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        np.testing.assert_allclose(model.predict(x.to_numpy()), model.predict(x))


@pytest.mark.parametrize(("kind", "y"), [(Regressor, Y[:100]), (Classifier, Y[:100] > 0)])
def test_several_targets_are_each_fitted_as_if_alone(kind, y, tmp_path):
    x = X[:100]
    model = kind(**LINEAR).fit(x, y)
    model.save(tmp_path / "model")
    opened = load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    alone = np.column_stack([model.fit(x, y[name]).predict(x) for name in y])
    for each in opened:
        np.testing.assert_array_equal(each.predict(x), alone)
        assert list(each.feature_names_in_) == list(x)
