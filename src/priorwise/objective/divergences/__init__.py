"""The divergences to a prior other than the KL. Each is a `Penalty`.

Start with `base.py`, which chooses between a closed form and quadrature for each parameter.
`target.py` answers questions about the prior, and every other file holds one kind of divergence.
"""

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
