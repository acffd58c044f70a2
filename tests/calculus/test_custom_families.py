import pickle

import pytest
import sympy
from calculus import oracles
from scipy import stats

from priorwise.calculus import SIGMA, analyse, from_characteristic, from_density, kl, parse
from priorwise.errors import ObjectiveError


@pytest.mark.parametrize(
    ("density", "twin", "assumption"),
    [
        ("max(1 - abs(z), 0)", stats.triang(0.5, -1, 2), False),
        ("1/cosh(z)", stats.hypsecant(), None),
        ("exp(-z**4)", stats.gennorm(4), False),
        ("where(z > 0, z*exp(-z), 0)", stats.gamma(2, -2), False),
    ],
)
def test_a_density_is_normalised_centred_and_checked(density, twin, assumption):
    family = from_density(density)
    assert float(family.variance) == pytest.approx(twin.var())
    assert float(family.entropy.subs(SIGMA, 1)) == pytest.approx(twin.entropy())
    assert pickle.loads(pickle.dumps(family)) == family

    found = analyse("mu**4 + cos(mu)", family, 1)
    assert found.checks[0].holds is assumption
    smoothed = [
        twin.expect(
            lambda z, m=m: float(found.log_prior.subs(parse("theta", ("theta",)), m + z)),
            lb=max(twin.support()[0], -40),
            ub=min(twin.support()[1], 40),
        )
        for m in (0, 1)
    ]
    assert smoothed[0] - smoothed[1] == pytest.approx(
        oracles.value(parse("mu**4 + cos(mu) - 1"), 1, 1), 1e-5
    )


def test_a_variance_known_only_numerically_still_matches_its_formula():
    family = from_density("1/cosh(z)")
    assert analyse("mu**2 + pi**2*sigma**2/4 - log(sigma)", family).verdict == "bayesian"
    assert analyse("mu**2 + 2.467*sigma**2 - log(sigma)", family).verdict == "not-bayesian"


@pytest.mark.parametrize(
    ("function", "twin", "assumption"),
    [
        ("exp(-t**2/2)", "gaussian", True),
        ("1/(1 + t**2)", "laplace", False),
        ("sin(t)/t", "uniform", False),
        ("pi*t/sinh(pi*t)", "logistic", True),
    ],
)
def test_a_characteristic_function_matches_its_named_family(function, twin, assumption):
    family, prior = from_characteristic(function), "-theta**4 + cos(2*theta)"
    gap = kl(prior, family).closed - kl(prior, twin).closed
    assert oracles.value(gap, 0.3, 0.4) == pytest.approx(oracles.value(gap, 1.1, 0.9))
    found = analyse(kl(prior, twin).closed, family, time_limit=60)
    assert (found.verdict, found.constant, found.checks[0].holds) == ("bayesian", None, assumption)


def test_heavy_tails_limit_the_penalties():
    cauchy = from_characteristic("exp(-abs(t))")
    assert cauchy.variance == sympy.oo
    assert analyse("mu**2 - log(sigma)", cauchy).reason == "grows-too-fast"
    assert analyse("exp(-sigma)*cos(mu) - log(sigma)", cauchy).verdict == "improper"


@pytest.mark.parametrize(
    ("build", "text", "words"),
    [
        (from_density, "z*exp(-z**2)", "negative"),
        (from_density, "1/(1 + abs(z))", "infinite"),
        (from_characteristic, "2*exp(-t**2)", "1 at t = 0"),
        (from_characteristic, "exp(-t**4)", "positive definite"),
        (from_characteristic, "cos(t)", "no density"),
    ],
)
def test_what_is_no_distribution_is_refused(build, text, words):
    with pytest.raises(ObjectiveError, match=words):
        build(text)
