# TEMPORARY-SHIM
from priorwise.calculus.formula.evaluation import precise as precise  # noqa
from priorwise.calculus.formula.evaluation import real_function as real_function  # noqa
