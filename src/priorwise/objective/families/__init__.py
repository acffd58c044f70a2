"""Families: the shapes that a posterior may take."""

from priorwise.objective.families.base import Family
from priorwise.objective.families.by_quantile import FromDensity, Gamma
from priorwise.objective.families.correlated import Correlated, FullCovariance, LowRank
from priorwise.objective.families.mean_field import Dirac, Gaussian, LogNormal, MeanField
from priorwise.objective.families.particles import Particles
from priorwise.objective.families.shapes import Gumbel, Laplace, Logistic, StudentT, Uniform

__all__ = [
    "Correlated",
    "Dirac",
    "Family",
    "FromDensity",
    "FullCovariance",
    "Gamma",
    "Gaussian",
    "Gumbel",
    "Laplace",
    "LogNormal",
    "Logistic",
    "LowRank",
    "MeanField",
    "Particles",
    "StudentT",
    "Uniform",
]
