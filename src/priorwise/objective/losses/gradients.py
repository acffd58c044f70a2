# TEMPORARY-SHIM
from priorwise.objective.losses.loss import slopes_of as slopes_of  # noqa
