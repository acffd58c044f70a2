"""L-BFGS from many starts at once, in coordinates where the curvature is already near 1."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

_MEMORY = 8
_SUFFICIENT = 1e-4  # Armijo's share of the promised decrease


class Descent(NamedTuple):
    """Where each start ended, its value there, and whether that is a minimum."""

    points: Tensor
    values: Tensor
    arrived: Tensor


def descend(
    function: Callable[[Tensor], tuple[Tensor, Tensor]],
    points: Tensor,
    evaluations: int,
    tolerance: float,
) -> Descent:
    """Minimises until each row's next step promises less than `tolerance`.

    A step that fails is shortened at the next evaluation, so that no row waits for another.
    """
    values, gradients = function(points)
    pairs: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_MEMORY)
    length, scale = torch.ones_like(values), torch.ones_like(values)
    arrived = torch.zeros_like(values, dtype=torch.bool)
    for _ in range(evaluations):
        direction = _newton_step(gradients, pairs, scale)
        slope = vecdot(gradients, direction)
        arrived = -slope * length.clamp(max=1) < tolerance
        if (arrived | values.isinf()).all():
            break
        move = length[:, None] * direction
        new_values, new_gradients = function(points + move)
        better = new_values <= values + _SUFFICIENT * length * slope
        change = new_gradients - gradients
        bend = vecdot(move, change)
        is_convex = better & (bend > 1e-12 * move.norm(dim=1) * change.norm(dim=1))
        if is_convex.any():
            kept = is_convex[:, None]
            inverse = bend.reciprocal().where(is_convex, 0.0)[:, None]
            pairs.append((move.where(kept, 0.0), change.where(kept, 0.0), inverse))
            scale = (bend / vecdot(change, change)).where(is_convex, scale)
        # The minimum of the parabola through both values, within safe bounds.
        shrink = (-slope * length / (2 * (new_values - values - slope * length))).nan_to_num(0.0)
        grown = torch.where(is_convex, 1.0, 4 * length)
        length = grown.where(better, length * shrink.clamp(0.05, 0.5))
        points = (points + move).where(better[:, None], points)
        values = new_values.where(better, values)
        gradients = new_gradients.where(better[:, None], gradients)
    return Descent(points, values, arrived & values.isfinite())


def _newton_step(
    gradients: Tensor, pairs: Sequence[tuple[Tensor, Tensor, Tensor]], scale: Tensor
) -> Tensor:
    """The two-loop recursion."""
    step, shares = -gradients, []
    for move, change, inverse in reversed(pairs):
        shares.append(inverse * (move * step).sum(1, keepdim=True))
        step = step.addcmul(shares[-1], change, value=-1)
    step = step * scale[:, None]
    for move, change, inverse in pairs:
        step = step.addcmul(shares.pop() - inverse * (change * step).sum(1, keepdim=True), move)
    return step
