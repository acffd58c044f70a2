"""Divergences to a prior other than the KL. Each is a `Penalty`."""

from priorwise.objective.divergences.fisher import Fisher
from priorwise.objective.divergences.mmd import MMD
from priorwise.objective.divergences.powers import Alpha, Beta, Gamma, Renyi
from priorwise.objective.divergences.reverse import Jeffreys, ReverseKL
from priorwise.objective.divergences.wasserstein import Wasserstein

__all__ = [
    "MMD",
    "Alpha",
    "Beta",
    "Fisher",
    "Gamma",
    "Jeffreys",
    "Renyi",
    "ReverseKL",
    "Wasserstein",
]
