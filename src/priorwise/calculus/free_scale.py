# TEMPORARY-SHIM
from priorwise.calculus.theorems.findings import NO_ENTROPY as NO_ENTROPY  # noqa
