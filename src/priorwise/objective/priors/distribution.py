# TEMPORARY-SHIM
from priorwise.objective.priors.from_torch import DistributionPrior as DistributionPrior  # noqa
from priorwise.objective.priors.from_torch import describe_distribution as describe  # noqa
from priorwise.migrations.old_modules import Remains as _log_prob  # noqa
from priorwise.migrations.old_modules import Remains as _Slot  # noqa
