# TEMPORARY-SHIM
from priorwise.objective.priors.per_parameter import FittedPrior as FittedPrior  # noqa
