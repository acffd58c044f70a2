# TEMPORARY-SHIM
from priorwise.calculus.analysis.quadrature import landmarks as landmarks  # noqa
