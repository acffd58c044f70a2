"""E[f(theta)] under a family, where it has no closed form."""

from priorwise.quadrature.expectations import expectation
from priorwise.quadrature.sharpness import features

__all__ = ["expectation", "features"]
