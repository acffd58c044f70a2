"""Families: the shapes that a posterior may take."""

from priorwise.objective.families.base import Family
from priorwise.objective.families.mean_field import Dirac, Gaussian, MeanField

__all__ = ["Dirac", "Family", "Gaussian", "MeanField"]
