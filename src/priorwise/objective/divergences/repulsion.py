"""The force that an MMD exerts on particles: away from each other, and towards the prior."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.objective.block import Site, per_weight
from priorwise.objective.divergences.mmd import MMD
from priorwise.objective.divergences.scores import quantiles
from priorwise.objective.divergences.target import Target

_PRIOR_POINTS = 256
_MOST_PAIRS = 2**20  # held at once, which also keeps them in cache


class Repulsion:
    """For one Gaussian kernel over all the weights of `sites`.

    Its default width along a weight is the prior's sd times the root of the number of weights, so
    that two draws from the prior are about as alike in any dimension.
    """

    def __init__(self, mmd: MMD, sites: Sequence[Site], like: Tensor) -> None:
        targets, widths = zip(*map(mmd.prior_and_width, sites), strict=True)
        self._width = per_weight(widths, sites, like)
        if mmd.bandwidth is None:
            self._width = self._width * math.sqrt(len(self._width))
        normals = [target.normal(False) for target in targets]
        if all(normals):  # the prior's kernel embedding is then one wider Gaussian bump
            loc, scale = (per_weight(own, sites, like) for own in zip(*normals, strict=True))
            self._prior_points, self._prior_width = loc[None], torch.hypot(self._width, scale)
        else:
            points = [
                _stratified(target, site) for target, site in zip(targets, sites, strict=True)
            ]
            self._prior_points, self._prior_width = torch.cat(points, 1).to(like), self._width
        self._prior_height = (self._width / self._prior_width).log().sum().exp()

    def __call__(self, particles: Tensor, others: Tensor | None = None) -> Tensor:
        """Each row's gradient of its mean kernel with the others, less that with the prior."""
        to_prior = _kernel_slope(particles, self._prior_points, self._prior_width)
        others = particles if others is None else others
        return _kernel_slope(particles, others, self._width) - self._prior_height * to_prior


def _kernel_slope(at: Tensor, others: Tensor, width: Tensor) -> Tensor:
    """The gradient in each row of `at` of its mean kernel with the rows of `others`."""
    centre = others.mean(0)  # distances come from products, which would cancel far from 0
    at, others = (at - centre) / width, (others - centre) / width
    halves, slopes = -others.square().sum(1) / 2, []
    for rows in at.split(max(1, _MOST_PAIRS // len(others))):
        kernel = torch.addmm(halves, rows, others.T).sub_(rows.square().sum(1, keepdim=True) / 2)
        kernel.clamp_(-80.0, 0.0).exp_()
        slopes.append(kernel @ others - rows * kernel.sum(1, keepdim=True))
    return torch.cat(slopes) / (len(others) * width)


def _stratified(target: Target, site: Site) -> Tensor:
    """Points that stand for the prior: each weight takes its even quantiles, in its own order."""
    law = target.law(target.rows)
    rule = law.rule(law.log_density)
    levels = (torch.arange(_PRIOR_POINTS, dtype=torch.float64) + 0.5) / _PRIOR_POINTS
    points = law.theta(quantiles(rule.x, law.masses(rule), torch.special.ndtri(levels)))
    rows = target.rows.view(target.shape).expand(site.shape).flatten()
    return points[rows[None], torch.rand(_PRIOR_POINTS, site.size).argsort(0)]
