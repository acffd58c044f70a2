"""The Gaussian prior that a penalty on points stands for: the one with the same curvature."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise._util.devices import widest_dtype
from priorwise.curvature.exact import eigen
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site, map_positive, per_weight
from priorwise.objective.families import Dirac
from priorwise.objective.penalties import Penalty
from priorwise.objective.priors.per_parameter import FittedPrior
from priorwise.objective.spectral import Basis, Exact, SpectralCovariance

_MOST_CORRELATED_WEIGHTS = 4_096
_NEAR, _FAR = 2.0**-8, 4.0  # steps, over which a quadratic's gradient changes at the same rate
_TOLERANCE = 1e-2

# A penalty, its parameters, and their values, flat.
Penalised = tuple[Penalty, Sequence[Site], Tensor]


class GaussianPrior(NamedTuple):
    """A prior's covariance, over the weights in the order of the sites.

    `scale` holds the sds of independent weights. If the prior is an `earlier` posterior, or has
    correlations of its own, they are that covariance's `scale`.
    """

    scale: Tensor
    earlier: SpectralCovariance | None = None


def prior_of(terms: Sequence[Penalised]) -> GaussianPrior:
    """The prior whose precision is the Hessian of these penalties, over their sites in turn.

    A penalty that is not quadratic in real weights is refused, and so is one that is flat. On a
    positive parameter it need only be convex in the logarithm.
    """
    sites = tuple(site for _, some, _ in terms for site in some)
    if earlier := _earlier_posterior(terms, sites):
        return GaussianPrior(earlier.scale, earlier)
    hessians = [_hessian(*term) for term in terms]
    if all(hessian.ndim == 1 for hessian in hessians):
        return GaussianPrior(torch.cat(hessians).rsqrt())
    _check_size(terms[0][0], sites)
    dense = torch.block_diag(*(h.diag() if h.ndim == 1 else h for h in hessians))
    # What is left of a precision, once its least eigenvalue is taken out, acts as earlier data do.
    units = dense.diagonal().rsqrt()
    values, vectors = eigen(units[:, None] * dense * units)
    if not values[0] > 0:
        raise _refusal(terms[0][0], "is flat along some direction")
    eigenvalues = torch.cat([values / values[0] - 1, values.new_zeros(1)])
    scale = units * values[0].rsqrt()
    whole = Exact(sites, Basis(vectors), eigenvalues)
    return GaussianPrior(scale, SpectralCovariance(sites, scale, [whole]))


def _earlier_posterior(
    terms: Sequence[Penalised], sites: tuple[Site, ...]
) -> SpectralCovariance | None:
    """The covariance of a linearised posterior over these very sites, if that is the prior."""
    priors = {penalty.kl_prior for penalty, _, _ in terms}
    prior = priors.pop()
    if priors or not isinstance(prior, FittedPrior):
        return None
    for q in prior.blocks:
        if q.family.is_linearised and [s.name for s in q.sites] == [s.name for s in sites]:
            return SpectralCovariance.of(q).to(terms[0][2])
    return None


def _hessian(penalty: Penalty, sites: Sequence[Site], mu: Tensor) -> Tensor:
    """The Hessian in the unconstrained weights: its diagonal, if that is all of it."""
    mu = mu.detach().to(widest_dtype(mu))
    times = _hessian_times(penalty, tuple(sites), map_positive(torch.log, mu, sites))
    is_real = per_weight([not site.positive for site in sites], sites, mu) > 0
    ones = torch.ones_like(mu)
    probe = 1 + torch.rand(len(mu), generator=torch.Generator().manual_seed(0), device="cpu").to(mu)
    along_ones, along_probe = times(ones, _NEAR), times(probe, _NEAR)
    near, far = (times(probe * is_real, step)[is_real] for step in (_NEAR, _FAR))
    if not (near - far).norm() <= _TOLERANCE * near.norm():
        raise _refusal(penalty, "is not quadratic in the weights")
    hessian = diagonal = along_ones
    if not torch.allclose(along_probe, probe * along_ones, rtol=_TOLERANCE, atol=0):
        _check_size(penalty, sites)
        hessian = torch.stack([times(unit, _NEAR) for unit in ones.diag()])
        diagonal = hessian.diagonal()
    if not ((diagonal > 0) & diagonal.isfinite()).all():
        raise _refusal(penalty, "does not curve upward in every weight")
    return hessian


def _hessian_times(
    penalty: Penalty, sites: tuple[Site, ...], location: Tensor
) -> Callable[[Tensor, float], Tensor]:
    """The gradient's mean rate of change over a step along a vector, to either side."""

    @torch.enable_grad()
    def gradient(at: Tensor) -> Tensor:
        mu = map_positive(torch.exp, at.requires_grad_(), sites)
        value = penalty.value(Block(Dirac(), sites, mu, torch.zeros_like(at)))
        return torch.autograd.grad(value, at)[0] if value.requires_grad else torch.zeros_like(at)

    def times(vector: Tensor, step: float) -> Tensor:
        return (gradient(location + step * vector) - gradient(location - step * vector)) / (
            2 * step
        )

    return times


def _check_size(penalty: Penalty, sites: Sequence[Site]) -> None:
    size = sum(site.size for site in sites)
    if size > _MOST_CORRELATED_WEIGHTS:
        raise _refusal(penalty, f"correlates {size:,} weights, more than a matrix can hold")


def _refusal(penalty: Penalty, fault: str) -> ObjectiveError:
    return ObjectiveError(
        f"A linearised Gaussian takes its prior from the penalty's curvature, and {penalty!r} "
        f"{fault}. Use a KL to a normal prior, such as pw.KL(pw.FanIn()), or family='gaussian'."
    )
