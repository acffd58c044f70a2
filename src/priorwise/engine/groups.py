"""Splits the weights into parts that share a family and a penalty, and vets each pairing."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributions import LogNormal

from priorwise._util.patterns import assign
from priorwise.engine.fine_tuning import POINTS_GAIN
from priorwise.engine.flow import flow_of
from priorwise.engine.recipe import Recipe
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.block import Site
from priorwise.objective.divergences import MMD
from priorwise.objective.families import Correlated, Dirac, Family, Gaussian, Particles, as_family
from priorwise.objective.penalties import KL, ByName, Form, Penalty
from priorwise.objective.penalties.optimum import check_function, preferred_sigma
from priorwise.objective.penalties.penalty import FormulaPenalty, as_penalty
from priorwise.objective.priors import FanIn, Pretrained

T = TypeVar("T")
_INSIDE_LIMIT = 0.995  # a penalty is infinite at its limit, so sigma stops just short


@dataclass(frozen=True)
class Start:
    """Where one parameter's search begins and what confines it, each in the parameter's shape
    or broadcasting to it. `location` has a first axis for the members, perhaps of length 1."""

    location: Tensor
    log_sigma: Tensor
    lowest: Tensor
    highest: Tensor
    unit: Tensor


@dataclass(frozen=True)
class ParameterGroup:
    """`forms` holds the penalty's formula on each site's single weights, if it has one."""

    family: Family
    penalty: Penalty
    sites: tuple[Site, ...]
    forms: tuple[Form, ...] | None
    temperature: float = 0.0  # of Langevin particles, before the factor
    repulsions: tuple[tuple[float, MMD], ...] = ()
    shared: bool = False  # whether all members hold the same values

    def starts(self, weights: Mapping[str, Tensor], recipe: Recipe) -> list[Start]:
        if self.forms is None:
            mu = torch.cat([weights[site.name].detach().flatten() for site in self.sites])
            check_function(self.penalty, self.family, self.sites, mu)
        forms = self.forms or [None] * len(self.sites)
        preferences: dict[Any, float] = {}  # layers of one fan-in share an answer
        return [
            self._start(site, form, weights[site.name].detach(), recipe, preferences)
            for site, form in zip(self.sites, forms, strict=True)
        ]

    def _start(
        self, site: Site, form: Form | None, weight: Tensor, recipe: Recipe, preferences: dict
    ) -> Start:
        if site.positive and not (weight > 0).all():
            raise ObjectiveError(
                f"{site.name!r} is a positive parameter, but starts at {weight.min():.3g}. "
                "Start it above 0."
            )
        location = weight.log() if site.positive else weight
        low, high = self.family.sigma_bounds
        lowest = weight.new_tensor(low or self.family.sigma_range[0])
        highest = weight.new_tensor(high or self.family.sigma_range[1])
        preferred = math.inf
        if form is not None:
            key = (form.formulas, *form.values.values())  # tensors count by identity
            if key not in preferences:
                family = self.family.at(site)
                preferences[key] = preferred_sigma(form, family, site.positive, repr(self.penalty))
            preferred = preferences[key]
            limit = evaluate(form.sigma_limit, form.values, highest)
            highest = torch.minimum(highest, _INSIDE_LIMIT * limit)
        if (lowest > highest).any():
            raise ObjectiveError(
                f"{self.penalty!r} is infinite for {site.name!r} once sigma reaches "
                f"{highest.min():.3g}, and {self.family!r} keeps it above. Lower sigma."
            )
        sigma = torch.as_tensor(recipe.start_sigma(site, location, preferred), dtype=weight.dtype)
        sigma = sigma.to(weight.device)
        log_sigma = sigma.clamp(lowest, highest).log()
        unit = weight.new_tensor(recipe.unit(site, weight))
        return Start(location[None], log_sigma, lowest.log(), highest.log(), unit)


class _Pairing(NamedTuple):
    site: Site
    penalty: Penalty
    form: Form | None


def split_into_parts(
    sites: Sequence[Site],
    aliases: Mapping[str, Sequence[str]],
    penalty: Any,
    family: Any,
    weights: Mapping[str, Tensor] | None = None,
    random: Collection[str] | None = None,
) -> list[ParameterGroup]:
    """`penalty` and `family` are as `fit` takes them. Parameters that no pattern names get
    the defaults: the Gaussian family, and a KL to the fan-in prior or, if they are pretrained, to
    a prior around their `weights`. Those outside `random` are points, and their parts come last."""
    penalties = _by_name(penalty, as_penalty, aliases)
    families = _by_name(family, as_family, aliases)
    fan_in, gaussian = KL(FanIn()), Gaussian()
    near, loosely = KL(Pretrained(weights or {})), KL(Pretrained(weights or {}, POINTS_GAIN))
    points = set() if random is None else {site.name for site in sites} - set(random)
    _check_reach(family, aliases, points)
    groups: dict[Any, list[_Pairing]] = {}
    owners: dict[Any, Family] = {}
    for site in sorted(sites, key=lambda site: site.name in points):
        whole = Dirac() if site.name in points else families.get(site.name, gaussian)
        site = dataclasses.replace(site, positive=site.positive or whole.marginal.multiplicative)
        default = (loosely if site.name in points else near) if site.pretrained else fan_in
        own = penalties.get(site.name) or (KL(LogNormal(0.0, 1.0)) if site.positive else default)
        alone = whole.at(site)
        try:
            form = _form(
                flow_of(own).potential if isinstance(whole, Particles) else own, alone, site
            )
        except ObjectiveError as error:
            if site.name not in points:
                raise
            raise ObjectiveError(
                f"{site.name!r} is a point, because `random` does not name it. Give the penalty "
                f"to the random parameters alone, with penalty={{pattern: ...}}. {error}"
            ) from None
        # Each mention of a correlated family is one block; independent weights group freely.
        joint = isinstance(whole, Correlated)
        key = id(whole) if joint else (alone, own, site.positive, form and form.formulas)
        groups.setdefault(key, []).append(_Pairing(site, own, form))
        owners[key] = whole if joint else alone
    parts = [_part(owners[key], pairings) for key, pairings in groups.items()]
    if isinstance(parts[0].family, Particles):  # they all hold the same points
        return [dataclasses.replace(p, shared=p.sites[0].name in points) for p in parts]
    return parts


def _check_reach(family: Any, aliases: Mapping[str, Sequence[str]], points: set[str]) -> None:
    if not isinstance(family, Mapping):
        return
    patterns = assign({pattern: pattern for pattern in family}, aliases)
    reaching = {pattern for name, pattern in patterns.items() if name not in points}
    for pattern in set(patterns.values()) - reaching - {"*"}:
        if as_family(family[pattern]) != Dirac():
            raise ObjectiveError(
                f"The family for {pattern!r} would have no effect: `random` names none of its "
                "parameters, so they are points. Add them to `random`, or remove the pattern."
            )


def _form(penalty: Penalty, family: Family, site: Site) -> Form | None:
    form = penalty.form(family, site)
    if form is not None:
        form.check(family, site)
    return form


def _part(family: Family, pairings: list[_Pairing]) -> ParameterGroup:
    sites, penalties, forms = zip(*pairings, strict=True)
    family.check(sites)
    penalty = penalties[0]
    if len(set(penalties)) > 1:
        penalty = ByName({pairing.site.name: pairing.penalty for pairing in pairings})
    if isinstance(family, Correlated) and not penalty.sees_dependence:
        raise ObjectiveError(
            f"{penalty!r} looks at each weight alone, so nothing would keep the correlations of "
            f"{family!r} from reaching 1. Use or add pw.KL(prior), or use a mean-field family."
        )
    part = ParameterGroup(family, penalty, sites, None if None in forms else forms)
    if not isinstance(family, Particles):
        return part
    potential, temperature, repulsions = flow_of(penalty)
    return dataclasses.replace(
        part, penalty=potential, temperature=temperature, repulsions=repulsions
    )


def unpenalised(sites: Sequence[Site], shared: bool) -> ParameterGroup:
    """Points fitted to the data alone, such as a loss's noise."""
    nothing = FormulaPenalty("0")
    return ParameterGroup(
        Dirac(),
        nothing,
        tuple(sites),
        tuple(nothing.form(Dirac(), s) for s in sites),
        shared=shared,
    )


def _by_name(given: Any, convert: Callable[[Any], T], aliases: Mapping[str, Any]) -> dict[str, T]:
    if isinstance(given, Mapping):
        return assign({pattern: convert(choice) for pattern, choice in given.items()}, aliases)
    return {} if given is None else dict.fromkeys(aliases, convert(given))
