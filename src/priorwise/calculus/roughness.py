# TEMPORARY-SHIM
from priorwise.calculus.theorems.findings import ISOLATED_JUMP as LONE_POINT  # noqa
