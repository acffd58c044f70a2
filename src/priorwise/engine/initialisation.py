"""Where the search starts: each parameter's location and scale, for every member."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.patterns import assign
from priorwise.data.batches import as_tensor
from priorwise.engine.groups import ParameterGroup, Start
from priorwise.engine.objective import LOSS_PREFIX, Objective
from priorwise.engine.options import Options
from priorwise.engine.schedules import Schedule
from priorwise.engine.warm_start import WarmStart
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.models.inspection.info import ModelInfo
from priorwise.objective.block import Site
from priorwise.objective.penalties import Form
from priorwise.objective.penalties.optimum import check_function, preferred_sigma

_INSIDE_LIMIT = 0.995  # a penalty is infinite at its limit, so sigma stops just short
_LOG_SPREAD = 0.5  # between the members of a positive parameter


class Initialiser:
    """Makes each parameter's `Start`, from what the user gave, a warm start, or the schedule.

    Attributes:
        weights: the model's trainable parameters, and the loss's.
        given_sigmas: `init_sigma`, by parameter.
        member_locations: in an ensemble, a starting location for each member, by parameter.
    """

    def __init__(
        self,
        info: ModelInfo,
        objective: Objective,
        schedule: Schedule,
        options: Options,
        warm_start: WarmStart | None = None,
    ) -> None:
        self._schedule = schedule
        restored = info.restored_weights if schedule.budget.epochs else {}
        self.weights = {**info.weights, **restored, **objective.loss_params}
        self.given_sigmas = _given_sigmas(options.init_sigma, info)
        self.member_locations: dict[str, Tensor] = {}
        if warm_start:
            self.given_sigmas = warm_start.sigmas() | self.given_sigmas
            self.weights |= _earlier_loss_params(objective, warm_start)
        if members := objective.members:
            sites = [site for group in objective.groups if not group.shared for site in group.sites]
            given = _given_locations(options.start or {}, sites, self.weights, members)
            if warm_start and warm_start.earlier.members == members:
                given = warm_start.locations() | given
            for site in sites:
                self.member_locations[site.name] = self._scatter(
                    site, members, given.get(site.name)
                )

    def _scatter(self, site: Site, members: int, given: Tensor | None) -> Tensor:
        weight = self.weights[site.name]
        noise = torch.randn(members, *site.shape, dtype=weight.dtype, device=weight.device)
        if given is not None:
            return given.log() if site.positive else given
        if site.positive:
            return weight.log() + _LOG_SPREAD * noise
        return self._schedule.start_members(site, weight, noise)

    def starts(
        self, group: ParameterGroup, members: Callable[[Tensor], Tensor] = lambda all_: all_
    ) -> list[Start]:
        """One for each of the group's sites, and for the `members` that this function picks.

        A penalty that has no optimum is refused.
        """
        if group.forms is None:
            mu = torch.cat([self.weights[site.name].flatten() for site in group.sites])
            check_function(group.penalty, group.family, group.sites, mu)
        forms = group.forms or [None] * len(group.sites)
        preferences: dict[Any, float] = {}  # layers of one fan-in share an answer
        pairs = zip(group.sites, forms, strict=True)
        starts = {site.name: self._start(group, site, form, preferences) for site, form in pairs}
        for name in starts.keys() & self.member_locations.keys():
            location = members(self.member_locations[name])
            starts[name] = dataclasses.replace(starts[name], location=location)
        return [*starts.values()]

    def _start(
        self, group: ParameterGroup, site: Site, form: Form | None, preferences: dict[Any, float]
    ) -> Start:
        weight, family = self.weights[site.name], group.family
        if site.positive and not (weight > 0).all():
            raise ObjectiveError(
                f"{site.name!r} is a positive parameter, but starts at {weight.min():.3g}. "
                "Start it above 0."
            )
        location = weight.log() if site.positive else weight
        low, high = family.sigma_bounds
        lowest = weight.new_tensor(low or family.sigma_range[0])
        highest = weight.new_tensor(high or family.sigma_range[1])
        preferred = math.inf
        if form is not None:
            key = (form.formulas, *form.values.values())  # tensors count by identity
            if key not in preferences:
                shown = repr(group.penalty)
                preferences[key] = preferred_sigma(form, family.at(site), site.positive, shown)
            preferred = preferences[key]
            limit = evaluate(form.sigma_limit, form.values, highest)
            highest = torch.minimum(highest, _INSIDE_LIMIT * limit)
        if (lowest > highest).any():
            raise ObjectiveError(
                f"{group.penalty!r} is infinite for {site.name!r} once sigma reaches "
                f"{highest.min():.3g}, and {family!r} keeps it above. Lower sigma."
            )
        sigma: Any = self.given_sigmas.get(site.name)
        if sigma is None:
            sigma = self._schedule.start_sigma(site, location, preferred)
        sigma = torch.as_tensor(sigma, dtype=weight.dtype, device=weight.device)
        return Start(
            location=location[None],
            log_sigma=sigma.clamp(lowest, highest).log(),
            lowest=lowest.log(),
            highest=highest.log(),
            unit=weight.new_tensor(self._schedule.step_unit(site, weight)),
        )


def _earlier_loss_params(objective: Objective, warm_start: WarmStart) -> dict[str, Tensor]:
    found = {LOSS_PREFIX + name: value for name, value in warm_start.learned().items()}
    return {
        name: found[name].to(value)
        for name, value in objective.loss_params.items()
        if name in found and found[name].shape == value.shape
    }


def _given_sigmas(given: Any, info: ModelInfo) -> dict[str, Tensor]:
    if given is None:
        return {}
    found = assign(given if isinstance(given, Mapping) else {"*": given}, info.aliases)
    sigmas = {}
    for site in (site for site in info.sites if site.name in found):
        try:
            sigma = found[site.name]
            sigma = sigma.detach().cpu() if isinstance(sigma, Tensor) else sigma
            sigma = torch.as_tensor(sigma, dtype=torch.float64, device="cpu")
            # A fitted posterior's scales may be given, and a padding row's are 0.
            valid = bool((sigma.expand(site.shape) >= 0).all() and 0 < sigma.sum() < math.inf)
        except (TypeError, ValueError, RuntimeError):
            valid = False
        if not valid:
            raise ObjectiveError(
                f"init_sigma for {site.name!r} must be a number above 0, or a tensor of them that "
                f"fits the shape {site.shape}."
            )
        sigmas[site.name] = sigma.where(sigma > 0, sigma.max())
    return sigmas


def _given_locations(
    given: Any, sites: Sequence[Site], weights: Mapping[str, Tensor], members: int
) -> dict[str, Tensor]:
    by_name = {site.name: site for site in sites}
    if not isinstance(given, Mapping) or given.keys() - by_name.keys():
        raise ObjectiveError(
            f"start must be a dict whose keys are trainable parameters, such as {sites[0].name!r}."
        )
    checked = {}
    for name, values in given.items():
        start, site = as_tensor(values, weights[name].dtype).to(weights[name]), by_name[name]
        valid = (start.log() if site.positive else start).isfinite().all()
        if start.shape != (members, *site.shape) or not valid:
            raise ObjectiveError(
                f"start[{name!r}] must hold {'positive' if site.positive else 'finite'} values of "
                f"shape {(members, *site.shape)}, one row per member. It has {tuple(start.shape)}."
            )
        checked[name] = start
    return checked
