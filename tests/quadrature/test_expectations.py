import itertools
import math
import weakref

import mpmath
import numpy as np
import pytest
import sympy
import torch
from scipy import integrate, special, stats

from priorwise import calculus
from priorwise.errors import ObjectiveError
from priorwise.quadrature import expectation, features
from priorwise.quadrature.chunks import CHUNK

GAUSSIAN = calculus.get_family("gaussian")


def horseshoe(t):
    x = t * t / 2
    return -np.log(np.exp(x) * special.exp1(x) if x < 500 else (1 - (1 - 2 / x) / x) / x)


# A formula, its twin in NumPy, and where it is sharp.
INTEGRANDS = {
    "laplace": ("abs(theta - 0.3)", lambda t: abs(t - 0.3), [0.3]),
    "cauchy": ("log(1 + theta**2/1e-4)", lambda t: np.log1p(t * t / 1e-4), [0]),
    "cusp": ("sqrt(abs(theta))", lambda t: abs(t) ** 0.5, [0]),
    "spike": (
        "-log(exp(-theta**2/2) + 1000*exp(-(theta - 1)**2/2e-6))",
        lambda t: -np.logaddexp(-t * t / 2, np.log(1000) - (t - 1) ** 2 / 2e-6),
        [1, 0.996, 1.004],
    ),
    "horseshoe": ("-log(exp(theta**2/2)*E1(theta**2/2))", horseshoe, [0]),
    "pole": ("log(abs(theta))", lambda t: np.log(abs(t)), [0]),
    "jump": ("sign(theta - 1)", lambda t: np.sign(t - 1), [1]),
    "roots": ("abs(theta**2 - 2)", lambda t: abs(t * t - 2), [-(2**0.5), 2**0.5]),
    "periodic": ("log(1.5 + cos(3*theta))", lambda t: np.log(1.5 + np.cos(3 * t)), []),
}
TWINS = {
    "gaussian": lambda m, s: stats.norm(m, s),
    "laplace": lambda m, s: stats.laplace(m, s),
    "logistic": lambda m, s: stats.logistic(m, s),
    "uniform": lambda m, s: stats.uniform(m - s, 2 * s),
    "gumbel": lambda m, s: stats.gumbel_r(m - np.euler_gamma * s, s),
    "student-t(5)": lambda m, s: stats.t(5, m, s),
    "lognormal": lambda m, s: stats.lognorm(s, scale=m),
    "gamma": lambda m, s: stats.gamma(s**-2, scale=m * s**2),
}


def formula(text):
    return calculus.parse(text, ("theta",), free_constants=True)


def with_gradient(integrand, mu, sigma, family=GAUSSIAN, dtype=torch.float64):
    mu, sigma = (torch.as_tensor(x, dtype=dtype).clone().requires_grad_() for x in (mu, sigma))
    value = expectation(integrand, {}, mu, sigma, family)
    return value.detach(), *torch.autograd.grad(value.sum(), (mu, sigma), materialize_grads=True)


@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")
@pytest.mark.parametrize("name", INTEGRANDS)
def test_gaussian_values_and_gradients_match_quadpack(name):
    text, twin, places = INTEGRANDS[name]
    for mu, sigma in [(0.0, 1.0), (0.3, 1e-3), (1.2, 0.5), (-3.0, 7.0), (1e-3, 2e-3), (1.0, 0.02)]:
        near = [
            (p + s * 10.0**k - mu) / sigma for p in places for k in range(-9, 1) for s in (1, -1)
        ]
        near += [(p - mu) / sigma for p in places]
        edges = sorted({*range(-9, 10), *(z for z in near if abs(z) < 9)})
        expected = [
            sum(
                integrate.quad(
                    lambda z, m, s, w: twin(m + s * z) * w(z, s) * math.exp(-z * z / 2),
                    a,
                    b,
                    (mu, sigma, score),
                    epsabs=1e-12,
                    epsrel=1e-11,
                )[0]
                for a, b in itertools.pairwise(edges)
            )
            / math.sqrt(2 * math.pi)
            for score in (lambda z, s: 1, lambda z, s: z / s, lambda z, s: (z * z - 1) / s)
        ]
        found = with_gradient(formula(text), mu, sigma)
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


def by_scipy(twin, places, q):
    """Gauss-Legendre on a fixed fine mesh, with SciPy's densities."""
    levels = np.concatenate([np.geomspace(1e-15, 0.01, 60), np.linspace(0.01, 0.5, 60)])
    edges = np.concatenate([q.ppf(levels), q.isf(levels)])
    near = [p + s * np.append(np.geomspace(1e-13, 3, 90), 0) for p in places for s in (1, -1)]
    edges = np.unique(np.concatenate([edges, *near]).clip(edges.min(), edges.max()))
    nodes, weights = np.polynomial.legendre.leggauss(16)
    half = np.diff(edges)[:, None] / 2
    theta = edges[:-1, None] + half * (1 + nodes)
    return (np.vectorize(twin)(theta) * q.pdf(theta) * half * weights).sum()


@pytest.mark.parametrize("family", TWINS)
@pytest.mark.parametrize("name", ["laplace", "cauchy", "spike", "jump", "pole"])
def test_every_family_matches_scipy(family, name):
    text, twin, places = INTEGRANDS[name]
    mu, sigma, h = 0.62, 0.7, 1e-4

    def oracle(m, s):
        return by_scipy(twin, places, TWINS[family](m, s))

    expected = [
        oracle(mu, sigma),
        (oracle(mu + h, sigma) - oracle(mu - h, sigma)) / (2 * h),
        (oracle(mu, sigma + h) - oracle(mu, sigma - h)) / (2 * h),
    ]
    found = with_gradient(formula(text), mu, sigma, calculus.get_family(family))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("family", TWINS)
@pytest.mark.parametrize("name", ["cauchy", "cusp", "spike", "horseshoe", "periodic"])
def test_float32_stays_finite_over_the_whole_range(family, name):
    family = calculus.get_family(family)
    sizes = [1e-6, 0.3, 1.0, 1e3] + [0.0, -1e3] * (not family.multiplicative)
    scales = torch.logspace(-8, 0 if family.multiplicative else 3, 6)
    mu, sigma = torch.meshgrid(torch.tensor(sizes), scales, indexing="ij")
    for part in with_gradient(formula(INTEGRANDS[name][0]), mu, sigma, family, torch.float32):
        assert part.dtype == torch.float32
        assert part.isfinite().all()


def test_a_tiny_scale_keeps_the_digits_of_the_gradient():
    mu = torch.tensor([1e-9, 0.5, 1e3], dtype=torch.float64)
    _, gradient, _ = with_gradient(formula("log(1 + theta**2)"), mu, torch.full_like(mu, 1e-8))
    torch.testing.assert_close(gradient, 2 * mu / (1 + mu**2), rtol=1e-9, atol=0)


@pytest.mark.parametrize("sigma", [0.4, 3.0, 40.0, 1e3])
@pytest.mark.parametrize("family", ["gaussian", "laplace"])
def test_a_periodic_term_matches_its_fourier_series(family, sigma):
    mu, scale = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.37, sigma))
    k = torch.arange(1, 20_000, dtype=torch.float64)
    spread = (6 * k * scale) ** 2
    damping = (-spread / 2).exp() if family == "gaussian" else 1 / (1 + spread)
    series = 2 / math.pi - 4 / math.pi * (damping * (6 * k * mu).cos() / (4 * k**2 - 1)).sum()
    expected = [series.detach(), *torch.autograd.grad(series, (mu, scale))]
    found = with_gradient(formula("abs(sin(3*theta))"), 0.37, sigma, calculus.get_family(family))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_mass_far_in_the_tail_is_followed():
    value, *_ = with_gradient(formula("exp(theta)"), 0.0, 9.0)
    assert float(value) == pytest.approx(math.exp(40.5), rel=1e-8)


def test_a_cauchy_family_has_its_known_mean_logarithm():
    value, *_ = with_gradient(formula("log(1 + theta**2)"), 0.5, 2.0, calculus.student_t(1))
    assert float(value) == pytest.approx(math.log(3**2 + 0.5**2), rel=1e-8)


def test_each_weight_may_have_its_own_constants_and_their_gradients():
    torch.manual_seed(0)
    mu, centre = (torch.randn(3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    sigma = torch.full((4,), 0.5, dtype=torch.float64)
    found = expectation(formula("abs(theta - c)"), {"c": centre}, mu, sigma, GAUSSIAN)
    gap = (mu - centre).detach().numpy()
    np.testing.assert_allclose(found.detach(), stats.foldnorm(abs(gap) / 0.5, scale=0.5).mean())
    for gradient, sign in zip(torch.autograd.grad(found.sum(), (mu, centre)), (1, -1), strict=True):
        np.testing.assert_allclose(gradient, sign * special.erf(gap / 0.5 / 2**0.5), atol=1e-8)


def test_a_callable_with_a_kink_at_an_odd_place():
    value, gradient, _ = with_gradient(lambda t: (t - 1.2345).abs(), 1.0, 0.5)
    assert float(value) == pytest.approx(stats.foldnorm(0.2345 / 0.5, scale=0.5).mean(), rel=1e-9)
    assert float(gradient) == pytest.approx(float(mpmath.erf(-0.2345 / 0.5 / 2**0.5)), rel=1e-8)


def test_second_derivatives_solve_the_heat_equation():
    mu, sigma = (torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.2, 0.4))
    value = expectation(formula("sqrt(abs(theta))"), {}, mu, sigma, GAUSSIAN)
    by_mu, by_sigma = torch.autograd.grad(value, (mu, sigma), create_graph=True)
    torch.testing.assert_close(by_sigma, sigma * torch.autograd.grad(by_mu, mu)[0])


def test_memory_kept_for_backward_is_a_few_numbers_per_weight():
    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    mu, alive = torch.linspace(-1, 1, 3 * CHUNK, requires_grad=True), weakref.WeakSet()
    with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
        value = expectation(formula("sqrt(abs(theta))"), {}, mu, torch.tensor(0.1), GAUSSIAN)
    assert 0 < sum(saved.tensor.numel() for saved in alive) <= 4 * len(mu)
    (gradient,) = torch.autograd.grad(value.sum(), mu)
    torch.testing.assert_close(gradient, -gradient.flip(0))


def test_points_zero_scales_and_empty_tensors():
    mu, function = torch.tensor([-2.0, 3.0]), formula("theta**3")
    for family in (calculus.get_family("dirac"), GAUSSIAN):
        torch.testing.assert_close(expectation(function, {}, mu, 0 * mu, family), mu**3)
        assert expectation(function, {}, mu[:0], mu[:0], family).shape == (0,)


def test_strict_marks_what_was_not_resolved():
    sigma = torch.tensor([1.0, 1e5], dtype=torch.float64)
    found = expectation(torch.cos, {}, 0 * sigma, sigma, GAUSSIAN, strict=True)
    assert float(found[0]) == pytest.approx(math.exp(-0.5))
    assert found[1].isnan()


def test_features_come_from_the_formula_its_values_and_a_scan():
    assert features(formula("log(1 + (theta - c)**2)"), {"c": 2.5}) == [2.5]
    assert features(formula("abs(theta - c)"), {"c": torch.tensor([1.0, 3.0])}) == [1.0, 3.0]
    found = features(formula("max(theta**2, 2)"), {})
    np.testing.assert_allclose(found, [-(2**0.5), 0, 2**0.5], atol=1e-10)
    np.testing.assert_allclose(features(lambda t: (t + 7.3).abs(), {}), [-7.3, 0], atol=1e-10)


def test_a_family_without_a_density_is_refused():
    family = calculus.Family("bare", None, sympy.log(calculus.SIGMA), sympy.S.One, None)
    with pytest.raises(ObjectiveError, match="no density"):
        with_gradient(formula("abs(theta)"), 0.0, 1.0, family)
