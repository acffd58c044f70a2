import itertools

import numpy as np
import pytest
import sympy
from scipy import stats

from priorwise.calculus import analyse, kl, parse
from priorwise.calculus.theorems import several_weights

MEAN, COVARIANCE = np.array([0.4, -0.9]), np.array([[0.5, 0.2], [0.2, 0.3]])


def prior(text):
    return parse(text, ("theta",))


def gauss_hermite(log_prior, covariance):
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    points = MEAN + np.array([*itertools.product(nodes, nodes)]) @ np.linalg.cholesky(covariance).T
    values = sympy.lambdify([prior("theta[0]"), prior("theta[1]")], log_prior, dummify=True)(
        *points.T
    )
    return values @ np.outer(weights, weights).ravel() / weights.sum() ** 2


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "-theta[0]**2 - theta[0]*theta[1] - theta[1]**2",
        "-norm(theta)**4 + theta[0]*theta[1]**2",
        "cos(theta[0] - 2*theta[1]) - norm(theta)**2",
    ],
)
def test_coupled_priors_agree_with_quadrature_and_come_back(text, full):
    penalty, covariance = (
        kl(text, full_covariance=full),
        COVARIANCE if full else COVARIANCE * np.eye(2),
    )
    values = {"det(Sigma)": np.linalg.det(covariance), "Sigma[0, 1]": covariance[0, 1]}
    for i in (0, 1):
        values |= {
            f"mu[{i}]": MEAN[i],
            f"Sigma[{i}, {i}]": covariance[i, i],
            f"sigma[{i}]": covariance[i, i] ** 0.5,
        }
    plain = prior(text.replace("norm(theta)", "norm(theta[0:2])"))
    expected = (
        -gauss_hermite(plain, covariance) - stats.multivariate_normal(MEAN, covariance).entropy()
    )
    assert float(penalty.closed.subs({parse(n): v for n, v in values.items()})) == pytest.approx(
        expected
    )

    found = analyse(penalty.closed, time_limit=60)
    assert (found.verdict, found.block) == ("bayesian", (0, 1))
    assert sympy.expand(found.log_prior - plain) == 0


@pytest.mark.parametrize("determinant", ["det(Sigma)", "Sigma[0, 0]*Sigma[1, 1] - Sigma[0, 1]**2"])
def test_a_quadratic_form_is_a_gaussian_prior(determinant):
    form = "mu[0]**2 + mu[0]*mu[1] + mu[1]**2"
    found = analyse(f"{form} + trace(Sigma) + Sigma[0, 1] - log({determinant})/2")
    assert (found.verdict, found.exact) == ("bayesian", True)
    assert float(found.constant) == pytest.approx(-(np.log(3) + 2) / 2)  # -(log|B| + N)/2
    assert analyse(f"{form} + trace(Sigma) - log({determinant})/2").reason == "depends-on-scale"


def test_a_quadratic_form_works_in_any_family_through_its_variance():
    form = "mu[0]**2 + mu[0]*mu[1] + mu[1]**2 - log(sigma[0]*sigma[1])"
    assert analyse(f"{form} + 2*norm(sigma)**2", "laplace").verdict == "bayesian"
    assert analyse(f"{form} + norm(sigma)**2", "laplace").verdict == "not-bayesian"


@pytest.mark.parametrize(
    ("penalty", "verdict"),
    [
        ("mu[0]**2 + 3*mu[0]*mu[1] + mu[1]**2", "improper"),
        ("(mu[0] - mu[1])**2", "improper"),
        ("mu[0]**4 + mu[1]**4 + mu[0]**2*mu[1]", "bayesian"),
        ("mu[0]**4 + mu[1]**4 + 3*mu[0]**3*mu[1]", "improper"),
        ("abs(mu[0] - mu[1]) + norm(mu)**2", "not-bayesian"),
    ],
)
def test_coupled_penalties_at_a_fixed_scale(penalty, verdict):
    assert analyse(penalty, sigma=0.5).verdict == verdict


def test_group_lasso_is_repaired_through_its_blocks():
    found = analyse("norm(mu[0:2]) + 2*norm(mu[2:5])")
    assert found.reason == "too-rough"
    assert found.repair_log_prior == prior("-norm(theta[0:2]) - 2*norm(theta[2:5])")
    repaired = analyse(found.repair)
    assert repaired.verdict == "bayesian"
    assert float(repaired.normaliser) == pytest.approx(2 * np.pi * np.pi)
    assert analyse("norm(mu)", dimension=7).repair_log_prior == prior("-norm(theta)")


def test_a_repaired_fused_lasso_is_recognised():
    repair = analyse("abs(mu[0] - mu[1]) + norm(mu)**2").repair
    assert repair.remainder == 0
    assert analyse(repair.closed, time_limit=60).verdict == "bayesian"


def test_blocks_must_share_one_temperature():
    one = "(mu[{0}]**2 + sigma[{0}]**2 - log(sigma[{0}]))".format
    assert analyse(f"2*{one(0)} + 2*{one(1)}").temperature == 2
    assert analyse(f"{one(0)} + 2*{one(1)}").reason == "depends-on-scale"
    assert analyse(f"{one(0)} - log(sigma[1])").verdict == "improper"


def test_a_sum_over_blocks_is_settled_one_block_at_a_time(monkeypatch):
    calls, settle = [], several_weights.at_free_scale
    monkeypatch.setattr(several_weights, "at_free_scale", lambda *a: calls.append(a) or settle(*a))
    terms = (f"(mu[{i}]**2 + sigma[{i}]**2)/{i % 3 + 1} - log(sigma[{i}])" for i in range(60))
    found = analyse(" + ".join(terms), time_limit=60)
    assert found.log_prior == prior(" + ".join(f"-theta[{i}]**2/{i % 3 + 1}" for i in range(60)))
    assert len(calls) == 3


@pytest.mark.parametrize(
    ("penalty", "family"),
    [
        ("exp(mu[0]*mu[1]) - log(sigma[0]*sigma[1])", "gaussian"),
        ("exp(-mu[0]*mu[1])", "gaussian"),
        ("1/abs(mu[0] - mu[1])", "gaussian"),
        ("1/norm(mu)**2", "gaussian"),
        ("exp(norm(mu)**2)", "gaussian"),
        ("exp(norm(mu))", "laplace"),
        ("norm(mu)**7", "student-t(5)"),
        ("tan(mu[0]) + mu[1]**2", "gaussian"),
    ],
)
def test_a_limit_without_an_expectation_is_no_repair(penalty, family):
    found = analyse(penalty, family)
    assert (found.verdict, found.reason, found.repair) == ("not-bayesian", "grows-too-fast", None)


@pytest.mark.parametrize(
    ("penalty", "family", "dimension"),
    [
        ("1/norm(mu)**2", "gaussian", 3),
        ("exp(norm(mu))", "gaussian", 2),
        ("exp(mu[0]*mu[1])", "uniform", 2),
        ("mu[0]**3*mu[1]**3", "student-t(5)", 2),
    ],
)
def test_a_limit_that_only_just_has_an_expectation_is_a_repair(penalty, family, dimension):
    assert analyse(penalty, family, dimension=dimension).repair is not None
