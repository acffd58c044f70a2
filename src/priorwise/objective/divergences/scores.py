"""A law's distribution function at the nodes of a rule, as standard normal quantiles."""

import functools

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from priorwise.quadrature.rule import ORDER, lobatto


@functools.cache
def _running_shares() -> np.ndarray:
    """From a panel's terms to the integrals of their interpolant up to each node."""
    end = torch.ones(1, dtype=torch.float64)
    nodes, weights = (part[0].numpy() for part in lobatto(-end, end))
    series = np.linalg.inv(legendre.legvander(nodes, ORDER - 1)) / weights
    return legendre.legval(nodes, legendre.legint(series, lbnd=-1))


def _mass_below(mass: Tensor) -> Tensor:
    panels = mass.reshape(len(mass), -1, ORDER)
    totals = panels.sum(2, keepdim=True)
    before = torch.cat([torch.zeros_like(totals[:, :1]), totals[:, :-1].cumsum(1)], 1)
    inside = panels @ mass.new_tensor(_running_shares())
    # Far out, where panels are too light to be resolved, the interpolant can dip below 0.
    return (before + inside).flatten(1).maximum(mass / 100).clamp(min=1e-300)


def normal_scores(mass: Tensor) -> Tensor:
    """Phi^-1(F(x)) from the nodes' masses. Each tail is summed from its own end."""
    below, above = _mass_below(mass), _mass_below(mass.flip(1)).flip(1)
    return torch.special.ndtri(below.minimum(above).clamp(max=0.5)) * (above - below).sign()


def quantiles(x: Tensor, mass: Tensor, levels: Tensor) -> Tensor:
    """Roughly, the x at these normal scores."""
    scores = normal_scores(mass).where(mass > 0, -40.0).cummax(1).values
    x = x.where(mass > 0, x.amin(1, keepdim=True)).cummax(1).values
    wanted = levels.expand(len(x), -1).contiguous()
    after = torch.searchsorted(scores, wanted).clamp(1, x.shape[1] - 1)
    start, end = scores.gather(1, after - 1), scores.gather(1, after)
    share = ((wanted - start) / (end - start)).nan_to_num(0.0).clamp(0, 1)
    return x.gather(1, after - 1).lerp(x.gather(1, after), share)
