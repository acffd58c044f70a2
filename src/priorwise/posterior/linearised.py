"""How a linearised posterior's model is evaluated: at draws, and as each row's marginal."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util.randomness import derive_seed
from priorwise.curvature import MOST_OUTPUTS, Jacobians, output_moments
from priorwise.data.batches import Batch
from priorwise.models.linearised import LinearisedModel, linearised_output, with_true_derivatives
from priorwise.models.noise import Noise
from priorwise.models.precision import Precision, without_autograd
from priorwise.models.reach import Reach
from priorwise.models.replica import call
from priorwise.models.runners import ForwardRunner, OutputFn
from priorwise.models.runners.base import Weights, count_samples, select
from priorwise.models.runners.replay import Seed
from priorwise.models.units import Units
from priorwise.objective.block import Block
from priorwise.objective.spectral import SpectralCovariance
from priorwise.posterior.contents import Contents
from priorwise.posterior.export import plain_copy

_MOST_LOGITS = 32  # fewer than other outputs, since labels lose least by predicting from draws


class Centre(NamedTuple):
    """One member of a linearised posterior: its block, and all its trained values by name."""

    block: Block
    weights: Mapping[str, Tensor]

    def steps(self, draw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """How far the draw lies along each tangent. A positive weight moves by its logarithm."""
        steps = {}
        for site in self.block.sites:
            mu, drawn = self.weights[site.name], draw[site.name]
            steps[site.name] = mu * (drawn / mu).log() if site.positive else drawn - mu
        return steps


def centres_of(posterior: Contents) -> list[Centre]:
    """The points that a posterior is linearised around: one, or one for each member."""
    centres = []
    for index in range(posterior.members or 1):
        blocks = [q.member(index) if q.members else q for q in posterior.blocks]
        weights = {name: each[index] for name, each in posterior.member_buffers.items()}
        weights |= {name: mu for q in blocks for name, mu in q.split(q.mu).items()}
        centres.append(Centre(next(q for q in blocks if q.family.is_linearised), weights))
    return centres


def _network(posterior: Contents, weights: Weights) -> nn.Module:
    return with_true_derivatives(plain_copy(posterior.model, weights))


def linearised_models(
    posterior: Contents, draws: Iterable[Weights], units: Units
) -> list[nn.Module]:
    """A module for each draw, with `units` folded in. The members take turns."""
    centres, models = centres_of(posterior), list[nn.Module]()
    networks = [_network(posterior, units.weights(centre.weights)) for centre in centres]
    with torch.inference_mode(False):
        for draw, centre, network in zip(draws, cycle(centres), cycle(networks)):
            steps = centre.steps(draw)
            still = {name: torch.zeros_like(centre.weights[name]) for name in units.names}
            models.append(LinearisedModel(network, units.deviations(still | steps)).eval())
    return models


class LinearisedRunner(ForwardRunner):
    """Evaluates the linearised network at each sample of `weights`, by one tangent pass each."""

    def __init__(self, posterior: Contents, weights: Weights, seed: Seed = int) -> None:
        self._weights, self._centres = weights, centres_of(posterior)
        self._networks = [_network(posterior, centre.weights) for centre in self._centres]
        self._noise = Noise(Reach(self._networks), self._centres[0].block.mu.device)
        self._seed = seed
        self._precision = Precision.of(posterior.model)

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.cat([*self.stream(batch, output_fn, [range(count_samples(self._weights))])])

    def stream(
        self, batch: Batch, output_fn: OutputFn, rounds: Iterable[range]
    ) -> Iterator[Tensor]:
        for draws in rounds:
            for sample, draw in enumerate(draws):
                network = self._networks[draw % len(self._centres)]
                steps = self._centres[draw % len(self._centres)].steps(
                    select(self._weights, sample)
                )
                model = functools.partial(linearised_output, network, steps)
                run = functools.partial(call, model, batch, self._precision)  # type: ignore[arg-type]
                seed = functools.partial(derive_seed, self._seed(), draw)
                yield output_fn(self._noise.repeatably(run, seed), {})[None]


class Marginals(NamedTuple):
    """The Gaussian of each row's outputs, under each member.

    `means` is (member, row, ...), and `covariances` is (member, row, output, output).
    """

    means: Tensor
    covariances: Tensor


class MarginalModel:
    """A linearised posterior's model as a function from batches to their `Marginals`."""

    def __init__(self, posterior: Contents) -> None:
        self._posterior, self._centres = posterior, centres_of(posterior)
        self._covariances = [SpectralCovariance.of(centre.block) for centre in self._centres]
        self._shapes: list[tuple[str, torch.Size]] | None = None  # of the inputs that were tried
        self._jacobians: list[Jacobians] = []
        self._noise = Noise(Reach(posterior.model), self._centres[0].block.mu.device)

    def __call__(self, batches: Iterable[Batch], differentiable: bool = False) -> Marginals | None:
        """The marginals of all the rows, or None if the outputs are too many, or do not line up.

        Nor has a model with noise of its own any Gaussian marginals.
        """
        found: list[Marginals] = []
        noise = self._noise
        if noise.is_used or noise.own or not noise.is_watchable:
            return None
        for batch in batches:
            each = noise.repeatably(functools.partial(self._of, batch, differentiable), int)
            if noise.is_used:
                return None
            if each is None or (found and each.means.shape[2:] != found[0].means.shape[2:]):
                return None
            found.append(each)
        return Marginals(*(torch.cat(parts, 1) for parts in zip(*found, strict=True)))

    def _of(self, batch: Batch, differentiable: bool) -> Marginals | None:
        batch = batch.unlabelled()
        shapes = [(name, tensor.shape[1:]) for name, tensor in batch.named()]
        if shapes != self._shapes:
            self._jacobians, self._shapes = self._tried_on(batch), shapes
        if not self._jacobians:
            return None
        device = self._centres[0].block.mu.device
        with without_autograd(device), torch.set_grad_enabled(differentiable):
            pairs = zip(self._jacobians, self._covariances, strict=True)
            found = [output_moments(*pair, batch, differentiable) for pair in pairs]
            means, covariances = (torch.stack(each) for each in zip(*found, strict=True))
        return Marginals(means, covariances) if means.shape[1] == batch.rows else None

    def _tried_on(self, batch: Batch) -> list[Jacobians]:
        model, most = self._posterior.model, MOST_OUTPUTS
        if self._posterior.loss.predicts_labels:
            most = _MOST_LOGITS
        found = []
        for centre in self._centres:
            found.append(Jacobians(model, centre.block.sites, batch, centre.weights))
            if found[0].outputs > most:
                return []
        return found
