# TEMPORARY-SHIM
from priorwise.objective.divergences.mmd import Repulsion as Repulsion
