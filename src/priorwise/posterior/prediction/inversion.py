"""Inverts a cdf, for many elements at once."""

from collections.abc import Callable
from statistics import NormalDist

import torch
from torch import Tensor

from priorwise._util.devices import anywhere

Cdf = Callable[[Tensor], Tensor]

_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_SECANTS = 10
_ROUNDINGS = 64  # how closely a secant must come, in rounding errors of the sd


def by_bisection(cdf: Cdf, probability: float, like: Tensor, is_whole: bool = False) -> Tensor:
    """For each element, the least float at which the cdf reaches `probability`.

    It bisects the floats' bit patterns, which sort as they do. So it needs no bracket or
    moments, and takes one step per bit at any scale. A whole number needs only the leading bits.
    """
    integer = _INTEGERS_BY_SIZE[like.element_size()]

    def as_float(rank: Tensor) -> Tensor:
        return rank.sign() * rank.abs().view(like.dtype)

    high = torch.full_like(like, torch.inf).view(integer)
    low = -high
    for _ in range(8 * like.element_size()):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # their sum could overflow
        reached = cdf(as_float(middle)) >= probability
        low, high = low.where(reached, middle), middle.where(reached, high)
        if is_whole and (as_float(high).floor() - as_float(low).floor() <= 1).all():
            return as_float(high).floor()
    return as_float(high)


def by_secants(cdf: Cdf, probability: float, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """A smooth cdf's quantiles in a few secant steps, and a mask of those that were confirmed.

    On the scale of normal scores, most cdfs are nearly straight lines.
    """
    score, eps = NormalDist().inv_cdf(probability), torch.finfo(mean.dtype).eps
    value, slope = mean + score * sd, 1 / sd
    margin = eps * (_ROUNDINGS * sd + value.abs())
    residual = anywhere(torch.special.ndtri, cdf(value)) - score
    for _ in range(_MOST_SECANTS):
        step = (residual / slope).nan_to_num(0, 0, 0)
        value, moving = value - step, step.abs() > margin
        if not moving.any():
            break
        before, residual = residual, anywhere(torch.special.ndtri, cdf(value)) - score
        slope = ((before - residual) / step).where(moving & (before != residual), slope)
    return value, (cdf(value - margin) < probability) & (cdf(value + margin) >= probability)
