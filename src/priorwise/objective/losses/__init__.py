"""Losses: what one example costs, given the model's output."""

from priorwise.objective.losses.base import Likelihood, Loss
from priorwise.objective.losses.categorical import Categorical
from priorwise.objective.losses.gaussian import Gaussian

__all__ = ["Categorical", "Gaussian", "Likelihood", "Loss"]
