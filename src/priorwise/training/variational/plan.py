"""What `Variational` minimises and where it starts."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import nn

from priorwise.engine.groups import ParameterGroup, Start
from priorwise.engine.initialisation import Initialiser
from priorwise.engine.objective import bind
from priorwise.engine.options import Options
from priorwise.engine.schedules import choose_schedule
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.adapters import Adapter
from priorwise.models.inspection.info import ModelInfo, inspect_model
from priorwise.objective.block import Site
from priorwise.objective.losses import Categorical, Gaussian
from priorwise.objective.priors import Pretrained

_LARGEST_GAIN = 256.0  # SGD's step in log(sigma) grows as its square, and would soon overshoot


class Plan(NamedTuple):
    """A bound objective and its start.

    `starts` has a list for each group. `description` is the penalty as a summary shows it.
    """

    groups: list[ParameterGroup]
    starts: list[list[Start]]
    gains: dict[str, float]
    factor: float
    description: str
    classifies: bool
    adapters: tuple[Adapter, ...]


@torch.no_grad()
def plan(model: nn.Module, options: Options, rows: int | None) -> Plan:
    """The stages of `fit` that need no data. `rows` is the number of examples, if it is known."""
    info = inspect_model(
        model,
        pretrained=options.pretrained,
        random=options.random,
        may_choose_random=options.leaves_random_open,
    )
    # The user's loop has the real loss. The default factor needs only its kind.
    classifies = info.last_matrix is not None and info.last_matrix.shape[0] > 1
    options = dataclasses.replace(options, loss=Categorical() if classifies else Gaussian())
    objective = bind(info, options, rows=rows)
    if any(group.linearised for group in objective.groups):
        raise ObjectiveError(
            "A linearised Gaussian is fitted after training. Train the model itself in your "
            "loop, and then call pw.laplace(model, data)."
        )
    if objective.particles:
        raise ObjectiveError(
            "Particles follow dynamics of their own, which an optimiser cannot give them. "
            "Use pw.fit(model, data, family=pw.Particles(m))."
        )
    initialiser = Initialiser(info, objective, choose_schedule(info, objective, options), options)
    groups = [*objective.groups]
    starts = [initialiser.starts(group) for group in groups]
    gains = {site.name: _gain(site, info) for group in groups for site in group.sites}
    factor, description = objective.factor, objective.description
    return Plan(groups, starts, gains, factor, description, classifies, info.adapters)


def _gain(site: Site, info: ModelInfo) -> float:
    """The multiplier of the parameter that an optimiser moves log(sigma) by.

    With it, a step that moves a mean by a share of its prior's sd moves sigma by that share of
    itself. So one learning rate suits both, and the scales do not outweigh the means in a
    gradient's norm. It is a power of 2, which leaves few different ones.
    """
    if info.is_shallow:
        return 1.0
    length = min(site.spread, 0.25)
    if site.pretrained:
        length = float(Pretrained({site.name: info.weights[site.name]}).at(site).values["scale"])
    return min(_LARGEST_GAIN, 2.0 ** round(-math.log2(length)))
