"""A model in the middle of compression. It shares nothing that it changes with the posterior."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.patterns import select
from priorwise.data.sources import DataSource, as_source
from priorwise.errors import ModelError, ObjectiveError
from priorwise.models.replica import aliases, replicate
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Dirac, Family, Gaussian, MeanField
from priorwise.posterior import BasePosterior
from priorwise.posterior.contents import Contents
from priorwise.posterior.export import plain_copy

# Weight normalisation splits a matrix into a column of gains and rows that it divides by length.
_NORM_GAINS, _DIRECTIONS = ("weight_g", "original0"), ("weight_v", "original1")


@dataclass
class Weights:
    """One parameter's state, weight by weight.

    `origin` is the posterior's own mean. A `held` weight's mean is final; a `removed` one is held
    at 0 and has no noise either.
    """

    site: Site
    family: Family
    mean: Tensor
    sigma: Tensor
    origin: Tensor
    held: Tensor
    removed: Tensor

    @classmethod
    def of(cls, site: Site, family: Family, mean: Tensor, sigma: Tensor) -> "Weights":
        none = torch.zeros_like(mean, dtype=torch.bool)
        return cls(site, family, mean.clone(), sigma.clone(), mean.clone(), none, none)

    @property
    def has_spread(self) -> bool:
        return self.family.marginal.has_scale

    @property
    def signal_to_noise(self) -> Tensor:
        std = self.sigma * float(self.family.marginal.variance) ** 0.5
        return (self.mean.abs() / std).nan_to_num(0.0)

    def vital(self, scores: Tensor) -> Tensor:
        """The best weight, or the best of each row that is divided by its length. Were it 0 too,
        the layer would be cut right through or give NaN."""
        rows = scores.reshape(len(scores) if self.site.name.endswith(_DIRECTIONS) else 1, -1)
        best = torch.zeros_like(rows, dtype=torch.bool)
        return best.scatter(1, rows.argmax(1, keepdim=True), True).view(scores.shape)

    def hold(self, which: Tensor, values: Tensor) -> None:
        self.held, self.mean = self.held | which, values.where(which, self.mean)

    def remove(self, which: Tensor) -> None:
        self.removed = self.removed | which
        self.hold(which, torch.zeros_like(self.mean))

    def narrow(self, axis: int, kept: Tensor) -> None:
        for field in ("mean", "sigma", "origin", "held", "removed"):
            setattr(self, field, getattr(self, field).index_select(axis, kept))
        self.site = dataclasses.replace(self.site, shape=tuple(self.mean.shape))


class Draft:
    """`skeleton` gives the architecture, buffers and frozen parameters; `weights` the rest."""

    def __init__(self, posterior: BasePosterior) -> None:
        try:
            self.skeleton = posterior.mean_model()
        except ObjectiveError:
            raise ObjectiveError(
                "The members of this ensemble are different networks, so there is no one model "
                "to compress. Compress each on its own: posterior.member(0)."
            ) from None
        self.posterior, self.learned = posterior, posterior.learned
        self.steps: dict[str, float] = {}  # of the parameters that are on a grid
        found = {w.site.name: w for q in posterior.blocks for w in _weights_of(q, posterior)}
        self.weights = {name: found[name] for name in aliases(self.skeleton)}

    def choose(self, names: str | Sequence[str] | None) -> dict[str, Weights]:
        """The weight matrices that each pattern matches, or what it does match if that is none."""
        real = {name for name, w in self.weights.items() if not w.site.positive}
        matrices = {name for name in real if _is_matrix(self.weights[name].site)}
        chosen = set(matrices) if names is None else set()
        for matched in [] if names is None else self.matches(names):
            chosen |= matched & matrices or matched & real
        if not chosen:
            raise ModelError(
                "There is no trained weight matrix or kernel to compress. Name the parameters "
                f"with names=[...]; those that are not bound to be positive are {sorted(real)}."
            )
        return {name: w for name, w in self.weights.items() if name in chosen}

    def matches(self, names: str | Sequence[str]) -> list[set[str]]:
        """The parameters that each pattern matches."""
        patterns = names if isinstance(names, list | tuple) and names else [names]
        return [select("names", pattern, aliases(self.skeleton)) for pattern in patterns]

    @property
    def like(self) -> Tensor:
        return next(iter(self.weights.values())).mean

    def source(self, data: Any) -> DataSource:
        return as_source(data, self.like, "the data")

    def model(self) -> nn.Module:
        """At the present means. It shares their memory, and the frozen parameters'."""
        return replicate(self.skeleton, {name: w.mean for name, w in self.weights.items()})

    def absorb(self, fitted: BasePosterior) -> None:
        self.skeleton, self.learned = fitted.mean_model(), fitted.learned
        for q in fitted.blocks:
            for site, _, sigma in q.by_site():
                own = self.weights[site.name]
                own.mean, own.sigma = own.mean.where(own.held, fitted.mean[site.name]), sigma

    def as_point(self) -> BasePosterior:
        """The model alone as a posterior, which can score it."""
        means = [(w.site, w.mean.flatten()) for w in self.weights.values()]
        blocks = [Block(Dirac(), (site,), mean, torch.zeros_like(mean)) for site, mean in means]
        loss, record = self.posterior.loss, self.posterior.record
        return type(self.posterior)(Contents(self.skeleton, blocks, loss, self.learned, record))

    def plain(self) -> nn.Module:
        """A model that owns all its tensors, and holds nothing of priorwise."""
        model = plain_copy(self.skeleton, {name: w.mean for name, w in self.weights.items()})
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.detach().clone()
        return model


def require_spread(chosen: Collection[Weights], remedy: str) -> None:
    for weights in chosen:
        if not weights.has_spread:
            raise ObjectiveError(
                f"{weights.site.name!r} was fitted as a point, so it has no signal-to-noise "
                f"ratio. {remedy}, or fit it with family='gaussian'."
            )


def _weights_of(q: Block, posterior: BasePosterior) -> list[Weights]:
    """Retraining is mean-field, so correlated weights and a plain model's particles go on as
    independent Gaussians with the same moments."""
    found = []
    for site, _, sigma in q.by_site():
        mean, family = posterior.mean[site.name], q.family
        if q.members and q.members > 1:
            family = Gaussian()
            sigma = posterior.std[site.name] / (mean if site.positive else 1)
            sigma = sigma.clamp(min=family.sigma_range[0])
        elif not family.marginal.has_scale:
            family = Dirac()
        elif not isinstance(family, MeanField):
            family = Gaussian()
        found.append(Weights.of(site, family, mean, sigma.reshape(site.shape)))
    return found


def _is_matrix(site: Site) -> bool:
    is_offset = site.name.endswith(("bias", *_NORM_GAINS))
    return len(site.shape) > 1 and not site.centre and not is_offset
