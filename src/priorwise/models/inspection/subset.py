"""Which parameters are random, when not all of them are."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.patterns import select
from priorwise.data.batches import Batch
from priorwise.models.replica import aliases, call, replicate, trainable

# Autograd nodes between a layer and its own weights, which put no distance between them.
_WITHIN_A_LAYER = ("AccumulateGrad", "TBackward", "ToCopyBackward", "WeightNorm")


def random_parameters(model: nn.Module, given: Any, batch: Batch | None = None) -> set[str] | None:
    """The names that `random`, as `fit` takes it, picks; None for all.

    "last" is the layer nearest the output on `batch`, or without one the last that was defined.
    """
    if given is None:
        return None
    names = aliases(model)
    if not isinstance(given, str) or given != "last":
        return select("random", given, names)
    weights = trainable(model)
    own = {alias: name for name in names for alias in names[name]}
    defined = [own[n] for n, _ in model.named_parameters(remove_duplicate=False) if n in own]
    order = ([] if batch is None else _from_the_output(model, batch)) + defined[::-1]
    last = next((name for name in order if weights[name].ndim > 1), order[0])
    layers = set(map(_layer, names[last]))  # a tied matrix is in several
    return {name for alias, name in own.items() if _layer(alias) in layers}


def _layer(name: str) -> str:
    """Weight normalisation and its like keep a layer's matrix in a module within it."""
    return f".{name}".rpartition(".")[0].partition(".parametrizations.")[0]


@torch.enable_grad()
def _from_the_output(model: nn.Module, batch: Batch) -> list[str]:
    """The trainable parameters in use, nearest the output first."""
    replica = replicate(model, trainable(model)).eval()
    names = {id(parameter): name for name, parameter in replica.named_parameters()}
    output = call(replica, batch.map(Tensor.clone))
    output = [*output.values()] if isinstance(output, Mapping) else output
    outputs = output if isinstance(output, tuple | list) else [output]
    pending: deque[Any] = deque(t.grad_fn for t in outputs if isinstance(t, Tensor))
    seen, found = set(), []
    while pending:
        node = pending.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(names.get(id(getattr(node, "variable", None))))
            for parent, _ in node.next_functions:
                within = type(parent).__name__.startswith(_WITHIN_A_LAYER)
                (pending.appendleft if within else pending.append)(parent)
    return [name for name in found if name is not None]
