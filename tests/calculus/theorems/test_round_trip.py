"""Prior to penalty to prior, over seeded random priors. PRIORWISE_ROUND_TRIPS sets how many."""

import os
import random

import pytest
import sympy
from calculus import oracles

from priorwise.calculus import SIGMA, Divergence, analyse, kl, parse, to_text

COUNT = int(os.environ.get("PRIORWISE_ROUND_TRIPS", "36"))
FAMILIES = ["dirac", *oracles.POSTERIORS]
_SMOOTH = ["{c}*theta**3", "{c}*theta", "{c}*(theta - {k})**2"]
_WAVES = [
    "{c}*cos({w}*theta)",
    "{c}*sin({w}*theta + {k})",
    "{c}*theta*sin({w}*theta)",
    "{c}*cos(theta)**2",
]
_KINKS = ["{c}*abs(theta - {k})", "{c}*relu(theta - {k})", "{c}*sign(theta - {k})"]
_SPLINES = [
    "{c}*abs(theta)**3",
    "{c}*where(abs(theta) < {w}, theta**2/2, {w}*abs(theta) - {w}**2/2)",
]
_BUMPS = [
    "{c}*exp(-{w}*(theta - {k})**2)",
    "{c}*theta*exp(-theta**2)*cos({w}*theta)",
    "{c}*erf({w}*theta - {k})",
]
_POWERS = [
    "{w}*log(theta)",
    "{c}*theta",
    "{c}*sqrt(theta)",
    "-{w}*log(theta)**2",
    "{c}*theta*log(theta)",
]
TERMS = {
    "dirac": [*_SMOOTH, *_WAVES, *_KINKS, *_SPLINES, *_BUMPS, "{c}*log(cosh(theta))"],
    "gaussian": [*_SMOOTH, *_WAVES, *_KINKS, *_SPLINES, *_BUMPS, "-{w}*cosh(theta/2)"],
    "laplace": _SMOOTH + _WAVES + _KINKS + _SPLINES,
    "uniform": [*_SMOOTH, *_WAVES, *_KINKS, *_SPLINES, "-{w}*exp(theta)"],
    "logistic": _SMOOTH + _WAVES + _KINKS,
    "gumbel": [*_SMOOTH, "{c}*cos({w}*theta)"],
    "student-t(7)": _SMOOTH + _WAVES,
    "lognormal": [*_POWERS, "-{w}/theta", "{c}*cos(log(theta))"],
    "gamma": _POWERS,
}
EXTRAS = [
    "sigma",
    "sigma**2/100",
    "-sigma**3",
    "1/sigma",
    "sqrt(sigma)",
    "exp(-sigma)",
    "log(1 + sigma)",
    "log(sigma)**2",
    "sin(sigma)",
    "max(sigma, 2)",
    "sigma*log(sigma)",
]


def random_prior(draw, family):
    """A log-prior, and whether it is proper by construction."""
    positive = family in ("lognormal", "gamma")
    proper = draw.random() < 0.8
    terms = [("-" if proper else "") + ("{w}*theta**2" if positive else "{w}*theta**4")]
    terms += draw.sample(TERMS[family], draw.randint(1, 3))
    if not proper:
        terms = [term for term in terms if "exp(theta)" not in term and "cosh" not in term]

    def fill(term):
        c, w, k = draw.choice([-7, -3, -1, 1, 2, 5]), draw.randint(1, 6), draw.randint(-4, 4)
        return term.format(c=f"({c}/5)", w=f"({w}/2)", k=f"({k}/2)")

    return parse(" + ".join(map(fill, terms)), ("theta",)), proper


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_prior_comes_back_from_its_penalty(seed):
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    prior, proper = random_prior(draw, family)
    positive, verdict = family in ("lognormal", "gamma"), "bayesian" if proper else "improper"
    penalty = kl(prior, family)
    assert parse(to_text(penalty.closed)) == penalty.closed

    if family != "dirac":
        mu, sigma = draw.uniform(0.2, 2), draw.uniform(0.2, 0.7)
        rest = oracles.expectation(penalty.remainder, oracles.POSTERIORS[family](mu, sigma))
        expected = oracles.kl(prior, family, mu, sigma)
        assert oracles.value(penalty.closed, mu, sigma) + rest == pytest.approx(
            expected, 1e-6, 1e-6
        )

    forms = [penalty]
    if penalty.remainder == 0:
        forms = [to_text(penalty.closed), to_text(sympy.expand(penalty.closed)).replace("**", "^")]
    for form in forms:
        found = analyse(form, family, time_limit=60)
        assert (found.verdict, found.temperature, found.exact) == (verdict, 1, True), found
        assert oracles.spread(found.log_prior - prior, positive) < 1e-8

    if family != "dirac":
        extra = parse(draw.choice(EXTRAS))
        spoilt = analyse(
            Divergence(penalty.closed + extra, penalty.remainder), family, time_limit=60
        )
        assert (spoilt.verdict, spoilt.reason) == ("not-bayesian", "depends-on-scale"), spoilt
        assert oracles.spread(spoilt.repair_log_prior - prior, positive) < 1e-8

    if family != "dirac" and seed % 2:
        # With a number for sigma, the formula no longer shows what it was smoothed from.
        fixed = Divergence(penalty.closed.subs(SIGMA, sympy.Rational(2, 5)), penalty.remainder)
        found = analyse(fixed, family, 0.4, time_limit=60)
        if not (family == "logistic" and found.verdict == "undecided"):  # kinks have no inverse
            assert found.verdict == verdict, found
            assert oracles.spread(found.log_prior - prior, positive) < 1e-8
