"""The sum over a weight's nodes, written so that its gradient is as accurate as its value."""

import math

import torch
from torch import Tensor

from priorwise.quadrature.integrand import Integrand, Values, rows_of, value_at
from priorwise.quadrature.noise import Noise
from priorwise.quadrature.panels import Nodes, place_nodes, sum_by_owner
from priorwise.quadrature.rule import ORDER


def integral(
    integrand: Integrand,
    values: Values,
    mu: Tensor,
    sigma: Tensor,
    noise: Noise,
    precision: float,
    strict: bool,
) -> Tensor:
    """E[f] for a vector of weights, each tensor in `values` being a column.

    Where f is smooth on the scale of sigma, the nodes move with the weight and f is
    differentiated. Where it is sharp, they stay put and the density is differentiated instead,
    which is right across jumps and poles, but would lose digits if f hardly varied.
    """
    scale = noise.scale(sigma)
    nodes, sharp, doubtful = place_nodes(
        integrand, values, mu.detach(), scale.detach(), noise, precision
    )
    staying = sharp[nodes.owner]
    parts = [
        terms(nodes.rows(chosen), integrand, values, mu, scale, noise)
        for terms, chosen in ((_moving, ~staying), (_staying, staying))
        if chosen.any() or not len(chosen)
    ]
    if sharp.any() and any(map(math.isfinite, noise.ends)):
        parts.append(_at_the_ends(sharp.nonzero()[:, 0], integrand, values, mu, scale, noise))
    masses = [sum_by_owner(mass, owner, len(mu)) for owner, mass, _ in parts]
    sums = [sum_by_owner(mass * height, owner, len(mu)) for owner, mass, height in parts]
    mean = torch.stack(sums).sum(0) / torch.stack(masses).sum(0)
    return mean.masked_fill(doubtful, math.nan) if strict else mean


_Terms = tuple[Tensor, Tensor, Tensor]  # each row's weight, and its nodes' masses and heights


def _moving(
    nodes: Nodes, integrand: Integrand, values: Values, mu: Tensor, scale: Tensor, noise: Noise
) -> _Terms:
    owner, height = nodes.owner, nodes.height
    if torch.is_grad_enabled():
        t = nodes.t.masked_fill(nodes.dt == 0, 0.0)
        theta = noise.move(mu[owner, None], scale[owner, None] * t)
        height = value_at(integrand, rows_of(values, owner), theta)
    return owner, nodes.dt * noise.log_density(nodes.t, scale[owner, None]).exp(), height


def _staying(
    nodes: Nodes, integrand: Integrand, values: Values, mu: Tensor, scale: Tensor, noise: Noise
) -> _Terms:
    owner, height = nodes.owner, nodes.height
    if any(isinstance(value, Tensor) and value.requires_grad for value in values.values()):
        theta = nodes.theta.where(nodes.dt > 0, nodes.theta[:, ORDER // 2, None])
        height = value_at(integrand, rows_of(values, owner), theta)
    t = _seen_from(mu[owner, None], scale[owner, None], nodes.t, noise)
    # The Jacobian is the same for all of a weight's nodes, so normalising takes care of it.
    return owner, nodes.dt * noise.log_density(t, scale[owner, None]).exp(), height


def _at_the_ends(
    owner: Tensor, integrand: Integrand, values: Values, mu: Tensor, scale: Tensor, noise: Noise
) -> _Terms:
    """Terms of value 0, whose gradient is the mass that the support's moving ends sweep up."""
    mu, scale = mu[owner, None], scale[owner, None]
    ends = mu.new_tensor([end for end in noise.ends if math.isfinite(end)]).expand(len(mu), -1)
    outwards = torch.where(ends == noise.ends[0], -1.0, 1.0)
    with torch.no_grad():
        height = value_at(integrand, rows_of(values, owner), noise.move(mu, scale * ends))
        density = noise.log_density(ends, scale).exp().nan_to_num(0.0, 0.0)
    swept = outwards * (ends - _seen_from(mu, scale, ends, noise))
    return owner, density * swept, height.nan_to_num(0.0, 0.0, 0.0)


def _seen_from(mu: Tensor, scale: Tensor, t: Tensor, noise: Noise) -> Tensor:
    """t again, but as a function of mu and scale with theta held still."""
    return torch.addcmul(noise.step(mu, mu.detach()) / scale, scale.detach() / scale, t)
