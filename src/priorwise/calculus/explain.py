# TEMPORARY-SHIM
from priorwise.calculus.formula.deadline import checked_time_limit as checked_time_limit  # noqa
