"""The back end for accelerators, and for formulas that the lanes lack: torch operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.network.precision import widened
from priorwise.objective.block import Block
from priorwise.objective.formulas import TensorOperations
from priorwise.training.variational.lanes import Item, Task


def generator_for(key: int, stream: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed((key + stream * 0x9E3779B97F4A7C15) % 2**64)


def run_on_tensors(
    task: Task, items: Sequence[Item], table: Tensor, key: int, factor: Tensor | float
) -> tuple[list[Tensor], Tensor]:
    """As `run_on_lanes`, with other noise."""
    like, family = widened(items[0].inputs[0].new_empty(0)), task.passes.family
    ops = TensorOperations(like.dtype, like.device)
    table = table.to(like)
    outputs, total = [], like.new_zeros(())
    for inputs, row, stream in items:
        now = dict(zip(task.settings, table[row], strict=True)) | {"factor": ops.lift(factor)}
        now |= {name: own.to(like) for name, own in zip(task.inputs, inputs, strict=True)}
        location = now["location"]
        if (noise := now.get("noise")) is None:
            q = Block(family, (), location.flatten(), location.flatten())
            noise = family.noise(q, 1, generator_for(key, stream, like.device), antithetic=False)
        new = getattr(task.passes, task.function)(ops, now, noise.reshape(location.shape))
        for name in task.outputs:
            output = ops.lift(new[name])
            outputs.append(output.clone() if output is location else output)
        if "sum" in new:
            total += ops.lift(new["sum"]).expand(location.shape).sum()
    return outputs, total
