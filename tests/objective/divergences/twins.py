"""SciPy's twins of the families and priors, and each divergence straight from its definition."""

import itertools
import math

import numpy as np
import torch
from scipy import integrate, stats
from torch import distributions

import priorwise as pw


def wide(*numbers):
    return [torch.tensor(x, dtype=torch.float64) for x in numbers]


FAMILIES = {
    "gaussian": stats.norm,
    "laplace": stats.laplace,
    "logistic": stats.logistic,
    "uniform": lambda mu, sigma: stats.uniform(mu - sigma, 2 * sigma),
    "gumbel": lambda mu, sigma: stats.gumbel_r(mu - np.euler_gamma * sigma, sigma),
    "student-t": lambda mu, sigma: stats.t(5, mu, sigma),
    "lognormal": lambda mu, sigma: stats.lognorm(sigma, scale=mu),
    "gamma": lambda mu, sigma: stats.gamma(sigma**-2, scale=mu * sigma**2),
}
PRIORS = {
    "normal": (distributions.Normal(*wide(0.3, 1.2)), stats.norm(0.3, 1.2)),
    "normal formula": ("theta - 2*theta**2", stats.norm(0.25, 0.5)),
    "laplace": ("-abs(theta - 0.2)/0.9", stats.laplace(0.2, 0.9)),
    "student-t": (distributions.StudentT(*wide(7, -0.2, 0.8)), stats.t(7, -0.2, 0.8)),
    "cauchy": (distributions.Cauchy(*wide(0.1, 0.7)), stats.cauchy(0.1, 0.7)),
    "uniform": (distributions.Uniform(*wide(-1, 2)), stats.uniform(-1, 3)),
    "lognormal": (distributions.LogNormal(*wide(0.2, 0.7)), stats.lognorm(0.7, 0, math.exp(0.2))),
    "gamma": (distributions.Gamma(*wide(3, 2)), stats.gamma(3, scale=0.5)),
    "weibull": (distributions.Weibull(*wide(1.1, 1.5)), stats.weibull_min(1.5, scale=1.1)),
}
BANDWIDTH = 0.8


def _cuts(*densities):
    places = {float(x) for density in densities for x in density.ppf([0, 1e-4, 0.5, 1 - 1e-4, 1])}
    return sorted(places)


def integral(function, *densities):
    """Over the supports of `densities`, cut at their medians, where any kink is."""
    cuts = np.array(_cuts(*densities))

    def safe(x):
        with np.errstate(all="ignore"):
            return np.nan_to_num(function(x), nan=0.0, posinf=0.0, neginf=0.0)

    return integrate.tanhsinh(safe, cuts[:-1], cuts[1:], atol=1e-12, minlevel=5).integral.sum()


def overlap(q, p, a, b):
    def product(x):
        return np.exp(
            sum(power * density.logpdf(x) for power, density in ((a, q), (b, p)) if power)
        )

    return integral(product, q, p)


def kl(q, p):
    return integral(lambda x: q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), q, p)


def renyi(q, p, a):
    return math.log(overlap(q, p, a, 1 - a)) / (a * (a - 1))


def alpha(q, p, a):
    return (overlap(q, p, a, 1 - a) - 1) / (a * (a - 1))


def beta(q, p, b, change=float):
    of_q, of_prior, cross = (change(overlap(q, p, *ab)) for ab in ((b, 0), (0, b), (1, b - 1)))
    return of_q / (b * (b - 1)) + of_prior / b - cross / (b - 1)


def fisher(q, p):
    def square(x):
        # The step never crosses a cut, so it is not fooled by a kink or an end.
        room = np.abs(x[..., None] - np.array(_cuts(q, p))).min(-1)
        step = np.minimum(1e-5 * (1 + np.abs(x)), 1e-4 * room + 1e-10 * np.abs(x))
        ahead, behind = (q.logpdf(y) - p.logpdf(y) for y in (x + step, x - step))
        return q.pdf(x) * ((ahead - behind) / (2 * step)) ** 2

    return integral(square, q, p)


def wasserstein(q, p):
    def square(level):
        return (q.ppf(level) - p.ppf(level)) ** 2 + (q.isf(level) - p.isf(level)) ** 2

    return integrate.tanhsinh(square, 1e-40, 0.5, atol=1e-12).integral


def mmd(q, p, width=BANDWIDTH):
    """The kernel is a bump convolved with itself, so this is a smoothed q - p, squared."""
    nodes, weights = np.polynomial.legendre.leggauss(12)
    ends = [x for x in _cuts(q, p) if abs(x) < 100]
    edges = np.unique([*np.linspace(-100, 100, 401), *np.geomspace(1e-9, 0.5, 20), *ends])
    halves = [((a + b) / 2, (b - a) / 2) for a, b in itertools.pairwise(edges)]
    x = np.concatenate([middle + half * nodes for middle, half in halves])
    dx = np.concatenate([half * weights for _, half in halves])
    with np.errstate(all="ignore"):
        signed = dx * (q.pdf(x) - p.pdf(x))
    t, dt = np.linspace(-104, 104, 801, retstep=True)
    smoothed = np.exp(-(((t[:, None] - x) / width) ** 2)) @ signed
    return dt * smoothed @ smoothed / (width * math.sqrt(2 * math.pi))


# By name: how to make the divergence from a prior, and its definition.
CATALOGUE = {
    "reverse": (pw.ReverseKL, lambda q, p: kl(p, q)),
    "jeffreys": (pw.Jeffreys, lambda q, p: kl(p, q) + kl(q, p)),
    "renyi 0.3": (lambda prior: pw.Renyi(prior, alpha=0.3), lambda q, p: renyi(q, p, 0.3)),
    "renyi 2": (lambda prior: pw.Renyi(prior, alpha=2), lambda q, p: renyi(q, p, 2)),
    "alpha 0.5": (lambda prior: pw.Alpha(prior, alpha=0.5), lambda q, p: alpha(q, p, 0.5)),
    "alpha 1.5": (lambda prior: pw.Alpha(prior, alpha=1.5), lambda q, p: alpha(q, p, 1.5)),
    "beta 0.8": (lambda prior: pw.Beta(prior, beta=0.8), lambda q, p: beta(q, p, 0.8)),
    "beta 1.5": (lambda prior: pw.Beta(prior, beta=1.5), lambda q, p: beta(q, p, 1.5)),
    "gamma 0.8": (lambda prior: pw.Gamma(prior, gamma=0.8), lambda q, p: beta(q, p, 0.8, math.log)),
    "gamma 2": (lambda prior: pw.Gamma(prior, gamma=2), lambda q, p: beta(q, p, 2, math.log)),
    "fisher": (pw.Fisher, fisher),
    "wasserstein": (pw.Wasserstein, wasserstein),
    "mmd": (lambda prior: pw.MMD(prior, bandwidth=BANDWIDTH), mmd),
}
