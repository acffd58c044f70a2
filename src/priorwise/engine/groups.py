"""Parameter groups: the parameters that share a family and a penalty, and so one update."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.distributions import LogNormal

from priorwise._util.patterns import assign
from priorwise.engine import adapters
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.objective.block import Site
from priorwise.objective.families import Dirac, Family, Gaussian, Linearised, as_family
from priorwise.objective.penalties import KL, ByName, Form, Penalty
from priorwise.objective.penalties.own import OwnPriors
from priorwise.objective.penalties.penalty import FormulaPenalty, Sum, as_penalty
from priorwise.objective.priors import FanIn, Pretrained

T = TypeVar("T")
_POINTS_GAIN = 15.0  # pretrained points' prior is wide: a few random weights set a factor near 1


@dataclass(frozen=True)
class ParameterGroup:
    """Some parameters, with the family and the penalty that they share.

    Attributes:
        forms: the penalty's formula on single weights, for each site, if it has one.
        temperature: that of Langevin particles, before the factor.
        repulsions: the MMD terms between particles, each with its weight. For particles,
            `penalty` holds only the other terms.
        shared: whether all members hold the same values.
        linearised: the family that they get after training as points, if any.
    """

    family: Family
    penalty: Penalty
    sites: tuple[Site, ...]
    forms: tuple[Form, ...] | None
    temperature: float = 0.0
    repulsions: tuple[tuple[float, Any], ...] = ()
    shared: bool = False
    linearised: Linearised | None = None


@dataclass(frozen=True)
class Start:
    """One parameter's starting values, the bounds of its log(sigma), and the unit of its steps.

    Each broadcasts to the parameter's shape. `location` has a first axis for the members, perhaps
    of length 1.
    """

    location: Tensor
    log_sigma: Tensor
    lowest: Tensor
    highest: Tensor
    unit: Tensor


class _Entry(NamedTuple):
    site: Site
    penalty: Penalty
    form: Form | None


def group_parameters(
    info: ModelInfo, sites: Sequence[Site], penalty: Any, family: Any
) -> list[ParameterGroup]:
    """Gives each site its `penalty` and `family`, as `fit` takes them, and refuses bad pairs.

    Parameters that no pattern names get the Gaussian family, and a KL to the fan-in prior or, if
    they are pretrained, to a prior around their weights. Those outside `info.random` are points,
    and their groups come last.
    """
    penalties = _by_name(penalty, as_penalty, info.aliases)
    families = _by_name(family, as_family, info.aliases)
    points = set() if info.random is None else {site.name for site in sites} - info.random
    _refuse_idle_families(family, info.aliases, points)
    gaussian, fan_in = Gaussian(), KL(FanIn())
    near, loosely_near = KL(Pretrained(info.weights)), KL(Pretrained(info.weights, _POINTS_GAIN))

    own, wide = OwnPriors(), KL(FanIn(adapters.PRIOR_GAIN))
    noisy = {adapter.a for adapter in info.adapters}

    def default_penalty(site: Site) -> Penalty:
        if site.name in info.priors:
            # A family that was named may need gradient steps, and so a formula.
            given = None if family is None else info.priors[site.name].elementwise
            return own if given is None else KL(given)
        # A multiplicative family makes a real parameter positive, which its sized prior is not.
        sized = info.default_priors.get(site.name)
        if sized is not None and isinstance(sized, LogNormal) == site.positive:
            return KL(sized)
        if site.positive:
            return KL(LogNormal(0.0, 1.0))
        if site.pretrained:
            return loosely_near if site.name in points else near
        return wide if site.name in noisy else fan_in

    linearised: dict[str, Linearised] = {}
    pending: dict[Any, tuple[Family, list[_Entry]]] = {}
    for site in sorted(sites, key=lambda site: site.name in points):
        is_point = site.name in points
        chosen = Dirac() if is_point else families.get(site.name, gaussian)
        if isinstance(chosen, Linearised):
            linearised[site.name], chosen = chosen, Dirac()
        site = dataclasses.replace(site, positive=site.positive or chosen.marginal.multiplicative)
        entry = _entry(site, penalties.get(site.name) or default_penalty(site), chosen, is_point)
        # Each mention of a correlated family is one block; independent weights group freely.
        key: Any = id(chosen)
        if not chosen.is_joint:
            chosen = chosen.at(site)
            key = (chosen, entry.penalty, site.positive, entry.form and entry.form.formulas)
        pending.setdefault((key, site.name in linearised), (chosen, []))[1].append(entry)
    groups = [_group(*pair) for pair in pending.values()]
    if linearised:
        _refuse_mixed_linearisation(groups, linearised)
        return [dataclasses.replace(g, linearised=linearised.get(g.sites[0].name)) for g in groups]
    if groups[0].family.particles:  # they all hold the same points
        return [dataclasses.replace(g, shared=g.sites[0].name in points) for g in groups]
    return groups


def unpenalised_points(sites: Sequence[Site], shared: bool) -> ParameterGroup:
    """A group of points that are fitted to the data alone, such as a loss's noise."""
    nothing = FormulaPenalty("0")
    forms = tuple(nothing.form(Dirac(), site) for site in sites)
    return ParameterGroup(Dirac(), nothing, tuple(sites), forms, shared=shared)


def penalties_of(groups: Sequence[ParameterGroup]) -> dict[Site, Penalty]:
    """Each parameter's whole penalty, with the defaults filled in."""
    found: dict[Site, Penalty] = {}
    for group in groups:
        penalty = group.penalty
        if group.repulsions:
            penalty = Sum(*penalty.terms, *group.repulsions)
        found |= {site: penalty.at_site(site) for site in group.sites}
    return found


def _by_name(given: Any, convert: Callable[[Any], T], aliases: Mapping[str, Any]) -> dict[str, T]:
    if isinstance(given, Mapping):
        return assign({pattern: convert(choice) for pattern, choice in given.items()}, aliases)
    return {} if given is None else dict.fromkeys(aliases, convert(given))


def _refuse_idle_families(
    family: Any, aliases: Mapping[str, Sequence[str]], points: set[str]
) -> None:
    if not isinstance(family, Mapping):
        return
    patterns = assign({pattern: pattern for pattern in family}, aliases)
    effective = {pattern for name, pattern in patterns.items() if name not in points}
    for pattern in set(patterns.values()) - effective - {"*"}:
        if as_family(family[pattern]) != Dirac():
            raise ObjectiveError(
                f"The family for {pattern!r} would have no effect: `random` names none of its "
                "parameters, so they are points. Add them to `random`, or remove the pattern."
            )


def _refuse_mixed_linearisation(
    groups: Sequence[ParameterGroup], linearised: Mapping[str, Linearised]
) -> None:
    if len(set(linearised.values())) > 1 or any(group.family != Dirac() for group in groups):
        raise ObjectiveError(
            "A network is linearised as a whole, so only points can stand beside that family. "
            "Give family='linearised' alone, and name its parameters with `random`."
        )


def _entry(site: Site, penalty: Penalty, family: Family, outside_random: bool) -> _Entry:
    """The site with its penalty's formula, if the family can take that penalty."""
    try:
        potential = penalty.langevin_terms().potential if family.particles else penalty
        marginal = family.at(site)
        if (form := potential.form(marginal, site)) is not None:
            form.check(marginal, site)
    except ObjectiveError as error:
        if not outside_random:
            raise
        raise ObjectiveError(
            f"{site.name!r} is a point, because `random` does not name it. Give the penalty "
            f"to the random parameters alone, with penalty={{pattern: ...}}. {error}"
        ) from None
    return _Entry(site, penalty, form)


def _group(family: Family, entries: list[_Entry]) -> ParameterGroup:
    sites, penalties, forms = zip(*entries, strict=True)
    family.check(sites)
    penalty = penalties[0]
    if len(set(penalties)) > 1:
        penalty = ByName({entry.site.name: entry.penalty for entry in entries})
    if family.is_joint and not penalty.sees_dependence:
        raise ObjectiveError(
            f"{penalty!r} looks at each weight alone, so nothing would keep the correlations of "
            f"{family!r} from reaching 1. Use or add pw.KL(prior), or use a mean-field family."
        )
    group = ParameterGroup(family, penalty, sites, None if None in forms else forms)
    if not family.particles:
        return group
    potential, temperature, repulsions = penalty.langevin_terms()
    return dataclasses.replace(
        group, penalty=potential, temperature=temperature, repulsions=repulsions
    )
