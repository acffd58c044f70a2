"""Batch normalisation, whose statistics must follow the weights."""

import itertools
from typing import Any

import torch
from torch import nn

from priorwise._util.randomness import forked_rng
from priorwise.compression.draft import Draft
from priorwise.engine.recipe import BATCH_SIZE
from priorwise.models.replica import call

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_BATCHES = 50


def keep_frozen_norms(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, BATCH_NORMS) and _is_frozen(module):
            module.eval()
    return model


@torch.no_grad()
def refresh_norms(draft: Draft, data: Any, seed: int) -> None:
    """Takes the running statistics again: at the final weights, with no noise or dropout."""
    model = draft.model().eval()
    norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS) and not _is_frozen(m)]
    counts = [norm.num_batches_tracked for norm in norms if norm.num_batches_tracked is not None]
    if not counts:
        return
    for norm in norms:
        norm.train().momentum = None  # a plain average of the batches since the count was 0
    for seen in counts:
        seen.zero_()
    with forked_rng(seed, draft.like.device):
        batches = draft.source(data).batches(BATCH_SIZE, shuffle=True)
        for batch in itertools.islice(batches, _BATCHES):
            if batch.rows > 1:
                call(model, batch)
    for own, taken in zip(draft.skeleton.buffers(), model.buffers(), strict=True):
        own.copy_(taken)


def _is_frozen(norm: nn.Module) -> bool:
    trained = [parameter.requires_grad for parameter in norm.parameters()]
    return bool(trained) and not any(trained)
