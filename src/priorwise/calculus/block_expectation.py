# TEMPORARY-SHIM
from priorwise.calculus.analysis.expectation import block_entropy as block_entropy  # noqa
