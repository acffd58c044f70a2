"""A fit that is left to choose its family, against posteriors that are known by other means."""

import math

import numpy as np
import pytest
import torch
from problems import LinearProblem, fit, flat
from scipy import stats
from torch import nn
from torch.distributions import Gamma, MultivariateNormal, Normal
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.exact import sampling
from priorwise.exact.energy import Energy


def assert_moments(posterior, mean, sd, mean_error=0.1, sd_error=0.07):
    assert ((flat(posterior.mean) - mean) / sd).abs().max() < mean_error
    assert (flat(posterior.std) / sd - 1).abs().max() < sd_error


def on_grid(log_density, *ranges, nodes=301):
    """The mean, the sd and the log normaliser, by brute force."""
    axes = [torch.linspace(low, high, nodes, dtype=torch.float64) for low, high in ranges]
    points = torch.cartesian_prod(*axes).view(-1, len(axes))
    values = log_density(*points.T[..., None])
    masses = values.softmax(0)
    mean = masses @ points
    cell = sum(math.log(axis[1] - axis[0]) for axis in axes)
    return mean, (masses @ (points - mean) ** 2).sqrt(), float(values.logsumexp(0)) + cell


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), 55, shuffle=True, drop_last=True),
    ],
)
def test_a_linear_gaussian_model_is_solved_in_closed_form(wrap):
    problem = LinearProblem(correlation=0.999)
    posterior = problem.fit(wrap(problem.x, problem.y), family=None, epochs=3)
    assert_moments(posterior, problem.mean, problem.covariance.diagonal().sqrt(), 1e-4, 1e-4)
    assert posterior.covariance().double() == pytest.approx(problem.covariance, abs=1e-4)
    assert posterior.elbo == pytest.approx(problem.log_evidence, abs=1e-3)
    assert "closed form" in str(posterior) and posterior.diagnostics is None


def test_weights_and_a_factor_scale_the_likelihood():
    problem, weight = LinearProblem(prior_sd=0.1), torch.rand(120).double()
    posterior = problem.fit(family=None, factor=0.25, sample_weight=weight)
    scaled = problem.design.T * weight / problem.noise**2 / 0.25
    covariance = (scaled @ problem.design + 100 * torch.eye(5)).inverse()
    mean = covariance @ scaled @ problem.y.double()
    assert_moments(posterior, mean, covariance.diagonal().sqrt(), 1e-3, 1e-4)
    q = MultivariateNormal(mean, covariance)
    draws = q.sample((20_000,))
    loss = -Normal(draws @ problem.design.T, problem.noise).log_prob(problem.y).mean(0) @ weight
    prior = MultivariateNormal(0 * mean, 0.01 * torch.eye(5).double())
    bound = -loss - torch.distributions.kl_divergence(q, prior)
    assert posterior.elbo == pytest.approx(float(bound), abs=0.3)


@pytest.mark.parametrize("rows", [12, 300])
def test_an_unknown_noise_gives_the_classical_t_intervals(rows):
    torch.manual_seed(0)
    year = torch.linspace(1980, 2020, rows)[:, None]
    y = 0.5 * (year[:, 0] - 2000) + 3 * torch.randn(rows)
    posterior = fit(nn.Linear(1, 1), (year, y), penalty=pw.KL(Normal(0.0, 1e5)))
    line = stats.linregress(year[:, 0].double(), y.double())
    sd = torch.tensor([line.stderr, line.intercept_stderr]) * stats.t(rows - 2).std()
    assert_moments(posterior, torch.tensor([line.slope, line.intercept]), sd, 0.05, 0.05)


@pytest.mark.parametrize(("rows", "inputs"), [(30, 80), (40, 3_000)])
def test_more_weights_than_rows(rows, inputs):
    torch.manual_seed(0)
    x, y = torch.randn(rows, inputs) + torch.randn(rows, 1), torch.randn(rows)
    objective = {"loss": pw.losses.Gaussian(0.3), "penalty": pw.KL(Normal(0.0, 0.5))}
    posterior = fit(nn.Linear(inputs, 1, bias=False), (x, y), **objective)
    x = x.double()
    gain = torch.linalg.solve(0.25 * x @ x.T + 0.09 * torch.eye(rows), 0.25 * x).T
    sd = (0.25 - 0.25 * (gain * x.T).sum(1)).sqrt()
    assert_moments(posterior, gain @ y.double(), sd, 1e-3, 1e-3)


def test_each_output_has_its_own_noise():
    torch.manual_seed(0)
    x = torch.randn(400, 2)
    y = x + torch.randn(400, 2) * torch.tensor([0.01, 3.0])
    posterior = fit(nn.Linear(2, 2), (x, y))
    assert posterior.learned["log_noise"].exp() == pytest.approx([0.01, 3.0], rel=0.1)
    assert posterior.std["bias"] == pytest.approx([0.01 / 20, 3 / 20], rel=0.1)


@pytest.mark.parametrize(("rows", "method"), [(25, "Hamiltonian"), (3_000, "Gaussian")])
def test_a_logistic_regression_matches_a_grid(rows, method):
    torch.manual_seed(0)
    x = torch.randn(rows, 1) + 1
    y = torch.bernoulli(torch.sigmoid(1.5 * x[:, 0] - 1))
    objective = {"loss": pw.losses.Bernoulli(), "penalty": pw.KL(Normal(0.0, 3.0))}
    posterior = fit(nn.Linear(1, 1), (x, y), **objective)

    def log_density(slope, bias):
        likelihood = nn.functional.logsigmoid((2 * y - 1) * (slope * x[:, 0] + bias)).sum(1)
        return likelihood + Normal(0.0, 3.0).log_prob(torch.cat([slope, bias], 1)).sum(1)

    reach = 35 / rows**0.5
    ranges = (1.5 - reach, 1.5 + reach), (-1 - reach, -1 + reach)
    mean, sd, evidence = on_grid(log_density, *ranges, nodes=41)
    assert_moments(posterior, mean, sd)
    assert posterior.elbo == pytest.approx(evidence, abs=0.05)
    assert method in posterior.record.method


@pytest.mark.parametrize("share", [0.2, 0.48])
def test_a_robust_loss_on_contaminated_data_matches_a_grid(share):
    torch.manual_seed(1)
    x = torch.randn(40)
    y = 1 + 2 * x + 0.5 * torch.randn(40)
    y[: round(40 * share)] -= 6  # nearly half of the rows make a second peak
    loss = pw.losses.BetaRobust(pw.losses.Gaussian(0.5), 1.5)
    posterior = fit(nn.Linear(1, 1), (x[:, None], y), loss=loss, penalty=pw.KL(Normal(0.0, 5.0)))

    def log_density(slope, bias):
        power = 2 * (0.5 * Normal(slope * x + bias, 0.5).log_prob(y)).exp()
        return power.sum(1) - (slope**2 + bias**2)[:, 0] / 50

    assert_moments(posterior, *on_grid(log_density, (-8, 8), (-10, 6))[:2], sd_error=0.1)


def test_separate_peaks_get_their_weights():
    model, rows = pw.Model(lambda x, t: t**2, t=1.0), (torch.zeros(1), torch.tensor([9.0]))
    posterior = fit(model, rows, loss=pw.losses.Gaussian(0.2), penalty=pw.KL(Normal(0.5, 2.0)))
    share = (posterior.sample(4_000, seed=0)["t"] > 0).float().mean()
    assert share == pytest.approx(1 / (1 + math.exp(-0.75)), abs=0.03)


def count_fit(function=lambda rows, rate: rate.log(), **options):
    model, counts = pw.Model(function, rate=pw.Positive(30.0)), torch.tensor([1.0, 0, 2])
    objective = {"loss": pw.losses.Poisson(), "penalty": pw.KL(Gamma(1.0, 1.0))}
    return model, fit(model, (torch.arange(3), counts), **objective | options)


def filled_in_place(rows, rate):
    output = torch.zeros(len(rows))
    for row in range(len(rows)):
        output[row] = rate.log()
    return output


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, rate: torch.ones(3, 1) @ rate.log()[None],
        filled_in_place,
    ],
    ids=["float32 constant", "in place"],
)
def test_any_code_is_sampled(function, monkeypatch):
    monkeypatch.setattr(sampling, "_DRAWS", 1_024)
    draws = count_fit(function)[1].sample(300, seed=0)["rate"]
    assert stats.kstest(draws, stats.gamma(4, scale=1 / 4).cdf).pvalue > 1e-3


def test_code_that_branches_on_a_parameter_runs_point_by_point():
    energy = Energy(lambda t: t[0] ** 2 if t[0] > 0 else t[0] ** 4, torch.ones(1).double(), 1, 1)
    values, gradients = energy(torch.tensor([[2.0], [-2.0]]).double())
    assert (values.tolist(), gradients.tolist()) == ([4, 16], [[4], [-32]])


def test_a_prior_with_a_pole_matches_a_grid():
    prior, y = pw.priors.Horseshoe(0.1), torch.tensor([0.25])
    model = pw.Model(lambda x, w: w, w=0.3)
    posterior = fit(model, (y, y), loss=pw.losses.Gaussian(0.1), penalty=pw.KL(prior))

    def log_density(w):
        return (prior.log_prob(w) + Normal(w, 0.1).log_prob(y))[:, 0]

    assert_moments(posterior, *on_grid(log_density, (-0.5, 0.9), nodes=20_000)[:2])


def test_draws_serve_as_any_posterior(tmp_path):
    model, posterior = count_fit(validation=(torch.arange(2), torch.ones(2)))
    evidence = math.lgamma(4) - 4 * math.log(4) - math.log(2)
    assert posterior.elbo == pytest.approx(evidence, abs=0.03)
    assert posterior.covariance().item() == pytest.approx(stats.loggamma(4).var(), rel=0.1)
    predictive = stats.nbinom(4, 0.8)
    assert posterior.predict(torch.arange(1), 2_000).std.item() == pytest.approx(
        predictive.std(), rel=0.05
    )
    assert posterior.history[0].validation == pytest.approx(-predictive.logpmf(1), abs=0.1)
    posterior.save(tmp_path / "draws")
    loaded = pw.load(tmp_path / "draws", model)
    assert str(loaded) == str(posterior) and loaded.diagnostics.mixed
    updated = count_fit(penalty=pw.KL(posterior.as_prior()))[1]
    assert updated.std["rate"].item() == pytest.approx(7**0.5 / 7, rel=0.1)
    assert torch.equal(count_fit()[1].mean["rate"], posterior.mean["rate"])


def test_a_posterior_that_does_not_exist_is_never_returned_in_silence(monkeypatch):
    monkeypatch.setattr(sampling, "BUDGET", 5e8)
    flat_prior = pw.priors.Flat()
    model = pw.Model(lambda x, a, b: Normal(a + b, 1.0), a=flat_prior, b=flat_prior)
    with pytest.warns(UserWarning, match="NOT CONVERGED"):
        posterior = fit(model, (torch.zeros(5), torch.randn(5)))
    assert "NOT CONVERGED" in str(posterior)


def test_a_full_covariance_and_particles_reach_their_optimum_on_badly_scaled_data():
    torch.manual_seed(0)
    x = torch.arange(3952.0, 4014)[:, None]
    y = 0.02 * x[:, 0] - 70 + torch.randn(62)
    line = stats.linregress(x[:, 0].double(), y.double())
    mean = torch.tensor([line.slope, line.intercept])
    sd = torch.tensor([line.stderr, line.intercept_stderr])
    options = {"penalty": pw.KL(Normal(0.0, 1e4))}
    full = fit(nn.Linear(1, 1), (x, y), family="full", **options)
    assert_moments(full, mean, sd, 0.01, 0.01)  # its point noise is the unbiased estimate
    particles = fit(nn.Linear(1, 1), (x, y), family=pw.Particles(1_000), **options)
    assert_moments(particles, mean, sd, sd_error=0.1)
    assert particles.particles["weight"].shape == (1_000, 1, 1) and particles.diagnostics.mixed


def test_the_best_gaussian_is_not_the_laplace_approximation():
    posterior = count_fit(family="full")[1]  # log(rate) has the density exp(4 u - 4 exp(u))
    (q,) = posterior.blocks
    assert (q.location.item(), q.sigma.item()) == pytest.approx((-1 / 8, 1 / 2), abs=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": "mu**2 + sigma**2 - log(sigma)"},
        {"penalty": pw.Renyi(Normal(0.0, 1.0), 0.5)},
        {"members": 2},
        {"random": "weight"},
    ],
    ids=str,
)
def test_what_needs_gradient_steps_is_still_trained(options):
    assert not LinearProblem().fit(family=None, epochs=2, **options).record.method


def test_options_about_steps_keep_the_correlations():
    problem, states = LinearProblem(), []
    posterior = problem.fit(family=None, epochs=3, callbacks=states.append)
    torch.testing.assert_close(
        posterior.covariance().double(), problem.covariance, atol=1e-6, rtol=1e-3
    )
    with pytest.warns(UserWarning, match="mean-field"):
        problem.fit(family=None, epochs=3, callbacks=print, penalty=pw.KL("-abs(theta)"))
    assert np.array_equal([state.epoch for state in states], [1, 2, 3])


@pytest.mark.parametrize("loss", [None, pw.losses.StudentT()])
def test_exact_data_give_the_exact_weights(loss):
    x = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
    posterior = fit(nn.Linear(4, 2), (x, x[:, :2]), loss=loss, penalty=pw.KL("-abs(theta)"))
    assert posterior.diagnostics.mixed
    assert (posterior.mean["weight"] - torch.eye(4)[:2]).abs().max() < 1e-6


@pytest.mark.parametrize("loss", [None, pw.losses.StudentT()])
def test_a_cache_in_eval_mode_changes_nothing(loss):
    class Caching(nn.Linear):
        cached = None

        def forward(self, x):
            if self.training or self.cached is None:
                self.cached = 1 * self.weight
            return x @ self.cached.T + self.bias

    x = torch.randn(60, 2, generator=torch.Generator().manual_seed(0))
    data = x, x[:, 0] + x[:, 1].mul(9).sin()
    found, plain = (fit(kind(2, 1), data, loss=loss) for kind in (Caching, nn.Linear))
    assert_moments(found, flat(plain.mean), flat(plain.std), 0.15, 0.1)
    torch.testing.assert_close(found.predict(x).mean, plain.predict(x).mean, atol=0.1, rtol=0)
