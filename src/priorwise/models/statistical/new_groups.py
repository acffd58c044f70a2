"""Draws the effects of groups that a fit never saw, from the prior that all groups share."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from priorwise._util.devices import widest_dtype
from priorwise._util.randomness import derive_seed, forked_rng
from priorwise._util.runtime import unvalidated_distributions
from priorwise.data.batches import Batch
from priorwise.models.statistical.model import Model, priors_of
from priorwise.models.statistical.priors import OwnPrior
from priorwise.models.widening import Widening
from priorwise.objective.distributions import elementwise
from priorwise.objective.priors import Flat

_MOST_NEW_WEIGHTS = 2**14


class _Indexing(TorchFunctionMode):
    """Notes each integer index that lies beyond a parameter's axis, and wraps it around."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._weights, self.lengths = weights, dict[tuple[str, int], int]()

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is Tensor.__getitem__ and args[0].requires_grad:
            source, indices = args[0], [*args[1]] if isinstance(args[1], tuple) else [args[1]]
            places = [place for place, index in enumerate(indices) if index is not None]
            from_end = 0
            for axis, place in enumerate(places):
                index = indices[place]
                from_end = source.ndim - len(places) if index is Ellipsis else from_end
                if isinstance(index, Tensor) and index.dtype in (torch.long, torch.int):
                    indices[place] = self._inside(source, source.shape[axis + from_end], index)
            args = (source, tuple(indices))
        return function(*args, **kwargs or {})

    def _inside(self, source: Tensor, size: int, index: Tensor) -> Tensor:
        if not index.numel() or index.max() < size:
            return index
        options: dict[str, Any] = {"allow_unused": True, "retain_graph": True}
        grads = torch.autograd.grad(source.sum(), [*self._weights.values()], **options)
        for (name, weight), grad in zip(self._weights.items(), grads, strict=True):
            if grad is not None and size in weight.shape:
                key = name, weight.shape.index(size)
                self.lengths[key] = max(self.lengths.get(key, 0), int(index.max()) + 1)
        return index % size


def lengths_needed(model: nn.Module, batches: Iterable[Batch]) -> dict[tuple[str, int], int]:
    """For each parameter and axis of groups that the inputs overrun, the length that would do."""
    if not (isinstance(model, Model) and (priors := priors_of(model))):
        return {}
    with torch.inference_mode(False), torch.enable_grad(), unvalidated_distributions():
        values = {n: p.detach().clone().requires_grad_() for n, p in model.named_parameters()}
        watcher = _Indexing({name: values[name] for name in priors})
        for batch in batches:
            if all(tensor.is_floating_point() for _, tensor in batch.named()):
                return {}
            inputs = batch.map(lambda tensor: tensor.detach().clone())
            try:
                with watcher:
                    model.evaluate(values, inputs.args, inputs.kwargs)
            except (RuntimeError, TypeError, ValueError, IndexError):
                return {}  # the prediction itself will explain
        return {
            (name, axis): length
            for (name, axis), length in watcher.lengths.items()
            if length * values[name].numel() <= _MOST_NEW_WEIGHTS * values[name].shape[axis]
            and _is_exchangeable(priors[name], values, name, axis)
        }


@torch.no_grad()
def _is_exchangeable(prior: OwnPrior, values: Mapping[str, Tensor], name: str, axis: int) -> bool:
    """Whether the groups along this axis are independent, and have the same proper prior."""
    with Widening(widest_dtype(values[name])):
        each = elementwise(prior(values))
        if axis >= len(each.batch_shape) or isinstance(each, Flat):
            return False
        rolled = each.log_prob(values[name].roll(1, axis)).roll(-1, axis)
        return torch.allclose(rolled, each.log_prob(values[name]))


def extended(
    model: nn.Module, draws: Mapping[str, Tensor], lengths: Mapping[tuple[str, int], int], seed: int
) -> dict[str, Tensor]:
    """Draws of the parameters, along a first axis, with each new group's drawn given the rest.

    A group's draws depend on the seed and its number, and not on which others are asked for.
    """
    priors, longer = priors_of(model), dict(draws)
    fixed = {name: p.detach() for name, p in model.named_parameters() if name not in draws}
    for (name, axis), length in lengths.items():

        def one(values: dict[str, Tensor], prior: OwnPrior = priors[name]) -> Tensor:
            first = next(iter(values.values()))
            zero = first.new_zeros((), dtype=widest_dtype(first))
            with Widening(zero.dtype, zero):
                return prior(fixed | values).sample()

        pieces, like = [draws[name]], draws[name]
        while len(pieces) * like.shape[axis + 1] < length:
            own_seed = derive_seed(seed, [*priors].index(name), len(pieces))
            with forked_rng(own_seed, like.device), unvalidated_distributions():
                try:
                    new = torch.vmap(one, randomness="different")(dict(draws))
                except RuntimeError:
                    rows = ({n: each[i] for n, each in draws.items()} for i in range(len(like)))
                    new = torch.stack([*map(one, rows)])
            pieces.append(new.to(like))
        longer[name] = torch.cat(pieces, axis + 1).narrow(axis + 1, 0, length)
    return longer
