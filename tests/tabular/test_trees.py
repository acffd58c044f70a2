"""Boosted trees and their target statistics, and the linear solver for labels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from priorwise.tables import Encoded
from priorwise.tabular import Classifier, Regressor, load
from priorwise.tabular.boosting import Boosting
from priorwise.tabular.features import Features
from priorwise.tabular.folds import Rows
from priorwise.tabular.level_means import acts_as_category
from priorwise.tabular.linear import logistic


def boosted(target, classes):
    random = np.random.default_rng(0)
    numbers = np.where(random.random((300, 2)) < 0.1, np.nan, random.lognormal(size=(300, 2)))
    inputs = Encoded(numbers, random.integers([3, 100], size=(300, 2)))
    features = Features.learn(inputs, random)
    x, fold = features.matrix(inputs).astype(np.float32), np.arange(300) % 3
    responses = torch.tensor(np.eye(classes)[target].T if classes > 1 else target[None]).float()
    weights = torch.tensor(fold != np.arange(3)[:, None]).float()
    boosting = Boosting(
        features, torch.from_numpy(x), responses, weights, {0: responses[:, None]}, 0
    )
    for _ in range(10):
        boosting.grow()
    return boosting.trees().outputs_of(fold, x), boosting.outputs[:, fold, np.arange(300)].T, fold


@pytest.mark.parametrize("classes", [1, 2, 3])
def test_trees_predict_as_in_training_and_never_see_their_own_fold(classes):
    target = np.random.default_rng(1).choice(3, 300, p=[0.6, 0.3, 0.1]) % max(classes, 2)
    predicted, in_training, fold = boosted(target, classes)
    assert_close(predicted.float(), in_training)
    changed = np.where((fold == 0) & (np.arange(300) < 30), 1 - target.clip(max=1), target)
    again = boosted(changed, classes)[0]
    assert_close(again[fold == 0], predicted[fold == 0])
    assert not torch.allclose(again[fold == 1], predicted[fold == 1])


def test_thousands_of_levels_are_learned_and_saved(tmp_path):
    random = np.random.default_rng(0)
    shop = random.integers(600, size=2400)
    x, y = pd.DataFrame({"shop": [f"s{each}" for each in shop]}), (random.random(600) < 0.5)[shop]
    x["noise"] = random.normal(size=2400)
    model = Classifier(members=4, epochs=15, random_state=0).fit(x[:2000], y[:2000])
    assert model.score(x[2000:], y[2000:]) > 0.95  # the commonest 256 alone would give 0.72
    assert model.predict_proba(x[:1].assign(shop="new")).max() < 0.75
    model.save(tmp_path / "model")
    for opened in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(opened.predict_proba(x), model.predict_proba(x))


def test_the_effects_of_a_numbers_single_values_are_found():
    random = np.random.default_rng(0)
    day, noise = random.integers(150, size=1500), random.normal(0, 0.3, 1500)
    x, y = np.column_stack([day, random.normal(size=1500)]), random.normal(size=150)[day] + noise
    assert acts_as_category(day, y[:, None]) and not acts_as_category(day, noise[:, None])
    model = Regressor(members=4, epochs=30, random_state=0).fit(x[:1200], y[:1200])
    assert np.std(model.predict(x[1200:]) - y[1200:]) < 0.4
    assert 0.85 < model.predict_distribution(x[1200:]).metrics(y[1200:])["coverage"] < 0.95


def test_one_wild_input_does_not_make_a_wild_prediction():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 2))
    y = x[:, 0] + 2 * (x[:, 1] > 0) + random.normal(0, 0.3, 500)
    model = Regressor(members=4, epochs=40, random_state=0).fit(x, y)
    (near, far), (_, sd) = model.predict([[2, -1], [40, -1]], return_std=True)
    assert near == pytest.approx(2, abs=0.4) and 1 < far < 4 and 40 - far < 2 * sd


def test_logistic_regression_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    x = random.normal(1, [1, 3, 0.3], size=(300, 3))
    y = (x @ random.normal(size=(3, 4)) + random.gumbel(size=(300, 4))).argmax(1)
    rows = Rows.deal(Encoded(x, np.empty((300, 0), int)), y, np.ones(300), 3, random)
    x, y = rows.inputs.numbers, rows.target
    strength, solutions = logistic(x, rows, torch.eye(4)[y].T)
    for solution, weight in zip(solutions, rows.member_weights(), strict=True):
        expected = LogisticRegression(C=1 / strength).fit(x, y, weight).predict_proba(x)
        found = softmax(x @ solution[:, :-1].T + solution[:, -1], 1)
        np.testing.assert_allclose(found, expected, atol=0.02)
