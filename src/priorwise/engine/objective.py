"""Binds the user's choices to a model, and fills in those that were left out.

minimise   sum over the rows of E_q[loss]  +  factor * penalty(q)     over q in a family
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from priorwise._util.checks import number
from priorwise.data.sources import DataSource
from priorwise.engine import adapters
from priorwise.engine.default_posterior.plan import Plan, plan_default
from priorwise.engine.function_space.choices import FunctionTerm, function_term, on_weights
from priorwise.engine.groups import (
    ParameterGroup,
    group_parameters,
    penalties_of,
    unpenalised_points,
)
from priorwise.engine.heuristic import Heuristic
from priorwise.engine.options import Options
from priorwise.engine.prior_predictive import check_prior_predictive
from priorwise.engine.prior_scaling import with_wider_priors
from priorwise.engine.run import Data
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.language import with_token_labels
from priorwise.models.statistical import returned_likelihood
from priorwise.objective.block import Site
from priorwise.objective.losses import Loss, Returned, as_loss, default_loss, single_tensor
from priorwise.posterior.contents import LOSS_PREFIX

_HEURISTICS = {"heuristic": Heuristic(), "heuristic-rescaled": Heuristic(rescale=True)}
_LEAST_FACTOR, _LEAST_FINE_TUNING_FACTOR = 1e-3, 5e-4


@dataclass(frozen=True)
class Objective:
    """What a fit minimises.

    Attributes:
        sites: the model's parameters, in its order.
        groups: the same parameters, by family and penalty.
        description: the penalty, as a summary shows it.
        members: the number of particles or ensemble members, or None for a single posterior.
        loss_params: the starting values of the loss's parameters, such as a noise, by their
            names after `LOSS_PREFIX`.
        factor_is_automatic: whether `factor` is only a start, which held-out rows may move.
        plan: how a network's default posterior is made from what these groups train.
        function: the penalty's term on the function, which is in none of the groups.
        prior_scale: how much a sweep has widened the priors, if it has.
    """

    loss: Loss
    sites: Sequence[Site]
    groups: Sequence[ParameterGroup]
    description: str
    members: int | None
    factor: float = 1.0
    loss_params: Mapping[str, Tensor] = field(default_factory=dict)
    factor_is_automatic: bool = False
    plan: Plan | None = None
    function: FunctionTerm | None = None
    prior_scale: float | None = None

    @property
    def all_groups(self) -> list[ParameterGroup]:
        """The model's groups, and then that of the loss's parameters if it has any."""
        sites = [Site(name, tuple(value.shape)) for name, value in self.loss_params.items()]
        if not sites:
            return [*self.groups]
        return [*self.groups, unpenalised_points(sites, shared=self.members is not None)]

    @property
    def steers_loss_params(self) -> bool:
        """Whether held-out rows, and not the optimiser, set the loss's parameters."""
        return self.plan is not None and self.loss.learns_noise

    @property
    def has_scales(self) -> bool:
        """Whether any weight has a `sigma`, as points and particles do not."""
        return any(group.family.marginal.has_scale for group in self.groups)

    @property
    def particles(self) -> int | None:
        """The number of particles, if that is the family."""
        return self.groups[0].family.particles

    @property
    def langevin_weights(self) -> int:
        """The number of weights, in one particle, that follow Langevin dynamics."""
        return sum(site.size for group in self.groups if group.temperature for site in group.sites)


def bind(
    info: ModelInfo, options: Options, data: Data | None = None, rows: int | None = None
) -> Objective:
    """The objective that `options` ask for. Whatever is wrong with it is refused here.

    Without `data`, as in the user's own loop, `options.loss` must be given, and `rows` may tell
    the number of examples.
    """
    loss = as_loss(options.loss) if data is None else _loss(info, options, data.training)
    sites = info.sites
    function, given = data and function_term(options), options.penalty
    if function:
        options = on_weights(options, function)
    plan = data and plan_default(info, options, loss, data)
    if plan and plan.trains_points:
        options = dataclasses.replace(options, family="linearised")
    groups = group_parameters(info, sites, options.penalty, options.family)
    description, members = _describe(options.penalty, groups), _count_members(groups, options)
    description = repr(given) if function else description
    objective = Objective(loss, sites, groups, description, members, plan=plan, function=function)
    if data is not None:
        objective = _checked_on_data(objective, info, data)
        rows = data.training.rows
    return _with_factor(objective, info, options, rows)


def with_prior_scale(
    objective: Objective, info: ModelInfo, options: Options, scale: float
) -> Objective:
    """The same objective with every prior `scale` times as wide."""
    penalties = with_wider_priors(penalties_of(objective.groups), scale)
    suffix = "" if scale == 1 else f", with its prior {scale:g} times as wide"
    return dataclasses.replace(
        objective,
        groups=group_parameters(info, objective.sites, penalties, options.family),
        description=objective.description + suffix,
        prior_scale=scale,
    )


def without_prefix(loss_params: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The loss's parameters by the names that it takes them under."""
    return {name.removeprefix(LOSS_PREFIX): value for name, value in loss_params.items()}


def _loss(info: ModelInfo, options: Options, data: DataSource) -> Loss:
    """The user's loss, or the one that suits the targets."""
    if returned := returned_likelihood(info.model, info.batch):
        return _around(returned, options.loss)
    targets = (data.in_memory or info.batch).target
    loss = default_loss(info.output, targets) if options.loss is None else as_loss(options.loss)
    loss = with_token_labels(loss, info.model, info.batch, info.output)
    has_default_prior = options.penalty is None and options.factor is None
    has_default_prior &= not (info.priors or info.default_priors)
    if loss.learns_noise and has_default_prior and info.depth <= 1:
        check_prior_predictive(info, data.rows)
    return loss


def _around(returned: Returned, given: Any) -> Loss:
    """The user's loss, with the likelihood that their model returns in the place marked for it."""
    if given is None or isinstance(given, Returned):
        return returned
    if isinstance(getattr(given, "likelihood", None), Returned):
        return dataclasses.replace(given, likelihood=returned)
    raise ObjectiveError(
        f"The model returns its likelihood, so it takes no other loss such as {given!r}. Leave "
        "`loss` out, or wrap that one: pw.losses.BetaRobust(pw.losses.Returned(), 1.5)."
    )


def _describe(given: Any, groups: Sequence[ParameterGroup]) -> str:
    if isinstance(given, dict):
        return repr(dict(given))
    shown = groups if given is None else groups[:1]
    return " and ".join(dict.fromkeys(repr(group.penalty) for group in shown))


def _count_members(groups: Sequence[ParameterGroup], options: Options) -> int | None:
    if not any(group.family.particles for group in groups):
        if options.start is not None and not options.members:
            raise ObjectiveError("start is for particles or members. Set the model's own weights.")
        return options.members
    family = groups[0].family
    if options.members or any(group.family != family for group in groups if not group.shared):
        raise ObjectiveError(
            "Each particle is a whole set of weights, so Particles takes no `members` and no other "
            "family beside it. Use family=pw.Particles(m) alone, and freeze what they should share."
        )
    return family.particles


def _checked_on_data(objective: Objective, info: ModelInfo, data: Data) -> Objective:
    """The objective with its loss's parameters, once the loss has been tried on the first batch."""
    loss, output, batch = objective.loss, info.output, info.batch
    if loss.likelihood is not None:  # its predictions would be refused
        single_tensor(output, loss)
    loss_params = loss.start(output, batch.target)
    data.training.check_targets(lambda target: loss.check_targets(output, target))
    values = loss(output, batch.target, **loss_params)
    if values.shape != (batch.rows,):
        raise ObjectiveError(
            f"The loss must give one value per example, but for {batch.rows} rows it gave "
            f"shape {tuple(values.shape)}. Do not average it: use reduction='none'."
        )
    if not values.isfinite().all():
        raise ObjectiveError(
            f"{loss!r} is NaN or infinite before any training. Scale the inputs, and "
            "check that the targets are possible and that the output is mapped into each "
            "parameter's range."
        )
    weight = batch.weight
    if weight is not None and weight.ndim == 2 and weight.shape[1] != objective.members:
        raise DataError(
            f"sample_weight has a row for each of {weight.shape[1]} members, but the fit has "
            f"{objective.members or 1}. Set `members`, or give one number per example."
        )
    like = next(iter(info.weights.values()))
    named = {LOSS_PREFIX + name: value.detach().to(like) for name, value in loss_params.items()}
    return dataclasses.replace(objective, loss_params=named)


def _with_factor(
    objective: Objective, info: ModelInfo, options: Options, rows: int | None
) -> Objective:
    factor = options.factor
    if objective.plan and objective.plan.factors:
        return dataclasses.replace(objective, factor=objective.plan.factors[0])
    if isinstance(factor, str):
        factor = _HEURISTICS.get(factor, factor)
    if isinstance(factor, Heuristic):
        return _with_heuristic(objective, info, options, factor)
    if factor is None and options.penalty is not None:
        return objective
    if factor is None or (isinstance(factor, str) and factor == "auto"):
        return _with_default_factor(objective, info, rows)
    if isinstance(factor, str) or number("factor", factor) < 0:
        raise ObjectiveError(
            f"factor must be 0 or more, or 'auto', 'heuristic' or 'heuristic-rescaled', "
            f"not {factor!r}."
        )
    groups = objective.groups if factor else [*map(_without_penalty, objective.groups)]
    return dataclasses.replace(objective, groups=groups, factor=float(factor))


def _without_penalty(group: ParameterGroup) -> ParameterGroup:
    if group.family.marginal.has_scale and not group.family.sigma_bounds[0]:
        raise ObjectiveError(
            "With factor=0 nothing stops sigma from going to 0. Use family='dirac' for "
            "unpenalised training, or fix the scale: pw.families.Gaussian(sigma=0.01)."
        )
    return dataclasses.replace(group, temperature=0, repulsions=())


def _with_heuristic(
    objective: Objective, info: ModelInfo, options: Options, heuristic: Heuristic
) -> Objective:
    factor, penalties = heuristic.apply(info, objective.groups)
    description = objective.description
    if penalties != {site.name: given for site, given in penalties_of(objective.groups).items()}:
        how = "with its prior rescaled" if heuristic.rescale else "weighted layer by layer"
        description += f", {how} by the heuristic"
    groups = group_parameters(info, objective.sites, penalties, options.family)
    return dataclasses.replace(objective, groups=groups, description=description, factor=factor)


def _with_default_factor(objective: Objective, info: ModelInfo, rows: int | None) -> Objective:
    """A rule of thumb: with hidden layers, a mean-field posterior predicts best when tempered.

    The fewer examples there are per weight, the lower the factor. Classification can take more
    tempering than regression, whose learned noise would shrink to fit the training data.
    """
    classifies = objective.loss.predicts_labels
    # Points need all of the prior to keep a learned noise from collapsing; labels have none.
    can_be_tempered = objective.has_scales or (classifies and not objective.particles)
    if info.depth <= 1 or not (info.fine_tuning or (rows and can_be_tempered)):
        return objective
    rows = rows or 1
    if info.adapters:
        factor = adapters.FACTOR
    elif info.fine_tuning:
        random = sum(site.size for site in info.sites if site.name in (info.random or ()))
        factor = max(_LEAST_FINE_TUNING_FACTOR, 0.1 * rows / (random or info.size))
    else:
        per_weight = rows / info.size
        factor = 0.1 * per_weight if classifies else 0.35 * math.sqrt(per_weight)
        factor = max(_LEAST_FACTOR, factor)
    rounded = float(f"{min(1.0, factor):.2g}")
    return dataclasses.replace(objective, factor=rounded, factor_is_automatic=True)
