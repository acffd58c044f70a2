"""What `Variational` minimises and where it starts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from priorwise.engine import recipe
from priorwise.engine.groups import ParameterGroup, Start, split_into_parts
from priorwise.engine.job import describe_penalty, refuse_learned_scale
from priorwise.engine.options import Options
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.pretrained import detect_pretrained
from priorwise.models.inspection.sites import sites_of
from priorwise.models.inspection.subset import random_parameters
from priorwise.models.precision import at_least_float32
from priorwise.models.replica import aliases, trainable
from priorwise.objective.block import Site
from priorwise.objective.families import Particles
from priorwise.objective.priors import Pretrained

_LARGEST_GAIN = 256.0  # SGD's step in log(sigma) grows as its square, and would soon overshoot


class Plan(NamedTuple):
    """`starts` has a list for each group. `description` is the penalty as a summary shows it."""

    groups: list[ParameterGroup]
    starts: list[list[Start]]
    gains: dict[str, float]
    factor: float
    description: str
    classifies: bool


@torch.no_grad()
def plan(original: nn.Module, choices: Options, rows: int | None) -> Plan:
    matrices = [weight for weight in trainable(original).values() if weight.ndim > 1]
    labels = bool(matrices) and len(matrices[-1]) > 1
    weights = {
        name: at_least_float32(weight.detach()) for name, weight in trainable(original).items()
    }
    origin, names = detect_pretrained(original, choices.pretrained), aliases(original)
    sites = sites_of(original, (), None, origin)
    random = random_parameters(original, choices.random)
    parts = split_into_parts(sites, names, choices.penalty, choices.family, weights, random)
    if any(isinstance(part.family, Particles) for part in parts):
        raise ObjectiveError(
            "Particles follow dynamics of their own, which an optimiser cannot give them. "
            "Use pw.fit(model, data, family=pw.Particles(m))."
        )
    depth, size = sum(len(site.shape) > 1 for site in sites), sum(site.size for site in sites)
    scaled = any(part.family.marginal.has_scale for part in parts)
    task = recipe.Task(sites, names, depth, size, labels, scaled, 0, origin.fine_tuning, random)
    # Nothing is known of the run to come, so the scales start narrow enough for any.
    search = recipe.Recipe(
        recipe.is_plain(depth, size) and not origin.fine_tuning,
        depth,
        labels=False,
        epochs=0,
        batches=1,
        loss_scale=1.0,
        init_sigma=recipe.given_sigmas(choices.init_sigma, sites, names),
        fine_tuning=origin.fine_tuning,
    )
    starts = [part.starts(weights, search) for part in parts]
    gains = {s.name: _gain(s, weights[s.name], search) for part in parts for s in part.sites}
    factor = _factor(choices, parts, task, rows)
    return Plan(parts, starts, gains, factor, describe_penalty(choices.penalty, parts), labels)


def _gain(site: Site, weight: Tensor, search: recipe.Recipe) -> float:
    """A step that moves a mean by a share of its prior's sd moves sigma by that share of itself.

    So one learning rate suits both, and the scales do not outweigh the means in a gradient's norm.
    It is a power of 2, which leaves few different ones.
    """
    if search.plain:
        return 1.0
    length = min(site.spread, 0.25)
    if site.pretrained:
        length = float(Pretrained({site.name: weight}).at(site).values["scale"])
    return min(_LARGEST_GAIN, 2.0 ** round(-math.log2(length)))


def _factor(
    choices: Options, parts: list[ParameterGroup], task: recipe.Task, rows: int | None
) -> float:
    if choices.factor == 0:
        refuse_learned_scale(parts)
    if choices.factor is not None:
        return choices.factor
    tempers = task.fine_tuning or (rows and (task.random or task.labels))
    if choices.penalty is not None or not tempers:
        return 1.0
    return recipe.default_factor(task, rows or 1)
