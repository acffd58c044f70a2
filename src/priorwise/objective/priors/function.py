# TEMPORARY-SHIM
from priorwise.objective.priors.prior import FunctionPrior as FunctionPrior  # noqa
