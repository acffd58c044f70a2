# TEMPORARY-SHIM
from priorwise.objective.families import as_family as as_family  # noqa
