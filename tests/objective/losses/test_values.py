"""Each loss against SciPy, quadrature and finite differences."""

import warnings

import numpy as np
import pytest
import torch
from objective.losses.catalogue import BUILT_IN, EVERY, LIKELIHOODS, Case, Softmax, over, row_sums
from scipy import special, stats
from torch import distributions as d
from torch import nn
from torch.testing import assert_close

from priorwise import losses
from priorwise.objective.losses import as_loss

ROBUST = pytest.mark.parametrize("robust", [losses.BetaRobust, losses.GammaRobust])
FORMS = pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: losses.BetaRobust(x, 1.3), lambda x: losses.GammaRobust(x, 1.3)],
    ids=["log", "beta", "gamma"],
)


def power_integral(case, output, c):
    """A plain sum over counts, or the tanh-sinh rule on each half of the quantiles."""
    if case.kind != "real":
        values = np.arange(400)[:, None, None]
        values = values[:, 0] if isinstance(case.loss, losses.Categorical) else values
        return np.exp((1 + c) * case.log_densities(output, values)).sum(0)
    steps = np.linspace(-3, 3, 121)[:, None, None]
    share = special.expit(np.pi * np.sinh(steps))
    weights = 0.05 * np.pi * np.cosh(steps) * share * (1 - share) / 2
    twin = case.twin(output.numpy())
    return sum((weights * twin.pdf(end(share / 2)) ** c).sum(0) for end in (twin.ppf, twin.isf))


@over(EVERY)
def test_a_likelihood_is_scipys_negative_log_density(case):
    output = case.outputs()
    target = case.targets(output)
    found = case.loss(output, target, **case.learned())
    np.testing.assert_allclose(found, -row_sums(case.log_densities(output, target)), rtol=1e-9)
    assert case.loss.is_log_loss


@over(LIKELIHOODS)
@pytest.mark.parametrize("c", [0.1, 0.5, 1.0])
def test_robust_losses_match_their_definitions(case, c):
    output, learned = case.outputs(), case.learned()
    target = case.targets(output)
    p = np.exp(row_sums(case.log_densities(output, target)))
    integral = np.exp(row_sums(np.log(power_integral(case, output, c))))
    beta = -(p**c) / c + integral / (1 + c) + 1 / c - 1 / (1 + c)
    gamma = -(1 + c) / c * p**c / integral ** (c / (1 + c)) + (1 + c) / c
    for robust, expected in [(losses.BetaRobust, beta), (losses.GammaRobust, gamma)]:
        loss = robust(case.loss, 1 + c)
        np.testing.assert_allclose(loss(output, target, **learned), expected, atol=1e-6)
        assert not loss.is_log_loss
        assert loss.likelihood is case.loss


@over(LIKELIHOODS)
@FORMS
def test_gradients_match_finite_differences(case, form):
    output, learned, loss = case.outputs()[:2], case.learned(), form(case.loss)
    target = case.targets(output)

    def costs(output, *values):
        return loss(output, target, **dict(zip(learned, values, strict=True)))

    assert torch.autograd.gradcheck(
        costs, [x.requires_grad_() for x in (output, *learned.values())]
    )


@over(BUILT_IN)
@ROBUST
def test_robust_losses_tend_to_the_log_loss_in_float32(case, robust):
    target, learned = case.targets(case.outputs()), case.learned(torch.float32)
    target = target.float() if target.is_floating_point() else target
    output = case.outputs().float().requires_grad_()
    near, limit = (
        loss(output, target, **learned) for loss in (robust(case.loss, 1 + 1e-6), case.loss)
    )
    assert near.dtype == torch.float32
    assert_close(near, limit, rtol=1e-4, atol=1e-4)
    grads = [torch.autograd.grad(costs.sum(), output) for costs in (near, limit)]
    assert_close(*grads, rtol=1e-4, atol=1e-4)


VECTORISED = BUILT_IN | {
    "padded": Case(losses.Categorical(class_weight=[1, 2, 3, 4], ignore_index=1), Softmax, 4),
    "gamma": LIKELIHOODS["gamma"],
    "gumbel": LIKELIHOODS["gumbel"],
}


@over(VECTORISED)
@FORMS
def test_losses_run_under_vmap_without_a_fallback(case, form):
    outputs, loss = case.outputs(3), form(case.loss)
    target = case.targets(outputs[0])
    learned = {name: torch.stack([x, x + 0.1, x - 0.1]) for name, x in case.learned().items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = torch.vmap(lambda o, params: loss(o, target, **params))(outputs, learned)
    for i, output in enumerate(outputs):
        assert_close(found[i], loss(output, target, **{k: v[i] for k, v in learned.items()}))


@pytest.mark.parametrize("rate", [1e-8, 0.5, 12, 25, 26, 70, 1e3, 1e6])
@pytest.mark.parametrize("c", [0.05, 1.0, 2.0])
def test_the_poisson_sum_is_right_at_any_rate(rate, c):
    loss = losses.Poisson()
    distribution = loss.distribution(torch.tensor([rate], dtype=torch.float64).log())
    counts = np.arange(max(0, int(rate) - 20_000), int(rate) + 20_000)
    expected = special.logsumexp((1 + c) * stats.poisson(rate).logpmf(counts))
    assert float(loss.log_power_integral(distribution, c)) == pytest.approx(expected, abs=1e-6)


def test_extreme_counts_and_df_stay_accurate_in_float32():
    log_rate, count = torch.tensor([13.75, -200.0]), torch.tensor([937_000, 3])
    expected = -stats.poisson(log_rate.double().exp()).logpmf(count)
    np.testing.assert_allclose(losses.Poisson()(log_rate, count), expected, rtol=1e-6)
    found = losses.StudentT(1e7, 1.0)(torch.zeros(1), torch.ones(1))
    assert float(found) == pytest.approx(-stats.norm.logpdf(1), abs=1e-5)


def test_the_integral_of_a_correlated_gaussian():
    covariance, c = np.array([[1.0, 0.6], [0.6, 0.8]]), 0.5
    loss = losses.FromDistribution(lambda o: d.MultivariateNormal(o, torch.tensor(covariance)))
    grid = np.stack(np.meshgrid(*[np.arange(-8, 8, 0.1)] * 2), -1)
    expected = (stats.multivariate_normal(cov=covariance).pdf(grid) ** (1 + c)).sum() * 0.01
    found = loss.log_power_integral(loss.distribution(torch.zeros(1, 2).double()), c).exp()
    assert float(found) == pytest.approx(expected, rel=1e-8)


@ROBUST
@pytest.mark.parametrize("noise", [1e-3, 1.0, 1e3])
def test_many_outputs_stay_finite(robust, noise):
    output = torch.zeros(4, 5_000, requires_grad=True)
    target = noise * torch.randn(4, 5_000, generator=torch.Generator().manual_seed(0))
    costs = robust(losses.Gaussian(noise), 1.5)(output, target)
    (grad,) = torch.autograd.grad(costs.sum(), output)
    assert costs.isfinite().all() and grad.square().isfinite().all()


@ROBUST
def test_an_outliers_gradient_is_tiny_but_has_the_right_sign(robust):
    output = torch.zeros(3, requires_grad=True)
    costs = robust(losses.Gaussian(1.0), 1.5)(output, torch.tensor([1.0, 10.0, 1e6]))
    near, far, gross = -torch.autograd.grad(costs.sum(), output)[0]
    assert 0 == gross < far < 1e-8 * near


@FORMS
def test_padding_counts_nowhere(form):
    output = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    target = torch.tensor([[0, 4, -1, -1], [2, 1, 3, -1], [-1, -1, -1, -1]])
    found = form(losses.Categorical(ignore_index=-1))(output, target)
    unpadded = form(losses.Categorical())
    kept = [unpadded(output[i : i + 1, :n], target[i : i + 1, :n]) for i, n in enumerate([2, 3])]
    assert_close(found, torch.cat([*kept, torch.zeros(1)]))
    assert_close(form(losses.Categorical(1, ignore_index=-1))(output.mT, target), found)


def test_class_weights_match_torchs():
    output, weight = BUILT_IN["categorical"].outputs(), torch.tensor([0.5, 0, 2, 3]).double()
    labels = torch.tensor([0, 1, 2, 3, 2])
    loss = losses.Categorical(class_weight=weight)
    assert_close(
        loss(output, labels), nn.CrossEntropyLoss(weight, reduction="none")(output, labels)
    )
    marks, weight = (output.flip(0) > 0).double(), weight + 1
    expected = nn.BCEWithLogitsLoss(pos_weight=weight, reduction="none")(output, marks).sum(1)
    assert_close(losses.Bernoulli(weight)(output, marks), expected)


def test_only_an_exact_negative_log_likelihood_is_a_log_loss():
    class Halved(losses.Categorical):
        def __call__(self, output, target):
            return super().__call__(output, target) / 2

    others = [losses.Categorical(class_weight=[1, 2]), losses.Bernoulli(2), Halved()]
    assert not any(loss.is_log_loss for loss in [*others, as_loss(nn.L1Loss(reduction="none"))])
    assert losses.Categorical(ignore_index=0).is_log_loss


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_a_torch_loss_module_never_broadcasts(shape):
    output, target = torch.arange(5.0).view(5, 1), torch.ones(shape)
    assert as_loss(nn.L1Loss(reduction="none"))(output, target).tolist() == [1, 0, 1, 2, 3]
