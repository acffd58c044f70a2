"""Priors: a log-density for each weight."""

from priorwise.objective.priors.base import Density, Prior
from priorwise.objective.priors.choice import as_prior
from priorwise.objective.priors.fan_in import FanIn

__all__ = ["Density", "FanIn", "Prior", "as_prior"]
