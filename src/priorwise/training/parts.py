"""Splits the weights into parts that share a family and a penalty, and vets each pairing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.families import Dirac, Family, Gaussian
from priorwise.objective.families.choice import as_family
from priorwise.objective.formulas import evaluate
from priorwise.objective.patterns import assign
from priorwise.objective.penalties import KL, Form, Penalty
from priorwise.objective.penalties.base import Formula, as_penalty
from priorwise.objective.penalties.optimum import LARGEST_SIGMA, SMALLEST_SIGMA, preferred_sigma
from priorwise.objective.priors import FanIn
from priorwise.training.recipe import Recipe

T = TypeVar("T")
_INSIDE_LIMIT = 0.995  # a penalty is infinite at its limit, so sigma stops just short


@dataclass(frozen=True)
class Start:
    """Where one parameter's search begins and what confines it, each in the parameter's shape
    or broadcasting to it."""

    location: Tensor
    log_sigma: Tensor
    lowest: Tensor
    highest: Tensor
    unit: Tensor


@dataclass(frozen=True)
class Part:
    """`forms` holds one formula per site, the same but for its values, if the penalty has one."""

    family: Family
    penalty: Penalty
    sites: tuple[Site, ...]
    forms: tuple[Form, ...] | None

    def starts(self, weights: Mapping[str, Tensor], recipe: Recipe) -> list[Start]:
        starts = []
        preferences: dict[Any, float] = {}
        for index, site in enumerate(self.sites):
            weight = weights[site.name].detach()
            low, high = self.family.sigma_bounds
            lowest = weight.new_tensor(low or SMALLEST_SIGMA)
            highest = weight.new_tensor(high or LARGEST_SIGMA)
            preferred = math.inf
            if self.forms:
                form = self.forms[index]
                key = tuple(form.values.values())  # tensors count by identity
                if key not in preferences:
                    preferences[key] = preferred_sigma(form, self.family, repr(self.penalty))
                preferred = preferences[key]
                limit = evaluate(form.sigma_limit, form.values, highest)
                highest = torch.minimum(highest, _INSIDE_LIMIT * limit)
            if (lowest > highest).any():
                raise ObjectiveError(
                    f"{self.penalty!r} is infinite for {site.name!r} once sigma reaches "
                    f"{highest.min():.3g}, and {self.family!r} keeps it above. Lower sigma."
                )
            sigma = weight.new_tensor(recipe.start_sigma(site, weight, preferred))
            logs = (x.log() for x in (sigma.clamp(lowest, highest), lowest, highest))
            starts.append(Start(weight, *logs, weight.new_tensor(recipe.unit(site))))  # type: ignore[call-arg]
        return starts


def split_into_parts(
    sites: Sequence[Site], aliases: Mapping[str, Sequence[str]], penalty: Any, family: Any
) -> list[Part]:
    """`penalty` and `family` are as `fit` takes them. Parameters that no pattern names get
    the defaults: a KL to the fan-in prior, and the Gaussian family."""
    penalties = _by_name(penalty, as_penalty, KL(FanIn()), aliases)
    families = _by_name(family, as_family, Gaussian(), aliases)
    groups: dict[Any, list[tuple[Site, Form | None]]] = {}
    for site in sites:
        own_family, own_penalty = families[site.name], penalties[site.name]
        form = own_penalty.form(own_family, site)
        if form is not None:
            form.check(own_family, site)
        key = (own_family, own_penalty, form and form.formulas)
        groups.setdefault(key, []).append((site, form))
    parts = []
    for (own_family, own_penalty, formulas), found in groups.items():
        own_sites, forms = zip(*found, strict=True)
        parts.append(Part(own_family, own_penalty, own_sites, forms if formulas else None))
    return parts


def unpenalised(sites: Sequence[Site]) -> Part:
    """Points fitted to the data alone, such as a loss's noise."""
    nothing = Formula("0")
    return Part(Dirac(), nothing, tuple(sites), tuple(nothing.form(Dirac(), s) for s in sites))


def _by_name(given: Any, convert: Any, default: T, aliases: Mapping[str, Any]) -> dict[str, T]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(aliases, default if given is None else convert(given))
    chosen = assign({pattern: convert(choice) for pattern, choice in given.items()}, aliases)
    return dict.fromkeys(aliases, default) | chosen
