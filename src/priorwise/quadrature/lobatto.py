"""The Gauss-Lobatto rule on one panel, with a test of whether it resolves a function."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

ORDER = 21  # nodes in a panel
TOLERANCE = 1e-7  # for a panel's last Legendre terms; a smooth panel's error is far smaller
_INSIDE = 1 - 2e-13  # the end nodes belong to this panel's side of a kink
_FEW_SAMPLES = 2**14


class _UnitPanel(NamedTuple):
    """The rule on [0, 1]. `last_terms` maps samples to their two highest Legendre coefficients."""

    nodes: np.ndarray
    weights: np.ndarray
    last_terms: np.ndarray


@functools.cache
def _unit_panel() -> _UnitPanel:
    # The ends are nodes, so that no kink can hide between a panel's last node and its edge.
    highest = legendre.Legendre.basis(ORDER - 1)
    nodes = np.concatenate([[-1.0], np.sort(highest.deriv().roots().real), [1.0]])
    nodes = (nodes - nodes[::-1]) / 2
    weights = 1 / (ORDER * (ORDER - 1) * highest(nodes) ** 2)
    last_terms = np.linalg.inv(legendre.legvander(nodes, ORDER - 1))[-2:].T
    return _UnitPanel((1 + _INSIDE * nodes) / 2, weights, last_terms)


def lobatto(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes and weights of the panels from `low` to `high`, in one row per panel."""
    unit, width = _unit_panel(), (high - low)[:, None]
    nodes = torch.addcmul(low[:, None], width, low.new_tensor(unit.nodes))
    return nodes, width * low.new_tensor(unit.weights)


def interpolation_error(samples: Tensor) -> Tensor:
    """How far each panel's samples are from a polynomial: the size of their last Legendre terms."""
    return _l1_of_product(samples, _unit_panel().last_terms)


def integration_error(terms: Tensor) -> Tensor:
    """A bound on the error of each panel's sum, given its samples times their weights."""
    unit = _unit_panel()
    return _l1_of_product(terms, unit.last_terms / unit.weights[:, None])


def _l1_of_product(rows: Tensor, matrix: np.ndarray) -> Tensor:
    right = rows.new_tensor(matrix)
    # A matrix product wakes every thread, which on a busy machine takes milliseconds.
    product = (rows[..., None] * right).sum(-2) if rows.numel() < _FEW_SAMPLES else rows @ right
    return product.abs().sum(-1)


def running_sums(terms: Tensor) -> Tensor:
    """The integral from each panel's start up to each of its nodes, given its weighted samples."""
    return terms @ terms.new_tensor(_running_sum_matrix())


@functools.cache
def _running_sum_matrix() -> np.ndarray:
    end = torch.ones(1, dtype=torch.float64, device="cpu")
    nodes, weights = (part[0].numpy() for part in lobatto(-end, end))
    series = np.linalg.inv(legendre.legvander(nodes, ORDER - 1)) / weights
    return legendre.legval(nodes, legendre.legint(series, lbnd=-1))
