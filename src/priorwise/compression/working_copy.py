"""The copy of a posterior that compression changes, weight by weight."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from priorwise._util.patterns import select
from priorwise.data.sources import DataSource, Reading, as_source
from priorwise.errors import ModelError, ObjectiveError
from priorwise.models.language import decodes_labels
from priorwise.models.replica import aliases, replicate
from priorwise.models.units import Fold
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Dirac, Family, Gaussian
from priorwise.posterior import BasePosterior
from priorwise.posterior.contents import Contents
from priorwise.posterior.export import plain_copy

# Weight normalisation splits a matrix into a column of gains and rows that it divides by length.
_NORM_GAINS = ("weight_g", "original0")
_NORM_DIRECTIONS = ("weight_v", "original1")


@dataclass
class ParameterState:
    """One parameter's mean-field posterior, with masks for the weights already compressed.

    A `fixed` weight's mean is final. A `pruned` one is fixed at 0 and has no noise either.
    `initial_mean` is the mean before any compression.
    """

    site: Site
    family: Family
    mean: Tensor
    sigma: Tensor
    initial_mean: Tensor
    fixed: Tensor
    pruned: Tensor

    @classmethod
    def uncompressed(cls, site: Site, family: Family, mean: Tensor, sigma: Tensor) -> Self:
        """A state that copies these tensors, and has no weight fixed."""
        none = torch.zeros_like(mean, dtype=torch.bool)
        return cls(site, family, mean.clone(), sigma.clone(), mean.clone(), fixed=none, pruned=none)

    @property
    def has_scale(self) -> bool:
        return self.family.marginal.has_scale

    @property
    def signal_to_noise(self) -> Tensor:
        """|mean| / sd of each weight."""
        std = self.sigma * float(self.family.marginal.variance) ** 0.5
        return (self.mean.abs() / std).nan_to_num(0.0)

    def essential(self, scores: Tensor) -> Tensor:
        """A mask of the weights that must not become 0, or the layer would be cut or give NaN.

        It marks the best-scoring weight, or under weight normalisation the best of each row.
        """
        is_normalised = self.site.name.endswith(_NORM_DIRECTIONS)
        rows = scores.reshape(len(scores) if is_normalised else 1, -1)
        best = torch.zeros_like(rows, dtype=torch.bool)
        return best.scatter(1, rows.argmax(1, keepdim=True), True).view(scores.shape)

    def fix(self, mask: Tensor, values: Tensor) -> None:
        """Sets the masked weights to these values for good."""
        self.fixed = self.fixed | mask
        self.mean = values.where(mask, self.mean)

    def prune(self, mask: Tensor) -> None:
        """Sets the masked weights to 0 for good."""
        self.pruned = self.pruned | mask
        self.fix(mask, torch.zeros_like(self.mean))

    def narrow(self, axis: int, kept: Tensor) -> None:
        """Keeps only these indices along an axis."""
        for field in ("mean", "sigma", "initial_mean", "fixed", "pruned"):
            setattr(self, field, getattr(self, field).index_select(axis, kept))
        self.site = dataclasses.replace(self.site, shape=tuple(self.mean.shape))


class WorkingCopy:
    """A posterior part of the way through compression. The original is never changed.

    `template` gives the architecture, the buffers and the frozen parameters, and `states` the
    trained parameters. `grid_steps` has the spacing of each parameter that is quantised.

    Data far from standard are compressed in the fit's `units`, since no one grid or threshold suits
    weights for columns of all sizes. That is unless the user has spoken of their `own_weights`.
    """

    def __init__(self, posterior: BasePosterior, own_weights: bool = False) -> None:
        affines = posterior.units.affines
        if affines and not any(affine.attached for affine in affines):
            is_usual = all(affine.is_usual for affine in affines)
            if (own_weights or is_usual) and not posterior.members:
                posterior = posterior.folded()
        self._original, self.units = posterior, posterior.units
        posterior = posterior.standardised() if self.units else posterior
        try:
            self.template = posterior.mean_model()
        except ObjectiveError:
            raise ObjectiveError(
                "The members of this ensemble are different networks, so there is no one model "
                "to compress. Compress each on its own: posterior.member(0)."
            ) from None
        self.posterior = posterior
        self.loss_params = posterior.learned
        self.grid_steps: dict[str, float] = {}
        states = {
            site.name: _mean_field_state(posterior, q, site, sigma)
            for q in posterior.blocks
            for site, sigma in zip(q.sites, _scales(q), strict=True)
        }
        self.states = {name: states[name] for name in aliases(self.template)}

    def choose(self, names: str | Sequence[str] | None) -> dict[str, ParameterState]:
        """The parameters to compress: by default, every weight matrix and kernel.

        A pattern picks the matrices that it matches. If it matches none, it picks what it does.
        """
        real = {name for name, state in self.states.items() if not state.site.positive}
        chosen = matrices = {name for name in real if _is_matrix(self.states[name].site)}
        if names is not None:
            chosen = set()
            for matched in self.matches(names):
                chosen |= (matched & matrices) or (matched & real)
        if not chosen:
            raise ModelError(
                "There is no trained weight matrix or kernel to compress. Name the parameters "
                f"with names=[...]; those that are not bound to be positive are {sorted(real)}."
            )
        return {name: state for name, state in self.states.items() if name in chosen}

    def matches(self, names: str | Sequence[str]) -> list[set[str]]:
        """The parameters that each pattern matches."""
        patterns = names if isinstance(names, list | tuple) and names else [names]
        return [select("names", pattern, aliases(self.template)) for pattern in patterns]

    @property
    def means(self) -> dict[str, Tensor]:
        return {name: state.mean for name, state in self.states.items()}

    @property
    def like(self) -> Tensor:
        """A tensor with the parameters' device and dtype."""
        return next(iter(self.states.values())).mean

    def source(self, data: Any) -> DataSource:
        """The data as batches for this model."""
        reading = Reading(decodes_labels=decodes_labels(self.template))
        return as_source(data, self.like, "the data", reading, convert=self.units.for_training)

    def model(self) -> nn.Module:
        """The model at the current means. It shares their memory, and the frozen parameters'."""
        return replicate(self.template, self.means)

    def update(self, fitted: BasePosterior) -> None:
        """Takes over the result of a retraining. Fixed weights keep their exact values."""
        self.template = fitted.mean_model()
        self.loss_params = fitted.learned
        for q in fitted.blocks:
            for site, _, sigma in q.by_site():
                state = self.states[site.name]
                state.mean = state.mean.where(state.fixed, fitted.mean[site.name])
                state.sigma = sigma

    def evaluate(self, data: Any) -> dict[str, float]:
        """The metrics of the model at the current means, with no weight noise."""
        blocks = []
        for state in self.states.values():
            mean = state.mean.flatten()
            blocks.append(Block(Dirac(), (state.site,), mean, torch.zeros_like(mean)))
        original, learned = self._original, self.units.learned(self.loss_params)
        point = Contents(
            self.template, blocks, original.loss, learned, original.record, units=self.units
        )
        return type(original)(point).evaluate(data)

    def export(self) -> nn.Module:
        """A model in the user's units, which shares no tensor with another."""
        units = (
            self.units if all(map(self._can_fold, self.units.folds)) else self.units.without_folds()
        )
        model = plain_copy(self.template, units.weights(self.means))
        for parameter in model.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.detach().clone()
        return units.attached_to(model)

    def _can_fold(self, fold: Fold) -> bool:
        """Whether the fold still fits its layer, and would leave its zeros and its grid."""
        state, bias = self.states[fold.weight], self.states.get(fold.bias or "")
        fits = all(n in (1, m) for n, m in zip(fold.scale.shape, state.mean.shape, strict=True))
        has_new_bias = not fold.bias and self.states.keys() != self.posterior.mean.keys()
        keeps_bias = bias is None or not bias.fixed.any()
        return fits and keeps_bias and not has_new_bias and fold.weight not in self.grid_steps


def require_scale(states: Collection[ParameterState], remedy: str) -> None:
    """Refuses parameters that have no standard deviation to rank their weights by."""
    for state in states:
        if not state.has_scale:
            raise ObjectiveError(
                f"{state.site.name!r} was fitted as a point, so it has no signal-to-noise "
                f"ratio. {remedy}, or fit it with family='gaussian'."
            )


def _scales(q: Block) -> list[Tensor]:
    """Each site's scales. An ensemble's are not used."""
    single = q.member(0) if q.members else q
    return [*q.split(q.family.independent_scales(single)).values()]


def _mean_field_state(
    posterior: BasePosterior, q: Block, site: Site, sigma: Tensor
) -> ParameterState:
    """One parameter of a block, in a family that can be retrained.

    Correlated weights and particles become independent Gaussians with the same moments.
    """
    mean, family = posterior.mean[site.name], q.family
    if q.members and q.members > 1:
        family = Gaussian()
        sigma = posterior.std[site.name] / (mean if site.positive else 1)
        sigma = sigma.clamp(min=family.sigma_range[0])
    elif not family.marginal.has_scale:
        family = Dirac()
    elif not family.is_mean_field:
        family = Gaussian()
    return ParameterState.uncompressed(site, family, mean, sigma.reshape(site.shape))


def _is_matrix(site: Site) -> bool:
    """Whether a parameter is a weight matrix or a kernel, rather than a bias or a norm's gain."""
    is_bias_or_gain = site.name.endswith(("bias", *_NORM_GAINS))
    return len(site.shape) > 1 and not site.centre and not is_bias_or_gain
