"""E[f(theta)] under a family, where it has no closed form."""

from priorwise.objective.quadrature.expectations import expectation
from priorwise.objective.quadrature.sharpness import features

__all__ = ["expectation", "features"]
