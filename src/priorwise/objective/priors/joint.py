# TEMPORARY-SHIM
from priorwise.objective.priors.from_torch import JointNormal as JointNormal  # noqa
from priorwise.objective.priors.from_torch import normal_coupling as normal_coupling  # noqa
