"""Predictions of labels."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import priorwise as pw
from priorwise.tabular import Classifier, load

X = np.random.default_rng(0).normal(size=(3000, 2))
UNIFORM = np.random.default_rng(1).random(3000)


def test_probabilities_approach_the_truth_and_return_to_the_base_rate_far_away():
    truth = expit(3 * X[:, 0] * X[:, 1] - 1)
    y = truth > UNIFORM
    model = Classifier(hidden=(16,), members=4, epochs=40, random_state=0).fit(X[:800], y[:800])
    assert log_loss(y[800:], model.predict_proba(X[800:])) < log_loss(y[800:], truth[800:]) + 0.04
    assert model.predict_proba([[30, 30]])[0, 1] == pytest.approx(y[:800].mean(), abs=0.01)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series(["no", "yes"]),
        pd.Series(["no", "yes"], dtype="category"),
        pd.Series([False, True], dtype=object),
        pd.Series([-5, 7], dtype="Int64"),
        pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01"])),
    ],
    ids=["text", "category", "object", "nullable", "dates"],
)
def test_labels_keep_their_type_through_a_file(labels, tmp_path):
    y = labels[(X[:40, 0] > 0).astype(int)]
    Classifier(hidden=(), members=2, random_state=0).fit(X[:40], y).save(tmp_path / "model")
    assert list(load(tmp_path / "model").predict([[-2, 0], [2, 0]])) == list(labels)


def test_a_class_of_one_row_has_a_small_probability():
    y = ["rare", *np.where(X[1:100, 0] > 0, "up", "down")]
    probabilities = Classifier(hidden=(), random_state=0).fit(X[:100], y).predict_proba(X[100:200])
    assert 1e-4 < probabilities[:, 1].mean() < 0.05


def test_a_lookup_table_is_learned_from_its_repeats():
    codes = np.arange(600) % 60
    table, y = pd.DataFrame({"code": [f"c{code}" for code in codes]}), UNIFORM[codes] > 0.5
    assert (
        log_loss(y, Classifier(hidden=(), random_state=0).fit(table, y).predict_proba(table)) < 0.05
    )


def test_copies_of_noise_are_not_mistaken_for_signal():
    wide, y = X.reshape(200, 30), UNIFORM[:200] > 0.5
    model = Classifier(hidden=(), random_state=0).fit(wide[:50].repeat(3, 0), y[:50].repeat(3))
    assert log_loss(y[50:], model.predict_proba(wide[50:])) < np.log(2) + 0.1


def test_class_weights_in_the_loss_shift_the_odds():
    loss = pw.losses.Categorical(class_weight=[1, 4])
    model = Classifier(loss=loss, hidden=(), epochs=40, random_state=0)
    model.fit(X[:400], expit(3 * X[:400, 0]) > UNIFORM[:400])
    assert model.predict_proba([[0, 0]])[0, 1] > 0.65
