# TEMPORARY-SHIM
from priorwise.calculus.formula.deadline import within as within  # noqa
