"""Losses: what one example costs, given the model's output."""

from priorwise.objective.losses.base import Likelihood, Loss
from priorwise.objective.losses.bernoulli import Bernoulli
from priorwise.objective.losses.categorical import Categorical
from priorwise.objective.losses.from_distribution import FromDistribution
from priorwise.objective.losses.function import Unstated
from priorwise.objective.losses.location_scale import Gaussian, Laplace, StudentT
from priorwise.objective.losses.poisson import Poisson
from priorwise.objective.losses.robust import BetaRobust, GammaRobust

__all__ = [
    "Bernoulli",
    "BetaRobust",
    "Categorical",
    "FromDistribution",
    "GammaRobust",
    "Gaussian",
    "Laplace",
    "Likelihood",
    "Loss",
    "Poisson",
    "StudentT",
    "Unstated",
]
