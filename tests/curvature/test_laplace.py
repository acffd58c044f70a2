"""`pw.laplace` on networks that were trained elsewhere."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.curvature.evidence import Evidence
from priorwise.errors import ObjectiveError
from priorwise.objective.families import Linearised
from priorwise.objective.spectral import SpectralCovariance

close = torch.testing.assert_close


def rows(count, labels=False):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 4, generator=generator)
    y = x[:, :1].sin() + x[:, 1:2] + 0.4 * torch.randn(count, 1, generator=generator)
    return x, (y[:, 0] > 0).long() if labels else y


def network(outputs=1):
    return nn.Sequential(nn.Linear(4, 40), nn.ReLU(), nn.Linear(40, outputs))


@functools.cache
def overfitted(labels=False):
    torch.manual_seed(0)
    model, (x, y) = network(1 + labels), rows(60, labels)
    loss = nn.CrossEntropyLoss() if labels else nn.MSELoss()
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(400):
        optimiser.zero_grad()
        loss(model(x), y).backward()
        optimiser.step()
    return model


@pytest.mark.parametrize("structure", ["exact", "kronecker"])
@pytest.mark.parametrize("validation", [None, rows(80)], ids=["evidence", "validation"])
def test_an_overfitted_network_gets_intervals_that_cover(structure, validation):
    model, (x, y) = overfitted(), rows(1000)
    posterior = pw.laplace(model, rows(60), validation, family=Linearised(structure))
    assert torch.equal(posterior.mean_model()(x), model(x))
    scores = posterior.evaluate((x, y))
    best_constant = torch.tensor(scores["rmse"]).log() + 1.42
    assert scores["coverage"] > 0.8
    assert scores["nll"] < best_constant + 0.25
    assert posterior.predict(5 * x).model_std.mean() > 2 * posterior.predict(x).model_std.mean()


@pytest.mark.parametrize("validation", [None, rows(80, True)], ids=["evidence", "validation"])
def test_an_overfitted_classifier_is_no_longer_overconfident(validation):
    posterior, test = pw.laplace(overfitted(True), rows(60, True), validation), rows(1000, True)
    assert (
        posterior.evaluate(test)["nll"] < 0.6 * posterior.evaluate(test, mean_weights=True)["nll"]
    )


@torch.no_grad()
def test_the_units_of_the_data_and_the_weights_do_not_matter():
    model, (x, y) = copy.deepcopy(overfitted()), rows(60)
    expected = pw.laplace(model, (x, y)).predict(2 * x).std
    model[0].weight.mul_(50 / 1000), model[0].bias.mul_(50)
    model[2].weight.mul_(1e-3 / 50), model[2].bias.mul_(1e-3)
    found = pw.laplace(model, (1000 * x, 1e-3 * y)).predict(2000 * x).std
    close(found, 1e-3 * expected, rtol=0.1, atol=0)


def test_a_least_squares_line_gets_the_textbook_errors():
    x, y = rows(500)
    design = torch.cat([x, torch.ones(500, 1)], 1)
    weights = torch.linalg.lstsq(design, y + 1).solution
    model = nn.Linear(4, 1)
    model.weight.data, model.bias.data = weights[:4].T, weights[4]
    noise = (y + 1 - design @ weights).square().sum().div(495).sqrt()
    errors = noise * (design.T @ design).inverse().diag().sqrt()
    close(pw.laplace(model, (x, y + 1)).blocks[0].sigma, errors, rtol=0.04, atol=0)


def test_a_frozen_model_a_loader_a_subset_and_a_file(tmp_path):
    model, (x, y) = copy.deepcopy(overfitted()).requires_grad_(False), rows(60)
    posterior = pw.laplace(model, DataLoader(TensorDataset(x, y), 7, shuffle=True), random="last")
    expected = pw.laplace(overfitted(), (x, y), random="last").predict(x).std
    assert not posterior.std["0.weight"].any()
    assert not any(parameter.requires_grad for parameter in model.parameters())
    posterior.save(tmp_path / "saved")
    close(pw.load(tmp_path / "saved", network()).predict(x).std, expected, rtol=1e-2, atol=0)
    assert "scaled by the evidence" in posterior.summary()


def test_the_evidence_is_that_of_the_linear_model():
    torch.manual_seed(0)
    model, x = nn.Linear(6, 1, bias=False).double(), torch.randn(4, 6).double()
    y = model(x).detach()
    (q,) = pw.laplace(model, (x, y), loss=pw.losses.Gaussian(1.0)).blocks
    covariance = SpectralCovariance.of(q)
    (evidence,) = Evidence.of_parts(covariance, q.mu)
    kernel = (x * covariance.scale**2) @ x.T

    def exact(gain):
        return MultivariateNormal(0 * y[:, 0], gain * kernel + torch.eye(4)).log_prob(y[:, 0])

    close(
        evidence.log(torch.tensor(9.0).double()), exact(9.0) + 2 * torch.tensor(2 * torch.pi).log()
    )


def test_what_laplace_cannot_do_is_refused():
    with pytest.raises(ObjectiveError, match=r"use pw\.fit"):
        pw.laplace(overfitted(), rows(60), family="gaussian")
    with pytest.raises(ObjectiveError, match="not a likelihood"):
        pw.laplace(overfitted(), rows(60), rows(9), loss=nn.MSELoss(reduction="none"))
