"""Which parameters are random, when not all of them are."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.network.batches import Batch
from priorwise.network.replica import aliases, call, replicate, trainable
from priorwise.objective.patterns import select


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
    order = ([] if batch is None else _from_the_output(model, batch)) + list(weights)[::-1]
    last = next((name for name in order if weights[name].ndim > 1), order[0])
    return {name for name in names if name.rpartition(".")[0] == last.rpartition(".")[0]}


@torch.enable_grad()
def _from_the_output(model: nn.Module, batch: Batch) -> list[str]:
    """The trainable parameters in use, nearest the output first."""
    replica = replicate(model, trainable(model)).eval()
    names = {id(parameter): name for name, parameter in replica.named_parameters()}
    output = call(replica, batch.map(Tensor.clone))
    pending: deque[Any] = deque([output.grad_fn] if isinstance(output, Tensor) else [])
    seen, found = set(), []
    while pending:
        node = pending.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(names.get(id(getattr(node, "variable", None))))
            pending += [parent for parent, _ in node.next_functions]
    return [name for name in found if name is not None]
