# TEMPORARY-SHIM
from priorwise.calculus.analysis.expectation import expectation as expectation  # noqa
