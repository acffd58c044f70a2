# TEMPORARY-SHIM
from priorwise.objective.penalties import ByName as ByName  # noqa
