# TEMPORARY-SHIM
from priorwise.objective.losses import as_loss as as_loss  # noqa
from priorwise.objective.losses import default_loss as default_loss  # noqa
