"""Chooses rows to hold out, so that no copy of one is left to train on."""

import torch
from torch import Tensor

from priorwise.data.batches import Batch

_FEWEST_DISTINCT = 100  # with fewer, rows are alike by nature, and new ones will be too
_NUMBERS_AT_ONCE = 2**16


def rows_to_hold(data: Batch, most: int) -> Tensor:
    """Random rows. Those that repeat, as after oversampling, go together."""
    keys = torch.stack([_keys(tensor) for _, tensor in data.named()]).sum(0)
    distinct, groups, sizes = keys.unique(return_inverse=True, return_counts=True)
    if len(distinct) < _FEWEST_DISTINCT:
        return torch.randperm(data.rows)[:most]
    order = torch.randperm(len(distinct))
    order = order[sizes[order] <= most / 4]
    chosen = order[sizes[order].cumsum(0) <= most]
    return torch.isin(groups, chosen).nonzero().flatten()


def _keys(tensor: Tensor) -> Tensor:
    """A number for each row that only its copies share. Integers wrap around, and never round."""
    rows = tensor.reshape(len(tensor), -1)
    mixers = torch.randint(2**62, rows.shape[1:]).to(rows.device)
    bits = (
        (lambda part: part.float().view(torch.int32)) if rows.is_floating_point() else Tensor.long
    )
    parts = rows.split(max(1, _NUMBERS_AT_ONCE // max(1, rows.shape[1])))
    return torch.cat([(bits(part) * mixers).sum(1) for part in parts]).cpu()
