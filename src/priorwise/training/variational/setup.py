"""From a model and a user's choices to a copy of it that holds a posterior. No data are needed."""

import math

import torch
from torch import Tensor, nn

from priorwise.errors import ModelError, ObjectiveError
from priorwise.network.precision import widened
from priorwise.network.quick_layers import quicken
from priorwise.network.replica import aliases, replicate, trainable
from priorwise.objective.block import Site
from priorwise.objective.families import MeanField, Particles
from priorwise.objective.priors import Pretrained
from priorwise.training import recipe
from priorwise.training.choices import Choices
from priorwise.training.job import describe_penalty, refuse_learned_scale
from priorwise.training.parts import Part, Start, split_into_parts
from priorwise.training.pretrained import recognise
from priorwise.training.sites import sites_of
from priorwise.training.subset import random_parameters
from priorwise.training.variational.group import Group, Settings
from priorwise.training.variational.independent import Independent
from priorwise.training.variational.joint import Joint
from priorwise.training.variational.slots import is_companion, slots_in

_LARGEST_GAIN = 256.0  # SGD's step in log(sigma) grows as its square, and would soon overshoot


@torch.no_grad()
def set_up(
    original: nn.Module, choices: Choices, rows: int | None, labels: bool
) -> tuple[nn.Module, list[Group], float, str]:
    """The copy, its groups, the factor, and the penalty as a summary shows it."""
    weights = {name: widened(weight.detach()) for name, weight in trainable(original).items()}
    _refuse_unwrappable(original)
    origin, names = recognise(original, choices.pretrained), aliases(original)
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
    locations = {
        site.name: start.location[0].clone()
        for part, own in zip(parts, starts, strict=True)
        for site, start in zip(part.sites, own, strict=True)
    }
    model = replicate(original, locations)
    model = model if original.training else model.train()
    quicken(model)
    slots = slots_in(model, [site for part in parts for site in part.sites])
    groups: list[Group] = []
    for part, own in zip(parts, starts, strict=True):
        settings = [
            _settings(start, _gain(site, weights[site.name], search))
            for site, start in zip(part.sites, own, strict=True)
        ]
        kind = Independent if isinstance(part.family, MeanField) else Joint
        groups.append(group := kind(part, settings, [slots[site.name] for site in part.sites]))
        if group.penalty is not None:
            group.stay_finite(group.penalty)
    factor = _factor(choices, parts, task, rows)
    return model, groups, factor, describe_penalty(choices.penalty, parts)


def _refuse_unwrappable(model: nn.Module) -> None:
    if any(is_companion(name) for name, _ in model.named_parameters()):
        raise ModelError("The model is already variational. Wrap the plain model, once.")
    for module in model.modules():
        scripted = isinstance(module, torch.jit.ScriptModule)
        if scripted and any(parameter.requires_grad for parameter in module.parameters()):
            raise ModelError(
                "A TorchScript module keeps its weights where a draw cannot replace them. Wrap the "
                "Python module, freeze the scripted one, or use pw.fit."
            )


def _settings(start: Start, gain: float) -> Settings:
    bounds = {"lowest": start.lowest, "highest": start.highest}
    return {"start": start.log_sigma, "gain": gain, **bounds}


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


def _factor(choices: Choices, parts: list[Part], task: recipe.Task, rows: int | None) -> float:
    if choices.factor == 0:
        refuse_learned_scale(parts)
    if choices.factor is not None:
        return choices.factor
    tempers = task.fine_tuning or (rows and (task.random or task.labels))
    if choices.penalty is not None or not tempers:
        return 1.0
    return recipe.default_factor(task, rows or 1)
