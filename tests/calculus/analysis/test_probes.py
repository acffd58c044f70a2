"""A term that hides from fixed sample points must never pass for part of a KL."""

import random

import pytest

from priorwise.calculus import analyse
from priorwise.calculus.analysis import identity, normaliser
from priorwise.calculus.formula.deadline import Undecided

KL = "(mu**2 + sigma**2)/2 - log(sigma)"
MEAN = "(softplus(mu) - softplus(-mu))"  # this is mu, but the algebra does not see it
ANTIDERIVATIVE = "({0})*log(1 + ({0})**2) + 2*atan({0})"
BOX = f"({ANTIDERIVATIVE.format('mu + sigma')} - ({ANTIDERIVATIVE.format('mu - sigma')}))"
# A KL for each way in which one is recognised: by algebra, by many digits, and by quadrature.
KLS = [
    (KL, "gaussian"),
    ("mu**2/2 + sigma**2 - log(sigma)", "laplace"),
    (f"{KL} + sigma*(tanh(asinh(mu))**2 - mu**2/(1 + mu**2))", "gaussian"),
    (f"{KL} + sigma*({MEAN} - mu)", "gaussian"),
    ("(mu**2 + sigma**2)*0.1234567890123 - log(sigma)*1.0000000000000002", "gaussian"),
    ("0.70710678118654*mu**2 + sigma**2/sqrt(2) - log(sigma)", "gaussian"),
    (f"({MEAN}**2 + sigma**2)/2 - log(sigma)", "gaussian"),
    (f"({MEAN}**2 + 2*sigma**2)/2 - log(sigma)", "laplace"),
    (f"{BOX}/(2*sigma) - log(sigma)", "uniform"),
]
HIDDEN = [
    "sigma*sin(pi*{x}*{large})**2",
    "sigma*sin(pi*{x}*2**60)**8",
    "relu({x} - {large})",
    "sigma*relu(-mu - {large})",
    "sigma*heaviside(log({x}**2) - {far})",
    "relu({small} - sigma)",
    "sigma*exp(-{large}*({x} - {far})**2)",
    "sigma*exp(-{large}*(log({x}**2) - 3)**2)",
    "sigma*exp(-{large}*(mu - {far}*sigma)**2)",
    "sigma*(1 + tanh({x} - {large}))",
    "softplus(sigma - {large})",
    "sigma*relu({small} - abs({x} - {far}))",
    "where({far} < sigma < {far} + {small}, 1, 0)",
    "where(mu > {far} and {small} < sigma < 2*{small}, 1, 0)",
    "where(sigma == {far}, 1, 0)",
    "relu(sin(sigma) - 1 + {small})",
    "abs(sigma - {large}) + sigma",
    "{small}**4*sigma",
    "sqrt(sigma**2 + {small}**2) - sigma",
]


def hidden_term(draw, template):
    return template.format(
        x=draw.choice(["mu", "sigma"]),
        large=draw.choice(["1000", "1e5", "1e9", "1e20"]),
        small=draw.choice(["1e-3", "1e-6", "1e-12"]),
        far=draw.choice(["17", "100", "512.5"]),
    )


@pytest.mark.parametrize(
    "penalty",
    [f"{KL} + sigma*sin(pi*mu/0.001)**2", f"({MEAN}^2 + sigma^2)/2 - log(sigma) + relu(sigma-100)"],
)
def test_a_term_at_round_points_or_in_a_far_range_is_refuted(penalty):
    assert analyse(penalty, time_limit=60).verdict == "not-bayesian"


@pytest.fixture
def without_proofs(monkeypatch):
    """Leaves every identity to the values, which is also quicker."""
    monkeypatch.setattr(identity, "_reduced", lambda expression, *_: expression)


@pytest.mark.parametrize(("penalty", "family"), KLS[2:-1])
def test_values_accept_the_kls_that_hide_them(penalty, family, without_proofs):
    assert analyse(penalty, family, time_limit=60).log_prior is not None


@pytest.mark.parametrize("seed", range(len(HIDDEN)))
def test_no_hidden_term_is_accepted(seed, without_proofs):
    draw = random.Random(seed)
    penalty, family = draw.choice(KLS)
    found = analyse(f"{penalty} + {hidden_term(draw, HIDDEN[seed])}", family)
    assert found.log_prior is None


@pytest.mark.parametrize(
    ("penalty", "family", "sigma"),
    [
        ("log(cosh(mu/3)) + 1/(2 + cos(mu/9) + cosh(1000*mu - 5e5))", "logistic", 0.5),
        (
            "norm(mu)**2 + norm(sigma)**2 + mu[0]*mu[1] - log(sigma[0]*sigma[1])"
            f" + sigma[1]*({MEAN.replace('mu', 'mu[0]')} - mu[0] + exp(-(mu[1] - 1e4)**2))",
            "gaussian",
            None,
        ),
    ],
)
def test_nor_at_a_fixed_scale_or_in_a_block(penalty, family, sigma):
    assert analyse(penalty, family, sigma).log_prior is None


def test_values_do_not_call_a_prior_proper_whose_tails_turn_far_out(monkeypatch):
    def undecided(*_):
        raise Undecided

    monkeypatch.setattr(normaliser, "is_integrable", undecided)
    assert analyse("log(1 + mu**2)", "dirac").verdict == "bayesian"
    for turn in ("- 1e-100*mu**2", "*(1 - tanh(log(1 + mu**2) - 300))"):
        assert analyse(f"log(1 + mu**2){turn}", "dirac").verdict == "undecided"
