"""The centre and the spread of each column of some data, which a few outliers cannot set."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from priorwise.models.units import Affine

_FEWEST_TO_MEASURE = 30  # values away from a column's commonest
_FEWEST_PEERS = 16
_RESOLVED_OFFSET = 2.0**12  # spreads; float32 then keeps three digits of each value


def measure(
    parts: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    inliers: float = 0.95,
) -> Affine:
    """The units of the batches `parts`, with one value for each entry of `shape`.

    They are the mean and the sd, once values far beyond the share `inliers` have been pulled in.
    A column that mostly rests at one value, as pixels and one-hot columns do, is measured by the
    size of its other values: its sd would make the rarest the largest. `dtype` is the model's.
    """
    values = torch.cat([_by_column(part, shape) for part in parts], 1)
    rows = [
        torch.ones(len(p), device="cpu") if w is None else w
        for p, w in zip(parts, weights, strict=True)
    ]
    weight = torch.cat(
        [
            w.detach().cpu().double().repeat_interleave(p[0].numel() // len(values))
            for p, w in zip(parts, rows, strict=True)
        ]
    )
    if not (is_counted := weight > 0).all():
        values, weight = values[:, is_counted], weight[is_counted]
    weight = weight / weight.sum()
    median = _quantile(values, weight, 0.5)
    deviations = values - median
    moves = deviations != 0
    # For Gaussian data the limit is about five sds.
    reach = 5 / float(torch.special.ndtri(torch.tensor((1 + inliers) / 2, device="cpu")))
    limit = reach * _quantile(deviations.abs(), weight, inliers, without_zeros=True)
    deviations.clamp_(-limit, limit)
    mean = deviations @ weight
    variance = deviations.sub_(mean[:, None]).square_() @ weight
    moving = moves.double() @ weight
    # Up to a tenth at the median are no resting value, and so the share is continuous.
    scale = (variance / (moving / 0.9).clamp(max=1)).sqrt().nan_to_num(0.0)
    scale = _with_peers(scale, moves.sum(1), moving < 0.5)
    shift = median[:, 0] + mean
    scale = scale.where(scale > 0, shift.abs().where(shift != 0, 1.0))
    is_narrowed = parts[0].dtype != dtype and parts[0].dtype in (torch.float64, torch.int64)
    wide = is_narrowed and dtype != torch.float64 and (shift.abs() > _RESOLVED_OFFSET * scale).any()
    return Affine(shift.view(shape), scale.view(shape), wide=bool(wide))


def without_shift(affine: Affine) -> Affine:
    """The units that only scale the same data, by their size about 0."""
    return Affine(0 * affine.shift, torch.hypot(affine.shift, affine.scale))


def _by_column(part: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A batch as (column, value), with the values of one row together."""
    axes = [axis - len(shape) for axis, length in enumerate(shape) if length > 1]
    columns = part.detach().cpu().double().movedim(axes, [*range(len(axes))])
    return columns.reshape(torch.Size(shape).numel(), -1)


def _quantile(values: Tensor, weight: Tensor, share: float, without_zeros: bool = False) -> Tensor:
    """Each row's weighted quantile, as a column. `without_zeros` is for values of 0 or more."""
    # NumPy sorts many times faster than torch, and faster still if it need not say how.
    if (weight == weight[0]).all():
        ordered, totals = torch.from_numpy(np.sort(values.numpy())), weight.cumsum(0)
    else:
        order = torch.from_numpy(values.numpy().argsort())
        ordered, totals = values.gather(1, order), weight[order].cumsum(1)
    skipped = (values == 0).double() @ weight if without_zeros else values.new_zeros(len(values))
    wanted = skipped + (share - 1e-9) * (1 - skipped)
    places = torch.searchsorted(totals, wanted[:, None])
    return ordered.gather(1, places.clamp(max=values.shape[1] - 1))


def _with_peers(scale: Tensor, moves: Tensor, rests: Tensor) -> Tensor:
    """Among many resting columns, one that hardly ever moved may yet move as far as the others."""
    peers = scale[rests & (moves >= _FEWEST_TO_MEASURE)]
    if len(peers) < _FEWEST_PEERS:
        return scale
    return torch.where(rests & (moves < _FEWEST_TO_MEASURE), scale.clamp(min=peers.median()), scale)
