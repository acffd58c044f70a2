# TEMPORARY-SHIM
from priorwise.objective.penalties import Grouped as Grouped  # noqa
