"""Tells whether two runs are the same job: before one resumes the other, or they work together."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.archive import raw_bytes
from priorwise._util.randomness import forked_rng
from priorwise.data.sketch import fixed_numbers
from priorwise.data.sources import DataSource
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.job import Job
from priorwise.engine.loop import Loop
from priorwise.engine.objective import without_prefix
from priorwise.engine.units.stage import COUNTS_KEY, FINGERPRINT_KEY
from priorwise.migrations.checkpoint import WIDENS
from priorwise.objective.block import Block
from priorwise.posterior import identity


def fingerprint(loop: Loop) -> dict[str, Any]:
    """A job, as plain data. The starting weights are left out, since resuming replaces them."""
    job, step, start = loop.job, loop.step, loop.step.initialiser
    options, budget, validation = job.run.options, job.schedule.budget, job.data.validation
    groups = job.objective.all_groups
    facts = {
        "loss": repr(job.objective.loss),
        "family": list(dict.fromkeys(repr(group.family) for group in groups)),
        "penalty": [objective.description for objective in job.objectives],
        "factor": [objective.factor for objective in job.objectives],
        "members": job.objective.members,
        "layers": {n: _settings(layer) for n, layer in identity.torch_layers(step.model).items()},
        "loss's values": _loss_sample(job),
        "penalty's values": [_penalty_sample(group, step.factors) for group in groups],
        "starting scales": _checksum(start.given_sigmas.values()),
        "starting points": options.start
        and _checksum(start.member_locations[name] for name in options.start),
        "prior's values": [[*map(_prior_checksum, o.all_groups)] for o in job.distinct_priors],
        "number of rows": loop.data.rows,
        "data": _data_checksum(loop.data),
        "validation data": validation and [validation.rows, _data_checksum(validation)],
        "dtype": [str(step.factors.dtype), str(options.autocast)],
        "seed": job.run.seed,
        "processes": job.run.processes.description,
        "batch_size": budget.batch_size,
        "batches": budget.batches,
        "epochs": budget.epochs,
        "lr": options.lr,
        "draws": budget.draws,
        "antithetic": budget.antithetic,
        "schedule": options.schedule,
        WIDENS: job.run.widens_last_layer,
        FINGERPRINT_KEY: job.run.standardisation.units.to_state(),
        COUNTS_KEY: job.run.standardisation.counts,
    }
    for hook in loop.hooks:
        facts |= hook.fingerprint()
    # A function's repr holds its address, which differs from run to run.
    facts = json.loads(re.sub(r" at 0x[0-9a-f]+", "", json.dumps(facts, default=repr)))
    return {"model": identity.model_identity(step.model, set(start.weights)), **facts}


def difference(other: Mapping[str, Any], this: Mapping[str, Any]) -> str | None:
    """The first way in which this job differs from the other."""
    if not other:
        return "it is a sweep's"
    if other["model"]["shapes"] == this["model"]["shapes"]:
        for name in sorted(other["model"]["frozen"].keys() ^ this["model"]["frozen"].keys()):
            return f"{name!r} is frozen in one model and not in the other"
    if problem := identity.model_difference(other["model"], this["model"]):
        return f"the model differs: {problem}"
    if problem := _layers_difference(other.get("layers", this["layers"]), this["layers"]):
        return problem
    for name, value in this.items():
        if name not in ("model", "layers") and not _same(name, other.get(name, value), value):
            if name.endswith(("values", "data", "scales", "points")):
                return f"the {name} differ"
            return f"the {name} is {_shown(other.get(name))} there and {_shown(value)} here"
    return None


def behaviour(job: Job) -> dict[str, Any] | None:
    """What the model computes at fixed weights, which tells the code of two models apart."""
    found = identity.behaviour(job.info.model, _fixed_weights(job), job.input_sketch)
    return found and found | {"buffers": _buffers_checksum(job)}


def behaviour_difference(saved: Mapping[str, Any] | None, job: Job) -> str | None:
    """How the job's model departs from a saved `behaviour`."""
    # Resuming replaces the buffers, so they may start otherwise. Then outputs say nothing.
    if saved is None or saved["buffers"] != _buffers_checksum(job):
        return None
    problem = identity.behaviour_difference(saved, job.info.model, _fixed_weights(job))
    return problem and f"the model differs: {problem}"


def _fixed_weights(job: Job) -> dict[str, Tensor]:
    weights = {}
    for key, site in enumerate(job.info.sites):
        # Of the size that keeps a layer's output as large as its input.
        values = fixed_numbers(site.shape, key) * math.sqrt(3 / math.prod(site.shape[1:]))
        values = values.exp() if site.positive else values
        weights[site.name] = values.to(job.info.weights[site.name])
    return weights


def _buffers_checksum(job: Job) -> int:
    buffers = job.info.model.buffers()
    return _checksum(
        b if b.layout == torch.strided else b.to_sparse_coo().coalesce().values() for b in buffers
    )


def _settings(layer: nn.Module) -> dict[str, Any]:
    """A layer's public attributes that are plain values."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return all(map(is_plain, value))
        return isinstance(value, bool | int | float | str)

    public = {n: value for n, value in vars(layer).items() if not n.startswith("_")}
    return {name: value for name, value in public.items() if name != "training" and is_plain(value)}


def _layers_difference(other: Mapping[str, Any], this: Mapping[str, Any]) -> str | None:
    """Only the settings that both have are compared, since versions of torch add and drop some."""
    for layer in sorted(other.keys() ^ this.keys()):
        return f"only one of the models has the layer {layer!r}"
    for layer, settings in this.items():
        for name, here in settings.items():
            if (there := other[layer].get(name, here)) != here:
                return f"layer {layer!r} has {name}={there} there and {name}={here} here"
    return None


def _same(name: str, there: Any, here: Any) -> bool:
    """Sampled values are written to four digits, of which another torch may change the last."""
    if name not in ("loss's values", "penalty's values") or there == here:
        return there == here
    if isinstance(there, list):
        return len(there) == len(here) and all(map(_same, [name] * len(here), there, here))
    return None not in (there, here) and math.isclose(float(there), float(here), rel_tol=1.5e-3)


def _shown(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _checksum(values: Any) -> int:
    total = 0
    for value in values:
        tensor = (
            value
            if isinstance(value, Tensor)
            else torch.tensor(value, dtype=torch.float64, device="cpu")
        )
        total = zlib.crc32(raw_bytes(tensor), total)
    return total


@torch.no_grad()
def _loss_sample(job: Job) -> str | None:
    """The loss at fixed numbers, which tells two functions of one name apart."""
    like, objective = job.info.output, job.objective
    if not isinstance(like, Tensor):
        return None
    output = torch.linspace(0.1, 0.9, like.numel(), device="cpu").view(like.shape).to(like)
    zeros = {name: 0 * value for name, value in without_prefix(objective.loss_params).items()}
    try:
        return (
            f"{objective.loss(output, torch.ones_like(job.info.batch.target), **zeros).sum():.4g}"
        )
    except (ValueError, RuntimeError):  # such numbers need not be possible outputs
        return None


@torch.no_grad()
def _penalty_sample(group: ParameterGroup, like: Tensor) -> str | None:
    """Likewise, for a penalty that has no formula."""
    if group.forms is not None:
        return None
    mu = torch.linspace(0.01, 0.1, sum(site.size for site in group.sites), device="cpu").to(like)
    with forked_rng(0, like.device):
        q = Block(group.family, group.sites, mu, mu / 2, group.family.start_extras(mu))
        return f"{group.penalty.value(q):.4g}"


def _prior_checksum(group: ParameterGroup) -> int:
    """In 32 bits, since a normaliser's last digits differ between machines."""
    values = (value for form in group.forms or () for value in form.values.values())
    return _checksum(torch.as_tensor(value, dtype=torch.float32) for value in values)


def _data_checksum(source: DataSource) -> int | None:
    """A loader's rows are not read for this."""
    return source.in_memory and _checksum(tensor for _, tensor in source.in_memory.named())
