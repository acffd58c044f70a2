"""A posterior as an ordinary module, for the user's own loop and optimiser."""

from priorwise.training.variational.module import Variational

__all__ = ["Variational"]
