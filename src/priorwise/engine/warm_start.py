"""Starts a fit from an earlier posterior. That sets where the search begins, never the prior."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.engine.options import Options
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.inspection.pretrained import detect_pretrained
from priorwise.models.replica import refresh, replicate
from priorwise.models.statistical import Model
from priorwise.models.units import Units
from priorwise.objective.families import Dirac, Family
from priorwise.posterior.contents import Choices, Contents


@dataclass(frozen=True)
class WarmStart:
    """An earlier posterior, and the `units` of the fit that starts from it."""

    earlier: Contents
    units: Units

    def locations(self) -> dict[str, Tensor]:
        """Each parameter's values, with a first axis for the members."""
        members = self.earlier.members or 1
        found = {
            site.name: mu.reshape(-1, *site.shape).expand(members, *site.shape).clone()
            for q in self.earlier.blocks
            for site, mu, _ in q.by_site()
        }
        if self.units is self.earlier.units:
            return found
        folded = self.earlier.units.weights(found)
        return folded | self.units.unfolded(folded)

    def sigmas(self) -> dict[str, Tensor]:
        """Each random parameter's scales, as those of independent weights.

        A linearised posterior gives none, since its own are too wide for the real network.
        """
        found: dict[str, Tensor] = {}
        for q in (q.member(0) if q.members else q for q in self.earlier.blocks):
            if q.family.marginal.has_scale and not q.family.is_linearised:
                found |= q.split(q.family.independent_scales(q) if q.family.is_joint else q.sigma)
        for units, power in ((self.earlier.units, 1), (self.units, -1)):
            for fold in units.folds:
                for name, gain in ((fold.weight, fold.scale), (fold.bias, fold.bias_scale)):
                    if name in found:
                        found[name] = found[name] * (gain.abs() ** power).to(found[name])
        return {name: each.where(each > 0, each.max()) for name, each in found.items()}

    def learned(self) -> dict[str, Tensor]:
        """The loss's parameters."""
        return self.units.learned(self.earlier.learned, inverse=True)

    def model(self) -> nn.Module:
        """A copy of the model at the first member's weights and buffers."""
        weights = {name: each[0] for name, each in self.locations().items()}
        buffers = {name: each[0].clone() for name, each in self.earlier.member_buffers.items()}
        return refresh(replicate(self.earlier.model, weights | buffers), weights)


def continuing(earlier: Contents, options: Options) -> Options:
    """The options, with the earlier fit's choices in place of those that were left out."""
    before = earlier.record.choices or _choices_shown(earlier, options)
    kept: dict[str, Any] = {"loss": earlier.loss, "penalty": before.penalty}
    kept |= {"pretrained": _pretrained(earlier), "random": before.random}
    if options.family is None:
        kept |= {"family": before.family, "members": before.members}
    if options.penalty is None and options.family is None:  # a factor belongs to both
        kept["factor"] = before.factor
    left_out = {name: value for name, value in kept.items() if getattr(options, name) is None}
    return dataclasses.replace(options, **left_out)


def _choices_shown(earlier: Contents, options: Options) -> Choices:
    """The choices of a fit that was saved, as far as its posterior shows them."""
    has_own_priors = any(isinstance(module, Model) for module in earlier.model.modules())
    if options.penalty is None and not (earlier.record.had_default_penalty or has_own_priors):
        raise ObjectiveError(
            f"This posterior was fitted with {earlier.record.penalty}, which it keeps only as "
            "text. Pass that `penalty` again, or another one."
        )
    if earlier.record.method:  # it was solved, not trained
        return Choices()
    every: dict[str, Family] = {s.name: q.family for q in earlier.blocks for s in q.sites}
    families = {name: each for name, each in every.items() if each != Dirac()} or every
    first, random = next(iter(families.values())), [*families] if families != every else None
    family: Any = first if set(families.values()) == {first} else families
    if earlier.is_linearised and not earlier.members and first == type(first)():
        family = None  # as the default makes it
    return Choices(
        family=family, random=random, members=None if first.particles else earlier.members
    )


def _pretrained(earlier: Contents) -> list[str] | bool:
    """What was pretrained before the earlier fit. That fit's own training does not count."""
    sites = [site for q in earlier.blocks for site in q.sites]
    frozen = {name for name, _ in earlier.model.named_parameters()} - {s.name for s in sites}
    names = frozen and frozen & detect_pretrained(earlier.model).pretrained
    return sorted(names | {site.name for site in sites if site.pretrained}) or False


@torch.no_grad()
def forgetting(info: ModelInfo) -> ModelInfo:
    """The same model with new weights, which have seen none of the rows. Pretrained ones stay."""
    # Shuffled entries keep a parameter's size and support, where its layer has no start of its own.
    fresh: Mapping[str, Tensor] = {
        site.name: info.weights[site.name]
        .flatten()[torch.randperm(site.size, device="cpu")]
        .view(site.shape)
        for site in info.sites
        if not site.pretrained
    }
    model = replicate(info.model, fresh)
    for layer in model.modules():
        own = [*layer.parameters()]
        if own and all(p.requires_grad for p in own) and hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
    weights = {name: model.get_parameter(name).detach().to(w) for name, w in info.weights.items()}
    return dataclasses.replace(info, weights=weights, is_warm=False)
