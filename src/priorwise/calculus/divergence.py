# TEMPORARY-SHIM
from priorwise.calculus.theorems.divergence import require_expectation as require_expectation  # noqa
from priorwise.calculus.theorems.results import Divergence as Divergence  # noqa
