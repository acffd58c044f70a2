"""One trial pass before training, which finds mistakes early and shows what the model is."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util.compat import CONVOLUTION, own_parameters
from priorwise._util.provenance import without_graph
from priorwise._util.runtime import uncompiled
from priorwise._util.trees import map_tensors, tensors_in
from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError
from priorwise.models.precision import Precision
from priorwise.models.replica import allow_backward, call, replicate, reset_to_eval, trainable

_FEW_ROWS, _MUCH_WORK = 4, 2**24  # weights times rows
_MOST_ROWS, _POWER_ITERATIONS = 256, 4  # for an input's strongest direction
_COHERENT_SHARE = 0.7  # of a hidden layer's input, per unit
# Autograd nodes between a layer and its weights, which put no distance between them.
_WITHIN_A_LAYER = ("AccumulateGrad", "TBackward", "ToCopyBackward", "WeightNorm")


class InputSize(NamedTuple):
    """How large a dense or convolutional layer's input is. Steps and noise act in proportion.

    `typical` is the root mean square of single entries, and `coherent` that along the strongest
    direction of the rows. The second is measured only for a dense layer that no trainable one
    precedes. Others' inputs change in training, and rectified units come to share a direction.
    """

    typical: float
    coherent: float


@dataclass(frozen=True)
class Trial:
    """What one forward and backward pass on `batch` showed.

    `used` names the trainable parameters that `output` depends on, nearest the output first.
    `is_linear` marks a model of several matrices whose output is still linear in its weights.
    """

    batch: Batch
    output: Any
    used: Sequence[str]
    is_linear: bool
    input_sizes: Mapping[str, InputSize]


def run_trial(model: nn.Module, batch: Batch) -> Trial:
    """Runs a copy of the model in eval mode, and refuses one that cannot be trained."""
    originals = trainable(model)
    weights = {name: parameter.detach().clone() for name, parameter in originals.items()}
    replica = allow_backward(reset_to_eval(replicate(model, weights)))
    with watching_inputs(replica) as input_sizes:
        output = call(replica, batch.map(Tensor.clone))
    _refuse_other_than_tensors(output)
    outputs = tensors_in(output)
    refuse_borrowed(originals, outputs)
    used = _used_parameters(replica, outputs)
    if not used:
        raise ModelError(
            "The model's output does not depend on its trainable parameters. "
            "Remove the detach, no_grad or argmax that cuts them off."
        )
    if not all((tensor < torch.inf).all() for tensor in outputs):  # -inf can be a masked logit
        raise DataError(
            "The model's output is NaN or infinite before any training. "
            "Check its starting weights, and scale the inputs."
        )
    is_linear = (
        sum(weights[name].ndim > 1 for name in used) > 1
        and Precision.of(model).is_plain  # in 16 bits, rounding would hide it
        and output_is_linear(replica, weights, batch)
    )
    # The output's graph holds a copy of the weights and of their gradients.
    return Trial(batch, map_tensors(without_graph, output), used, is_linear, input_sizes)


def _refuse_other_than_tensors(output: Any) -> None:
    if isinstance(output, Tensor):
        return
    if not isinstance(output, Mapping | tuple | list):
        raise ModelError(f"The model returns {type(output).__name__}. Have it return a tensor.")
    for branch in output.values() if isinstance(output, Mapping) else output:
        if branch is not None:
            _refuse_other_than_tensors(branch)


def refuse_borrowed(originals: Mapping[str, Tensor], outputs: list[Tensor]) -> None:
    """Refuses a model whose copy computed these `outputs` from the original's parameters."""
    reached = {*map(id, outputs), *_leaf_ids(outputs)}
    for name, parameter in originals.items():
        if id(parameter) in reached:
            raise ModelError(
                f"A copy of the model still uses the original's {name!r}, through a lambda, a "
                "hook or a global. Reach layers through `self` in forward, so that a copy "
                "uses its own."
            )


def _used_parameters(replica: nn.Module, outputs: list[Tensor]) -> list[str]:
    """The names of those that get a gradient, nearest the output first."""
    distances = {leaf: rank for rank, leaf in enumerate(_leaf_ids(outputs))}
    # Only a real backward pass sees inside a reentrant checkpoint.
    if sums := [tensor.sum() for tensor in outputs if tensor.requires_grad]:
        torch.autograd.backward(sums)
    used = {name: id(p) for name, p in replica.named_parameters() if p.grad is not None}
    last_first = [*reversed(used)]  # which settles ties
    return sorted(last_first, key=lambda name: distances.get(used[name], math.inf))


def _leaf_ids(outputs: list[Tensor]) -> Iterator[int]:
    """The ids of the leaves of the outputs' autograd graph, breadth first."""
    pending: deque[Any] = deque(output.grad_fn for output in outputs)
    seen = set()
    while pending:
        node = pending.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            yield id(node.variable)
        for parent, _ in node.next_functions:
            if type(parent).__name__.startswith(_WITHIN_A_LAYER):
                pending.appendleft(parent)
            else:
                pending.append(parent)


@torch.no_grad()
def output_is_linear(replica: nn.Module, weights: dict[str, Tensor], batch: Batch) -> bool:
    """Whether two equal moves of the weights change the output equally, as a mixed model's."""
    costly = batch.rows * sum(map(Tensor.numel, weights.values())) > _MUCH_WORK
    sliceable = not batch.ragged_rows and all(
        tensor.layout == torch.strided for _, tensor in batch.named()
    )
    few = batch.map(lambda tensor: tensor[:_FEW_ROWS]) if costly and sliceable else batch
    moves = [torch.randn_like(weight).mul_(0.1) for weight in weights.values()]
    outputs = []
    for _ in range(3):
        try:
            tensors = tensors_in(call(replica, few.map(Tensor.clone)))
        except DataError:  # it needs its own number of rows, as only a network would
            return False
        outputs.append(torch.cat([tensor.flatten() for tensor in tensors]))
        for weight, move in zip(weights.values(), moves, strict=True):
            weight += move
    first, second = outputs[1] - outputs[0], outputs[2] - outputs[1]
    return bool((first - second).norm() < 1e-3 * first.norm())


@contextlib.contextmanager
def watching_inputs(model: nn.Module) -> Iterator[dict[str, InputSize]]:
    """Fills in the sizes, by the name of each trainable layer's weight, as the model runs."""
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    sizes: dict[str, InputSize] = {}

    def watch(layer: Any, args: tuple) -> None:
        name = names.get(id(own_parameters(layer).get("weight")))
        x = args[0] if args else None
        # Under torch.func, or on a sparse input, there is nothing to read.
        with contextlib.suppress(RuntimeError):
            if name and isinstance(x, Tensor) and x.ndim and x.numel():
                sizes[name] = _input_size(x, layer)

    kinds = nn.Linear | CONVOLUTION
    hooks = [m.register_forward_pre_hook(watch) for m in model.modules() if isinstance(m, kinds)]
    try:
        with uncompiled():
            yield sizes
    finally:
        for hook in hooks:
            hook.remove()


def _input_size(x: Tensor, layer: Any) -> InputSize:
    reads_data = isinstance(layer, nn.Linear) and not x.requires_grad
    x = x.detach().float()
    typical = float(x.norm()) / math.sqrt(x.numel())
    if not (reads_data and typical):
        return InputSize(typical, _COHERENT_SHARE * math.sqrt(layer.weight[0].numel()))
    rows = x.reshape(-1, x.shape[-1])
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)] / typical
    direction = rows[rows.norm(dim=1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        direction = torch.nn.functional.normalize(rows @ direction @ rows, dim=0)
    return InputSize(typical, typical * float((rows @ direction).square().mean().sqrt()))
