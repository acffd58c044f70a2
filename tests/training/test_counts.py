"""Default fits of counts that are large, rare, overdispersed, or have an exposure."""

import math

import numpy as np
import pytest
import torch
from problems import mlp
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise import losses


def fit(model, data, loss=None, **options):
    options = {"seed": 0, "progress": False, "epochs": 300} | options
    return pw.fit(model, data, loss=loss or losses.Poisson(), **options)


def counts(rows, level, concentration=None, seed=0):
    """The inputs, the counts, and their true law."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 3))
    mean, size = np.exp(level + 0.3 * x[:, 0]), concentration
    law = stats.nbinom(size, size / (size + mean)) if size else stats.poisson(mean)
    return torch.tensor(x).float(), torch.tensor(law.rvs(random_state=generator)).float(), law


def prior(posterior, name):
    site = next(site for q in posterior.blocks for site in q.sites if site.name == name)
    return site.centre, site.spread


def brief(model, data, loss=None, **options):
    return fit(model, data, loss, **{"family": "gaussian", "epochs": 1} | options)


@pytest.mark.parametrize("level", [3.0, 12.0])
def test_few_rows_predict_as_well_at_any_level(level):
    torch.manual_seed(0)
    posterior = fit(mlp(3, 30, 1), counts(40, level, 30.0)[:2], losses.NegativeBinomial())
    x, y, law = counts(500, level, 30.0, seed=1)
    scores = posterior.evaluate((x, y))
    assert scores["nll"] < -law.logpmf(y).mean() + 0.3
    assert scores["rmse"] < y.std()


def test_a_poisson_fit_covers_overdispersed_counts_and_remembers_it(tmp_path):
    torch.manual_seed(0)
    posterior = fit(model := mlp(3, 30, 1), counts(300, 7.0, 10.0)[:2])
    x, y, law = counts(500, 7.0, 10.0, seed=1)
    scores = posterior.evaluate((x, y))
    assert 0.85 < scores["coverage"] < 0.97
    assert scores["nll"] < -law.logpmf(y).mean() + 0.1
    draws = posterior.predict(x[:1]).sample(2_000)
    assert float(draws.std()) == pytest.approx(law.std()[0], rel=0.4)
    posterior.save(tmp_path / "counts")
    assert pw.load(tmp_path / "counts", model).evaluate((x, y)) == pytest.approx(scores)
    again = pw.fit(posterior, counts(300, 7.0, 10.0, seed=2)[:2], seed=0, progress=False)
    assert again.evaluate((x, y))["nll"] < -law.logpmf(y).mean() + 0.1


def test_poisson_counts_stay_poisson():
    torch.manual_seed(0)
    assert "concentration" not in str(fit(mlp(3, 30, 1), counts(300, 1.0)[:2]))


def test_a_negative_binomial_regression_of_large_counts_finds_the_truth():
    posterior = fit(nn.Linear(3, 1), counts(400, 8.5, 15.0)[:2], losses.NegativeBinomial())
    assert float(posterior.mean["bias"]) == pytest.approx(8.5, abs=0.05)
    assert posterior.mean["weight"][0].tolist() == pytest.approx([0.3, 0, 0], abs=0.05)


class WithExposure(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = mlp(3, 8, 1)

    def forward(self, x, exposure):
        return self.rate(x).squeeze(-1) + exposure.log()


def test_the_level_is_that_of_the_rate_under_an_exposure():
    torch.manual_seed(0)
    exposure = torch.randint(10, 10**5, (200,))
    data = (torch.randn(200, 3), exposure), torch.poisson(0.01 * exposure)
    assert prior(brief(WithExposure(), data), "rate.2.bias")[0] == pytest.approx(-4.6, abs=0.05)


@pytest.mark.parametrize("through_a_loader", [False, True])
def test_each_column_starts_at_its_own_level(through_a_loader):
    x, small, _ = counts(200, -1.0)
    data = x, torch.stack([small, counts(200, 9.0)[1]], 1)
    given = DataLoader(TensorDataset(*data), 64) if through_a_loader else data
    levels = brief(mlp(3, 8, 2), given).mean["2.bias"]
    assert levels.tolist() == pytest.approx(data[1].mean(0).log().tolist(), abs=0.2)


def test_the_logits_of_extra_zeros_start_at_zero():
    loss = losses.ZeroInflated(probability="input")
    levels = brief(mlp(3, 8, 2), counts(200, 6.0)[:2], loss).mean["2.bias"]
    assert levels.tolist() == pytest.approx([6.0, 0.0], abs=0.2)


def test_wild_counts_and_rows_of_no_weight_do_not_move_the_level():
    x, y, _ = counts(200, 2.0)
    y[:10], y[10:60] = 1e7, 300
    weight = (torch.arange(200) < 10) | (torch.arange(200) >= 60)
    posterior = brief(mlp(3, 8, 1), (x, y), sample_weight=weight.float())
    assert prior(posterior, "2.bias")[0] == pytest.approx(2.0, abs=0.2)


def test_zeros_alone_predict_a_small_rate():
    x = counts(50, 0.0)[0]
    assert brief(mlp(3, 8, 1), (x, torch.zeros(50))).predict(x).mean.max() < 0.1


def test_a_given_prior_stays_where_it_is():
    posterior = brief(mlp(3, 4, 1), counts(50, 6.0)[:2], penalty=pw.KL(pw.FanIn()))
    assert prior(posterior, "2.bias") == (0.0, 1.0)
    assert prior(posterior, "2.weight") == (0.0, 1 / math.sqrt(4))


def test_a_resumed_fit_keeps_its_level(tmp_path):
    model, data = mlp(3, 4, 1), counts(50, 6.0)[:2]
    options = {"epochs": 4, "checkpoint": tmp_path / "run"}
    first = brief(model, data, **options)
    resumed = brief(model, data, resume=True, **options)
    assert prior(resumed, "2.bias") == prior(first, "2.bias")
    assert torch.equal(resumed.mean["2.bias"], first.mean["2.bias"])


@pytest.mark.parametrize("concentration", [0.4, 10.0, 200.0])
def test_laplace_estimates_the_concentration(concentration):
    line = nn.Linear(3, 1)
    line.load_state_dict({"weight": torch.tensor([[0.3, 0, 0]]), "bias": torch.tensor([7.0])})
    data = counts(1_000, 7.0, concentration)[:2]
    learned = pw.laplace(line, data, loss=losses.NegativeBinomial()).learned
    assert float(learned["log_concentration"].exp()) == pytest.approx(concentration, rel=0.2)
