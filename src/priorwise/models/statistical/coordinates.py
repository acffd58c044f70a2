"""Maps a vector of unconstrained numbers to a model's parameters.

A parameter whose prior has the location m and the scale s, given other parameters, makes a funnel.
Where the data say little about it, (value - m) / s is the better coordinate, and where they say
much, the value itself. Each element has a *centring* c between those two (Gorinova, Moore and
Hoffman, 2020), which draws of the posterior choose:

    coordinate = c * m + (value - m) * s**(c - 1)
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch import distributions as d

from priorwise._util.runtime import unvalidated_distributions
from priorwise.models.statistical.priors import OwnPrior, bijection
from priorwise.models.widening import Widening
from priorwise.objective.distributions import elementwise
from priorwise.objective.priors.flat import Flat

_CENTRINGS = 11  # that are tried, from 0 to 1
_CLEAR_GAIN, _NOISE = 0.02, 8.0  # nats, and nats times the number of draws


class Parameter(NamedTuple):
    """A parameter, at its starting value. Unless its prior `counts`, that is only a support."""

    name: str
    start: Tensor
    prior: OwnPrior
    counts: bool = True


class _Standardised(NamedTuple):
    """A prior as loc + scale * z, or the exponential of that if it `is_positive`.

    For correlated elements it is loc + root @ z, and `scale` is that triangle's diagonal.
    """

    loc: Tensor
    scale: Tensor
    log_density: Callable[[Tensor], Tensor]  # of z
    is_positive: bool = False
    root: Tensor | None = None


def _standardised(prior: d.Distribution, order: Tensor | None = None) -> _Standardised | None:
    """None for a prior of another kind. A multivariate one's elements are put in this `order`."""
    p = elementwise(prior)
    kind: Callable[..., d.Distribution] = type(p)
    if type(p) is d.MultivariateNormal:
        loc, root = p.loc, p.scale_tril
        if order is not None:
            loc, root = loc[order], torch.linalg.cholesky(p.covariance_matrix[order][:, order])
        return _Standardised(loc, root.diagonal(dim1=-2, dim2=-1), _normal, root=root)
    if type(p) is d.Normal or type(p) is d.LogNormal:
        return _Standardised(p.loc, p.scale, _normal, kind is d.LogNormal)
    if type(p) is d.Cauchy or type(p) is d.Laplace or type(p) is d.Gumbel:
        return _Standardised(p.loc, p.scale, kind(0.0, 1.0).log_prob)
    if type(p) is d.StudentT:
        return _Standardised(p.loc, p.scale, d.StudentT(p.df).log_prob)
    if type(p) is d.HalfNormal or type(p) is d.HalfCauchy or type(p) is d.Exponential:
        loc = -p.rate.log() if isinstance(p, d.Exponential) else p.scale.log()
        return _Standardised(
            loc, torch.ones_like(loc), lambda z: kind(1.0).log_prob(z.exp()) + z, True
        )
    return None


def _spread_order(prior: d.Distribution) -> Tensor | None:
    """For one multivariate normal, its elements by pivoted Cholesky: next, the least determined.

    The first few then span a Gaussian process, so the data fix them and the prior all the others.
    """
    if type(prior) is not d.MultivariateNormal or prior.batch_shape:
        return None
    left, order = prior.covariance_matrix.detach().clone(), []
    for _ in range(len(left)):
        order.append(at := int(left.diagonal().argmax()))
        left -= torch.outer(left[at], left[at]) / left[at, at]
        left[at], left[:, at], left[at, at] = 0, 0, -torch.inf
    return torch.tensor(order, device=left.device) if len(set(order)) == len(left) else None


def _normal(z: Tensor) -> Tensor:
    return -0.5 * z.square() - 0.9189385332046727


class Point(NamedTuple):
    """The parameters' values, and the log-density that their priors give the coordinates.

    `conditionals` has, for each parameter that can be centred, its elements' m, log s and z.
    """

    values: dict[str, Tensor]
    log_prior: Tensor
    conditionals: dict[str, Tensor]


@dataclass(frozen=True)
class Coordinates:
    """The coordinates of some parameters, which come after those that their priors depend on.

    `fixed` holds the values of any others that the priors read.
    """

    parameters: Sequence[Parameter]
    fixed: Mapping[str, Tensor]
    shapes: Sequence[torch.Size]
    start: Tensor
    is_proper: bool
    centring: Mapping[str, Tensor]
    orders: Mapping[str, Tensor | None]

    @classmethod
    def of(cls, parameters: Sequence[Parameter], fixed: Mapping[str, Tensor]) -> Self:
        """Coordinates that are non-centred wherever they can be."""
        values = {**fixed, **{each.name: each.start for each in parameters}}
        pieces, centring, orders, is_proper = [], {}, {}, True
        with unvalidated_distributions(), Widening(parameters[0].start.dtype):
            for name, start, own, counts in parameters:
                prior = own(values)
                is_proper &= not (counts and isinstance(prior, Flat))
                if counts and own.parents and _standardised(prior):
                    centring[name], orders[name] = torch.zeros_like(start), _spread_order(prior)
                    pieces.append(torch.zeros_like(start))
                else:
                    pieces.append(bijection(prior).inv(start).nan_to_num(0.0, 0.0, 0.0))
        flat = torch.cat([piece.flatten() for piece in pieces])
        return cls(
            parameters, fixed, [piece.shape for piece in pieces], flat, is_proper, centring, orders
        )

    def _pieces(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split([shape.numel() for shape in self.shapes], -1)

    def __call__(self, flat: Tensor) -> Point:
        """The parameters at one vector of coordinates."""
        values, conditionals, terms = dict(self.fixed), {}, []
        for (name, _, own, counts), piece, shape in zip(
            self.parameters, self._pieces(flat), self.shapes, strict=True
        ):
            prior, piece = own(values), piece.reshape(shape)
            if name in self.centring and (standard := _standardised(prior, self.orders[name])):
                value, term, conditionals[name] = _placed(piece, standard, self.centring[name])
                order = self.orders[name]
                values[name] = value if order is None else value[order.argsort()]
                terms.append(term)
                continue
            transform = bijection(prior)
            values[name] = transform(piece)
            if transform != d.transforms.identity_transform:
                terms.append(transform.log_abs_det_jacobian(piece, values[name]).sum())
            if counts and not isinstance(prior, Flat):
                terms.append(prior.log_prob(values[name]).sum())
        total = sum(terms[1:], terms[0]) if terms else 0 * flat[0]
        return Point({p.name: values[p.name] for p in self.parameters}, total, conditionals)

    def at_each(self, points: Tensor) -> Point:
        """The same for many vectors, along a first axis."""

        def one(flat: Tensor) -> Point:
            with Widening(flat.dtype):
                return self(flat)

        with torch.no_grad(), unvalidated_distributions():
            try:
                return torch.vmap(one)(points)
            except RuntimeError:  # a prior branches on a parameter
                values, terms, conditionals = zip(*map(one, points), strict=True)
                return Point(_stacked(values), torch.stack(terms), _stacked(conditionals))

    def recentred(self, points: Tensor) -> tuple[Self, Tensor] | None:
        """The centring under which these draws are nearest to independent normals, and them in it.

        None unless it is clearly better than the present one.
        """
        if not self.centring:
            return None
        centring, is_better, points = dict(self.centring), False, points.clone()
        clear = _CLEAR_GAIN + _NOISE / len(points)
        pieces = dict(zip((p.name for p in self.parameters), self._pieces(points), strict=True))
        for name, each in self.at_each(points).conditionals.items():
            m, log_s, z = each.flatten(2).unbind(1)

            def cost(c: Tensor, m: Tensor = m, log_s: Tensor = log_s, z: Tensor = z) -> Tensor:
                """The KL to the best normal, but for a constant."""
                spread = (c * m + z * (c * log_s).exp()).std(0)
                return (spread.log() - c * log_s.mean(0)).nan_to_num(torch.inf)

            grid = torch.linspace(0, 1, _CENTRINGS, device="cpu").to(points)
            costs = torch.stack([*map(cost, grid)])
            # Groups share a centring, unless the draws clearly show that they differ.
            (least, own), shared = costs.min(0), costs.sum(1).argmin()
            c = grid[own.where(costs[shared] - least > clear, shared)]
            gains = cost(centring[name].flatten()) - cost(c)
            is_better |= bool(gains.max() > 2 * clear or gains.sum() > clear * len(c) ** 0.5)
            centring[name] = c.view_as(centring[name])
            pieces[name].copy_(c * m + z * (c * log_s).exp())
        is_better &= bool(points.isfinite().all())
        return (replace(self, centring=centring), points) if is_better else None


def _placed(coordinate: Tensor, prior: _Standardised, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A parameter's value, the log-density of its coordinates, and its conditionals."""
    log_s = prior.scale.log()
    if prior.root is None:
        m = prior.loc
        z = (coordinate - c * m) * (-c * log_s).exp()
        value = m + prior.scale * z
    else:
        # Each element's m depends on those before it, so all their z solve a triangular system.
        root = prior.root
        system = c[..., None] * root.tril(-1) + torch.diag_embed((c * log_s).exp())
        right = (coordinate - c * prior.loc)[..., None]
        z = torch.linalg.solve_triangular(system, right, upper=False)[..., 0]
        value = prior.loc + (root * z[..., None, :]).sum(-1)
        m = value - prior.scale * z
    term = (prior.log_density(z) - c * log_s).sum()
    conditionals = torch.stack(torch.broadcast_tensors(m, log_s, z)).reshape(3, -1)
    return value.exp() if prior.is_positive else value, term, conditionals


def _stacked(each: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([one[name] for one in each]) for name in each[0]}
