# TEMPORARY-SHIM
from priorwise.objective.losses.loss import LossAndGrads as LossAndGrads  # noqa
from priorwise.objective.losses.loss import ValueAndGrad as ValueAndGrad  # noqa
from priorwise.objective.losses.loss import Loss as Loss  # noqa
from priorwise.objective.losses.loss import Likelihood as Likelihood  # noqa
from priorwise.objective.losses.loss import per_row as per_row  # noqa
from priorwise.objective.losses.loss import same_when_squeezed as same_but_for_ones  # noqa
from priorwise.objective.losses.loss import in_shape as in_shape  # noqa
from priorwise.objective.losses.loss import single_tensor as single_tensor  # noqa
from priorwise.objective.losses.loss import slopes_of as slopes_of  # noqa
