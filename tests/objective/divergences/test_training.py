"""Training with each divergence."""

import copy
import math
import pickle

import pytest
import sympy
import torch
from objective.divergences.twins import CATALOGUE
from problems import LinearProblem, blobs, fit, flat, mlp
from scipy import optimize
from torch.distributions import LogNormal, Normal
from torch.testing import assert_close

import priorwise as pw
from priorwise.calculus import MU, SIGMA
from priorwise.formulas import TensorOperations, program, stabilise
from priorwise.objective.families import as_family
from priorwise.objective.penalties.optimum import preferred_sigma

every = pytest.mark.parametrize("name", CATALOGUE)
Y = torch.tensor([0.4, 1.1, 1.5, 1.8])


def fit_mean(penalty, noise=1.0, start=0.0, **options):
    model, data = pw.Model(lambda x, mean: mean, mean=start), (torch.zeros(len(Y), 1), Y)
    options = {"epochs": 300, "init_sigma": 0.3} | options
    return fit(model, data, loss=pw.losses.Gaussian(noise=noise), penalty=penalty, **options)


def optimum(penalty):
    def objective(point):
        mu, sigma = float(point[0]), math.exp(point[1])
        return float(((Y.double() - mu) ** 2 + sigma**2).sum() / 2 + penalty(mu, sigma))

    mu, log_sigma = optimize.minimize(objective, [1.0, -1.0], method="Nelder-Mead").x
    return mu, math.exp(log_sigma)


def penalties():
    for name, (make, _) in CATALOGUE.items():
        # Alone and unweighted, an MMD is too weak to keep sigma from 0.
        yield pytest.param((20 if name == "mmd" else 1) * make("-theta**2/2"), id=name)
    yield pytest.param(0.5 * pw.KL("-theta**2/2") + pw.MMD("-theta**2/2"), id="sum")
    yield pytest.param(pw.Renyi("-abs(theta)", alpha=2), id="quadrature")
    yield pytest.param(pw.Fisher("-theta**4/4"), id="polynomial")
    yield pytest.param(pw.Fisher("-log(1 + theta**2) - theta**2/2"), id="sampled")


@pytest.mark.parametrize("penalty", list(penalties()))
def test_fit_reaches_the_optimum_of_a_conjugate_model(penalty):
    posterior = fit_mean(penalty)
    found = float(posterior.mean["mean"]), float(posterior.std["mean"])
    mu, sigma = optimum(penalty)
    assert found == pytest.approx((mu, sigma), abs=0.03 * sigma)
    assert posterior.elbo is None


def test_beta_lets_go_of_a_misplaced_prior_that_drags_the_kl():
    prior = Normal(8.0, 0.5)
    dragged, robust = (fit_mean(p).mean["mean"] for p in (pw.KL(prior), pw.Beta(prior, 1.5)))
    assert float(dragged) == pytest.approx((float(Y.mean()) + 8) / 2, abs=0.02)
    assert float(robust) == pytest.approx(float(Y.mean()), abs=0.02)


@pytest.mark.parametrize(
    ("prior", "family", "limit"),
    [
        ("-theta**2/2", "gaussian", 2**0.5),
        ("-theta**2/2", "full", 2**0.5),
        ("-abs(theta)", "laplace", 2 * 2**0.5),
    ],
)
def test_renyi_above_one_stays_inside_its_domain(prior, family, limit):
    """The search starts outside, and a reward for spread keeps pushing it against the edge."""
    penalty = pw.Renyi(prior, alpha=2) + pw.Penalty("-10*log(sigma)")
    posterior = fit_mean(penalty, noise=100.0, family=family, init_sigma=5.0, epochs=100)
    assert 0.9 * limit < float(posterior.std["mean"]) < limit


def test_a_full_covariance_reaches_the_joint_optimum():
    problem, prior = LinearProblem(rows=10, inputs=1), Normal(0.0, 2.0)
    posterior = problem.fit(penalty=pw.Wasserstein(prior), family="full", epochs=500)
    # The objective is trace((H / 2 + 1) S) - 4 trace(sqrt(S)), which is least at this root.
    hessian = problem.design.T @ problem.design / problem.noise**2
    root = 2 * (hessian / 2 + torch.eye(2)).inverse()
    (q,) = posterior.blocks
    error = q.family.covariance(q).dense() - root @ root
    assert error.norm() < 0.05 * (root @ root).norm()


def test_a_point_under_wasserstein_is_ridge_regression():
    posterior = fit_mean(pw.Wasserstein("-abs(theta)"), family="dirac")
    assert float(posterior.mean["mean"]) == pytest.approx(float(Y.sum()) / (len(Y) + 2), rel=0.01)


@pytest.mark.parametrize("family", ["gaussian", "laplace", "lognormal", "gamma"])
def test_an_earlier_posterior_is_a_prior(family):
    positive = family in ("lognormal", "gamma")
    first = pw.KL(LogNormal(0.0, 1.0) if positive else Normal(0.0, 1.0))
    earlier = fit_mean(first, start=1.0, family=family, epochs=20)
    (q,) = earlier.blocks
    for make in (pw.ReverseKL, pw.Wasserstein, lambda prior: pw.Renyi(prior, 0.5)):
        assert float(make(earlier.as_prior()).value(q)) == pytest.approx(0, abs=1e-5)


@every
def test_a_network_learns(name):
    (x, y), penalty = blobs(), CATALOGUE[name][0](pw.FanIn())
    posterior = fit(mlp(4, 16, 3), (x, y), penalty=penalty, factor=1e-4, epochs=60)
    assert flat(posterior.std).isfinite().all()
    assert (posterior.predict(x).probs.argmax(1) == y).float().mean() > 0.9


@every
@pytest.mark.parametrize("scale", [1e-4, 1.0, 300.0])
def test_the_best_sigma_for_an_unused_weight_is_near_the_priors(name, scale):
    family, divergence = as_family("gaussian"), CATALOGUE[name][0](Normal(7 * scale, scale))
    divergence = pw.MMD(divergence.prior) if name == "mmd" else divergence
    best = preferred_sigma(divergence.form(family, None), family, False, name)
    assert scale / 4 < best < 4 * scale


@every
def test_the_fused_gradients_are_accurate_in_float32(name):
    scale = 0.03
    form = CATALOGUE[name][0](Normal(0.0, scale)).form(as_family("gaussian"), None)
    closed = stabilise(form.closed)
    grad_log_sigma = sum(SIGMA * term for term in sympy.Add.make_args(closed.diff(SIGMA)))
    highest = min(100 * scale, 0.9 * float(form.sigma_limit.subs(_numbers(form))))
    mu, sigma = torch.cartesian_prod(
        scale * torch.tensor([0.0, 0.1, -3.0]),
        torch.logspace(math.log10(1e-6 * scale), math.log10(highest), 12),
    ).T

    def gradients(dtype):
        at = {**form.values, "mu": mu, "sigma": sigma}
        at = {key: torch.as_tensor(value, dtype=dtype) for key, value in at.items()}
        found = program(closed.diff(MU), grad_log_sigma)(TensorOperations(dtype, mu.device), at)
        return torch.stack([scale * found[0], found[1]]).double()

    assert_close(gradients(torch.float32), gradients(torch.float64), rtol=1e-4, atol=1e-5)


def _numbers(form):
    return {symbol: form.values[symbol.name] for symbol in form.sigma_limit.free_symbols}


def test_a_used_divergence_can_be_copied_and_pickled():
    renyi = pw.Renyi(torch.distributions.Gamma(2.0, 1.0), 0.5)
    value = renyi(0.8, 0.4, "gamma")
    for twin in (copy.deepcopy(renyi), pickle.loads(pickle.dumps(renyi))):
        assert twin(0.8, 0.4, "gamma") == value
