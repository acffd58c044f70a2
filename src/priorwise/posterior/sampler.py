"""The first stage of a prediction: draws of the weights from a posterior's blocks.

Draws come in antithetic pairs, mu + sigma z and mu - sigma z, which cancel the first-order error
of the predictive mean. In an ensemble the members take turns. Where there are too few draws for
all of them, the seed chooses.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from priorwise._util.checks import count
from priorwise._util.randomness import derive_seed
from priorwise.models.precision import without_autograd
from priorwise.objective.block import Block, Site
from priorwise.posterior.contents import Contents

_MOST_HELD_WEIGHTS = 2**25  # but at least one pair of draws is held
_MOST_HELD_DRAWS = 256
_MOST_DRAWN_AT_ONCE = 2**19  # drawing makes several temporary copies
_FEWEST_TABLE_WEIGHTS = 2**14
_TABLE_LEVELS = 2**16
_MOST_NOISE_AT_ONCE = {True: 2**17, False: 2**24}  # on a CPU, for its cache, and elsewhere


def as_seed(seed: int) -> int:
    """A user's seed, checked, and within the range that torch's generators take."""
    return count("seed", seed, least=0) % 2**64


def seed_or_any(seed: int | None) -> int:
    """The same, but None takes a seed from torch's global generator."""
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else as_seed(seed)


class WeightSampler:
    """A fixed number of draws from a posterior, of which it holds a bounded number at a time.

    `weights` has a tensor for each random parameter and each member's buffer, with the held draws
    along a first axis. `rounds` fills them in place, so a runner is built on them just once. They
    are the same draws each time, unless they are to be `fresh`. If `draws` is None, or no weight
    is random, nothing is drawn: there is one "draw", the posterior's model as it is.
    """

    def __init__(self, posterior: Contents, draws: int | None, seed: int, fresh: bool = False):
        self.seed, self.device = seed % 2**64, posterior.blocks[0].mu.device
        self._posterior, self._fresh = posterior, fresh
        self._generator = torch.Generator(self.device).manual_seed(self.seed)
        self._filled = False  # whether `weights` holds this seed's draws
        # A single posterior's points are in its model already, like frozen weights.
        random = [q for q in posterior.blocks if q.members or q.family.marginal.has_scale]
        self._blocks = random if draws else []
        self.draws = draws if draws and random else 1
        size = sum(q.size for q in self._blocks)
        self._held = _draws_to_hold(self.draws, size)
        self.held_weights = size * self._held
        self.weights = self._allocate() if self._blocks else {}

    def reseed(self, seed: int) -> None:
        """Switches to another seed's draws, in the same memory."""
        if self.seed != seed % 2**64:
            self.seed, self._filled = seed % 2**64, False

    def rounds(self) -> Iterator[range]:
        """Fills `weights` with one round of draws after another, and yields their numbers."""
        if not self._fresh:
            self._generator.manual_seed(self.seed)
        for first in range(0, self.draws, self._held):
            reusable = self._filled and self._held == self.draws and not self._fresh
            if self.weights and not reusable:
                with without_autograd(self.device):
                    self._fill(first)
                self._filled = True
            yield range(first, min(first + self._held, self.draws))

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """Each draw's weights by name, valid until the next."""
        for draws in self.rounds():
            for sample in range(len(draws)):
                yield {name: each[sample] for name, each in self.weights.items()}

    def antithetic_names(self) -> list[str]:
        """The weights whose draws 2k and 2k + 1 have the same sum for every k."""
        return [
            site.name
            for q in self._blocks
            if q.family.is_gaussian and not q.members
            for site in q.sites
            if not site.positive and self.weights[site.name].dtype == q.mu.dtype
        ]

    def _allocate(self) -> dict[str, Tensor]:
        model = self._posterior.model
        like = dict(model.named_parameters()) | dict(model.named_buffers())
        names = [site.name for q in self._blocks for site in q.sites]
        with torch.inference_mode(False):
            return {
                name: like[name].new_empty(self._held, *like[name].shape)
                for name in [*names, *self._posterior.member_buffers]
            }

    def _fill(self, first: int) -> None:
        numbers = torch.arange(first, first + self._held, device=self.device)
        members = numbers % (self._posterior.members or 1)
        if self.draws < (self._posterior.members or 1):  # the seed chooses which get a turn
            chooser = torch.Generator().manual_seed(derive_seed(self.seed))
            order = torch.randperm(self._posterior.members or 1, generator=chooser, device="cpu")
            members = order.to(self.device)[members]
        for name, each in self._posterior.member_buffers.items():
            self.weights[name].copy_(each[members])
        for q in self._blocks:
            if is_large_gaussian(q):
                _fill_gaussian(self.weights, q, first, self._generator)
                continue
            for piece, start in _pieces(q, max(1, _MOST_DRAWN_AT_ONCE // self._held)):
                drawn = draw_weights([piece], members, self._generator, antithetic=True)
                for name, values in drawn.items():
                    place = self.weights[name].view(self._held, -1)[:, start:]
                    place[:, : values[0].numel()] = values.reshape(self._held, -1)


def _draws_to_hold(draws: int, size: int) -> int:
    """The length of a round, for draws of `size` weights: whole pairs, spread evenly."""
    most = max(2, min(_MOST_HELD_DRAWS, _MOST_HELD_WEIGHTS // max(1, size)))
    pairs = math.ceil(draws / 2)
    rounds = math.ceil(pairs / (most // 2))
    return min(draws, 2 * math.ceil(pairs / rounds))


def _pieces(q: Block, most: int) -> Iterator[tuple[Block, int]]:
    """Blocks of about `most` weights that can be drawn apart, each with its start in its site."""
    if q.size <= most or q.extras or not q.family.is_mean_field:
        yield q, 0
        return
    sizes = [site.size for site in q.sites]
    mus, sigmas = q.mu.split(sizes, -1), q.sigma.split(sizes, -1)
    for site, mu, sigma in zip(q.sites, mus, sigmas, strict=True):
        for start in range(0, site.size, most):
            span = slice(start, start + most)
            sites = (Site(site.name, mu[..., span].shape[-1:], positive=site.positive),)
            yield Block(q.family, sites, mu[..., span], sigma[..., span]), start


def draw_weights(
    blocks: Sequence[Block], members: Tensor, generator: torch.Generator, antithetic: bool = False
) -> dict[str, Tensor]:
    """One draw for each index in `members`, from that member, by name and along a first axis.

    If `antithetic`, each member's draws come in pairs.
    """
    weights: dict[str, Tensor] = {}
    for q in blocks:
        weights |= q.split(_draw(q, members, generator, antithetic))
    return weights


def _draw(q: Block, members: Tensor, generator: torch.Generator, antithetic: bool) -> Tensor:
    if q.members is None:
        return q.family.draw(q, q.family.noise(q, len(members), generator, antithetic))
    if not q.family.marginal.has_scale:
        return q.mu[members]
    drawn = q.mu.new_empty(len(members), q.size)
    for index in members.unique().tolist():
        turns = members == index
        drawn[turns] = _draw(q.member(index), members[turns], generator, antithetic)
    return drawn


def common_draws(q: Block, generator: torch.Generator) -> Iterator[Tensor]:
    """Endless antithetic draws of an ensemble's block, each as (member, weight).

    All the members get the same noise, so that luck does not decide a comparison between them.
    """
    members = [q.member(index) for index in range(len(q.mu))]
    while True:
        if not q.family.marginal.has_scale:
            yield q.mu
        elif is_large_gaussian(q):
            noise = normal_noise(q.mu, generator)(q.size)
            yield q.mu.addcmul(q.sigma, noise, value=1)
            yield q.mu.addcmul(q.sigma, noise, value=-1)
        else:
            for noise in q.family.noise(members[0], 2, generator, True):
                yield torch.cat([q.family.draw(member, noise[None]) for member in members])


# A large block of independent Gaussians is most of a small prediction's cost. Torch's CPU generator
# is slow, and uses one thread: sixteen random bits that pick one of 65,536 quantiles cost a third
# as much. The training kernel's generator is faster still, but would not win back its compilation.


def is_large_gaussian(q: Block) -> bool:
    """Whether the block is drawn with `normal_noise`, rather than by its family."""
    return q.family.is_gaussian and q.family.is_mean_field and q.size >= _FEWEST_TABLE_WEIGHTS


def normal_noise(like: Tensor, generator: torch.Generator) -> Callable[[int], Tensor]:
    """A source of so many standard normal numbers, in the dtype and on the device of `like`."""
    if not like.is_cpu:
        return lambda size: like.new_empty(size).normal_(generator=generator)
    bits = np.random.SFC64(int(torch.randint(2**62, (), generator=generator, device="cpu")))
    quantiles = _normal_quantiles(like.dtype)

    def from_table(size: int) -> Tensor:
        levels = bits.random_raw((size + 3) // 4).view(np.uint16)[:size]
        return torch.from_numpy(quantiles.take(levels, mode="wrap"))  # the fastest mode

    return from_table


@functools.cache
def _normal_quantiles(dtype: torch.dtype) -> np.ndarray:
    """The table. Its tails reach 4.3, and its variance is within 2e-5 of 1."""
    levels = (torch.arange(_TABLE_LEVELS, dtype=torch.float64, device="cpu") + 0.5) / _TABLE_LEVELS
    return torch.special.ndtri(levels).to(dtype).numpy()


def _fill_gaussian(
    weights: Mapping[str, Tensor], q: Block, first: int, generator: torch.Generator
) -> None:
    """Writes a large Gaussian block's draws into `weights`, from number `first` on."""
    noise = normal_noise(q.mu, generator)
    members = [q.member(index) for index in range(q.members)] if q.members else [q]
    for index, member in enumerate(members):
        for site, mu, sigma in member.by_site():
            samples = weights[site.name].view(-1, site.size)
            turns = samples[(index - first) % len(members) :: len(members)]
            if len(turns):
                _fill_pairs(turns, mu.flatten(), sigma.flatten(), noise)


def _fill_pairs(samples: Tensor, mu: Tensor, sigma: Tensor, noise: Callable[[int], Tensor]) -> None:
    even, odd = samples[::2], samples[1::2]
    width = max(1, _MOST_NOISE_AT_ONCE[mu.is_cpu] // len(even))
    columns = (each.split(width, -1) for each in (mu, sigma, even, odd))
    for centre, scale, plus, minus in zip(*columns, strict=True):
        z = noise(plus.numel()).view(plus.shape)
        torch.addcmul(centre, scale, z, out=plus)
        torch.addcmul(centre, scale, z[: len(odd)], value=-1, out=minus)
