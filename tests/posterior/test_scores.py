"""The scores that users compare on, against SciPy and scikit-learn, and a user's own label loss."""

import numpy as np
import pytest
import torch
from problems import blobs, fit, mlp
from scipy import integrate, stats
from sklearn import metrics
from torch import nn
from torch.nn import functional

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.objective import losses
from priorwise.posterior.prediction import prediction


@pytest.mark.parametrize(
    ("loss", "twin"),
    [
        (losses.Gaussian(0.5), lambda output: stats.norm(output, 0.5)),
        (losses.StudentT(3, 2.0), lambda output: stats.t(3, output, 2)),
    ],
)
@pytest.mark.parametrize("y", [0.3, -2.0, 500.0])
def test_crps_and_width_of_a_mixture(loss, twin, y):
    outputs = torch.randn(4, 1)
    p, cdf = prediction(outputs, loss, {}, 1), twin(outputs[:, 0].numpy()).cdf
    grid = y + np.sinh(np.linspace(-8, 8, 200_000))
    squares = (cdf(grid[:, None]).mean(1) - (grid >= y)) ** 2
    found, (low, high) = p.metrics([y], level=0.8, full=True), p.interval(0.8)
    assert found["crps"] == pytest.approx(integrate.trapezoid(squares, grid), rel=5e-3)
    assert found["width"] == pytest.approx(float(high - low))


@pytest.mark.parametrize(("rate", "y"), [(0.1, 0), (2.0, 5), (300.0, 280)])
def test_crps_of_counts(rate, y):
    counts = np.arange(1000)
    expected = ((stats.poisson(rate).cdf(counts) - (counts >= y)) ** 2).sum()
    p = prediction(torch.tensor([[rate]]).log(), losses.Poisson(), {}, 1)
    assert p.metrics([y], full=True)["crps"] == pytest.approx(expected, rel=0.01)


def test_a_linearised_posterior_has_the_gaussians_crps():
    x = torch.randn(40, 2)
    y = 50 * x + torch.randn(40, 2)
    posterior = fit(mlp(2, 4, 2), (x, y), family="linearised", epochs=20)
    p = posterior.predict(x)
    z, sd = ((y - p.mean) / p.std).numpy(), p.std.numpy()
    expected = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    assert posterior.evaluate((x, y), batch_size=16, full=True)["crps"] == pytest.approx(
        expected.mean(), 5e-3
    )
    assert posterior.calibrate((x, y)).evaluate((x, y))["coverage"] == pytest.approx(37 / 40)


def test_brier_scores():
    labels = torch.randint(3, (50,))
    p = prediction(torch.randn(4, 50, 3), losses.Categorical(), {}, 1)
    expected = (p.probs - torch.eye(3)[labels]).square().sum(1).mean()
    assert p.metrics(labels, full=True)["brier"] == pytest.approx(float(expected))
    p = prediction(torch.randn(4, 50), losses.Bernoulli(), {}, 1)
    expected = metrics.brier_score_loss(labels % 2, p.probs)
    assert p.metrics(labels % 2, full=True)["brier"] == pytest.approx(expected)


def test_the_nll_of_a_token_leaves_padding_out():
    labels = torch.randint(-1, 5, (10, 7))
    p = prediction(torch.randn(3, 10, 7, 5), losses.Categorical(ignore_index=-1), {}, 2)
    expected = functional.nll_loss(p.probs.log().mT, labels, ignore_index=-1)
    assert p.metrics(labels, full=True)["nll_per_token"] == pytest.approx(float(expected))


def test_risk_against_coverage_shares_the_risk_of_ties():
    p = prediction(torch.tensor([[1.0, 3.0, 2.0, -2.0]]), losses.Bernoulli(), {}, 1)
    y = torch.tensor([0, 1, 1, 1])
    kept, risk = p.risk_coverage(y)
    assert kept.tolist() == [0.25, 0.5, 0.75, 1]
    assert risk.tolist() == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])
    assert p.metrics(y, full=True)["aurc"] == pytest.approx(float(risk.mean()))
    np.testing.assert_allclose(pw.plots.plot_risk_coverage(p, y).axes[0].lines[1].get_ydata(), risk)


def test_auroc_is_scikit_learns():
    familiar, strange = (
        prediction((size * torch.randn(1, rows)).round(), losses.Bernoulli(), {}, 1)
        for size, rows in ((3, 40), (1, 25))
    )
    doubts = torch.cat([familiar.entropy, strange.entropy])
    expected = metrics.roc_auc_score([0] * 40 + [1] * 25, doubts)
    assert familiar.auroc(strange) == pytest.approx(expected)
    assert familiar.auroc(strange, by="model_entropy") == pytest.approx(0.5, abs=0.2)
    assert pw.plots.plot_roc(familiar, strange).axes[0].get_title() == f"AUROC {expected:.3f}"


def focal(output, labels):
    costs = functional.cross_entropy(output, labels, reduction="none")
    return (1 - (-costs).exp()) ** 2 * costs


def test_a_label_loss_of_the_users_own_keeps_its_probabilities(tmp_path):
    (x, labels), model = blobs(), mlp(4, 3)
    fit(model, (x, labels), loss=focal, family="gaussian", epochs=30).save(tmp_path / "saved")
    posterior = pw.load(tmp_path / "saved", model, loss=focal)
    p = posterior.predict(x)
    torch.testing.assert_close(p.probs, p.outputs.softmax(-1).mean(0))
    torch.testing.assert_close(p.mean, p.outputs.mean(0))
    assert p.metrics(labels)["accuracy"] == pytest.approx(
        float((p.labels == labels).float().mean())
    )
    assert posterior.calibrate((x, labels)).evaluate((x, labels))["coverage"] == pytest.approx(
        88 / 96
    )


def own(function, outputs, target_axes=1):
    return prediction(outputs, losses.as_loss(function), {}, target_axes)


def test_only_losses_that_read_logits_imply_probabilities():
    z, each = torch.randn(2, 6, 4, 3), {"reduction": "none"}
    found = own(nn.CrossEntropyLoss(**each), z, 2).probs
    torch.testing.assert_close(found, z.softmax(2).mean(0).mT)
    logs = z[:, :, 0].log_softmax(-1)
    torch.testing.assert_close(own(nn.NLLLoss(**each), logs).probs, logs.exp().mean(0))
    weighted = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0), **each)
    found = own(weighted, z[:, :, 0, :1]).probs
    torch.testing.assert_close(found, z[:, :, 0, 0].sigmoid().mean(0))

    def of_three_guesses(output, y):
        return (output - y[:, None]).abs()

    one = z[:, :, 0, 0]
    others = [(nn.MSELoss(**each), one), (nn.L1Loss(**each), one), (of_three_guesses, z[:, :, 0])]
    others += [(nn.BCELoss(**each), one.sigmoid()), (nn.PoissonNLLLoss(**each), one)]
    for function, outputs in others:
        with pytest.raises(ObjectiveError, match="predicts no classes"):
            _ = own(function, outputs).probs
