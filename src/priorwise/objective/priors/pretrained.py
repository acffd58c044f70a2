# TEMPORARY-SHIM
from priorwise.objective.priors.per_parameter import Pretrained as Pretrained  # noqa
from priorwise.objective.priors.per_parameter import is_filters as is_filters  # noqa
from priorwise.objective.priors.per_parameter import typical_size as typical_size  # noqa
from priorwise.objective.priors.per_parameter import unit_sizes as unit_sizes  # noqa
