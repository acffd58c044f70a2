"""The back end for accelerators, and for formulas that the lanes lack: torch operations."""

from typing import Any

import torch
from torch import Tensor

from priorwise.formulas import TensorOperations
from priorwise.models.precision import at_least_float32
from priorwise.objective.block import Block
from priorwise.training.variational.passes import Task

_LARGEST_JOINED = 2**18  # weights; below it, launching a kernel costs more than copying a slot


def generator_for(key: int, stream: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed((key + stream * 0x9E3779B97F4A7C15) % 2**64)


def run_on_tensors(
    task: Task, inputs: list[Tensor], places: list[int], table: Tensor, key: int, factor: Any
) -> list[Tensor]:
    """As `run_on_lanes`, with other noise."""
    like, count = at_least_float32(inputs[0].new_empty(0)), len(places) // 2
    ops, table = TensorOperations(like.dtype, like.device), table.to(like)
    sizes = [location.numel() for location in inputs[:count]]

    def slot(index: int) -> dict[str, Tensor]:
        own = {n: t.to(like) for n, t in zip(task.inputs, inputs[index::count], strict=True)}
        location, family = own["location"], task.passes.family
        if "noise" not in own:
            q = Block(family, (), location.flatten(), location.flatten())
            generator = generator_for(key, places[count + index], like.device)
            own["noise"] = family.noise(q, 1, generator, antithetic=False).reshape(location.shape)
        return own

    small = [index for index, size in enumerate(sizes) if size <= _LARGEST_JOINED]
    runs = [[index] for index in range(count) if index not in small] + [small] * bool(small)
    outputs: dict[tuple[str, int], Tensor] = {}
    sums = []
    for run in runs:
        if len(run) == 1:
            now, settings = slot(run[0]), table[places[run[0]]]
        else:
            now = _joined([*map(slot, run)])
            settings = torch.cat([table[places[i], :, None].expand(-1, sizes[i]) for i in run], 1)
        now = dict(zip(task.settings, settings, strict=True)) | {"factor": ops.lift(factor)} | now
        location, new = now["location"], getattr(task.passes, task.function)(ops, now)
        for name in task.outputs:
            output = ops.lift(new[name])
            if len(run) == 1:
                outputs[name, run[0]] = output.clone() if output is location else output
                continue
            parts = output.expand(location.shape).split([sizes[i] for i in run])
            for index, part in zip(run, parts, strict=True):  # a layer may write to its weight
                outputs[name, index] = part.view(inputs[index].shape).clone()
        if "sum" in new:
            sums.append(ops.lift(new["sum"]).expand(location.shape).sum())
    total = [torch.stack(sums).sum()] if sums else []
    return [outputs[name, index] for name in task.outputs for index in range(count)] + total


def _joined(slots: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The slots as one flat one."""
    return {
        name: torch.cat([own[name].expand(own["location"].shape).flatten() for own in slots])
        for name in slots[0]
    }
