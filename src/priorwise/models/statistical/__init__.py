"""Statistical models: a few named parameters, their priors, and a function of them.

Start at `model`. `priors` orders and evaluates priors that depend on each other, and `coordinates`
maps unconstrained numbers to the parameters, in a way that takes the funnels out.
"""

from priorwise.models.statistical.model import (
    Model,
    Positive,
    positive_parameters,
    priors_of,
    returned_likelihood,
)

__all__ = ["Model", "Positive", "positive_parameters", "priors_of", "returned_likelihood"]
