"""Six of posteriordb's models, as `pw.Model`s with their data, and their reference moments.

The folder holds one subfolder for each posterior, with its `data.json` and a `reference.json` of
the reference draws' means and sds. The originals are at https://github.com/stan-dev/posteriordb.
"""

import json
from pathlib import Path

import torch
from torch.distributions import (
    Beta,
    Gamma,
    HalfCauchy,
    HalfNormal,
    MultivariateNormal,
    Normal,
    Poisson,
    Uniform,
    constraints,
)

import priorwise as pw
from priorwise.objective.priors import Flat


def kidiq(d):
    model = pw.Model(
        lambda iq, beta, sigma: Normal(beta[0] + beta[1] * iq, sigma),
        beta=Flat(shape=2),
        sigma=HalfCauchy(2.5),
    )
    return model, (d["mom_iq"], d["kid_score"])


def kilpisjarvi(d):
    model = pw.Model(
        lambda x, alpha, beta, sigma: Normal(alpha + beta * x, sigma),
        alpha=Normal(d["pmualpha"], d["psalpha"]),
        beta=Normal(d["pmubeta"], d["psbeta"]),
        sigma=Flat(constraints.positive),
    )
    return model, (d["x"], d["y"])


def sblrc(d):
    model = pw.Model(
        lambda x, beta, sigma: Normal(x @ beta, sigma),
        beta=Normal(0, 10).expand([5]),
        sigma=HalfNormal(10),
    )
    return model, (d["X"], d["y"])


def eight_schools(d):
    model = pw.Model(
        lambda school, theta: Normal(theta[school], d["sigma"][school]),
        mu=Normal(0, 5),
        tau=HalfCauchy(5),
        theta=lambda mu, tau: Normal(mu, tau).expand([8]),
    )
    return model, (torch.arange(8), d["y"])


def garch(d):
    def likelihood(y, mu, alpha0, alpha1, beta1):
        variances = [d["sigma1"] ** 2]
        for shock in (alpha0 + alpha1 * (y[:-1] - mu) ** 2).unbind():
            variances.append(shock + beta1 * variances[-1])
        return Normal(mu, torch.stack(variances).sqrt())

    model = pw.Model(
        likelihood,
        mu=Flat(),
        alpha0=Flat(constraints.positive),
        alpha1=Beta(1.0, 2.0),  # with the next, flat on the triangle
        beta1=lambda alpha1: Uniform(0, 1 - alpha1),
    )
    return model, (d["y"], d["y"])


def gp_pois_regr(d):
    squares = (d["x"][:, None] - d["x"]) ** 2

    def process(rho, alpha):
        covariance = alpha**2 * torch.exp(-squares / (2 * rho**2)) + 1e-10 * torch.eye(11)
        return MultivariateNormal(torch.zeros(11), covariance)

    model = pw.Model(
        lambda row, f: Poisson(f[row].exp()), rho=Gamma(25, 4), alpha=HalfNormal(2), f=process
    )
    return model, (torch.arange(11), d["k"])


MODELS = {f.__name__: f for f in (kidiq, kilpisjarvi, sblrc, eight_schools, garch, gp_pois_regr)}


def read(folder, name, file):
    (found,) = Path(folder).glob(f"{name}*/{file}.json")
    return json.loads(found.read_text())


def build(folder, name):
    """The model and its data."""
    data = read(folder, name, "data")
    return MODELS[name]({key: torch.tensor(value).float() for key, value in data.items()})


def errors(folder, name, mean, std):
    """The worst error of a mean, in sds, and the worst relative error of an sd."""
    reference, worst = read(folder, name, "reference"), [0.0, 0.0]
    for label in reference["names"]:
        parameter, _, index = label.rstrip("]").partition("[")
        if parameter in mean:
            pair = mean[parameter], std[parameter]
            centre, spread = (float(each[int(index) - 1] if index else each) for each in pair)
            sd = reference["sd"][label]
            worst[0] = max(worst[0], abs(centre - reference["mean"][label]) / sd)
            worst[1] = max(worst[1], abs(spread / sd - 1))
    return worst
