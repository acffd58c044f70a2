"""Square roots of a loss's curvature in the model's output, found by automatic differentiation.

These serve every loss that has no closed form of its own. A row's loss depends on that row alone,
so one pass gives a column of every row's Hessian.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from priorwise._util.devices import anywhere

_MOST_COLUMNS = 256  # beyond it, only the Hessian's diagonal is estimated
_PROBES = 32


def hessian_root_times(cost: Callable[[Tensor], Tensor], output: Tensor, vectors: Tensor) -> Tensor:
    """R v for each of `vectors`, where R R' is each row's Hessian of `cost`, at `output`.

    Negative curvature counts as none. Where a row's cost is straight, as an absolute error is,
    its gradient's outer product stands in: on average that is the Fisher information.
    """
    rows, size = len(output), output[0].numel()
    with torch.enable_grad():
        leaf = output.detach().requires_grad_()
        (grad,) = torch.autograd.grad(cost(leaf).sum(), leaf, create_graph=True)

    def times(vector: Tensor) -> Tensor:
        if not grad.requires_grad:
            return output.new_zeros(rows, size)
        along = vector.expand(rows, size).reshape(output.shape)
        (product,) = torch.autograd.grad(
            grad, leaf, along, retain_graph=True, materialize_grads=True
        )
        return product.reshape(rows, size).nan_to_num(0.0, 0.0, 0.0)

    flat = vectors.reshape(len(vectors), rows, size)
    if size <= _MOST_COLUMNS:
        hessian = torch.stack([*map(times, torch.diag(output.new_ones(size)))], -1)
        values, directions = anywhere(torch.linalg.eigh, hessian)
        root = directions * values.clamp(min=0).sqrt()[:, None]
        found = torch.einsum("rij,krj->kri", root, flat)
    else:
        generator = torch.Generator().manual_seed(0)
        signs = (2 * torch.randint(2, (_PROBES, size), generator=generator, device="cpu") - 1).to(
            output
        )
        values = torch.stack([sign * times(sign) for sign in signs]).mean(0)
        found = flat * values.clamp(min=0).sqrt()
    straight = ~values.any(1, keepdim=True)
    slopes = grad.detach().reshape(rows, size).nan_to_num(0.0, 0.0, 0.0)
    return (slopes * flat[..., :1]).where(straight, found).reshape(vectors.shape)
