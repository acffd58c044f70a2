"""The best Gaussian for a distribution, and a test of whether it is as good as the distribution."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.exact.descent import descend
from priorwise.exact.energy import Energy
from priorwise.exact.whitening import Whitening

_FEWEST_DRAWS, _MOST_DRAWS = 128, 1_024
_NANOSECONDS = 1e9  # that one set of draws may take
_ROUNDS, _EVALUATIONS = 12, 12
_ROUNDING = 1e-9  # variances of the log-weights
_GOOD_VARIANCE, _GOOD_SHAPE, _HARMLESS = 0.02, 0.5, math.log(2)


class Check(NamedTuple):
    """What importance sampling from a Gaussian says of it.

    Attributes:
        variance: that of the log-weights, which is about twice the KL to the distribution.
        shape: the Pareto k of the weights' tail (Vehtari et al., 2024).
        largest: the largest log-weight, above their mean. Unlike `shape`, it has a scale.
        free_energy: E[energy] less the entropy, which a fit minimises.
    """

    variance: float
    shape: float
    largest: float
    free_energy: float

    @property
    def is_exact(self) -> bool:
        return self.variance < _ROUNDING

    @property
    def is_good(self) -> bool:
        """Whether the weights are nearly even, with no sign of a tail that the draws missed."""
        has_no_tail = self.shape < _GOOD_SHAPE or self.largest < _HARMLESS
        return self.variance < _GOOD_VARIANCE and has_no_tail


def check(energy: Energy, gaussian: Whitening, fixed: Tensor | None = None) -> Check:
    """Tests a Gaussian against exp(-energy), whose last coordinates may be `fixed`."""
    z = gaussian.noise(_affordable(energy))
    points = gaussian.points(z)
    points = points if fixed is None else torch.cat([points, fixed.expand(len(z), -1)], 1)
    log_weights = z.square().sum(1) / 2 + gaussian.log_volume - energy(points)[0]
    if not log_weights.isfinite().all():
        return Check(*[math.inf] * 4)
    variance, mean = map(float, torch.var_mean(log_weights))
    return Check(variance, pareto_shape(log_weights), float(log_weights.max()) - mean, -mean)


def _affordable(energy: Energy) -> int:
    return max(_FEWEST_DRAWS, min(_MOST_DRAWS, energy.chains * int(_NANOSECONDS / energy.cost)))


def pareto_shape(log_weights: Tensor) -> float:
    """The shape of a generalised Pareto fit to the largest weights (Zhang and Stephens, 2009)."""
    length = math.ceil(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    tail = (log_weights - log_weights.max()).sort().values[-length - 1 :].exp()
    excess = tail[1:] - tail[0]
    count = 30 + math.isqrt(length)
    spacing = 1 - (count / (torch.arange(count, device="cpu").to(excess) + 0.5)).sqrt()
    slopes = 1 / excess[-1] + spacing / (3 * excess[length // 4])
    shapes = torch.log1p(-slopes[:, None] * excess).mean(1)
    likelihoods = length * ((-slopes / shapes).log() - shapes - 1)
    shape = torch.log1p(-(likelihoods.softmax(0) @ slopes) * excess).mean()
    return float(shape.nan_to_num(0.0))


def best_gaussian(energy: Energy, start: Whitening, points: int = 0) -> tuple[Whitening, Tensor]:
    """The Gaussian of least KL to exp(-energy), and values for its last `points` coordinates.

    Those are optimised as points. The expectation is over fixed draws, whose first three moments
    are exact, so L-BFGS applies. Each round whitens by the Gaussian so far.
    """
    size = energy.size - points
    noise = start.noise(max(_affordable(energy), 4 * size) // 2)[:, :size]
    noise = torch.linalg.qr(noise).Q * math.sqrt(len(noise))
    noise = torch.cat([noise, -noise])
    centre, root = start.centre, _conditional_root(start, size)
    for _ in range(_ROUNDS):  # the start may reach beyond where the energy is finite
        if energy(centre + noise @ root)[0].isfinite().all():
            break
        root = root / 4
    for _ in range(_ROUNDS):

        def unpacked(flat: Tensor, root: Tensor = root) -> tuple[Tensor, Tensor, Tensor]:
            shift, matrix = flat[0, : energy.size], flat[0, energy.size :].view(size, size)
            log_scales = matrix.diagonal() / math.sqrt(2)
            return start.moves(shift), matrix.triu(1) + torch.diag(log_scales.exp()), log_scales

        def free_energy(
            flat: Tensor, centre: Tensor = centre, root: Tensor = root
        ) -> tuple[Tensor, Tensor]:
            shift, factor, log_scales = unpacked(flat)
            values, gradients = energy(centre + shift + noise @ (factor @ root))
            slope = noise.T @ gradients @ root.T / len(noise)
            diagonal = (slope.diagonal() * factor.diagonal() - 1) / math.sqrt(2)
            slopes = start.slopes(gradients.mean(0)), slope.triu(1) + torch.diag(diagonal)
            value = values.mean() - log_scales.sum()
            return value[None], torch.cat([each.flatten() for each in slopes])[None]

        found = descend(free_energy, centre.new_zeros(1, energy.size + size**2), _EVALUATIONS, 1e-5)
        shift, factor, _ = unpacked(found.points)
        centre, root = centre + shift, factor @ root
        if found.arrived:
            break
    return Whitening.of_root(centre[:size], root[:, :size]), centre[size:]


def _conditional_root(gaussian: Whitening, size: int) -> Tensor:
    """A root of the covariance of the first coordinates given the others, which it leaves at 0."""
    upper = torch.linalg.qr(gaussian.root.flip(1), mode="r").R
    return upper[len(upper) - size :].flip(1)
