"""Tells whether two runs are the same job: before one resumes the other, or they work together."""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from priorwise._util.randomness import forked_rng
from priorwise.data.sources import DataSource
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.job import Job
from priorwise.engine.snapshot import LEARNED
from priorwise.objective.block import Block
from priorwise.posterior.files import model_difference, model_identity


def fingerprint(job: Job, validation: DataSource | None) -> dict[str, Any]:
    """Plain data. The starting weights are left out, since resuming replaces them."""
    setup = job.setup
    facts = {
        "loss": repr(job.loss),
        "family": list(dict.fromkeys(repr(part.family) for part in job.parts)),
        "penalty": [record.penalty for record in job.records],
        "factor": ["auto", job.factor] if job.tuner else setup.factors[: len(job.records)],
        "members": job.members,
        "layers": {
            name: layer.extra_repr()
            for name, layer in job.model.named_modules()
            if type(layer).__module__.startswith("torch.nn.modules.")
        },
        "loss's values": _loss_sample(job),
        "penalty's values": [_penalty_sample(part, job.step.factors) for part in job.parts],
        "starting scales": _checksum(job.recipe.init_sigma.values()),
        "starting points": job.choices.start
        and _checksum(setup.locations[n] for n in job.choices.start),
        "prior's values": [[*map(_prior_checksum, parts)] for parts in setup.parts],
        "number of rows": job.data.rows,
        "data": _data_checksum(job.data),
        "validation data": validation and [validation.rows, _data_checksum(validation)],
        "dtype": [str(job.step.factors.dtype), str(setup.autocast)],
        "seed": job.seed,
        "processes": job.team.description,
        **{
            name: getattr(job.recipe, name)
            for name in ("batch_size", "batches", "epochs", "lr", "draws", "antithetic")
        },
        "schedule": job.choices.schedule,
    }
    # A function's repr holds its address, which differs from run to run.
    facts = json.loads(re.sub(r" at 0x[0-9a-f]+", "", json.dumps(facts, default=repr)))
    return {"model": model_identity(job.model, set(job.weights)), **facts}


def difference(other: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """The first way in which this job differs from the other."""
    if not other:
        return "it is a sweep's"
    if other["model"]["shapes"] == own["model"]["shapes"]:
        for name in sorted(other["model"]["frozen"].keys() ^ own["model"]["frozen"].keys()):
            return f"{name!r} is frozen in one model and not in the other"
    if problem := model_difference(other["model"], own["model"]):
        return f"the model differs: {problem}"
    for name, value in own.items():
        if name != "model" and other.get(name, value) != value:
            if name == "layers":
                layer = next(
                    n for n in {**value, **other[name]} if value.get(n) != other[name].get(n)
                )
                there, here = other[name].get(layer), value.get(layer)
                return f"layer {layer!r} has ({there}) there and ({here}) here"
            if name.endswith(("values", "data", "scales", "points")):
                return f"the {name} differ"
            return f"the {name} is {_shown(other.get(name))} there and {_shown(value)} here"
    return None


def _shown(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _checksum(values: Any) -> int:
    total = 0
    for value in values:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
        total = zlib.crc32(raw.numpy().data, total)
    return total


@torch.no_grad()
def _loss_sample(job: Job) -> str | None:
    """Its value at fixed numbers tells two functions of one name apart."""
    if not isinstance(job.output, Tensor):
        return None
    output = torch.linspace(0.1, 0.9, job.output.numel()).view(job.output.shape).to(job.output)
    own = {n.removeprefix(LEARNED): 0 * w for n, w in job.weights.items() if n.startswith(LEARNED)}
    try:
        return f"{job.loss(output, torch.ones_like(job.first.target), **own).sum():.4g}"
    except (ValueError, RuntimeError):  # such numbers need not be possible outputs
        return None


@torch.no_grad()
def _penalty_sample(part: ParameterGroup, like: Tensor) -> str | None:
    """Likewise, for a penalty that has no formula."""
    if part.forms is not None:
        return None
    mu = torch.linspace(0.01, 0.1, sum(site.size for site in part.sites)).to(like)
    with forked_rng(0, like.device):
        q = Block(part.family, part.sites, mu, mu / 2, part.family.start_extras(mu))
        return f"{part.penalty.value(q):.4g}"


def _prior_checksum(part: ParameterGroup) -> int:
    """In 32 bits, since a normaliser's last digits differ between machines."""
    values = (value for form in part.forms or () for value in form.values.values())
    return _checksum(torch.as_tensor(value, dtype=torch.float32) for value in values)


def _data_checksum(source: DataSource) -> int | None:
    """A loader's rows are not read for this."""
    return source.in_memory and _checksum(tensor for _, tensor in source.in_memory.named())
