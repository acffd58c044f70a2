"""Draws from a large block of independent Gaussians, which is most of a small prediction's cost.

Torch's CPU generator is slow, and uses one thread. Sixteen random bits that pick one of 65,536
quantiles cost a third as much. The fused step's generator is quicker still, but one prediction
would not win back its compilation.
"""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from priorwise.objective.block import Block
from priorwise.objective.families import Gaussian

_FEWEST_WEIGHTS = 2**14
_LEVELS = 2**16
_MOST_AT_ONCE = {True: 2**17, False: 2**24}  # on a CPU, for its cache, and elsewhere


def is_large(q: Block) -> bool:
    return type(q.family) is Gaussian and q.size >= _FEWEST_WEIGHTS


def draw_into(
    weights: Mapping[str, Tensor], q: Block, first: int, generator: torch.Generator
) -> None:
    """Fills each parameter's rows with the draws from number `first` on.

    Members take turns, and each one's own draws are mirrored pairs.
    """
    noise = normal_noise(q.mu, generator)
    members = [q.member(index) for index in range(q.members)] if q.members else [q]
    for index, member in enumerate(members):
        for site, mu, sigma in member.by_site():
            rows = weights[site.name].view(-1, site.size)
            own = rows[(index - first) % len(members) :: len(members)]
            if len(own):
                _fill(own, mu.flatten(), sigma.flatten(), noise)


def _fill(rows: Tensor, mu: Tensor, sigma: Tensor, noise: Callable[[int], Tensor]) -> None:
    pairs, mirrors = (len(rows) + 1) // 2, len(rows) // 2
    width = max(1, _MOST_AT_ONCE[mu.is_cpu] // pairs)
    parts = (each.split(width, -1) for each in (mu, sigma, rows[::2], rows[1::2]))
    for centre, scale, plus, minus in zip(*parts, strict=True):
        z = noise(plus.numel()).view(plus.shape)
        torch.addcmul(centre, scale, z, out=plus)
        torch.addcmul(centre, scale, z[:mirrors], value=-1, out=minus)


def normal_noise(like: Tensor, generator: torch.Generator) -> Callable[[int], Tensor]:
    """A source of so many standard normal numbers, in the type and place of `like`."""
    if not like.is_cpu:
        return lambda count: like.new_empty(count).normal_(generator=generator)
    bits = np.random.SFC64(int(torch.randint(2**62, (), generator=generator, device="cpu")))
    quantiles = _quantiles(like.dtype)

    def picked(count: int) -> Tensor:
        levels = bits.random_raw((count + 3) // 4).view(np.uint16)[:count]
        return torch.from_numpy(quantiles.take(levels, mode="wrap"))  # the quickest mode

    return picked


@functools.cache
def _quantiles(dtype: torch.dtype) -> np.ndarray:
    """They reach 4.3, and their variance is within 2e-5 of 1."""
    levels = (torch.arange(_LEVELS, dtype=torch.float64, device="cpu") + 0.5) / _LEVELS
    return torch.special.ndtri(levels).to(dtype).numpy()
