"""Tells whether two runs are the same job: before one resumes the other, or they work together."""

import dataclasses
import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from priorwise.network.sources import Source
from priorwise.posterior import identity
from priorwise.training.job import Job
from priorwise.training.parts import Part


def fingerprint(job: Job, validation: Source | None) -> dict[str, Any]:
    """Plain data. The starting weights are left out, since resuming replaces them."""
    setup = job.setup
    recipe = {f.name: getattr(job.recipe, f.name) for f in dataclasses.fields(job.recipe)}
    facts = {
        "loss": repr(job.loss),
        "family": list(dict.fromkeys(repr(part.family) for part in job.parts)),
        "penalty": [record.penalty for record in job.records],
        "factor": job.choices.factor if job.tuner else setup.factors[: len(job.records)],
        "members": job.members,
        "prior's values": [[*map(_prior_checksum, parts)] for parts in setup.parts],
        "number of rows": job.data.rows,
        "data": _data_checksum(job.data),
        "validation data": validation and [validation.rows, _data_checksum(validation)],
        "dtype": [str(job.step.factors.dtype), str(setup.autocast)],
        "seed": job.seed,
        "processes": job.team.description,
        **{
            name: recipe[name]
            for name in ("batch_size", "batches", "epochs", "lr", "draws", "antithetic")
        },
        "schedule": job.choices.schedule,
    }
    # A function's repr holds its address, which differs from run to run.
    facts = json.loads(re.sub(r" at 0x[0-9a-f]+", "", json.dumps(facts, default=repr)))
    return {"model": identity.identity(job.model, set(job.weights)), **facts}


def difference(other: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """The first way in which this job differs from the other."""
    if not other:
        return "it is a sweep's"
    if other["model"]["shapes"] == own["model"]["shapes"]:
        for name in sorted(other["model"]["frozen"].keys() ^ own["model"]["frozen"].keys()):
            return f"{name!r} is frozen in one model and not in the other"
    if problem := identity.difference(other["model"], own["model"]):
        return f"the model differs: {problem}"
    for name, value in own.items():
        if name != "model" and other.get(name) != value:
            if name in ("prior's values", "data", "validation data"):
                return f"the {name} differ"
            return f"the {name} is {_shown(other.get(name))} there and {_shown(value)} here"
    return None


def _shown(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _checksum(values: Any, total: int = 0) -> int:
    for value in values:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
        total = zlib.crc32(raw.numpy().data, total)
    return total


def _prior_checksum(part: Part) -> int:
    return _checksum(value for form in part.forms or () for value in form.values.values())


def _data_checksum(source: Source) -> int | None:
    """A loader's rows are not read for this."""
    return source.in_memory and _checksum(tensor for _, tensor in source.in_memory.named())
