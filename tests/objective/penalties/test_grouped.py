import math

import pytest
import torch
from scipy import special, stats
from torch import nn

import priorwise as pw
from priorwise.errors import ObjectiveError, PriorwiseError

ENTROPY = (1 + math.log(2 * math.pi)) / 2


def random_weights(*shape):
    generator = torch.Generator().manual_seed(0)
    mu = torch.randn(shape, generator=generator, dtype=torch.float64)
    return mu, 0.1 + torch.rand(shape, generator=generator, dtype=torch.float64)


def test_rows_columns_and_sizes():
    mu, sigma = random_weights(4, 3, 2)
    for groups, rows in [
        ("rows", mu.flatten(1)),
        ("columns", mu.transpose(0, 1).flatten(1)),
        (2, mu.reshape(-1, 2)),
    ]:
        torch.testing.assert_close(pw.Grouped("norm(mu)", groups)(mu, sigma), rows.norm(dim=1))


def test_indexed_formulas_with_constants_and_weights():
    mu, sigma = random_weights(5, 2)
    penalty = pw.Grouped(0.5 * pw.Penalty("a*mu[0]*mu[1] + sigma[1]", {"a": 3}), "rows")
    torch.testing.assert_close(penalty(mu, sigma), (3 * mu.prod(1) + sigma[:, 1]) / 2)


@pytest.mark.parametrize("size", [1, 2, 7, 300])
@pytest.mark.parametrize("scale", [1e-6, 0.3, 50.0])
def test_the_group_lasso_repair_matches_the_noncentral_chi_mean(size, scale):
    mu = random_weights(1, size)[0]
    length = float(mu.norm())
    mean = length
    if scale > 1e-3:
        ratio = math.exp(math.lgamma((size + 1) / 2) - math.lgamma(size / 2))
        mean = scale * 2**0.5 * ratio * special.hyp1f1(-0.5, size / 2, -((length / scale) ** 2) / 2)
    found = pw.Grouped(pw.KL("-norm(theta)"))(mu, scale) + size * (math.log(scale) + ENTROPY)
    assert float(found) == pytest.approx(mean, rel=1e-6)


@pytest.mark.parametrize(
    ("log_prior", "twin", "family"),
    [
        ("-norm(theta)", lambda w: w.norm(dim=-1), "gaussian"),
        ("-norm(theta)", lambda w: w.norm(dim=-1), "laplace"),
        ("-norm(theta)**2/2", lambda w: w.square().sum(-1) / 2, "laplace"),
        ("-2*log(1 + norm(theta)**2)", lambda w: 2 * w.square().sum(-1).log1p(), "gaussian"),
        (
            "-(theta[0] - theta[1])**2 - log(1 + theta[2]**2)",
            lambda w: (w[..., 0] - w[..., 1]) ** 2 + (w[..., 2] ** 2).log1p(),
            "gaussian",
        ),
    ],
)
def test_kls_match_monte_carlo(log_prior, twin, family):
    mu, sigma = random_weights(2, 3)
    q = (stats.norm if family == "gaussian" else stats.laplace)(mu, sigma)
    draws = torch.tensor(q.rvs((200_000, 2, 3), random_state=0))
    expected = twin(draws).mean(0) - torch.tensor(q.entropy()).sum(1)
    penalty = pw.Grouped(pw.KL(log_prior))
    torch.testing.assert_close(penalty(mu, sigma, family), expected, atol=0.03, rtol=0)
    inputs = mu.requires_grad_(), sigma.requires_grad_()
    assert torch.autograd.gradcheck(lambda m, s: penalty(m, s, family), inputs)


def test_a_group_at_zero_has_a_finite_gradient():
    mu = torch.zeros(2, 3, requires_grad=True)
    for penalty in (pw.Grouped("norm(mu)"), pw.Grouped(pw.KL("-norm(theta)"))):
        assert (torch.autograd.grad(penalty(mu, 1e-8).sum(), mu)[0] == 0).all()


@pytest.mark.parametrize("family", ["dirac", "gaussian"])
def test_the_group_lasso_and_its_repair_drop_unused_inputs(family):
    torch.manual_seed(0)
    x = torch.randn(200, 4)
    y = x[:, :2] @ torch.tensor([[1.0, -1.0, 0.5], [0.5, 1.0, 1.0]]) + 0.3 * torch.randn(200, 3)
    lasso = pw.Grouped("60*norm(mu)", "columns")
    penalty = lasso if family == "dirac" else pw.explain(lasso).repair
    fit = pw.fit(
        nn.Linear(4, 3, bias=False),
        (x, y),
        loss=pw.losses.Gaussian(noise=0.5),
        penalty=penalty,
        family=family,
        epochs=150,
        seed=0,
    )
    lengths = fit.mean["weight"].norm(dim=0)
    assert (lengths[:2] > 1.2).all()
    assert (lengths[2:] < 0.04).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: pw.Penalty("norm(mu)")(w, 1.0), "Grouped"),
        (lambda w: pw.Grouped("mu**2"), "Add it outside"),
        (lambda w: pw.Grouped("norm(mu)", "diagonals"), "'rows', 'columns'"),
        (lambda w: pw.Grouped("norm(mu)", 0), "whole number"),
        (lambda w: pw.Grouped("norm(mu)", 4)(w, 1.0), "does not divide"),
        (lambda w: pw.Grouped("mu[0]*mu[1]")(w, 1.0), "about 2 weights"),
        (lambda w: pw.Grouped("mu[0]*mu"), "needs an index"),
        (lambda w: pw.Grouped("logdet(Sigma)"), "Sigma cannot be trained"),
        (lambda w: pw.Grouped("norm(sigma)")(w, family="dirac"), "does not have"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(PriorwiseError, match=message):
        call(torch.ones(2, 3))


def test_a_fit_names_the_parameter_that_does_not_divide():
    data = torch.randn(8, 4), torch.randn(8, 1)
    with pytest.raises(ObjectiveError, match="'bias' has shape"):
        pw.fit(nn.Linear(4, 1), data, penalty=pw.Grouped("norm(mu)", 2), family="dirac")
