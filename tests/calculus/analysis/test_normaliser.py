import math

import pytest
from calculus import oracles

from priorwise.calculus import log_normaliser, parse

HUBER = "-where(abs(theta) < 1, theta**2/2, abs(theta) - 1/2)"


def prior(text):
    return parse(text, ("theta",))


@pytest.mark.parametrize(
    "text",
    [
        "-theta**2/2 + theta",
        "-abs(theta - 1)/3",
        "-abs(theta)**1.5",
        "-2*log(1 + theta**2/3)",
        "-theta**4 + 6*theta**2",
        "-log(cosh(theta))",
        "theta - exp(theta)",
        "3*cos(2*theta) - theta**2/2",
        "-relu(theta) - 3*relu(-theta)",
        HUBER,
    ],
)
def test_normalisers_agree_with_quadrature(text):
    assert float(log_normaliser(prior(text))) == pytest.approx(
        oracles.log_integral(prior(text)), abs=1e-7
    )


@pytest.mark.parametrize(
    ("text", "integral"),
    [
        ("log(exp(-theta**2/2) + 1e4*exp(-1e8*theta**2/2))", 2 * math.sqrt(2 * math.pi)),
        ("-log(cosh(50*(theta - 1000)))", math.pi / 50),
        ("theta**2/2 + log(E1(theta**2/2))", math.sqrt(2 * math.pi**3)),
        ("2*log(theta) - 2*theta", 1 / 4),
        ("-log(abs(theta))/2 - theta**2", math.gamma(1 / 4)),
    ],
)
def test_normalisers_of_spikes_far_peaks_and_poles(text, integral):
    assert float(log_normaliser(prior(text))) == pytest.approx(math.log(integral), abs=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "0",
        "cos(theta)",
        "-theta",
        "-log(1 + theta**2)/2",
        "-softplus(theta)",
        "-min(abs(theta), 3)",
        "-log(abs(theta)) - theta**2",
        "-theta**2*sin(theta)",
        "1/theta**2 - theta**2",
    ],
)
def test_improper_priors_have_no_normaliser(text):
    assert log_normaliser(prior(text)) is None


@pytest.mark.parametrize(
    ("text", "integral"),
    [
        ("-sqrt(2 - theta)", 2),
        ("2*log(3 - theta) + theta", 2 * math.exp(3)),
        ("-(theta + 2)**(1/3)", 6),
        ("-(-theta)**0.25", 24),
    ],
)
def test_a_density_on_either_half_line_is_normalised_there(text, integral):
    assert float(log_normaliser(prior(text))) == pytest.approx(math.log(integral))
