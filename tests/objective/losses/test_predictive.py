"""`Predictive`, whose gradient is held to autograd's, and label smoothing."""

import math
import pickle

import pytest
import torch
from problems import blobs, fit, job_of, mlp
from torch import nn
from torch.func import functional_call

import priorwise as pw
from priorwise.engine.step import Step
from priorwise.errors import ObjectiveError
from priorwise.objective.losses import Categorical, GammaRobust, Gaussian, Predictive


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize("layer", [nn.Tanh, lambda: nn.LayerNorm(5)])
def test_the_gradient_is_that_of_the_mixtures_nll(members, layer):
    model = nn.Sequential(nn.Linear(4, 5), layer(), nn.Linear(5, 3)).double()
    options = {"family": "gaussian", "draws": 4, "init_sigma": 0.5, "members": members}
    job = job_of(
        model, blobs(12), loss=Predictive(Categorical()), sample_weight=torch.rand(12), **options
    )
    step, batch = Step(job), job.info.batch
    layout = step.states[0].buffers.layout
    drawn = step.weights[0].flatten(0, 1).clone().requires_grad_()
    views = layout.views(drawn)
    outputs = [
        functional_call(model, {name: each[k] for name, each in views.items()}, batch.args)
        for k in range(len(drawn))
    ]
    probs = torch.stack(outputs).softmax(-1).mean(0)
    expected = -len(drawn) * probs[range(12), batch.target].log() @ batch.weight
    expected.backward()
    assert step.backward(batch) == pytest.approx(expected.item())
    torch.testing.assert_close(step.gradients[0].flatten(0, 1), drawn.grad)


def two_regimes(rows):
    x = torch.randn(rows, 1)
    return x, 2 * x[:, 0] * torch.randn(rows).sign() + 0.3 * torch.randn(rows)


def line(rows):
    x = torch.randn(rows, 1)
    return x, x[:, 0] + 0.5 * torch.randn(rows)


@pytest.mark.parametrize("family", ["gaussian", pw.Particles(16)])
@pytest.mark.parametrize(("problem", "gains"), [(two_regimes, (0.3, 2)), (line, (-0.02, 0.02))])
def test_it_beats_bayes_only_where_the_model_is_wrong(family, problem, gains):
    data, (x, y) = problem(512), problem(4000)
    slope = torch.linalg.lstsq(data[0], data[1][:, None]).solution[0, 0]
    noise = (data[1] - slope * data[0][:, 0]).std()  # with so many rows, Bayes is this plug-in
    bayes = float(((y - slope * x[:, 0]) / noise).square().mean() / 2 + noise.log())
    epochs = 150 if family == "gaussian" else 600
    posterior = fit(
        nn.Linear(1, 1), data, loss=Predictive(Gaussian()), family=family, epochs=epochs
    )
    gain = bayes + math.log(math.tau) / 2 - posterior.evaluate((x, y))["nll"]
    assert gains[0] < gain < gains[1]


def test_it_validates_sweeps_and_is_saved(tmp_path):
    loss, model = Predictive(Categorical()), mlp(4, 6, 3)
    options = {"loss": loss, "family": "gaussian", "epochs": 150, "seed": 0, "progress": False}
    swept = pw.sweep(model, blobs(), validation=blobs(seed=1), factors=[0.1, 1], **options)
    assert swept.best.evaluate(blobs(seed=2))["accuracy"] > 0.8
    swept.best.save(tmp_path / "saved")
    assert pw.load(tmp_path / "saved", model).loss == pickle.loads(pickle.dumps(loss)) == loss


def test_refusals():
    for inner in (
        Categorical(class_weight=[1, 2]),
        GammaRobust(Gaussian(), 1.2),
        Predictive(Gaussian()),
    ):
        with pytest.raises(ObjectiveError, match="needs a negative log-likelihood"):
            Predictive(inner)
    with pytest.raises(ObjectiveError, match="only one"):
        fit(mlp(4, 3), blobs(), loss=Predictive(Categorical()), family="gaussian", draws=1)
    with pytest.raises(ObjectiveError, match="label_smoothing must be"):
        Categorical(label_smoothing=1)
    with pytest.raises(ObjectiveError, match="would ignore label_smoothing"):
        GammaRobust(Categorical(label_smoothing=0.1), 1.5)


def test_label_smoothing_is_the_cross_entropy_with_a_spread_label():
    output, labels = torch.randn(6, 3), torch.tensor([0, 1, 2, -1, 1, 0])
    loss = Categorical(class_weight=[1, 2, 3], ignore_index=-1, label_smoothing=0.3)
    spread = (0.7 * torch.eye(3)[labels] + 0.1) * torch.tensor([1, 2, 3]) * (labels >= 0)[:, None]
    torch.testing.assert_close(loss(output, labels), -(spread * output.log_softmax(1)).sum(1))

    x, labels = torch.eye(3).repeat(50, 1), torch.arange(3).repeat(50)
    loss = Categorical(label_smoothing=0.3)
    posterior = fit(nn.Linear(3, 3), (x, labels), loss=loss, family="dirac", factor=0, epochs=100)
    torch.testing.assert_close(posterior.predict(x[:3]).probs, 0.7 * x[:3] + 0.1, atol=0.01, rtol=0)
    assert not loss.is_log_loss
