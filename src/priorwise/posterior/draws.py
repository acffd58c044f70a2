# TEMPORARY-SHIM
from priorwise.posterior.outputs import SampledModel as Draws  # noqa
