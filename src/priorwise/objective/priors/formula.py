# TEMPORARY-SHIM
from priorwise.objective.priors.prior import FormulaPrior as FormulaPrior  # noqa
