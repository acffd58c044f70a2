"""Runs the model at draws from a posterior, holding a bounded number of them at a time."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.models.precision import no_autocast
from priorwise.models.replica import call, replicate
from priorwise.models.runners.passes import Drawn, Passes
from priorwise.models.runners.row_loss import OutputFn
from priorwise.objective.block import Block, Site
from priorwise.objective.families import FullCovariance, Gaussian, LowRank
from priorwise.objective.families.mean_field import MeanField
from priorwise.posterior import gaussian
from priorwise.posterior.contents import Contents
from priorwise.posterior.mixture import draw_weights

_MOST_HELD_WEIGHTS = 2**25  # but at least one pair of draws is held
_MOST_KEPT_WEIGHTS = 2**23
_MOST_HELD_DRAWS = 256
_MOST_DRAWN_AT_ONCE = 2**19  # drawing makes several temporary copies
_MOST_STACKED_RESULTS = {True: 2**19, False: 2**24}  # on a CPU, for its cache, and elsewhere


class Draws:
    """Every batch meets the same draws, unless they are `fresh` each time.

    Members take turns. With `count` None there is one draw: the model as it is.
    """

    def __init__(self, posterior: Contents, count: int | None, seed: int, fresh: bool = False):
        self._posterior, self.count = posterior, count or 1
        self._seed, self._fresh = seed % 2**64, fresh
        self._generator = torch.Generator(posterior.blocks[0].mu.device).manual_seed(self._seed)
        # A single posterior's points are in its model already, like frozen weights.
        self._blocks = [
            q for q in posterior.blocks if count and (q.members or q.family.marginal.has_scale)
        ]
        size = sum(q.size for q in self._blocks)
        most = max(2, min(_MOST_HELD_DRAWS, _MOST_HELD_WEIGHTS // max(1, size)))
        pairs = math.ceil(self.count / 2)
        self._held = min(self.count, 2 * math.ceil(pairs / math.ceil(pairs / (most // 2))))
        self._weights: dict[str, Tensor] = {}
        self._drawn: Drawn | None = None
        self._ready = False  # whether the weights are this seed's
        self.is_small = size * self._held <= _MOST_KEPT_WEIGHTS

    def reseed(self, seed: int) -> None:
        """Other draws, in the same memory and the same copy of the model."""
        self._ready &= self._seed == seed % 2**64
        self._seed = seed % 2**64

    def __call__(self, batch: Batch, finish: OutputFn) -> Tensor:
        """`finish` of the output at each draw, stacked."""
        return torch.cat(list(self.stacks(batch, finish)))

    def stacks(self, batch: Batch, finish: OutputFn) -> Iterator[Tensor]:
        """The same, a bounded number of draws at a time."""
        if not self._blocks:
            with self._plainly():
                result = finish(call(self._undrawn, batch.map(Tensor.clone)), {}).detach()
            yield result.expand(self.count, *result.shape)
            return
        passes = None
        for first, held in self._rounds():
            with self._plainly():
                passes = passes or Passes(self._network(), batch, finish)
            step = max(
                1, _MOST_STACKED_RESULTS[passes.first.is_cpu] // max(1, passes.first.numel())
            )
            for start in range(0, held, step):
                with self._plainly():
                    results = passes.stack(range(start, min(start + step, held)), first)
                yield results.detach()  # TorchScript can give them a graph regardless

    def weights(self) -> Iterator[dict[str, Tensor]]:
        """Each draw's random weights and its member's buffers, valid until the next."""
        for _, held in self._rounds():
            for row in range(held):
                yield {name: each[row] for name, each in self._weights.items()}

    @contextlib.contextmanager
    def _plainly(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), no_autocast(self._generator.device):
            yield

    @functools.cached_property
    def _undrawn(self) -> nn.Module:
        """A copy, since what a layer caches at the mean weights must not reach later draws."""
        return replicate(self._posterior.model, {})

    def _network(self) -> Drawn:
        if self._drawn is None:
            mirrored = [
                site.name
                for q in self._blocks
                if not q.members and type(q.family) in (Gaussian, FullCovariance, LowRank)
                for site in q.sites
                if not site.positive and self._weights[site.name].dtype == q.mu.dtype
            ]
            self._drawn = Drawn(self._posterior.model, self._weights, mirrored)
        return self._drawn

    def _rounds(self) -> Iterator[tuple[int, int]]:
        """Fills the rows of weights, and tells the first one's draw and how many of them count."""
        if not self._fresh:
            self._generator.manual_seed(self._seed)
        for first in range(0, self.count, self._held):
            if self._fresh or self._held < self.count or not self._ready:
                with self._plainly():
                    self._draw(first)
                self._ready = True
            yield first, min(self._held, self.count - first)

    def _draw(self, first: int) -> None:
        posterior = self._posterior
        turns = torch.arange(first, first + self._held, device=self._generator.device)
        owners = turns % (posterior.members or 1)
        if not self._weights:
            own = dict(posterior.model.named_parameters()) | dict(posterior.model.named_buffers())
            names = [site.name for q in self._blocks for site in q.sites]
            self._weights = {
                name: own[name].new_empty(self._held, *own[name].shape)
                for name in [*names, *posterior.member_buffers]
            }
        for name, each in posterior.member_buffers.items():
            self._weights[name].copy_(each[owners])
        # Mirrored pairs cancel the first-order error of the predictive mean.
        for q in self._blocks:
            if gaussian.is_large(q):
                gaussian.draw_into(self._weights, q, first, self._generator)
                continue
            for piece, start in _pieces(q, max(1, _MOST_DRAWN_AT_ONCE // self._held)):
                drawn = draw_weights([piece], owners, self._generator, antithetic=True)
                for name, values in drawn.items():
                    place = self._weights[name].view(self._held, -1)[:, start:]
                    place[:, : values[0].numel()] = values.reshape(self._held, -1)


def _pieces(q: Block, most: int) -> Iterator[tuple[Block, int]]:
    """Blocks that can be drawn apart, each with where it starts in its parameter."""
    if q.size <= most or q.extras or not isinstance(q.family, MeanField):
        yield q, 0
        return
    sizes = [site.size for site in q.sites]
    for site, mu, sigma in zip(
        q.sites, q.mu.split(sizes, -1), q.sigma.split(sizes, -1), strict=True
    ):
        for start in range(0, site.size, most):
            span = slice(start, start + most)
            sites = (Site(site.name, mu[..., span].shape[-1:], positive=site.positive),)
            yield Block(q.family, sites, mu[..., span], sigma[..., span]), start
