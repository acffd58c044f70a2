import numpy as np
import pytest
import sympy
from calculus import oracles

from priorwise.calculus import MU, SIGMA, THETA, get_family, kl, parse, to_text
from priorwise.errors import ObjectiveError

HUBER = "-where(abs(theta) < 1, theta**2/2, abs(theta) - 1/2)"
CLOSED = [
    *(("-theta**4 + theta**3", family) for family in oracles.POSTERIORS),
    *((HUBER, family) for family in ("gaussian", "laplace", "uniform")),
    *(("-abs(theta - 1/2)", family) for family in ("gaussian", "laplace", "uniform", "logistic")),
    *(
        ("theta**2*sin(2*theta + 1)", f)
        for f in ("gaussian", "laplace", "logistic", "student-t(7)")
    ),
    ("theta*exp(-(theta - 1)**2)*cos(3*theta)", "gaussian"),
    ("-theta*(1 + erf(theta))", "gaussian"),
    ("-cosh(theta)", "uniform"),
    ("-theta - exp(-theta)", "gumbel"),
    ("-abs(log(theta)) - 1/theta", "lognormal"),
    ("2*log(theta) - theta", "gamma"),
]


def prior(text):
    return parse(text, ("theta",))


@pytest.mark.parametrize(("text", "family"), CLOSED)
def test_closed_forms_agree_with_quadrature(text, family):
    found = kl(text, family)
    assert found.remainder == 0
    assert parse(to_text(found.closed)) == found.closed
    for mu, sigma in [(0.3, 0.2), (1.9, 0.6)]:
        expected = oracles.kl(prior(text), family, mu, sigma)
        assert oracles.value(found.closed, mu, sigma) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("text", "family"),
    [
        c
        for c in CLOSED
        if c[1] in ("gaussian", "laplace", "logistic", "uniform") and "cosh" not in c[0]
    ],
)
def test_closed_forms_stay_finite_in_float32(text, family):
    mu, sigma = np.meshgrid(np.float32([-1e3, -1, 0, 1e-3, 1e3]), np.float32([1e-8, 1e-3, 1, 1e3]))
    assert np.isfinite(oracles.function(kl(text, family).closed, MU, SIGMA)(mu, sigma)).all()


def test_only_the_terms_with_no_closed_form_are_left():
    found = kl("-theta**2 - log(cosh(theta))")
    assert found.remainder == prior("log(cosh(theta))")
    assert found.closed == kl("-theta**2").closed


def test_terms_that_cancel_far_out_stay_together():
    horseshoe = prior("theta**2/2 + log(E1(theta**2/2))")
    assert kl(horseshoe).remainder == -horseshoe


def test_a_shifted_prior_is_not_expanded():
    loc, scale = sympy.Symbol("loc", real=True), sympy.Symbol("scale", positive=True)
    closed = kl(-((THETA - loc) ** 2) / (2 * scale**2)).closed
    assert closed + get_family("gaussian").entropy == ((MU - loc) ** 2 + SIGMA**2) / (2 * scale**2)
    laplace = kl(-abs(THETA - loc) / scale).closed.subs({loc: 1, scale: 2})
    expected = oracles.kl(prior("-abs(theta - 1)/2"), "gaussian", 0.4, 0.7)
    assert oracles.value(laplace, 0.4, 0.7) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "family"),
    [
        ("-exp(theta**2)", "gaussian"),
        ("-exp(theta)", "laplace"),
        ("-exp(theta)", "gumbel"),
        ("-theta**4", "student-t(4)"),
        ("-1/theta**2", "gaussian"),
        ("log(theta) - theta", "gaussian"),
        ("-exp(theta)", "lognormal"),
        ("-1/theta", "gamma"),
    ],
)
def test_a_divergent_expectation_is_refused(text, family):
    with pytest.raises(ObjectiveError, match="diverges"):
        kl(text, family)


def test_a_fixed_scale_can_make_an_expectation_finite():
    found = kl("-exp(theta)", "laplace", sigma=0.5)
    expected = oracles.kl(prior("-exp(theta)"), "laplace", 0.3, 0.5)
    assert oracles.value(found.closed, 0.3, 0.5) == pytest.approx(expected)
