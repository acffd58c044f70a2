"""Each loss through `fit`, `save` and `load`."""

import numpy as np
import pytest
import torch
from objective.losses.catalogue import BUILT_IN, LIKELIHOODS, over
from torch import nn
from torch.testing import assert_close

import priorwise as pw
from priorwise import losses
from priorwise.errors import FileError, ObjectiveError


def line(inputs, outputs, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Linear(inputs, outputs).double()


def inputs(rows):
    return torch.randn(rows, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def fit(model, data, loss, epochs=300, **options):
    options = {"family": "dirac", "batch_size": 10_000, "seed": 0, "progress": False} | options
    return pw.fit(model, data, loss=loss, epochs=epochs, **options)


def simulated(case, rows):
    x, truth = inputs(rows), line(1, case.width, seed=1).requires_grad_(False)
    return x, case.targets(truth(x)), truth


def assert_recovered(case, loss):
    x, y, truth = simulated(case, 2_500)
    posterior = fit(line(1, case.width), (x, y), loss)
    for name, expected in truth.named_parameters():
        error = posterior.mean[name] - expected
        if isinstance(case.loss, losses.Categorical):  # logits are known up to a shift
            error = error - error.mean(0)
        assert error.abs().max() < 0.15
    for name, expected in case.learned().items():
        assert_close(
            posterior.learned[name], expected, rtol=0, atol=0.3 if name == "log_df" else 0.1
        )


@over(BUILT_IN | {"gamma": LIKELIHOODS["gamma"]})
def test_a_likelihood_recovers_its_parameters(case):
    assert_recovered(case, case.loss)


@over(
    {name: BUILT_IN[name] for name in ["categorical", "bernoulli", "gaussian-learned", "t-input"]}
)
@pytest.mark.parametrize("robust", [losses.BetaRobust, losses.GammaRobust])
def test_a_robust_loss_recovers_them_too(case, robust):
    assert_recovered(case, robust(case.loss, 1.3))


@pytest.mark.parametrize("robust", [losses.BetaRobust, losses.GammaRobust])
@pytest.mark.parametrize("distance", [10, 1e6])
def test_a_robust_loss_learns_the_noise_of_the_inliers(robust, distance):
    x = inputs(400)
    y = 2 * x[:, 0] + torch.as_tensor(np.random.default_rng(0).normal(0, 0.3, 400))
    y[:40] += distance
    posterior = fit(line(1, 1), (x, y), robust(losses.Gaussian(), 1.3), family="gaussian")
    assert float(posterior.learned["log_noise"].exp()) == pytest.approx(0.3, rel=0.15)
    assert float(posterior.mean["weight"]) == pytest.approx(2, abs=0.06)
    assert abs(float(posterior.mean["bias"])) < 0.06


def test_a_robust_poisson_loss_ignores_bursts():
    x = inputs(300)
    y = torch.as_tensor(np.random.default_rng(0).poisson((1 + x[:, 0] / 2).exp()))
    y[:30] += 60
    robust = fit(line(1, 1), (x, y), losses.GammaRobust(losses.Poisson(), 1.3))
    assert float(robust.mean["bias"]) == pytest.approx(1, abs=0.1)
    assert fit(line(1, 1), (x, y), losses.Poisson()).mean["bias"] > 2


def test_a_function_fits_a_quantile_and_invents_no_likelihood():
    def pinball(output, target):
        error = target - output.squeeze(-1)
        return torch.maximum(0.8 * error, -0.2 * error)

    x = inputs(1_000)
    y = x[:, 0] + torch.as_tensor(np.random.default_rng(0).normal(size=1_000))
    posterior = fit(line(1, 1), (x, y), pinball, validation=(x, y))
    predicted = posterior.predict(x)
    assert float((y < predicted.mean).double().mean()) == pytest.approx(0.8, abs=0.02)
    expected = float(pinball(predicted.mean, y).mean())
    assert posterior.evaluate((x, y)) == {"loss": pytest.approx(expected)}
    with pytest.raises(ObjectiveError, match="pinball is not a likelihood"):
        predicted.interval()


def test_a_torch_loss_module_trains_like_its_likelihood():
    x, y, _ = simulated(BUILT_IN["categorical"], 50)
    ours, torchs = (
        fit(line(1, 4), (x, y), loss, epochs=20, factor=1)
        for loss in (losses.Categorical(), nn.CrossEntropyLoss(reduction="none"))
    )
    assert_close(ours.mean, torchs.mean)


def test_a_sample_weight_counts_a_row_that_many_times():
    x, y, _ = simulated(BUILT_IN["poisson"], 30)
    times = torch.arange(30) % 3
    weighted = fit(line(1, 2), (x, y), losses.Poisson(), epochs=50, sample_weight=times)
    repeated = [values.repeat_interleave(times, 0) for values in (x, y)]
    assert_close(weighted.mean, fit(line(1, 2), repeated, losses.Poisson(), epochs=50).mean)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: losses.BetaRobust(x, 1.3)])
@pytest.mark.parametrize(
    ("unweighted", "weighted", "width"),
    [
        (losses.Categorical(), losses.Categorical(class_weight=[1, 3]), 2),
        (losses.Bernoulli(), losses.Bernoulli(pos_weight=3), 1),
    ],
)
def test_class_weights_equal_the_matching_sample_weights(form, unweighted, weighted, width):
    x, y = inputs(40), torch.arange(40) % 2
    # The default prior is on weights for standardised data, and sample weights enter those units.
    options = {"family": "gaussian", "epochs": 20, "penalty": pw.KL(pw.FanIn())}
    by_class = fit(line(1, width), (x, y), form(weighted), **options)
    by_row = fit(line(1, width), (x, y), form(unweighted), sample_weight=1 + 2 * y, **options)
    assert_close((by_class.mean, by_class.std), (by_row.mean, by_row.std))
    assert by_class.evaluate((x, y)) == pytest.approx(by_row.evaluate((x, y)))


def assert_round_trip(case, loss, path, /, **again):
    x, y, _ = simulated(case, 20)
    posterior = fit(line(1, case.width), (x, y), loss, epochs=2)
    posterior.save(path)
    loaded = pw.load(path, line(1, case.width), **again)
    assert loaded.evaluate((x, y)) == posterior.evaluate((x, y))
    return loaded


@over(BUILT_IN)
def test_a_built_in_loss_survives_a_file(case, tmp_path):
    for loss in case.loss, losses.BetaRobust(case.loss, 1.2), losses.GammaRobust(case.loss, 1.2):
        assert assert_round_trip(case, loss, tmp_path / "fit").loss == loss


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("categorical", losses.Categorical(class_weight=np.arange(4), ignore_index=-100)),
        ("bernoulli", losses.Bernoulli(torch.tensor([2, 3]))),
    ],
)
def test_class_weights_survive_a_file(name, loss, tmp_path):
    assert assert_round_trip(BUILT_IN[name], loss, tmp_path / "fit").loss == loss


@pytest.mark.parametrize(
    "loss",
    [
        nn.HuberLoss(reduction="none"),
        LIKELIHOODS["gumbel"].loss,
        losses.GammaRobust(LIKELIHOODS["gumbel"].loss, 1.2),
    ],
)
def test_a_loss_with_code_must_be_passed_again(loss, tmp_path):
    assert_round_trip(LIKELIHOODS["gumbel"], loss, tmp_path / "fit", loss=loss)
    with pytest.raises(FileError, match="Pass it again"):
        pw.load(tmp_path / "fit", line(1, 2))
