"""A failure keeps its own type and hands back the work so far. A misreading is refused first."""

import os
import random

import numpy as np
import pytest
import torch
from problems import blobs, fit, flat, mlp
from scipy import integrate, stats
from torch import distributions, nn
from torch.utils.data import DataLoader, Dataset

import priorwise as pw
from priorwise.engine.step import Step
from priorwise.errors import DivergenceError, FileError, ModelError, ObjectiveError
from priorwise.objective.distributions import log_power_integral

X, Y = blobs(48)
OPTIONS = {"epochs": 8, "batch_size": 16, "family": "gaussian", "factor": 1}


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Step, "__call__", lambda *_: pytest.fail("training began"))


def after_three_epochs():
    return fit(mlp(4, 8, 3), (X, Y), callbacks=lambda state: state.epoch == 3, **OPTIONS)


def test_a_callbacks_error_stays_its_own():
    def callback(state):
        distributions.Normal(0.0, 3.0 - state.epoch)

    with pytest.raises(ValueError, match="constraint") as caught:
        fit(mlp(4, 8, 3), (X, Y), callbacks=callback, **OPTIONS)
    assert type(caught.value) is ValueError
    posterior = caught.value.posterior
    assert (posterior.record.ending, posterior.record.best_epoch) == ("failed", 3)
    assert torch.equal(flat(posterior.mean), flat(after_three_epochs().mean))


@pytest.mark.parametrize("kind", [KeyError, torch.OutOfMemoryError, OSError])
@pytest.mark.parametrize("place", ["model", "loader"])
def test_a_failure_that_lasts_hands_back_the_posterior(kind, place):
    epochs = []

    def check(here):
        if len(epochs) == 3 and here == place:
            raise kind("it broke")

    class Model(nn.Sequential):
        def forward(self, x):
            check("model")
            return super().forward(x)

    class Rows(Dataset):
        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            check("loader")
            return X[row], Y[row]

    job = Model(*mlp(4, 8, 3)), DataLoader(Rows(), 16)
    expected = fit(*job, callbacks=lambda state: state.epoch == 3, **OPTIONS)
    with pytest.raises(kind, match="it broke") as caught:
        fit(*job, callbacks=epochs.append, **OPTIONS)
    epochs.clear()
    assert torch.equal(caught.value.posterior.predict(X).probs, expected.predict(X).probs)


@pytest.mark.parametrize(("every", "ending"), [(5, "failed"), (None, "completed")])
def test_a_full_disk_hands_back_the_posterior(tmp_path, monkeypatch, every, ending):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    options = {"checkpoint": tmp_path / "run", "checkpoint_every": every, **OPTIONS}
    with pytest.raises(FileError, match="No space left") as caught:
        fit(
            mlp(4, 8, 3),
            (X, Y),
            callbacks=lambda _: monkeypatch.setattr(os, "fsync", full),
            **options,
        )
    assert caught.value.posterior.record.ending == ending


def test_resuming_leaves_the_callers_generators_alone(tmp_path):
    options = {"checkpoint": tmp_path / "run", "resume": True, **OPTIONS}
    fit(mlp(4, 8, 3), (X, Y), callbacks=lambda state: state.epoch == 3, **options)
    model, draws = mlp(4, 8, 3), []
    for resumes in False, True:
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        if resumes:
            fit(model, (X, Y), **options)
        draws.append((random.random(), np.random.rand(), float(torch.rand(()))))
    assert draws[0] == draws[1]


def kl(mu, sigma):
    return (mu**2 + sigma**2) / 2 - sigma.log()


@pytest.mark.parametrize(
    "penalty",
    [
        lambda mu, sigma: kl(mu, sigma).mean(),
        lambda mu, sigma: kl(mu, sigma).sum() / len(mu),
        lambda mu, sigma: (mu**2).mean() + (sigma - sigma.log()).sum(),
        pw.KL(distributions.Normal(0.0, 1.0)) + (lambda mu: mu.abs().mean()),
        {"0": lambda mu, sigma: kl(mu, sigma).mean()},
    ],
)
def test_a_penalty_that_averages_is_refused(penalty, no_training):
    with pytest.raises(ObjectiveError, match="averages over the weights"):
        fit(mlp(4, 8, 3), (X, Y), penalty=penalty)


@pytest.mark.parametrize(
    "term",
    [
        lambda mu: 5 + mu.abs().sum(),
        lambda mu: mu.norm(),
        lambda mu: mu.abs().max(),
        lambda mu: mu.square().sum().log1p(),
        lambda mu: mu.diff().square().sum(),
        lambda mu: (mu - mu.mean()).square().sum(),
    ],
)
def test_other_functions_of_many_weights_are_not(term):
    assert fit(mlp(4, 8, 3), (X, Y), penalty=term, family="dirac", epochs=1).factor == 1


def test_the_class_axis_is_found_or_asked_for():
    torch.manual_seed(0)
    x = torch.randn(40, 3, 5)
    found = fit(nn.Conv1d(3, 3, 1), (x, x.argmax(1)), epochs=30, batch_size=20)
    assert found.loss == pw.losses.Categorical(dim=1)
    assert found.evaluate((x, x.argmax(1)))["accuracy"] > 0.85
    square = x[..., :3], x[..., :3].argmax(1)
    for loss in None, pw.losses.Categorical(ignore_index=-1):
        with pytest.raises(ModelError, match="along axis 1 or 2"):
            fit(nn.Conv1d(3, 3, 1), square, loss=loss)
    for dim in 1, -1:
        assert fit(nn.Conv1d(3, 3, 1), square, loss=pw.losses.Categorical(dim), epochs=1).history


@pytest.mark.parametrize("dtype", [torch.long, torch.bool])
def test_several_yes_or_no_labels_train(dtype):
    data = X, (X[:, :2] > 0).to(dtype)
    posterior = fit(nn.Linear(4, 2), data, epochs=20, batch_size=16)
    assert posterior.loss == pw.losses.Bernoulli()
    assert posterior.evaluate(data)["accuracy"] > 0.85


def test_what_would_be_refused_later_is_refused_first(no_training):
    class Pair(nn.Linear):
        def forward(self, x):
            return super().forward(x).unbind(1)

    loss = pw.losses.FromDistribution(lambda pair: distributions.Normal(pair[0], pair[1].exp()))
    with pytest.raises(ModelError, match="returns a tuple"):
        fit(Pair(4, 2), (X, X[:, 0]), loss=loss)
    with pytest.raises(ObjectiveError, match="needs a score"):
        fit(mlp(4, 3), (X, Y), callbacks=pw.callbacks.EarlyStopping(2))


@pytest.mark.parametrize(
    ("link", "loss"), [(nn.Sigmoid(), pw.losses.Bernoulli()), (nn.Softplus(), pw.losses.Poisson())]
)
def test_a_model_that_applies_the_link_itself_is_refused(link, loss, no_training):
    with pytest.raises(ModelError, match="Remove the final"):
        fit(nn.Sequential(nn.Linear(4, 1), link), (X, (Y > 0).float()), loss=loss)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_integral_that_diverges_is_infinite(dtype):
    """A Weibull density's power 1 + c has an integral if its shape exceeds c / (1 + c)."""
    shapes = torch.tensor([0.2, 0.32, 0.7, 2.0], dtype=dtype)
    found = log_power_integral(distributions.Weibull(torch.ones_like(shapes), shapes), 0.5).exp()
    assert found[:2].isposinf().all()
    for value, shape in zip(found[2:], (0.7, 2.0), strict=True):
        exact = integrate.quad(lambda y, k=shape: stats.weibull_min.pdf(y, k) ** 1.5, 0, np.inf)[0]
        assert float(value) == pytest.approx(exact, rel=1e-2)


@pytest.mark.parametrize("robust", [pw.losses.BetaRobust, pw.losses.GammaRobust])
def test_a_robust_loss_whose_integral_diverges_is_refused(robust, no_training):
    spike = pw.losses.FromDistribution(lambda output: distributions.Weibull(output.exp(), 0.25))
    with pytest.raises(ObjectiveError, match="no finite integral"):
        fit(nn.Linear(4, 1), (X, X[:, 0].exp()), loss=robust(spike, 1.5))


@pytest.mark.parametrize("robust", [pw.losses.BetaRobust, pw.losses.GammaRobust])
def test_an_integral_that_comes_to_diverge_is_named(robust):
    shape = [2.0]
    loss = pw.losses.FromDistribution(lambda output: distributions.Weibull(output.exp(), shape[-1]))
    options = {"loss": robust(loss, 1.5), "callbacks": lambda _: shape.append(0.25), "epochs": 5}
    with pytest.raises(DivergenceError, match="integral of a power"):
        fit(mlp(4, 4, 1), (X, X[:, 0].exp()), **options)
