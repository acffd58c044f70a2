# TEMPORARY-SHIM
from priorwise.calculus.formula.algebra import rational as rational  # noqa
