"""Fixed points that stand in for a standard normal distribution, each with the same weight."""

import functools
import math

import torch
from torch import Tensor


def normal_nodes(count: int, dimensions: int, like: Tensor) -> Tensor:
    """`count` points as (point, dimension), whose mean is exactly 0 and covariance exactly I.

    `count` is a power of two, and at least twice `dimensions`.
    """
    return _normal_nodes(count, dimensions).to(like)


@functools.cache
def _normal_nodes(count: int, dimensions: int) -> Tensor:
    with torch.inference_mode(False), torch.device("cpu"):
        # The mean of each of `count` equally likely slices of the line.
        edges = torch.special.ndtri(
            torch.arange(count + 1, dtype=torch.float64, device="cpu") / count
        )
        line = -count * (-edges.square() / 2).exp().diff() / math.sqrt(math.tau)
        # Sobol's points say which slices meet. Each has its mirror image beside it.
        sobol = torch.quasirandom.SobolEngine(dimensions + 1, scramble=True, seed=0)
        half = sobol.draw(count // 2, dtype=torch.float64)[:, :dimensions]
        nodes = line[torch.cat([half, 1 - half]).argsort(0).argsort(0)]
        values, vectors = torch.linalg.eigh(nodes.T @ nodes / count)
        return nodes @ (vectors * values.rsqrt()) @ vectors.T


def lower_root(covariances: Tensor) -> Tensor:
    """A Cholesky factor of each matrix, which may be singular, or indefinite by rounding."""
    sds = safe_sqrt(covariances.diagonal(dim1=-2, dim2=-1))
    if sds.shape[-1] == 1:
        return sds[..., None]
    units = sds.where(sds > 0, 1.0)
    # Bounded, so that some jitter is always enough, even after an overflow.
    correlations = (
        (covariances / units[..., None] / units[..., None, :]).nan_to_num(0.0).clamp(-2, 2)
    )
    identity = torch.diag(sds.new_ones(sds.shape[-1]))
    jitter = torch.full_like(sds[..., :1, None], len(identity) * torch.finfo(sds.dtype).eps)
    while True:
        lower, failed = torch.linalg.cholesky_ex(correlations.addcmul(jitter, identity))
        if not failed.any():
            return sds[..., None] * lower
        jitter = jitter.where(failed[..., None, None] == 0, 16 * jitter)


def safe_sqrt(variances: Tensor) -> Tensor:
    """The square root, with a gradient of 0 rather than NaN at 0."""
    is_zero = variances <= 0
    return variances.masked_fill(is_zero, 1.0).sqrt().masked_fill(is_zero, 0.0)
