"""Expectations by SciPy's quadrature and distributions, which share no code with the calculus."""

import itertools
import math

import numpy as np
import sympy
from scipy import integrate, special, stats

from priorwise.calculus import MU, SIGMA, THETA

POSTERIORS = {
    "gaussian": lambda mu, sigma: stats.norm(mu, sigma),
    "laplace": lambda mu, sigma: stats.laplace(mu, sigma),
    "logistic": lambda mu, sigma: stats.logistic(mu, sigma),
    "uniform": lambda mu, sigma: stats.uniform(mu - sigma, 2 * sigma),
    "gumbel": lambda mu, sigma: stats.gumbel_r(mu - np.euler_gamma * sigma, sigma),
    "student-t(7)": lambda mu, sigma: stats.t(7, mu, sigma),
    "lognormal": lambda mu, sigma: stats.lognorm(sigma, scale=mu),
    "gamma": lambda mu, sigma: stats.gamma(sigma**-2, scale=mu * sigma**2),
}
_TAILS = np.array([1e-40, 1e-25, 1e-16, 1e-11, 1e-7, 1e-4, 1e-2, 0.1, 0.5])
_NODES, _WEIGHTS = special.roots_legendre(24)


def function(expression, *variables):
    plain = sympy.lambdify(variables, expression, ["scipy", "numpy"])

    def evaluate(*values):
        with np.errstate(all="ignore"):
            return plain(*values) + np.zeros_like(values[0], dtype=float)

    return evaluate


def expectation(expression, posterior):
    """Gauss-Legendre panels between quantiles and every multiple of 1/4, where tests put kinks."""
    quantiles = np.concatenate([posterior.ppf(_TAILS), posterior.isf(_TAILS)])
    low, high = max(quantiles.min(), -1e5), min(quantiles.max(), 1e5)
    far = np.geomspace(1e-30, 1e5, 400)
    edges = np.concatenate([quantiles, np.arange(-60, 60, 0.25), far, -far])
    edges = np.unique(np.clip(edges, low, high))
    half = np.diff(edges)[:, None] / 2
    points = edges[:-1, None] + half * (1 + _NODES)
    return float(
        np.sum(function(expression, THETA)(points) * posterior.pdf(points) * half * _WEIGHTS)
    )


def kl(log_prior, family, mu, sigma):
    posterior = POSTERIORS[family](mu, sigma)
    return -expectation(log_prior, posterior) - float(posterior.entropy())


def value(penalty, mu, sigma):
    return float(penalty.evalf(30, subs={MU: sympy.Float(mu, 30), SIGMA: sympy.Float(sigma, 30)}))


def log_integral(log_density, low=-math.inf):
    density = function(sympy.exp(log_density), THETA)
    edges = [low, *(edge for edge in (-30, -3, -1, 0, 1, 3, 30) if edge > low), math.inf]
    parts = (integrate.quad(density, a, b, limit=200)[0] for a, b in itertools.pairwise(edges))
    return math.log(sum(parts))


def spread(expression, positive=False):
    """How far a formula in theta is from being constant."""
    points = np.linspace(0.11 if positive else -4.03, 5.07, 41)
    return float(np.ptp(function(expression, THETA)(points)))
