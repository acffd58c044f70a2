# TEMPORARY-SHIM
from priorwise.objective.losses.base import slopes_of as slopes_of
