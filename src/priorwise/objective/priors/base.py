# TEMPORARY-SHIM
from priorwise.objective.priors.prior import LOC as LOC  # noqa
from priorwise.objective.priors.prior import SCALE as SCALE  # noqa
from priorwise.objective.priors.prior import LINE as LINE  # noqa
from priorwise.objective.priors.prior import POSITIVES as POSITIVES  # noqa
from priorwise.objective.priors.prior import OPAQUE as OPAQUE  # noqa
from priorwise.objective.priors.prior import NORMAL as NORMAL  # noqa
from priorwise.objective.priors.prior import Density as Density  # noqa
from priorwise.objective.priors.prior import Prior as Prior  # noqa
from priorwise.objective.priors.prior import density_under as density_under  # noqa
from priorwise.objective.priors.prior import normal as normal  # noqa
