"""Penalties: formulas, functions and divergences to a prior."""

from priorwise.objective.penalties.base import Penalty
from priorwise.objective.penalties.form import Form
from priorwise.objective.penalties.kl import KL

__all__ = ["KL", "Form", "Penalty"]
