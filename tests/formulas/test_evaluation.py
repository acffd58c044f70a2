import random

import mpmath
import pytest
import sympy
import torch

from priorwise import calculus
from priorwise.calculus import FUNCTIONS, MU
from priorwise.calculus.formula.evaluation import precise
from priorwise.errors import FormulaError
from priorwise.formulas import TensorOperations, evaluate, program, stabilise
from priorwise.formulas.tensors import scaled_expint

CALLS = {
    "min": "min(mu, 1, mu**2)",
    "max": "max(mu, 1, mu**2)",
    "where": "where(mu > 1, log(mu - 1), sqrt(1 - mu))",
    "piecewise": "piecewise(mu < 0.5 or mu == 7, mu**2, not (1 < mu <= 3), sin(mu), 2)",
    "polygamma": "polygamma(1, mu)",
    "zeta": "zeta(3)*mu",
    "norm": "norm(mu, 2)",
}
OTHERS = [
    "2**mu + mu**mu + mu**(1/3) + mu**-2.5 + mu**70",
    "abs(log(mu)) + sign(log(mu))*mu + abs(sqrt(mu) - 1)",
    "tan(mu + pi/2)",
    "gamma(-mu)",
    "log(2)*mu + EulerGamma",
    "3 - 3*exp(mu)",
    "log(mu*exp(-mu) + (mu - 0.1)*exp(-mu**2))",
    "log(1 - erf(mu)) + log(2 - erfc(mu))",
    "where(mu > 0.5, where(mu > 1, sqrt(mu - 1), log(mu - 0.5)), sqrt(0.5 - mu))",
]


def value_and_gradients(expression, x):
    """The value, its gradient by autograd, and the gradient that the fused path derives."""
    mu = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    value = evaluate(expression, {"mu": mu}, mu)
    (gradient,) = torch.autograd.grad(value + 0 * mu, mu)
    ops = TensorOperations(mu.dtype, mu.device)
    (derived,) = program(stabilise(expression).diff(MU))(ops, {"mu": mu.detach()})
    return [value.item(), gradient.item(), float(derived)]


def by_mpmath(expression, x):
    function, h = precise(expression, 60), sympy.Rational(1, 10**15)
    left, middle, right = (function({MU: sympy.Rational(x) + k * h}) for k in (-1, 0, 1))
    return [float(middle), *[float((right - left) * 10**15 / 2)] * 2]


@pytest.mark.parametrize(
    "text", [CALLS.get(name.lower(), f"{name}(mu)") for name in FUNCTIONS] + OTHERS
)
def test_everything_that_the_parser_reads_matches_mpmath(text):
    expression = calculus.parse(text)
    for x in (0.3, 0.8, 1.7, 4.2):
        assert value_and_gradients(expression, x) == pytest.approx(
            by_mpmath(expression, x), rel=1e-8, abs=1e-12
        )


@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("softplus(mu)", 2000.0),
        ("sigmoid(mu)", -2000.0),
        ("exp(mu)/(1 + exp(mu))", 2000.0),
        ("log(cosh(mu))", -2000.0),
        ("log(exp(-mu**2/2) + 100*exp(-mu**2/2e-4))", 500.0),
        ("log(mu*exp(-mu**2) + exp(-mu**4))", 100.0),
        ("log(1 + erf(mu))", -8.0),
        ("log(erfc(mu))", 100.0),
        ("log(gamma(1 + mu**2))", 100.0),
        ("log(exp(mu**2/2)*E1(mu**2/2))", 1e5),
        ("mu**2/2 + log(E1(mu**2/2))", 1e5),
        ("log(log(1 + 2/mu**2))", 1e10),
        ("expm1(mu)", 1e-12),
    ],
)
def test_tails_neither_overflow_nor_cancel(text, x):
    expression = calculus.parse(text)
    assert value_and_gradients(expression, x) == pytest.approx(
        by_mpmath(expression, x), rel=1e-8, abs=1e-40
    )


def test_random_formulas_match_mpmath():
    draw = random.Random(0)
    wrappers = ["sin({})", "tanh({})", "abs({})", "softplus({})", "erf({})", "log(1 + ({})**2)"]
    wrappers += ["exp(-({})**2)", "sigmoid({})", "relu({})", "1/cosh({})"]

    def grown(depth):
        if not depth:
            return f"{draw.uniform(-1, 1):.2f}*mu + {draw.uniform(-1, 1):.2f}"
        left, right = (draw.choice(wrappers).format(grown(depth - 1)) for _ in range(2))
        return left + draw.choice("+-*") + right

    for _ in range(25):
        expression, x = calculus.parse(grown(2)), draw.uniform(-3, 3)
        assert value_and_gradients(expression, x) == pytest.approx(
            by_mpmath(expression, x), abs=1e-9
        )


@pytest.mark.parametrize("order", [1, 2])
def test_scaled_exponential_integral(order):
    x = torch.cat([torch.logspace(-200, 200, 41, dtype=torch.float64), torch.linspace(0.5, 9, 35)])
    expected = [float(mpmath.exp(v) * mpmath.expint(order, v)) for v in x.tolist()]
    assert scaled_expint(order, x).tolist() == pytest.approx(expected, rel=1e-12, abs=0)
    assert torch.autograd.gradgradcheck(
        lambda v: scaled_expint(order, v), x[-35::6].requires_grad_()
    )


def test_an_unknown_function_is_named():
    with pytest.raises(FormulaError, match="besselj"):
        evaluate(sympy.besselj(0, MU), {"mu": torch.ones(1)}, torch.ones(1))
