"""Priors: a log-density for each weight."""

from priorwise.objective.priors.base import Density, Prior
from priorwise.objective.priors.choice import as_prior
from priorwise.objective.priors.fan_in import FanIn
from priorwise.objective.priors.log_density import LogDensity
from priorwise.objective.priors.named import (
    GeneralisedNormal,
    Horseshoe,
    Periodic,
    ScaleMixture,
    SpikeAndSlab,
)
from priorwise.objective.priors.pretrained import Pretrained

__all__ = [
    "Density",
    "FanIn",
    "GeneralisedNormal",
    "Horseshoe",
    "LogDensity",
    "Periodic",
    "Pretrained",
    "Prior",
    "ScaleMixture",
    "SpikeAndSlab",
    "as_prior",
]
