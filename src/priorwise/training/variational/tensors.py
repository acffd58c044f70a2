"""The back end for accelerators, and for formulas that the lanes lack: torch operations."""

from typing import Any

import torch
from torch import Tensor

from priorwise.network.precision import widened
from priorwise.objective.block import Block
from priorwise.objective.formulas import TensorOperations
from priorwise.training.variational.passes import Task


def generator_for(key: int, stream: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed((key + stream * 0x9E3779B97F4A7C15) % 2**64)


def run_on_tensors(
    task: Task, inputs: list[Tensor], places: list[int], table: Tensor, key: int, factor: Any
) -> list[Tensor]:
    """As `run_on_lanes`, with other noise."""
    like, family, count = widened(inputs[0].new_empty(0)), task.passes.family, len(places) // 2
    ops = TensorOperations(like.dtype, like.device)
    table = table.to(like)
    outputs: dict[str, list[Tensor]] = {name: [] for name in task.outputs}
    sums = []
    for index, (row, stream) in enumerate(zip(places[:count], places[count:], strict=True)):
        now = dict(zip(task.settings, table[row], strict=True)) | {"factor": ops.lift(factor)}
        now |= {n: own.to(like) for n, own in zip(task.inputs, inputs[index::count], strict=True)}
        location = now["location"]
        if "noise" not in now:
            q = Block(family, (), location.flatten(), location.flatten())
            noise = family.noise(q, 1, generator_for(key, stream, like.device), antithetic=False)
            now["noise"] = noise.reshape(location.shape)
        new = getattr(task.passes, task.function)(ops, now)
        for name in task.outputs:
            output = ops.lift(new[name])
            outputs[name].append(output.clone() if output is location else output)
        if "sum" in new:
            sums.append(ops.lift(new["sum"]).expand(location.shape).sum())
    total = [torch.stack(sums).sum()] if sums else []
    return [output for own in outputs.values() for output in own] + total
