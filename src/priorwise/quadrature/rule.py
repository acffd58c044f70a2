"""The Gauss-Lobatto rule on one panel, with a test of whether it resolves a function."""

import functools

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

ORDER = 21
TOLERANCE = 1e-7  # for a panel's last Legendre terms; a smooth panel's error is far smaller
_FEW = 2**14  # samples
_INSIDE = 1 - 2e-13  # the end nodes belong to this panel's side of a kink


@functools.cache
def _rule() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # The ends are nodes, so that no kink can hide between a panel's last node and its edge.
    highest = legendre.Legendre.basis(ORDER - 1)
    nodes = np.concatenate([[-1.0], np.sort(highest.deriv().roots().real), [1.0]])
    nodes = (nodes - nodes[::-1]) / 2
    weights = 1 / (ORDER * (ORDER - 1) * highest(nodes) ** 2)
    last_terms = np.linalg.inv(legendre.legvander(nodes, ORDER - 1))[-2:].T
    return (1 + _INSIDE * nodes) / 2, weights, last_terms


def lobatto(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Nodes and weights, in one row per panel."""
    nodes, weights = (low.new_tensor(part) for part in _rule()[:2])
    width = (high - low)[:, None]
    return torch.addcmul(low[:, None], width, nodes), width * weights


def unresolved(samples: Tensor) -> Tensor:
    """The size of the last terms of each row's Legendre series."""
    return _size_of_product(samples, _rule()[2])


def unresolved_mass(terms: Tensor) -> Tensor:
    """A bound on the error of each row's sum, given its samples times their weights."""
    _, weights, last_terms = _rule()
    return _size_of_product(terms, last_terms / weights[:, None])


def _size_of_product(rows: Tensor, matrix: np.ndarray) -> Tensor:
    right = rows.new_tensor(matrix)
    # A matrix product wakes every thread, which on a busy machine takes milliseconds.
    product = (rows[..., None] * right).sum(-2) if rows.numel() < _FEW else rows @ right
    return product.abs().sum(-1)
