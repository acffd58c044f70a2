# TEMPORARY-SHIM
from priorwise.calculus.formula.deadline import Undecided as Undecided  # noqa
