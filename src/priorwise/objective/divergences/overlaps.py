"""log J(a, b), with J the integral of q**a * prior**b: as a formula, by quadrature, and jointly."""

import functools
import math

import sympy
import torch
from sympy import log
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import SIGMA
from priorwise.objective.covariance import Covariance
from priorwise.objective.divergences.law import Law, member, on_one_line, standard
from priorwise.objective.divergences.target import Target
from priorwise.objective.priors.base import SCALE


def normal_overlap(
    a: sympy.Expr, b: sympy.Expr, own: sympy.Expr, prior: sympy.Expr, logarithmic: bool
) -> sympy.Expr:
    """For N(own, SIGMA**2) and N(prior, SCALE**2), on theta or on its logarithm."""
    rest, ratio = 1 - a - b, SIGMA**2 / SCALE**2
    blend = a + b * ratio
    result = rest * log(2 * sympy.pi) / 2 + (1 - a) * log(SIGMA) - b * log(SCALE)
    result -= sympy.expand_log(log(blend)) / 2 + a * b * (own - prior) ** 2 / SCALE**2 / blend / 2
    if logarithmic:  # the Jacobians leave theta**rest, whose mean under the product this is
        result += rest * (a * own + b * ratio * prior) / blend + rest**2 * SIGMA**2 / blend / 2
    return result


def normal_limit(a: sympy.Expr, b: sympy.Expr) -> sympy.Expr:
    """The SIGMA at which that overlap becomes infinite."""
    return SCALE * sympy.sqrt(-a / b) if b < 0 else sympy.oo


def integrated_overlap(
    a: float,
    b: float,
    family: calculus.Family,
    target: Target,
    rows: Tensor,
    mu: Tensor,
    sigma: Tensor,
) -> Tensor:
    """For columns of weights and their rows of `target`."""
    if not a:
        return _prior_alone(target, b).to(mu.device)[rows]
    if not b and not family.multiplicative:
        return _noise_alone(family, a) + (1 - a) * sigma.log()
    q = member(family, mu, sigma)
    if not b:
        return _log_integral(q, (a, q))
    prior = target.law(rows)
    finite = prior.covers(q) | (b > 0)
    q, prior = on_one_line(q, prior)
    return _log_integral(q.within(prior), (a, q), (b, prior)).where(finite, math.inf)


@functools.lru_cache(maxsize=256)
def _prior_alone(target: Target, power: float) -> Tensor:
    def of_rows(rows: Tensor) -> Tensor:
        law = target.law(rows)
        return _log_integral(law, (power, law))

    return target.column(target.summary(of_rows))


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _noise_alone(family: calculus.Family, power: float) -> float:
    law = standard(family)
    return float(_log_integral(law, (power, law)))


def _log_integral(domain: Law, *factors: tuple[float, Law]) -> Tensor:
    """Of the product of these powers of densities in theta, which all lie on `domain`'s line."""

    def log_size(x: Tensor) -> Tensor:
        logs = [power * law.log_density(x) for power, law in factors]
        if domain.logarithmic:
            logs.append((1 - sum(power for power, _ in factors)) * x)
        return sum(logs[1:], logs[0])

    rule = domain.rule(log_size)
    return rule.log_integral(log_size(rule.x))


def joint_overlap(a: float, b: float, gap: Tensor, own: Covariance, variances: Tensor) -> Tensor:
    """For N(gap, own) and N(0, diag(variances)), in time linear in a low-rank block's size."""
    result = (1 - a - b) * len(gap) * math.log(2 * math.pi) + (1 - b) * variances.log().sum()
    if not a:
        return (result - len(gap) * math.log(b)) / 2
    # Woodbury's identity for a * prior + b * own, which must be positive definite.
    diagonal = a * variances + b * own.diagonal
    scaled = own.factor.T / diagonal
    inner = b * scaled @ own.factor
    lower, failed = torch.linalg.cholesky_ex(inner + torch.diag(inner.new_ones(len(inner))))
    if failed or not (diagonal > 0).all():
        return gap.new_tensor(math.inf)
    along = torch.linalg.solve_triangular(lower, scaled @ gap[:, None], upper=False)
    distance = (gap**2 / diagonal).sum() - b * along.square().sum()
    log_det = diagonal.log().sum() + 2 * lower.diagonal().log().sum()
    return (result + (1 - a) * own.log_det() - log_det - a * b * distance) / 2
