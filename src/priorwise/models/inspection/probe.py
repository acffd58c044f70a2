"""One trial pass before training, which finds mistakes early and tells what the model is."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError
from priorwise.models.inspection.input_sizes import InputSize, watching_inputs
from priorwise.models.precision import Precision
from priorwise.models.replica import allow_backward, call, replicate, reset_to_eval, trainable

_FEW_ROWS, _MUCH_WORK = 4, 2**24  # weights times rows


@dataclass(frozen=True)
class Probe:
    """`depth` counts the weight matrices in use; it is 1 when the output is linear in them."""

    output: Any
    used: frozenset[str]
    depth: int
    input_sizes: Mapping[str, InputSize]


def probe(model: nn.Module, batch: Batch) -> Probe:
    originals = trainable(model)
    weights = {name: parameter.detach().clone() for name, parameter in originals.items()}
    replica = allow_backward(reset_to_eval(replicate(model, weights)))
    with watching_inputs(replica) as input_sizes:
        output = call(replica, batch.map(Tensor.clone))
    parts = _tensors_in(output)
    refuse_borrowed(originals, parts)
    # Only a real backward pass sees inside a reentrant checkpoint.
    if sums := [part.sum() for part in parts if part.requires_grad]:
        torch.autograd.backward(sums)
    used = frozenset(name for name, p in replica.named_parameters() if p.grad is not None)
    if not used:
        raise ModelError(
            "The model's output does not depend on its trainable parameters. "
            "Remove the detach, no_grad or argmax that cuts them off."
        )
    if not all((part < torch.inf).all() for part in parts):  # -inf can be a masked logit
        raise DataError(
            "The model's output is NaN or infinite before any training. "
            "Check its starting weights, and scale the inputs."
        )
    depth = sum(weights[name].ndim > 1 for name in used)
    # In 16 bits, rounding would hide that a model is linear.
    if depth > 1 and Precision.of(model).is_plain and _is_linear(replica, weights, batch):
        depth = 1
    return Probe(output, used, depth, input_sizes)


def refuse_borrowed(originals: Mapping[str, Tensor], outputs: list[Tensor]) -> None:
    """`outputs` are a copy's, which must not have been computed from `originals`."""
    reached = _leaves(outputs)
    for name, parameter in originals.items():
        if id(parameter) in reached:
            raise ModelError(
                f"A copy of the model still uses the original's {name!r}, through a lambda, a "
                "hook or a global. Reach layers through `self` in forward, so that a copy "
                "uses its own."
            )


def _tensors_in(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    parts = output.values() if isinstance(output, Mapping) else output
    if not isinstance(output, Mapping | tuple | list):
        raise ModelError(f"The model returns {type(output).__name__}. Have it return a tensor.")
    return [tensor for part in parts if part is not None for tensor in _tensors_in(part)]


def _leaves(outputs: list[Tensor]) -> set[int]:
    """The ids of the parameters that the outputs were computed from."""
    leaves = {id(output) for output in outputs}
    pending = [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves.add(id(getattr(node, "variable", None)))
            pending += [parent for parent, _ in node.next_functions]
    return leaves


@torch.no_grad()
def _is_linear(replica: nn.Module, weights: dict[str, Tensor], batch: Batch) -> bool:
    """Whether two equal moves of the weights change the output equally, as a mixed model's."""
    costly = batch.rows * sum(map(Tensor.numel, weights.values())) > _MUCH_WORK
    sliceable = all(tensor.layout == torch.strided for _, tensor in batch.named())
    few = batch.map(lambda tensor: tensor[:_FEW_ROWS]) if costly and sliceable else batch
    moves = [torch.randn_like(weight).mul_(0.1) for weight in weights.values()]
    outputs = []
    for _ in range(3):
        try:
            parts = _tensors_in(call(replica, few.map(Tensor.clone)))
        except DataError:  # it needs its own number of rows, as only a network would
            return False
        outputs.append(torch.cat([part.flatten() for part in parts]))
        for weight, move in zip(weights.values(), moves, strict=True):
            weight += move
    first, second = outputs[1] - outputs[0], outputs[2] - outputs[1]
    return bool((first - second).norm() < 1e-3 * first.norm())
