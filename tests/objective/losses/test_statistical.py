"""The zero-inflated, ordinal and censored likelihoods: their values, and fits that use them."""

import numpy as np
import pytest
import torch
from problems import fit
from scipy import special, stats
from torch import distributions as d
from torch import nn

import priorwise as pw
from priorwise import losses
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.exact import sampling
from priorwise.posterior.prediction import prediction

OUTPUT = torch.tensor([-1.0, 0.0, 0.5, 2.0], dtype=torch.float64)


def test_zero_inflated_values_moments_and_intervals():
    loss, y = losses.ZeroInflated(losses.NegativeBinomial(2.0), 0.3), torch.tensor([0, 3, 0, 9])
    counts = np.arange(400)[:, None]
    masses = 0.7 * stats.nbinom(2, 2 / (2 + OUTPUT.exp())).pmf(counts) + 0.3 * (counts == 0)
    assert loss(OUTPUT, y).numpy() == pytest.approx(-np.log(masses[y, range(4)]))
    found, mean = prediction(OUTPUT[None], loss, {}, 1), (masses * counts).sum(0)
    assert found.mean.numpy() == pytest.approx(mean)
    assert found.std.numpy() ** 2 == pytest.approx((masses * (counts - mean) ** 2).sum(0))
    assert np.array_equal(found.quantile(0.9), (masses.cumsum(0) < 0.9).sum(0))
    zeros = (found.sample(4_000, seed=0) == 0).double().mean(0)
    assert zeros.numpy() == pytest.approx(masses[0], abs=0.03)


def test_ordinal_values():
    learned = {"first_cutpoint": torch.tensor(-1.0), "log_gaps": torch.tensor([0.5, 2.0]).log()}
    below = special.expit(np.array([-np.inf, -1, -0.5, 1.5, np.inf]) - OUTPUT.numpy()[:, None])
    found = losses.Ordinal(4)(OUTPUT, torch.arange(4), **learned)
    assert found.numpy() == pytest.approx(-np.log(np.diff(below).diagonal()))
    far = losses.Ordinal(4)(torch.tensor([-200.0]), torch.tensor([2]), **learned)
    assert far.item() == pytest.approx(199.5 - np.log(1 - np.exp(-2)))


@pytest.mark.parametrize(
    ("inner", "twin"),
    [
        (losses.Gaussian(0.1), lambda o: stats.norm(o, 0.1)),
        (losses.Laplace(0.5), lambda o: stats.laplace(o, 0.5)),
        (
            losses.FromDistribution(lambda o: d.Weibull(o.exp(), 2.0)),
            lambda o: stats.weibull_min(2, scale=np.exp(o)),
        ),
        (losses.FromDistribution(lambda o: d.Cauchy(o, 2.0)), lambda o: stats.cauchy(o, 2)),
    ],
)
def test_censored_values(inner, twin):
    y, exact = torch.tensor([3.0, 1.0, 0.2, 0.2]).double(), twin(OUTPUT.numpy())
    expected = [exact.logsf(3)[0], exact.logpdf(1)[1], *exact.logcdf(0.2)[2:]]
    with_status = torch.stack([y, torch.tensor([0, 1, -1, -1])], 1)
    assert -losses.Censored(inner)(OUTPUT, with_status) == pytest.approx(expected)
    assert -losses.Censored(inner, 0.2, 3.0)(OUTPUT, y) == pytest.approx(expected)


def simulated(name, score):
    if name == "overdispersed":
        return losses.NegativeBinomial(), d.NegativeBinomial(2.0, logits=score).sample()
    if name == "zeros":
        return losses.ZeroInflated(), torch.poisson((1 + score).exp()) * (
            torch.rand(len(score)) > 0.3
        )
    if name == "ordinal":
        latent = score + torch.rand(len(score)).logit()
        return losses.Ordinal(4), torch.bucketize(latent, torch.tensor([-1.0, 0.0, 2.0]))
    latent = score + 0.5 * torch.randn(len(score))
    if name == "tobit":
        return losses.Censored(lower=0.0), latent.clamp(min=0)
    limit = torch.randn(len(score))
    return losses.Censored(), torch.stack([latent.minimum(limit), latent < limit], 1)


@pytest.mark.parametrize("name", ["overdispersed", "zeros", "ordinal", "tobit", "survival"])
def test_a_fit_finds_the_slope_and_survives_a_file(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_DRAWS", 1_024)
    torch.manual_seed(0)
    x = torch.randn(200, 1)
    loss, y = simulated(name, 0.8 * x[:, 0])
    model = nn.Linear(1, 1, bias=name != "ordinal")
    posterior = fit(model, (x, y), loss=loss)
    assert abs(posterior.mean["weight"] - 0.8) < 3 * posterior.std["weight"] < 0.5
    posterior.save(tmp_path / "file")
    assert pw.load(tmp_path / "file", model).evaluate((x, y), 8) == posterior.evaluate((x, y), 8)


@pytest.mark.parametrize(
    ("loss", "y", "error", "message"),
    [
        (losses.NegativeBinomial(), [0.5, 1, 2], DataError, "not a count"),
        (losses.ZeroInflated(probability="input"), [0, 1, 2], ModelError, "two outputs"),
        (losses.Ordinal(3), [1, 2, 3], DataError, "from 0 to 2"),
        (losses.Censored(), [0.5, 1, 2], DataError, "two columns"),
        (losses.Censored(), [[0.5, 2.0]] * 3, DataError, "status 2"),
        (losses.Censored(losses.StudentT(), lower=0), [0.5, 1, 2], ObjectiveError, "cdf"),
    ],
)
def test_refusals(loss, y, error, message):
    with pytest.raises(error, match=message):
        fit(nn.Linear(1, 1), (torch.randn(3, 1), torch.tensor(y)), loss=loss)
