"""Batch normalisation, whose statistics must follow the weights."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.compression.draft import Draft
from priorwise.network.replica import call
from priorwise.network.sources import as_source
from priorwise.training.randomness import own_randomness
from priorwise.training.recipe import BATCH_SIZE

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_BATCHES = 50


def keep_frozen_norms(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, BATCH_NORMS) and _is_frozen(module):
            module.eval()
    return model


@torch.no_grad()
def recentre_norms(draft: Draft, data: Any, seed: int) -> None:
    """Takes the running means again at the final weights.

    The variances stay. They include the weights' noise, and without it a unit that was mostly
    noise would be amplified far beyond anything that the next layer has seen.
    """
    model = draft.model().eval()
    seen: dict[nn.Module, int] = {}

    def recentre(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        values = inputs[0].transpose(0, 1).flatten(1)
        seen[norm] += values.shape[1]
        mean = values.to(norm.running_mean).mean(1)
        norm.running_mean.lerp_(mean, values.shape[1] / seen[norm])

    for module in model.modules():
        if (
            isinstance(module, BATCH_NORMS)
            and module.track_running_stats
            and not _is_frozen(module)
        ):
            seen[module] = 0
            module.register_forward_pre_hook(recentre)
    if not seen:
        return
    like = next(iter(draft.weights.values())).mean
    with own_randomness(seed, like.device):
        batches = as_source(data, like, "the data").batches(BATCH_SIZE, shuffle=True)
        for batch in itertools.islice(batches, _BATCHES):
            call(model, batch)
    for own, taken in zip(draft.skeleton.buffers(), model.buffers(), strict=True):
        own.copy_(taken)


def _is_frozen(norm: nn.Module) -> bool:
    trained = [parameter.requires_grad for parameter in norm.parameters()]
    return bool(trained) and not any(trained)
