# TEMPORARY-SHIM
from priorwise.calculus.theorems.findings import Refusal as Refusal  # noqa
