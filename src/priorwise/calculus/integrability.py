# TEMPORARY-SHIM
from priorwise.calculus.analysis.integrability import intervals as intervals  # noqa
