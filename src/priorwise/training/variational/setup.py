"""From a model and a user's choices to a copy of it that holds a posterior. No data are needed."""

import torch
from torch import nn

from priorwise.engine.groups import Start
from priorwise.errors import ModelError
from priorwise.models.fast_cpu import use_fast_layers
from priorwise.models.replica import replicate
from priorwise.objective.families import MeanField
from priorwise.training.variational.group import Group, Settings
from priorwise.training.variational.independent import Independent
from priorwise.training.variational.joint import Joint
from priorwise.training.variational.plan import Plan
from priorwise.training.variational.slots import is_companion, slots_in


@torch.no_grad()
def set_up(original: nn.Module, plan: Plan) -> tuple[nn.Module, list[Group]]:
    """The copy, and its groups."""
    parts, starts = plan.groups, plan.starts
    locations = {
        site.name: start.location[0].clone()
        for part, own in zip(parts, starts, strict=True)
        for site, start in zip(part.sites, own, strict=True)
    }
    model = replicate(original, locations)
    model = model if original.training else model.train()
    use_fast_layers(model)
    slots = slots_in(model, [site for part in parts for site in part.sites])
    groups: list[Group] = []
    for part, own in zip(parts, starts, strict=True):
        settings = [
            _settings(start, plan.gains[site.name])
            for site, start in zip(part.sites, own, strict=True)
        ]
        kind = Independent if isinstance(part.family, MeanField) else Joint
        groups.append(group := kind(part, settings, [slots[site.name] for site in part.sites]))
        if group.penalty is not None:
            group.stay_finite(group.penalty)
    return model, groups


def refuse_unwrappable(model: nn.Module) -> None:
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
