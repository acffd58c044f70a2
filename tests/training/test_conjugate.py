"""Fits against posteriors that are known exactly."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import LinearProblem, fit, flat
from scipy import optimize, stats
from torch import nn
from torch.distributions import Gamma, Normal
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import priorwise as pw


@pytest.mark.parametrize("batch_size", [8, 120])
@pytest.mark.parametrize("prior_sd", [0.02, 100.0])
def test_default_optimiser_finds_the_mean_field_posterior(prior_sd, batch_size):
    problem = LinearProblem(prior_sd=prior_sd)
    posterior = problem.fit(batch_size=batch_size)
    assert problem.mean_error(posterior) < 0.1
    assert problem.sd_error(posterior) < 0.05


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([0.1, 1.0, 50.0]),
    prior_sd=st.sampled_from([0.05, 1.0, 300.0]),
    batch_size=st.sampled_from([12, 50, 120]),
)
def test_any_seed_and_scale(seed, size, prior_sd, batch_size):
    problem = LinearProblem(size=size, prior_sd=prior_sd, seed=seed)
    posterior = problem.fit(batch_size=batch_size, epochs=9 * batch_size, seed=seed)
    assert problem.mean_error(posterior) < 0.15
    assert problem.sd_error(posterior) < 0.1


class Pairs(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row].numpy(), float(self.y[row])


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def padded(x, y):
    """The rows, then as many wrong ones that the sampler leaves out."""
    both = TensorDataset(torch.cat([x, x]), torch.cat([y, -y]))
    return DataLoader(both, 40, sampler=SubsetRandomSampler(range(len(x))))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x.double().numpy(), y.double().numpy()),
        lambda x, y: (x.tolist(), y[:, None]),
        lambda x, y: {"input": x, "labels": y},
        TensorDataset,
        Pairs,
        Stream,
        lambda x, y: DataLoader(TensorDataset(x, y), 59),  # ordered, ending in a batch of 2
        lambda x, y: DataLoader(TensorDataset(x, y), 55, shuffle=True, drop_last=True),
        lambda x, y: DataLoader(Stream(x, y), 50),
        padded,
    ],
)
def test_the_objective_is_the_same_however_data_arrive(wrap):
    problem = LinearProblem(prior_sd=0.1)
    posterior = problem.fit(wrap(problem.x, problem.y), epochs=300)
    assert posterior.record.rows == problem.rows
    assert problem.mean_error(posterior) < 0.15
    assert problem.sd_error(posterior) < 0.05


def test_a_factor_tempers():
    problem = LinearProblem(prior_sd=0.1)
    posterior = problem.fit(factor=0.25, epochs=500)
    sharper = problem.design.T @ problem.design / problem.noise**2 / 0.25
    assert flat(posterior.std) == pytest.approx((sharper.diagonal() + 100) ** -0.5, rel=0.03)


def test_a_formula_trains_as_the_kl_that_it_equals():
    problem = LinearProblem(prior_sd=0.1)
    posterior = problem.fit(penalty="50*(mu^2 + sigma^2) - log(sigma)", epochs=500)
    assert problem.mean_error(posterior) < 0.05
    assert problem.sd_error(posterior) < 0.05
    assert posterior.factor == 1


def test_dirac_finds_the_mode_and_lasso_finds_zeros():
    from sklearn.linear_model import Lasso

    problem = LinearProblem(prior_sd=0.1)
    assert problem.mean_error(problem.fit(family="dirac", epochs=1000)) < 0.02
    sparse = problem.fit(
        family="dirac", penalty={"weight": "300*abs(mu)", "bias": "0"}, epochs=1500
    )
    lasso = Lasso(300 * problem.noise**2 / problem.rows, tol=1e-10).fit(problem.x, problem.y)
    assert (lasso.coef_ == 0).any()
    assert sparse.mean["weight"][0].numpy() == pytest.approx(lasso.coef_, abs=2e-3)


def test_learned_noise_is_the_residual_spread():
    problem = LinearProblem(rows=600, size=30.0, noise=4.0, prior_sd=100.0)
    posterior = problem.fit(loss=None, epochs=200)
    residuals = problem.y - problem.design @ problem.mean
    assert posterior.learned["log_noise"].exp().item() == pytest.approx(
        float(residuals.std()), rel=0.02
    )


def test_full_covariance_recovers_the_posterior_and_the_evidence():
    problem = LinearProblem(correlation=0.98)
    posterior = problem.fit(family="full", epochs=1000)
    error = (posterior.covariance() - problem.covariance).norm() / problem.covariance.norm()
    assert error < 0.01
    assert problem.mean_error(posterior) < 0.05
    assert posterior.elbo == pytest.approx(problem.log_evidence, abs=0.06)
    draws = torch.cat([d.flatten(1) for d in posterior.sample(20_000, seed=0).values()], 1)
    assert (draws.T.cov() - problem.covariance).norm() < 0.05 * problem.covariance.norm()
    assert posterior.covariance("bias", "weight")[0, 1:] == pytest.approx(
        posterior.covariance()[-1, :-1]
    )


def test_low_rank_lies_between_mean_field_and_full():
    problem = LinearProblem(inputs=2, correlation=0.9)
    mean_field = problem.fit(epochs=500)
    gap = (problem.precision.diagonal().log().sum() - problem.precision.logdet()) / 2
    assert mean_field.elbo == pytest.approx(problem.log_evidence - float(gap), abs=0.06)
    low_rank = problem.fit(family=pw.families.LowRank(2), epochs=1500)
    assert (low_rank.covariance() - problem.covariance).norm() < 0.08 * problem.covariance.norm()


@pytest.mark.parametrize("second_family", ["full", "gaussian"])
def test_two_sequential_fits_equal_one_joint_fit(second_family):
    problem = LinearProblem(correlation=0.8)
    first = problem.fit((problem.x[:50], problem.y[:50]), family="full", epochs=700)
    rest = problem.x[50:], problem.y[50:]
    second = problem.fit(rest, penalty=pw.KL(first.as_prior()), family=second_family, epochs=700)
    assert problem.mean_error(second) < 0.05
    if second_family == "gaussian":
        assert problem.sd_error(second) < 0.03
    else:
        assert (second.covariance() - problem.covariance).norm() < 0.02 * problem.covariance.norm()
        assert first.elbo + second.elbo == pytest.approx(problem.log_evidence, abs=0.1)


def test_correlated_parameters_can_have_different_priors():
    problem = LinearProblem(correlation=0.8)
    problem.precision[-1, -1] += 1 / 0.05**2 - 1 / problem.prior_sd**2
    penalty = {"weight": pw.KL(Normal(0.0, problem.prior_sd)), "bias": pw.KL("-200*theta**2")}
    posterior = problem.fit(family="full", penalty=penalty, epochs=700)
    exact = problem.precision.inverse()
    assert (posterior.covariance() - exact).norm() < 0.02 * exact.norm()


def test_a_full_last_layer_on_a_dirac_backbone():
    torch.manual_seed(0)
    x = torch.randn(150, 2)
    y = x.prod(1).tanh() + 0.3 * torch.randn(150)
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    posterior = fit(
        model,
        (x, y),
        loss=pw.losses.Gaussian(noise=0.3),
        penalty=pw.KL(Normal(0.0, 1.0)),
        family={"2": "full", "*": "dirac"},
        batch_size=150,
        epochs=1500,
        draws=8,
    )
    assert not posterior.std["0.weight"].any()
    features = torch.column_stack([posterior.mean_model()[:2](x).detach(), torch.ones(150)])
    exact = (features.T @ features / 0.3**2 + torch.eye(5)).inverse()
    assert (posterior.covariance("2.weight", "2.bias") - exact).norm() < 0.1 * exact.norm()
    assert posterior.elbo is None


@pytest.mark.parametrize(("family", "tolerance"), [("gamma", 0.02), ("gaussian", 0.05)])
def test_a_positive_rate_has_the_conjugate_posterior(family, tolerance):
    counts = torch.tensor([3.0, 0, 2, 5, 1, 2, 4, 2])
    model = pw.Model(lambda rows, rate: rate.log(), rate=pw.Positive(30.0))
    posterior = fit(
        model,
        (torch.arange(8), counts),
        loss=pw.losses.Poisson(),
        penalty=pw.KL(Gamma(2.0, 1.5)),
        family=family,
        epochs=1200,
    )
    shape, rate = 2 + float(counts.sum()), 1.5 + 8
    exact = stats.gamma(shape, scale=1 / rate)
    assert posterior.mean["rate"].item() == pytest.approx(exact.mean(), rel=0.01)
    assert posterior.std["rate"].item() == pytest.approx(exact.std(), rel=tolerance)
    evidence = math.lgamma(shape) - shape * math.log(rate) + 2 * math.log(1.5)
    assert posterior.elbo == pytest.approx(evidence - float((counts + 1).lgamma().sum()), abs=0.04)


@pytest.mark.parametrize(
    "choices",
    [
        {"family": "dirac"},
        {"penalty": "mu**2 + sigma**2 - log(sigma)"},
        {"penalty": pw.KL("cos(theta)"), "family": pw.families.Gaussian(max_sigma=1.0)},
        {"loss": lambda output, y: (output[:, 0] - y).abs()},
    ],
)
def test_there_is_no_bound_without_a_likelihood_and_a_proper_prior(choices):
    assert LinearProblem().fit(epochs=2, **choices).elbo is None


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.distributions.StudentT(3.0, 0.0, 0.05),
        lambda: pw.priors.SpikeAndSlab(0.5, spike=1e-3),
        lambda: pw.priors.Horseshoe(0.1),
        lambda: "-5*sqrt(abs(theta - 0.05))",
    ],
    ids=["student-t", "spike and slab", "horseshoe", "shifted cusp"],
)
def test_priors_with_no_closed_form_reach_the_optimum_on_the_fused_path(build, monkeypatch):
    monkeypatch.delattr("priorwise.engine.update.AutogradState")
    monkeypatch.delattr("priorwise.kernels.TorchKernel")
    penalty, y = pw.KL(build()), torch.tensor([[0.1, 0.35]])
    posterior = fit(
        pw.Model(lambda x, w: x * w, w=y[0]),
        (torch.ones(1, 2), y),
        loss=pw.losses.Gaussian(noise=0.1),
        penalty=penalty,
        family="gaussian",
        epochs=1500,
    )

    def objective(flat):
        mu, log_sigma = leaf = torch.tensor(flat).view(2, 2).requires_grad_()
        loss = ((mu - y) ** 2 + (2 * log_sigma).exp()) / (2 * 0.1**2)
        total = loss.sum() + penalty(mu, log_sigma.exp()).sum()
        return total.item(), torch.autograd.grad(total, leaf)[0].flatten().numpy()

    found = torch.cat([posterior.mean["w"], posterior.std["w"].log()]).double().numpy()
    assert optimize.minimize(objective, found, jac=True).x == pytest.approx(
        found, rel=0.02, abs=0.01
    )


@pytest.mark.parametrize("family", ["gaussian", "full"])
def test_uncentred_inputs_do_not_stall_the_means(family):
    torch.manual_seed(0)
    year = torch.arange(1980.0, 2020)[:, None]
    y = 0.5 * (year[:, 0] - 2000) + torch.randn(40)
    objective = {"loss": pw.losses.Gaussian(noise=1.0), "penalty": pw.KL(Normal(0.0, 1e4))}
    posterior = fit(nn.Linear(1, 1), (year, y), family=family, epochs=1500, **objective)
    exact = stats.linregress(year[:, 0].double(), y.double())
    assert posterior.mean["weight"].item() == pytest.approx(exact.slope, abs=0.15 * exact.stderr)


def test_a_large_offset_does_not_inflate_the_noise():
    torch.manual_seed(0)
    y = 1000 + 0.01 * torch.randn(100)
    posterior = fit(pw.Model(lambda x, m: m, m=0.0), (y, y), penalty=pw.KL(Normal(0.0, 1e4)))
    assert posterior.std["m"].item() == pytest.approx(float(y.std()) / 10, rel=0.1)


def test_luck_on_validation_data_does_not_spoil_a_plain_posterior():
    problem = LinearProblem()
    posterior = problem.fit(validation=(problem.x[:30], problem.y[:30]), epochs=500)
    assert problem.mean_error(posterior) < 0.05
    opposite = problem.fit(validation=(problem.x, -problem.y), epochs=500)
    assert opposite.record.best_epoch < 500
