"""Metrics against scikit-learn and direct formulas."""

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.calibration import calibration_curve

from priorwise import losses
from priorwise.errors import DataError
from priorwise.posterior.metrics import summarise
from priorwise.posterior.prediction import prediction


def predict(loss, *shape, target_axes=1):
    generator = torch.Generator().manual_seed(0)
    outputs = torch.randn(4, *shape, generator=generator, dtype=torch.float64)
    p = prediction(outputs + outputs[0], loss, {}, target_axes)
    return p, p.sample(seed=0)[0]


def calibration_error(confidence, correct):
    accuracy, mean_confidence = calibration_curve(correct, confidence, n_bins=15)
    sizes = np.histogram(confidence, np.linspace(0, 1, 16))[0]
    return np.average(abs(accuracy - mean_confidence), weights=sizes[sizes > 0])


def test_classes():
    p, y = predict(losses.Categorical(), 300, 4)
    assert p.metrics(y) == pytest.approx(
        {
            "nll": metrics.log_loss(y, p.probs),
            "accuracy": metrics.accuracy_score(y, p.probs.argmax(1)),
            "calibration_error": calibration_error(p.probs.amax(1), p.labels == y),
        }
    )


def test_one_binary_label():
    p, y = predict(losses.Bernoulli(), 300, 1)
    assert p.metrics(y) == pytest.approx(
        {
            "nll": metrics.log_loss(y, p.probs),
            "accuracy": metrics.accuracy_score(y, p.probs > 0.5),
            "calibration_error": calibration_error(0.5 + abs(p.probs - 0.5), p.labels == y),
        }
    )


def test_accuracy_is_per_label_and_nll_per_row():
    p, y = predict(losses.Bernoulli(), 100, 3, target_axes=2)
    found = p.metrics(y)
    assert found["accuracy"] == pytest.approx(1 - metrics.hamming_loss(y, p.probs > 0.5))
    assert found["nll"] == pytest.approx(-float(p.log_prob(y).mean()))


@pytest.mark.parametrize("loss", [losses.Gaussian(0.5), losses.StudentT(3, 1), losses.Poisson()])
def test_rmse_and_coverage(loss):
    p, y = predict(loss, 300, 2, target_axes=2)
    low, high = p.interval(0.8)
    found = p.metrics(y, level=0.8)
    assert found["rmse"] == pytest.approx(metrics.mean_squared_error(y, p.mean) ** 0.5)
    assert found["coverage"] == pytest.approx(float(((low <= y) & (y <= high)).double().mean()))
    assert found["coverage"] > 0.75


def test_padding_is_left_out():
    padded, y = predict(losses.Categorical(ignore_index=-100), 50, 3, 4, target_axes=2)
    y[:, 2] = y[40:] = -100
    trimmed = prediction(padded.outputs[:, :40, :2], losses.Categorical(), {}, 2)
    assert padded.metrics(y) == pytest.approx(trimmed.metrics(y[:40, :2]))
    with pytest.raises(DataError, match="Every target is padding"):
        padded.metrics(torch.full_like(y, -100))


def test_uneven_batches_give_the_figures_of_the_whole():
    p, y = predict(losses.Categorical(), 100, 4)
    batches = [
        prediction(p.outputs[:, rows], losses.Categorical(), {}, 1).scores(y[rows], 0.9)
        for rows in (slice(7), slice(7, None))
    ]
    assert summarise(batches) == pytest.approx(p.metrics(y))
