"""Sketches of a batch's inputs, from which like ones can be made up anywhere and at any time.

A sketch holds shapes, types and typical sizes as plain data, and none of the user's rows.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise.data.batches import Batch

Sketch = dict[str, Any]
_MOST_ROWS, _MOST_NUMBERS, _MOST_COLUMNS = 16, 2**14, 256
_PERIOD = 10_007  # a prime, so that no two rows of a tensor begin alike


def sketch(batch: Batch) -> Sketch | None:
    """The sketch of a batch's inputs, or None unless they are dense real tensors in rows."""
    inputs = [*batch.args, *batch.kwargs.values()]
    if batch.ragged_rows or not inputs or not all(map(_can_be_sketched, inputs)):
        return None
    per_row = max(1, sum(map(Tensor.numel, inputs)) // batch.rows)
    rows = min(batch.rows, _MOST_ROWS, max(2, _MOST_NUMBERS // per_row))
    return {
        "args": [_sketch_of(tensor, rows) for tensor in batch.args],
        "kwargs": {key: _sketch_of(tensor, rows) for key, tensor in batch.kwargs.items()},
    }


def made_up_batch(sketched: Sketch, like: Tensor) -> Batch:
    """Inputs that follow a sketch, for a model with weights `like`. They are always the same."""
    args = tuple(_made_up(each, like, index) for index, each in enumerate(sketched["args"]))
    named = enumerate(sketched["kwargs"].items(), len(args))
    return Batch(args, {key: _made_up(each, like, index) for index, (key, each) in named})


def fixed_numbers(shape: Sequence[int], key: int = 0) -> Tensor:
    """Numbers that look uniform on (-1, 1), and that no version of torch or NumPy changes."""
    size = math.prod(shape)
    return _table().roll(101 * key).repeat(size // _PERIOD + 1)[:size].view(tuple(shape))


@functools.cache
def _table() -> Tensor:
    # NumPy has frozen the stream of its first generator.
    return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, _PERIOD).astype(np.float32))


def _can_be_sketched(value: Tensor) -> bool:
    is_dense = value.layout == torch.strided and not value.is_nested
    return is_dense and not value.is_complex() and value.numel() > 0


def _sketch_of(tensor: Tensor, rows: int) -> Sketch:
    """The range of each column if there are few, and otherwise that of all the numbers."""
    values = tensor.detach().cpu()
    by_column = values.ndim == 2 and values.shape[1] <= _MOST_COLUMNS
    values = values if by_column else values.flatten()
    if values.is_floating_point():
        # An even spread with the data's mean and sd, kept to the sign that a log or a root needs.
        sd, mean = torch.std_mean(values.double(), 0, correction=0)
        low, high = mean - math.sqrt(3) * sd, mean + math.sqrt(3) * sd
        low = low.where(values.amin(0) < 0, low.maximum(mean / 8))
    else:
        low, high = values.long().amin(0), values.long().amax(0)
    kind = "float" if values.is_floating_point() else str(values.dtype).removeprefix("torch.")
    shape = [rows, *tensor.shape[1:]]
    return {"shape": shape, "dtype": kind, "low": low.tolist(), "high": high.tolist()}


def _made_up(sketched: Mapping[str, Any], like: Tensor, key: int) -> Tensor:
    low, high = (
        torch.tensor(sketched[end], dtype=torch.float64, device="cpu") for end in ("low", "high")
    )
    share = (fixed_numbers(sketched["shape"], key).double() + 1) / 2
    if sketched["dtype"] == "float":
        return (low + share * (high - low)).to(like)
    values = (low + share * (high + 1 - low)).floor()
    return values.to(like.device, getattr(torch, sketched["dtype"]))
