"""Bad settings, models and targets are refused before training, with the cause."""

import pytest
import torch
from torch import distributions as d
from torch import nn

import priorwise as pw
from priorwise import losses
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.objective.losses import as_loss

REAL = torch.linspace(-1, 1, 12)
LABELS = torch.arange(12) % 2


def fit(width, target, loss):
    model = nn.Linear(1, width)
    return pw.fit(model, (REAL[:, None], target), loss=loss, epochs=0, progress=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: losses.BetaRobust(losses.Gaussian(), beta=1), "beta must be above 1"),
        (lambda: losses.GammaRobust(losses.Gaussian(), gamma=0.5), "gamma must be above 1"),
        (lambda: losses.GammaRobust(losses.Gaussian(), gamma=float("nan")), "finite"),
        (lambda: losses.BetaRobust(nn.MSELoss(), beta=1.2), "needs a likelihood"),
        (lambda: losses.Gaussian(noise=0), "noise must be a finite number above 0"),
        (lambda: losses.Laplace(noise=[1, -1]), "noise must be a finite number above 0"),
        (lambda: losses.Gaussian(noise="learned"), "None to learn it"),
        (lambda: losses.StudentT(df=0), "df must be"),
        (lambda: losses.Categorical([1, 2]), "class_weight="),
        (lambda: losses.Categorical(class_weight=2), "one number per class"),
        (lambda: losses.Categorical(class_weight={0: 1, 1: 2}), "in a list"),
        (lambda: losses.Categorical(class_weight=[0, 0]), "at least one number above 0"),
        (lambda: losses.Categorical(ignore_index="pad"), "must be an int"),
        (lambda: losses.Bernoulli(pos_weight=-1), "pos_weight must be"),
        (lambda: losses.FromDistribution(d.Normal(0, 1)), "not a function"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ObjectiveError, match=message):
        make()


@pytest.mark.parametrize(
    ("width", "target", "loss", "message"),
    [
        (1, LABELS - 1, losses.Poisson(), "-1 is not a count"),
        (1, LABELS / 2, losses.GammaRobust(losses.Poisson(), 1.2), "0.5 is not a count"),
        (1, 2 * LABELS - 1, losses.Bernoulli(), "-1 is neither 0 nor 1"),
        (1, LABELS / 2, losses.Bernoulli(), "soft labels"),
        (2, LABELS, losses.Bernoulli(), "one logit per label"),
        (2, -100 * LABELS, losses.Categorical(), r"ignore_index=-100"),
        (2, 2 * LABELS, losses.BetaRobust(losses.Categorical(), 1.2), "out of range"),
        (2, REAL, losses.Gaussian(), "or two with noise='input'"),
        (4, REAL, losses.StudentT(noise="input"), "two outputs per target"),
        (1, REAL, losses.FromDistribution(lambda o: d.LogNormal(o, 1)), "-1 is impossible"),
        (1, REAL, lambda output, target: (output - target) ** 2, "every output with every target"),
    ],
)
def test_bad_targets(width, target, loss, message):
    with pytest.raises(DataError, match=message):
        fit(width, target, loss)


def robust(function):
    return losses.BetaRobust(losses.FromDistribution(function), 1.5)


@pytest.mark.parametrize(
    ("width", "target", "loss", "message"),
    [
        (1, REAL, nn.MSELoss(), "reduction='none'"),
        (1, REAL, nn.MSELoss(reduction="sum"), "reduction='none'"),
        (1, REAL, losses.Gaussian, "is a class"),
        (1, REAL, "mse", "not a loss"),
        (1, REAL, lambda output: d.Normal(output, 1), "FromDistribution"),
        (1, REAL, lambda output, target: output[:, 0] > target, "no gradient"),
        (1, REAL, losses.FromDistribution(torch.exp), "not a torch distribution"),
        (1, REAL, losses.FromDistribution(lambda o: d.Normal(0, -o.exp())), "parameter's range"),
        (1, REAL, losses.FromDistribution(lambda o: d.Normal(o.sum(), 1)), "first axis"),
        (1, REAL, losses.Gaussian([1, 2]), "2 values, but the model has 1"),
        (3, LABELS, losses.Categorical(class_weight=[1, 2]), "2 values, but the model has 3"),
        (1, LABELS, losses.Bernoulli([1, 2]), "2 values, but the model has 1"),
        (1, LABELS, None, "Bernoulli.*Poisson"),
        (2, torch.stack([LABELS, 1 - LABELS], 1), None, "Bernoulli.*Poisson"),
        (1, LABELS, robust(lambda o: d.Geometric(logits=o)), "define log_power_integral"),
        (1, REAL + 2, robust(lambda o: d.Gamma(0.2, o.exp())), "no finite integral"),
        (2, torch.ones(12, 2), losses.BetaRobust(losses.Bernoulli(2), 1.2), "sample_weight"),
        (1, REAL + 99, robust(lambda o: d.Normal(o, 1.0)), "Standardise the targets"),
        (500, torch.ones(12, 500), losses.GammaRobust(losses.Bernoulli(), 1.5), r"1 \+ 0.003"),
    ],
)
def test_bad_losses(width, target, loss, message):
    with pytest.raises(ObjectiveError, match=message):
        fit(width, target, loss)


@pytest.mark.parametrize(
    ("loss", "link", "width", "message"),
    [
        (losses.Categorical(), nn.Softmax(-1), 2, "Remove the final softmax"),
        (losses.Categorical(), nn.Identity(), 1, "Bernoulli"),
        (losses.Categorical(dim=2), nn.Identity(), 2, "not an axis of classes"),
        (losses.Bernoulli(), nn.Sequential(nn.Sigmoid(), nn.Flatten(0)), 1, "final sigmoid"),
        (losses.Poisson(), nn.Softplus(), 1, "needs their logs"),
        (losses.Gaussian("input"), nn.Identity(), 1, "Double the last layer"),
    ],
)
def test_bad_outputs(loss, link, width, message):
    with pytest.raises(ModelError, match=message):
        loss.start(link(nn.Linear(1, width)(REAL[:, None])), LABELS)


def test_logits_between_0_and_1_are_not_taken_for_probabilities():
    logits = 0.5 + torch.zeros(12, requires_grad=True)
    assert losses.Bernoulli().start(logits, LABELS) == {}


def test_a_sum_does_not_hide_a_loss_that_broadcasts():
    output, target = torch.arange(5.0)[:, None], torch.arange(5.0).flip(0)
    with pytest.raises(DataError, match="every output with every target"):
        as_loss(lambda o, y: (o - y).square().sum(-1)).start(output, target)
    for sound in (
        lambda o, y: (o[:, 0] - y).square(),
        lambda o, y: (o.flatten().exp() * (y.flatten() >= y.view(-1, 1))).sum(1).log(),  # as Cox's
    ):
        assert as_loss(sound).start(output, target) == {}
