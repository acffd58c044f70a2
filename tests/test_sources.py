"""docs/sources.md names real code and tests, and the results that no other test checks hold."""

import math
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest
import sympy
import torch
from calculus import oracles
from problems import LinearProblem, fit, flat
from scipy import optimize, stats
from torch.distributions import Normal

import priorwise as pw
from priorwise.calculus import MU, SIGMA, THETA, analyse, derive, kl, parse, solve

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs" / "sources.md").read_text(encoding="utf-8")
FAMILIES = ["gaussian", "laplace", "logistic", "uniform", "gumbel", "student-t(7)"]
STANDARD_KL = "((mu**2 + sigma**2 - 1)/2 - log(sigma))"
MEAN, COVARIANCE = np.array([0.4, -0.9]), np.array([[0.5, 0.2], [0.2, 0.3]])


def test_the_page_names_code_that_exists():
    names = re.findall(r"`(\w+(?:\.\w+)+)`", PAGE)
    assert len(names) > 40
    for name in names:
        assert pkgutil.resolve_name(f"priorwise.{name}")


def test_the_page_names_tests_that_exist():
    code = "".join(file.read_text(encoding="utf-8") for file in TESTS.rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert len(named) > 40
    assert named - set(re.findall(r"^def (test_\w+)", code, re.MULTILINE)) == set()


def log_prior(penalty, family="gaussian", sigma=None):
    return analyse(penalty, family, sigma, time_limit=60).log_prior


@pytest.mark.parametrize("power", [2, 4, 6, 8])
def test_an_even_power_inverts_to_a_hermite_polynomial(power):
    hermite = sympy.hermite_prob(power, 2 * THETA) / 2**power
    assert sympy.expand(log_prior(MU**power, sigma=0.5) + hermite).is_number


@pytest.mark.parametrize("family", ["gaussian", "gumbel"])
def test_the_inversion_is_linear(family):
    first, second, both = (
        log_prior(penalty, family, 0.5) for penalty in ("mu**4", "cos(mu)", "mu**4 + 3*cos(mu)")
    )
    assert oracles.spread(both - first - 3 * second) < 1e-9


def test_terms_without_mu_leave_the_prior_alone():
    assert analyse("mu**2/2").verdict == "not-bayesian"
    balanced = solve("mu**2/2 + f(sigma)")
    assert (balanced.verdict, balanced.log_prior) == ("bayesian", -(THETA**2) / 2)
    assert balanced.functions["f"].diff(SIGMA) == SIGMA - 1 / SIGMA
    plain, shifted = analyse(STANDARD_KL), analyse(f"{STANDARD_KL} + 7")
    assert plain.log_prior == shifted.log_prior == balanced.log_prior
    assert (float(plain.constant), float(shifted.constant)) == pytest.approx((0, -7))


def on_two_weights(text, covariance):
    """The KL from N(MEAN, covariance) to a prior that is not normalised."""
    values = {"det(Sigma)": np.linalg.det(covariance), "mu[0]": MEAN[0], "mu[1]": MEAN[1]}
    values |= {f"Sigma[{i}, {j}]": covariance[i, j] for i, j in [(0, 0), (0, 1), (1, 1)]}
    closed = kl(text, full_covariance=True).closed
    return float(closed.subs({parse(name): value for name, value in values.items()}))


def test_correlations_cost_only_their_entropy():
    text, independent = "-theta[0]**4 - abs(theta[1])", COVARIANCE * np.eye(2)
    joint, product = (stats.multivariate_normal(MEAN, c) for c in (COVARIANCE, independent))
    gap = on_two_weights(text, COVARIANCE) - on_two_weights(text, independent)
    assert gap == pytest.approx(product.entropy() - joint.entropy())


def test_the_trace_term_is_halved():
    precision, q = np.array([[2.0, 1], [1, 4]]), stats.multivariate_normal(MEAN, COVARIANCE)
    text = "-theta[0]**2 - theta[0]*theta[1] - 2*theta[1]**2"
    unnormalised = (MEAN @ precision @ MEAN + np.trace(precision @ COVARIANCE)) / 2 - q.entropy()
    assert on_two_weights(text, COVARIANCE) == pytest.approx(unnormalised)
    constant = math.log((2 * math.pi) ** 2 / np.linalg.det(precision)) / 2
    assert float(derive(text).log_normaliser) == pytest.approx(constant)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kl_to_a_gaussian_has_no_e_in_its_constant(family):
    q = oracles.POSTERIORS[family](0.7, 0.4)
    corrected = (q.var() + 0.7**2) / (2 * 9) - q.entropy() + math.log(2 * math.pi * 9) / 2
    assert float(pw.KL(Normal(0.0, 3.0))(0.7, 0.4, family)) == pytest.approx(corrected, rel=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_entropy_and_variance_balance_at_the_priors_variance(family):
    penalty = oracles.function(kl("-theta**2/18", family).closed.subs(MU, 0), SIGMA)
    best = optimize.minimize_scalar(penalty, bounds=(0.1, 10)).x
    assert oracles.POSTERIORS[family](0, best).var() == pytest.approx(9, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quartic_prior_brings_in_the_fourth_moment(family):
    q = oracles.POSTERIORS[family](0, 0.4)
    found = oracles.value(kl("-theta**4", family).closed, 0, 0.4)
    assert found == pytest.approx(q.moment(4) - q.entropy())


@pytest.mark.parametrize("family", ["gaussian", "logistic", "gumbel"])
@pytest.mark.parametrize("sigma", [None, 0.5])
def test_l1_fails_the_second_condition_and_not_the_first(family, sigma):
    found = analyse("abs(mu)", family, sigma, time_limit=60)
    assert (found.verdict, found.reason) == ("not-bayesian", "too-rough")
    assumption, growth, smoothness = found.checks
    assert (assumption.holds, growth.holds, smoothness.holds) == (True, True, False)


@pytest.mark.parametrize("mu", [-0.3, 0, 1e-3, 1])
def test_a_gaussian_smooths_the_kink_of_a_laplace_prior(mu):
    """The kink's second derivative, twice a Dirac mass, becomes twice the family's density."""
    penalty, h = kl("-abs(theta)").closed, 1e-3
    left, middle, right = (oracles.value(penalty, mu + step, 0.5) for step in (-h, 0, h))
    curvature = (left - 2 * middle + right) / h**2
    assert curvature == pytest.approx(2 * stats.norm(0, 0.5).pdf(mu), rel=1e-5)


def test_a_factor_is_not_a_narrower_prior():
    tempered, narrower = 4 * parse(STANDARD_KL), kl("-4*theta**2/2").closed
    assert sympy.expand((tempered - narrower).diff(SIGMA)) == -3 / SIGMA
    first, second = analyse(tempered), analyse(narrower)
    assert (first.verdict, first.temperature, first.log_prior) == ("tempered", 4, -(THETA**2) / 2)
    assert (second.verdict, second.log_prior) == ("bayesian", -2 * THETA**2)


def test_gaussian_tails_make_the_cosine_prior_proper():
    cosine = "-exp(-sigma**2/2)*cos(mu)"
    assert analyse(f"{cosine} - log(sigma)", time_limit=60).verdict == "improper"
    found = analyse(f"{cosine} + {STANDARD_KL}", time_limit=60)
    assert (found.verdict, found.log_prior) == ("bayesian", sympy.cos(THETA) - THETA**2 / 2)
    periodic = pw.KL(pw.priors.Periodic(step=2 * math.pi))
    expected = oracles.value(found.penalty, 0.7, 0.4) + float(found.constant)
    assert float(periodic(0.7, 0.4)) == pytest.approx(expected, rel=1e-6)


def test_an_averaged_loss_needs_the_kl_divided_by_n():
    problem = LinearProblem()

    def averaged(output, y):
        return (output[:, 0] - y) ** 2 / (2 * problem.noise**2) / problem.rows

    bayes = problem.fit(loss=averaged, factor=1 / problem.rows, epochs=500)
    assert problem.mean_error(bayes) < 0.1
    assert problem.sd_error(bayes) < 0.05
    undivided = problem.fit(loss=averaged, factor=1, epochs=500)
    assert (flat(undivided.std) > 5 * problem.mean_field_sd).all()


def equal_wells(t, unused=None):
    return 10 * (t**2 - 1) ** 2


def in_equal_wells(starts, **choices):
    model, one_row = pw.Model(lambda x, t: t, t=0.0), (torch.zeros(1), torch.zeros(1))
    start = {"t": torch.tensor(starts)}
    return fit(model, one_row, loss=equal_wells, start=start, epochs=500, **choices)


@pytest.mark.parametrize("on_the_left", [1, 3])
def test_without_a_penalty_any_mixture_of_minima_is_a_minimiser(on_the_left):
    starts = [-0.5] * on_the_left + [1.5] * (4 - on_the_left)
    particles = in_equal_wells(starts, family=pw.Particles(4), factor=0).particles["t"]
    assert equal_wells(particles).mean() == pytest.approx(0, abs=1e-4)
    assert (particles < 0).sum() == on_the_left


def test_a_gaussian_family_can_have_two_minimisers():
    mu, sigma = np.meshgrid(np.linspace(0, 2, 401), np.linspace(0.01, 1.5, 746))
    loss = 10 * (mu**4 + 6 * mu**2 * sigma**2 + 3 * sigma**4 - 2 * (mu**2 + sigma**2))
    best = (loss + (mu**2 + sigma**2) / 2 - np.log(sigma)).argmin()  # and its mirror image
    posterior = in_equal_wells([-1.5, 1.5], penalty=pw.KL(Normal(0.0, 1.0)), members=2)
    for index, sign in enumerate((-1, 1)):
        member = posterior.member(index)
        assert float(member.mean["t"]) == pytest.approx(sign * mu.flat[best], abs=0.03)
        assert float(member.std["t"]) == pytest.approx(sigma.flat[best], rel=0.1)
